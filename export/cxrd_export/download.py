"""Fetch weights from the Hugging Face Hub or a local directory, and verify their pinned digests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError

from cxrd_models.bundle.reader import hash_file
from cxrd_models.errors import ExportError


@dataclass(frozen=True)
class FetchedFiles:
    directory: Path
    sha256: dict[str, str]  # by path relative to `directory`


def fetch_files(source: str, patterns: Sequence[str], pinned_sha256: Mapping[str, str]) -> FetchedFiles:
    """Return the files that match `patterns` in `source`, which is a Hub repository or an absolute directory.

    Raises ExportError if a pattern without a wildcard matches no file, or if a digest differs from `pinned_sha256`.
    """
    directory = Path(source) if Path(source).is_absolute() else _download_snapshot(source, patterns)
    if not directory.is_dir():
        raise ExportError(
            f"The directory {directory} does not exist. Correct the recipe; relative paths start at the recipe file."
        )
    digests: dict[str, str] = {}
    for pattern in patterns:
        paths = sorted(directory.glob(pattern))
        if not paths and "*" not in pattern:
            raise ExportError(f"{source} has no {pattern}. Give the directory with the model's files as published.")
        digests |= {path.relative_to(directory).as_posix(): hash_file(path) for path in paths}
    for filename, pinned_digest in pinned_sha256.items():
        if digests.get(filename) != pinned_digest.lower():
            raise ExportError(
                f"{filename} of {source} does not match the recipe's `sha256`: its digest is "
                f"{digests.get(filename, 'absent')}, expected {pinned_digest}. "
                "Download it again or, if you trust it, set `sha256` in your own recipe."
            )
    return FetchedFiles(directory, digests)


def _download_snapshot(repository: str, patterns: Sequence[str]) -> Path:
    try:
        return Path(snapshot_download(repository, allow_patterns=list(patterns)))
    except GatedRepoError:
        reason = "it is gated. Accept its terms on its model page and sign in with `hf auth login`"
    except (OSError, HFValidationError) as error:
        cause = error.__cause__ or error
        response = getattr(cause, "response", None)
        if response is None:
            description = str(cause).strip().splitlines()[0].rstrip(".")
        else:
            description = f"the Hub returned HTTP status {response.status_code}"
        reason = f"{description}. Check the name and the network"
    raise ExportError(
        f"{repository} cannot be downloaded: {reason}. Or copy its files to a directory, "
        "and set that as `source` in your own recipe (see docs/export.md)."
    )
