"""`cxrd status`: the state of the service, and the history of selected studies."""

import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from sqlite3 import Connection

from cxrd.config import Config
from cxrd.formatting import format_count
from cxrd.storage.database import component_errors, dictations, instances, is_in_use, labels
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.queries import statistics, study_summary
from cxrd.storage.queries.statistics import FailedInputFile, OutboxStatistics, QueueStatistics, UnmatchedDictation
from cxrd.storage.queries.study_summary import AuditEvent, StudyFilter, StudySummary, to_local_datetime
from cxrd.storage.spool import FreeSpaceLevel, get_free_mb
from cxrd_models.errors import CxrdError

_LABEL_WARNING_DAYS = 7  # An unexported label is reported this long before retention purges its film.
_DAY_S = 86400
_UNFINISHED_OUTCOMES = ("in progress", "sending")
_SEE_TROUBLED = "See `cxrd status --troubled`"


@dataclass(frozen=True)
class DaemonState:
    """The daemon's settings at its last start. While `is_starting` it accepts no input, and they are unknown."""

    is_running: bool
    is_starting: bool = False
    started_at: datetime | None = None
    is_shadow_mode: bool | None = None
    ae_title: str | None = None
    address: str | None = None
    software: str | None = None
    bundle_id: str | None = None


@dataclass(frozen=True)
class ComponentFailure:
    """An error that currently blocks one component of the running daemon."""

    component: str
    message: str
    started_at: datetime


@dataclass(frozen=True)
class ServiceStatus:
    """`problems` has one message, with its fix, for each condition that needs an operator."""

    daemon: DaemonState
    queue: QueueStatistics
    free_mb: int
    outboxes: Mapping[str, OutboxStatistics]  # by destination name
    component_failures: Sequence[ComponentFailure]
    problems: Sequence[str]
    studies: Sequence[StudySummary]
    unmatched_dictations: Sequence[UnmatchedDictation]
    failed_input_files: Sequence[FailedInputFile]


@dataclass(frozen=True)
class StudyHistory:
    summary: StudySummary
    impression: str | None
    events: Sequence[AuditEvent]


@dataclass(frozen=True)
class StudyLookupResult:
    """`problems` are those of the whole service, and are included only while one of `studies` is unfinished."""

    studies: Sequence[StudyHistory]
    unmatched_dictation_events: Sequence[AuditEvent]
    problems: Sequence[str]


def get_status(db: Connection, config: Config, limit: int, *, troubled: bool = False) -> ServiceStatus:
    """Return the service's status, with at most `limit` entries in each list of studies, dictations and files.

    The studies are the most recent ones or, if `troubled`, those with failed or dead-lettered work.
    """
    daemon = _get_daemon_state(db, config)
    queue = statistics.get_queue_statistics(db)
    free_mb = int(get_free_mb(config.state_dir))
    outboxes = _get_outboxes(db, config)
    component_failures = _list_component_failures(db) if daemon.is_running else []
    unmatched_dictations = statistics.list_unmatched_dictations(db)
    failed_input_files = statistics.list_failed_input_files(db)

    problems = list(_describe_daemon_problems(daemon, component_failures))
    problems.extend(_describe_capacity_problems(config, daemon, queue, free_mb))
    for name, outbox in outboxes.items():
        problems.extend(_describe_outbox_problems(config, name, outbox))
    problems.extend(_describe_failed_work(db))
    problems.extend(_describe_unusable_inputs(len(unmatched_dictations), len(failed_input_files)))
    problems.extend(_describe_unexported_labels(db, config))

    list_study_ids = study_summary.list_blocked_study_ids if troubled else study_summary.list_recent_study_ids
    return ServiceStatus(
        daemon=daemon,
        queue=queue,
        free_mb=free_mb,
        outboxes=outboxes,
        component_failures=component_failures,
        problems=problems,
        studies=[study_summary.get_study_summary(db, study_id) for study_id in list_study_ids(db, limit)],
        unmatched_dictations=unmatched_dictations[:limit],
        failed_input_files=failed_input_files[:limit],
    )


def lookup_studies(db: Connection, config: Config, study_filter: StudyFilter) -> StudyLookupResult:
    """Return the studies and unmatched dictations that match `study_filter`. Raise CxrdError if there are none."""
    studies = [
        StudyHistory(
            summary=study_summary.get_study_summary(db, study_id),
            impression=study_summary.get_impression(db, study_id),
            events=study_summary.list_study_events(db, study_id),
        )
        for study_id in study_summary.find_study_ids(db, study_filter)
    ]
    dictation_events = [
        event
        for dictation_id in study_summary.find_unmatched_dictation_ids(db, study_filter)
        for event in study_summary.list_dictation_events(db, dictation_id)
    ]
    if not studies and not dictation_events:
        raise CxrdError(
            "no film or dictation that matches was ever stored. If one was sent, the daemon's log says why it was "
            "rejected; a file in a watched directory may still be pending, or be listed by `cxrd status --troubled`"
        )
    has_unfinished_study = any(study.summary.outcome in _UNFINISHED_OUTCOMES for study in studies)
    problems = get_status(db, config, limit=0).problems if has_unfinished_study else []
    return StudyLookupResult(studies, dictation_events, problems)


def _get_daemon_state(db: Connection, config: Config) -> DaemonState:
    is_running = is_in_use(config.state_dir)
    is_loading = is_running and component_errors.STARTUP_COMPONENT in component_errors.get_errors(db)
    start_event = study_summary.find_last_start_event(db)
    if start_event is None or is_loading:
        return DaemonState(is_running, is_starting=is_running)
    return DaemonState(
        is_running,
        started_at=start_event.occurred_at,
        is_shadow_mode=start_event.event_type is AuditEventType.STARTED_IN_SHADOW,
        ae_title=start_event.actor,
        address=start_event.actor_address,
        software=start_event.detail,
        bundle_id=start_event.bundle_id,
    )


def _get_outboxes(db: Connection, config: Config) -> dict[str, OutboxStatistics]:
    """Return statistics for each configured destination, then for any other that has undelivered reports."""
    names = [destination.name for destination in config.destinations]
    names += sorted(statistics.get_undelivered_destinations(db).difference(names))
    return {name: statistics.get_outbox_statistics(db, name) for name in names}


def _list_component_failures(db: Connection) -> list[ComponentFailure]:
    return [
        ComponentFailure(component, message, to_local_datetime(started_at))
        for component, (message, started_at) in component_errors.get_errors(db).items()
    ]


def _describe_daemon_problems(daemon: DaemonState, failures: Sequence[ComponentFailure]) -> Iterator[str]:
    if not daemon.is_running:
        yield "cxrd is not running. Start it; queued work is preserved."
    for failure in failures:
        yield f"{failure.component}, since {failure.started_at:%Y-%m-%d %H:%M}: {failure.message.rstrip('.')}."


def _describe_capacity_problems(
    config: Config, daemon: DaemonState, queue: QueueStatistics, free_mb: int
) -> Iterator[str]:
    if free_mb < FreeSpaceLevel.EARLY_PURGE * config.min_free_mb or free_mb == 0:
        effect = "Senders are answered A700" if free_mb <= config.min_free_mb else "Finished studies are removed early"
        hint = "run `cxrd cases` and then `cxrd dismiss --withheld`" if daemon.is_shadow_mode else "lower keep_days"
        yield f"The disk of {config.state_dir} has {free_mb:,} MB free. {effect}; free some space, or {hint}."
    if queue.high_priority_count >= config.max_queue:
        yield f"The queue has reached max_queue={config.max_queue}, so senders are answered A700 until it drains."


def _describe_outbox_problems(config: Config, name: str, outbox: OutboxStatistics) -> Iterator[str]:
    dismiss_command = f"`cxrd dismiss --destination {shlex.quote(name)}`"
    if all(destination.name != name for destination in config.destinations):
        reports = format_count(outbox.pending_count + sum(outbox.dead_lettered_counts.values()), "undelivered report")
        yield f"{name} is no longer configured, and has {reports}. Configure it again, or run {dismiss_command}."
        return
    if config.shadow and outbox.pending_count:
        reports = format_count(outbox.pending_count, "undelivered report")
        yield f"{name} has {reports} from before shadow mode. Delivery resumes when shadow mode ends."
    for response, report_count in outbox.dead_lettered_counts.items():
        yield (
            f"{name} has refused {format_count(report_count, 'report')}: {response}. Fix the destination and run "
            f"`cxrd retry`, remove that kind of report from its `reports`, or run {dismiss_command}."
        )


def _describe_failed_work(db: Connection) -> Iterator[str]:
    hint = f"{_SEE_TROUBLED}, then run `cxrd retry` or `cxrd dismiss`."
    if instance_ids := instances.list_failed_ids(db, None):
        yield f"{format_count(len(instance_ids), 'film')} failed. {hint}"
    if study_ids := study_summary.list_alerted_study_ids(db):
        yield (
            f"{format_count(len(study_ids), 'alert')} about corrections. "
            f"{_SEE_TROUBLED}, do what each says, then run `cxrd dismiss --alerts`."
        )
    if dictation_ids := dictations.list_failed_ids(db, None):
        yield f"Drafting failed for {format_count(len(dictation_ids), 'dictation')}. {hint}"


def _describe_unusable_inputs(dictation_count: int, file_count: int) -> Iterator[str]:
    if dictation_count:
        yield (
            f"{format_count(dictation_count, 'dictation')} could not be used. {_SEE_TROUBLED}; correct and resend, "
            "then run `cxrd dismiss --held`."
        )
    if file_count:
        yield (
            f"{format_count(file_count, 'file')} in watched directories could not be ingested. {_SEE_TROUBLED}, "
            "and replace or delete them."
        )


def _describe_unexported_labels(db: Connection, config: Config) -> Iterator[str]:
    cutoff_timestamp = time.time() - (config.keep_days - _LABEL_WARNING_DAYS) * _DAY_S
    if label_count := labels.count_unexported(db, cutoff_timestamp):
        yield (
            f"{format_count(label_count, 'label')} from the console must be exported, because the films are near or "
            f"past keep_days={config.keep_days:g}. Run `cxrd cases --labelled --out DIR`."
        )
