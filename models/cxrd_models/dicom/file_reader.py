"""Format detection, header parsing and truncation checks for DICOM, PNG and JPEG files."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset, uid
from pydicom.filereader import read_partial

from cxrd_models.dicom.attributes import get_code_string, get_sop_class_uid, get_uid_name
from cxrd_models.dicom.codestream import parse_jpeg
from cxrd_models.dicom.deflate import MAX_FILE_BYTES, InflatedFile, open_inflated
from cxrd_models.dicom.zero_fill import is_zero_filled
from cxrd_models.errors import CxrdError, FilmDeclinedError, FilmFailedError, FilmIncompleteError

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
ITEM_TAG = b"\xfe\xff\x00\xe0"

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_DICOM_PREAMBLE = bytes(128) + b"DICM"
# Without a preamble, a file starts with one of the first tags of group 0002 or 0008, then a VR or a short length.
_BARE_DATA_SET = re.compile(
    rb"\x02\0[\0-\x10]\0(UL|OB|UI)|\x08\0[\0-\x16]\0([A-Z]{2}|.\0\0\0)|\0\x08\0[\0-\x16][A-Z]{2}", re.DOTALL
)
_PIXEL_DATA_TAG = 0x7FE00010
_UNDEFINED_LENGTH = 0xFFFFFFFF
_SEQUENCE_DELIMITER_TAG = b"\xfe\xff\xdd\xe0"

_UNKNOWN_FORMAT_REASON = "not a DICOM, PNG or JPEG file"
_TRUNCATED_REASON = "the file ends early; send or copy it again"
_DAMAGED_REASON = "the file is damaged; export it again from its source"


class _BoundedReader(io.BufferedReader):
    """A file reader that records reads past the end of the file, which pydicom ignores."""

    def __init__(self, path: Path) -> None:
        file, self.size = open_inflated(path)
        super().__init__(file)
        self.is_deflated = isinstance(file, InflatedFile)
        self.short_read_lengths: list[int] = []

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            # pydicom reads to the end only to inflate, with no size limit, what `open_inflated` did not recognise.
            raise FilmFailedError(_DAMAGED_REASON)
        data = super().read(min(size, self.size))
        if len(data) < size:
            self.short_read_lengths.append(len(data))
        return data

    def read_range(self, offset: int, length: int) -> bytes:
        """Read exactly `length` bytes at `offset`, or raise FilmIncompleteError."""
        self.seek(offset)
        data = self.read(length)
        if len(data) < length:
            raise FilmIncompleteError(_TRUNCATED_REASON)
        return data


@dataclass(frozen=True)
class PixelElement:
    """The position of Pixel Data's value in a file."""

    offset: int
    length: int
    vr: str | None

    @property
    def is_encapsulated(self) -> bool:
        return self.length == _UNDEFINED_LENGTH


@dataclass(frozen=True)
class DicomFile:
    """An open DICOM file. `header` holds the attributes that precede Pixel Data."""

    reader: _BoundedReader
    header: Dataset
    pixel_element: PixelElement | None

    def get_pixel_element(self) -> PixelElement:
        if self.pixel_element is None:
            # This cannot be distinguished from a file whose writer has paused between two elements.
            raise FilmIncompleteError("the file ends before any Pixel Data; send or copy the whole image")
        return self.pixel_element

    def read_pixel_data(self) -> bytes:
        """Read the native value of Pixel Data, or its concatenated fragments."""
        return b"".join(self.reader.read_range(offset, length) for offset, length in self._list_pixel_ranges())

    def check_complete(self) -> None:
        """Raise FilmIncompleteError if this is an image whose Pixel Data is absent or truncated."""
        if not self.pixel_element and "Image Storage" not in get_uid_name(get_sop_class_uid(self.header)):
            return
        ranges, reader = self._list_pixel_ranges(), self.reader
        if reader.is_deflated or self.get_pixel_element().is_encapsulated:  # Both end with a marker.
            return
        if is_zero_filled(self.header, reader.read_range, reader.size, *ranges[0]):
            raise FilmIncompleteError(_TRUNCATED_REASON)

    def _list_pixel_ranges(self) -> list[tuple[int, int]]:
        """List the offset and length of the native value, or of each fragment."""
        element = self.get_pixel_element()
        if not element.is_encapsulated:
            if element.offset + element.length > self.reader.size:
                raise FilmIncompleteError(_TRUNCATED_REASON)
            return [(element.offset, element.length)]
        ranges: list[tuple[int, int]] = []
        offset = element.offset
        while True:
            tag, length = struct.unpack("<4sI", self.reader.read_range(offset, 8))
            if tag == _SEQUENCE_DELIMITER_TAG:
                return ranges[1:]  # The first item is the Basic Offset Table.
            if not any(tag):  # an unfinished copy of a preallocated file
                raise FilmIncompleteError(_TRUNCATED_REASON)
            if tag != ITEM_TAG:
                raise FilmFailedError(_DAMAGED_REASON)
            ranges.append((offset + 8, length))
            offset += 8 + length


@dataclass(frozen=True)
class PngJpegFile:
    """An open PNG or JPEG file."""

    reader: _BoundedReader
    is_png: bool

    def check_complete(self) -> None:
        """Raise FilmIncompleteError if the file is truncated."""
        if self.is_png:
            self.read_png_chunks()
            return
        try:
            parse_jpeg(self.read_content())
        except EOFError:
            raise FilmIncompleteError(_TRUNCATED_REASON) from None

    def read_content(self) -> bytes:
        return self.reader.read_range(0, self.reader.size)

    def read_png_chunks(self, *chunk_types: bytes) -> bytes:
        """Scan a PNG file to IEND, and concatenate the chunks of `chunk_types`, each with its length, type and CRC."""
        offset, chunk_type, chunks = len(PNG_SIGNATURE), b"", []
        while chunk_type != b"IEND":
            length, chunk_type = struct.unpack_from(">I4s", self.reader.read_range(offset, 12))
            if not chunk_type.isalpha():
                raise FilmFailedError(_DAMAGED_REASON)
            if chunk_type in chunk_types:
                chunks.append(self.reader.read_range(offset, 12 + length))
            offset += 12 + length
        return b"".join(chunks)

    def seek_to_start(self) -> BinaryIO:
        """Return the underlying file, positioned at offset 0."""
        self.reader.seek(0)
        return self.reader


@contextmanager
def open_film(path: Path) -> Iterator[DicomFile | PngJpegFile]:
    """Open `path` and detect its format from its content.

    Any exception but a CxrdError or a MemoryError, here or in the block, is converted to FilmFailedError.
    """
    path = Path(path)  # Callers without a type checker pass a str.
    try:
        if path.exists() and not path.is_file():  # Opening a FIFO would block.
            raise FilmDeclinedError(_UNKNOWN_FORMAT_REASON)
        with _BoundedReader(path) as reader:
            yield _parse_file(reader)
    except (CxrdError, MemoryError):
        raise
    except Exception as error:
        # A library's message may quote the header, so it is dropped.
        if isinstance(error, OSError) and error.errno:
            raise FilmFailedError(f"the file cannot be read: {os.strerror(error.errno)}") from None
        raise FilmFailedError(f"{_DAMAGED_REASON} ({type(error).__name__})") from None


def read_header(path: Path) -> Dataset | None:
    """Read the attributes that precede Pixel Data, without the header filter. Return None for PNG and JPEG.

    The result's `file_meta` always has a transfer syntax.
    """
    with open_film(path) as file:
        return file.header if isinstance(file, DicomFile) else None


def check_complete(path: Path) -> None:
    """Raise FilmIncompleteError if the file is truncated. Any other error is left for `read_film` to report."""
    try:
        with open_film(path) as file:
            file.check_complete()
    except FilmIncompleteError:
        raise
    except (FilmDeclinedError, FilmFailedError):
        return


def _parse_file(reader: _BoundedReader) -> DicomFile | PngJpegFile:
    prefix = reader.read_range(0, min(reader.size, len(_DICOM_PREAMBLE)))
    is_dicom = prefix[128:] == b"DICM" or _BARE_DATA_SET.match(prefix)
    if not is_dicom and not prefix.startswith((PNG_SIGNATURE, _JPEG_SIGNATURE)):
        if any(signature.startswith(prefix) for signature in (PNG_SIGNATURE, _JPEG_SIGNATURE, _DICOM_PREAMBLE)):
            raise FilmIncompleteError(_TRUNCATED_REASON)
        raise FilmDeclinedError(_UNKNOWN_FORMAT_REASON)
    if reader.size > MAX_FILE_BYTES:
        raise FilmDeclinedError(f"the file is over {MAX_FILE_BYTES >> 30} GiB, larger than any film")
    return _parse_dicom(reader) if is_dicom else PngJpegFile(reader, prefix.startswith(PNG_SIGNATURE))


def _parse_dicom(reader: _BoundedReader) -> DicomFile:
    pixel_element: PixelElement | None = None

    def stop_at_pixel_data(tag: int, vr: str | None, length: int) -> bool:
        nonlocal pixel_element
        if tag == _PIXEL_DATA_TAG and pixel_element is None:
            pixel_element = PixelElement(reader.tell(), length, vr)
        return pixel_element is not None

    reader.seek(0)
    try:
        file_dataset = read_partial(reader, stop_at_pixel_data, force=True)
    except Exception:
        if reader.short_read_lengths:
            raise FilmIncompleteError(_TRUNCATED_REASON) from None
        raise
    # A plain Dataset holds no reference to the open file, so it can be copied and pickled.
    header = Dataset(file_dataset)
    header.file_meta = file_dataset.file_meta
    is_implicit_vr, is_little_endian = file_dataset.original_encoding
    header.set_original_encoding(is_implicit_vr, is_little_endian, file_dataset.original_character_set)

    sop_class_uid = get_sop_class_uid(header)
    if sop_class_uid == uid.MediaStorageDirectoryStorage:
        raise FilmDeclinedError("a DICOMDIR is an index, not an image")
    # Parsing a complete data set without Pixel Data ends with exactly one read that returns no bytes.
    if pixel_element is None and reader.short_read_lengths != [0]:
        raise FilmIncompleteError(_TRUNCATED_REASON) if reader.short_read_lengths else FilmFailedError(_DAMAGED_REASON)
    if file_dataset.preamble is None and not re.fullmatch(r"[0-9.]+", sop_class_uid):
        raise FilmDeclinedError(_UNKNOWN_FORMAT_REASON)
    if reader.is_deflated:
        header.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    elif not get_code_string(header.file_meta, "TransferSyntaxUID"):
        # Encapsulated Pixel Data then fails in the decoder: its compression is never inferred.
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit_vr else explicit_syntax
    return DicomFile(reader, header, pixel_element)
