"""Executing the state machine's action for one study: planning its worker jobs, and committing their outcomes."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from sqlite3 import Connection
from typing import assert_never

from cxrd.pipeline.agreement import compare_with_final_report
from cxrd.pipeline.dictation_step import (
    DictationProcessor,
    DraftResult,
    add_draft_notes,
    get_result_without_job,
    record_statuses,
)
from cxrd.pipeline.instance_step import InstanceStep
from cxrd.pipeline.report_jobs import ReportJobBuilder
from cxrd.pipeline.report_labels import precompute_labels
from cxrd.pipeline.routing import FINAL_REPORT_DETAIL, Router
from cxrd.pipeline.snapshot import load_snapshot
from cxrd.pipeline.state_machine import (
    Keep,
    ReportNotAnalysed,
    Requeue,
    Revise,
    StudySnapshot,
    Withdraw,
    collect_study_identifiers,
    decide_action,
    is_already_reported,
)
from cxrd.pipeline.tasks import DraftTask, NotAnalysedTask, ReportTask, Task, WithdrawalTask
from cxrd.storage.database import Database, audit_log, dictations, instances, outbox, studies, study_state
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.database.studies import (
    ORU_KIND,
    Revision,
    RevisionInputs,
    RoutedResult,
    StoredReport,
    StudyResultKind,
    StudyWithdrawal,
)
from cxrd.storage.database.study_images import UnanalysedImage
from cxrd.storage.database.study_state import StudyAlert
from cxrd.worker.client import MAX_CRASHES, WorkerCrashError
from cxrd.worker.jobs import DraftJob
from cxrd_models.errors import CxrdError, FilmDeclinedError, FilmFailedError
from cxrd_models.results import Analysis, NotAnalysed, Provenance, StudyResult, Withdrawal

_log = logging.getLogger(__name__)

ReportOutcome = Sequence[StoredReport] | CxrdError

_LOG_VERB_BY_RESULT_TYPE = {Analysis: "reported", NotAnalysed: "reported as not analysed", Withdrawal: "withdrawn"}


class StudyStep:
    """`on_study` is called with the ID of each study that becomes up to date.

    Every commit first checks that the study is still `report_pending`. If an instance or a correction has arrived
    during a job, the outcome is discarded, and the study is evaluated again.
    """

    def __init__(
        self,
        database: Database,
        router: Router,
        instance_step: InstanceStep,
        dictation_processor: DictationProcessor,
        on_study: Callable[[int], None],
    ) -> None:
        self._database = database
        self._router = router
        self._job_builder = ReportJobBuilder(database, router)
        self._instance_step = instance_step
        self._dictation_processor = dictation_processor
        self._on_study = on_study

    def plan_study(self, study_id: int, provenance: Provenance) -> Task | None:
        """Decide the study's action, and either return its first task or complete it."""
        with self._open_transaction(study_id, durable=False) as db:
            if study_state.get_flags(db, study_id).is_delivery_held and dictations.has_pending_matches(db):
                return None  # the dictation that holds its reports may not have joined it yet
            snapshot = load_snapshot(db, self._router, study_id, provenance.bundle_id)
            action = decide_action(snapshot)
            # An action that needs no job is committed in the snapshot's transaction, so no change can be missed.
            if isinstance(action, Requeue):
                for instance_id in action.instance_ids:
                    instances.requeue_instance(db, instance_id)
                return None
            is_kept = isinstance(action, Keep) and self._keep_revision(db, snapshot, snapshot.latest_revision)
        match action:
            case Keep():
                if is_kept:
                    self._on_study(study_id)
                return None
            case Revise():
                return self._plan_revision(snapshot, action)
            case ReportNotAnalysed():
                return self._plan_not_analysed(snapshot, action.image, provenance)
            case Withdraw():
                return self._plan_withdrawal(snapshot, action)
            case _:
                assert_never(action)

    def commit_draft(self, task: DraftTask, outcome: Analysis | CxrdError, attempt_count: int) -> ReportTask | None:
        result = self._dictation_processor.resolve_outcome(task, outcome, attempt_count)
        return self._plan_report(task.snapshot, task.action, result) if result else None

    def commit_report(self, task: ReportTask, outcome: ReportOutcome, attempt_count: int) -> None:
        bundle_id = task.snapshot.current_bundle_id
        if isinstance(outcome, CxrdError):
            self._instance_step.record_error(task.instance, bundle_id, outcome, attempt_count)
        elif self._instance_step.verify_file(task.instance, bundle_id):
            # A dictation that arrived during the job belongs in this revision, so the study is evaluated again.
            has_new_dictation = task.study_id in self._dictation_processor.match_pending()
            if not has_new_dictation:
                self._commit_revision(task.snapshot, task.revision, task.job.analysis, outcome)

    def commit_not_analysed(self, task: NotAnalysedTask, outcome: ReportOutcome, attempt_count: int) -> None:
        if not isinstance(outcome, CxrdError):
            self._commit_revision(task.snapshot, task.revision, task.job.analysis, outcome)
        elif isinstance(outcome, FilmDeclinedError | FilmFailedError | WorkerCrashError):
            if self._record_report_failure(task, outcome, attempt_count):
                self._on_study(task.study_id)
        else:
            raise outcome

    def commit_withdrawal(self, task: WithdrawalTask, outcome: ReportOutcome, attempt_count: int) -> None:
        """Commit the withdrawal. If its reports cannot be built, still stop the queued ones, and raise an alert."""
        if isinstance(outcome, CxrdError):
            if not isinstance(outcome, FilmFailedError | WorkerCrashError):
                raise outcome
            _log.error("cannot build the withdrawal of study %d: %s", task.study_id, outcome)
            if isinstance(outcome, WorkerCrashError):
                with self._database.transaction(durable=False) as db:
                    if _record_report_crashes(db, task, outcome, attempt_count) < MAX_CRASHES:
                        return
            outcome = ()
        self._commit_revision(task.snapshot, task.revision, task.job.withdrawal, outcome)

    def _open_transaction(self, study_id: int, *, durable: bool) -> AbstractContextManager[Connection]:
        """Open a transaction that may make the study up to date."""
        precompute_labels(self._database, study_id)
        return self._database.transaction(durable=durable)

    def _plan_revision(self, snapshot: StudySnapshot, action: Revise) -> DraftTask | ReportTask | None:
        selection = snapshot.dictations
        if result := get_result_without_job(action, selection):
            return self._plan_report(snapshot, action, result)
        dictation_identifiers = [dictation.identifiers for dictation in selection.used]
        study_identifiers = collect_study_identifiers([*action.ranked_instances, *dictation_identifiers])
        job = DraftJob(action.analysis, selection.findings, study_identifiers, selection.impression)
        return DraftTask(snapshot, action, job)

    def _plan_report(self, snapshot: StudySnapshot, action: Revise, result: DraftResult) -> ReportTask | None:
        analysis = add_draft_notes(result, action)
        cited_dictations = () if result.error else snapshot.dictations.used
        revision = Revision(
            number=snapshot.latest_revision.number + 1,
            inputs=replace(action.inputs, dictation_key=None) if result.is_failure else action.inputs,
            dictation_id=cited_dictations[0].id if cited_dictations else None,
            dictation_error=result.error,
            is_correction=action.is_correction,
        )
        if is_already_reported(snapshot, action, revision, analysis.draft):
            with self._open_transaction(snapshot.study_id, durable=False) as db:
                is_kept = self._keep_revision(db, snapshot, _replace_dictation(snapshot.latest_revision, revision))
            if is_kept:
                self._on_study(snapshot.study_id)
            return None
        instance = action.ranked_instances[0]
        if not self._instance_step.verify_file(instance, snapshot.current_bundle_id):
            return None
        routed_result = RoutedResult(StudyResultKind.SCORED, frozenset(analysis.positive_findings))
        job = self._job_builder.build_report_job(
            snapshot, revision, analysis, routed_result, action.ranked_instances, cited_dictations
        )
        return ReportTask(snapshot, instance, revision, job)

    def _plan_not_analysed(
        self, snapshot: StudySnapshot, image: UnanalysedImage, provenance: Provenance
    ) -> NotAnalysedTask:
        revision = Revision(snapshot.latest_revision.number + 1, RevisionInputs(image.instance.id))
        result = NotAnalysed(image.reason, provenance)
        routed_result = RoutedResult.from_unanalysed_image(is_frontal=image.is_frontal)
        job = self._job_builder.build_report_job(snapshot, revision, result, routed_result, [image.instance])
        return NotAnalysedTask(snapshot, image.instance, revision, job)

    def _plan_withdrawal(self, snapshot: StudySnapshot, action: Withdraw) -> WithdrawalTask:
        latest = snapshot.latest_revision
        withdrawal = StudyWithdrawal(action.exclusion, action.reason, time.time())
        inputs = RevisionInputs(latest.inputs.instance_id)
        revision = Revision(latest.number + 1, inputs, is_correction=True, withdrawal=withdrawal)
        return WithdrawalTask(
            snapshot, revision, self._job_builder.build_withdrawal_job(snapshot.study_id, action.reason)
        )

    def _keep_revision(self, db: Connection, snapshot: StudySnapshot, revision: Revision) -> bool:
        """Mark the study up to date, and queue `revision` if delivery is requested. Return False if it is too late."""
        study_id = snapshot.study_id
        if not study_state.mark_up_to_date(db, study_id, snapshot.input_version):
            return False
        record_statuses(db, study_id, snapshot.dictations, revision, is_scored=bool(snapshot.scored_instances))
        if revision.number:
            instance_id = snapshot.cited_instance_id or revision.inputs.instance_id
            studies.update_sources(
                db, study_id, replace(revision, inputs=replace(revision.inputs, instance_id=instance_id))
            )
            _apply_final_report(db, snapshot)
            compare_with_final_report(db, study_id)
        # The request is read again, because a sender may have repeated an instance during a draft job.
        if study_state.is_delivery_requested(db, study_id) and revision.number:
            if not snapshot.dictations.is_final:
                self._router.enqueue_reports(db, study_id)
            elif not snapshot.has_recipients:
                audit_log.record_event(db, AuditEventType.WITHHELD, study_id=study_id, detail=FINAL_REPORT_DETAIL)
        study_state.clear_delivery_request(db, study_id)
        return True

    def _commit_revision(
        self, snapshot: StudySnapshot, revision: Revision, result: StudyResult, reports: Sequence[StoredReport]
    ) -> None:
        study_id = snapshot.study_id
        # Durable, because a report that has been sent must never be built again under another UID.
        with self._open_transaction(study_id, durable=True) as db:
            if not study_state.mark_up_to_date(db, study_id, snapshot.input_version):
                return
            if revision.withdrawal and not _has_report_for_every_recipient(db, study_id, reports):
                study_state.raise_alert(db, study_id, StudyAlert.NOT_WITHDRAWN)
            studies.add_revision(db, study_id, revision, result, reports)
            study_state.clear_delivery_request(db, study_id)
            self._router.enqueue_reports(db, study_id)
            _apply_final_report(db, snapshot)
            compare_with_final_report(db, study_id)
            record_statuses(db, study_id, snapshot.dictations, revision, is_scored=bool(snapshot.scored_instances))
        verb = _LOG_VERB_BY_RESULT_TYPE[type(result)]
        _log.info("study %d %s on film %d, revision %d", study_id, verb, revision.inputs.instance_id, revision.number)
        self._on_study(study_id)

    def _record_report_failure(self, task: NotAnalysedTask, error: CxrdError, attempt_count: int) -> bool:
        """Record that no "not analysed" report could be built, and return whether the study is now up to date.

        After a transient error the instance fails, so that it is listed, retained and can be retried. It keeps its
        own reason, for the report that a retry produces.
        """
        study_id, instance_id = task.study_id, task.instance.id
        is_crash = isinstance(error, WorkerCrashError)
        description = f"the worker {error}" if is_crash else str(error)
        _log.warning("cannot build the 'not analysed' report for film %d: %s", instance_id, description)
        with self._database.transaction(durable=False) as db:
            if is_crash and _record_report_crashes(db, task, error, attempt_count) < MAX_CRASHES:
                return False
            if not isinstance(error, FilmDeclinedError):
                instances.fail_if_skipped(db, instance_id)
            detail = f"no report can be made of it: {description}"
            audit_log.record_event(db, AuditEventType.WITHHELD, instance_id=instance_id, detail=detail)
            record_statuses(db, study_id, task.snapshot.dictations, task.snapshot.latest_revision, is_scored=False)
            return study_state.mark_up_to_date(db, study_id, task.snapshot.input_version)


def _record_report_crashes(
    db: Connection, task: NotAnalysedTask | WithdrawalTask, error: CxrdError, attempt_count: int
) -> int:
    """Record up to `attempt_count` crashes, and return the study's crash count."""
    crash_count, instance_id = 0, task.revision.inputs.instance_id
    for _ in range(attempt_count):
        audit_log.record_event(db, AuditEventType.CRASHED, instance_id=instance_id, detail=f"it {error}")
        crash_count = study_state.requeue_after_crash(db, task.study_id)
        if crash_count >= MAX_CRASHES:
            break
    return crash_count


def _replace_dictation(latest: Revision, unissued: Revision) -> Revision:
    """Return `latest` with the dictation of `unissued`, which has given the same draft."""
    inputs = replace(latest.inputs, dictation_key=unissued.inputs.dictation_key)
    return replace(latest, inputs=inputs, dictation_id=unissued.dictation_id, dictation_error=unissued.dictation_error)


def _apply_final_report(db: Connection, snapshot: StudySnapshot) -> None:
    """Stop the queued unverified ORUs of a study that has a final report, and resume them if that is cancelled."""
    if not snapshot.dictations.is_final:
        outbox.restore_cancelled_results(db, snapshot.study_id)
    elif outbox.cancel_results(db, snapshot.study_id, ORU_KIND):
        audit_log.record_event(db, AuditEventType.WITHHELD, study_id=snapshot.study_id, detail=FINAL_REPORT_DETAIL)


def _has_report_for_every_recipient(db: Connection, study_id: int, reports: Sequence[StoredReport]) -> bool:
    built_kinds = {report.kind for report in reports}
    return all(kinds & built_kinds for kinds in outbox.get_queued_kinds(db, study_id).values())
