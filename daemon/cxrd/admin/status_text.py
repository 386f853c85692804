"""Prints the results of `cxrd status` as text."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import typer

from cxrd.admin.status import DaemonState, ServiceStatus, StudyHistory, StudyLookupResult
from cxrd.formatting import escape_unprintable, format_count
from cxrd.storage.database.audit_log import Actor, AuditEventType
from cxrd.storage.queries.statistics import OutboxStatistics, QueueStatistics
from cxrd.storage.queries.study_summary import AuditEvent, FindingResult, StudySummary
from cxrd_models.results import PRIMARY_FINDING

_COLOUR_BY_OUTCOME = {
    "failed": "red",
    "parked": "red",
    "sending": "yellow",
    "withdrawn": "yellow",
    "in progress": "yellow",
}
_ACTOR_PREPOSITIONS = {
    AuditEventType.RECEIVED: "from",
    AuditEventType.RECEIVED_AGAIN: "from",
    AuditEventType.DELIVERED: "to",
    AuditEventType.DEFERRED: "for",
    AuditEventType.PARKED: "for",
}
_SHORT_BUNDLE_ID_LENGTH = 12


def print_status(status: ServiceStatus, *, troubled: bool) -> None:
    """Print `status`. If `troubled`, include its unmatched dictations and failed input files."""
    _print_line(_format_daemon_state(status.daemon), bold=True)
    _print_line(_format_queue(status.queue))
    _print_line(f"Disk: {status.free_mb / 1000:,.1f} GB free")
    _print_outboxes(status.outboxes)
    _print_study_summaries(status.studies)
    if troubled:
        dictation_rows = [
            [dictation.dictation_id, dictation.accession_number, dictation.patient_id, dictation.reason]
            for dictation in status.unmatched_dictations
        ]
        _print_table(["Dictation", "Accession", "Patient ID", "Reason"], dictation_rows)
        _print_table(["File", "Reason"], [[file.path, file.reason] for file in status.failed_input_files])
    _print_problems(status.problems)


def print_lookup_result(result: StudyLookupResult) -> None:
    for index, study in enumerate(result.studies):
        if index > 0:
            _print_line()
        _print_study_history(study)
    if result.unmatched_dictation_events:
        if result.studies:
            _print_line()
        _print_line("Dictations that belong to no study", bold=True)
        _print_events(result.unmatched_dictation_events)
    _print_problems(result.problems)


def format_audit_event(event: AuditEvent) -> str:
    """Format `event` as one line without its time, as in "film 1 received from XRAY1 at 192.0.2.21"."""
    words = [_format_event_target(event)]
    if event.event_type is not AuditEventType.MATCHED:  # Its detail gives the match result, which may be "held".
        words.append(event.event_type)
    if event.actor:
        words += [_ACTOR_PREPOSITIONS.get(event.event_type, "by"), str(Actor(event.actor, event.actor_address))]
    if event.bundle_id:
        words += ["by bundle", event.bundle_id[:_SHORT_BUNDLE_ID_LENGTH]]
    line = " ".join(words)
    return f"{line}: {event.detail}" if event.detail else line


def _format_event_target(event: AuditEvent) -> str:
    if event.report_id:
        return f"report {event.report_id} ({event.report_kind})"
    if event.dictation_id:
        return f"dictation {event.dictation_id}"
    if event.instance_id:
        return f"film {event.instance_id}"
    return "study"


def _format_daemon_state(daemon: DaemonState) -> str:
    if not daemon.is_running:
        return "cxrd is stopped"
    if daemon.is_starting or not daemon.bundle_id:
        return "cxrd is starting"
    line = (
        f"{daemon.ae_title} is listening on {daemon.address} since {_format_time(daemon.started_at)}: "
        f"{daemon.software}, bundle {daemon.bundle_id[:_SHORT_BUNDLE_ID_LENGTH]}"
    )
    return f"{line}. Shadow mode: nothing is sent" if daemon.is_shadow_mode else line


def _format_queue(queue: QueueStatistics) -> str:
    line = (
        f"Queue: {format_count(queue.high_priority_count, 'film')} from senders "
        f"and {queue.backlog_count:,} from watched directories"
    )
    return f"{line}, the oldest since {_format_time(queue.oldest_at)}" if queue.oldest_at else line


def _format_result(result: FindingResult | None) -> str:
    if result is None:
        return ""
    return f"{result.score:.3f} {'positive' if result.is_positive else 'negative'}"


def _format_time(timestamp: datetime | None) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M:%S}" if timestamp else ""


def _print_outboxes(outboxes: Mapping[str, OutboxStatistics]) -> None:
    rows = [
        [
            name,
            outbox.pending_count,
            _format_time(outbox.oldest_at),
            sum(outbox.dead_lettered_counts.values()),
            outbox.delivered_count,
            _format_time(outbox.last_delivered_at),
        ]
        for name, outbox in outboxes.items()
    ]
    _print_table(["Destination", "Waiting", "Since", "Parked", "Delivered", "Last"], rows)


def _print_study_summaries(summaries: Sequence[StudySummary]) -> None:
    rows = [
        [
            summary.study_id,
            _format_time(summary.last_event_at),
            summary.accession_number,
            summary.patient_id,
            _format_result(summary.primary_result),
            summary.outcome,
            summary.reason,
        ]
        for summary in summaries
    ]
    _print_table(["Study", "Changed", "Accession", "Patient ID", PRIMARY_FINDING, "Outcome", "Reason"], rows)


def _print_study_history(study: StudyHistory) -> None:
    summary = study.summary
    identifiers = f"accession number {summary.accession_number or 'none'}, patient ID {summary.patient_id or 'none'}"
    _print_line(f"Study {summary.study_id}: {identifiers}", bold=True)
    outcome = f"{summary.outcome}: {summary.reason}" if summary.reason else summary.outcome
    _print_line(f"Outcome: {outcome}", _COLOUR_BY_OUTCOME.get(summary.outcome))
    if result := summary.primary_result:
        _print_line(f"{PRIMARY_FINDING}: {_format_result(result)}, against a threshold of {result.threshold:.3f}")
    if study.impression:
        _print_line(f"Unverified draft: {study.impression}")
    _print_events(study.events)


def _print_events(events: Sequence[AuditEvent]) -> None:
    _print_table([], [[_format_time(event.occurred_at), format_audit_event(event)] for event in events])


def _print_problems(problems: Sequence[str]) -> None:
    if problems:
        _print_line()
        _print_line("Needs attention", "red", bold=True)
    for problem in problems:
        _print_line(f"- {problem}")


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, or nothing if `rows` is empty. Cells never wrap, so that grep finds a whole row."""
    text_rows = [["" if cell is None else escape_unprintable(str(cell)) for cell in row] for row in rows]
    if not text_rows:
        return
    lines = [headings, *text_rows] if headings else text_rows
    column_widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    _print_line()
    for cells in lines:
        colour = next((_COLOUR_BY_OUTCOME[cell] for cell in cells if cell in _COLOUR_BY_OUTCOME), None)
        _print_line("  ".join(map(str.ljust, cells, column_widths)).rstrip(), colour, bold=cells is headings)


def _print_line(text: str = "", colour: str | None = None, *, bold: bool = False) -> None:
    typer.secho(escape_unprintable(text), fg=colour, bold=bold)
