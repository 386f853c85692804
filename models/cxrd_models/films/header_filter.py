"""The header filter. It rejects an instance only for a known term, never for a blank or unknown value.

Rejection reasons are logged, so they quote the lexicon and the standard, never the header's text.
"""

import re
import tomllib
import unicodedata
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import chain, pairwise

from pydicom import Dataset, uid
from pydicom.datadict import dictionary_description

from cxrd_models import MANUFACTURER
from cxrd_models.dicom.attributes import get_code_string, get_items, get_sop_class_uid, get_uid_name
from cxrd_models.dicom.own_output import is_own_output
from cxrd_models.errors import FilmDeclinedError

SOP_CLASSES = (
    uid.ComputedRadiographyImageStorage,
    uid.DigitalXRayImageStorageForPresentation,
    uid.SecondaryCaptureImageStorage,
)

_TERM_LISTS = {
    f"{category}.{scope}": frozenset(terms.split())
    for category, scopes in tomllib.loads(files(__package__).joinpath("lexicon.toml").read_text("utf-8")).items()
    for scope, terms in scopes.items()
}
_DESCRIPTION_KEYWORDS = ("SeriesDescription", "ProtocolName", "AcquisitionDeviceProcessingDescription")
_SPECIES_KEYWORDS = ("PatientSpeciesDescription", "PatientSpeciesCodeSequence", "PatientBreedDescription")
_BODY_PART_KEYWORDS = ("BodyPartExamined", "AnatomicRegionSequence")
_VIEW_KEYWORDS = ("ViewPosition", "ViewCodeSequence")
_SNOMED_SCHEMES = ("SCT", "SRT", "SNM3", "99SDM")
# One image axis is anterior-posterior and the other is head-foot.
_SAGITTAL_ORIENTATION = re.compile(r"[AP][LRHF]*\\[HF][APLR]*|[HF][APLR]*\\[AP][LRHF]*")


def check_header(header: Dataset) -> None:
    """Raise FilmDeclinedError if the header shows that this is not a processed frontal film of a human chest."""
    if reason := _find_rejection_reason(header):
        raise FilmDeclinedError(reason)


def is_sent_as_frontal_chest(header: Dataset) -> bool:
    """Return whether the header names the chest and passes the filter, so that its sender expects a result."""
    return _find_rejection_reason(header) is None and _has_chest_term(header)


def may_be_chest_radiograph(header: Dataset) -> bool:
    """Return whether no attribute names another kind of object or another body part. The view is not checked."""
    return not any(chain(_iter_object_type_reasons(header), _iter_body_part_reasons(header)))


def _find_rejection_reason(header: Dataset) -> str | None:
    reasons = chain(
        _iter_object_type_reasons(header),
        _iter_species_reasons(header),
        _iter_body_part_reasons(header),
        _iter_view_reasons(header),
        _iter_quality_control_reasons(header),
    )
    return next(reasons, None)


def _iter_object_type_reasons(header: Dataset) -> Iterator[str]:
    if is_own_output(header):
        yield f"{MANUFACTURER}'s own output"
    sop_class_uid = get_sop_class_uid(header)
    intent = get_code_string(header, "PresentationIntentType").replace("_", " ")
    if sop_class_uid == uid.DigitalXRayImageStorageForProcessing or intent == "FOR PROCESSING":
        yield "a For Processing image is raw detector data; send the For Presentation image"
    if sop_class_uid and sop_class_uid not in SOP_CLASSES:
        yield f"not a CR, DX or Secondary Capture image: {get_uid_name(sop_class_uid)}"
    modality = get_code_string(header, "Modality")
    if modality in _TERM_LISTS["modality.other"]:
        yield f"not a radiograph: Modality says {modality}"


def _iter_quality_control_reasons(header: Dataset) -> Iterator[str]:
    prefix = "a phantom or quality-control image"
    for keyword in ("QualityControlImage", "QualityControlSubject"):
        if get_code_string(header, keyword) == "YES":  # BOTH is a patient's image with a test object in it
            yield f"{prefix}: {dictionary_description(keyword)} says YES"
    for keyword in ("ImageType", *_BODY_PART_KEYWORDS):
        yield from _iter_term_reasons(header, keyword, prefix, ("phantom.any",))
        yield from _iter_term_reasons(header, keyword, prefix, ("phantom.dedicated",), "chest.any")
    for keyword in _DESCRIPTION_KEYWORDS:
        yield from _iter_term_reasons(header, keyword, prefix, ("phantom.any",), "phantom_tumour.any")


def _iter_species_reasons(header: Dataset) -> Iterator[str]:
    prefix = "not a human patient"
    for keyword in _SPECIES_KEYWORDS:
        yield from _iter_term_reasons(header, keyword, prefix, ("animal.any", "animal.dedicated"))
    for keyword in _DESCRIPTION_KEYWORDS:
        yield from _iter_term_reasons(header, keyword, prefix, ("animal.any",))


def _iter_body_part_reasons(header: Dataset) -> Iterator[str]:
    prefix = "not a chest"
    for keyword in _BODY_PART_KEYWORDS:
        yield from _iter_term_reasons(header, keyword, prefix, ("other_part.any", "other_part.dedicated"), "chest.any")
    if not _has_chest_term(header):
        for keyword in _DESCRIPTION_KEYWORDS:
            yield from _iter_term_reasons(header, keyword, prefix, ("other_part.any",))


def _iter_view_reasons(header: Dataset) -> Iterator[str]:
    prefix = "not a frontal view"
    for keyword in _VIEW_KEYWORDS:
        yield from _iter_term_reasons(header, keyword, prefix, ("oblique.any", "oblique.dedicated"))
        yield from _iter_term_reasons(header, keyword, prefix, ("lateral.any", "lateral.dedicated"), "frontal.any")
    if _SAGITTAL_ORIENTATION.fullmatch(get_code_string(header, "PatientOrientation")):
        yield f"{prefix}: Patient Orientation is that of a lateral"
    # A protocol or processing description often covers the whole study, so the image's own view takes precedence.
    is_frontal = _has_term(header, (*_VIEW_KEYWORDS, "SeriesDescription"), "frontal.any")
    for keyword in ("SeriesDescription",) if is_frontal else _DESCRIPTION_KEYWORDS:
        if not _has_term(header, (keyword,), "several_views.any"):
            yield from _iter_term_reasons(header, keyword, prefix, ("lateral.any", "oblique.any"), "frontal.any")


def _iter_term_reasons(
    header: Dataset, keyword: str, prefix: str, list_names: tuple[str, ...], exempting_list_name: str | None = None
) -> Iterator[str]:
    """Yield a reason for each term of `list_names` in the attribute, unless it has one of `exempting_list_name`."""
    tokens = _tokenise_attribute(header, keyword)
    if exempting_list_name and tokens & _TERM_LISTS[exempting_list_name]:
        return
    for list_name in list_names:
        for term in sorted(tokens & _TERM_LISTS[list_name]):
            yield f"{prefix}: {dictionary_description(keyword)} says {term}"


def _has_chest_term(header: Dataset) -> bool:
    return _has_term(header, (*_BODY_PART_KEYWORDS, *_DESCRIPTION_KEYWORDS, "StudyDescription"), "chest.any")


def _has_term(header: Dataset, keywords: tuple[str, ...], list_name: str) -> bool:
    return any(_tokenise_attribute(header, keyword) & _TERM_LISTS[list_name] for keyword in keywords)


def _tokenise_attribute(header: Dataset, keyword: str) -> set[str]:
    """Return the attribute's unaccented words, and each adjacent pair joined: "p.a." gives PA, "C-spine" CSPINE."""
    text = " ".join([get_code_string(header, keyword), *map(_get_code_meaning, get_items(header, keyword))])
    decomposed_text = unicodedata.normalize("NFKD", text)
    unaccented_text = "".join(character for character in decomposed_text if not unicodedata.combining(character))
    words = re.findall(r"[A-Z]+|[0-9]+", unaccented_text)
    return {*words, *(first + second for first, second in pairwise(words))}


def _get_code_meaning(code_item: Dataset) -> str:
    """Return a known code's standard meaning, or else the item's Code Meaning, which may be local or translated."""
    local_meaning = get_code_string(code_item, "CodeMeaning")
    if get_code_string(code_item, "CodingSchemeDesignator") in _SNOMED_SCHEMES:
        return _load_standard_meanings().get(get_code_string(code_item, "CodeValue")) or local_meaning
    return local_meaning


@cache
def _load_standard_meanings() -> dict[str, str]:
    """Load the anatomic regions, views and species of PS3.16, by SNOMED CT code and by retired SNOMED RT code."""
    # These dictionaries are slow to import, and most processes that import this package never need them.
    from pydicom.sr._snomed_dict import mapping
    from pydicom.sr.codedict import Collection

    meanings = {
        code.value: code.meaning.upper()
        for context_group in ("CID4009", "CID4010", "CID7454")
        for code in Collection(context_group).concepts.values()
        if code.scheme_designator == "SCT"
    }
    return meanings | {rt_code: meanings[ct_code] for rt_code, ct_code in mapping["SRT"].items() if ct_code in meanings}
