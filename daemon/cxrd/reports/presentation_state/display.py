"""The attributes that make a viewer display the film as it would without a presentation state.

A presentation state overrides every grayscale transform of its image (PS3.4 N.2), so it has to repeat them.
"""

import numpy as np
from pydicom import Dataset

from cxrd.reports.geometry import ImageSize, get_pixel_aspect_ratio
from cxrd.reports.part10 import Attributes, AttributeValue, Numbers
from cxrd.reports.source_attributes import InstanceReference
from cxrd_models.dicom.attributes import get_code_string, get_first_number, get_items, get_numbers, get_values

_ASPECT_RATIO_DENOMINATOR = 1000
_SHUTTER_KEYWORDS = {
    "RECTANGULAR": (
        "ShutterLeftVerticalEdge",
        "ShutterRightVerticalEdge",
        "ShutterUpperHorizontalEdge",
        "ShutterLowerHorizontalEdge",
    ),
    "CIRCULAR": ("CenterOfCircularShutter", "RadiusOfCircularShutter"),
    "POLYGONAL": ("VerticesOfThePolygonalShutter",),
}
_DISPLAY_KEYWORDS = (
    "ReferencedSeriesSequence",
    "DisplayedAreaSelectionSequence",
    "PresentationLUTShape",
    "ModalityLUTSequence",
    "RescaleSlope",
    "RescaleIntercept",
    "RescaleType",
    "SoftcopyVOILUTSequence",
    "ShutterShape",
    "ShutterPresentationValue",
    *(keyword for keywords in _SHUTTER_KEYWORDS.values() for keyword in keywords),
)


def build_display_attributes(film: Dataset, reference: InstanceReference) -> Attributes:
    size = ImageSize.from_dataset(film)
    vertical_size = round(get_pixel_aspect_ratio(film) * _ASPECT_RATIO_DENOMINATOR)
    displayed_area: Attributes = {
        "DisplayedAreaTopLeftHandCorner": Numbers([1, 1]),
        "DisplayedAreaBottomRightHandCorner": Numbers([max(size.columns, 1), max(size.rows, 1)]),
        "PresentationSizeMode": "SCALE TO FIT",
        "PresentationPixelAspectRatio": f"{vertical_size}\\{_ASPECT_RATIO_DENOMINATOR}",
    }
    series: Attributes = {
        "SeriesInstanceUID": reference.series_instance_uid,
        "ReferencedImageSequence": [reference.to_sop_reference()],
    }
    is_inverted = get_code_string(film, "PhotometricInterpretation") == "MONOCHROME1"
    voi_transform = _build_voi_transform(film)
    return {
        "ReferencedSeriesSequence": [series],
        "DisplayedAreaSelectionSequence": [displayed_area],
        "PresentationLUTShape": "INVERSE" if is_inverted else "IDENTITY",
        **_build_modality_transform(film),
        **({"SoftcopyVOILUTSequence": [voi_transform]} if voi_transform else {}),
        **_build_shutter(film),
    }


def copy_display_attributes(presentation_state: Dataset) -> Attributes:
    """Return the encoded values of `build_display_attributes` from an unmodified `presentation_state`."""
    elements = {keyword: presentation_state.get_item(keyword) for keyword in _DISPLAY_KEYWORDS}
    return {keyword: element.value for keyword, element in elements.items() if element is not None}


def _build_modality_transform(film: Dataset) -> Attributes:
    if lut := _copy_lut(film, "ModalityLUTSequence"):
        return {"ModalityLUTSequence": [{**lut, "ModalityLUTType": "US"}]}
    slope, intercept = get_first_number(film, "RescaleSlope", 1) or 1, get_first_number(film, "RescaleIntercept", 0)
    if (slope, intercept) == (1, 0):
        return {}
    return {"RescaleSlope": _format_decimal(slope), "RescaleIntercept": _format_decimal(intercept), "RescaleType": "US"}


def _build_voi_transform(film: Dataset) -> Attributes:
    if lut := _copy_lut(film, "VOILUTSequence"):
        return {"VOILUTSequence": [lut]}
    function = get_code_string(film, "VOILUTFunction")
    for center, width in zip(get_numbers(film, "WindowCenter"), get_numbers(film, "WindowWidth"), strict=False):
        window = {"WindowCenter": _format_decimal(center), "WindowWidth": _format_decimal(width)}
        if width > 0 and function in ("SIGMOID", "LINEAR_EXACT"):
            return {**window, "VOILUTFunction": function}
        if width >= 1:
            return window
    return {}


def _copy_lut(film: Dataset, keyword: str) -> Attributes | None:
    """Return the first well-formed item of the LUT sequence `keyword`, in little-endian words."""
    for item in get_items(film, keyword):
        descriptor, lut_data = get_numbers(item, "LUTDescriptor"), get_values(item, "LUTData")
        if len(descriptor) != 3 or not lut_data:
            continue
        if isinstance(lut_data[0], bytes):
            _, is_little_endian = film.original_encoding
            words = np.frombuffer(lut_data[0], ">u2" if is_little_endian is False else "<u2", len(lut_data[0]) // 2)
        else:
            words = np.array([int(number) % 0x10000 for number in get_numbers(item, "LUTData")], np.uint16)
        descriptor_words = Numbers([int(number) % 0x10000 for number in descriptor])
        return {"LUTDescriptor": descriptor_words, "LUTData": words.astype("<u2").tobytes()}
    return None


def _build_shutter(film: Dataset) -> Attributes:
    attributes: dict[str, AttributeValue] = {}
    declared_shapes, shapes = get_code_string(film, "ShutterShape").split("\\"), []
    for shape, keywords in _SHUTTER_KEYWORDS.items():
        values = {keyword: "\\".join(str(int(number)) for number in get_numbers(film, keyword)) for keyword in keywords}
        if shape in declared_shapes and all(values.values()):
            attributes |= values
            shapes.append(shape)
    return {**attributes, "ShutterShape": "\\".join(shapes), "ShutterPresentationValue": 0} if shapes else {}


def _format_decimal(number: float) -> str:
    return f"{number:.9g}"  # at most 16 characters, the limit of DS
