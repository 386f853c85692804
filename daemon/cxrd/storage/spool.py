"""The directory of received files. A file is named by its digest, never by a value that a sender chose."""

import ctypes
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from enum import IntEnum
from pathlib import Path

from cxrd.storage.database import DATABASE_FILENAME, backups
from cxrd_models.atomic_files import sync_path
from cxrd_models.dicom.deflate import measure_inflated_size
from cxrd_models.errors import SetupError

_MB = 1_000_000
_SPOOL_NAME = "spool"
# Entries of the state directory. Other files there, such as an administrator's own backup, may belong to root.
PATIENT_DATA_NAMES = (DATABASE_FILENAME, f"{DATABASE_FILENAME}-wal", f"{DATABASE_FILENAME}-shm", _SPOOL_NAME)
_WRITEBACK_INTERVAL_BYTES = 1 << 21
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


class FreeSpaceLevel(IntEnum):
    """Multiples of `min_free_mb`. As the disk fills, old studies are purged, then directories wait, then senders."""

    EARLY_PURGE = 3
    WATCHED_DIRECTORIES = 2
    NETWORK_SENDERS = 1


class PartialFile:
    """A file that is being received. `write` never raises, so that the transfer can finish and get a status."""

    def __init__(self, directory: Path, min_free_bytes: int, max_bytes: int, *, durable: bool = True) -> None:
        self.name = ""
        self._is_durable = durable
        self._descriptor: int | None = None
        self._error: OSError | None = None
        self._received_bytes = 0
        self._max_bytes = max_bytes
        self._available_bytes = 0
        try:
            self._available_bytes = shutil.disk_usage(directory).free - min_free_bytes
            self._descriptor, self.name = tempfile.mkstemp(dir=directory)
        except OSError as error:
            self._error = error

    def write(self, data: bytes | bytearray) -> int:
        self._received_bytes += len(data)
        try:
            if self._descriptor is not None:
                self._write_chunk(self._descriptor, data)
        except OSError as error:
            self._error = error
            self.close()
        return len(data)

    def _write_chunk(self, descriptor: int, data: bytes | bytearray) -> None:
        self.check_size_limit(self._received_bytes)
        if self._received_bytes > self._available_bytes:
            raise OSError(errno.ENOSPC, "the spool's disk has less free space than min_free_mb")
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[os.write(descriptor, remaining) :]
        if self._is_durable and self._received_bytes % _WRITEBACK_INTERVAL_BYTES < len(data):
            # Start writeback while the rest arrives. This does not block, and leaves errors to the final fsync.
            _sync_file_range(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)

    def check_size_limit(self, size_bytes: int) -> None:
        """Raise OSError(EFBIG) if `size_bytes` exceeds `max_object_mb`."""
        if size_bytes > self._max_bytes:
            raise OSError(errno.EFBIG, f"the object is larger than max_object_mb={self._max_bytes // _MB}")

    def check_abort_limit(self) -> None:
        """Raise OSError(EFBIG) above twice `max_object_mb`. Below that, excess data is discarded and A700 returned."""
        if self._received_bytes > 2 * self._max_bytes:
            limit = f"twice max_object_mb={self._max_bytes // _MB}"
            raise OSError(errno.EFBIG, f"aborted after {self._received_bytes:,} bytes, more than {limit}")

    def finish_writing(self) -> Path:
        """Return the file's path, after an fsync if `durable`. Raise the OSError that `write` suppressed, if any.

        `max_object_mb` also applies to a Deflated file's inflated size, whose measurement can raise FilmFailedError.
        """
        if self._descriptor is None:
            raise self._error or OSError(errno.EBADF, "the transfer was abandoned")
        self.check_size_limit(measure_inflated_size(Path(self.name)))
        if self._is_durable:
            os.fsync(self._descriptor)
        return Path(self.name)

    def close(self) -> None:
        """Close the file, and delete it unless it was committed."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
            with suppress(OSError):
                Path(self.name).unlink()


class Spool:
    def __init__(self, state_directory: Path, *, min_free_mb: int, max_object_mb: int) -> None:
        self._state_directory = state_directory
        self._directory = state_directory / _SPOOL_NAME
        self._partial_directory = self._directory / "partial"
        self._min_free_bytes = min_free_mb * _MB
        self._max_object_bytes = max_object_mb * _MB
        for directory in (self._directory, self._partial_directory):
            directory.mkdir(mode=0o700, exist_ok=True)
        for path in [*(state_directory / name for name in PATIENT_DATA_NAMES), *backups.list_backups(state_directory)]:
            if path.exists():
                _make_private(path)
        for abandoned_path in self._partial_directory.iterdir():
            abandoned_path.unlink()
        sync_path(state_directory)

    def create_partial_file(self) -> PartialFile:
        return PartialFile(self._partial_directory, self._min_free_bytes, self._max_object_bytes)

    def check_writable(self) -> None:
        """Raise the OSError that receiving an object would meet now."""
        with closing(self.create_partial_file()) as partial_file:
            partial_file.write(b"\0")
            partial_file.finish_writing()

    def has_free_space(self, level: FreeSpaceLevel) -> bool:
        return get_free_mb(self._state_directory) * _MB >= level * self._min_free_bytes

    def get_relative_path(self, digest: str) -> Path:
        """Return the path of the file with `digest`, relative to the state directory."""
        return Path(_SPOOL_NAME, f"{digest}.dcm")

    def commit_file(self, finished_path: Path, digest: str) -> None:
        """Give a finished file its permanent name. Call this and `delete_files` inside a database transaction."""
        path = self._state_directory / self.get_relative_path(digest)
        if not path.exists():  # the worker may be reading the first copy
            finished_path.rename(path)
        sync_path(self._directory)

    def iter_digests(self, modified_before: float) -> Iterator[str]:
        with os.scandir(self._directory) as entries:
            for entry in entries:
                match = re.fullmatch(r"([0-9a-f]{64})\.dcm", entry.name)
                with suppress(FileNotFoundError):  # deleted during the scan
                    if match and entry.stat().st_mtime < modified_before:
                        yield match[1]

    def delete_files(self, digests: Iterable[str]) -> None:
        for digest in digests:
            (self._state_directory / self.get_relative_path(digest)).unlink(missing_ok=True)


def get_free_mb(directory: Path) -> float:
    return shutil.disk_usage(directory).free / _MB


def _make_private(path: Path) -> None:
    """Remove group and other permissions, which a copy or a restore of the state may have added."""
    mode = path.stat().st_mode
    if mode & 0o077:
        try:
            path.chmod(mode & 0o700)
        except OSError as error:
            raise SetupError(
                f"other users can access {path}, and chmod failed: {error.strerror}; make cxrd's user its owner"
            ) from None
