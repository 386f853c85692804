"""Received instances: the analysis queue, and the result of each."""

import os
import time
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from pathlib import Path
from sqlite3 import Connection, Row
from typing import NamedTuple

from cxrd.storage.database import audit_log, studies, study_state
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.database.image_conditions import IS_CANDIDATE, IS_NOT_REMOVED
from cxrd.storage.database.stored_json import dump_analysis, dump_json, load_analysis, load_json
from cxrd.storage.database.studies import QueuePriority
from cxrd_models.results import Analysis

_IS_QUEUED = "status = 'queued' AND path IS NOT NULL"
IS_IN_STUDY = f"path IS NOT NULL AND {IS_NOT_REMOVED}"


class InstanceStatus(StrEnum):
    QUEUED = "queued"
    SCORED = "scored"
    SKIPPED = "skipped"
    FAILED = "failed"


class Exclusion(StrEnum):
    """Why an image no longer counts."""

    REJECTED = "rejected"  # by a rejection note
    WITHDRAWN = "withdrawn"  # by an operator
    MOVED = "moved"  # a later copy has another patient
    REPLACED = "replaced"  # the study has a later copy, which outranks it once it is scored

    @property
    def removes_image(self) -> bool:
        """Whether the image leaves its study, and with it its score, its labels and any result that rests on it."""
        return self is not Exclusion.REPLACED


class DerivationLevel(IntEnum):
    """How far an image is from the exposure. Only the scored images with a study's lowest level decide it."""

    ORIGINAL = 0
    DERIVED_PRIMARY = 1
    DERIVED_SECONDARY = 2
    CAPTURE = 3


@dataclass(frozen=True, repr=False)
class PatientStudyIdentifiers:
    """The patient and study that an instance or a dictation names. `issuers` is keyed by DICOM attribute."""

    patient_id: str
    accession_number: str
    issuers: Mapping[str, str] = field(default_factory=dict)
    study_instance_uid: str = ""
    study_key: str = ""
    patient_name: str = ""
    birth_date: str = ""
    study_date: str = ""

    def to_json(self) -> str:
        return dump_json({**vars(self), "issuers": dict(self.issuers)})

    @classmethod
    def from_json(cls, text: str) -> "PatientStudyIdentifiers":
        stored = load_json(text)
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__})

    def to_digest_input(self) -> bytes:
        """Return the bytes that go into an HL7 dictation's digest.

        They must never change, or a message that is sent again after an upgrade would not be seen as a duplicate.
        """
        fields = {
            "patient_id": self.patient_id,
            "accession_number": self.accession_number,
            "issuers": dict(self.issuers),
            "study_instance_uid": self.study_instance_uid,
            "study_key": self.study_key,
            "name": self.patient_name,
            "birth_date": self.birth_date,
            "study_date": self.study_date,
        }
        return dump_json(fields).encode()


@dataclass(frozen=True)
class RejectionNote:
    """The instances that a Key Object Selection document rejects."""

    reason: str
    study_uid_by_instance_uid: Mapping[str, str | None]


@dataclass(frozen=True)
class InstanceMetadata:
    """What intake reads from an instance or a dictation. A PNG or JPEG has only a digest.

    Dictations are matched against `identifiers`. An object that has none finds its study by `non_image_identifiers`.
    """

    digest: str
    study_key: str | None = None
    sop_instance_uid: str | None = None
    study_instance_uid: str | None = None
    identifiers: PatientStudyIdentifiers | None = None
    is_frontal: bool | None = None
    non_image_identifiers: PatientStudyIdentifiers | None = None
    pixel_digest: str | None = None
    derivation_level: DerivationLevel = DerivationLevel.ORIGINAL
    rejection_note: RejectionNote | None = None
    predecessor_uid: str | None = None  # of the image that was compressed to make this one
    view_position: str | None = None
    patient_sex: str | None = None
    is_stat: bool = False

    def to_columns(self) -> dict[str, str | None]:
        """Return the columns that `instances` and `dictations` share. A blank ID is NULL, so it matches nothing."""
        identifiers = self.identifiers
        return {
            "digest": self.digest,
            "sop_instance_uid": self.sop_instance_uid,
            "study_instance_uid": self.study_instance_uid,
            "patient_id": (identifiers.patient_id or None) if identifiers else None,
            "accession_number": (identifiers.accession_number or None) if identifiers else None,
            "identifiers": identifiers.to_json() if identifiers else None,
        }


@dataclass(frozen=True)
class InstanceRecord:
    id: int
    path: Path
    stat_fingerprint: str | None
    sop_instance_uid: str | None
    study_instance_uid: str | None
    accession_number: str | None
    priority: QueuePriority

    @classmethod
    def from_row(cls, row: Row) -> "InstanceRecord":
        return cls(
            id=row["id"],
            path=Path(os.fsdecode(row["path"])),
            stat_fingerprint=row["stat_fingerprint"],
            sop_instance_uid=row["sop_instance_uid"],
            study_instance_uid=row["study_instance_uid"],
            accession_number=row["accession_number"],
            priority=QueuePriority.from_row(row),
        )


class ScoredInstance(NamedTuple):
    instance: InstanceRecord
    analysis: Analysis


def get_patient_accession_pairs(db: Connection) -> set[tuple[str, ...]]:
    rows = db.execute("SELECT patient_id, accession_number FROM instances WHERE path IS NOT NULL")
    return {tuple(row) for row in rows if all(row)}


def get_next_queued(db: Connection) -> InstanceRecord | None:
    return next(iter(list_queued_instances(db, 1)), None)


def list_queued_instances(db: Connection, limit: int) -> list[InstanceRecord]:
    query = f"SELECT * FROM instances WHERE {_IS_QUEUED} ORDER BY high_priority DESC, queue_position, id LIMIT ?"
    return [InstanceRecord.from_row(row) for row in db.execute(query, (limit,))]


def count_queued(db: Connection, *, high_priority: bool) -> int:
    query = f"SELECT count(*) FROM instances WHERE {_IS_QUEUED} AND high_priority = ?"
    return int(db.execute(query, (high_priority,)).fetchone()[0])


def find_instance(db: Connection, instance_id: int) -> InstanceRecord | None:
    """Return the instance, or None if it is unknown or has no file."""
    row = db.execute("SELECT * FROM instances WHERE id = ? AND path IS NOT NULL", (instance_id,)).fetchone()
    return InstanceRecord.from_row(row) if row else None


def list_scored(db: Connection, study_id: int) -> list[ScoredInstance]:
    """List the scored instances that decide the study: neither excluded ones nor companions."""
    query = f"SELECT * FROM instances WHERE study_id = ? AND status = 'scored' AND {IS_CANDIDATE} ORDER BY id"
    rows = db.execute(query, (study_id,))
    return [ScoredInstance(InstanceRecord.from_row(row), load_analysis(row["analysis"])) for row in rows]


def list_failed_ids(db: Connection, study_ids: Container[int] | None) -> list[int]:
    """List the failed instances that are not dismissed, of `study_ids` or, if that is None, of all studies."""
    rows = db.execute("SELECT id, study_id FROM instances WHERE status = 'failed' AND NOT is_dismissed")
    return [row["id"] for row in rows if study_ids is None or row["study_id"] in study_ids]


def record_analysis(db: Connection, instance_id: int, analysis: Analysis) -> None:
    bundle_id = analysis.provenance.bundle_id
    query = f"UPDATE instances SET status = 'scored', bundle_id = ?, analysis = ? WHERE id = ? AND {IS_NOT_REMOVED}"
    if not db.execute(query, (bundle_id, dump_analysis(analysis), instance_id)).rowcount:
        return  # it was rejected during its analysis
    study_id = _get_study_id(db, instance_id)
    study_state.refresh_state(db, study_id)
    study_state.request_delivery(db, study_id)
    detail = studies.describe_primary_score(analysis)
    audit_log.record_event(db, AuditEventType.SCORED, instance_id=instance_id, bundle_id=bundle_id, detail=detail)


def record_no_result(db: Connection, instance_id: int, status: InstanceStatus, reason: str, bundle_id: str) -> None:
    """Record that an instance was skipped or has failed."""
    columns = "status = ?, reason = ?, bundle_id = ?, analysis = NULL"
    query = f"UPDATE instances SET {columns} WHERE id = ? AND {IS_NOT_REMOVED}"
    if not db.execute(query, (status, reason, bundle_id, instance_id)).rowcount:
        return
    study_id = _get_study_id(db, instance_id)
    study_state.refresh_state(db, study_id)
    if status is InstanceStatus.FAILED:
        study_state.mark_result_expected(db, study_id)
    study_state.request_not_analysed_delivery(db, instance_id)
    event_type = AuditEventType.FAILED if status is InstanceStatus.FAILED else AuditEventType.SKIPPED
    audit_log.record_event(db, event_type, instance_id=instance_id, bundle_id=bundle_id, detail=reason)


def fail_if_skipped(db: Connection, instance_id: int) -> None:
    query = "UPDATE instances SET status = 'failed' WHERE id = ? AND status = 'skipped' AND exclusion IS NULL"
    if db.execute(query, (instance_id,)).rowcount:
        study_state.mark_result_expected(db, _get_study_id(db, instance_id))


def move_to_queue_end(db: Connection, instance_id: int) -> None:
    db.execute("UPDATE instances SET queue_position = ? WHERE id = ?", (time.time(), instance_id))


def requeue_after_crash(db: Connection, instance_id: int, crash_description: str) -> int:
    """Move the instance behind the queued work, and return how often it has crashed the worker."""
    move_to_queue_end(db, instance_id)
    db.execute("UPDATE instances SET crash_count = crash_count + 1 WHERE id = ?", (instance_id,))
    audit_log.record_event(db, AuditEventType.CRASHED, instance_id=instance_id, detail=f"it {crash_description}")
    return int(db.execute("SELECT crash_count FROM instances WHERE id = ?", (instance_id,)).fetchone()["crash_count"])


def dismiss_instance(db: Connection, instance_id: int) -> None:
    db.execute("UPDATE instances SET is_dismissed = 1 WHERE id = ?", (instance_id,))


def requeue_instance(db: Connection, instance_id: int) -> None:
    _requeue_matching(db, f"id = ? AND {IS_NOT_REMOVED}", instance_id)


def retry_if_failed(db: Connection, instance_id: int) -> None:
    _requeue_matching(db, "id = ? AND status = 'failed'", instance_id)


def requeue_outdated(db: Connection, bundle_id: str) -> None:
    """Requeue every instance that failed or whose result is from a bundle other than `bundle_id`."""
    _requeue_matching(db, "status = 'failed' OR bundle_id != ?", bundle_id)


def _requeue_matching(db: Connection, condition: str, value: int | str) -> None:
    study_ids = {row["study_id"] for row in db.execute(f"SELECT study_id FROM instances WHERE {condition}", (value,))}
    db.execute(
        f"""UPDATE instances SET status = 'queued', reason = NULL, bundle_id = NULL, analysis = NULL, is_dismissed = 0,
                                 queued_at = ?, high_priority = 0, queue_position = 0, crash_count = 0
            WHERE {condition}""",
        (time.time(), value),
    )
    for study_id in study_ids:
        study_state.refresh_state(db, study_id)


def _get_study_id(db: Connection, instance_id: int) -> int | None:
    study_id: int | None = db.execute("SELECT study_id FROM instances WHERE id = ?", (instance_id,)).fetchone()[0]
    return study_id
