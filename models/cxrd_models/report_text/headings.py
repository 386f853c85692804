"""Split a report's text into sections at its headings."""

import re
import unicodedata
from collections.abc import Iterator
from enum import StrEnum, auto
from functools import lru_cache
from typing import NamedTuple

from cxrd_models.report_text import cues
from cxrd_models.report_text.markup import convert_markup


class SectionType(StrEnum):
    """The values are the keys of `section_types` in headings.toml, which describes each."""

    FINDINGS = auto()
    COMMENT = auto()
    ADDENDUM = auto()
    IMPRESSION = auto()
    SUMMARY = auto()
    INTERPRETATION = auto()
    DIAGNOSIS = auto()
    ADVICE = auto()
    FURTHER = auto()
    HISTORY = auto()
    PRIOR = auto()
    EXAM = auto()
    FIELD = auto()
    ACCESSION = auto()
    SIGNATURE = auto()
    TITLE = auto()


class Section(NamedTuple):
    section_type: SectionType
    text: str


class _Heading(NamedTuple):
    """`start` and `end` are offsets in the heading's line."""

    start: int
    end: int
    section_type: SectionType


_HEADING_DATA = cues.load_data_file("headings.toml")
_TYPE_BY_HEADING = {
    heading: SectionType(type_name)
    for type_name, headings in _HEADING_DATA["section_types"].items()
    for heading in cues.split_phrases(headings)
}
_MAX_HEADING_CHARACTERS = 80  # including markup; this bounds the work at each colon
_BODY_TYPES = (SectionType.FINDINGS, SectionType.COMMENT, SectionType.IMPRESSION, SectionType.ADDENDUM)
_CONCLUSION_TYPES = (SectionType.IMPRESSION, SectionType.SUMMARY, SectionType.INTERPRETATION, SectionType.DIAGNOSIS)
_INLINE_TYPES = (*_BODY_TYPES, SectionType.HISTORY, SectionType.EXAM, SectionType.PRIOR, SectionType.DIAGNOSIS)

_INVISIBLE_CHARACTERS = str.maketrans("\xa0\u202f", "  ", "\0\xad\u200b\ufeff")
LIST_ITEM = re.compile(r"\s{0,80}(?:\d{1,2}[.)]|[-*•])\s")
_MARKUP = r"[\s#*_=>\[•+-]*+"
_NUMBERING = r"(?:\(?(?:\d{1,2}|[IVX]{1,4}|[A-Ha-h])[.)][\s*_]*)?"
_LABEL = re.compile(rf"{_MARKUP}{_NUMBERING}([^\W\d_].*)")
_LAST_SENTENCE = re.compile(rf"[.!?;][\"')]?((?:\s{_NUMBERING})?[^.!?;]*)$")
_WORD_START = re.compile(r"(?<=\s)[*_]*[^\W\d_]")
# A colon that is not part of a time, or a dash between spaces.
_DELIMITER = re.compile(r"[:\uff1a](?:(?<!\d:)|(?!\d))(?:-(?!\w))?(?:[*_]+(?!\w))?|[-\u2013\u2014](?<=\s.)-?(?=\s)")
_UPPER_CASE_HEADING = re.compile(r"\s*([A-Z]{7,11})\s+(?=[A-Z][a-z]|1[.)]\s)")
_SIGNATURE_PHRASE = rf"[ \t*_(\[-]{{0,12}}+(?i:{cues.build_phrase_pattern(_HEADING_DATA['signatures'])}):?"
_INLINE_SIGNATURE = re.compile(rf"[.!?](?<!Dr\.)({_SIGNATURE_PHRASE})")
_SIGNATURE_LINE = re.compile(rf"\s*+{_SIGNATURE_PHRASE}")
_NAME = r"[A-Z][\w.'-]*"
_DEGREE = cues.build_phrase_pattern(_HEADING_DATA["degrees"])
_SIGNATORY = re.compile(rf"\s*(?:Dr\.?(?: {_NAME}){{1,3}}|(?:{_NAME},? ){{2,4}}{_DEGREE}\.?)\s*")
_ADDENDUM = re.compile(r"[\s#*_=-]{0,20}(?i:addendum)\b,?((?:[^:]|:\d){0,80}(?::(?!\d)|$))?")
_BYLINE = re.compile(r"\W*(?:\d|(?i:to|by|on|dated|added|created)\b)")
_FINDING_AGE = re.compile(r"(?i)\s*age: *(?:acute|subacute|chronic|old|heal|indeterminate)")  # not the patient's
_CONTINUATION = re.compile(r"\s*(?:on|upon|of|with)\b")


def lookup_section_type(heading: str) -> SectionType | None:
    """Return the type that headings.toml gives `heading`, ignoring case, digits and punctuation."""
    return _TYPE_BY_HEADING.get(" ".join(cues.split_words(heading)))


def split_at_headings(text: str, initial_type: SectionType = SectionType.TITLE) -> list[Section]:
    """Return the text before the first heading, as a section of `initial_type`, and a section for each heading."""
    lines = _normalise_characters(convert_markup(text)).strip().splitlines()
    if not lines:
        return [Section(initial_type, "")]
    text = "\n".join(lines)
    sections = []
    section_type, section_start, line_start = initial_type, 0, 0
    is_after_conclusion = initial_type in _CONCLUSION_TYPES
    was_lower_case = False
    for previous_line, line, next_line in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        for heading in _find_headings(previous_line, line, next_line, was_lower_case) if line else ():
            heading_start = line_start + heading.start
            if heading_start < section_start:
                continue
            if heading.section_type in (SectionType.ADVICE, SectionType.FURTHER):
                # These start a section only after the impression, and not as an item of its list.
                is_list_item = (
                    section_type in _CONCLUSION_TYPES
                    and LIST_ITEM.match(text, section_start)
                    and LIST_ITEM.match(text, heading_start)
                )
                if is_list_item or not is_after_conclusion:
                    continue
            sections.append(Section(section_type, text[section_start:heading_start]))
            section_type, section_start = heading.section_type, line_start + heading.end
            if section_type in _CONCLUSION_TYPES:
                is_after_conclusion = True
            elif section_type in _BODY_TYPES:
                is_after_conclusion = False
            was_lower_case = line[heading.start : heading.end].islower()
        line_start += len(line) + 1
    return [*sections, Section(section_type, text[section_start:])]


def _normalise_characters(text: str) -> str:
    """Replace the non-breaking and zero-width characters of word processors, which would prevent a word's match."""
    if text.isascii() and "\0" not in text:
        return text
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE_CHARACTERS))


def _find_headings(previous_line: str, line: str, next_line: str, was_lower_case: bool) -> list[_Heading]:
    """Return the headings in `line`, in order. `was_lower_case` is the letter case of the previous heading."""
    headings = list(_find_delimited_headings(line, was_lower_case)) if _DELIMITER.search(line) else []
    if not headings and (standalone := _match_standalone_heading(line, next_line)):
        return [standalone]
    if upper_case := _UPPER_CASE_HEADING.match(line):
        section_type = lookup_section_type(upper_case[1])
        if section_type in _BODY_TYPES:
            headings.append(_Heading(0, upper_case.end(), section_type))
    if addendum := _ADDENDUM.match(line):
        # An addendum's heading often includes its date and author.
        remainder = addendum[1] or ""
        is_byline = not cues.has_term(remainder) and (remainder.endswith(":") or _BYLINE.match(remainder))
        end = addendum.end() if is_byline else addendum.end() - len(remainder)
        headings.append(_Heading(0, end, SectionType.ADDENDUM))
    # "...as was\nreported by" is a wrapped sentence, not a signature.
    is_wrapped = line.lstrip()[:1].islower() and previous_line.rstrip()[-1:].isalpha()
    if not is_wrapped and (signature := _SIGNATURE_LINE.match(line)):
        headings.append(_Heading(*signature.span(), SectionType.SIGNATURE))
    headings += [_Heading(*match.span(1), SectionType.SIGNATURE) for match in _INLINE_SIGNATURE.finditer(line)]
    return sorted(headings, key=lambda heading: heading.start)


def _match_standalone_heading(line: str, next_line: str) -> _Heading | None:
    """Match a heading or a signatory's name that is the whole of `line`."""
    line = line.rstrip()
    if len(line.lstrip()) > _MAX_HEADING_CHARACTERS:
        return None
    if section_type := _parse_label(line):
        is_in_sentence = line.islower() and (line.endswith((".", ",")) or _CONTINUATION.match(next_line))
        return None if is_in_sentence or line.endswith("?") else _Heading(0, len(line), section_type)
    if _SIGNATORY.fullmatch(line) and not cues.is_observation(line):
        return _Heading(0, len(line), SectionType.SIGNATURE)
    return None


def _find_delimited_headings(line: str, was_lower_case: bool) -> Iterator[_Heading]:
    """Yield the headings in `line` that end in a colon or a dash."""
    clause_start = 0
    can_start_heading = True  # the clause starts the line or follows a heading
    for delimiter in _DELIMITER.finditer(line):
        clause = line[max(clause_start, delimiter.start() - _MAX_HEADING_CHARACTERS) : delimiter.start()]
        is_colon = delimiter[0][0] in ":\uff1a"
        label, section_type = clause, None
        if can_start_heading and delimiter.start() - clause_start <= _MAX_HEADING_CHARACTERS:
            section_type = _parse_label(clause)
        if not section_type:
            last_sentence = _LAST_SENTENCE.search(clause)
            if last_sentence:
                label, section_type = last_sentence[1], _parse_label(last_sentence[1])
            if not section_type and is_colon:
                starts_sentence = clause_start == 0 or bool(last_sentence)
                label, section_type = _match_inline_heading(label, was_lower_case, starts_sentence=starts_sentence)
        if _FINDING_AGE.match(line):
            section_type = None
        if section_type:
            yield _Heading(delimiter.start() - len(label), delimiter.end(), section_type)
            was_lower_case = label.islower()
        if section_type or is_colon:
            clause_start, can_start_heading = delimiter.end(), bool(section_type)


def _match_inline_heading(
    clause: str, was_lower_case: bool, *, starts_sentence: bool
) -> tuple[str, SectionType | None]:
    """Return the label and type of a heading in the last three words of `clause`, where line breaks were lost.

    "cough FINDINGS" has one. "Other Findings" has none, because its first word qualifies the second.
    """
    for word in list(_WORD_START.finditer(clause))[-3:]:
        label, preceding_words = clause[word.start() :], clause[: word.start()].split()
        section_type = lookup_section_type(label)
        # Within a sentence, "correction:" corrects the words before it and starts no section.
        if section_type not in _INLINE_TYPES or cues.split_words(label) == ["correction"]:
            continue
        is_qualified = (
            starts_sentence
            and 0 < len(preceding_words) <= 2
            and preceding_words[-1].strip("*_#").istitle() == label.istitle()
            and preceding_words[-1].isupper() == label.isupper()
        )
        is_heading = was_lower_case if label.islower() else not is_qualified
        if is_heading:
            return label, section_type
    return "", None


@lru_cache(maxsize=256)
def _parse_label(text: str) -> SectionType | None:
    """Return the section type of `text`, ignoring markup and numbering before it."""
    label = _LABEL.fullmatch(text)
    return lookup_section_type(label[1]) if label else None
