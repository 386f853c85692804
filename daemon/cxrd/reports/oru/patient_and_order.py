"""The PID and OBR segments of cxrd's ORU. Each `header` is the result of `source_attributes.extract_header`."""

from cxrd.hl7.escaping import STANDARD_DELIMITERS
from cxrd.hl7.tables import PRIVATE_CODING_SYSTEM
from cxrd.reports import wording
from cxrd.reports.oru.observations import STATUS_UNVERIFIED
from cxrd.reports.part10 import Attributes
from cxrd.reports.source_attributes import Demographics, sanitise_demographics

Fields = dict[int, str]  # escaped values by field number

_NAME_REPRESENTATIONS = "AIP"  # table 4000 codes of DICOM's alphabetic, ideographic and phonetic component groups

_escape_text = STANDARD_DELIMITERS.escape_text
_join_components = STANDARD_DELIMITERS.join_components


def build_pid_fields(header: Attributes) -> Fields:
    qualifiers = _get_first_item(header, "IssuerOfPatientIDQualifiersSequence")
    issuer = _get_text(header, "IssuerOfPatientID")
    authority = STANDARD_DELIMITERS.join_subcomponents(issuer, *_get_universal_id(qualifiers))
    patient_id = _escape_text(_get_text(header, "PatientID"))
    identifier_type = _escape_text(_get_text(qualifiers, "IdentifierTypeCode"))
    return {
        1: "1",
        3: f"{patient_id}^^^{authority}^{identifier_type}".rstrip("^"),
        5: _convert_person_name(_get_text(header, "PatientName")),
        7: _get_text(header, "PatientBirthDate"),
        8: _get_text(header, "PatientSex"),
    }


def correct_pid_fields(fields: Fields, demographics: Demographics) -> Fields:
    """Return the PID `fields` of an earlier message, with `demographics` applied."""
    corrections = sanitise_demographics(demographics)
    new_fields = build_pid_fields(corrections)
    field_numbers = {"PatientName": 5, "PatientBirthDate": 7, "PatientSex": 8}
    fields = fields | {
        number: new_fields[number] for keyword, number in field_numbers.items() if keyword in corrections
    }
    patient_id, _, _, authority, identifier_type = (fields.get(3, "") + "^^^^").split("^")[:5]
    if demographics.patient_id is not None:
        patient_id = _escape_text(demographics.patient_id)
    if demographics.issuer is not None and _escape_text(demographics.issuer) != authority.partition("&")[0]:
        authority, identifier_type = _escape_text(demographics.issuer), ""
    return fields | {3: f"{patient_id}^^^{authority}^{identifier_type}".rstrip("^")}


def build_obr_fields(header: Attributes) -> Fields:
    """Return every field but OBR-22, the time of the report."""
    accession_number = _get_text(header, "AccessionNumber")
    issuer = _get_first_item(header, "IssuerOfAccessionNumberSequence")
    namespace = _get_text(issuer, "LocalNamespaceEntityID")
    return {
        1: "1",
        # Some receivers read the accession number from OBR-3, and others from OBR-18.
        3: _join_components(accession_number, namespace, *_get_universal_id(issuer)) if accession_number else "",
        4: _join_components("CXRD", wording.DRAFT, PRIVATE_CODING_SYSTEM),
        7: _format_study_datetime(header),
        18: _escape_text(accession_number),
        24: "RAD",
        25: STATUS_UNVERIFIED,
        27: "1",  # required by version 2.3; it has no priority, because a score must not lower the order's priority
    }


def _convert_person_name(dicom_name: str) -> str:
    """Convert a DICOM PN to an XPN field, with one repetition for each component group."""
    groups = dicom_name.split("=", 2)
    repetitions = []
    for group, representation in zip(groups, _NAME_REPRESENTATIONS, strict=False):
        if not group.strip("^"):
            continue
        components = group.split("^", 4)
        family_name, given_name, middle_name, prefix, suffix = components + [""] * (5 - len(components))
        representation_code = representation if len(groups) > 1 else ""
        # DICOM has the prefix before the suffix, and HL7 has it after.
        name = _join_components(family_name, given_name, middle_name, suffix, prefix, "", "", representation_code)
        repetitions.append(name)
    return STANDARD_DELIMITERS.repetition.join(repetitions)


def _format_study_datetime(header: Attributes) -> str:
    date, time = _get_text(header, "StudyDate"), _get_text(header, "StudyTime")[:6]
    if not date:
        return ""
    padded_time = time.ljust(4, "0") if time else ""
    return date + padded_time + _get_text(header, "TimezoneOffsetFromUTC")


def _get_text(attributes: Attributes, keyword: str) -> str:
    return str(attributes.get(keyword, ""))


def _get_first_item(attributes: Attributes, keyword: str) -> Attributes:
    items = attributes.get(keyword, [{}])
    assert isinstance(items, list)
    first_item: Attributes = items[0]
    return first_item


def _get_universal_id(issuer: Attributes) -> tuple[str, str]:
    return _get_text(issuer, "UniversalEntityID"), _get_text(issuer, "UniversalEntityIDType")
