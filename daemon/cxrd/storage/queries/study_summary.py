"""Looking up studies, and their outcomes and audit events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from sqlite3 import Connection, Row
from typing import NamedTuple

from cxrd.storage.database import study_images
from cxrd.storage.database.audit_log import START_EVENTS, STUDY_AND_ABSORBED_IDS, AuditEventType
from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.database.stored_json import load_draft, load_regions
from cxrd.storage.database.studies import StudyWithdrawal
from cxrd.storage.database.study_state import StudyAlert
from cxrd.storage.queries.study_outcome import DeliverySummary, StudyOutcome, classify_outcome
from cxrd_models.results import PRIMARY_FINDING, Region

_SELECT_EVENTS = """
    SELECT audit_events.id, occurred_at, event_type, audit_events.study_id, audit_events.instance_id,
           audit_events.dictation_id, report_id, reports.kind AS report_kind,
           coalesce(instances.patient_id, dictations.patient_id, studies.patient_id) AS patient_id,
           coalesce(instances.accession_number, dictations.accession_number, studies.accession_number)
               AS accession_number,
           coalesce(reports.sop_instance_uid, instances.sop_instance_uid, dictations.sop_instance_uid)
               AS sop_instance_uid,
           actor, actor_address, audit_events.bundle_id, detail
    FROM audit_events LEFT JOIN studies ON studies.id = audit_events.study_id
         LEFT JOIN instances ON instances.id = audit_events.instance_id
         LEFT JOIN dictations ON dictations.id = audit_events.dictation_id
         LEFT JOIN reports ON reports.id = audit_events.report_id"""


@dataclass(frozen=True)
class StudyFilter:
    """Selects the studies that match every field that is set, ignoring case. An empty filter is false."""

    accession_number: str | None = None
    patient_id: str | None = None
    study_id: int | None = None

    def __bool__(self) -> bool:
        return any(value is not None for value in vars(self).values())


class AuditEvent(NamedTuple):
    """One audit event. `sop_instance_uid` is that of its report, instance or dictation."""

    id: int
    occurred_at: datetime
    event_type: AuditEventType
    study_id: int | None
    instance_id: int | None
    dictation_id: int | None
    report_id: int | None
    report_kind: str | None
    patient_id: str | None
    accession_number: str | None
    sop_instance_uid: str | None
    actor: str | None
    actor_address: str | None
    bundle_id: str | None
    detail: str | None


@dataclass(frozen=True)
class FindingResult:
    score: float
    threshold: float
    is_positive: bool
    regions: tuple[Region, ...] = ()


@dataclass(frozen=True)
class StudySummary:
    """A study's latest revision. `results` is keyed by finding, and `reason` explains anything but plain success.

    `alert` is a problem that no operator has acknowledged yet.
    """

    study_id: int
    accession_number: str | None
    patient_id: str | None
    last_event_at: datetime
    outcome: StudyOutcome
    reason: str | None
    results: Mapping[str, FindingResult]
    revision: int
    bundle_id: str | None
    deliveries: Sequence[DeliverySummary]
    is_purged: bool
    withdrawal: StudyWithdrawal | None
    alert: str | None
    can_withdraw: bool

    @property
    def primary_result(self) -> FindingResult | None:
        return self.results.get(PRIMARY_FINDING)


def to_local_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(round(timestamp, 3)).astimezone()


def find_study_ids(db: Connection, study_filter: StudyFilter) -> list[int]:
    """Find the studies that match `study_filter`, by the identifiers of any of their instances and dictations."""
    if study_filter.accession_number is None and study_filter.patient_id is None:
        query = "SELECT coalesce(merged_into_id, id) AS id FROM studies WHERE id = ?"
        return [row["id"] for row in db.execute(query, (study_filter.study_id,))]
    rows = _find_by_identifiers(db, "instances", study_filter) + _find_by_identifiers(db, "dictations", study_filter)
    study_ids = {row["study_id"] for row in rows if row["study_id"] is not None}
    return sorted(study_id for study_id in study_ids if study_filter.study_id in (None, study_id))


def find_unmatched_dictation_ids(db: Connection, study_filter: StudyFilter) -> list[int]:
    if study_filter.study_id is not None:
        return []
    return [row["id"] for row in _find_by_identifiers(db, "dictations", study_filter) if row["study_id"] is None]


def _find_by_identifiers(db: Connection, table: str, study_filter: StudyFilter) -> list[Row]:
    # The subquery scans only a covering index.
    query = f"""SELECT id, study_id FROM {table} WHERE id IN (SELECT id FROM {table}
                    WHERE (:accession_number IS NULL OR accession_number = trim(:accession_number) COLLATE NOCASE)
                      AND (:patient_id IS NULL OR patient_id = trim(:patient_id) COLLATE NOCASE OR patient_id IN (
                          SELECT surviving_id FROM patient_merges WHERE patient_id = trim(:patient_id))))"""
    return db.execute(query, vars(study_filter)).fetchall()


def list_recent_study_ids(db: Connection, limit: int) -> list[int]:
    query = "SELECT id FROM studies WHERE +merged_into_id IS NULL ORDER BY last_event_at DESC LIMIT ?"
    return [row["id"] for row in db.execute(query, (limit,))]


def list_alerted_study_ids(db: Connection) -> list[int]:
    return [row["id"] for row in db.execute("SELECT id FROM studies WHERE alert IS NOT NULL ORDER BY id DESC")]


def list_blocked_study_ids(db: Connection, limit: int) -> list[int]:
    """List the latest studies with a failed instance, a failed dictation, a dead-lettered report or an alert."""
    # The row IDs come from an index, so only the outbox rows and reports within the limit are read.
    query = """SELECT study_id FROM instances WHERE status = 'failed' AND NOT is_dismissed
               UNION SELECT study_id FROM dictations WHERE status = 'FAILED'
               UNION SELECT study_id FROM (
                   SELECT DISTINCT study_id FROM outbox CROSS JOIN reports ON id = report_id
                   WHERE outbox.rowid IN (SELECT rowid FROM outbox WHERE state = 'dead_lettered')
                   ORDER BY outbox.rowid DESC LIMIT :limit)
               UNION SELECT id FROM studies WHERE alert IS NOT NULL
               ORDER BY 1 DESC LIMIT :limit"""
    return [row["study_id"] for row in db.execute(query, {"limit": limit})]


def get_study_summary(db: Connection, study_id: int) -> StudySummary:
    study = db.execute("SELECT * FROM studies WHERE id = ?", (study_id,)).fetchone()
    deliveries = _list_deliveries(db, study_id, study["revision"])
    outcome, reasons = classify_outcome(db, study, deliveries)
    alert = StudyAlert[study["alert"]].value if study["alert"] else None
    return StudySummary(
        study_id=study_id,
        accession_number=study["accession_number"],
        patient_id=study["patient_id"],
        last_event_at=to_local_datetime(study["last_event_at"]),
        outcome=outcome,
        reason="; ".join(dict.fromkeys(filter(None, [*reasons, alert]))) or None,
        results=_get_results(db, study_id),
        revision=study["revision"],
        bundle_id=study["bundle_id"],
        deliveries=deliveries,
        is_purged=study["study_key"] is None,
        withdrawal=StudyWithdrawal.from_row(study),
        alert=alert,
        can_withdraw=bool(study_images.get_withdrawable_uids(db, study_id)),
    )


def _get_results(db: Connection, study_id: int) -> dict[str, FindingResult]:
    query = "SELECT * FROM study_findings WHERE study_id = ? AND score IS NOT NULL ORDER BY position"
    return {
        row["finding"]: FindingResult(
            row["score"], row["threshold"], bool(row["is_positive"]), load_regions(row["regions"])
        )
        for row in db.execute(query, (study_id,))
    }


def _list_deliveries(db: Connection, study_id: int, revision: int) -> list[DeliverySummary]:
    rows = db.execute(
        """SELECT destination, report_id, kind, state, detail FROM reports CROSS JOIN outbox ON report_id = id
           WHERE study_id = ? AND revision = ? ORDER BY destination, kind""",
        (study_id, revision),
    )
    return [
        DeliverySummary(
            row["destination"], row["report_id"], row["kind"], DeliveryState(row["state"]).display_name, row["detail"]
        )
        for row in rows
    ]


def get_impression(db: Connection, study_id: int) -> str | None:
    (draft_json,) = db.execute("SELECT draft FROM studies WHERE id = ?", (study_id,)).fetchone()
    return (load_draft(draft_json).impression or None) if draft_json else None


def list_study_events(db: Connection, study_id: int) -> list[AuditEvent]:
    """List the study's events, including those of its dictations from before they were matched."""
    condition = f"""audit_events.id IN (
        SELECT id FROM audit_events WHERE study_id IN {STUDY_AND_ABSORBED_IDS} UNION
        SELECT audit_events.id FROM dictations AS matched CROSS JOIN audit_events ON dictation_id = matched.id
        WHERE matched.study_id = :id)"""
    return _select_events(db, condition, {"id": study_id})


def list_dictation_events(db: Connection, dictation_id: int) -> list[AuditEvent]:
    return _select_events(db, "audit_events.dictation_id = :id", {"id": dictation_id})


def list_events(db: Connection, after_id: int, since: float, limit: int) -> list[AuditEvent]:
    """Return one page of the audit trail."""
    condition = "audit_events.id > :after_id AND occurred_at >= :since"
    return _select_events(db, condition, {"after_id": after_id, "since": since}, limit)


def find_last_start_event(db: Connection) -> AuditEvent | None:
    events = _select_events(db, f"audit_events.id = (SELECT id FROM {START_EVENTS} ORDER BY id DESC)", {})
    return events[0] if events else None


def _select_events(
    db: Connection, condition: str, parameters: Mapping[str, float], limit: int = -1
) -> list[AuditEvent]:
    rows = db.execute(f"{_SELECT_EVENTS} WHERE {condition} ORDER BY audit_events.id LIMIT {limit:d}", parameters)
    column_names = [column[0] for column in rows.description]
    events = []
    for row in rows:
        # `dict(row)` searches the column names for each key, which is slow over a whole audit trail.
        columns = dict(zip(column_names, row, strict=True))
        columns["occurred_at"] = to_local_datetime(columns["occurred_at"])
        columns["event_type"] = AuditEventType(columns["event_type"])
        events.append(AuditEvent(**columns))
    return events
