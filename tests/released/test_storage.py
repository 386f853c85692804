"""Released names of the state directory, the audit trail and study and dictation statuses."""

import hashlib
from pathlib import Path

from cxrd.storage.database import open_database_exclusive
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.instances import InstanceStatus
from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.queries import study_summary
from tests.support.dictations import make_text_sr
from tests.support.in_process_service import FAILING_ATTRIBUTES, InProcessService, make_scored_film

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "daemon/formats/1"


def test_audit_event_names_are_unchanged():
    assert [event_type.value for event_type in AuditEventType] == [
        "started",
        "started in shadow mode",
        "received",
        "received again",
        "crashed the worker",
        "scored",
        "skipped",
        "failed",
        "matched",
        "reported",
        "withheld",
        "deferred",
        "delivered",
        "parked",
        "retried",
        "dismissed",
        "labelled",
        "removed",
        "excluded",
        "withdrawn",
        "merged",
        "updated",
    ]


def test_instance_status_values_are_unchanged():
    assert [status.value for status in InstanceStatus] == ["queued", "scored", "skipped", "failed"]


def test_documented_dictation_reasons_are_unchanged():
    assert DictationStatus.NO_STUDY.value == "held: no film of its study has come"
    assert DictationStatus.AMBIGUOUS.value == "held: more than one study matches it"
    assert DictationStatus.MATCHED.value == "it has joined its study"
    assert DictationStatus.USED.value == "its study's impression is drafted from these findings"


def test_study_outcomes_and_delivery_states_are_unchanged(tmp_path):
    with open_database_exclusive(tmp_path) as database:
        service = InProcessService(database)
        service.receive_objects(make_scored_film(1))
        service.deliver_reports()
        service.receive_objects(make_scored_film(2))
        service.deliver_reports(state=DeliveryState.DEAD_LETTERED)
        service.receive_objects(
            make_scored_film(3), make_scored_film(4, **FAILING_ATTRIBUTES), make_scored_film(5, ViewPosition="LL")
        )
        service.start(shadow=True)
        service.receive_objects(make_scored_film(6))
        service.store_objects(make_scored_film(7))
        summaries = [service.get_summary(study_id) for study_id in range(1, 8)]

    assert [(summary.outcome, summary.reason) for summary in summaries] == [
        ("delivered", None),
        ("parked", "tid2000 for pacs is parked (no)"),
        ("sending", "tid2000 for pacs is pending"),
        ("failed", "film 4 failed: it does not decode"),
        ("not analysed", "not a frontal view"),
        ("withheld", "shadow mode"),
        ("in progress", "a film waits for analysis"),
    ]
    assert [summary.deliveries[0].state for summary in summaries[:3]] == ["delivered", "parked", "pending"]


def test_audit_details_are_unchanged(tmp_path):
    with open_database_exclusive(tmp_path) as database:
        service = InProcessService(database)
        service.receive_objects(make_scored_film(1, 90))
        service.receive_objects(make_text_sr("Small left pleural effusion.", make_scored_film(1)))
        service.deliver_reports()
        service.run_retention(31)
        with database.transaction() as db:
            events = study_summary.list_study_events(db, 1)

    score_text = "pneumonia 0.900, at or above the threshold of 0.500"
    assert [(event.event_type, event.detail) for event in events] == [
        ("received", None),
        ("scored", score_text),
        ("reported", f"revision 1, from the film alone: {score_text}"),
        ("received", None),
        ("matched", "it has joined its study"),
        ("reported", f"revision 2, from dictation 1: {score_text}"),
        ("matched", "its study's impression is drafted from these findings"),
        ("delivered", "status 0000"),
        ("removed", "keep_days is 30"),
    ]


def test_state_directory_file_names_are_unchanged(tmp_path):
    with open_database_exclusive(tmp_path) as database:
        InProcessService(database).store_objects(make_scored_film(1))

    assert sorted(path.name for path in tmp_path.iterdir()) == ["ledger.sqlite", "lock", "spool"]
    assert len(list(tmp_path.glob(f"spool/{'[0-9a-f]' * 64}.dcm"))) == 1


def test_format_1_fixture_is_unchanged():
    digest = hashlib.sha256()
    for path in [FORMAT_1_DIRECTORY / "ledger.sqlite", *sorted(FORMAT_1_DIRECTORY.glob("spool/*.dcm"))]:
        digest.update(path.name.encode() + path.read_bytes())
    assert digest.hexdigest() == "31642bebc73d81633e8c349bfb2ef570ff860de708bef02e8e2127a5b3db3321"
