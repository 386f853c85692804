"""The attributes of the Grayscale Softcopy Presentation State IOD (PS3.3 A.33.1)."""

import textwrap

from cxrd.reports import wording
from cxrd.reports.content import ReportContent
from cxrd.reports.geometry import ImageSize, Rectangle
from cxrd.reports.part10 import Attributes, Numbers, sanitise_text
from cxrd.reports.presentation_state.display import build_display_attributes, copy_display_attributes
from cxrd_models.results import PRIMARY_FINDING, Analysis, NotAnalysed, Withdrawal

_SERIES_NUMBER = "9003"
_TEXT_LAYER, _REGION_LAYER = "AI_TEXT", "AI_REGIONS"
# Text is positioned in fractions of the display, above the bottom corners, where viewers draw their own overlays.
_TEXT_LEFT, _TEXT_RIGHT, _TEXT_BOTTOM, _LINE_HEIGHT = 0.02, 0.98, 0.92, 0.022
_LINE_LENGTH, _MAX_LINE_COUNT = 110, 30


def build_presentation_state(content: ReportContent) -> Attributes:
    """Outline the regions on the deciding film. The result is given in text, or an unmarked film would look normal."""
    result, revision = content.result, content.predecessors.next_revision
    if isinstance(result, Withdrawal):
        display_attributes = copy_display_attributes(content.source)
        description = wording.WITHDRAWN.lower()
    else:
        display_attributes = build_display_attributes(content.source, content.films[0])
        description = wording.NOT_ANALYSED.lower() if isinstance(result, NotAnalysed) else "regions"
    annotations = [_build_text_annotation(_list_paragraphs(content))]
    if isinstance(result, Analysis) and result.drawable_regions:
        annotations.append(_build_region_annotation(result, ImageSize.from_dataset(content.source)))
    return {
        **display_attributes,
        **content.predecessors.get_series_attributes(),
        "Modality": "PR",
        # Laterality is required unless the body part is unpaired, and a film that was declined may show any part.
        **({"Laterality": ""} if isinstance(result, NotAnalysed) else {"BodyPartExamined": "CHEST"}),
        "SeriesNumber": _SERIES_NUMBER,
        "SeriesDescription": f"{wording.DRAFT}: regions",
        "ContentLabel": f"AI_DRAFT_{revision}",
        "ContentDescription": f"{wording.DRAFT}: {description}, revision {revision}",
        "ContentCreatorName": "",
        "GraphicAnnotationSequence": annotations,
        "GraphicLayerSequence": [
            {"GraphicLayer": annotation["GraphicLayer"], "GraphicLayerOrder": str(order)}
            for order, annotation in enumerate(annotations, 1)
        ],
    }


def _list_paragraphs(content: ReportContent) -> list[str]:
    result = content.result
    if isinstance(result, Analysis):
        paragraphs = [
            f"{wording.decision(PRIMARY_FINDING, result.primary_score)} {wording.score_basis(result)}",
            *wording.describe_unanalysed_films(result.unanalysed_frontal_reasons),
            *(
                wording.decision(name, score)
                for name, score in result.secondary_scores.items()
                if score and score.present
            ),
            f"Bundle {result.provenance.bundle_id}. The Structured Report lists what was not assessed.",
        ]
    else:
        paragraphs = wording.conclusions(result)
    # The IOD has no attribute for a predecessor.
    replaced = [f"Replaces {reference.sop_instance_uid}." for reference in content.predecessors.references]
    return [*wording.warnings(result), *paragraphs, *replaced]


def _build_text_annotation(paragraphs: list[str]) -> Attributes:
    """Build a text object for each line, because viewers need not wrap text or honour line breaks."""
    text_lines = [line for paragraph in paragraphs for line in textwrap.wrap(sanitise_text(paragraph), _LINE_LENGTH)]
    if len(text_lines) > _MAX_LINE_COUNT:
        text_lines[_MAX_LINE_COUNT - 1 :] = [f"[CUT SHORT: {len(text_lines) - _MAX_LINE_COUNT + 1} more lines]"]
    text_objects = []
    for index, line in enumerate(text_lines):
        top = _TEXT_BOTTOM - (len(text_lines) - index) * _LINE_HEIGHT
        text_objects.append(_build_text_object(line, Rectangle(_TEXT_LEFT, top, _TEXT_RIGHT, top + _LINE_HEIGHT)))
    return {"GraphicLayer": _TEXT_LAYER, "TextObjectSequence": text_objects}


def _build_text_object(text: str, box: Rectangle) -> Attributes:
    return {
        "UnformattedTextValue": text,
        "BoundingBoxAnnotationUnits": "DISPLAY",
        "BoundingBoxTopLeftHandCorner": Numbers([box.left, box.top]),
        "BoundingBoxBottomRightHandCorner": Numbers([box.right, box.bottom]),
        "BoundingBoxTextHorizontalJustification": "LEFT",
    }


def _build_region_annotation(analysis: Analysis, size: ImageSize) -> Attributes:
    outlines: list[Attributes] = []
    labels: list[Attributes] = []
    for finding, regions in analysis.drawable_regions.items():
        for region in regions:
            rectangle = Rectangle.from_region(region, size)
            polyline = rectangle.to_polyline()
            outlines.append(
                {
                    "GraphicAnnotationUnits": "PIXEL",
                    "GraphicDimensions": 2,
                    "NumberOfGraphicPoints": len(polyline.values) // 2,
                    "GraphicData": polyline,
                    "GraphicType": "POLYLINE",
                    "GraphicFilled": "N",
                }
            )
            labels.append(
                {
                    "UnformattedTextValue": wording.format_region_label(finding, region),
                    "AnchorPointAnnotationUnits": "PIXEL",
                    "AnchorPoint": Numbers([rectangle.left, rectangle.top]),
                    "AnchorPointVisibility": "N",
                }
            )
    return {"GraphicLayer": _REGION_LAYER, "GraphicObjectSequence": outlines, "TextObjectSequence": labels}
