"""Escape sequences (HL7 v2 2.7), and the assembly of fields into a segment.

python-hl7's implementation is not used. Its escaping turns a line feed or a non-ASCII letter into a sequence that
receivers cannot decode. Its unescaping turns highlighting into underscores, always decodes hexadecimal data as Latin-1,
and drops all text after an unpaired escape character.
"""

import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property

from cxrd.hl7.errors import MessageError

NULL = '""'  # as a complete value, this tells the receiver to delete its stored value
_LINE_BREAK_COMMANDS = (".br", ".sp", ".ce")
_SPACING_COMMANDS = (".in", ".ti", ".sk")
_DELIMITER_ESCAPE_LETTERS = "FSRET"  # in the order of the fields of Delimiters
_CONTROL_CODE_POINTS = (*range(0x20), 0x7F)
# Maps the code points of the error handler `surrogateescape` to Windows-1252, which leaves five bytes undefined.
_UNDECODED_BYTE_TABLE = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(0x80, 0x100)
}


@dataclass(frozen=True)
class Delimiters:
    """A message's delimiters, in the order of MSH-1 and MSH-2."""

    field: str = "|"
    component: str = "^"
    repetition: str = "~"
    escape: str = "\\"
    subcomponent: str = "&"

    def escape_text(self, text: str) -> str:
        """Escape delimiters and control characters, so that `text` cannot end a field, a segment or an MLLP frame."""
        if text == NULL:
            return f"{self.escape}X2222{self.escape}"
        return text.translate(self._escape_table)

    def join_components(self, *components: str) -> str:
        """Escape and join `components`, omitting trailing empty ones."""
        return self.component.join(map(self.escape_text, components)).rstrip(self.component)

    def join_subcomponents(self, *subcomponents: str) -> str:
        """Escape and join `subcomponents`, omitting trailing empty ones."""
        return self.subcomponent.join(map(self.escape_text, subcomponents)).rstrip(self.subcomponent)

    def format_segment(self, name: str, fields: Mapping[int, str]) -> str:
        """Return a terminated segment. `fields` maps field numbers to values that are already escaped."""
        first_number = 1
        if name == "MSH":  # MSH-1 is the field separator itself
            first_number = 2
            fields = {2: self.component + self.repetition + self.escape + self.subcomponent, **fields}
        values = (fields.get(number, "") for number in range(first_number, max(fields) + 1))
        return self.field.join([name, *values]).rstrip(self.field) + "\r"

    def unescape_text(self, value: str, codec: str) -> str:
        """Replace the escape sequences in `value`, decoding hexadecimal data with `codec`.

        An escape character outside a valid sequence is kept, because senders leave it unescaped, as in "L1\\L2".
        """
        if self.escape not in value:
            return value
        return self._escape_pattern.sub(lambda match: self._decode_sequence(match[1], codec), value)

    def _decode_sequence(self, body: str, codec: str) -> str:
        if body.startswith(("C", "M")):
            raise MessageError("it changes character set by escape sequence; have it sent in UNICODE UTF-8")
        if body.startswith("X"):
            return decode_bytes(bytes.fromhex(body.replace("X", "").replace(self.escape, "")), codec)
        if body.startswith(_LINE_BREAK_COMMANDS):
            return "\n"
        if body.startswith(_SPACING_COMMANDS):
            return " "
        return self._characters_by_letter.get(body, "")  # highlighting, fill modes and local sequences are dropped

    @cached_property
    def _characters_by_letter(self) -> dict[str, str]:
        return dict(zip(_DELIMITER_ESCAPE_LETTERS, astuple(self), strict=True)) | {"P": "#"}

    @cached_property
    def _escape_table(self) -> dict[int, str]:
        bodies = {code_point: f"X{code_point:02X}" for code_point in _CONTROL_CODE_POINTS}
        bodies |= dict(zip(map(ord, astuple(self)), _DELIMITER_ESCAPE_LETTERS, strict=True))
        return {code_point: f"{self.escape}{body}{self.escape}" for code_point, body in bodies.items()}

    @cached_property
    def _escape_pattern(self) -> re.Pattern[str]:
        """Adjacent hexadecimal sequences match as one, because the bytes of one character may be split between them."""
        escape, octets = re.escape(self.escape), "(?:[0-9A-Fa-f]{2})++"
        formatting = r"\.(?:br|sp|ce|in|ti|sk|fi|nf) ?[+-]?\d{0,9}"
        hexadecimal = f"X{octets}(?:{escape}{escape}X{octets}(?={escape}))*+"
        return re.compile(rf"{escape}([FSRETPHN]|{formatting}|{hexadecimal}|[CM]{octets}|Z\w{{1,32}}){escape}")


STANDARD_DELIMITERS = Delimiters()


def decode_bytes(data: bytes, codec: str) -> str:
    """Decode `data`, keeping each invalid non-ASCII byte for `replace_undecoded_bytes`. Raises MessageError."""
    try:
        return data.decode(codec, "surrogateescape")
    except UnicodeDecodeError:
        raise MessageError(f"it is not in {codec}; correct MSH-18, or `character_set` if that is empty") from None


def replace_undecoded_bytes(text: str) -> str:
    """Read the bytes that were invalid in the message's character set as Windows-1252, their usual source."""
    return text if text.isascii() else text.translate(_UNDECODED_BYTE_TABLE)
