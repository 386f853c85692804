"""Studies, their revisions and their stored reports."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from enum import Enum, auto
from sqlite3 import Connection, Row
from typing import NamedTuple

from cxrd.storage.database import audit_log
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.database.stored_json import dump_draft, dump_json, dump_regions, load_json
from cxrd_models.results import PRIMARY_FINDING, Analysis, StudyResult, Withdrawal

ORU_KIND = "oru"


class QueuePriority(NamedTuple):
    """The sort key of pending work. The lowest goes first."""

    is_backlog: bool
    queue_position: float

    @classmethod
    def from_row(cls, row: Row) -> "QueuePriority":
        return cls(not row["high_priority"], row["queue_position"])


class StudyResultKind(Enum):
    SCORED = auto()
    FRONTAL_NOT_ANALYSED = auto()
    OTHER_NOT_ANALYSED = auto()
    WITHDRAWN = auto()


@dataclass(frozen=True)
class RoutedResult:
    """The result of a revision, as far as routing depends on it."""

    kind: StudyResultKind
    positive_findings: frozenset[str] = frozenset()

    @classmethod
    def from_unanalysed_image(cls, *, is_frontal: bool) -> "RoutedResult":
        return cls(StudyResultKind.FRONTAL_NOT_ANALYSED if is_frontal else StudyResultKind.OTHER_NOT_ANALYSED)


@dataclass(frozen=True)
class RevisionInputs:
    """What a revision was made from. One without a score has only `instance_id`.

    `dictation_key` identifies the dictated text.
    """

    instance_id: int | None = None
    bundle_id: str | None = None
    dictation_key: str | None = None


@dataclass(frozen=True)
class StudyWithdrawal:
    """Why a study has no result any more. `kind` is the Exclusion of its film, if that is the cause."""

    kind: str | None
    reason: str
    withdrawn_at: float

    @classmethod
    def from_row(cls, study: Row) -> "StudyWithdrawal | None":
        stored = load_json(study["withdrawal"]) if study["withdrawal"] else None
        return cls(stored["kind"], stored["reason"], stored["withdrawn_at"]) if stored else None

    def to_json(self) -> str:
        return dump_json({"kind": self.kind, "reason": self.reason, "withdrawn_at": self.withdrawn_at})


@dataclass(frozen=True)
class Revision:
    """One version of a study's reports. Number 0 stands for a study that has no report yet.

    `dictation_id` is the source of the draft, and `dictation_error` says why the dictated findings gave no draft.
    A revision that `is_correction` takes back the earlier ones, where another would only update them.
    """

    number: int
    inputs: RevisionInputs
    dictation_id: int | None = None
    dictation_error: str | None = None
    is_correction: bool = False
    withdrawal: StudyWithdrawal | None = None

    @property
    def is_dictation_failed(self) -> bool:
        """Whether drafting failed. The text is then not among the inputs, so each evaluation tries it again."""
        return self.dictation_error is not None and self.inputs.dictation_key is None


@dataclass(frozen=True)
class StudyRecord:
    id: int
    priority: QueuePriority


@dataclass(frozen=True)
class StoredReport:
    kind: str
    sop_class_uid: str
    sop_instance_uid: str
    data: bytes
    is_withdrawal: bool = False  # set only by the builder

    @classmethod
    def from_row(cls, row: Row) -> "StoredReport":
        return cls(row["kind"], row["sop_class_uid"], row["sop_instance_uid"], row["data"])


def parse_study_date(text: str) -> date | None:
    """Parse a DICOM date, also with the separators of older equipment. Return None if it is not a valid date."""
    if match := re.fullmatch(r"([0-9]{4})[-./]?([0-9]{2})[-./]?([0-9]{2})", text):
        with suppress(ValueError):
            return date(*map(int, match.groups()))
    return None


def record_receipt(db: Connection, study_id: int, received_at: float, dicom_study_date: str) -> None:
    """Update the worklist's sort keys for a new instance. An invalid or future Study Date counts as today."""
    today = datetime.fromtimestamp(received_at).astimezone().date()
    study_date = min(today, parse_study_date(dicom_study_date) or today)
    query = "UPDATE studies SET received_at = ?, study_date = ? WHERE id = ?"
    db.execute(query, (received_at, study_date.isoformat(), study_id))


def set_suppressed(db: Connection, study_id: int, *, suppressed: bool) -> None:
    db.execute("UPDATE studies SET is_suppressed = ? WHERE id = ?", (suppressed, study_id))


def list_suppressed_ids(db: Connection) -> list[int]:
    return [row["id"] for row in db.execute("SELECT id FROM studies WHERE study_key IS NOT NULL AND is_suppressed = 1")]


def list_retained_ids(db: Connection, since: float) -> list[int]:
    """List the studies that are not purged and have an event at or after `since`."""
    query = "SELECT id FROM studies WHERE study_key IS NOT NULL AND last_event_at >= ? ORDER BY id"
    return [row["id"] for row in db.execute(query, (since,))]


def iter_report_pending(db: Connection) -> Iterator[StudyRecord]:
    """Yield, in queue order, the studies that have no queued instance and whose reports may be out of date."""
    rows = db.execute(
        """SELECT id, high_priority, queue_position FROM studies WHERE state = 'report_pending'
           ORDER BY high_priority DESC, queue_position, id"""
    )
    for row in rows:
        yield StudyRecord(row["id"], QueuePriority.from_row(row))


def has_delivered_report(db: Connection, study_id: int) -> bool:
    query = "SELECT 1 FROM reports JOIN outbox ON report_id = id WHERE study_id = ? AND +state = 'delivered'"
    return db.execute(query, (study_id,)).fetchone() is not None


def get_latest_revision(db: Connection, study_id: int) -> Revision:
    row = db.execute("SELECT * FROM studies WHERE id = ?", (study_id,)).fetchone()
    return Revision(
        number=row["revision"],
        inputs=RevisionInputs(row["instance_id"], row["bundle_id"], row["dictation_key"]),
        dictation_id=row["dictation_id"],
        dictation_error=row["dictation_error"],
        is_correction=0 < row["revision"] == row["corrected_revision"],
        withdrawal=StudyWithdrawal.from_row(row),
    )


def list_positive_secondary_findings(db: Connection, study_id: int) -> tuple[str, ...]:
    query = "SELECT finding FROM study_findings WHERE study_id = ? AND is_positive AND finding != ? ORDER BY position"
    return tuple(row["finding"] for row in db.execute(query, (study_id, PRIMARY_FINDING)))


def get_routed_result(db: Connection, study_id: int) -> RoutedResult:
    """Return the result of the latest revision. The study must have one."""
    query = """SELECT is_positive, withdrawal, is_frontal FROM studies JOIN instances ON instances.id = instance_id
               WHERE studies.id = ?"""
    row = db.execute(query, (study_id,)).fetchone()
    if row["withdrawal"]:
        return RoutedResult(StudyResultKind.WITHDRAWN)
    if row["is_positive"] is None:
        return RoutedResult.from_unanalysed_image(is_frontal=bool(row["is_frontal"]))
    rows = db.execute("SELECT finding FROM study_findings WHERE study_id = ? AND is_positive", (study_id,))
    return RoutedResult(StudyResultKind.SCORED, frozenset(finding for (finding,) in rows))


def update_sources(db: Connection, study_id: int, revision: Revision) -> None:
    """Store the instance and the dictation that the latest revision rests on."""
    db.execute(
        """UPDATE studies SET instance_id = :instance_id, bundle_id = :bundle_id, dictation_key = :dictation_key,
                              dictation_id = :dictation_id, dictation_error = :dictation_error
           WHERE id = :id""",
        {**vars(revision), **vars(revision.inputs), "id": study_id},
    )


def add_revision(
    db: Connection, study_id: int, revision: Revision, result: StudyResult, reports: Sequence[StoredReport]
) -> None:
    """Store `revision` as the study's latest, with its result by finding, its reports and an audit event."""
    analysis = result if isinstance(result, Analysis) else None
    update_sources(db, study_id, revision)
    db.execute(
        """UPDATE studies SET revision = :number, corrected_revision = iif(:is_correction, :number, corrected_revision),
                              draft = :draft, is_positive = :is_positive, unanalysed_frontal_count = :unanalysed_count,
                              withdrawal = :withdrawal, is_revision_required = 0, is_identity_outdated = 0,
                              primary_score = :primary_score, has_positive_finding = :has_positive_finding
           WHERE id = :id""",
        {
            **vars(revision),
            "draft": dump_draft(analysis.draft) if analysis else None,
            "is_positive": bool(analysis.primary_score.present) if analysis else None,
            "primary_score": float(analysis.primary_score.value) if analysis else None,
            "has_positive_finding": bool(analysis and analysis.positive_findings),
            "unanalysed_count": len(analysis.unanalysed_frontal_reasons) if analysis else 0,
            "withdrawal": revision.withdrawal.to_json() if revision.withdrawal else None,
            "id": study_id,
        },
    )
    _replace_findings(db, study_id, analysis)
    instance_id = revision.inputs.instance_id
    audit_log.record_event(
        db,
        AuditEventType.REPORTED,
        instance_id=instance_id,
        bundle_id=None if isinstance(result, Withdrawal) else result.provenance.bundle_id,
        detail=_describe_revision(revision, analysis),
    )
    db.executemany(
        """INSERT INTO reports (study_id, revision, instance_id, kind, sop_class_uid, sop_instance_uid, data,
                                is_withdrawal)
           VALUES (:study_id, :revision, :instance_id, :kind, :sop_class_uid, :sop_instance_uid, :data,
                   :is_withdrawal)""",
        [
            {"study_id": study_id, "revision": revision.number, "instance_id": instance_id, **vars(report)}
            for report in reports
        ],
    )


def _replace_findings(db: Connection, study_id: int, analysis: Analysis | None) -> None:
    db.execute("DELETE FROM study_findings WHERE study_id = ?", (study_id,))
    for position, (finding, score) in enumerate(analysis.scores.items() if analysis else ()):
        if score:
            db.execute(
                """INSERT INTO study_findings (study_id, finding, position, score, threshold, is_positive, regions)
                   VALUES (?, ?, ?, ?, ?, ?, ?)""",
                (
                    study_id,
                    finding,
                    position,
                    score.value,
                    score.threshold,
                    bool(score.present),
                    dump_regions(score.regions),
                ),
            )


def _describe_revision(revision: Revision, analysis: Analysis | None) -> str:
    if revision.withdrawal:
        return f"revision {revision.number}: withdrawn: {revision.withdrawal.reason}"
    if analysis is None:
        return f"revision {revision.number}: not analysed"
    source = f"dictation {revision.dictation_id}" if revision.dictation_id else "the film alone"
    return f"revision {revision.number}, from {source}: {describe_primary_score(analysis)}"


def describe_primary_score(analysis: Analysis) -> str:
    """Format the primary finding's score for the audit trail."""
    score = analysis.primary_score
    comparison = "at or above" if score.present else "below"
    return f"{PRIMARY_FINDING.lower()} {score.value:.3f}, {comparison} the threshold of {score.threshold:.3f}"
