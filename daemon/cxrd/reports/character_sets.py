"""The character set of a report, chosen so that the report holds the same bytes as its film's header.

An archive that compares bytes, or that applies its own default to a film without Specific Character Set, then finds
the same patient in both.
"""

import unicodedata
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.charset import python_encoding

from cxrd_models.dicom.attributes import UNDECLARED_CODEC, get_raw_bytes, get_string, list_codecs

_IDENTITY_TEXT_KEYWORDS = ("PatientID", "IssuerOfPatientID", "AccessionNumber", "PatientName", "StudyID")
_DESCRIPTIVE_TEXT_KEYWORDS = ("ReferringPhysicianName", "StudyDescription", "InstitutionName")
_TERMS_BY_CODEC = {codec: term for term, codec in python_encoding.items() if not term.startswith("ISO 2022")}
_ASCII_REPLACEMENTS = {
    "\N{GREATER-THAN OR EQUAL TO}": ">=",
    "\N{LESS-THAN OR EQUAL TO}": "<=",
    "\N{PLUS-MINUS SIGN}": "+/-",
    "\N{MULTIPLICATION SIGN}": "x",
    "\N{DEGREE SIGN}": " degrees",
    "\N{NO-BREAK SPACE}": " ",
    "\N{EN DASH}": "-",
    "\N{EM DASH}": "-",
    "\N{LEFT SINGLE QUOTATION MARK}": "'",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{LEFT DOUBLE QUOTATION MARK}": '"',
    "\N{RIGHT DOUBLE QUOTATION MARK}": '"',
}


@dataclass(frozen=True)
class CharacterSet:
    """A value of Specific Character Set, and its Python codec. `term` is empty if the attribute is to be omitted."""

    term: str
    codec: str

    def encode_text(self, text: str, *, is_prose: bool) -> bytes:
        """Encode `text`, or raise UnicodeEncodeError. Prose is reduced to ASCII if the character set is undeclared."""
        if self.codec == "utf-8":
            return text.encode(errors="replace")
        return (convert_to_ascii(text) if is_prose and not self.term else text).encode(self.codec)


UTF_8 = CharacterSet("ISO_IR 192", "utf-8")
UNDECLARED = CharacterSet("", UNDECLARED_CODEC)


def select_character_set(film: Dataset) -> CharacterSet:
    """Return the character set of `film` if UTF-8 would change the bytes that a report copies, and otherwise UTF-8.

    Text with ISO 2022 escape sequences is converted to UTF-8, because no codec reproduces those sequences.
    """
    codecs = list_codecs(film)
    is_undeclared = codecs == [UNDECLARED_CODEC]
    if not is_undeclared and (len(codecs) > 1 or codecs[0] not in _TERMS_BY_CODEC):
        return UTF_8
    # Descriptive text in a declared character set can be converted, and nothing is matched on it.
    for keyword in _IDENTITY_TEXT_KEYWORDS + (_DESCRIPTIVE_TEXT_KEYWORDS if is_undeclared else ()):
        raw_value = get_raw_bytes(film, keyword)
        if raw_value is None or raw_value.isascii():
            continue
        if codecs == [python_encoding[UTF_8.term]] or raw_value == get_string(film, keyword, exact=True).encode():
            return UTF_8
        return UNDECLARED if is_undeclared else CharacterSet(_TERMS_BY_CODEC[codecs[0]], codecs[0])
    return UTF_8


def convert_to_ascii(text: str) -> str:
    """Replace each non-ASCII character by an equivalent, by its base letter, or else by its code point."""
    return text if text.isascii() else "".join(map(_convert_character, unicodedata.normalize("NFC", text)))


def _convert_character(character: str) -> str:
    base_character = unicodedata.normalize("NFD", character)[0]
    # Only letters lose their marks: the base character of "not equal to" is "=".
    if character.isascii() or (base_character.isascii() and base_character.isalpha()):
        return base_character
    return _ASCII_REPLACEMENTS.get(character, f"[U+{ord(character):04X}]")
