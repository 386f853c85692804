"""A result as an unverified HL7 ORU^R01. The HL7 transport adds the MSH fields that depend on the destination.

A message is in UTF-8, unless its film's identity is in an unknown character set. It then holds the film's own bytes,
which are surrogate escapes in this module's strings, and is otherwise ASCII.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pydicom import Dataset

from cxrd.hl7.escaping import NULL, STANDARD_DELIMITERS
from cxrd.hl7.header_fields import generate_control_id
from cxrd.reports import source_attributes
from cxrd.reports.character_sets import UNDECLARED, select_character_set
from cxrd.reports.oru.observations import (
    STATUS_UNVERIFIED,
    STATUS_WRONG,
    Observation,
    build_observation,
    list_observations,
)
from cxrd.reports.oru.patient_and_order import Fields, build_obr_fields, build_pid_fields, correct_pid_fields
from cxrd.reports.source_attributes import Demographics
from cxrd.reports.timestamps import get_current_time
from cxrd_models.results import Analysis, NotAnalysed, StudyResult, Withdrawal

_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")
_UTC_OFFSET = re.compile(r"[+-]\d{4}$")


class _Subject(NamedTuple):
    """The patient, order and study that a message is about."""

    pid: Fields
    obr: Fields
    study: Observation


class _StoredMessage(NamedTuple):
    control_id: str
    subject: _Subject
    observations: list[Observation]


def build_oru(
    result: Analysis | NotAnalysed,
    film: Dataset,
    predecessor: bytes | None = None,
    *,
    revision: int = 1,
    others: Sequence[Dataset] = (),
    demographics: Demographics | None = None,
    earlier_reports: Sequence[bytes] = (),
) -> tuple[str, bytes]:
    """Return a new message control ID, and the message.

    `predecessor` is the study's previous ORU, and `revision` is 1 more than that message's revision number.
    `others`, `demographics` and `earlier_reports` are as in `build_report`.
    Raises FilmFailedError if an identifier of `film` cannot be decoded, or if a score is outside [0, 1].
    """
    source_attributes.validate_identifier_encoding(film)
    header = source_attributes.extract_header(film, demographics)
    pid, obr = build_pid_fields(header), build_obr_fields(header)
    name_source = source_attributes.find_name_source(header, film, others)
    if select_character_set(name_source) == UNDECLARED:
        own_pid = build_pid_fields(source_attributes.extract_identity(name_source))
        pid |= {number: _restore_bytes(value) for number, value in own_pid.items() if value == pid[number]}
        obr = {number: _restore_bytes(value) for number, value in obr.items()}
    study = build_observation("STUDY", "ST", STANDARD_DELIMITERS.escape_text(str(header["StudyInstanceUID"])))
    replaced = [_parse_message(message) for message in (predecessor, *earlier_reports)] if predecessor else []
    return _format_message(result, _Subject(pid, obr, study), revision, replaced)


def build_oru_withdrawal(
    reason: str,
    predecessor: bytes,
    *,
    revision: int,
    demographics: Demographics | None = None,
    earlier_reports: Sequence[bytes] = (),
) -> tuple[str, bytes]:
    """Withdraw `predecessor`, the study's latest ORU, from which the patient and order are copied. See `build_oru`."""
    replaced = [_parse_message(message) for message in (predecessor, *earlier_reports)]
    subject = replaced[0].subject
    if demographics:
        subject = subject._replace(pid=correct_pid_fields(subject.pid, demographics))
    return _format_message(Withdrawal(reason), subject, revision, replaced)


def _format_message(
    result: StudyResult, subject: _Subject, revision: int, replaced: Sequence[_StoredMessage]
) -> tuple[str, bytes]:
    observations = [*list_observations(result), subject.study, build_observation("REVISION", "NM", str(revision))]
    if replaced:
        control_ids = dict.fromkeys(message.control_id for message in replaced)
        observations.append(build_observation("REPLACES", "ST", STANDARD_DELIMITERS.repetition.join(control_ids)))
        # A receiver keeps an observation's earlier value unless the revision sets it to null.
        identifiers = {observation.identifier for observation in observations}
        status = STATUS_WRONG if isinstance(result, Withdrawal) else STATUS_UNVERIFIED
        observations += [
            Observation(previous.identifier, previous.value_type, NULL, status=status)
            for previous in replaced[0].observations
            if previous.identifier not in identifiers
        ]

    offset_match = _UTC_OFFSET.search(subject.obr.get(7, ""))
    now = get_current_time(offset_match[0] if offset_match else "")
    timestamp = f"{now:%Y%m%d%H%M%S%z}"
    # An offset in MSH-7 is the default for the whole message, and the machine's need not be that of the study.
    message_timestamp = timestamp if offset_match else f"{now:%Y%m%d%H%M%S}"
    control_id = generate_control_id()
    message = "".join(
        STANDARD_DELIMITERS.format_segment(name, fields)
        for name, fields in (
            ("MSH", {7: message_timestamp, 10: control_id}),
            ("PID", subject.pid),
            ("OBR", subject.obr | {22: timestamp}),
        )
    )
    has_unknown_encoding = bool(_SURROGATE_ESCAPE.search(message))
    body = "".join(
        observation.format_segment(set_id, ascii_only=has_unknown_encoding)
        for set_id, observation in enumerate(observations, 1)
    )
    return control_id, message.encode(errors="surrogateescape") + body.encode(errors="replace")


def _restore_bytes(text: str) -> str:
    """Undo the decoding of `text` as Latin-1. Text that Latin-1 lacks was decoded as UTF-8, and is unchanged."""
    try:
        return text.encode(UNDECLARED.codec).decode("ascii", "surrogateescape")
    except UnicodeEncodeError:
        return text


def _parse_message(message: bytes) -> _StoredMessage:
    """Split a stored ORU. The general parser is not used, because it needs the `hl7` extra."""
    lines = message.decode(errors="surrogateescape").rstrip("\r").split("\r")
    msh, pid, obr, *obx_segments = (dict(enumerate(line.split(STANDARD_DELIMITERS.field))) for line in lines)
    observations = [Observation(fields[3], fields[2], fields.get(5, "")) for fields in obx_segments]
    study = next(observation for observation in observations if observation.identifier.startswith("STUDY^"))
    # MSH-1 is the separator itself, so MSH-10 has index 9.
    return _StoredMessage(msh[9], _Subject(pid, obr, study), observations)
