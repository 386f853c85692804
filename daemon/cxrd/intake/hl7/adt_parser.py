"""Conversion of an ADT message to patient merges and updates."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cxrd.config import Hl7Config
from cxrd.hl7.errors import ErrorCondition, MessageError
from cxrd.hl7.message import EMPTY_SEGMENT, Segment, find_segment, list_timestamps
from cxrd.identifiers import is_absent
from cxrd.intake.hl7.patient_identifiers import parse_patient_identifiers, parse_prior_identifiers
from cxrd.intake.hl7.report_parser import ParsedDictation, build_dictation
from cxrd.intake.hl7.tables import TABLES
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import Rejection
from cxrd.storage.database.instances import PatientStudyIdentifiers

_MERGE_EVENTS = frozenset(TABLES["patient_events"]["merge"])
PATIENT_EVENTS = _MERGE_EVENTS | frozenset(TABLES["patient_events"]["update"])
_DICOM_SEX_CODES = ("M", "F", "O")
_MAX_PATIENT_COUNT = 200


@dataclass(frozen=True, repr=False)
class PatientChange:
    """A patient's current ID and demographics, in which "" is an unchanged value. In a merge they replace `prior`."""

    patient: PatientStudyIdentifiers
    sex: str
    occurred_at: float
    prior: PatientStudyIdentifiers | None = None


def get_trigger_event(segments: Sequence[Segment]) -> str:
    """Return MSH-9.2, or EVN-1, in which older senders put the event."""
    return segments[0].get_value(9, 2) or find_segment(segments, "EVN").get_value(1)


def parse_adt(segments: Sequence[Segment], config: Hl7Config) -> list[PatientChange | ParsedDictation]:
    """Return the changes in a message of one of PATIENT_EVENTS.

    A merge that cannot be applied gives a rejected dictation, so that `cxrd status --troubled` lists it.
    """
    msh, evn = segments[0], find_segment(segments, "EVN")
    is_merge = get_trigger_event(segments) in _MERGE_EVENTS
    # Event Occurred, Recorded Date/Time, and the time of the message.
    occurred_at = next(iter(list_timestamps(msh, [(evn, 6), (evn, 2), (msh, 7)])), time.time())
    changes: list[PatientChange | ParsedDictation] = []
    for pid, mrg in _split_patients(segments):
        patient = parse_patient_identifiers(pid, config)
        if not pid.is_decoded_exactly(5):  # a guessed name must not replace the film's
            patient = replace(patient, patient_name="")
        change = PatientChange(patient, pid.get_value(8) if pid.get_value(8) in _DICOM_SEX_CODES else "", occurred_at)
        priors = _list_changed_identifiers(mrg, patient, config) if is_merge else []
        if error := _find_merge_error(msh, mrg, patient, priors, config) if is_merge else None:
            rejection = Rejection(DictationStatus.UNREADABLE, f"a patient merge was not applied: {error}")
            changes.append(build_dictation(msh, patient, rejection, ()))
        elif patient.patient_id and config.is_application_allowed(msh.get_value(3)):
            changes += [replace(change, prior=prior) for prior in priors] or [change]
    return changes


def _split_patients(segments: Sequence[Segment]) -> Iterator[tuple[Segment, Segment]]:
    """Yield each PID with the MRG that follows it. An A40 may merge several pairs."""
    relevant_segments = [segment for segment in segments if segment.name in ("PID", "MRG")]
    if len(relevant_segments) > 2 * _MAX_PATIENT_COUNT:
        raise MessageError(f"the message has over {_MAX_PATIENT_COUNT} patients", ErrorCondition.SEGMENT_SEQUENCE_ERROR)
    pid = EMPTY_SEGMENT
    for segment, successor in zip(relevant_segments, [*relevant_segments[1:], EMPTY_SEGMENT], strict=False):
        if segment.name == "MRG":
            yield pid, segment
        else:
            pid = segment
            if successor.name != "MRG":
                yield pid, EMPTY_SEGMENT


def _list_changed_identifiers(
    mrg: Segment, patient: PatientStudyIdentifiers, config: Hl7Config
) -> list[PatientStudyIdentifiers]:
    """Return the IDs in MRG-1 that differ from `patient`'s. One that names no authority has `patient`'s."""
    priors = [
        replace(prior, issuers=prior.issuers or patient.issuers) for prior in parse_prior_identifiers(mrg, config)
    ]
    return [prior for prior in priors if (prior.patient_id, prior.issuers) != (patient.patient_id, patient.issuers)]


def _find_merge_error(
    msh: Segment,
    mrg: Segment,
    patient: PatientStudyIdentifiers,
    priors: Sequence[PatientStudyIdentifiers],
    config: Hl7Config,
) -> str | None:
    """Return why a merge cannot be applied. One about identifiers that the configuration filters out is no error."""
    if all(is_absent(mrg.get_raw_field(number)) for number in (1, 4)):  # MRG-4 is the external ID of A39 and A46
        return "MRG-1 has no prior patient ID"
    if not priors:
        return None
    if not config.is_application_allowed(msh.get_value(3)):
        return "its sending application is not in `applications`"
    if not patient.patient_id or (len(priors) > 1 and any(prior.issuers != patient.issuers for prior in priors)):
        return "PID-3 or MRG-1 gives no single patient ID; check `assigning_authority` and `identifier_type`"
    return None
