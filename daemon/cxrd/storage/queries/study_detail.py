"""Everything that the console shows about one study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from sqlite3 import Connection, Row

from cxrd.identifiers import is_absent
from cxrd.storage.database.dictation_status import WARNING_STATUSES, DictationStatus
from cxrd.storage.database.dictations import DictationContent
from cxrd.storage.database.image_conditions import IS_COMPANION, IS_CURRENT
from cxrd.storage.database.instances import Exclusion, InstanceStatus
from cxrd.storage.database.labels import Label
from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.database.stored_json import load_analysis, load_draft
from cxrd.storage.queries import study_summary, worklist
from cxrd.storage.queries.study_summary import AuditEvent
from cxrd.storage.queries.worklist import WorklistRow
from cxrd_models.results import PRIMARY_FINDING, Analysis, Draft


@dataclass(frozen=True)
class InstanceDetail:
    """One instance. It has no `analysis` once purged, and `is_deciding` if the latest revision has its score.

    It `is_companion` if a less derived image outranks it. `labels` is keyed by finding.
    """

    id: int
    status: InstanceStatus
    reason: str | None
    analysis: Analysis | None
    is_deciding: bool
    view_position: str | None
    exclusion: Exclusion | None
    is_companion: bool
    labels: Mapping[str, Label]

    @property
    def label(self) -> Label | None:
        return self.labels.get(PRIMARY_FINDING)


@dataclass(frozen=True)
class DictationDetail:
    """One dictation. A final report that has been retracted is no longer `is_final`."""

    id: int
    is_final: bool
    is_failed: bool
    reason: str
    content: DictationContent


@dataclass(frozen=True)
class DeliveryDetail:
    """A report and one destination's latest response. `destination` is None if the report was never queued.

    `state` is a `DeliveryState.display_name`.
    """

    report_id: int
    revision: int
    kind: str
    destination: str | None
    state: str | None
    detail: str | None
    responded_at: float | None


@dataclass(frozen=True)
class StudyDetail:
    worklist_row: WorklistRow
    study_instance_uid: str | None
    instances: Sequence[InstanceDetail]
    draft: Draft | None
    dictations: Sequence[DictationDetail]
    deliveries: Sequence[DeliveryDetail]
    history: Sequence[AuditEvent]
    held_dictation_reasons: Sequence[str]  # of the unmatched dictations that name this study


def get_study_detail(db: Connection, study_id: int) -> StudyDetail | None:
    """Return the study or, if another has absorbed it, that one."""
    query = "SELECT * FROM studies WHERE id = (SELECT coalesce(merged_into_id, id) FROM studies WHERE id = ?)"
    study = db.execute(query, (study_id,)).fetchone()
    if study is None:
        return None
    study_id = study["id"]
    worklist_row = worklist.get_row(db, study_id)
    deciding_instance_id = study["instance_id"] if worklist_row.summary.results else None
    return StudyDetail(
        worklist_row=worklist_row,
        study_instance_uid=study["study_instance_uid"],
        instances=_list_instances(db, study_id, deciding_instance_id, worklist_row.labels),
        draft=load_draft(study["draft"]) if study["draft"] else None,
        dictations=_list_dictations(db, study_id),
        deliveries=_list_deliveries(db, study_id),
        history=study_summary.list_study_events(db, study_id),
        held_dictation_reasons=_list_held_dictation_reasons(db, study),
    )


def _list_instances(
    db: Connection, study_id: int, deciding_instance_id: int | None, labels: Sequence[Label]
) -> list[InstanceDetail]:
    query = f"""SELECT *, {IS_COMPANION} AS is_companion, {IS_CURRENT} AS is_current
                FROM instances WHERE study_id = ? ORDER BY id"""
    return [
        InstanceDetail(
            id=row["id"],
            status=InstanceStatus(row["status"]),
            reason=row["reason"],
            analysis=load_analysis(row["analysis"]) if row["analysis"] else None,
            is_deciding=row["id"] == deciding_instance_id,
            view_position=row["view_position"],
            exclusion=None if row["is_current"] else Exclusion(row["exclusion"]),
            is_companion=bool(row["is_companion"]),
            labels={label.finding: label for label in labels if label.instance_id == row["id"]},
        )
        for row in db.execute(query, (study_id,))
    ]


def _list_dictations(db: Connection, study_id: int) -> list[DictationDetail]:
    rows = db.execute("SELECT * FROM dictations WHERE study_id = ? AND content IS NOT NULL ORDER BY id", (study_id,))
    return [
        DictationDetail(
            id=row["id"],
            is_final=row["status"] == DictationStatus.FINAL.name,
            is_failed=row["status"] == DictationStatus.FAILED.name,
            reason=row["reason"],
            content=DictationContent.from_json(row["content"]),
        )
        for row in rows
    ]


def _list_held_dictation_reasons(db: Connection, study: Row) -> list[str]:
    rows = db.execute(
        """SELECT status, reason FROM dictations WHERE NOT match_pending AND content IS NOT NULL AND +study_id IS NULL
             AND id IN (SELECT id FROM dictations WHERE accession_number = :accession_number
                        UNION SELECT id FROM dictations WHERE NOT match_pending AND content IS NOT NULL
                                                          AND study_instance_uid = :study_instance_uid)""",
        {
            "accession_number": None if is_absent(study["accession_number"] or "") else study["accession_number"],
            "study_instance_uid": study["study_instance_uid"],
        },
    )
    return list(dict.fromkeys(row["reason"] for row in rows if DictationStatus[row["status"]] in WARNING_STATUSES))


def _list_deliveries(db: Connection, study_id: int) -> list[DeliveryDetail]:
    rows = db.execute(
        """SELECT id, revision, kind, destination, state, detail, responded_at
           FROM reports LEFT JOIN outbox ON report_id = id WHERE study_id = ? ORDER BY destination, kind""",
        (study_id,),
    )
    return [
        DeliveryDetail(
            report_id=row["id"],
            revision=row["revision"],
            kind=row["kind"],
            destination=row["destination"],
            state=DeliveryState(row["state"]).display_name if row["state"] else None,
            detail=row["detail"],
            responded_at=row["responded_at"],
        )
        for row in rows
    ]


def get_text_report(db: Connection, study_id: int, revision: int) -> bytes | None:
    """Return the revision's Basic Text SR, which every revision has until its study is purged."""
    query = "SELECT data FROM reports WHERE study_id = ? AND revision = ? AND kind = 'tid2000'"
    row = db.execute(query, (study_id, revision)).fetchone()
    return row["data"] if row else None
