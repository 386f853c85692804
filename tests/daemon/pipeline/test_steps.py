"""The plan and commit steps, called as a cluster's driver calls them."""

import pytest

from cxrd.pipeline.tasks import DraftTask, NotAnalysedTask, ReportTask
from cxrd.storage.database import instances
from cxrd.worker.client import MAX_CRASHES, WorkerCrashError
from cxrd_models.errors import FilmDeclinedError
from tests.daemon.pipeline.harness import EFFUSION, OTHER_STUDY_UID, make_film, make_sr

COUNT_CRASH_EVENTS = "SELECT count(*) FROM audit_events WHERE event_type = 'crashed the worker'"


def plan_queued_instances(harness):
    with harness.database.transaction() as db:
        queued = instances.list_queued_instances(db, 10)
    return [harness.pipeline.steps.plan_instance(instance, harness.worker.start()) for instance in queued]


def analyse_queued_instances(harness):
    for task in reversed(plan_queued_instances(harness)):
        harness.pipeline.steps.commit_task(task, harness.worker.analyse_film(task.job))
    harness.pipeline.steps.match_dictations()


def test_commit_task_accepts_outcomes_in_any_order(harness):
    steps, worker = harness.pipeline.steps, harness.worker
    harness.store_objects(make_film(20), make_sr(), make_film(70, AccessionNumber="OTHER", **OTHER_STUDY_UID))
    analyse_queued_instances(harness)

    draft_task, second_report_task = (steps.plan_study(study_id, worker.start()) for study_id in (1, 2))
    assert isinstance(draft_task, DraftTask)
    first_report_task = steps.commit_task(draft_task, worker.draft_impression(draft_task.job))
    for task in (second_report_task, first_report_task):
        assert isinstance(task, ReportTask)
        assert steps.commit_task(task, worker.write_reports(task.job)) is None

    assert harness.outbox_results == [(0.7, "first"), (0.2, "first")]
    assert harness.impressions[-1] == EFFUSION
    assert harness.select_column("SELECT state FROM studies") == ["up_to_date", "up_to_date"]


@pytest.mark.parametrize(("attempt_count", "status"), [(MAX_CRASHES - 1, "queued"), (MAX_CRASHES, "failed")])
def test_commit_task_counts_each_attempt_of_crashed_analysis(harness, attempt_count, status):
    harness.store_objects(make_film())
    (task,) = plan_queued_instances(harness)

    harness.pipeline.steps.commit_task(task, WorkerCrashError("died"), attempt_count=attempt_count)

    assert harness.select_column("SELECT status FROM instances") == [status]
    assert harness.select_column(COUNT_CRASH_EVENTS) == [attempt_count]


def test_commit_task_returns_report_task_after_last_draft_attempt(harness):
    steps = harness.pipeline.steps
    harness.store_objects(make_film(), make_sr())
    analyse_queued_instances(harness)
    draft_task = steps.plan_study(1, harness.worker.start())

    report_task = steps.commit_task(draft_task, WorkerCrashError("died"), attempt_count=MAX_CRASHES)

    assert report_task.revision.is_dictation_failed
    assert harness.select_column(COUNT_CRASH_EVENTS) == [MAX_CRASHES]


def test_commit_task_fails_film_after_last_not_analysed_attempt(harness):
    steps = harness.pipeline.steps
    harness.store_objects(make_film())
    (analysis_task,) = plan_queued_instances(harness)
    steps.commit_task(analysis_task, FilmDeclinedError("not a chest"))
    task = steps.plan_study(1, harness.worker.start())
    assert isinstance(task, NotAnalysedTask)

    steps.commit_task(task, WorkerCrashError("died"), attempt_count=MAX_CRASHES)

    assert harness.select_column("SELECT status FROM instances") == ["failed"]
    assert harness.select_column("SELECT state FROM studies") == ["up_to_date"]


def test_commit_task_discards_analysis_when_file_changed_during_job(harness):
    harness.store_objects(make_film())
    (task,) = plan_queued_instances(harness)
    analysis = harness.worker.analyse_film(task.job)
    task.job.write_bytes(b"another patient's film")

    harness.pipeline.steps.commit_task(task, analysis)

    assert harness.select_column("SELECT reason FROM instances WHERE status = 'failed' AND analysis IS NULL") == [
        "the file changed or vanished during the run; run again"
    ]
