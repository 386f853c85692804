"""Creates private directories, and detects changes to a file from its status."""

from contextlib import suppress
from pathlib import Path

# Ends the fingerprint of a file under a directory with a DICOMDIR, so that a new DICOMDIR causes a new ingestion.
# Fingerprints are stored in the database: changing their format would make every known file new.
FILE_SET_SUFFIX = " in export"


def create_private_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(directory.iterdir()):  # a directory with other content keeps its mode; cxrd's files are private anyway
        with suppress(PermissionError):  # a mounted volume may be writable but owned by another user
            directory.chmod(0o700)


def get_stat_fingerprint(path: Path) -> str:
    """Return a string that changes whenever the file at `path` changes.

    It includes the change time, which detects a rewrite that restores the size and the modification time.
    """
    try:
        status = path.stat()
    except OSError:
        return "unreadable"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_unchanged(path: Path, stat_fingerprint: str) -> bool:
    return get_stat_fingerprint(path) == stat_fingerprint.removesuffix(FILE_SET_SUFFIX)


def get_modification_time_ns(stat_fingerprint: str) -> int:
    """Return 0 for the fingerprint of a file that could not be read."""
    fields = stat_fingerprint.removesuffix(FILE_SET_SUFFIX).split()
    return int(fields[1]) if len(fields) > 1 else 0
