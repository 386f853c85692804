"""Atomic creation of files and directories: a reader sees the old content or all of the new."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def write_atomically(path: Path, *, temporary_path: Path | None = None, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, at which the block creates a file or directory, then rename it to `path`.

    `temporary_path` must be on the same file system as `path`, and defaults to a unique hidden name beside it. Anything
    that a killed process left there is removed first. If `durable`, the content is fsynced before the rename and the
    parent directory after it. If the block raises, `path` is unchanged and the temporary path is removed.
    """
    temporary_path = temporary_path or path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.part")
    _remove_path(temporary_path)
    try:
        yield temporary_path
        if durable:
            _sync_tree(temporary_path)
        temporary_path.replace(path)
    except BaseException:
        with suppress(OSError):
            _remove_path(temporary_path)
        raise
    if durable:
        _sync_rename(path.parent)


@contextmanager
def open_atomically(
    path: Path, *, temporary_path: Path | None = None, durable: bool = True, mode: int = 0o666
) -> Iterator[BinaryIO]:
    """Yield a new binary file with permission bits `mode` that replaces `path`, as `write_atomically` does."""
    with (
        write_atomically(path, temporary_path=temporary_path, durable=False) as new_path,
        open(new_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file,  # "x" follows no symlink
    ):
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())
    if durable:
        _sync_rename(path.parent)


def sync_path(path: Path) -> None:
    """Call fsync on the file or directory at `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_tree(root: Path) -> None:
    if root.is_dir():
        for path in root.rglob("*"):
            sync_path(path)
    sync_path(root)


def _sync_rename(directory: Path) -> None:
    try:
        sync_path(directory)
    except OSError as error:
        # Some network shares cannot fsync a directory. Their server has already committed the rename.
        if error.errno != errno.EINVAL:
            raise


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
