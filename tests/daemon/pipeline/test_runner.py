"""When a study is reported, and on which film."""

import sqlite3
from unittest.mock import patch

import pytest

from cxrd.config import Hl7Destination
from cxrd.pipeline.routing import Router
from cxrd.storage.database import outbox
from cxrd_models.errors import DeviceError, FilmFailedError
from tests.daemon.pipeline.harness import IMAGE_IMPRESSION, PACS_ROUTER, STABILITY_TIMEOUT_S, make_film, make_sr

SYNCHRONOUS_FULL = 2


def test_report_is_delayed_until_all_associations_close(harness):
    harness.ingest_objects(make_film(20), session="association-1")
    harness.ingest_objects(make_film(70), session="association-2")

    harness.close_session("association-2")
    delay_s = harness.run_until_idle()
    assert delay_s == STABILITY_TIMEOUT_S
    assert harness.outbox_results == []

    harness.close_session("association-1")
    delay_s = harness.run_until_idle()
    assert delay_s is None
    assert harness.outbox_results == [(0.7, "first")]


def test_report_is_issued_after_stability_timeout_when_association_stays_open(harness, clock):
    harness.ingest_objects(make_film(20))
    clock.now += STABILITY_TIMEOUT_S - 1
    harness.ingest_objects(make_film(30))

    clock.now += STABILITY_TIMEOUT_S - 1
    delay_s = harness.run_until_idle()
    assert delay_s == 1
    assert harness.outbox_results == []

    clock.now += 1
    delay_s = harness.run_until_idle()
    assert delay_s is None
    assert harness.outbox_results == [(0.3, "first")]


def test_report_includes_film_received_during_report_job(harness):
    harness.worker.during_report.append(lambda: harness.store_objects(make_film(90)))

    harness.receive_together(make_film(20))

    assert harness.outbox_results == [(0.9, "first")]


def test_report_is_rolled_back_when_outbox_insert_fails(harness):
    harness.store_objects(make_film(20))
    disk_full = sqlite3.OperationalError("database or disk is full")

    with patch.object(outbox, "enqueue_reports", side_effect=disk_full), pytest.raises(sqlite3.Error):
        harness.run_until_idle()
    assert harness.select_column("SELECT id FROM reports") == []

    harness.run_until_idle()
    assert harness.outbox_results == [(0.2, "first")]


@pytest.mark.parametrize("router", [PACS_ROUTER, Router()], ids=["serve", "batch"])
def test_report_is_committed_durably(harness, monkeypatch, router):
    harness.set_router(router)
    levels = []
    monkeypatch.setattr(
        outbox, "enqueue_reports", lambda db, *_: levels.extend(db.execute("PRAGMA synchronous").fetchone())
    )

    harness.receive_together(make_film(20))

    assert levels == [SYNCHRONOUS_FULL]


def test_report_names_scoring_bundle_when_bundle_changes_before_reporting(harness):
    harness.ingest_objects(make_film(20))
    harness.run_until_idle()

    harness.worker.bundle_id = "second"
    harness.close_session()
    harness.run_until_idle()

    assert harness.outbox_results == [(0.2, "first")]


def test_study_is_rescored_when_films_have_different_bundles(harness):
    harness.receive_together(make_film(80))

    harness.worker.bundle_id = "second"
    harness.receive_together(make_film(30))
    assert harness.select_column("SELECT bundle_id FROM instances") == ["second", "second"]
    assert harness.outbox_results == [(0.8, "first")]

    harness.worker.finds_effusion = True
    harness.receive_together(make_film(40))
    assert harness.outbox_results == [(0.8, "first"), (0.8, "second")]


def test_film_is_not_failed_by_device_errors(harness):
    harness.store_objects(make_film(20))
    harness.worker.analysis_errors = [DeviceError("gone")] * 10

    for _ in range(10):
        with pytest.raises(DeviceError):
            harness.run_until_idle()
    harness.run_until_idle()

    assert harness.outbox_results == [(0.2, "first")]


def test_failed_film_is_retried_when_received_again(harness):
    harness.set_router(Router([PACS_ROUTER.destinations[0].model_copy(update={"not_analysed": "none"})]))
    harness.worker.analysis_errors = [FilmFailedError("no usable result")]
    film = make_film(20)

    harness.receive_together(film)
    assert harness.select_column("SELECT reason FROM instances") == ["no usable result"]
    assert harness.outbox_results == []

    harness.receive_together(film)
    assert harness.outbox_results == [(0.2, "first")]


def test_positive_film_decides_over_negative_film_with_higher_score(harness):
    harness.receive_together(make_film(40))

    harness.worker.threshold = 0.2
    harness.receive_together(make_film(30))

    assert harness.outbox_results == [(0.4, "first"), (0.3, "first")]


def test_secondary_finding_on_other_film_makes_one_revision(harness):
    harness.receive_together(make_film(90))

    harness.worker.finds_effusion = True
    harness.receive_separately(make_film(10), make_film(20))

    assert harness.outbox_results == [(0.9, "first"), (0.9, "first")]
    analysis = harness.committed_jobs[-1].analysis
    assert analysis.scores["Pleural Effusion"].present
    assert analysis.draft.impression == f"{IMAGE_IMPRESSION} On another film of the study: Possible effusion."


@pytest.mark.parametrize(
    ("earlier_has_oru", "expected"), [([], 1), ([True, True], 3), ([False, True], 2), ([True, False], 2)]
)
def test_oru_revision_counts_revisions_with_oru(harness, earlier_has_oru, expected):
    hl7_router = Router([Hl7Destination(name="ris", kind="hl7", host="127.0.0.1", port=2575)])

    for index, has_oru in enumerate([*earlier_has_oru, True]):
        harness.set_router(hl7_router if has_oru else PACS_ROUTER)
        harness.receive_together(make_film(), make_sr(f"A nodule of {index + 4} mm."))

    assert harness.committed_jobs[-1].history.oru_revision == expected
