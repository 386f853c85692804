"""Matching dictations to studies, interpreting the outcome of drafting, and recording each dictation's status."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from sqlite3 import Connection

from cxrd.pipeline.copied_impression import detect_copied_impression
from cxrd.pipeline.dictation_selection import DictationSelection
from cxrd.pipeline.report_labels import refresh_critical_findings
from cxrd.pipeline.state_machine import Revise
from cxrd.pipeline.tasks import DraftTask
from cxrd.storage.database import (
    Database,
    audit_log,
    dictations,
    exclusions,
    patient_merges,
    patient_updates,
    study_state,
)
from cxrd.storage.database.audit_log import Actor, AuditEventType
from cxrd.storage.database.dictation_status import WARNING_STATUSES, DictationStatus
from cxrd.storage.database.dictations import Dictation, PendingMatch
from cxrd.storage.database.match_conflicts import describe_conflict
from cxrd.storage.database.studies import Revision
from cxrd.storage.database.study_matching import find_study
from cxrd.worker.client import MAX_CRASHES, WorkerCrashError, WorkerStoppedError
from cxrd_models.errors import CxrdError, DeviceError, FindingsDeclinedError
from cxrd_models.results import Analysis, Draft

_log = logging.getLogger(__name__)
dictation_status_log = _log.getChild("status")

FINAL_REPORT_DRAFT = Draft(
    "", notes=("This study has a final report, so no impression is drafted. Read the final report.",)
)
_UNUSED_FINDINGS_NOTE = "The findings that were sent were not used, so this draft rests on the film alone."
_DISMISSED_ERROR = "They gave no draft, and an operator gave up on them."
_INVALID_DRAFT_NOTE = (
    "Disregard the previous draft: it rested on a dictation that was taken back or may belong to another study."
)


@dataclass(frozen=True)
class DraftResult:
    """The analysis to report, and the `error` that says why the dictated findings gave no draft, if they gave none.

    `is_failure` tells an error that a retry may resolve from a rejection of the text itself.
    """

    analysis: Analysis
    error: str | None = None
    is_failure: bool = False


class DictationProcessor:
    """`on_dictation` is called with the ID of each dictation after it has been matched."""

    def __init__(self, database: Database, on_dictation: Callable[[int], None]) -> None:
        self._database = database
        self._on_dictation = on_dictation

    def match_pending(self) -> set[int | None]:
        """Match each dictation that is new or affected by an instance. Return the studies that gained or lost one."""
        changed_study_ids: set[int | None] = set()
        with self._database.transaction(durable=False) as db:
            pending_matches = dictations.pop_pending_matches(db)
            for dictation in pending_matches:
                match = _match_dictation(db, dictation)
                study_id = None if isinstance(match, DictationStatus) else match
                has_moved = study_id != dictation.study_id
                if has_moved:
                    dictations.assign_study(db, dictation, study_id)
                    changed_study_ids |= {study_id, dictation.study_id}
                if isinstance(match, DictationStatus):
                    _record_status(db, dictation.id, None, match, describe_conflict(db, dictation.identifiers, match))
                elif has_moved:
                    detect_copied_impression(db, dictation.id, match)
                    _record_status(db, dictation.id, study_id, DictationStatus.MATCHED)
        for dictation in pending_matches:
            self._on_dictation(dictation.id)
        return changed_study_ids

    def resolve_outcome(self, task: DraftTask, outcome: Analysis | CxrdError, attempt_count: int) -> DraftResult | None:
        """Convert the outcome of a draft job into the result to report. Return None if the job is to be retried."""
        if not isinstance(outcome, CxrdError):
            draft = replace(outcome.draft, findings_origin=task.snapshot.dictations.origin)
            return DraftResult(replace(outcome, draft=draft))
        if isinstance(outcome, WorkerStoppedError):
            raise outcome
        if isinstance(outcome, WorkerCrashError):
            return self._record_crashes(task, f"the worker {outcome}", attempt_count)
        if isinstance(outcome, DeviceError):
            # This counts as a crash: the worker passed its self-test before the job, and the image's report is waiting.
            return self._record_crashes(task, str(outcome), attempt_count)
        is_failure = not isinstance(outcome, FindingsDeclinedError)
        return DraftResult(task.action.analysis, str(outcome), is_failure=is_failure)

    def _record_crashes(self, task: DraftTask, description: str, attempt_count: int) -> DraftResult | None:
        dictation_id = task.snapshot.dictations.used[0].id
        for _ in range(attempt_count):
            with self._database.transaction(durable=False) as db:
                crash_count = study_state.requeue_after_crash(db, task.study_id)
                audit_log.record_event(db, AuditEventType.CRASHED, dictation_id=dictation_id, detail=description)
            _log.warning("%s on dictation %d", description, dictation_id)
            if crash_count >= MAX_CRASHES:
                error = f"They were set aside after {MAX_CRASHES} tries: {description}."
                return DraftResult(task.action.analysis, error, is_failure=True)
        return None


def _match_dictation(db: Connection, dictation: PendingMatch) -> int | DictationStatus:
    if not dictation.is_active:
        return DictationStatus.INACTIVE
    if exclusions.is_dictation_excluded(db, dictation.id):
        return DictationStatus.EXCLUDED
    match = find_study(db, dictation.identifiers)
    if match not in (DictationStatus.IDENTIFIER_CONFLICT, DictationStatus.DEMOGRAPHICS_CONFLICT):
        return match
    actor = Actor(f"dictation {dictation.id}")
    patient_merges.confirm_merges_by_dictation(db, dictation.identifiers, actor)
    patient_updates.confirm_updates_by_dictation(db, dictation.identifiers, actor)
    return find_study(db, dictation.identifiers)


def get_result_without_job(action: Revise, selection: DictationSelection) -> DraftResult | None:
    """Return the result to report if there is nothing to draft from, or None if a draft job is needed."""
    if selection.is_final:
        return DraftResult(replace(action.analysis, draft=FINAL_REPORT_DRAFT))
    if not selection.used:
        return DraftResult(action.analysis)
    if all(dictation.is_dismissed for dictation in selection.used):
        return DraftResult(action.analysis, _DISMISSED_ERROR, is_failure=True)
    return None


def add_draft_notes(result: DraftResult, action: Revise) -> Analysis:
    """Return the analysis of `result`, with notes on unused findings and on an invalidated previous draft."""
    draft = result.analysis.draft
    notes = list(draft.notes)
    if result.error:
        notes.append(f"{_UNUSED_FINDINGS_NOTE} {result.error}")
    if action.invalidates_previous_draft:
        notes.append(_INVALID_DRAFT_NOTE)
    return replace(result.analysis, draft=replace(draft, notes=tuple(notes)))


def record_statuses(
    db: Connection, study_id: int, selection: DictationSelection, revision: Revision, *, is_scored: bool
) -> None:
    """Record each dictation's status and the critical findings, when the study becomes up to date with `revision`."""
    refresh_critical_findings(db, study_id)
    for dictation_id, status in selection.unused.items():
        _record_status(db, dictation_id, study_id, status)
    for dictation in selection.used:
        status, detail = _get_used_status(dictation, revision, is_scored=is_scored)
        _record_status(db, dictation.id, study_id, status, detail)


def _get_used_status(
    dictation: Dictation, revision: Revision, *, is_scored: bool
) -> tuple[DictationStatus, str | None]:
    if revision.is_dictation_failed and dictation.is_dismissed:
        return DictationStatus.DISMISSED, None
    if not is_scored:
        return DictationStatus.NO_SCORED_INSTANCE, None
    if not revision.dictation_error:
        return DictationStatus.USED, None
    status = DictationStatus.FAILED if revision.is_dictation_failed else DictationStatus.REJECTED
    return status, revision.dictation_error


def _record_status(
    db: Connection, dictation_id: int, study_id: int | None, status: DictationStatus, detail: str | None = None
) -> None:
    if dictations.record_status(db, dictation_id, status, detail):
        study_suffix = f" of study {study_id}" if study_id else ""
        level = logging.WARNING if status in WARNING_STATUSES else logging.INFO
        dictation_status_log.log(level, "dictation %d%s: %s", dictation_id, study_suffix, status.format_reason(detail))
