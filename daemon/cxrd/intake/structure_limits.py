"""Limits on the structure of a DICOM object, checked from tags and lengths alone.

pydicom has no such limits, and it runs in the daemon's process, where 8 bytes of a file can become a 1 KB object.
"""

import io
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pydicom.datadict import dictionary_has_tag, dictionary_VR
from pydicom.uid import ExplicitVRBigEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from cxrd_models.dicom.deflate import open_inflated
from cxrd_models.errors import FilmDeclinedError, FilmIncompleteError

MAX_DEPTH = 64
MAX_ELEMENTS = 500_000  # a film has a few hundred, and an enhanced CT or MR about 150 per frame
MAX_HEADER_MB = 128

# PS3.5 7.1 and 7.5
_ITEM_TAG = 0xFFFEE000
_ITEM_DELIMITER_TAG = 0xFFFEE00D
_SEQUENCE_DELIMITER_TAG = 0xFFFEE0DD
_TRANSFER_SYNTAX_TAG = 0x00020010
_PIXEL_DATA_TAG = 0x7FE00010
_UNDEFINED_LENGTH = 0xFFFFFFFF
_LONG_LENGTH_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_32)
# The group, element number and length of an element with implicit VR.
_LITTLE_ENDIAN_HEADER = struct.Struct("<HHL")
_BIG_ENDIAN_HEADER = struct.Struct(">HHL")
# Group numbers as they are encoded.
_COMMAND_GROUP = b"\0\0"
_FILE_META_GROUP = b"\x02\0"
_GROUP_8_LITTLE_ENDIAN = b"\x08\0"
_GROUP_8_BIG_ENDIAN = b"\0\x08"

_PREAMBLE_BYTES = 128
_MAGIC = b"DICM"
_MAX_UID_LENGTH = 64
_SEARCH_BLOCK_BYTES = 4096


def check_structure(path: Path) -> None:
    """Raise FilmDeclinedError if the file at `path` exceeds a limit.

    A Deflated file is checked after inflation, which can raise FilmFailedError. Any other file that is truncated,
    corrupt or not DICOM passes, and its reader reports the error.
    """
    raw_file, size = open_inflated(path)
    with io.BufferedReader(raw_file) as file, suppress(EOFError):
        prefix = file.read(_PREAMBLE_BYTES + len(_MAGIC))
        if prefix[_PREAMBLE_BYTES:] != _MAGIC:
            if not prefix.startswith((_FILE_META_GROUP, _GROUP_8_LITTLE_ENDIAN, _GROUP_8_BIG_ENDIAN)):
                return
            file.seek(0)
        _StructureScanner(file, size).scan_file()


class _StructureScanner:
    """Traverses a file's elements. It infers the encoding wherever pydicom does, so that both see the same elements.

    Its methods raise EOFError at the end of the file, or of the innermost sequence with a defined length.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._offset = file.tell()
        self._end_offset = size
        self._header_format = _LITTLE_ENDIAN_HEADER
        self._element_count = 0

    def scan_file(self) -> None:
        transfer_syntax = b""
        # Each of these groups has its own encoding. Some old archives store the command set.
        for group in (_FILE_META_GROUP, _COMMAND_GROUP):
            is_explicit = self._has_explicit_vr()
            while self._peek_bytes(2) == group:
                tag, vr, length = self._read_element_header(is_explicit)
                if tag == _TRANSFER_SYNTAX_TAG:
                    transfer_syntax = self._peek_bytes(min(length, _MAX_UID_LENGTH)).strip(b"\0 ")
                self._scan_value(tag, vr, length, is_explicit, depth=0)
        if transfer_syntax == ExplicitVRBigEndian.encode() or (
            not transfer_syntax and self._peek_bytes(2) == _GROUP_8_BIG_ENDIAN
        ):
            self._header_format = _BIG_ENDIAN_HEADER
        self._scan_dataset(_UNDEFINED_LENGTH, self._has_explicit_vr(), depth=0)

    def _scan_dataset(self, dataset_length: int, is_explicit: bool, depth: int) -> None:
        start_offset = self._offset
        while self._offset - start_offset < dataset_length:
            tag, vr, length = self._read_element_header(is_explicit)
            if tag == _ITEM_DELIMITER_TAG:
                return
            if tag == _PIXEL_DATA_TAG and depth == 0:  # cxrd reads no element after it
                if length == _UNDEFINED_LENGTH:
                    self._skip_fragments()
                return
            self._scan_value(tag, vr, length, is_explicit, depth)

    def _scan_value(self, tag: int, vr: bytes, length: int, is_explicit: bool, depth: int) -> None:
        is_sequence = vr == b"SQ" or (vr in (b"", b"UN") and self._is_implied_sequence(tag, vr, length))
        if length != _UNDEFINED_LENGTH:
            value_end_offset = self._offset + length
            if is_sequence:  # pydicom parses it from a separate buffer, so corruption in it affects no later element
                outer_end_offset = self._end_offset
                self._end_offset = min(value_end_offset, outer_end_offset)
                with suppress(EOFError):
                    self._scan_sequence(is_explicit, depth + 1)
                self._end_offset = outer_end_offset
            self._advance_to(value_end_offset)
        elif is_sequence:
            self._scan_sequence(is_explicit, depth + 1)
        else:
            self._skip_delimited_value()

    def _is_implied_sequence(self, tag: int, vr: bytes, length: int) -> bool:
        """Return whether pydicom parses an element with no VR, or with VR UN, as a sequence.

        A private element with a defined length stays unparsed, because cxrd never accesses it.
        """
        if vr and length == _UNDEFINED_LENGTH:
            return True
        if dictionary_has_tag(tag):
            return dictionary_VR(tag) == "SQ"
        return length == _UNDEFINED_LENGTH and self._peek_bytes(4) == self._encode_tag(_ITEM_TAG)

    def _scan_sequence(self, is_explicit: bool, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _make_limit_error(f"sequences more than {MAX_DEPTH} deep")
        while True:
            tag, _, length = self._read_element_header(is_explicit=False)
            if tag == _SEQUENCE_DELIMITER_TAG:
                return
            self._scan_dataset(length, is_explicit and self._has_explicit_vr(), depth)

    def _skip_delimited_value(self) -> None:
        """Skip a value of undefined length: either fragments, or any bytes up to the first sequence delimiter."""
        start_offset = self._offset
        with suppress(EOFError):
            if self._skip_fragments() == _SEQUENCE_DELIMITER_TAG:
                self._advance_to(self._offset)  # checks the size limit
                return
        self._offset = start_offset
        delimiter = self._encode_tag(_SEQUENCE_DELIMITER_TAG)
        while True:
            block = self._peek_bytes(_SEARCH_BLOCK_BYTES)
            if (index := block.find(delimiter)) >= 0:
                self._advance_to(self._offset + index + self._header_format.size)
                return
            if len(block) < _SEARCH_BLOCK_BYTES:
                raise EOFError
            overlap = len(delimiter) - 1  # the delimiter may span two blocks
            self._advance_to(self._offset + _SEARCH_BLOCK_BYTES - overlap)

    def _skip_fragments(self) -> int:
        """Skip consecutive items, and return the tag that follows them."""
        while True:
            tag, _, length = self._read_element_header(is_explicit=False)
            if tag != _ITEM_TAG:
                return tag
            self._offset += length

    def _read_element_header(self, is_explicit: bool) -> tuple[int, bytes, int]:
        """Return the next element's tag, VR (empty if implicit) and value length."""
        header = self._read_bytes(self._header_format.size)
        self._element_count += 1
        if self._element_count > MAX_ELEMENTS:
            if not any(header):  # a copy in progress that has preallocated the file
                raise FilmIncompleteError("the file turns to zeros; send or copy it again")
            raise _make_limit_error(f"more than {MAX_ELEMENTS:,} elements and items")
        group, element_number, length = self._header_format.unpack(header)
        vr = header[4:6] if is_explicit and b"AA" <= header[4:6] <= b"ZZ" else b""
        if vr in _LONG_LENGTH_VRS:
            _, _, length = self._header_format.unpack(header[:4] + self._read_bytes(4))
        elif vr:  # the 16 bits after the VR
            length = length >> 16 if self._header_format is _LITTLE_ENDIAN_HEADER else length & 0xFFFF
        return group << 16 | element_number, vr, length

    def _encode_tag(self, tag: int) -> bytes:
        return self._header_format.pack(tag >> 16, tag & 0xFFFF, 0)[:4]

    def _has_explicit_vr(self) -> bool:
        """Return whether the next element appears to have a VR."""
        vr = self._peek_bytes(6)[4:]
        return vr.isalpha() and vr.isupper()

    def _advance_to(self, offset: int) -> None:
        if min(offset, self._end_offset) > MAX_HEADER_MB * 1_000_000:
            raise _make_limit_error(f"more than {MAX_HEADER_MB} MB besides its pixels")
        self._offset = offset

    def _read_bytes(self, size: int) -> bytes:
        data = self._peek_bytes(size)
        if len(data) < size:
            raise EOFError
        self._offset += size
        return data

    def _peek_bytes(self, size: int) -> bytes:
        self._file.seek(self._offset)
        return self._file.read(max(0, min(size, self._end_offset - self._offset)))


def _make_limit_error(description: str) -> FilmDeclinedError:
    return FilmDeclinedError(f"the object has {description}, which no film or report has; send only those")
