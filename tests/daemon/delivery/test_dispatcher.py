"""Retries, backoff and ordering in the dispatcher, with a DICOM destination."""

import pytest
from pydicom import uid

from cxrd.delivery.dicom import storage_scu
from cxrd.delivery.dicom.storage_scu import classify_status
from cxrd.reports import SR_KINDS
from cxrd.storage.database import outbox
from tests.support.dicom_peers import ABORT, find_free_port
from tests.support.processes import query_database

pytestmark = pytest.mark.slow


def list_stored_uids(pacs):
    return [dataset.SOPInstanceUID for dataset in pacs.stored]


@pytest.mark.parametrize(
    ("statuses", "attempt_count", "expected_state"),
    [
        *[([status], 1, "delivered") for status in (0x0000, 0xB000, 0xB006, 0xB007, 0x0111)],
        ([0xA700, 0xA7FF, 0x0110, ABORT], 5, "delivered"),
        ([0xA700, 0xA700, 0xC000, 0xC211], 5, "delivered"),
        ([0xC000] * 3, 3, "dead_lettered"),
        *[([status], 1, "dead_lettered") for status in (0xA900, 0x0122, 0x0124)],
    ],
)
def test_status_determines_state_and_each_attempt_sends_same_bytes(
    harness, start_pacs, statuses, attempt_count, expected_state
):
    pacs = start_pacs(answers=statuses)
    harness.enqueue_revision()

    delays_s = harness.run_dispatcher(pacs.port)

    assert delays_s == [1, 2, 4, 8][: attempt_count - 1]
    assert pacs.attempts == [pacs.attempts[0]] * attempt_count
    assert harness.list_states() == [expected_state]


def test_unavailable_destination_backs_off_without_dead_lettering(harness):
    harness.enqueue_revision()
    assert harness.run_dispatcher(find_free_port(), max_delay_count=8) == [1, 2, 4, 8, 16, 32, 60, 60]
    assert harness.list_states() == ["pending"]


def test_unsupported_sop_class_is_dead_lettered_until_restart(harness, start_pacs, database, caplog):
    text_only_pacs = start_pacs(sop_classes=[uid.BasicTextSRStorage])
    measurement_uid, text_uid = harness.enqueue_revision(kinds=SR_KINDS)
    harness.run_dispatcher(text_only_pacs.port)
    (other_study_uid,) = harness.enqueue_revision("another study")
    harness.run_dispatcher(text_only_pacs.port)
    assert list_stored_uids(text_only_pacs) == [text_uid]
    assert harness.list_states() == ["dead_lettered", "delivered", "dead_lettered"]
    assert "it does not accept Comprehensive SR Storage" in caplog.text

    with database.transaction() as db:
        assert outbox.reschedule_undelivered(db) == {"pacs": 2}
    reconfigured_pacs = start_pacs()
    harness.run_dispatcher(reconfigured_pacs.port)
    assert list_stored_uids(reconfigured_pacs) == [measurement_uid, other_study_uid]


def test_report_that_is_superseded_while_its_batch_is_being_sent_is_not_sent(harness, pacs, monkeypatch):
    (other_study_uid,) = harness.enqueue_revision("another study")
    harness.enqueue_revision()
    revision_uids = []

    def revise_during_first_send(status):
        if not revision_uids:
            revision_uids.extend(harness.enqueue_revision())
        return classify_status(status)

    monkeypatch.setattr(storage_scu, "classify_status", revise_during_first_send)
    harness.run_dispatcher(pacs.port)

    assert list_stored_uids(pacs) == [other_study_uid, *revision_uids]
    assert harness.list_states() == ["delivered", "superseded", "delivered"]


@pytest.mark.parametrize("is_dead_lettered_before_revision", [True, False])
def test_dead_lettered_report_is_superseded_by_revision_even_without_response(
    harness, start_pacs, database, is_dead_lettered_before_revision
):
    pacs = start_pacs(answers=[0xA900, ABORT])
    harness.enqueue_revision()
    if is_dead_lettered_before_revision:
        harness.run_dispatcher(pacs.port)
    (revision_uid,) = harness.enqueue_revision()
    harness.run_dispatcher(pacs.port, max_delay_count=1)

    with database.transaction() as db:
        outbox.reschedule_undelivered(db)
    harness.run_dispatcher(pacs.port)

    assert list_stored_uids(pacs) == [revision_uid]
    assert harness.list_states() == ["superseded", "delivered"]


def test_high_priority_report_precedes_backlog(harness, pacs):
    backlog_uids = [harness.enqueue_revision(f"old {index}", high_priority=False)[0] for index in range(12)]
    (revision_uid,) = harness.enqueue_revision("old 11")
    (new_study_uid,) = harness.enqueue_revision("new")
    harness.run_dispatcher(pacs.port)
    assert list_stored_uids(pacs) == [revision_uid, new_study_uid, *backlog_uids[:11]]


def test_repeatedly_failing_report_does_not_starve_backlog(harness, start_pacs, clock):
    pacs = start_pacs(answers=[0x0110] * 8)
    dispatcher = harness.create_dispatcher(pacs.port)
    harness.enqueue_revision("failing")
    while pacs.answers:
        clock.now += dispatcher.dispatch_due_reports()

    backlog_uids = harness.enqueue_revision("old", high_priority=False)
    assert dispatcher.dispatch_due_reports() == 1
    clock.now += 60  # the failing report is now due too
    pacs.answers += [0, 0x0110]
    dispatcher.dispatch_due_reports()
    assert list_stored_uids(pacs) == backlog_uids


def test_large_reports_are_loaded_in_small_batches(harness, pacs, database, monkeypatch):
    monkeypatch.setattr(outbox, "_MAX_LOADED_BYTES", 200_000)
    report_uids = [harness.enqueue_revision(f"study {index}")[0] for index in range(5)]
    with database.transaction() as db:
        assert len(outbox.list_pending(db, "pacs", 50, high_priority=True)) == 2
    harness.run_dispatcher(pacs.port)
    assert list_stored_uids(pacs) == report_uids


def test_audit_trail_records_only_changes_of_status(harness, start_pacs, database):
    pacs = start_pacs(answers=[0xA700] * 5 + [0x0110])
    harness.enqueue_revision()
    harness.run_dispatcher(pacs.port)
    assert query_database(database.directory, "SELECT event_type, detail FROM audit_events WHERE report_id") == [
        ("deferred", "status A700"),
        ("deferred", "status 0110"),
        ("delivered", "status 0000"),
    ]
