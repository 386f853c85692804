"""Writing a bundle. Its directory appears atomically, and an existing one is never overwritten."""

import fcntl
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cxrd_models.atomic_files import write_atomically
from cxrd_models.bundle.manifest import FORMAT_VERSION, Manifest
from cxrd_models.bundle.reader import MANIFEST_FILENAME, Bundle, hash_directory, hash_json
from cxrd_models.errors import SetupError


def write_manifest(bundle_directory: Path, manifest: Manifest) -> None:
    """Write manifest.json, with the digest of its content as `bundle_id`."""
    content = manifest.model_dump(mode="json")
    text = json.dumps({"bundle_id": hash_json(content), **content}, indent=2)
    (bundle_directory / MANIFEST_FILENAME).write_text(text + "\n")


@contextmanager
def lock_work_directory(output_directory: Path, suffix: str) -> Iterator[Path]:
    """Yield a private, exclusively locked directory `.NAME.SUFFIX` beside `output_directory`.

    Its content is not removed, so a run can resume from what a killed one left.
    """
    output_directory = output_directory.resolve()
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise SetupError(
            f"{output_directory} exists already, and a bundle is never overwritten. Choose a new directory."
        )
    work_directory = output_directory.with_name(f".{output_directory.name}.{suffix}")
    work_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (work_directory / "lock").open("w") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"Another cxrd process is writing {output_directory}. Wait for it, or choose a new directory."
            ) from None
        yield work_directory


@contextmanager
def stage_bundle(output_directory: Path, *, private: bool = False) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `output_directory` if the block succeeds.

    If `private`, only the owner can access the result.
    """
    with lock_work_directory(output_directory, "partial") as work_directory:
        try:
            temporary_path = work_directory / "bundle"
            with write_atomically(output_directory.resolve(), temporary_path=temporary_path) as staging_directory:
                staging_directory.mkdir()
                yield staging_directory
                if private:
                    for path in [*staging_directory.rglob("*"), staging_directory]:
                        path.chmod(path.stat().st_mode & 0o700)
        finally:
            shutil.rmtree(work_directory)


@contextmanager
def copy_bundle_for_update(
    bundle: Bundle, output_directory: Path, manifest_changes: Mapping[str, Any]
) -> Iterator[Path]:
    """Yield a copy of the bundle's files to adapt to a site's data. It becomes a private bundle with a new manifest."""
    bundle.verify_files()
    with stage_bundle(output_directory, private=True) as staging_directory:
        for name in bundle.manifest.files:
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(bundle.path / name, staging_directory / name)
        yield staging_directory
        update = {
            **manifest_changes,
            "format_version": FORMAT_VERSION,
            "private": True,
            "files": hash_directory(staging_directory),
        }
        write_manifest(staging_directory, bundle.manifest.model_copy(update=update))
