"""Read an SR's content tree (PS3.3 C.17.3) into immutable items, with limits on its size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from cxrd_models.dicom.attributes import get_code_string, get_items, get_string
from cxrd_models.errors import FilmFailedError
from cxrd_models.report_text.cues import load_data_file

MAX_DEPTH = 32
MAX_ITEMS = 10_000
MAX_CHARACTERS = 1_000_000
_MAX_SEQUENCE_BYTES = 16 << 20
_UNDEFINED_LENGTH = 0xFFFFFFFF

SR_CODES: dict[str, dict[str, list[str]]] = load_data_file("codes.toml")


class CodedConcept(NamedTuple):
    code: str  # "scheme:value"
    meaning: str


@dataclass(frozen=True)
class ContentItem:
    """One node of the tree.

    `name_code` and `value_code` are "scheme:value". `value` is the text of a TEXT item, the meaning of a CODE item,
    or the number and unit of a NUM item.
    """

    relationship: str
    value_type: str
    name_code: str
    name: str
    value: str
    value_code: str
    is_continuous: bool
    children: tuple["ContentItem", ...]

    def iter_descendants(self) -> Iterator["ContentItem"]:
        for child in self.children:
            yield child
            yield from child.iter_descendants()

    def has_concept(self, concept: str) -> bool:
        """Return whether the item's name or value is a code of `concept`, a key of `concepts` in codes.toml."""
        codes = SR_CODES["concepts"][concept]
        return self.name_code in codes or self.value_code in codes


def read_content_tree(dataset: Dataset) -> ContentItem:
    """Return the root item. Raise FilmFailedError if the tree is damaged or exceeds a limit."""
    item_count = character_count = 0

    def read_item(node: Dataset, depth: int) -> ContentItem:
        nonlocal item_count, character_count
        name, coded_value = get_concept(node, "ConceptNameCodeSequence"), get_concept(node, "ConceptCodeSequence")
        # TextValue and ContentSequence are read strictly: a damaged one must not pass for an empty one.
        value = str(node.get("TextValue") or "").replace("\0", "") or coded_value.meaning or _format_measurement(node)
        item_count += 1
        character_count += len(value) + len(name.meaning)
        if depth > MAX_DEPTH or item_count > MAX_ITEMS or character_count > MAX_CHARACTERS or _is_oversized(node):
            raise FilmFailedError(
                f"the SR has more than {MAX_DEPTH} levels, {MAX_ITEMS:,} items or {MAX_CHARACTERS:,} characters, "
                "which no dictated report has; send the report alone"
            )
        return ContentItem(
            relationship=get_code_string(node, "RelationshipType") or "CONTAINS",
            value_type=get_code_string(node, "ValueType"),
            name_code=name.code,
            name=name.meaning,
            value=value,
            value_code=coded_value.code,
            is_continuous=get_code_string(node, "ContinuityOfContent") == "CONTINUOUS",
            children=tuple(read_item(child, depth + 1) for child in node.get("ContentSequence") or ()),
        )

    try:
        return read_item(dataset, 0)
    except FilmFailedError:
        raise
    except Exception as error:  # pydicom parses on first access, and its message may quote the report.
        raise FilmFailedError(f"the SR's content is damaged ({type(error).__name__}); export it again") from None


def get_concept(dataset: Dataset, keyword: str) -> CodedConcept:
    """Return the first item of the code sequence `keyword`, or empty strings if it has none."""
    items = get_items(dataset, keyword)
    if not items:
        return CodedConcept("", "")
    scheme, value = get_code_string(items[0], "CodingSchemeDesignator"), get_code_string(items[0], "CodeValue")
    return CodedConcept(f"{scheme}:{value}", get_string(items[0], "CodeMeaning"))


def _format_measurement(node: Dataset) -> str:
    """Return the number and unit of a NUM item. The UCUM units "1" and "{annotation}" are omitted."""
    measurements = get_items(node, "MeasuredValueSequence")
    if not measurements:
        return ""
    units = [get_string(unit, "CodeValue") for unit in get_items(measurements[0], "MeasurementUnitsCodeSequence")]
    named_units = [unit for unit in units if unit != "1" and "{" not in unit]
    return " ".join([get_string(measurements[0], "NumericValue"), *named_units])


def _is_oversized(node: Dataset) -> bool:
    """Check the encoded length of the node's Content Sequence, before pydicom parses it."""
    element = node.get_item("ContentSequence")
    return isinstance(element, RawDataElement) and _MAX_SEQUENCE_BYTES < element.length < _UNDEFINED_LENGTH
