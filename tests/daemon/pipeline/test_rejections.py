"""Rejection notes, and the delivery of the corrections that follow."""

from itertools import permutations
from unittest.mock import patch

import pytest
from pydicom.sr.codedict import codes

from cxrd.reports import report_text
from cxrd.storage.database import outbox
from cxrd.storage.queries import worklist
from cxrd.storage.queries.worklist import WorklistGroup
from cxrd.worker.client import WorkerCrashError
from cxrd_models.errors import FilmFailedError
from tests.support.corrections import (
    OTHER_PATIENT,
    PATIENT_SAFETY,
    QUALITY,
    RETENTION_EXPIRED,
    WRONG_WORKLIST_ENTRY,
    classify_report,
    collect_conclusions,
    collect_reports,
    copy_instance,
    list_predecessor_uids,
    make_rejection_note,
)
from tests.support.dictations import make_text_sr
from tests.support.in_process_service import FAILING_ATTRIBUTES, make_scored_film
from tests.support.processes import query_database


def get_worklist_row(service):
    with service.database.transaction() as db:
        return worklist.get_row(db, 1)


@pytest.mark.parametrize(
    ("title", "reason"), [(QUALITY, "quality"), (PATIENT_SAFETY, "patient safety"), (WRONG_WORKLIST_ENTRY, "worklist")]
)
def test_rejection_of_only_film_withdraws_report(service, title, reason):
    film = make_scored_film(1, 90)
    service.receive_objects(film)
    (report,) = collect_reports(service)
    received_at = get_worklist_row(service).received_at

    service.receive_objects(make_rejection_note(film, title=title))

    (withdrawal,) = collect_reports(service)
    assert classify_report(withdrawal) == "withdrawn"
    assert reason in report_text(withdrawal)
    assert list_predecessor_uids(withdrawal) == [report.SOPInstanceUID]
    row = get_worklist_row(service)
    assert (row.summary.outcome, row.summary.primary_result) == ("withdrawn", None)
    assert (row.group, row.received_at) == (WorklistGroup.OTHER, received_at)


@pytest.mark.parametrize(
    "attributes",
    [{"title": RETENTION_EXPIRED}, {"title": codes.DCM.OfInterest}, OTHER_PATIENT],
    ids=["retention expired", "key image", "other patient"],
)
def test_other_key_object_withdraws_nothing(service, film, attributes):
    service.receive_objects(make_rejection_note(film, **attributes))

    assert collect_reports(service) == []
    assert service.get_summary().primary_result.is_positive


@pytest.mark.parametrize(
    "attributes",
    [
        {"ContentSequence": None},
        {"CurrentRequestedProcedureEvidenceSequence": None},
        {"StudyInstanceUID": "1.2.99"},
        {"PatientName": "Corrected^Name", "IssuerOfPatientID": "SITE"},
        {"PatientID": ""},
    ],
)
def test_untidy_note_rejects_film(service, film, attributes):
    service.receive_objects(make_rejection_note(film, **attributes))

    assert collect_conclusions(service) == ["withdrawn"]


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_retake_decides_in_any_order_of_arrival(service, order):
    film = make_scored_film(1, 90)
    objects = [film, make_rejection_note(film), make_scored_film(1, 20)]
    conclusions = []

    for index in order:
        service.start()
        service.receive_objects(objects[index])
        conclusions += collect_conclusions(service)

    assert conclusions[-1] == "negative"
    assert ("positive" in conclusions) is (order.index(0) < order.index(1))


def test_note_and_retake_in_one_association_make_one_revision(service, film):
    service.receive_objects(make_rejection_note(film), make_scored_film(1, 20))

    assert collect_conclusions(service) == ["negative"]


def test_rejection_makes_revision_only_for_cited_film_when_decision_is_same(service, film):
    second, third = make_scored_film(1, 80), make_scored_film(1, 70)
    service.receive_objects(second, third, make_rejection_note(second))
    assert collect_reports(service) == []

    service.receive_objects(make_rejection_note(film))

    (revision,) = collect_reports(service)
    assert classify_report(revision) == "positive"
    assert third.SOPInstanceUID in str(revision)
    assert film.SOPInstanceUID not in str(revision)


@pytest.mark.parametrize("retention_days", [0, 31])
def test_rejected_film_stays_rejected_when_sent_again(service, film, retention_days):
    service.receive_objects(make_rejection_note(film))
    assert collect_conclusions(service) == ["withdrawn"]
    service.run_retention(retention_days)

    service.receive_objects(film, copy_instance(film, StudyDescription="Edited"))

    assert collect_reports(service) == []


def test_note_rejects_film_that_arrives_after_note_is_purged(service):
    film = make_scored_film(1, 90)
    service.receive_objects(make_rejection_note(film))
    service.run_retention(31)

    service.receive_objects(film)

    assert collect_reports(service) == []
    assert service.get_summary(2).outcome == "withdrawn"
    assert service.worker.analysed_accession_numbers == []


def test_rejection_after_purge_withdraws_report(service):
    film = make_scored_film(1, 90)
    service.receive_objects(film, make_text_sr("Small left pleural effusion.", film))
    (report,) = collect_reports(service)
    service.run_retention(31)

    service.receive_objects(make_rejection_note(film))

    (withdrawal,) = collect_reports(service)
    assert classify_report(withdrawal) == "withdrawn"
    assert (withdrawal.PatientID, withdrawal.StudyInstanceUID) == (film.PatientID, film.StudyInstanceUID)
    assert list_predecessor_uids(withdrawal) == [report.SOPInstanceUID]
    assert service.get_summary().alert is None


def test_rejection_raises_alert_when_purged_report_has_no_tombstone(service, film):
    service.run_retention(31)
    with service.database.transaction() as db:
        db.execute("UPDATE reports SET tombstone = NULL")  # as in a study that format 2 has purged

    service.receive_objects(make_rejection_note(film))

    assert service.get_summary().outcome == "withdrawn"
    assert "tell its recipients" in service.get_summary().alert


@pytest.mark.parametrize("error", [WorkerCrashError("died"), FilmFailedError("damaged")])
def test_withdrawal_that_cannot_be_built_stops_queued_report_and_raises_alert(service, error):
    film = make_scored_film(1, 90)
    service.receive_objects(film)

    with patch.object(service.worker, "write_reports", side_effect=error):
        service.receive_objects(make_rejection_note(film))

    assert collect_reports(service) == []
    assert "tell its recipients" in service.get_summary().alert


def test_queued_report_is_held_from_receipt_of_note_and_never_sent(service):
    film = make_scored_film(1, 90)
    service.receive_objects(film)

    service.store_objects(make_rejection_note(film))
    assert collect_reports(service) == []
    with service.database.transaction() as db:
        assert not any(outbox.is_sendable(db, "pacs", report_id) for report_id in (1, 2))

    service.run_until_idle()
    assert collect_conclusions(service) == ["withdrawn"]


def test_queued_report_is_released_when_note_rejects_film_that_it_does_not_rest_on(service):
    repeat = make_scored_film(1, 10)
    service.receive_objects(make_scored_film(1, 90), repeat)

    service.receive_objects(make_rejection_note(repeat))

    assert service.deliver_reports() == [(1, 1)]


@pytest.mark.parametrize("job", ["analyse_film", "write_reports"])
def test_film_that_is_rejected_during_job_is_not_reported(service, job):
    film = make_scored_film(1, 90)
    run_job = getattr(service.worker, job)

    def reject_and_run_job(argument):
        service.store_objects(make_rejection_note(film))
        return run_job(argument)

    with patch.object(service.worker, job, reject_and_run_job):
        service.receive_objects(film)

    assert query_database(service.database.directory, "SELECT id FROM reports") == []
    assert service.get_summary().outcome == "withdrawn"


def test_revision_names_delivered_report_when_predecessor_was_never_sent(service):
    film = make_scored_film(1, 90)
    service.receive_objects(film)
    (first,) = collect_reports(service)
    service.receive_objects(make_rejection_note(film))

    service.receive_objects(make_scored_film(1, 20))

    (third,) = collect_reports(service)
    assert third.InstanceNumber == 3
    assert list_predecessor_uids(third)[1:] == [first.SOPInstanceUID]


def test_withdrawal_goes_only_to_destinations_that_report_was_queued_for(service):
    service.start([{}, {"name": "positives", "studies": "positive"}])
    films = [make_scored_film(1, 20), make_scored_film(2, 90)]
    service.receive_objects(*films)

    service.start([{}, {"name": "positives", "studies": "positive"}, {"name": "new"}])
    service.receive_objects(*map(make_rejection_note, films))

    assert service.deliver_reports() == [(1, 2), (2, 2)]
    assert service.deliver_reports("positives") == [(2, 2)]
    assert service.deliver_reports("new") == []


@pytest.mark.parametrize("settings", [{"shadow": True}, {"destinations": [{"name": "other"}]}])
@pytest.mark.parametrize(("retake_scores", "expected"), [([], "withdrawn"), ([20], "negative")])
def test_correction_waits_for_recipient_that_is_paused_or_removed(service, film, settings, retake_scores, expected):
    service.start(**settings)

    service.receive_objects(make_rejection_note(film), *(make_scored_film(1, score) for score in retake_scores))

    assert collect_conclusions(service) == [expected]


def test_withdrawal_says_that_retake_was_not_analysed(service, film):
    service.receive_objects(make_rejection_note(film), make_scored_film(1, **FAILING_ATTRIBUTES))

    (withdrawal,) = collect_reports(service)
    assert classify_report(withdrawal) == "withdrawn"
    assert "a frontal film was not analysed: it does not decode" in report_text(withdrawal)


def test_rejection_withdraws_not_analysed_report_and_clears_failure(service):
    service.start([{"not_analysed": "frontal"}])
    film = make_scored_film(1, **FAILING_ATTRIBUTES)
    service.receive_objects(film)
    assert collect_conclusions(service) == ["not analysed"]

    service.receive_objects(make_rejection_note(film))

    assert collect_conclusions(service) == ["withdrawn"]
    service.run_retention(31)
    assert service.spooled_patient_numbers == []


@pytest.mark.parametrize("is_moved", [False, True], ids=["rejected", "moved"])
def test_draft_is_invalidated_when_sr_is_excluded(service, film, is_moved):
    sr = make_text_sr("Small left pleural effusion.", film)
    service.receive_objects(sr)

    service.store_objects(copy_instance(sr, **OTHER_PATIENT) if is_moved else make_rejection_note(sr))
    assert collect_reports(service) == []
    service.run_until_idle()

    (revision,) = collect_reports(service)
    assert "Small left" not in report_text(revision)
    assert "Disregard the previous draft" in report_text(revision)
