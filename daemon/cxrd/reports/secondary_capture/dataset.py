"""The attributes of the Secondary Capture Image IOD (PS3.3 A.8.1)."""

from pydicom import Dataset

from cxrd.reports import wording
from cxrd.reports.content import ReportContent
from cxrd.reports.geometry import get_pixel_aspect_ratio
from cxrd.reports.part10 import Attributes
from cxrd.reports.references import build_reference_item
from cxrd.reports.secondary_capture.renderer import render_analysis, render_notice
from cxrd_models.dicom.attributes import get_code_string
from cxrd_models.results import Analysis, Withdrawal

_SERIES_NUMBER_OFFSET = 9100


def build_secondary_capture(content: ReportContent) -> Attributes:
    """Render the result and return the image with its attributes.

    Each revision has its own series number and description, because a viewer opens a series at its first image.
    """
    result, revision = content.result, content.predecessors.next_revision
    if not isinstance(result, Analysis):
        image = render_notice(result, revision)
        is_withdrawal = isinstance(result, Withdrawal)
        description = (wording.WITHDRAWN if is_withdrawal else wording.NOT_ANALYSED).lower()
        # An operator's reason for a withdrawal may identify the patient.
        inherited_attributes: Attributes = {"BurnedInAnnotation": "YES" if is_withdrawal else "NO"}
    elif content.pixels is None:
        raise ValueError("`pixels` is required to build ReportKind.PICTURE for an Analysis")
    else:
        pixel_aspect_ratio = get_pixel_aspect_ratio(content.source)
        image = render_analysis(result, content.pixels, pixel_aspect_ratio, len(content.films), revision)
        description = "picture"
        inherited_attributes = _build_inherited_attributes(content.source, result)
    if revision > 1:
        description += f", revision {revision}"
    references = {
        "SourceImageSequence": [build_reference_item(film, "source_image") for film in content.films[:1]],
        "ReferencedImageSequence": content.predecessors.build_replaced_items(),
    }
    return {
        **inherited_attributes,
        **{keyword: items for keyword, items in references.items() if items},
        "Modality": "OT",
        "SeriesNumber": str(_SERIES_NUMBER_OFFSET + revision),
        "SeriesDescription": f"{wording.DRAFT}: {description}",
        "ImageLaterality": "U",  # Body Part Examined is omitted, or a hanging protocol would treat this as a film
        "ConversionType": "WSD",
        "ImageType": "DERIVED\\SECONDARY",
        "PatientOrientation": "",
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "Rows": image.height,
        "Columns": image.width,
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
        "PixelRepresentation": 0,
        "WindowCenter": "128",
        "WindowWidth": "256",
        "PixelData": image.tobytes(),
    }


def _build_inherited_attributes(film: Dataset, analysis: Analysis) -> Attributes:
    # cxrd draws no identifiers, but the film's own annotations and the dictated text may identify the patient.
    is_anonymous = get_code_string(film, "BurnedInAnnotation") == "NO" and not analysis.draft.from_findings
    attributes = {"BurnedInAnnotation": "NO" if is_anonymous else "YES"}
    if get_code_string(film, "LossyImageCompression") == "01":
        attributes["LossyImageCompression"] = "01"
    return attributes
