"""The released JSON of `cxrd status --json`, `cxrd audit` and `GET /v1/studies`.

The field names of these classes are the JSON keys, so they must not be renamed. The docstrings appear in OpenAPI.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from cxrd.admin.status import DaemonState, ServiceStatus, StudyHistory, StudyLookupResult
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.queries.statistics import OutboxStatistics
from cxrd.storage.queries.study_outcome import StudyOutcome
from cxrd.storage.queries.study_summary import AuditEvent, StudySummary


@dataclass(frozen=True)
class AuditEventResponse:
    """An event of the audit trail. `sop_instance_uid` is that of its report, film or dictation."""

    id: int
    at: datetime
    event: AuditEventType
    study: int | None
    film: int | None
    dictation: int | None
    report: int | None
    report_kind: str | None
    patient_id: str | None
    accession_number: str | None
    sop_instance_uid: str | None
    party: str | None
    address: str | None
    bundle_id: str | None
    detail: str | None


@dataclass(frozen=True)
class FindingResponse:
    score: float
    threshold: float
    present: bool


@dataclass(frozen=True)
class DeliveryResponse:
    destination: str
    report: int
    report_kind: str
    state: str
    detail: str | None


@dataclass(frozen=True)
class StudyResponse:
    study: int
    accession_number: str | None
    patient_id: str | None
    changed_at: datetime
    outcome: StudyOutcome
    reason: str | None
    pneumonia: FindingResponse | None
    revision: int
    bundle_id: str | None
    deliveries: Sequence[DeliveryResponse]
    removed: bool


@dataclass(frozen=True)
class StudyHistoryResponse(StudyResponse):
    """`deliveries` are those of the latest revision. `reason` explains an outcome that is not a complete success."""

    impression: str | None
    history: Sequence[AuditEventResponse]


@dataclass(frozen=True)
class StudyLookupResponse:
    """`dictations` has the events of dictations that belong to no study. `problems` concern the whole daemon."""

    studies: Sequence[StudyHistoryResponse]
    dictations: Sequence[AuditEventResponse]
    problems: Sequence[str]


def convert_audit_event(event: AuditEvent) -> AuditEventResponse:
    return AuditEventResponse(
        id=event.id,
        at=event.occurred_at,
        event=event.event_type,
        study=event.study_id,
        film=event.instance_id,
        dictation=event.dictation_id,
        report=event.report_id,
        report_kind=event.report_kind,
        patient_id=event.patient_id,
        accession_number=event.accession_number,
        sop_instance_uid=event.sop_instance_uid,
        party=event.actor,
        address=event.actor_address,
        bundle_id=event.bundle_id,
        detail=event.detail,
    )


def convert_lookup_result(result: StudyLookupResult) -> StudyLookupResponse:
    return StudyLookupResponse(
        studies=[_convert_study_history(study) for study in result.studies],
        dictations=[convert_audit_event(event) for event in result.unmatched_dictation_events],
        problems=result.problems,
    )


def convert_status(status: ServiceStatus) -> Mapping[str, object]:
    """Return the object that `cxrd status --json` prints. HTTP does not serve it, so it needs no OpenAPI class."""
    queue = status.queue
    return {
        "daemon": _convert_daemon_state(status.daemon),
        "queue": {"live": queue.high_priority_count, "backlog": queue.backlog_count, "oldest_at": queue.oldest_at},
        "free_mb": status.free_mb,
        "destinations": {name: _convert_outbox(outbox) for name, outbox in status.outboxes.items()},
        "faults": [
            {"part": failure.component, "fault": failure.message, "since": failure.started_at}
            for failure in status.component_failures
        ],
        "problems": status.problems,
        "studies": [_convert_study_summary(summary) for summary in status.studies],
        "held": [
            {
                "dictation": dictation.dictation_id,
                "accession_number": dictation.accession_number,
                "patient_id": dictation.patient_id,
                "reason": dictation.reason,
            }
            for dictation in status.unmatched_dictations
        ],
        "unread": [{"path": file.path, "reason": file.reason} for file in status.failed_input_files],
    }


def _convert_daemon_state(daemon: DaemonState) -> Mapping[str, object]:
    return {
        "running": daemon.is_running,
        "starting": daemon.is_starting,
        "started_at": daemon.started_at,
        "shadow": daemon.is_shadow_mode,
        "ae_title": daemon.ae_title,
        "address": daemon.address,
        "software": daemon.software,
        "bundle_id": daemon.bundle_id,
    }


def _convert_outbox(outbox: OutboxStatistics) -> Mapping[str, object]:
    return {
        "waiting": outbox.pending_count,
        "oldest_at": outbox.oldest_at,
        "parked": outbox.dead_lettered_counts,
        "delivered": outbox.delivered_count,
        "last_delivered_at": outbox.last_delivered_at,
    }


def _convert_study_summary(summary: StudySummary) -> StudyResponse:
    result = summary.primary_result
    return StudyResponse(
        study=summary.study_id,
        accession_number=summary.accession_number,
        patient_id=summary.patient_id,
        changed_at=summary.last_event_at,
        outcome=summary.outcome,
        reason=summary.reason,
        pneumonia=FindingResponse(result.score, result.threshold, result.is_positive) if result else None,
        revision=summary.revision,
        bundle_id=summary.bundle_id,
        deliveries=[
            DeliveryResponse(
                delivery.destination, delivery.report_id, delivery.report_kind, delivery.state, delivery.detail
            )
            for delivery in summary.deliveries
        ],
        removed=summary.is_purged,
    )


def _convert_study_history(study: StudyHistory) -> StudyHistoryResponse:
    return StudyHistoryResponse(
        **vars(_convert_study_summary(study.summary)),
        impression=study.impression,
        history=[convert_audit_event(event) for event in study.events],
    )
