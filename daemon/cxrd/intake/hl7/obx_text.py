"""Extraction of an order's findings from its OBX or NTE segments."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from cxrd.hl7.errors import MessageError
from cxrd.hl7.message import Segment
from cxrd.intake.hl7.tables import TABLES
from cxrd_models.report_text.cues import has_subheading, has_term, split_words
from cxrd_models.report_text.headings import Section, SectionType, lookup_section_type, split_at_headings
from cxrd_models.report_text.markup import convert_markup
from cxrd_models.report_text.sections import ReportSections, is_addendum, merge_sections
from cxrd_models.report_text.sr_content_tree import SR_CODES

_MAX_TEXT_LENGTH = 200_000
_MAX_LABEL_LENGTH = 250
_TEXT_VALUE_TYPES = ("TX", "FT", "ST", "")
_SECTION_TYPE_BY_CODE = {
    # SR codes have the form "scheme:value", and OBX-3 is matched by value only.
    **{code.partition(":")[2]: SectionType(name) for name, codes in SR_CODES["sections"].items() for code in codes},
    **{code: SectionType(name) for name, codes in TABLES["sections"].items() for code in codes},
}
_BODY_TYPES = (SectionType.FINDINGS, SectionType.TITLE)
_PARSED_TYPES = (
    *_BODY_TYPES,
    SectionType.FURTHER,
    SectionType.COMMENT,
    SectionType.ADDENDUM,
    SectionType.INTERPRETATION,
)
_WHOLE_REPORT_TYPES = (*_PARSED_TYPES, SectionType.IMPRESSION, SectionType.SUMMARY, SectionType.DIAGNOSIS)
_CONCLUDING_TYPES = (
    SectionType.IMPRESSION,
    SectionType.SUMMARY,
    SectionType.DIAGNOSIS,
    SectionType.SIGNATURE,
    SectionType.ADDENDUM,
)
_IMPRESSION_PATTERN = re.compile(r"impress|conclu|imp$", re.IGNORECASE)  # matches local codes such as RADIMP


class ParsedFindings(NamedTuple):
    text: str
    is_addendum: bool  # the text only adds to an earlier report


class _Label(NamedTuple):
    """The meaning of OBX-3: a section type if one is recognised, and otherwise a name."""

    section_type: SectionType | None
    name: str = ""

    @property
    def is_organ(self) -> bool:
        return has_subheading(f"{self.name}:")

    @property
    def is_alert(self) -> bool:
        return any(alert_name in self.name.lower() for alert_name in TABLES["alerts"]["names"])


class _LabelledLine(NamedTuple):
    label: _Label
    text: str


def is_text_observation(obx: Segment) -> bool:
    return obx.get_value(2).upper() in _TEXT_VALUE_TYPES


def parse_findings(obx_segments: Sequence[Segment]) -> ParsedFindings:
    """Return the findings in `obx_segments`. Raises MessageError if the text would be misread."""
    sections = _parse_sections(obx_segments)
    return ParsedFindings(merge_sections(sections).findings, is_addendum(sections))


def parse_note_findings(nte_segments: Sequence[Segment]) -> ParsedFindings:
    """Return the findings of a report that is sent in NTE-3. Without a findings heading, a note is only a comment."""
    sections = _parse_note_sections(nte_segments)
    if not any(section.section_type is SectionType.FINDINGS for section in sections):
        return ParsedFindings("", is_addendum=False)
    return ParsedFindings(merge_sections(sections).findings, is_addendum(sections))


def parse_whole_report(obx_segments: Sequence[Segment]) -> ReportSections:
    """Return the findings and the impression, for labelling. Drafting must use `parse_findings`."""
    return merge_sections(_parse_sections(obx_segments, _WHOLE_REPORT_TYPES))


def parse_whole_note_report(nte_segments: Sequence[Segment]) -> ReportSections:
    sections = _parse_note_sections(nte_segments)
    if any(section.section_type in (SectionType.FINDINGS, SectionType.IMPRESSION) for section in sections):
        return merge_sections(sections)
    return ReportSections("", "")


def has_only_findings(obx_segments: Sequence[Segment]) -> bool:
    """Return whether the text has findings, and no impression, summary, signature or addendum."""
    try:
        sections = _parse_sections(obx_segments)
    except MessageError:
        return False
    report = merge_sections(sections)
    is_concluded = any(section.section_type in _CONCLUDING_TYPES for section in sections)
    return bool(report.findings) and not report.impression and not is_concluded


def _parse_note_sections(nte_segments: Sequence[Segment]) -> list[Section]:
    text = "\n".join(nte.get_text(3) for nte in nte_segments)
    _validate_text_length(len(text))
    return split_at_headings(_convert_to_plain_text(text), SectionType.HISTORY)


def _parse_sections(
    obx_segments: Sequence[Segment], parsed_types: Sequence[SectionType] = _PARSED_TYPES
) -> list[Section]:
    lines, label = [], _Label(None)
    for obx in filter(is_text_observation, obx_segments):
        label = _parse_label(obx) or label  # some senders label only the first line of a section
        lines.append(_LabelledLine(label, _get_line_text(obx)))
    _validate_text_length(sum(len(line.text) for line in lines))
    return list(_group_into_sections(lines, parsed_types))


def _validate_text_length(character_count: int) -> None:
    if character_count > _MAX_TEXT_LENGTH:
        raise MessageError(f"its text has over {_MAX_TEXT_LENGTH:,} characters; send the report alone")


def _get_line_text(obx: Segment) -> str:
    if obx.get_value(6) and obx.get_value(2).upper() in ("TX", "FT"):
        raise MessageError("its text runs on into OBX-6; have the sender escape the field separator")
    return obx.get_text(5).replace("\\.br\\", "\n")  # an interface engine may have escaped the line break twice


def _convert_to_plain_text(text: str) -> str:
    plain_text = convert_markup(text)
    if "{\\rtf" in plain_text:
        raise MessageError("its text is partly RTF; have it sent as plain text")
    return plain_text


def _group_into_sections(lines: Sequence[_LabelledLine], parsed_types: Sequence[SectionType]) -> Iterator[Section]:
    """Join consecutive lines that have the same label, and split each joined text at its headings."""
    if any(line.label.section_type in _BODY_TYPES for line in lines):
        # The body is labelled explicitly, so lines with an unrecognised label are not findings.
        lines = [line for line in lines if line.label.section_type or line.label.is_organ or line.label.is_alert]
    body_labels = {label for label, _ in lines if label.section_type in (None, *_BODY_TYPES) and not label.is_alert}
    for label, group in groupby(lines, key=lambda line: line.label):
        text = _convert_to_plain_text("\n".join(line.text for line in group))
        is_named_field = label.section_type is None and bool(label.name) and len(body_labels) > 1
        if label.is_alert:
            if has_term(text):  # otherwise it is only a flag, such as "Y"
                yield from split_at_headings(text, SectionType.FURTHER)
        elif is_named_field and len(split_at_headings(text)) == 1:
            # The value depends on its field's name, as in "Pneumothorax: none".
            section_type = SectionType.FINDINGS if label.is_organ else SectionType.TITLE
            yield from split_at_headings(f"{label.name}: {text}", section_type)
        elif label.section_type is None or label.section_type in parsed_types:
            yield from split_at_headings(text, label.section_type or SectionType.TITLE)
        else:
            # The text is discarded, so that no heading or layout in an impression can make part of it findings.
            yield Section(label.section_type, "")


def _parse_label(obx: Segment) -> _Label | None:
    # The observation ID suffix belongs in OBX-3.1.2, but some senders put it in OBX-3.2.2 or OBX-4.
    return _classify_label(
        code_suffix=obx.get_value(3, 1, 2)[:_MAX_LABEL_LENGTH],
        text_suffix=obx.get_value(3, 2, 2)[:_MAX_LABEL_LENGTH],
        sub_id=obx.get_value(4)[:_MAX_LABEL_LENGTH],
        code=obx.get_value(3, 1)[:_MAX_LABEL_LENGTH],
        text=obx.get_value(3, 2)[:_MAX_LABEL_LENGTH],
    )


@lru_cache(maxsize=256)
def _classify_label(code_suffix: str, text_suffix: str, sub_id: str, code: str, text: str) -> _Label | None:
    """Return the label, or None if OBX-3 is empty.

    If the parts give different section types, the precedence is: impression, the suffixes, other types, body types.
    """
    suffix_types = [_find_section_type(code_suffix), _find_section_type(text_suffix)]
    other_types = [_find_section_type(part) for part in (code, text, sub_id)]
    other_types.sort(key=lambda section_type: section_type in _BODY_TYPES)
    section_types = [section_type for section_type in (*suffix_types, *other_types) if section_type]
    if section_types:
        return _Label(SectionType.IMPRESSION if SectionType.IMPRESSION in section_types else section_types[0])
    if code_suffix or text_suffix or code or text:
        # split_words drops digits, so "Line 1" and "Line 2" are the same label.
        return _Label(None, " ".join(split_words(text or code)).capitalize())
    return None


def _find_section_type(label_part: str) -> SectionType | None:
    if section_type := _SECTION_TYPE_BY_CODE.get(label_part.upper()) or lookup_section_type(label_part):
        return section_type
    return SectionType.IMPRESSION if _IMPRESSION_PATTERN.search(label_part) else None
