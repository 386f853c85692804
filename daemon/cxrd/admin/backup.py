"""`cxrd backup`: a consistent copy of the state directory, made without blocking the daemon."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from cxrd.config import Config
from cxrd.storage.database import DATABASE_FILENAME, Database, backups, connect_database
from cxrd.storage.spool import FreeSpaceLevel, get_free_mb
from cxrd_models.atomic_files import write_atomically
from cxrd_models.errors import SetupError

# The records of RetentionClock and MountGuard. The cache is rebuilt, and a pre-migration backup expires.
_OTHER_STATE_PATTERNS = ("clock-jumps.json", "mount-*")
_MAX_SNAPSHOT_COUNT = 20


class BackupSummary(NamedTuple):
    """`missing_count` is the number of files that the database refers to, but that the spool itself lacks."""

    file_count: int
    missing_count: int


def create_state_backup(config: Config, backup_directory: Path) -> BackupSummary:
    """Create `backup_directory`, which exists only once it is complete and on disk. Raises SetupError."""
    config.check_output_directory(backup_directory)
    target = backup_directory.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SetupError(f"{backup_directory} already exists; name a new directory, so that no backup is overwritten")
    with connect_database(config.state_dir) as database, _lock_out_other_backups(database.directory):
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The name is fixed, so that the next attempt deletes what a killed one has left.
        with write_atomically(target, temporary_path=target.with_name(f".{target.name}.partial")) as directory:
            directory.mkdir(mode=0o700)
            with database.transaction() as db:
                spool_paths = backups.list_spool_paths(db)
            _check_free_space(config, directory, [Path(DATABASE_FILENAME), *spool_paths])
            for pattern in _OTHER_STATE_PATTERNS:
                _copy_files(database.directory, directory, (Path(path.name) for path in config.state_dir.glob(pattern)))
            summary = _copy_snapshot(database, directory, spool_paths)
            _check_integrity(directory / DATABASE_FILENAME, database.directory / DATABASE_FILENAME)
    return summary


def _copy_snapshot(database: Database, directory: Path, spool_paths: set[Path]) -> BackupSummary:
    """Copy one snapshot of the database, and exactly the spool files that it refers to.

    Spool files never change, so most are copied before the snapshot, which keeps its transaction short. If retention
    deletes a file that the snapshot needs, a later snapshot no longer refers to it. A file that two snapshots in a row
    need and lack is really lost.
    """
    missing_paths = _copy_files(database.directory, directory, spool_paths)
    for _ in range(_MAX_SNAPSHOT_COUNT):
        with database.transaction() as db:
            previous_paths, spool_paths = spool_paths, backups.list_spool_paths(db)
            for path in previous_paths - spool_paths:
                (directory / path).unlink(missing_ok=True)
            previous_missing_paths = missing_paths
            missing_paths = _copy_files(database.directory, directory, spool_paths)
            if missing_paths <= previous_missing_paths:
                backups.create_backup(db, directory / DATABASE_FILENAME, lambda: None)
                return BackupSummary(len(spool_paths) - len(missing_paths), len(missing_paths))
    raise SetupError(f"retention deleted files of {_MAX_SNAPSHOT_COUNT} snapshots in a row; try again at a quiet time")


def _copy_files(state_directory: Path, directory: Path, relative_paths: Iterable[Path]) -> set[Path]:
    """Copy the files that `directory` lacks, with private permissions. Return those that do not exist."""
    missing_paths = set()
    for relative_path in relative_paths:
        copy_path = directory / relative_path
        if copy_path.exists():
            continue
        copy_path.parent.mkdir(mode=0o700, exist_ok=True)
        copy_path.touch(mode=0o600)
        try:
            shutil.copyfile(state_directory / relative_path, copy_path)
        except FileNotFoundError:
            copy_path.unlink()
            missing_paths.add(relative_path)
    return missing_paths


def _check_free_space(config: Config, directory: Path, relative_paths: Iterable[Path]) -> None:
    """On the daemon's own disk, also leave the space below which it would remove studies early."""
    required_mb = sum(_get_size_bytes(config.state_dir / path) for path in relative_paths) / 1e6
    if directory.stat().st_dev == config.state_dir.stat().st_dev:
        required_mb += config.min_free_mb * FreeSpaceLevel.EARLY_PURGE
    if (free_mb := get_free_mb(directory)) < required_mb:
        raise SetupError(
            f"{directory.parent} has {free_mb:,.0f} MB free, and the backup needs {required_mb:,.0f}; use another disk"
        )


def _get_size_bytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _check_integrity(copy_path: Path, original_path: Path) -> None:
    with closing(sqlite3.connect(f"{copy_path.as_uri()}?immutable=1", uri=True)) as db:
        if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise SetupError(f"{original_path} is damaged, so no backup was made; restore an earlier one")


@contextmanager
def _lock_out_other_backups(state_directory: Path) -> Iterator[None]:
    descriptor = os.open(state_directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another backup of {state_directory} is in progress; wait for it to end") from None
        yield
    finally:
        os.close(descriptor)
