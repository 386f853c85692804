"""Dictations that give no draft, and their retries."""

from unittest.mock import patch

import pytest

from cxrd.storage.database import dictations
from cxrd.worker.client import WorkerCrashError, WorkerStoppedError
from cxrd_models.errors import DeviceError, FilmFailedError, FindingsDeclinedError
from tests.daemon.pipeline.harness import EFFUSION, IMAGE_IMPRESSION, NODULE, make_film, make_sr

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value")

CRASH = WorkerCrashError("died")


@pytest.fixture
def failed_sr(harness):
    """An SR that has crashed the worker three times, in a study that has been reported without it."""
    harness.worker.draft_errors = [CRASH] * 3
    sr = make_sr()
    harness.receive_together(make_film(), sr)
    return sr


@pytest.mark.parametrize(
    ("errors", "status", "reason"),
    [
        ([FindingsDeclinedError("Not in English.")], "REJECTED", "Not in English."),
        ([CRASH] * 6, "FAILED", "set aside after 3 tries: the worker died"),
        ([FilmFailedError("No usable output.")] * 2, "FAILED", "No usable output."),
        ([DeviceError("out of memory")] * 6, "FAILED", "set aside after 3 tries: out of memory"),
    ],
)
def test_report_has_image_draft_and_reason_when_drafting_fails(harness, errors, status, reason):
    harness.worker.draft_errors = list(errors)

    harness.receive_together(make_film(), make_sr())
    harness.receive_together(make_sr())

    assert harness.impressions == [IMAGE_IMPRESSION]
    assert harness.dictation_statuses == ["SUPERSEDED", status]
    assert harness.committed_jobs[0].cited_uids == ()
    assert harness.worker.draft_errors == []
    assert reason in harness.latest_notes
    assert reason in harness.dictation_reasons[1]

    harness.worker.draft_errors = [CRASH] * 2
    harness.receive_together(make_sr(NODULE))

    assert harness.impressions == [IMAGE_IMPRESSION, NODULE]
    assert harness.latest_notes == ""


@pytest.mark.parametrize("trigger", ["same SR", "same text", "lower-scoring film"])
def test_failed_dictation_is_retried_when_study_receives_any_object(harness, failed_sr, trigger):
    datasets = {"same SR": failed_sr, "same text": make_sr(), "lower-scoring film": make_film(10)}

    harness.receive_together(datasets[trigger])

    assert harness.impressions == [IMAGE_IMPRESSION, EFFUSION]
    assert harness.dictation_statuses[-1] == "USED"
    assert harness.latest_notes == ""


def test_failed_dictation_gets_new_reason_without_revision_when_retry_fails(harness, failed_sr):
    harness.worker.draft_errors = [FilmFailedError("No usable output.")]

    harness.receive_together(failed_sr)

    assert harness.impressions == [IMAGE_IMPRESSION]
    assert harness.dictation_statuses == ["FAILED"]
    assert harness.dictation_reasons[0].endswith("No usable output.")


def test_failure_note_is_removed_when_dictation_is_deactivated(harness, failed_sr):
    with harness.database.transaction() as db:
        dictations.deactivate_dictation(db, 1)

    harness.run_until_idle()

    assert harness.impressions == [IMAGE_IMPRESSION, IMAGE_IMPRESSION]
    assert harness.latest_notes == ""


def test_dismissed_dictation_is_retried_only_when_received_again(harness, failed_sr):
    with harness.database.transaction() as db:
        dictations.dismiss_failed(db, 1)

    harness.receive_separately(make_film(10), make_film(90))
    assert harness.impressions == [IMAGE_IMPRESSION, IMAGE_IMPRESSION]
    assert harness.dictation_statuses == ["DISMISSED"]
    assert "an operator gave up" in harness.latest_notes

    harness.receive_together(failed_sr)
    assert harness.impressions[2:] == [EFFUSION]
    assert harness.dictation_statuses == ["USED"]


def test_failed_dictation_is_superseded_by_final_report(harness, failed_sr):
    harness.receive_together(make_sr(final=True))

    assert harness.impressions == [IMAGE_IMPRESSION]
    assert harness.dictation_statuses == ["SUPERSEDED_BY_FINAL", "FINAL"]


def test_unreadable_sr_is_used_when_received_again_after_transient_error(harness):
    sr = make_sr()
    with patch("cxrd.intake.sr_dictation.read_sr", side_effect=MemoryError):
        harness.receive_together(make_film(), sr)
    assert harness.dictation_statuses == ["UNREADABLE"]

    harness.receive_together(sr)

    assert harness.impressions == [IMAGE_IMPRESSION, EFFUSION]
    assert harness.dictation_statuses == ["USED"]


def test_dictation_is_not_failed_by_worker_shutdown(harness):
    harness.store_objects(make_film(), make_sr())
    harness.worker.draft_errors = [WorkerStoppedError("stopped")] * 5

    for _ in range(5):
        with pytest.raises(WorkerStoppedError):
            harness.run_until_idle()
    harness.run_until_idle()

    assert harness.impressions == [EFFUSION]


def test_unchanged_status_is_not_audited_again_when_reason_text_differs(harness):
    harness.receive_together(make_film(), make_sr())
    count_events = "SELECT count(*) FROM audit_events WHERE event_type = 'matched'"
    event_count = harness.select_column(count_events)
    with harness.database.transaction() as db:
        db.execute("UPDATE dictations SET reason = 'the wording of an earlier release'")

    harness.receive_together(make_film(10))

    assert harness.select_column(count_events) == event_count
