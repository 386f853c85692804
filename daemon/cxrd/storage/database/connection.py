"""Opening and locking the SQLite database in its private directory."""

import fcntl
import os
import sqlite3
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from cxrd.storage.database import backups, migrations
from cxrd.storage.database.migrations import SCHEMA_VERSION
from cxrd.system.files import create_private_directory
from cxrd_models.errors import SetupError

DATABASE_FILENAME = "ledger.sqlite"

_LOCK_FILENAME = "lock"
_BUSY_TIMEOUT_S = 20  # for another process's transaction
_DAEMON_BUSY_TIMEOUT_S = 3  # senders are waiting, and must get a status before they time out
_BUSY_POLL_INTERVAL_S = 0.02
_PROBE_LOCK_TIMEOUT_S = 0.1
# A `struct flock` for a write lock on the whole file. Unlike flock(2), it can be tested without being acquired.
_WHOLE_FILE_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)


class MigrationPendingError(SetupError):
    """The database has an older format. Only the process that holds the exclusive lock may migrate it."""


class Database:
    """One SQLite connection, shared by threads under a lock.

    Once another process has held the write lock for `busy_timeout_s`, every transaction fails at once until it is free.
    """

    def __init__(self, directory: Path, *, write: bool = True, busy_timeout_s: float = _BUSY_TIMEOUT_S) -> None:
        self._busy_timeout_s = busy_timeout_s
        self._busy_since: float | None = None
        self._last_begin_at = time.monotonic()
        self.directory = directory.resolve()
        self._path = self.directory / DATABASE_FILENAME
        # A deferred transaction could not upgrade to a write lock after another process has written.
        self._begin_statement = "BEGIN IMMEDIATE" if write else "BEGIN"
        self._lock = threading.Lock()
        uri = f"{self._path.as_uri()}?mode={'rw' if write else 'ro'}"
        self._db = sqlite3.connect(uri, _BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True)
        self._db.row_factory = sqlite3.Row
        self._db.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")

    def upgrade_schema(self, on_progress: Callable[[], None]) -> None:
        """Create the schema, or migrate it to SCHEMA_VERSION. The caller holds the directory's exclusive lock."""
        version = self._get_supported_version()
        self._db.execute("PRAGMA journal_mode = WAL")
        if version == 0:
            migrations.create_schema(self._db)
        elif version < SCHEMA_VERSION:
            migrations.migrate_database(self._db, self._path, on_progress)

    def check_schema(self) -> None:
        """Raise SetupError unless the database has format SCHEMA_VERSION."""
        version = self._get_supported_version()
        if version == 0:
            raise _build_missing_error(self.directory)
        if version < SCHEMA_VERSION:
            hint = (
                "an older cxrd is running, or the migration is in progress; restart the older one, or wait"
                if is_in_use(self.directory)
                else "start `cxrd serve`, which backs it up and migrates it"
            )
            raise MigrationPendingError(
                f"{self._path} has format {version}, older than this cxrd's {SCHEMA_VERSION}; {hint}"
            )

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """Run a transaction. `durable=False` saves an fsync, for work that can be repeated after a power failure."""
        while True:
            with self._lock:
                if self._try_begin(durable):
                    with self._db:
                        yield self._db
                    return
            time.sleep(_BUSY_POLL_INTERVAL_S)  # without the lock, or the threads' timeouts would add up

    def check_writable(self) -> None:
        """Commit a write that changes nothing. Raise the sqlite3.Error that storing an object would meet now."""
        while self._lock.acquire(timeout=_PROBE_LOCK_TIMEOUT_S):
            try:
                if self._try_begin(durable=False):
                    with self._db:
                        self._db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
                    return
            finally:
                self._lock.release()
            time.sleep(_BUSY_POLL_INTERVAL_S)
        # Another thread is in a transaction, which is an error only if it does not end.
        if time.monotonic() - self._last_begin_at > _BUSY_TIMEOUT_S:
            raise sqlite3.OperationalError(f"a transaction has not ended in {_BUSY_TIMEOUT_S} s; check the disk")

    def get_data_version(self) -> int:
        """Return a number that changes whenever another connection commits."""
        with self._lock:
            return int(self._db.execute("PRAGMA data_version").fetchone()[0])

    def truncate_wal(self) -> bool:
        """Empty the write-ahead log, which still holds deleted data. Return False if a reader prevents it."""
        with self._lock:
            return not self._execute_without_waiting("PRAGMA wal_checkpoint(TRUNCATE)")[0]["busy"]

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _try_begin(self, durable: bool) -> bool:
        """Begin a transaction. Return False if another process has the write lock and the timeout has not expired."""
        self._last_begin_at = time.monotonic()
        self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        try:
            self._execute_without_waiting(self._begin_statement)
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise
            self._busy_since = self._busy_since or self._last_begin_at
            if self._last_begin_at - self._busy_since < self._busy_timeout_s:
                return False
            raise sqlite3.OperationalError(
                f"database is locked by another process; close the program that is writing to {self._path}"
            ) from None
        self._busy_since = None
        return True

    def _execute_without_waiting(self, statement: str) -> list[sqlite3.Row]:
        self._db.execute("PRAGMA busy_timeout = 0")
        try:
            return self._db.execute(statement).fetchall()
        finally:
            self._db.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_S * 1000}")

    def _get_supported_version(self) -> int:
        version = migrations.get_schema_version(self._db)
        if version > SCHEMA_VERSION:
            raise SetupError(
                f"{self._path} has format {version}, newer than this cxrd's {SCHEMA_VERSION}; upgrade cxrd"
            )
        return version


@contextmanager
def open_database_exclusive(
    directory: Path, on_progress: Callable[[], None] = lambda: None, *, is_daemon: bool = False
) -> Iterator[Database]:
    """Create, migrate or reopen the database in `directory`, and lock out every other daemon and batch run.

    `on_progress` is called repeatedly during a migration.
    """
    with ExitStack() as stack:
        try:
            _check_owner(directory / DATABASE_FILENAME)
            _create_private_files(directory)
            lock_file = stack.enter_context((directory / _LOCK_FILENAME).open("r+"))
            fcntl.fcntl(lock_file, fcntl.F_OFD_SETLK, _WHOLE_FILE_LOCK)
            busy_timeout_s = _DAEMON_BUSY_TIMEOUT_S if is_daemon else _BUSY_TIMEOUT_S
            database = stack.enter_context(closing(Database(directory, busy_timeout_s=busy_timeout_s)))
            database.upgrade_schema(on_progress)
            if not is_daemon:  # a batch's output directory has no retention task to do this
                backups.delete_expired_backups(directory, time.time() - backups.MAX_BACKUP_AGE_S)
        except BlockingIOError:
            raise SetupError(f"another cxrd is using {directory}; stop it or choose another directory") from None
        except OSError as error:
            raise SetupError(f"cannot create the database in {directory}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise SetupError(f"cannot open the database {directory / DATABASE_FILENAME}: {error}") from None
        yield database


@contextmanager
def connect_database(directory: Path, *, write: bool = False) -> Iterator[Database]:
    """Connect to a daemon's database without the exclusive lock, whether or not the daemon is running.

    This never migrates, because an older daemon may be using the database. It raises MigrationPendingError instead.
    """
    try:
        (directory / DATABASE_FILENAME).open("rb").close()  # SQLite's error would not give the cause
    except FileNotFoundError:
        raise _build_missing_error(directory) from None
    except PermissionError:
        raise SetupError(f"only cxrd's own user can read {directory}; run this as that user, or with sudo") from None
    try:
        with closing(Database(directory, write=write)) as database:
            database.check_schema()
            yield database
    except sqlite3.Error as error:
        raise SetupError(f"cannot use the database {directory / DATABASE_FILENAME}: {error}") from None


def is_in_use(directory: Path) -> bool:
    """Return whether a daemon or a batch run holds the exclusive lock."""
    with suppress(FileNotFoundError), (directory / _LOCK_FILENAME).open() as lock_file:
        (lock_type,) = struct.unpack_from("h", fcntl.fcntl(lock_file, fcntl.F_OFD_GETLK, _WHOLE_FILE_LOCK))
        return bool(lock_type != fcntl.F_UNLCK)
    return False


def _check_owner(database_path: Path) -> None:
    """Stop root from storing files in another user's state, which that user's daemon could then not read."""
    with suppress(FileNotFoundError):
        if os.geteuid() == 0 and (owner_uid := database_path.stat().st_uid):
            raise SetupError(
                f"{database_path} belongs to user {owner_uid}, who could not read what root stores; "
                f"run cxrd as that user, or run `chown -R root {database_path.parent}`"
            )


def _create_private_files(directory: Path) -> None:
    create_private_directory(directory)
    for filename in (DATABASE_FILENAME, _LOCK_FILENAME):
        (directory / filename).touch(mode=0o600)


def _build_missing_error(directory: Path) -> SetupError:
    return SetupError(f"{directory} has no database yet; start `cxrd serve`, or check state_dir")
