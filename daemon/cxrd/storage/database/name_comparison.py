"""Whether two systems' versions of a patient's name and birth date contradict each other."""

import re
import unicodedata
from contextlib import suppress

# The encodings that modalities and interface engines use without declaring them.
_UNDECLARED_CODECS = (
    *("utf-8", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp866", "koi8-r"),
    *("iso8859-2", "iso8859-5", "gb18030", "big5", "cp932", "euc-jp", "cp949"),
)
# Undeclared bytes are read as Latin-1 in DICOM, and as Windows-1252 in HL7.
_CP1252_TO_LATIN_1 = {
    ord(character): byte for byte in range(0x80, 0xA0) for character in bytes([byte]).decode("cp1252", "ignore")
}


def has_birth_date_conflict(first_date: str, second_date: str) -> bool:
    dates = set(map(_normalise_date, (first_date, second_date)))
    return len(dates) == 2 and all(dates)


def is_same_birth_date(first_date: str, second_date: str) -> bool:
    return _normalise_date(first_date) == _normalise_date(second_date) != ""


def _normalise_date(date: str) -> str:
    return re.sub(r"\D", "", date).strip("0")


def is_same_name(first_name: str, second_name: str) -> bool:
    """Return whether the names have the same words. One of two or more words may lack a middle name or a title."""
    shorter, longer = sorted(map(_split_name, (first_name, second_name)), key=len)
    return shorter <= longer if len(shorter) > 1 else bool(shorter) and shorter == longer


def has_name_conflict(first_name: str, second_name: str) -> bool:
    """Systems format and encode names differently, so only names with no common word in any encoding conflict."""
    if not _split_name(first_name).isdisjoint(_split_name(second_name)):
        return False
    first_words, second_words = _list_possible_words(first_name), _list_possible_words(second_name)
    # A single letter is no evidence here, because one codec or another turns many bytes into it.
    has_common_word = any(
        len(word) > 1 or unicodedata.east_asian_width(word) == "W" for word in first_words & second_words
    )
    return bool(first_words and second_words) and not has_common_word


def _list_possible_words(name: str) -> set[str]:
    """Return the words of `name` and, if it can be the result of a wrong decoding, those in _UNDECLARED_CODECS."""
    words = _split_name(name)
    if not name.isascii():
        with suppress(UnicodeEncodeError):
            name_bytes = name.translate(_CP1252_TO_LATIN_1).encode("latin-1")
            words.update(*(_split_name(name_bytes.decode(codec, "replace")) for codec in _UNDECLARED_CODECS))
    return words


def _split_name(name: str) -> set[str]:
    """Return the words of `name`, without initials."""
    return {word for word in list_name_words(name) if len(word) > 1 or not word.isascii()}


def list_name_words(name: str) -> list[str]:
    """Return the words of `name`, without case and accents. `studies.name_key` stores them."""
    decomposed = unicodedata.normalize("NFKD", name.casefold())
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    return re.findall(r"[^\W_]+", unaccented)
