"""Extract a report's findings and impression. Ambiguous text counts as findings, so that none is lost."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

from cxrd_models.report_text import cues
from cxrd_models.report_text.headings import LIST_ITEM, Section, SectionType, split_at_headings
from cxrd_models.report_text.unlabelled_findings import FindingsContext, extract_unlabelled_findings

_MAX_HEADING_REMOVAL_PASSES = 8
_ADDENDUM_LABEL = "Addendum: "
_FINDINGS_TYPES = (SectionType.FINDINGS, SectionType.COMMENT, SectionType.ADDENDUM, SectionType.FURTHER)
# After a prior finding, a field with this label says what became of it.
_CURRENT_STATE = re.compile(r"(?im)^ *(?:current|now|today|status)[\w ]{0,20}:")
_HORIZONTAL_RULE = re.compile(r"[\s*_=#~-]*")


@dataclass(frozen=True)
class ReportSections:
    findings: str
    impression: str


def split_sections(text: str) -> ReportSections:
    """Split `text` into findings and impression, and drop all else. Text with no heading is all findings."""
    return merge_sections(split_at_headings(text))


def extract_impression(text: str) -> str:
    """Remove the heading, recommendation and footer from `text`, which is known to be an impression."""
    sections = split_at_headings(text, SectionType.IMPRESSION)
    if len(sections) == 1:
        return sections[0].text.strip()
    resolved = _resolve_section_types(sections)
    return _join_texts(section.text for section in resolved if section.section_type is SectionType.IMPRESSION)


def merge_sections(sections: Sequence[Section]) -> ReportSections:
    """Merge the `sections` of one report into its findings and its impression."""
    if len(sections) == 1 and sections[0].section_type is SectionType.TITLE:
        return ReportSections(sections[0].text.strip(), "")
    sections = _resolve_section_types(sections)
    findings_by_section = _extract_findings(sections)
    has_findings = any(findings_by_section)
    impressions = []
    for index, (section_type, text) in enumerate(sections):
        precedes_impression = index + 1 < len(sections) and sections[index + 1].section_type is SectionType.IMPRESSION
        if section_type in (SectionType.IMPRESSION, SectionType.ADVICE) and (precedes_impression or not has_findings):
            text, findings_by_section[index] = _split_trailing_findings(text)
        if section_type is SectionType.IMPRESSION:
            impressions.append(text)
    # An addendum supersedes the report, so it keeps its label and goes last, wherever it was written.
    is_addendum_by_section = [section.section_type is SectionType.ADDENDUM for section in sections]
    original = _join_texts(compress(findings_by_section, (not flag for flag in is_addendum_by_section)))
    addenda = (_remove_headings(_join_texts([text])) for text in compress(findings_by_section, is_addendum_by_section))
    findings = _join_texts([_remove_headings(original), *map(label_addendum, filter(None, addenda))])
    return ReportSections(findings, _join_texts(impressions))


def label_addendum(findings: str) -> str:
    """Return the `findings` of an addendum with the label that makes them supersede the text before them."""
    return findings if findings.startswith(_ADDENDUM_LABEL) else f"{_ADDENDUM_LABEL}{findings}"


def is_addendum(sections: Sequence[Section]) -> bool:
    """Return whether `sections` add to an earlier report without repeating it.

    An ambiguous case counts as an addendum, because a complete report would replace the earlier one.
    """
    sections = _resolve_section_types(sections)
    if not any(section.section_type is SectionType.ADDENDUM for section in sections):
        return False
    for section, findings in zip(sections, _extract_findings(sections), strict=True):
        if not findings or section.section_type is SectionType.ADDENDUM:
            continue
        if section.section_type is SectionType.FINDINGS or cues.is_observation(findings):
            return False
    return True


def _resolve_section_types(sections: Sequence[Section]) -> list[Section]:
    """Replace each section type whose meaning depends on its position, and drop quoted prior reports."""
    sections = _remove_prior_reports(sections)
    impression_indices = [
        index for index, section in enumerate(sections) if section.section_type is SectionType.IMPRESSION
    ]
    before_impression = sections[: min(impression_indices, default=len(sections))]
    first_findings_index = min(_find_main_findings(before_impression), default=0)
    last_impression_index = max(impression_indices, default=-1)
    resolved: list[Section] = []
    follows_findings = False
    for index, (section_type, text) in enumerate(sections):
        precedes_impression = index <= last_impression_index
        if _is_findings_subsection(sections, index, SectionType.ADDENDUM):
            section_type = SectionType.ADDENDUM
        elif section_type is SectionType.SUMMARY:
            section_type = SectionType.FINDINGS if precedes_impression else SectionType.IMPRESSION
        elif section_type in (SectionType.INTERPRETATION, SectionType.DIAGNOSIS):
            if follows_findings and not precedes_impression:
                section_type = SectionType.IMPRESSION
            elif section_type is SectionType.INTERPRETATION:
                section_type = SectionType.FINDINGS
            else:
                section_type = SectionType.HISTORY
        elif section_type is SectionType.COMMENT and index < first_findings_index:
            section_type = SectionType.HISTORY
        elif section_type is SectionType.SIGNATURE and (
            (not follows_findings and index <= len(before_impression) and cues.has_term(text))
            or (precedes_impression and sections[index + 1].section_type is SectionType.IMPRESSION)
        ):
            section_type = SectionType.EXAM  # A footer cannot be here, so drop only its first sentence.
        if not follows_findings and section_type in (SectionType.TITLE, *_FINDINGS_TYPES):
            follows_findings = cues.has_term(text) and not cues.is_exam_name(text)
        resolved.append(Section(section_type, text))
    return resolved


def _remove_prior_reports(sections: Sequence[Section]) -> Sequence[Section]:
    """Remove the findings and impression quoted under a "Prior report" heading.

    If no other findings remain, that heading was an empty field above the report's own findings: remove nothing.
    """
    quoted_findings = {
        index for index in range(len(sections)) if _is_findings_subsection(sections, index, SectionType.PRIOR)
    }
    quoted_impressions = {
        index
        for index, section in enumerate(sections)
        if section.section_type is SectionType.IMPRESSION and index - 1 in quoted_findings
    }
    quoted = quoted_findings | quoted_impressions
    remaining = [section for index, section in enumerate(sections) if index not in quoted]
    return remaining if _find_main_findings(remaining) else sections


def _find_main_findings(sections: Sequence[Section]) -> list[int]:
    """Return the indices of the labelled findings that are not part of an addendum."""
    return [
        index
        for index, section in enumerate(sections)
        if _is_labelled_findings(section) and not _is_findings_subsection(sections, index, SectionType.ADDENDUM)
    ]


def _is_findings_subsection(sections: Sequence[Section], index: int, parent_type: SectionType) -> bool:
    """Return whether `sections[index]` has a findings heading directly after a `parent_type` heading."""
    previous = sections[max(index - 1, 0)]
    return (
        sections[index].section_type is SectionType.FINDINGS
        and previous.section_type is parent_type
        and not cues.split_words(previous.text)
    )


def _is_labelled_findings(section: Section) -> bool:
    # "Report" may be the heading of an exam name, and "Results" that of a note such as "Phoned to the ward".
    return (
        section.section_type is SectionType.FINDINGS
        and not cues.is_exam_name(section.text)
        and not cues.is_communication_note(section.text)
    )


def _extract_findings(sections: Sequence[Section]) -> list[str]:
    """Return the text that each section contributes to the findings."""
    section_count = len(sections)
    findings_start = next(
        (
            index
            for index, section in enumerate(sections)
            if _is_labelled_findings(section) or section.section_type is SectionType.COMMENT
        ),
        section_count,
    )
    findings_end = next(
        (
            index
            for index in range(findings_start, section_count)
            if sections[index].section_type is SectionType.IMPRESSION
        ),
        section_count,
    )
    findings = [""] * section_count
    # Iterate backwards: how much of a section is retained depends on the findings between it and the next impression.
    context = FindingsContext.NONE
    for index, section in reversed(list(enumerate(sections))):
        section_type, text = section
        if section_type is SectionType.TITLE and _precedes_addendum(sections, index):
            context = FindingsContext.NONE  # An addendum is no evidence that the text before it is a letterhead.
        if section_type is SectionType.IMPRESSION:
            context = FindingsContext.NONE
        elif _is_labelled_findings(section):
            findings[index] = text.strip()
            context = FindingsContext.UNLABELLED if findings_start < index < findings_end else FindingsContext.LABELLED
        elif section_type in _FINDINGS_TYPES:
            if context is FindingsContext.NONE or not cues.is_exam_name(text):
                findings[index] = text.strip()
            if context is FindingsContext.NONE and cues.has_term(text):
                context = FindingsContext.UNLABELLED
        elif section_type in (SectionType.PRIOR, SectionType.EXAM) and (compared := _label_prior_findings(text)):
            findings[index] = compared
        elif section_type is not SectionType.ADVICE:
            is_footer = index > findings_end and section_type is not SectionType.EXAM
            findings[index] = extract_unlabelled_findings(section, FindingsContext.LABELLED if is_footer else context)
            if context is FindingsContext.NONE and findings[index]:
                context = FindingsContext.UNLABELLED
    return findings


def _label_prior_findings(text: str) -> str:
    """If `text` has earlier findings and then a field such as "Today:", return it with the former labelled."""
    current = _CURRENT_STATE.search(text)
    if not current or not cues.has_term(prior_text := text[: current.start()].strip()) or ":" in prior_text:
        return ""
    prior_sentence = re.sub(r"\.?\s*\n\s*|\. +", "; ", prior_text)
    return f"Previously: {prior_sentence}\n{text[current.start() :].strip()}"


def _precedes_addendum(sections: Sequence[Section], index: int) -> bool:
    return any(section.section_type is SectionType.ADDENDUM for section in sections[index + 1 : index + 2])


def _split_trailing_findings(text: str) -> tuple[str, str]:
    """Split `text` into an impression and the unlabelled findings after it.

    The findings start at an organ subheading, or at a second paragraph that is longer than the first.
    """
    lines = text.strip().split("\n")
    if cues.has_subheading(lines[0]):
        return text, ""
    for index, line in enumerate(lines[1:], 1):
        if not line.strip() or LIST_ITEM.match(line):
            continue
        is_subheading = cues.has_subheading(line)
        if is_subheading or not lines[index - 1].strip():
            impression, findings = "\n".join(lines[:index]), "\n".join(lines[index:])
            if is_subheading or (len(findings) > len(impression) and cues.has_term(findings)):
                return impression, findings
            break
    return text, ""


def _join_texts(texts: Iterable[str]) -> str:
    """Join `texts` with line breaks, without the blank lines and horizontal rules at either end of each."""
    trimmed_texts = []
    for text in filter(None, texts):
        lines = text.split("\n")
        content_indices = [index for index, line in enumerate(lines) if not _HORIZONTAL_RULE.fullmatch(line)]
        if content_indices:
            trimmed_texts.append("\n".join(lines[content_indices[0] : content_indices[-1] + 1]).strip())
    return "\n".join(trimmed_texts)


def _remove_headings(findings: str) -> str:
    """Remove words that splitting left alone on a line, which a second parse would take for headings."""
    for _ in range(_MAX_HEADING_REMOVAL_PASSES):
        sections = split_at_headings(findings)
        if len(sections) == 1:
            break
        findings = _join_texts(section.text for section in sections)
    return findings
