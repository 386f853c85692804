"""Builders of SR content items (PS3.3 C.17.3). Each `concept` parameter is a key of `CODES`."""

from collections.abc import Sequence

from cxrd.reports.codes import build_code_sequence
from cxrd.reports.part10 import Attributes, AttributeValue, Numbers, sanitise_text
from cxrd.reports.source_attributes import InstanceReference

CONTAINS = "CONTAINS"
HAS_CONCEPT_MOD = "HAS CONCEPT MOD"
HAS_OBS_CONTEXT = "HAS OBS CONTEXT"
INFERRED_FROM = "INFERRED FROM"


def build_root(concept: str, *children: Attributes, template_id: str) -> Attributes:
    """Build the root container, which has no relationship type."""
    root = dict(build_container(concept, *children, template_id=template_id))
    del root["RelationshipType"]
    return root


def build_container(concept: str, *children: Attributes, template_id: str | None = None) -> Attributes:
    container = _build_item(CONTAINS, "CONTAINER", concept, ContinuityOfContent="SEPARATE", ContentSequence=children)
    if template_id is None:
        return container
    return {**container, "ContentTemplateSequence": [{"MappingResource": "DCMR", "TemplateIdentifier": template_id}]}


def build_code_item(
    concept: str, value_concept: str, relationship: str = CONTAINS, modifiers: Sequence[Attributes] = ()
) -> Attributes:
    item = _build_item(relationship, "CODE", concept, ConceptCodeSequence=build_code_sequence(value_concept))
    return {**item, "ContentSequence": modifiers} if modifiers else item


def build_uid_item(concept: str, uid: str) -> Attributes:
    return _build_item(HAS_OBS_CONTEXT, "UIDREF", concept, UID=uid)


def build_text_items(concept: str, *texts: str, relationship: str = CONTAINS) -> list[Attributes]:
    """Build a TEXT item for each of `texts` that is not blank."""
    return [_build_item(relationship, "TEXT", concept, TextValue=text) for text in map(sanitise_text, texts) if text]


def build_numeric_item(concept: str, decimal_text: str, exact_value: float, *children: Attributes) -> Attributes:
    measured_value: Attributes = {
        "NumericValue": decimal_text,
        "FloatingPointValue": exact_value,
        "MeasurementUnitsCodeSequence": build_code_sequence("no_units"),
    }
    item = _build_item(CONTAINS, "NUM", concept, MeasuredValueSequence=[measured_value])
    return {**item, "ContentSequence": children} if children else item


def build_image_item(concept: str, film: InstanceReference, relationship: str = CONTAINS) -> Attributes:
    return _build_item(relationship, "IMAGE", concept, ReferencedSOPSequence=[film.to_sop_reference()])


def build_region_item(outline: Numbers, film: InstanceReference) -> Attributes:
    """Build a SCOORD item. `outline` is a closed polyline in the pixel coordinates of `film`."""
    image = build_image_item("source", film, "SELECTED FROM")
    return _build_item(
        CONTAINS, "SCOORD", "image_region", GraphicType="POLYLINE", GraphicData=outline, ContentSequence=[image]
    )


def _build_item(relationship: str, value_type: str, concept: str, **value_attributes: AttributeValue) -> Attributes:
    return {
        **value_attributes,
        "RelationshipType": relationship,
        "ValueType": value_type,
        "ConceptNameCodeSequence": build_code_sequence(concept),
    }
