"""The patient ID, accession number and issuers of an order, from its PID, ORC, OBR and TXA segments."""

import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from cxrd.config import Hl7Config
from cxrd.hl7.errors import MessageError
from cxrd.hl7.message import EMPTY_SEGMENT, Segment
from cxrd.identifiers import is_absent
from cxrd.intake.hl7.order import Order
from cxrd.intake.hl7.tables import TABLES
from cxrd.storage.database.instances import PatientStudyIdentifiers

_MAX_IDENTITY_LENGTH = 20_000  # bounds memory, since each order of a message stores a copy
_MAX_PLACER_NUMBER_COUNT = 20
_IDENTIFIER_TYPES = TABLES["identifier_types"]


class _PatientIdentifier(NamedTuple):
    """One repetition of PID-3 or MRG-1 (data type CX)."""

    value: str = ""
    namespace: str = ""
    universal_id: str = ""
    type_code: str = ""

    @property
    def issuers(self) -> dict[str, str]:
        issuers = {
            "IssuerOfPatientID": self.namespace,
            "IssuerOfPatientIDQualifiersSequence.UniversalEntityID": self.universal_id,
        }
        return _drop_empty_issuers(issuers)


class _OrderNumber(NamedTuple):
    """Data type EI."""

    value: str
    namespace: str = ""
    universal_id: str = ""


def parse_patient_identifiers(pid: Segment, config: Hl7Config) -> PatientStudyIdentifiers:
    """Return the patient's identifiers, with an empty accession number.

    The patient ID is empty unless PID-3 has exactly one candidate, because the same number from another assigning
    authority denotes another person.
    """
    if len(pid.get_raw_field(3) + pid.get_raw_field(5)) > _MAX_IDENTITY_LENGTH:
        raise MessageError(f"PID-3 and PID-5 have over {_MAX_IDENTITY_LENGTH:,} characters; check their mapping")
    identifier = _select_only(_list_identifiers(pid, 3, config))
    birth_date_match = re.match(r"\d{8}", pid.get_value(7))
    return PatientStudyIdentifiers(
        identifier.value,
        "",
        identifier.issuers,
        patient_name=_parse_patient_name(pid),
        birth_date=birth_date_match[0] if birth_date_match else "",
    )


def parse_prior_identifiers(mrg: Segment, config: Hl7Config) -> list[PatientStudyIdentifiers]:
    """Return each patient ID in MRG-1 that passes the configured filters."""
    if len(mrg.get_raw_field(1)) > _MAX_IDENTITY_LENGTH:
        raise MessageError(f"MRG-1 has over {_MAX_IDENTITY_LENGTH:,} characters; check its mapping")
    return [
        PatientStudyIdentifiers(identifier.value, "", identifier.issuers)
        for identifier in _list_identifiers(mrg, 1, config)
    ]


def list_order_identifiers(
    patient: PatientStudyIdentifiers, order: Order, config: Hl7Config
) -> list[PatientStudyIdentifiers]:
    """Return `patient` with each number that may be the order's accession number, or else with an empty one."""
    accession_field = config.accession_field or ("OBR-18" if order.obr.get_value(18) else "OBR-3")
    if accession_field == "OBR-18" and order.obr is not EMPTY_SEGMENT:
        numbers = [_OrderNumber(order.obr.get_value(18))]
    else:
        numbers = [_get_filler_order_number(order)]
    if order.obr is EMPTY_SEGMENT or accession_field == "OBR-3" or not numbers[0].value:
        numbers += _list_placer_order_numbers(order)
    numbers = [number for number in numbers if not is_absent(number.value)] or numbers[:1]
    number_by_value = {number.value: number for number in reversed(numbers)}  # the first issuer of each value is kept
    return [_add_accession_number(patient, number) for number in reversed(number_by_value.values())]


def _add_accession_number(patient: PatientStudyIdentifiers, number: _OrderNumber) -> PatientStudyIdentifiers:
    accession_issuers = {
        "IssuerOfAccessionNumberSequence.LocalNamespaceEntityID": number.namespace,
        "IssuerOfAccessionNumberSequence.UniversalEntityID": number.universal_id,
    }
    return PatientStudyIdentifiers(
        patient.patient_id,
        number.value,
        {**patient.issuers, **_drop_empty_issuers(accession_issuers)},
        patient_name=patient.patient_name,
        birth_date=patient.birth_date,
    )


def _parse_patient_name(pid: Segment) -> str:
    """Convert the family, given and middle names of PID-5 to a DICOM PN, one component group for each repetition.

    A name that cannot be decoded is returned as "", which contradicts no film.
    """
    groups = []
    with suppress(MessageError):
        for repetition in pid.list_repetitions(5):
            components = (pid.get_value(5, component, repetition=repetition) for component in (1, 2, 3))
            groups.append("^".join(components).rstrip("^"))
    return "=".join(groups)


def _get_filler_order_number(order: Order) -> _OrderNumber:
    """OBR-3, ORC-3 and TXA-15 are all this number."""
    fields = [(order.obr, 3), (order.orc, 3), (order.txa, 15)]
    if order.is_imaging_document:  # some systems number an imaging report by its accession number
        fields.append((order.txa, 12))
    segment, number = next(((segment, number) for segment, number in fields if segment.get_value(number)), fields[0])
    return _OrderNumber(*(segment.get_value(number, component) for component in (1, 2, 3)))


def _list_placer_order_numbers(order: Order) -> list[_OrderNumber]:
    """Read TXA-14, which holds the accession number if the RIS places the order with the dictation system."""
    return [
        _OrderNumber(*(order.txa.get_value(14, component, repetition=repetition) for component in (1, 2, 3)))
        for repetition in islice(order.txa.list_repetitions(14), _MAX_PLACER_NUMBER_COUNT)
    ]


def _select_only(identifiers: list[_PatientIdentifier]) -> _PatientIdentifier:
    return identifiers[0] if len(identifiers) == 1 else _PatientIdentifier()


def _list_identifiers(segment: Segment, field: int, config: Hl7Config) -> list[_PatientIdentifier]:
    """Return the distinct identifiers in `field` that pass the configured filters."""
    candidates = [
        _PatientIdentifier(
            value=segment.get_value(field, 1, repetition=repetition),
            namespace=segment.get_value(field, 4, 1, repetition=repetition),
            universal_id=segment.get_value(field, 4, 2, repetition=repetition),
            type_code=segment.get_value(field, 5, repetition=repetition),
        )
        for repetition in segment.list_repetitions(field)
    ]
    candidates = [candidate for candidate in candidates if not is_absent(candidate.value)]
    if authority := config.assigning_authority:
        candidates = [
            candidate for candidate in candidates if authority in (candidate.namespace, candidate.universal_id)
        ]
    if config.identifier_type:
        candidates = [candidate for candidate in candidates if candidate.type_code == config.identifier_type]
    elif record_numbers := [
        candidate for candidate in candidates if candidate.type_code in _IDENTIFIER_TYPES["record"]
    ]:
        candidates = record_numbers
    else:
        candidates = [
            candidate for candidate in candidates if candidate.type_code not in _IDENTIFIER_TYPES["encounter"]
        ]
    return list(dict.fromkeys(candidate._replace(type_code="") for candidate in candidates))


def _drop_empty_issuers(issuers: dict[str, str]) -> dict[str, str]:
    return {keyword: issuer for keyword, issuer in issuers.items() if issuer}
