"""Numbered schema migrations. Each runs in one transaction, so an interrupted one leaves the previous format intact."""

import logging
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from cxrd.storage.database import backups
from cxrd.storage.database.migrations import v2_results_by_finding, v3_corrections
from cxrd_models.errors import SetupError

_log = logging.getLogger(__name__)

_MB = 1_000_000
_PROGRESS_INTERVAL = 10_000  # SQLite virtual machine instructions
# The backup is as large as the database. The write-ahead log and the copied tables need up to as much again.
_REQUIRED_SPACE_FACTOR = 2


@dataclass(frozen=True)
class Migration:
    """The script in this package that produces format `version`, and the Python functions that it calls."""

    version: int
    script_name: str
    sql_functions: Sequence[Callable[..., str | None]] = ()


MIGRATIONS = (
    Migration(2, "v2_results_by_finding.sql", v2_results_by_finding.SQL_FUNCTIONS),
    Migration(3, "v3_corrections.sql", v3_corrections.SQL_FUNCTIONS),
)
SCHEMA_VERSION = MIGRATIONS[-1].version


def get_schema_version(db: sqlite3.Connection) -> int:
    """Return the database's format, or 0 if it has no schema yet."""
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def create_schema(db: sqlite3.Connection) -> None:
    schema = files("cxrd.storage.database").joinpath("schema.sql").read_text(encoding="utf-8")
    db.executescript(f"BEGIN; {schema} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;")


def migrate_database(db: sqlite3.Connection, path: Path, on_progress: Callable[[], None]) -> None:
    """Back up the database at `path`, then apply every migration that it lacks.

    The caller holds the directory's exclusive lock. `on_progress` is called repeatedly while work is being done.
    """
    start_time = time.monotonic()
    old_version = get_schema_version(db)
    backup_path = backups.get_backup_path(path.parent, old_version)
    # An interrupted attempt may have left a backup, which the older cxrd could have made stale since.
    backups.delete_backup(backup_path)
    _check_free_space(db, path)
    _log.info("migrating %s from format %d to %d, after a backup to %s", path, old_version, SCHEMA_VERSION, backup_path)
    try:
        backups.create_backup(db, backup_path, on_progress)
        for migration in MIGRATIONS:
            if migration.version > old_version:
                _apply_migration(db, migration, on_progress)
    except (sqlite3.Error, OSError) as error:
        version = get_schema_version(db)
        if version == old_version:
            backups.delete_backup(backup_path)
        raise SetupError(
            f"cannot migrate {path} to format {SCHEMA_VERSION}: {error}; it is intact and has format {version}"
        ) from None
    # Old pages stay in the write-ahead log, and take up disk space, until it is truncated.
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    _log.info("migrated %s to format %d in %.1f s", path, SCHEMA_VERSION, time.monotonic() - start_time)


def _check_free_space(db: sqlite3.Connection, path: Path) -> None:
    (size_bytes,) = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()
    required_bytes = _REQUIRED_SPACE_FACTOR * size_bytes
    free_bytes = shutil.disk_usage(path.parent).free
    if free_bytes < required_bytes:
        raise SetupError(
            f"backing up and migrating {path} needs {required_bytes / _MB:,.1f} MB of free disk space, and "
            f"{free_bytes / _MB:,.1f} MB is free; the database is unchanged, so free some space and start cxrd again"
        )


def _apply_migration(db: sqlite3.Connection, migration: Migration, on_progress: Callable[[], None]) -> None:
    for function in migration.sql_functions:
        db.create_function(function.__name__, -1, function, deterministic=True)
    # Replacing a table briefly breaks the references to it. This pragma has no effect inside a transaction.
    db.execute("PRAGMA foreign_keys = OFF")
    db.execute("PRAGMA synchronous = FULL")
    # Sorts and statement journals hold patient data, which must not spill into the system's temporary directory.
    db.execute("PRAGMA temp_store = MEMORY")
    db.set_progress_handler(on_progress, _PROGRESS_INTERVAL)
    try:
        db.execute("BEGIN IMMEDIATE")
        with db:
            for statement in _split_statements(files(__name__).joinpath(migration.script_name).read_text("utf-8")):
                db.execute(statement)
                on_progress()
            if violation := db.execute("PRAGMA foreign_key_check").fetchone():
                raise sqlite3.IntegrityError(
                    f"table {violation['table']} refers to a missing {violation['parent']} row"
                )
            db.execute(f"PRAGMA user_version = {migration.version}")
    finally:
        db.set_progress_handler(None, 0)
        db.execute("PRAGMA temp_store = DEFAULT")
        db.execute("PRAGMA foreign_keys = ON")


def _split_statements(script: str) -> Iterator[str]:
    """Split `script` into statements, because `executescript` would commit the open transaction."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement
