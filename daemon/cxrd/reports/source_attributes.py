"""The attributes that a report copies from a film's header. All header sanitisation for reports happens here.

Identity attributes are copied exactly, even if invalid, because a repaired identifier could denote another patient.
Any other invalid value is repaired if it has only one interpretation, and is otherwise omitted.
"""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Self

from pydicom import Dataset

from cxrd.reports.part10 import CONTROL_CHARACTERS, Attributes
from cxrd_models.dicom.attributes import get_items, get_string
from cxrd_models.errors import FilmFailedError

_log = logging.getLogger(__name__)

_INVALID_VALUE_MESSAGE = "The film's %s is invalid; the report %s it"
_UNIVERSAL_ID_KEYWORDS = ("UniversalEntityID", "UniversalEntityIDType")
_ISSUER_ITEM_KEYWORDS = {
    "IssuerOfPatientIDQualifiersSequence": (*_UNIVERSAL_ID_KEYWORDS, "IdentifierTypeCode"),
    "IssuerOfAccessionNumberSequence": ("LocalNamespaceEntityID", *_UNIVERSAL_ID_KEYWORDS),
}
# Correcting the key makes the film's value of the other attribute obsolete.
_DEPENDENT_KEYWORDS = {"IssuerOfPatientID": "IssuerOfPatientIDQualifiersSequence", "PatientBirthDate": "PatientAge"}
# Looser than the UI value representation: archives hold UIDs with leading zeros and letters, and match them as text.
_USABLE_UID = re.compile(r"[0-9A-Za-z._-]{1,64}")


@dataclass(frozen=True)
class InstanceReference:
    """The UIDs by which a report cites a film, a dictated SR or an earlier report."""

    study_instance_uid: str
    series_instance_uid: str
    sop_class_uid: str
    sop_instance_uid: str

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Read the four UIDs. Raises FilmFailedError if one is missing or unusable."""
        uids = []
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID"):
            uid = get_exact_string(dataset, keyword)
            if not _USABLE_UID.fullmatch(uid):
                raise FilmFailedError(f"The film has no usable {keyword} for a report to cite. Correct it and resend.")
            uids.append(uid)
        return cls(*uids)

    def to_sop_reference(self) -> Attributes:
        return {"ReferencedSOPClassUID": self.sop_class_uid, "ReferencedSOPInstanceUID": self.sop_instance_uid}


@dataclass(frozen=True, repr=False)
class Demographics:
    """Corrected patient attributes in DICOM's formats. Each replaces the film's value, unless it is None.

    `patient_id` is given for every study whose patient was merged, because its films and reports then differ in it.
    """

    patient_id: str | None = None
    issuer: str | None = None
    name: str | None = None
    birth_date: str | None = None
    sex: str | None = None


def get_exact_string(dataset: Dataset, keyword: str) -> str:
    """Return a string attribute with only its trailing padding removed, as a report must copy it."""
    return get_string(dataset, keyword, exact=True)


def is_same_study(first: Dataset, second: Dataset, demographics: Demographics | None) -> bool:
    is_merged = demographics is not None and demographics.patient_id is not None
    keywords = ("StudyInstanceUID",) if is_merged else ("StudyInstanceUID", "PatientID", "IssuerOfPatientID")
    return all(
        get_exact_string(first, keyword).strip() == get_exact_string(second, keyword).strip() for keyword in keywords
    )


def list_evidence(
    film: Dataset, other_films: Sequence[Dataset], demographics: Demographics | None
) -> list[InstanceReference]:
    """Return a reference to each distinct film, `film` first. Another film without usable UIDs is omitted.

    Raises FilmFailedError if `film` has no usable UIDs, or if another film belongs to a different patient or study.
    """
    references = [InstanceReference.from_dataset(film)]
    for other_film in other_films:
        if not is_same_study(film, other_film, demographics):
            raise FilmFailedError("The films are of more than one patient or study. Report each study by itself.")
        try:
            references.append(InstanceReference.from_dataset(other_film))
        except FilmFailedError:
            _log.info("Another film of the study has no usable UIDs; the report omits it")
    return list(dict.fromkeys(references))


def extract_header(film: Dataset, demographics: Demographics | None) -> Attributes:
    """Return the identity and the descriptive attributes of `film`, with `demographics` applied."""
    attributes = {**extract_identity(film), **_extract_descriptive_attributes(film)}
    corrections = sanitise_demographics(demographics) if demographics else {}
    for keyword, value in corrections.items():
        if value != attributes.get(keyword, ""):
            attributes[keyword] = value
            attributes.pop(_DEPENDENT_KEYWORDS.get(keyword, ""), None)
    return attributes


def find_name_source(header: Attributes, film: Dataset, other_films: Sequence[Dataset]) -> Dataset:
    """Return the film whose character set the name in `header` is in. A corrected name may come from another film."""
    films = (film, *other_films)
    return next((source for source in films if get_exact_string(source, "PatientName") == header["PatientName"]), film)


def sanitise_demographics(demographics: Demographics) -> Attributes:
    """Return the attributes that `demographics` corrects."""
    corrections = {
        "PatientID": demographics.patient_id,
        "IssuerOfPatientID": demographics.issuer,
        "PatientName": demographics.name,
        "PatientBirthDate": demographics.birth_date and _sanitise_date(demographics.birth_date),
        "PatientSex": demographics.sex and _sanitise_sex(demographics.sex),
    }
    return {keyword: value for keyword, value in corrections.items() if value is not None}


def extract_identity(dataset: Dataset) -> Attributes:
    """Return the attributes by which an archive assigns an instance to a patient, a study and an order."""
    required_keywords = ("PatientName", "PatientID", "StudyInstanceUID", "StudyID", "AccessionNumber")
    return {
        **{keyword: get_exact_string(dataset, keyword) for keyword in required_keywords},
        **_extract_non_empty(dataset, "IssuerOfPatientID"),
        **_extract_issuer(dataset, "IssuerOfPatientIDQualifiersSequence"),
        **_extract_issuer(dataset, "IssuerOfAccessionNumberSequence"),
    }


def validate_identifier_encoding(film: Dataset) -> None:
    """Raise FilmFailedError if an identifier lost characters in decoding, since it could then equal another one."""
    for keyword in ("PatientID", "IssuerOfPatientID", "AccessionNumber"):
        if "\N{REPLACEMENT CHARACTER}" in get_exact_string(film, keyword):
            raise FilmFailedError(
                f"The film's {keyword} is not in the character set that the film declares, so a report could reach "
                "the wrong patient. Correct Specific Character Set at the sender and resend."
            )


def _extract_descriptive_attributes(film: Dataset) -> Attributes:
    """Return the sanitised patient and study attributes other than the identity. Empty type 3 ones are omitted."""
    type_3_attributes: Attributes = {
        "PatientAge": _sanitise_attribute(film, "PatientAge", _sanitise_age),
        "StudyDescription": _sanitise_attribute(film, "StudyDescription", _sanitise_line),
        "InstitutionName": _sanitise_attribute(film, "InstitutionName", _sanitise_line),
        "TimezoneOffsetFromUTC": _find_utc_offset(film),
        "ProcedureCodeSequence": _extract_codes(film, "ProcedureCodeSequence"),
    }
    return {
        "PatientBirthDate": _sanitise_attribute(film, "PatientBirthDate", _sanitise_date),
        "PatientSex": _sanitise_attribute(film, "PatientSex", _sanitise_sex),
        "StudyDate": _sanitise_attribute(film, "StudyDate", _sanitise_date),
        "StudyTime": _sanitise_attribute(film, "StudyTime", _sanitise_time),
        "ReferringPhysicianName": _sanitise_attribute(film, "ReferringPhysicianName", _sanitise_person_name),
        **{keyword: value for keyword, value in type_3_attributes.items() if value},
    }


def _find_utc_offset(film: Dataset) -> str:
    """Return Timezone Offset From UTC, or else the offset that ends Acquisition DateTime, or else ""."""
    declared_offset = _sanitise_attribute(film, "TimezoneOffsetFromUTC", _sanitise_utc_offset)
    return declared_offset or _sanitise_utc_offset(get_string(film, "AcquisitionDateTime")[-5:])


def extract_requests(film: Dataset) -> Attributes:
    """Return an SR's Referenced Request Sequence, if `film`, which may also be an earlier SR, names a request."""
    keyword = "ReferencedRequestSequence" if "ReferencedRequestSequence" in film else "RequestAttributesSequence"
    requests = [_convert_request(film, item) for item in _get_optional_items(film, keyword)]
    return {"ReferencedRequestSequence": requests} if requests else {}


def _convert_request(film: Dataset, item: Dataset) -> Attributes:
    accession_source = item if get_exact_string(item, "AccessionNumber") else film
    return {
        "StudyInstanceUID": get_exact_string(film, "StudyInstanceUID"),
        "ReferencedStudySequence": [],
        "AccessionNumber": get_exact_string(accession_source, "AccessionNumber"),
        **_extract_issuer(accession_source, "IssuerOfAccessionNumberSequence"),
        "PlacerOrderNumberImagingServiceRequest": "",
        "FillerOrderNumberImagingServiceRequest": "",
        "RequestedProcedureID": get_exact_string(item, "RequestedProcedureID"),
        "RequestedProcedureDescription": _sanitise_attribute(item, "RequestedProcedureDescription", _sanitise_line),
        "RequestedProcedureCodeSequence": _extract_codes(item, "RequestedProcedureCodeSequence")[:1],
    }


def _extract_non_empty(dataset: Dataset, *keywords: str) -> Attributes:
    values = {keyword: get_exact_string(dataset, keyword) for keyword in keywords}
    return {keyword: value for keyword, value in values.items() if value}


def _extract_issuer(dataset: Dataset, keyword: str) -> Attributes:
    """Return the issuer sequence `keyword` with only its first non-empty item, or nothing if it has none."""
    for item in get_items(dataset, keyword, strict=True):
        if issuer := _extract_non_empty(item, *_ISSUER_ITEM_KEYWORDS[keyword]):
            return {keyword: [issuer]}
    return {}


def _get_optional_items(dataset: Dataset, keyword: str) -> Sequence[Dataset]:
    """Return the items of a sequence that a report may omit. A damaged sequence is logged and has no items."""
    try:
        return get_items(dataset, keyword, strict=True)
    except FilmFailedError:
        _log.info(_INVALID_VALUE_MESSAGE, keyword, "omits")
        return []


def _extract_codes(dataset: Dataset, keyword: str) -> list[Attributes]:
    """Return the items of the code sequence `keyword` that have a valid value, scheme and meaning."""
    max_bytes_by_keyword = {"CodeValue": 16, "CodingSchemeDesignator": 16, "CodeMeaning": 64}
    codes: list[Attributes] = []
    for item in _get_optional_items(dataset, keyword):
        code = {
            code_keyword: _sanitise_attribute(item, code_keyword, partial(_sanitise_line, max_bytes=max_bytes))
            for code_keyword, max_bytes in max_bytes_by_keyword.items()
        }
        if all(code.values()):
            codes.append(code)
    return codes


def _sanitise_attribute(dataset: Dataset, keyword: str, sanitise: Callable[[str], str]) -> str:
    """Apply `sanitise`, which returns "" for an unusable value, and log the keyword if the value changed."""
    text = get_exact_string(dataset, keyword).strip()
    sanitised_text = sanitise(text) if text else ""
    if sanitised_text != text:
        _log.info(_INVALID_VALUE_MESSAGE, keyword, "repairs" if sanitised_text else "omits")
    return sanitised_text


def _sanitise_age(text: str) -> str:
    return text if re.fullmatch(r"\d{3}[DWMY]", text, re.ASCII) else ""


def _sanitise_utc_offset(text: str) -> str:
    match = re.fullmatch(r"([+-](?:0\d|1[0-4])):?([0-5]\d)", text, re.ASCII)
    return "".join(match.groups()) if match else ""


def _sanitise_line(text: str, max_bytes: int = 64) -> str:
    text = CONTROL_CHARACTERS.sub(" ", text).strip()
    # The standard's limits are in characters, but validators and archives' database columns count bytes.
    return text if "\\" not in text and len(text.encode(errors="replace")) <= max_bytes else ""


def _sanitise_person_name(text: str) -> str:
    groups = text.split("=")
    is_well_formed = len(groups) <= 3 and all(group.count("^") <= 4 for group in groups)
    return _sanitise_line(text) if is_well_formed else ""


def _sanitise_date(text: str) -> str:
    """Accept only year-first dates, because a date such as 01/02/2024 is ambiguous."""
    match = re.fullmatch(r"([12]\d{3})[-./]?(\d\d)[-./]?(\d\d)", text, re.ASCII)
    try:
        return f"{date(*map(int, match.groups())):%Y%m%d}" if match else ""
    except ValueError:
        return ""


def _sanitise_time(text: str) -> str:
    text = re.sub(r"^(\d):", r"0\1:", text)
    match = re.fullmatch(r"([01]\d|2[0-3])(?::?([0-5]\d)(?::?([0-5]\d)(?:(\.\d{1,6})\d*)?)?)?", text, re.ASCII)
    return "".join(match.groups("")) if match else ""


def _sanitise_sex(text: str) -> str:
    return text[0].upper() if text.upper() in {"M", "F", "O", "MALE", "FEMALE", "OTHER"} else ""
