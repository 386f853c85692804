"""Parse a radiologist's report from a DICOM Structured Report (SR)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from pydicom import Dataset, uid

from cxrd_models.dicom.attributes import get_code_string, get_integer, get_items, get_sop_class_uid, get_string
from cxrd_models.dicom.own_output import is_own_output
from cxrd_models.report_text.cues import has_subheading, has_term, split_words
from cxrd_models.report_text.headings import Section, SectionType, lookup_section_type, split_at_headings
from cxrd_models.report_text.sections import is_addendum, merge_sections
from cxrd_models.report_text.sr_content_tree import SR_CODES, ContentItem, get_concept, read_content_tree

SR_CLASSES = (uid.BasicTextSRStorage, uid.EnhancedSRStorage, uid.ComprehensiveSRStorage)

_TYPE_BY_CODE = {code: SectionType(name) for name, codes in SR_CODES["sections"].items() for code in codes}
# Values that mean nothing without their item's name, as lists of words.
_YES_NO_VALUES = (["yes"], ["no"], ["none"])
_PRESENCE_VALUES = (*_YES_NO_VALUES, ["present"], ["absent"])


@dataclass(frozen=True)
class ParsedSr:
    """`written_at` is a Unix timestamp, and `predecessors` are the SOP Instance UIDs that the SR replaces."""

    findings: str
    impression: str
    is_final: bool
    is_device_authored: bool
    is_addendum: bool
    written_at: float
    instance_number: int
    predecessors: tuple[str, ...]
    names_person: bool  # as its author, an observer or its verifier


def is_sr(dataset: Dataset) -> bool:
    """Return whether the SOP class of `dataset` is one of `SR_CLASSES`."""
    return get_sop_class_uid(dataset) in SR_CLASSES


def read_sr(dataset: Dataset) -> ParsedSr:
    """Parse an SR. Raise FilmFailedError if its content is damaged or exceeds a limit."""
    root = read_content_tree(dataset)
    sections = list(_iter_sections(root))
    merged = merge_sections(sections)
    is_verified = get_code_string(dataset, "VerificationFlag") == "VERIFIED"
    return ParsedSr(
        merged.findings,
        merged.impression,
        is_final=is_verified or get_code_string(dataset, "PreliminaryFlag") == "FINAL",
        is_device_authored=_is_device_authored(dataset, root, is_verified),
        is_addendum=is_addendum(sections),
        written_at=_get_content_timestamp(dataset),
        instance_number=get_integer(dataset, "InstanceNumber"),
        predecessors=_get_predecessor_uids(dataset),
        names_person=_has_person_observer(dataset, root)
        or any(get_string(item, "VerifyingObserverName") for item in get_items(dataset, "VerifyingObserverSequence")),
    )


def _get_content_timestamp(dataset: Dataset) -> float:
    """Return Content Date and Time in the SR's time zone, or else the local one. Return 0 if there is no valid date."""
    date = re.sub(r"\D", "", get_string(dataset, "ContentDate"))
    time = re.sub(r"\D", "", get_string(dataset, "ContentTime"))
    offset_match = re.fullmatch(r"[+-](0\d|1[0-4])[0-5]\d", get_string(dataset, "TimezoneOffsetFromUTC"))
    offset = offset_match[0] if offset_match else ""
    for digits in (time, ""):  # An invalid time falls back to midnight.
        try:
            return datetime.fromisoformat(f"{date}T{digits[:6]:0<6}.{digits[6:12]:0<6}{offset}").timestamp()
        except ValueError:
            continue
    return 0


def _get_predecessor_uids(dataset: Dataset) -> tuple[str, ...]:
    referenced_uids = {
        get_string(instance, "ReferencedSOPInstanceUID")
        for study in get_items(dataset, "PredecessorDocumentsSequence")
        for series in get_items(study, "ReferencedSeriesSequence")
        for instance in get_items(series, "ReferencedSOPSequence")
    }
    return tuple(sorted(referenced_uids - {get_string(dataset, "SOPInstanceUID")}))


def _get_author_types(dataset: Dataset) -> set[str]:
    return {get_code_string(author, "ObserverType") for author in get_items(dataset, "AuthorObserverSequence")}


def _has_person_observer(dataset: Dataset, root: ContentItem) -> bool:
    return "PSN" in _get_author_types(dataset) or any(item.has_concept("person") for item in root.iter_descendants())


def _is_device_authored(dataset: Dataset, root: ContentItem, is_verified: bool) -> bool:
    """Return whether a device may have written the text.

    Such text must never be used as findings, so an SR that names a person as well as a device needs more evidence.
    """
    equipment_purposes = [
        get_concept(equipment, "PurposeOfReferenceCodeSequence")
        for equipment in get_items(dataset, "ContributingEquipmentSequence")
    ]
    if (
        is_own_output(dataset)
        # Matched by meaning, because the code in IHE AI Results is provisional.
        or any("algorithm" in split_words(purpose.meaning) for purpose in equipment_purposes)
        or any(item.has_concept("algorithm") for item in root.iter_descendants())
        or any(item.has_concept("device") for section in root.children for item in section.iter_descendants())
    ):
        return True
    author_types = _get_author_types(dataset)
    has_person = _has_person_observer(dataset, root)
    if "DEV" in author_types:
        return not (has_person and is_verified)
    if any(item.has_concept("device") for item in root.children):
        is_recorder = any(item.has_concept("device_role") and item.has_concept("recording") for item in root.children)
        return not (has_person and (is_verified or is_recorder or "PSN" in author_types))
    is_processed = any(purpose.code in SR_CODES["concepts"]["processing_equipment"] for purpose in equipment_purposes)
    return (is_processed or root.has_concept("measurement_report")) and not (has_person or is_verified)


def _iter_sections(root: ContentItem) -> Iterator[Section]:
    """Yield the report's sections.

    Consecutive items of one type are parsed as one text, because some systems write an item for each line.
    """
    is_addendum_title = _get_section_type(root) is SectionType.ADDENDUM
    fragments = _iter_fragments(root, SectionType.ADDENDUM if is_addendum_title else SectionType.TITLE)
    for section_type, group in groupby(fragments, key=lambda fragment: fragment.section_type):
        sections = split_at_headings("".join(fragment.text for fragment in group), section_type)
        if section_type is SectionType.HISTORY:
            # A history item holds no unlabelled findings, but some systems put the whole report in it.
            if any(section.section_type in (SectionType.FINDINGS, SectionType.IMPRESSION) for section in sections):
                yield from sections[1:]
        elif section_type is not SectionType.PRIOR:
            yield from sections


def _iter_fragments(container: ContentItem, container_type: SectionType) -> Iterator[Section]:
    """Yield the text of each item under `container`, prefixed with its separator from the previous one."""
    is_mid_sentence = False
    for item in container.children:
        is_location = container_type is not SectionType.TITLE and item.has_concept("location")
        if item.relationship != "CONTAINS" and not is_location:
            continue
        declared_type = _get_section_type(item)
        section_type = _resolve_item_type(container_type, declared_type)
        if item.value_type == "CONTAINER" or (item.children and not item.value):
            if not declared_type and _is_subheading(item.name):
                yield Section(section_type, f"\n{item.name}:")
            yield from _iter_fragments(item, section_type)
            is_mid_sentence = False
        elif item.value or item.value_type == "TEXT":
            is_text = item.value_type == "TEXT"
            continues = container.is_continuous and is_mid_sentence and (not is_text or item.value[:1].islower())
            text = _format_item(item, allow_label=not declared_type and not continues)
            yield Section(section_type, (" " if continues else "\n") + text)
            is_mid_sentence = item.value.rstrip()[-1:].isalnum() and (is_text or continues)


def _resolve_item_type(container_type: SectionType, declared_type: SectionType | None) -> SectionType:
    """Return an item's effective type.

    A Finding under Impressions is part of the impression, but an Impression under Findings is not part of the findings.
    """
    if declared_type is None or container_type is SectionType.PRIOR:
        return container_type
    if container_type is SectionType.TITLE:
        return declared_type
    if container_type in (SectionType.FINDINGS, SectionType.COMMENT, SectionType.ADDENDUM):
        inherits = declared_type in (SectionType.FINDINGS, SectionType.COMMENT, SectionType.TITLE, SectionType.ADVICE)
    else:
        inherits = declared_type not in (SectionType.ADDENDUM, SectionType.ADVICE, SectionType.SIGNATURE)
    return container_type if inherits else declared_type


def _format_item(item: ContentItem, *, allow_label: bool) -> str:
    """Format an item and its modifiers as text: "Lungs: clear", "Diameter: 8 mm", "Pneumothorax: Absent"."""
    text = item.value.strip()
    if (
        allow_label
        and item.name
        and (item.value_type != "TEXT" or _is_subheading(item.name) or split_words(text) in _PRESENCE_VALUES)
    ):
        text = f"{item.name}: {text}"
    modifiers = [
        _format_item(child, allow_label=child.value_type == "NUM" or split_words(child.value) in _YES_NO_VALUES)
        for child in item.children
        if child.value and not child.relationship.endswith("CONTEXT") and "language" not in split_words(child.name)
    ]
    if not modifiers:
        return text
    return f"{text}: {', '.join(modifiers)}" if item.value_type == "CODE" else f"{text} ({', '.join(modifiers)})"


def _is_subheading(name: str) -> bool:
    # An item named "Line" is a line of the report, not a catheter.
    return (has_term(name) and split_words(name)[-1:] != ["line"]) or has_subheading(f"{name}:")


def _get_section_type(item: ContentItem) -> SectionType | None:
    return _TYPE_BY_CODE.get(item.name_code) or lookup_section_type(item.name)
