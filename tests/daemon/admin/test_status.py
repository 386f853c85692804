"""`cxrd status` and `cxrd audit`."""

import json
import os

import pytest

from cxrd.pipeline.recovery import record_loading
from cxrd.storage.queries.study_summary import list_blocked_study_ids
from cxrd_models.bundle.reader import Bundle
from tests.support.dicom_peers import build_destination, find_free_port, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.in_process_service import make_scored_film
from tests.support.processes import format_toml, query_database, wait_until


def test_status_and_audit_give_full_history_of_an_accession_number(start_daemon, pacs, cli, tiny_bundle):
    bundle_id = Bundle(tiny_bundle).provenance.bundle_id
    film = make_chest_film(7)
    lateral_film = make_chest_film(7, ViewPosition="LL", StudyInstanceUID=film.StudyInstanceUID)
    daemon = start_daemon(destinations=[build_destination(pacs.port)])
    send_instances(daemon.port, make_text_sr("Small left pleural effusion.", film), calling="RIS")
    daemon.wait_for_log("held")
    send_instances(daemon.port, film, lateral_film, make_chest_film(8))
    daemon.wait_for_log("delivered", count=4)

    output = cli.run("status", "acc000007")
    for expected_text in [
        "Study 1: accession number ACC000007, patient ID PHANTOM0007\nOutcome: delivered\n",
        "dictation 1 received from RIS at 127.0.0.1",
        "dictation 1: held: no film of its study has come",
        "film 1 received from MODALITY at 127.0.0.1",
        f"film 1 scored by bundle {bundle_id[:12]}: pneumonia 0.",
        "film 2 skipped",
        "revision 1, from dictation 1",
        f"report 1 (tid1500) delivered to pacs at PACS@127.0.0.1:{pacs.port}: status 0000",
    ]:
        assert expected_text in output
    assert "film 3" not in output
    assert "no film or dictation that matches was ever stored" in cli.get_error("status", "ACC00000")

    (study,) = cli.get_json_status("--patient", "PHANTOM0007")["studies"]
    assert "effusion" in study["impression"]
    delivered_uids = {event["sop_instance_uid"] for event in study["history"] if event["event"] == "delivered"}
    assert delivered_uids == {report.SOPInstanceUID for report in pacs.stored if report.PatientID == "PHANTOM0007"}

    status = cli.get_json_status()
    assert status["daemon"]["running"] is True
    assert status["daemon"]["bundle_id"] == bundle_id
    assert status["problems"] == []
    assert status["destinations"]["pacs"]["delivered"] == 4
    assert len(status["studies"]) == 2

    audit_output = cli.run("audit")
    audit_events = [json.loads(line) for line in audit_output.splitlines()]
    study_event_ids = {event["id"] for event in study["history"]}
    assert [event for event in audit_events if event["id"] in study_event_ids] == study["history"]
    assert audit_events[0]["event"] == "started"
    assert "Phantom^" not in audit_output
    assert "effusion" not in audit_output
    assert cli.run("audit", "--since", "2999-01-01") == ""

    daemon.kill()
    assert "cxrd is not running" in cli.run("status")


def test_status_shows_starting_while_daemon_loads_bundle(service, cli):
    record_loading(service.database, service.spool)
    assert cli.run("status").startswith("cxrd is starting")


def test_status_lists_failed_file_until_directory_is_unwatched(start_daemon, cli, tmp_path):
    os.truncate(save_dataset(make_chest_film(), tmp_path / "in/truncated"), 400)
    daemon = start_daemon(watch=[{"path": "in", "settle_s": 0.1, "incomplete_s": 0.1}])
    wait_until(lambda: daemon.port and query_database(daemon.state_directory, "SELECT 1 FROM input_files"))
    assert "in/truncated" in cli.run("status", "--troubled")
    (failed_file,) = cli.get_json_status()["unread"]
    assert list(failed_file) == ["path", "reason"]

    assert daemon.stop() == 0
    assert start_daemon().port
    assert cli.get_json_status()["problems"] == []


def test_status_lists_component_errors_until_resolved_and_retry_ends_backoff(start_daemon, start_pacs, cli, tmp_path):
    def count_component_errors():
        return len(query_database(daemon.state_directory, "SELECT component FROM component_errors"))

    pacs_port = find_free_port()
    daemon = start_daemon(
        destinations=[build_destination(pacs_port, max_retry_s=3600)],
        watch=[{"path": "in", "rescan_s": 0.1, "settle_s": 0.1}],
        max_queue=1,
    )
    send_instances(daemon.port, make_chest_film(1))
    daemon.wait_for_log("reported")
    daemon.device_fault_path.touch()
    assert send_instances(daemon.port, make_chest_film(2), make_chest_film(3)) == [0, 0xA700]
    wait_until(lambda: count_component_errors() == 3)  # the device, the destination and the watched directory

    output = cli.run("status", "ACC000002")
    for expected_text in (
        "a film waits for analysis",
        "the device is broken",
        "destination pacs, since",
        "is unavailable",
        "max_queue",
    ):
        assert expected_text in output

    daemon.device_fault_path.unlink()
    (tmp_path / "in").mkdir()
    pacs = start_pacs(port=pacs_port)
    cli.run("retry")
    pacs.wait_for_reports(4)
    assert send_instances(daemon.port, make_chest_film(3)) == [0]
    wait_until(lambda: count_component_errors() == 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_status_prints_control_characters_and_markup_as_text(service, cli):
    film = make_scored_film(1, AccessionNumber="[red]A\x1b]0;x\x07", PatientID="[/oops]:smile:")
    service.receive_objects(film, sender="[b]")
    output = cli.run("status") + cli.run("status", "--study", 1)
    assert output.count(r"[red]A\x1b]0;x\x07") == 2
    assert output.count("[/oops]:smile:") == 2
    assert output.count("from [b] at") == 1


def test_commands_fail_when_database_is_absent_or_has_newer_format(cli, tmp_path):
    (tmp_path / "cxrd.toml").write_text(format_toml({"bundle": "b", "state_dir": "state"}))
    assert "has no database yet; start `cxrd serve`" in cli.get_error("status")

    (tmp_path / "state").mkdir()
    query_database(tmp_path / "state", "PRAGMA user_version = 99")
    assert "has format 99, newer than this cxrd's 3; upgrade cxrd" in cli.get_error("retry")


def test_blocked_studies_are_limited_by_study_and_not_by_report(service):
    for number in range(1, 5):
        service.receive_objects(make_scored_film(number))
    with service.database.transaction() as db:
        db.execute(
            "UPDATE outbox SET state = 'dead_lettered' WHERE report_id IN (SELECT id FROM reports WHERE study_id < 4)"
        )
        db.execute("""INSERT INTO outbox (destination, report_id, state, enqueued_at, high_priority)
                      SELECT 'other', report_id, state, 0, 0 FROM outbox WHERE report_id = (
                          SELECT max(id) FROM reports WHERE study_id = 3)""")
        assert list_blocked_study_ids(db, 2) == [3, 2]
