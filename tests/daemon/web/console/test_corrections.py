"""Withdrawals, moved films and studies that are too old, as the console shows them."""

import copy
import re
from io import BytesIO

import pytest
from pydicom import dcmread

from cxrd.reports import report_text
from cxrd.storage.database import outbox
from tests.support.in_process_service import make_scored_film

STUDY_PATH = "/console/studies/1"


def test_withdrawal_reaches_destination_and_replaces_result_on_every_page(service, console):
    service.receive_objects(make_scored_film(1, score=90))
    service.deliver_reports()
    assert "Withdraw the result" in console.get_text(STUDY_PATH)

    console.post(f"{STUDY_PATH}/withdraw", data={"reason": "Wrong <b>order</b>"}).raise_for_status()
    assert console.notification_count == 1
    service.run_until_idle()

    with service.database.transaction() as db:
        (entry,) = outbox.list_pending(db, "pacs", 9, high_priority=True)
    assert "Reason: Wrong <b>order</b>." in report_text(dcmread(BytesIO(entry.report.data)))
    assert console.list_worklist_rows() == [("Withdrawn", 1)]
    page_text = console.get_text(STUDY_PATH)
    for expected_text in ("Disregard this study's earlier reports. Reason: Wrong <b>order</b>.", "by ann at 192.0.2.7"):
        assert expected_text in page_text
    for obsolete_text in ("Pneumonia: present", "Agree:", "Draft impression", "Withdraw the result"):
        assert obsolete_text not in page_text
    assert "This study's result has been withdrawn" in console.get_text(f"{STUDY_PATH}/revisions/1")
    assert "must be disregarded" in console.get_text(f"{STUDY_PATH}/revisions/2")


@pytest.mark.parametrize(("study_id", "reason"), [(1, ""), (1, "  "), (1, "x" * 201), (2, "No such study")])
def test_invalid_withdrawal_changes_nothing(service, console, study_id, reason):
    service.receive_objects(make_scored_film(1, score=90))
    response = console.post(f"/console/studies/{study_id}/withdraw", data={"reason": reason})
    assert response.status_code == 400
    assert "Nothing was withdrawn" in response.text
    service.run_until_idle()
    assert console.list_worklist_rows() == [("Pneumonia: present", 1)]


def test_moved_study_is_a_problem_until_seen_and_does_not_show_film(service, console):
    film = make_scored_film(1, score=90)
    service.receive_objects(film)
    service.deliver_reports()
    moved_film = copy.deepcopy(film)
    moved_film.update({"PatientID": "PHANTOM0002", "PatientName": "Other^Patient", "AccessionNumber": "ACC000002"})
    service.receive_objects(moved_film)
    service.deliver_reports()

    assert console.list_worklist_rows() == [("Pneumonia: present", 2), ("Withdrawn", 1)]
    assert "A correction needs attention in 1 study." in console.get_text("/")
    assert "moved to another patient" in console.get_text("/console/health")
    page = console.get(STUDY_PATH).text
    assert "Mark as seen" in page
    assert "<img" not in page
    assert "Other" not in page

    assert "Mark as seen" not in console.post(f"{STUDY_PATH}/seen").text
    assert "needs attention" not in console.get_text("/")
    assert "Nothing needs attention" in console.get_text("/console/health")
    assert console.list_worklist_rows() == [("Pneumonia: present", 2), ("Withdrawn", 1)]


def test_forwarded_prior_is_shown_as_too_old(service, console):
    service.start(max_study_age_days=7)
    service.receive_objects(make_scored_film(1, score=90, StudyDate="20110304"))
    assert console.list_worklist_rows() == [("Too old", 1)]
    page_text = console.get_text(STUDY_PATH)
    assert "Too old" in page_text
    assert "2011-03-04" in page_text
    assert "Withdraw" not in page_text


def test_derived_companion_and_replaced_copy_are_shown_as_not_counting(service, console):
    film = make_scored_film(1, score=20, ImageType=["ORIGINAL", "PRIMARY"])
    service.receive_objects(film, make_scored_film(1, score=90, ImageType=["DERIVED", "SECONDARY"]))
    film.PatientName = "Corrected^Name"
    service.receive_objects(film)

    assert re.search("Corrected, Name .* Pneumonia: absent AI result", console.get_text(STUDY_PATH))
    assert "A later copy has replaced this film" in console.get_text(f"{STUDY_PATH}?film=1")
    assert "This is a derived image" in console.get_text(f"{STUDY_PATH}?film=2")
