"""Rendering of an SR's content tree as plain text."""

from collections.abc import Iterator

from pydicom import Dataset

from cxrd.reports.part10 import CONTROL_CHARACTERS
from cxrd.reports.source_attributes import get_exact_string
from cxrd_models.dicom.attributes import get_items

# For each value type: the sequence that holds the value (None for the content item itself), and the value's keyword.
_VALUE_LOCATIONS = {
    "CODE": ("ConceptCodeSequence", "CodeMeaning"),
    "NUM": ("MeasuredValueSequence", "NumericValue"),
    "IMAGE": ("ReferencedSOPSequence", "ReferencedSOPInstanceUID"),
    "SCOORD": (None, "GraphicType"),
    "TEXT": (None, "TextValue"),
    "UIDREF": (None, "UID"),
}
_CHILD_INDENT = "  "
_CONTINUATION_INDENT = "    "


def report_text(dataset: Dataset) -> str:
    """Render each content item of an SR, indented by its depth. The header, which names the patient, is omitted."""
    return "\n".join(_render_item(dataset, indent=""))


def list_report_sections(dataset: Dataset) -> list[tuple[str, list[str]]]:
    """Return the heading and the paragraphs of each section of a TID 2000 report, without codes and references."""
    return [
        (_get_value_text(section, "ConceptNameCodeSequence", "CodeMeaning"), paragraphs)
        for section in get_items(dataset, "ContentSequence", strict=True)
        if (paragraphs := _list_paragraphs(section))
    ]


def _list_paragraphs(section: Dataset) -> list[str]:
    items = get_items(section, "ContentSequence", strict=True)
    return [get_exact_string(item, "TextValue") for item in items if "TextValue" in item]


def _render_item(item: Dataset, indent: str) -> Iterator[str]:
    value_type = get_exact_string(item, "ValueType")
    text = _get_value_text(item, "ConceptNameCodeSequence", "CodeMeaning") or value_type
    if value_type in _VALUE_LOCATIONS:
        text += f": {_get_value_text(item, *_VALUE_LOCATIONS[value_type])}"
    for line_index, line in enumerate(text.splitlines()):
        line_indent = indent + _CONTINUATION_INDENT if line_index else indent
        yield line_indent + CONTROL_CHARACTERS.sub(" ", line)
    for child in get_items(item, "ContentSequence", strict=True):
        yield from _render_item(child, indent + _CHILD_INDENT)


def _get_value_text(item: Dataset, sequence_keyword: str | None, keyword: str) -> str:
    datasets = get_items(item, sequence_keyword, strict=True) if sequence_keyword else [item]
    return ", ".join(get_exact_string(dataset, keyword) for dataset in datasets)
