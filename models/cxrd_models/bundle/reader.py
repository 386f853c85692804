"""Reading a bundle: its layout, its identity and the verification of its files."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cxrd_models.bundle.manifest import FORMAT_VERSION, Manifest
from cxrd_models.errors import BundleError
from cxrd_models.results import ModelIdentity, Provenance

MANIFEST_FILENAME = "manifest.json"
# Each is both a subdirectory of the bundle and a key of its manifest.
SCORER = "scorer"
DRAFTER = "drafter"

_REPAIR_HINT = "Copy the bundle again, or export a new one."


def hash_file(path: Path) -> str:
    """Return the file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_directory(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of every file under `directory`, by relative path."""
    paths = [path for path in sorted(directory.rglob("*")) if path.is_file()]
    relative_paths = [path.relative_to(directory).as_posix() for path in paths]
    return dict(zip(relative_paths, _hash_files(paths), strict=True))


def hash_json(content: Any) -> str:
    """Return the SHA-256 of `content` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _hash_files(paths: list[Path]) -> list[str]:
    with ThreadPoolExecutor() as executor:
        return list(executor.map(hash_file, paths))


class Bundle:
    """A bundle directory. The constructor reads only the manifest, whose digest is the bundle's identity."""

    def __init__(self, path: Path) -> None:
        self.path = path
        manifest_path = path / MANIFEST_FILENAME
        try:
            content = json.loads(manifest_path.read_bytes())
            if (version := content["format_version"]) > FORMAT_VERSION:
                raise BundleError(
                    f"The bundle {path} has format {version}, and this cxrd reads up to {FORMAT_VERSION}. Upgrade cxrd."
                )
            bundle_id = content.pop("bundle_id")
            if bundle_id != hash_json(content):
                raise BundleError(f"{manifest_path} was changed after export. {_REPAIR_HINT}")
            self.manifest = Manifest.model_validate(content)
        except (FileNotFoundError, NotADirectoryError):
            raise BundleError(
                f"{path} is not a bundle: it has no {MANIFEST_FILENAME}. Use a directory that `cxrd export` wrote."
            ) from None
        except (ValidationError, ValueError, KeyError, TypeError) as error:
            raise BundleError(f"{manifest_path} is not a cxrd manifest. {_REPAIR_HINT}") from error
        self.provenance = Provenance(
            bundle_id=bundle_id,
            recipe=self.manifest.name,
            scorer=self._compute_model_identity(SCORER, content[SCORER]),
            drafter=self._compute_model_identity(DRAFTER, content[DRAFTER]),
            caveat=self.manifest.caveat,
        )

    def _compute_model_identity(self, subdirectory: str, settings: dict[str, Any]) -> ModelIdentity:
        digests = {name: digest for name, digest in self.manifest.files.items() if name.startswith(f"{subdirectory}/")}
        source = settings["source"]
        return ModelIdentity(source["name"], source["manufacturer"], hash_json([settings, digests]))

    def verify_files(self, prefix: str = "", *, unhashed_prefixes: tuple[str, ...] = ()) -> None:
        """Raise BundleError if a file whose path starts with `prefix` is missing or differs from its digest.

        A file whose path starts with one of `unhashed_prefixes` only has to exist.
        """
        names = [name for name in self.manifest.files if name.startswith(prefix)]
        for name in names:
            if not (self.path / name).is_file():
                raise BundleError(f"The bundle {self.path} lacks {name}. {_REPAIR_HINT}")
        hashed_names = [name for name in names if not name.startswith(unhashed_prefixes)]
        digests = _hash_files([self.path / name for name in hashed_names])
        for name, digest in zip(hashed_names, digests, strict=True):
            if digest != self.manifest.files[name]:
                raise BundleError(f"{self.path / name} does not match its digest in the manifest. {_REPAIR_HINT}")
