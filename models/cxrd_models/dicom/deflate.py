"""Deflated Explicit VR Little Endian (PS3.5 A.5), inflated as a stream. pydicom would inflate it with no size limit."""

import io
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydicom import uid
from pydicom.filereader import read_dataset, read_preamble

from cxrd_models.errors import FilmFailedError, FilmIncompleteError

MAX_FILE_BYTES = 1 << 30

_DEFLATED_UID = uid.DeflatedExplicitVRLittleEndian.encode()
_INFLATED_UID = uid.ExplicitVRLittleEndian.encode().ljust(len(_DEFLATED_UID), b"\0")
_TRANSFER_SYNTAX_TAG = 0x00020010
_MAX_FILE_META_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 20
_MAX_RESTARTS = 4  # Each costs as much as inflating the file. A well-formed file needs none.
_DAMAGED_REASON = "the Deflated data set is damaged; export it again from its source"


class InflatedFile(io.RawIOBase):
    """Presents a Deflated file as the same file in Explicit VR Little Endian, and holds at most two chunks of it.

    `size` is the inflated size, except that counting stops once it exceeds MAX_FILE_BYTES. The constructor raises
    FilmIncompleteError if the stream is truncated, and FilmFailedError if it is corrupt.
    """

    _window: bytes
    _window_offset: int

    def __init__(self, file: io.FileIO, file_meta: bytes) -> None:
        self.name = file.name  # pydicom reads it
        self._file = file
        self._file_meta = file_meta
        self._position = 0
        self._restart_count = 0
        self._restart_stream()
        self.size = 0
        for chunk in self._iter_chunks():
            self.size += len(chunk)
            if self.size > MAX_FILE_BYTES:
                break

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if self._position >= self.size:
            return 0
        if self._position < self._window_offset:
            self._restart_count += 1
            if self._restart_count > _MAX_RESTARTS:
                raise FilmFailedError(_DAMAGED_REASON)
            self._restart_stream()
        while self._position >= self._window_offset + len(self._window):
            overlap = self._window[-_CHUNK_BYTES:]  # parsers seek back after looking ahead
            self._window_offset += len(self._window) - len(overlap)
            if (chunk := next(self._chunks, None)) is None:  # the file has been rewritten
                return 0
            self._window = overlap + chunk
        start = self._position - self._window_offset
        data = self._window[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _restart_stream(self) -> None:
        self._chunks = self._iter_chunks()
        self._window, self._window_offset = b"", 0

    def _iter_chunks(self) -> Iterator[bytes]:
        yield self._file_meta.replace(_DEFLATED_UID, _INFLATED_UID)
        self._file.seek(len(self._file_meta))
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        while not decompressor.eof:
            compressed = decompressor.unconsumed_tail or self._file.read(_CHUNK_BYTES)
            try:
                chunk = decompressor.decompress(compressed, _CHUNK_BYTES)
            except zlib.error:
                raise FilmFailedError(_DAMAGED_REASON) from None
            if not (compressed or chunk or decompressor.eof):
                raise FilmIncompleteError("the file ends early, in its Deflated data set; send or copy it again")
            yield chunk


def open_inflated(path: Path) -> tuple[io.FileIO | InflatedFile, int]:
    """Open `path` for reading, inflated if it is Deflated. Return the file and its size."""
    file = io.FileIO(path)
    try:
        if file_meta := _find_deflated_file_meta(os.pread(file.fileno(), _MAX_FILE_META_BYTES, 0)):
            inflated_file = InflatedFile(file, file_meta)
            return inflated_file, inflated_file.size
        return file, os.fstat(file.fileno()).st_size
    except BaseException:
        file.close()
        raise


def measure_inflated_size(path: Path) -> int:
    file, size = open_inflated(path)
    file.close()
    return size


def _find_deflated_file_meta(prefix: bytes) -> bytes | None:
    """Return the preamble and file meta information at the start of `prefix`, if they declare the Deflated syntax."""
    if _DEFLATED_UID not in prefix:
        return None
    buffer = io.BytesIO(prefix)
    with suppress(Exception):  # pydicom raises many exception types, and the file's reader reports the damage.
        read_preamble(buffer, force=True)
        file_meta = read_dataset(buffer, False, True, stop_when=lambda tag, vr, length: tag.group != 2)
        if file_meta[_TRANSFER_SYNTAX_TAG].value == uid.DeflatedExplicitVRLittleEndian:
            return prefix[: buffer.tell()]
    return None
