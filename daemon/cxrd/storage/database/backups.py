"""Copies of the database. They hold patient data, so they are private, and one made before a migration expires."""

import logging
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from cxrd_models.atomic_files import write_atomically

_log = logging.getLogger(__name__)

MAX_BACKUP_AGE_S = 7 * 86400
_PAGES_PER_STEP = 16_384  # 64 MB


def get_backup_path(directory: Path, version: int) -> Path:
    return directory / f"ledger-format-{version}.backup"


def list_backups(directory: Path) -> list[Path]:
    """List the backups in `directory`, including any incomplete one."""
    return [*directory.glob("ledger-format-*.backup"), *directory.glob("ledger-format-*.backup.partial")]


def create_backup(db: sqlite3.Connection, path: Path, on_progress: Callable[[], None]) -> None:
    """Copy the database to `path`, which exists only once the copy is complete and on disk."""
    with write_atomically(path, temporary_path=_get_partial_path(path)) as partial_path:
        partial_path.touch(mode=0o600)
        with partial_path.open("rb") as partial_file, closing(sqlite3.connect(partial_path)) as target:

            def sync_step(*_: int) -> None:
                # One fsync of the whole file could outlast systemd's start timeout.
                os.fsync(partial_file.fileno())
                on_progress()

            target.execute("PRAGMA journal_mode = OFF")
            db.backup(target, pages=_PAGES_PER_STEP, progress=sync_step)


def list_spool_paths(db: sqlite3.Connection) -> set[Path]:
    """Return the files that a daemon's database refers to, relative to its state directory."""
    query = "SELECT path FROM instances WHERE path IS NOT NULL UNION SELECT path FROM dictations WHERE path IS NOT NULL"
    paths = (Path(os.fsdecode(path)) for (path,) in db.execute(query))
    return {path for path in paths if not path.is_absolute()}  # a batch's database refers to its inputs


def delete_backup(path: Path) -> None:
    path.unlink(missing_ok=True)
    _get_partial_path(path).unlink(missing_ok=True)


def delete_expired_backups(directory: Path, created_before: float) -> None:
    for path in list_backups(directory):
        with suppress(FileNotFoundError):  # an administrator may have just deleted it
            if path.stat().st_mtime < created_before:
                path.unlink()
                _log.info("deleted the pre-migration backup %s", path)


def _get_partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")
