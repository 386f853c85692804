"""Extract findings that follow a history, a comparison or a header line and have no heading of their own."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from cxrd_models.report_text import cues
from cxrd_models.report_text.headings import Section, SectionType, lookup_section_type


class FindingsContext(Enum):
    """The findings that the report has outside a section.

    The more certain those are, the less of the section is retained as possible findings.
    """

    NONE = auto()
    UNLABELLED = auto()
    LABELLED = auto()


class _Sentence(NamedTuple):
    text: str
    start: int
    is_on_first_line: bool


_SENTENCE_OPENER = cues.build_phrase_pattern(cues.CUES["openers"].title())
_SENTENCE_BREAK = re.compile(
    rf"(?<=[.!?])(?<!Dr\.)(?<!vs\.)\s+|(?<=\w[.!?])(?=[A-Z][a-z])|\n\s*| (?<=[a-z\d;] )(?={_SENTENCE_OPENER} [a-z])"
)
_JOINING_WORDS = frozenset(cues.split_phrases(cues.CUES["joiners"]))
_LEADING_NONE = re.compile(r"\Anone[,;]?\s+", re.IGNORECASE)
_LEGEND_ENTRY = re.compile(r"(?i)(?<!\w)\S\)? ?(?:= ?[a-z]|(?:present|absent|none|mild|moderate|severe)\b)")
_SIDE = re.compile(r"(?i)\b(?:left|right|bilateral)\b")
_MIN_WRAP_WIDTH = 40  # No editor wraps a line shorter than this.
_HISTORY_TYPES = (SectionType.HISTORY, SectionType.PRIOR)


def extract_unlabelled_findings(section: Section, context: FindingsContext) -> str:
    """Return the text from the first sentence that is certainly a finding, after earlier sentences that may be one."""
    text = section.text.strip()
    if context is FindingsContext.LABELLED and section.section_type in _HISTORY_TYPES and ":" not in text:
        return ""
    starts_below_heading = section.text.lstrip(" \t").startswith("\n")
    possible_findings: list[str] = []
    for sentence in _split_sentences(text):
        if not _is_possible_finding(sentence, section.section_type, context, starts_below_heading):
            continue
        if cues.has_term(sentence.text) or cues.has_subheading(sentence.text):
            remainder = text[sentence.start :] if sentence.start else _LEADING_NONE.sub("", text)
            return "".join(possible_findings) + remainder
        separator = _SENTENCE_BREAK.match(text, sentence.start + len(sentence.text))
        possible_findings.append(sentence.text + (separator[0] if separator else ""))
    return "".join(possible_findings)


def _is_possible_finding(
    sentence: _Sentence, section_type: SectionType, context: FindingsContext, starts_below_heading: bool
) -> bool:
    text = sentence.text
    if ":" in text and lookup_section_type(text.partition(":")[0]) is SectionType.FURTHER:
        return True
    if len(_LEGEND_ENTRY.findall(text)) > 1:  # Without its legend, a form cannot be read.
        return True
    if not sentence.is_on_first_line and cues.has_subheading(text) and not cues.is_exam_name(text):
        return True
    ends_findings = section_type is SectionType.SIGNATURE and context is FindingsContext.NONE
    if (ends_findings or section_type is SectionType.EXAM) and cues.is_caveat(text):
        return True
    if context is FindingsContext.LABELLED:
        return _is_finding_outside_labelled_findings(sentence, section_type)
    if section_type in _HISTORY_TYPES:
        return _is_finding_after_history(sentence, context)
    if section_type is SectionType.EXAM:
        return _is_finding_after_exam(sentence, starts_below_heading)
    if section_type is SectionType.TITLE:
        return _is_finding_in_title(text, context)
    if cues.is_history(text) or cues.is_exam_name(text):
        return False
    is_field_value = sentence.is_on_first_line and (sentence.start == 0 or not text.endswith("."))
    may_belong_to_heading = (
        is_field_value or section_type is SectionType.SIGNATURE or context is not FindingsContext.NONE
    )
    return cues.is_observation(text) or not may_belong_to_heading


def _is_finding_outside_labelled_findings(sentence: _Sentence, section_type: SectionType) -> bool:
    """Accept only prose, because titles, order fields and disclaimers also name diseases."""
    text = sentence.text
    if section_type in _HISTORY_TYPES or ":" in text or cues.is_history(text):
        return False
    if section_type is SectionType.TITLE:
        return cues.is_assertion(text) or (text.endswith(".") and cues.is_observation(text))
    return not sentence.is_on_first_line and cues.is_assertion(text)


def _is_finding_after_history(sentence: _Sentence, context: FindingsContext) -> bool:
    if sentence.start == 0 or (sentence.is_on_first_line and context is FindingsContext.UNLABELLED):
        return cues.is_assertion(sentence.text)
    return not cues.is_history(sentence.text) and not cues.is_exam_name(sentence.text)


def _is_finding_after_exam(sentence: _Sentence, starts_below_heading: bool) -> bool:
    text = sentence.text
    # "Query left pneumothorax" may be the radiologist's hedge, and not the clinician's question.
    is_located = sentence.start > 0 and cues.has_term(text) and bool(_SIDE.search(text))
    if cues.is_exam_name(text) or (cues.is_history(text) and not is_located):
        return False
    if sentence.start > 0:
        return True
    # A heading with no text on its own line may be an empty field, which the findings follow directly.
    is_informative = cues.has_term(text) or (starts_below_heading and cues.count_non_exam_words(text) > 2)
    return is_informative and not cues.is_prior_finding(text)


def _is_finding_in_title(text: str, context: FindingsContext) -> bool:
    if cues.is_exam_name(text):
        return False
    if context is FindingsContext.NONE:
        return True
    is_prose = text.endswith(".") and len(text) > 5  # A letterhead has no full stop.
    return not cues.is_history(text) and (cues.is_observation(text) or is_prose)


def _split_sentences(text: str) -> Iterator[_Sentence]:
    """Yield the sentences of `text`. A line break ends a sentence, unless the line was wrapped."""
    first_line_end = len(text.partition("\n")[0])
    start = line_start = 0
    for separator in _SENTENCE_BREAK.finditer(text):
        preceding_words = text[max(start, separator.start() - 12) : separator.start()].split()
        follows_joining_word = bool(preceding_words) and preceding_words[-1].lower() in _JOINING_WORDS
        continues = follows_joining_word  # "No Left effusion"
        if "\n" in separator[0]:
            line = text[line_start : separator.start()].rstrip()
            line_start = separator.end()
            next_letters = text[line_start : line_start + 2]
            is_unfinished = (follows_joining_word or line.endswith(",")) and not next_letters.istitle()
            is_full_line = len(line) >= _MIN_WRAP_WIDTH and line[-1] not in ".!?" and next_letters.islower()
            continues = separator[0].count("\n") == 1 and (is_full_line or is_unfinished)
        if not continues and separator.start() > start:
            yield _Sentence(text[start : separator.start()], start, start < first_line_end)
            start = separator.end()
    if start < len(text):
        yield _Sentence(text[start:], start, start < first_line_end)
