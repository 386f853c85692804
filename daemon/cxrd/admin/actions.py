"""`cxrd retry` and `cxrd dismiss`: an operator's actions on failed and undelivered work."""

from collections.abc import Collection
from dataclasses import dataclass
from sqlite3 import Connection

from cxrd.admin.corrections import acknowledge_alert
from cxrd.config import Config
from cxrd.storage.database import audit_log, dictations, instances, outbox, studies
from cxrd.storage.database.audit_log import Actor, AuditEventType
from cxrd.storage.queries import statistics, study_summary
from cxrd.storage.queries.study_summary import StudyFilter
from cxrd_models.errors import CxrdError, SetupError

_StudyIds = Collection[int] | None  # None selects every study.


@dataclass(frozen=True)
class DismissScope:
    """The options of `cxrd dismiss` that select kinds of work. If none is set, all kinds are selected."""

    destination: str | None = None
    failed: bool = False
    withheld: bool = False
    held: bool = False
    alerts: bool = False


@dataclass(frozen=True)
class AffectedCounts:
    report_count: int
    instance_count: int
    study_count: int = 0
    dictation_count: int = 0
    alert_count: int = 0


def retry_failed_work(
    db: Connection, config: Config, study_filter: StudyFilter, destination: str | None, actor: Actor
) -> AffectedCounts:
    """Reschedule the undelivered reports of the studies that match `study_filter`.

    If `destination` is None, also requeue their failed instances and dictations.
    """
    _validate_destination(db, config, destination)
    study_ids = _resolve_study_ids(db, study_filter)

    reports = [report for report in outbox.list_undelivered(db) if report.matches_filter(study_ids, destination)]
    for report in reports:
        outbox.retry_report(db, report, actor)
    if destination:
        return AffectedCounts(report_count=len(reports), instance_count=0)

    instance_ids = instances.list_failed_ids(db, study_ids)
    for instance_id in instance_ids:
        instances.requeue_instance(db, instance_id)
        audit_log.record_event(db, AuditEventType.RETRIED, instance_id=instance_id, actor=actor)

    dictation_ids = dictations.list_failed_ids(db, study_ids)
    for dictation_id in dictation_ids:
        dictations.retry_if_failed(db, dictation_id)
        audit_log.record_event(db, AuditEventType.RETRIED, dictation_id=dictation_id, actor=actor)
    return AffectedCounts(len(reports), len(instance_ids), dictation_count=len(dictation_ids))


def dismiss_work(
    db: Connection, config: Config, study_filter: StudyFilter, scope: DismissScope, actor: Actor
) -> AffectedCounts:
    """Dismiss the work that `study_filter` and `scope` select, so that retention can purge its studies."""
    includes_all_kinds = scope == DismissScope()
    if includes_all_kinds and not study_filter:
        raise SetupError(
            "specify what to dismiss: an accession number, --destination, --failed, --withheld, --held or --alerts"
        )
    _validate_destination(db, config, scope.destination)
    study_ids = _resolve_study_ids(db, study_filter)

    report_count = instance_count = study_count = dictation_count = alert_count = 0
    if includes_all_kinds or scope.destination:
        report_count = _dismiss_reports(db, config, study_ids, scope.destination, actor)
    if includes_all_kinds or scope.failed:
        instance_count = _dismiss_failed_instances(db, study_ids, actor)
        dictation_count += _dismiss_failed_dictations(db, study_ids, actor)
    if includes_all_kinds or scope.withheld:
        study_count = _dismiss_suppressed_studies(db, study_ids, actor)
    if includes_all_kinds or scope.held:
        dictation_count += _dismiss_unmatched_dictations(db, study_filter, actor)
    if includes_all_kinds or scope.alerts:
        alerted_ids = study_summary.list_alerted_study_ids(db) if study_ids is None else study_ids
        alert_count = sum(acknowledge_alert(db, study_id, actor) for study_id in alerted_ids)
    return AffectedCounts(report_count, instance_count, study_count, dictation_count, alert_count)


def _dismiss_reports(
    db: Connection, config: Config, study_ids: _StudyIds, destination: str | None, actor: Actor
) -> int:
    """Dismiss undelivered reports. One that is still being retried is dismissed only if `study_ids` names its study."""
    configured_names = {configured.name for configured in config.destinations}
    report_count = 0
    for report in outbox.list_undelivered(db):
        is_being_retried = report.destination in configured_names and not report.is_dead_lettered
        if report.matches_filter(study_ids, destination) and (study_ids is not None or not is_being_retried):
            outbox.dismiss_report(db, report, actor)
            report_count += 1
    return report_count


def _dismiss_failed_instances(db: Connection, study_ids: _StudyIds, actor: Actor) -> int:
    instance_ids = instances.list_failed_ids(db, study_ids)
    for instance_id in instance_ids:
        instances.dismiss_instance(db, instance_id)
        audit_log.record_event(db, AuditEventType.DISMISSED, instance_id=instance_id, actor=actor)
    return len(instance_ids)


def _dismiss_failed_dictations(db: Connection, study_ids: _StudyIds, actor: Actor) -> int:
    dictation_ids = dictations.list_failed_ids(db, study_ids)
    for dictation_id in dictation_ids:
        dictations.dismiss_failed(db, dictation_id)
        audit_log.record_event(db, AuditEventType.DISMISSED, dictation_id=dictation_id, actor=actor)
    return len(dictation_ids)


def _dismiss_suppressed_studies(db: Connection, study_ids: _StudyIds, actor: Actor) -> int:
    suppressed_ids = studies.list_suppressed_ids(db)
    if study_ids is not None:
        suppressed_ids = [study_id for study_id in suppressed_ids if study_id in study_ids]
    for study_id in suppressed_ids:
        studies.set_suppressed(db, study_id, suppressed=False)
        detail = "it is no longer kept for validation"
        audit_log.record_event(db, AuditEventType.DISMISSED, study_id=study_id, actor=actor, detail=detail)
    return len(suppressed_ids)


def _dismiss_unmatched_dictations(db: Connection, study_filter: StudyFilter, actor: Actor) -> int:
    dictation_ids = [dictation.dictation_id for dictation in statistics.list_unmatched_dictations(db)]
    if study_filter:
        matching_ids = set(study_summary.find_unmatched_dictation_ids(db, study_filter))
        dictation_ids = [dictation_id for dictation_id in dictation_ids if dictation_id in matching_ids]
    for dictation_id in dictation_ids:
        dictations.deactivate_dictation(db, dictation_id)
        audit_log.record_event(db, AuditEventType.DISMISSED, dictation_id=dictation_id, actor=actor)
    return len(dictation_ids)


def _validate_destination(db: Connection, config: Config, destination: str | None) -> None:
    """Raise SetupError unless `destination` is None, is configured, or still has undelivered reports."""
    known_names = {configured.name for configured in config.destinations} | statistics.get_undelivered_destinations(db)
    if destination is not None and destination not in known_names:
        raise SetupError(
            f"unknown destination {destination!r}; known destinations: {', '.join(sorted(known_names)) or 'none'}"
        )


def _resolve_study_ids(db: Connection, study_filter: StudyFilter) -> _StudyIds:
    """Return the IDs of the studies that match `study_filter`, or None if the filter is empty."""
    if not study_filter:
        return None
    study_ids = study_summary.find_study_ids(db, study_filter)
    if not study_ids and not study_summary.find_unmatched_dictation_ids(db, study_filter):
        raise CxrdError("no study matches; `cxrd status --troubled` lists the studies with failed or parked work")
    return set(study_ids)
