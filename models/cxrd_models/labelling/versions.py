"""Divide a report into its original text and the corrections that follow, without history, technique or footer."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import compress, count, pairwise
from typing import NamedTuple

from cxrd_models.labelling.rules import CUE_RULES, get_cue_pattern, join_patterns
from cxrd_models.labelling.sentences import split_sentences
from cxrd_models.report_text import cues
from cxrd_models.report_text.headings import Section, SectionType, split_at_headings
from cxrd_models.report_text.sections import merge_sections

_BODY_TYPES = (SectionType.FINDINGS, SectionType.IMPRESSION)
_MAX_FIELD_CHARACTERS = 500  # bounds the search after each field's name


class TextVersion(NamedTuple):
    """The sentences of a report, of an addendum, or of a correction within either."""

    findings: list[str]
    impression: list[str]


def split_versions(text: str) -> list[TextVersion]:
    """Return the versions in `text`, oldest first."""
    versions: list[TextVersion] = []
    for sections in _group_sections(split_at_headings(text)):
        merged = merge_sections(sections)
        findings = split_sentences(_remove_previous_fields(merged.findings))
        if not any(section.section_type is SectionType.FINDINGS for section in sections):
            findings = _remove_leading_history(findings)
        for sentences in _split_at_corrections(findings):
            if versions and get_cue_pattern("cancellations").search(" ".join(sentences).lower()):
                versions.clear()
            versions.append(TextVersion(sentences, []))
        impression, *corrections = _split_at_corrections(split_sentences(_remove_previous_fields(merged.impression)))
        versions[-1].impression.extend(impression)
        versions += [TextVersion([], sentences) for sentences in corrections]
    return versions


def _group_sections(sections: Sequence[Section]) -> list[list[Section]]:
    """Return the sections of the original report, then those of each addendum, whose own text becomes findings."""
    starts = [index for index, section in enumerate(sections) if section.section_type is SectionType.ADDENDUM]
    if not starts:
        return [list(sections)]
    original = list(sections[: starts[0]])
    addenda = [
        [Section(SectionType.FINDINGS, sections[start].text), *sections[start + 1 : end]]
        for start, end in pairwise([*starts, len(sections)])
    ]
    last_addendum, *trailing_sections = addenda[-1]
    if _has_body(trailing_sections) and not _has_body(original) and cues.split_words(last_addendum.text):
        # Addenda above the report are listed newest first.
        return [[*original, *trailing_sections], [last_addendum], *reversed(addenda[:-1])]
    return [original, *addenda]


def _has_body(sections: Sequence[Section]) -> bool:
    return any(section.section_type in _BODY_TYPES for section in sections)


def _remove_previous_fields(text: str) -> str:
    """Reduce "Previous: pneumonia. Current: clear lungs." to its second field."""
    return _get_previous_field_pattern().sub("", text) if ":" in text else text


@cache
def _get_previous_field_pattern() -> re.Pattern[str]:
    previous, current, reference = (
        join_patterns(CUE_RULES[name]) for name in ("previous_fields", "current_fields", "field_references")
    )
    return re.compile(rf"(?is)\b{previous}(?>.{{0,{_MAX_FIELD_CHARACTERS}}}?\b{current}\s*)(?!{reference})")


def _remove_leading_history(sentences: list[str]) -> list[str]:
    """Remove a history that has no heading, unless nothing follows it: "Cough. Query pneumonia. Clear lungs."."""
    is_observation = (cues.has_term(sentence) and not cues.is_history(sentence) for sentence in sentences)
    start = next(compress(count(), is_observation), 0)
    return [sentence for index, sentence in enumerate(sentences) if index >= start or not cues.is_history(sentence)]


def _split_at_corrections(sentences: Sequence[str]) -> Iterator[list[str]]:
    """Yield at least one list of sentences. Each further list corrects those before it."""
    current: list[str] = []
    for sentence in sentences:
        first_part, *cues_and_parts = _get_revision_pattern().split(sentence)
        current.append(first_part)
        for cue, part in zip(cues_and_parts[::2], cues_and_parts[1::2], strict=True):
            if get_cue_pattern("deletions").match(cue.lower()):
                del current[-1 if cues.has_term(current[-1]) else -2 :]
            else:
                yield current
                current = []
            current.append(part.lstrip(":, "))
    yield current


@cache
def _get_revision_pattern() -> re.Pattern[str]:
    return re.compile(rf"(?i)\b({join_patterns([*CUE_RULES['corrections'], *CUE_RULES['deletions']])})")
