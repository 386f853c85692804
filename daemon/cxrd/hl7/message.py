"""Parsing of a received message into segments. All tolerance of non-conforming syntax is in this module."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import datetime
from typing import Any

from cxrd.hl7.errors import ErrorCondition, MessageError
from cxrd.hl7.escaping import NULL, STANDARD_DELIMITERS, Delimiters, decode_bytes, replace_undecoded_bytes
from cxrd.hl7.tables import get_codec
from cxrd_models.errors import SetupError

try:
    import hl7
except ModuleNotFoundError:
    raise SetupError("HL7 needs python-hl7, which is not installed. Install cxrd with its `hl7` extra.") from None

_MAX_DELIMITER_COUNT = 200_000  # a report of 500 lines has about 7,000
_MAX_HEADER_BYTES = 4096
_PUNCTUATION = r"[!-/:-@\[-`{-~]"
_HEADER_PATTERN = re.compile(
    r"(?:\xef\xbb\xbf)?\s*"  # a UTF-8 byte order mark, decoded as Latin-1
    rf"(?P<segment>MSH(?P<separator>{_PUNCTUATION})(?P<encoding_characters>{_PUNCTUATION}{{3,5}}?)(?P=separator)[^\r\n]*)"
)
_LINE_ENDING = re.compile(r"\r\n|[\r\n\v]")
# Excludes a bare year or month, and placeholders such as 19000101.
_PLAUSIBLE_DATE = re.compile(r"(19[7-9]|2\d\d)\d{5}")
_JAPANESE_CODEC = "iso2022-jp-ext"
# Senders that declare a key often send its value, which is a superset of it.
_SUPERSET_CODECS = {"ascii": "utf-8", "latin-1": "cp1252"}


@dataclass(frozen=True, repr=False)
class Segment:
    """A parsed segment. Positions count from 1, as in HL7. An absent or null value is returned as ""."""

    _fields: Any
    delimiters: Delimiters
    _codec: str

    @property
    def name(self) -> str:
        return self.get_raw_field(0)

    def get_raw_field(self, field: int) -> str:
        """Return a field as it was sent, with its delimiters and escape sequences."""
        return str(self._fields[field]) if field < len(self._fields) else ""

    def list_repetitions(self, field: int) -> range:
        """Return the valid `repetition` arguments of `get_value` for `field`."""
        repetition_count = len(self._fields[field]) if field < len(self._fields) else 0
        return range(1, repetition_count + 1)

    def get_value(self, field: int, component: int = 1, subcomponent: int = 1, *, repetition: int = 1) -> str:
        """Return one unescaped and stripped value."""
        node = self._fields
        for index in (field, repetition - 1, component - 1, subcomponent - 1):
            children = [node] if isinstance(node, str) else node  # python-hl7 omits levels that have no delimiter
            node = children[index] if index < len(children) else ""
        return self._unescape_value(node).strip()

    def get_text(self, field: int) -> str:
        """Return a text field, one line for each repetition.

        Text has no components, so an unescaped delimiter, as in "PA & lateral", is kept as part of it.
        """
        repetitions = self._fields[field] if field < len(self._fields) else []
        return "\n".join(self._unescape_value(str(repetition)) for repetition in repetitions)

    def get_datetime(self, field: int) -> datetime | None:
        """Return a timestamp field, or None if it is absent, invalid or less precise than a day."""
        value = self.get_value(field)
        with suppress(ValueError):
            if _PLAUSIBLE_DATE.match(value):
                timestamp: datetime = hl7.parse_datetime(value)
                timestamp.utcoffset()  # raises ValueError if the offset is out of range
                return timestamp
        return None

    def is_decoded_exactly(self, field: int) -> bool:
        """Return False if part of the field is not in the message's character set, so that its text is a guess."""
        try:
            text = self.delimiters.unescape_text(self.get_raw_field(field), self._codec)
        except MessageError:
            return False
        return replace_undecoded_bytes(text) == text

    def _unescape_value(self, value: str) -> str:
        return "" if value == NULL else replace_undecoded_bytes(self.delimiters.unescape_text(value, self._codec))


EMPTY_SEGMENT = Segment((), STANDARD_DELIMITERS, "ascii")  # represents an absent segment


def find_segment(segments: Sequence[Segment], name: str) -> Segment:
    """Return the first segment called `name`, or EMPTY_SEGMENT."""
    return next((segment for segment in segments if segment.name == name), EMPTY_SEGMENT)


def list_timestamps(msh: Segment, fields: Iterable[tuple[Segment, int]]) -> list[float]:
    """Return each valid timestamp among `fields` as a Unix time. The default zone is MSH-7's, then the local one."""
    message_datetime = msh.get_datetime(7)
    default_timezone = message_datetime.tzinfo if message_datetime else None
    datetimes = filter(None, (segment.get_datetime(number) for segment, number in fields))
    return [value.replace(tzinfo=value.tzinfo or default_timezone).timestamp() for value in datetimes]


def parse_header(data: bytes) -> Segment:
    """Parse the MSH segment as Latin-1, since the character set is unknown until MSH-18 is read."""
    match = _HEADER_PATTERN.match(data[:_MAX_HEADER_BYTES].decode("latin-1"))
    if match and match.end() < _MAX_HEADER_BYTES:
        delimiters = Delimiters(match["separator"], *match["encoding_characters"][:4])
        characters = astuple(delimiters)
        if len(set(characters)) == len(characters):
            return Segment(hl7.parse(match["segment"])[0], delimiters, "latin-1")
    raise MessageError(
        "the frame does not begin with a valid MSH segment; send one message per MLLP frame, and no batches",
        ErrorCondition.SEGMENT_SEQUENCE_ERROR,
    )


def parse_segments(data: bytes, header: Segment, default_character_set: str) -> list[Segment]:
    """Decode and parse a message. Raises MessageError.

    `default_character_set` applies if MSH-18 is empty, and ASCII if it names an unsupported character set.
    """
    codec, delimiters = select_codec(header, default_character_set) or "ascii", header.delimiters
    text = decode_bytes(data[data.index(b"MSH") :], codec)
    delimiter_count = sum(map(text.count, (*astuple(delimiters), "\r", "\n", "\v")))
    if delimiter_count > _MAX_DELIMITER_COUNT:
        raise MessageError(f"the message has over {_MAX_DELIMITER_COUNT:,} delimiters; send fewer reports per message")
    message = hl7.parse("\r".join(_split_segments(text, delimiters.field)))
    segments = [Segment(fields, delimiters, codec) for fields in message]
    if any(segment.name == "MSH" for segment in segments[1:]):
        raise MessageError(
            "the frame contains a second MSH segment; send one message per MLLP frame",
            ErrorCondition.SEGMENT_SEQUENCE_ERROR,
        )
    return segments


def select_codec(header: Segment, default_character_set: str) -> str | None:
    """Return the codec for the first repetition of MSH-18, or None if it is not supported.

    Japanese is the exception: it is declared in a later repetition, after ASCII, and is switched to as in ISO 2022.
    """
    character_sets = [header.get_value(18, repetition=repetition) for repetition in header.list_repetitions(18)]
    codecs = [get_codec(character_set or default_character_set) for character_set in character_sets or [""]]
    codec = _JAPANESE_CODEC if _JAPANESE_CODEC in codecs else codecs[0]
    return codec and _SUPERSET_CODECS.get(codec, codec)


def _split_segments(text: str, field_separator: str) -> Iterator[str]:
    """Yield the text of each segment. Segments may end in CR, LF or CR LF.

    A line that does not start a segment is appended to the previous one, as text with an unescaped line break.
    """
    segment_start = re.compile(rf"[A-Z][A-Z0-9]{{2}}(?P<separator>{re.escape(field_separator)}|$)")
    first_line, *lines = _LINE_ENDING.split(text.rstrip())
    parts = [first_line]
    for line in lines:
        match = segment_start.match(line)
        # After an OBX, a line of three capitals with no separator is report text, not an empty segment.
        if match is None or (not match["separator"] and parts[0].startswith("OBX")):
            parts += ["\n", line]
        elif line.startswith("ADD"):  # the continuation of a long segment
            parts.append(line[len("ADD|") :])
        else:
            yield "".join(parts).rstrip("\n")
            parts = [line]
    yield "".join(parts)
