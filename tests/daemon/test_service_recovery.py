"""The real daemon under faults: kills, worker crashes and hangs, device errors, stalled destinations, a full disk."""

import socket
import subprocess
from io import BytesIO
from pathlib import Path

import pytest
from pydicom import dcmread, uid

from cxrd.reports import report_text
from tests.daemon.reports.cases import IMPRESSION_CODE, find_content_items
from tests.support.dicom_peers import build_destination, find_free_port, open_association, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.processes import CRASH_ATTRIBUTES, HANG_ATTRIBUTES, has_exited, query_database, wait_until
from tests.support.requirements import require_program

STATUS_OUT_OF_RESOURCES = 0xA700


def send_with_storescu(daemon, directory, *datasets):
    paths = [save_dataset(dataset, directory / str(index)) for index, dataset in enumerate(datasets)]
    command = [require_program("storescu"), "-xi", "-aec", "CXRD", "127.0.0.1", str(daemon.port), *paths]
    subprocess.run(command, check=True)


def get_common_impression(reports):
    (impression,) = {find_content_items(report, IMPRESSION_CODE)[0].TextValue.lower() for report in reports}
    return impression


def test_film_is_delivered_after_kill_and_outage_and_hang_counts_as_crash_only_after_timeout(start_daemon, start_pacs):
    pacs_port = find_free_port()
    destinations = [build_destination(pacs_port)]
    daemon = start_daemon(destinations=destinations, quiet_s=600, film_timeout_s=600)
    with open_association(daemon.port) as association:
        for film in (make_chest_film(1), make_chest_film(2, **HANG_ATTRIBUTES)):
            assert association.send_c_store(film).Status == 0
        daemon.wait_for_log("the worker hangs")
        worker = daemon.worker
        daemon.kill()
    wait_until(lambda: has_exited(worker))

    daemon = start_daemon(destinations=destinations, film_timeout_s=600)
    daemon.wait_for_log(r"connection refused.* \d+ s")
    daemon.wait_for_log("the worker hangs")
    assert daemon.stop() == 0
    sql = "SELECT status, crash_count FROM instances ORDER BY id"
    assert query_database(daemon.state_directory, sql) == [("scored", 0), ("queued", 0)]

    pacs = start_pacs(port=pacs_port)
    daemon = start_daemon(destinations=destinations, film_timeout_s=0.2)
    daemon.wait_for_log("delivered", 2)
    assert len(pacs.attempts) == 2
    daemon.wait_for_log("the worker gave no answer in 0.2 s on film 2", 2)


def test_acknowledged_sr_survives_kill_and_new_findings_revise_until_final_report(start_daemon, pacs, tmp_path):
    film, sent_directory = make_chest_film(), tmp_path / "sent"
    settings = {"destinations": [build_destination(pacs.port)], "watch": [{"path": "in", "settle_s": 0.1}]}
    (tmp_path / "in").mkdir()

    killed_daemon = start_daemon(**settings)
    first_sr = make_text_sr("Small left pleural effusion.", film, impression="Right rib fracture.")
    send_with_storescu(killed_daemon, sent_directory, first_sr)
    killed_daemon.kill()
    daemon = start_daemon(**settings)
    send_with_storescu(daemon, sent_directory, film)
    first_reports = pacs.wait_for_reports(2)
    impression = get_common_impression(first_reports)
    assert "left pleural effusion" in impression
    assert "rib fracture" in impression

    second_sr = make_text_sr("Large right pneumothorax.", film, ContentTime="10", StudyInstanceUID=uid.generate_uid())
    save_dataset(second_sr, tmp_path / "in/report")
    revised_reports = pacs.wait_for_reports(4)[2:]
    impression = get_common_impression(revised_reports)
    assert "right pneumothorax" in impression
    assert "effusion" not in impression
    predecessors = str([str(report.PredecessorDocumentsSequence[0]) for report in revised_reports])
    assert all(report.SOPInstanceUID in predecessors for report in first_reports)
    for report in revised_reports:
        assert second_sr.SOPInstanceUID in str(report.CurrentRequestedProcedureEvidenceSequence[1])

    final_sr = make_text_sr("Left rib fracture.", film, final=True)
    other_patient_sr = make_text_sr("Clear.", film, PatientID="OTHER")
    send_with_storescu(daemon, sent_directory, *revised_reports, final_sr, other_patient_sr)
    daemon.wait_for_log("own output", 2)
    daemon.wait_for_log("dictation 5 of study 1: a final report")
    daemon.wait_for_log("WARNING dictation 6: held")
    sql = "SELECT state, revision FROM studies"
    wait_until(lambda: query_database(daemon.state_directory, sql) == [("up_to_date", 2)])
    log = (killed_daemon.log + daemon.log).lower()
    assert [text for text in ("effusion", "pneumothorax", "fracture", "phantom", "acc000000") if text in log] == []


def test_crashing_film_and_stalled_destination_delay_neither_other_work_nor_shutdown(start_daemon, pacs, cleanup):
    stalled_server = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    destinations = [
        build_destination(stalled_server.getsockname()[1], "stalled", timeout_s=600),
        build_destination(pacs.port, reports=["tid2000"]),
    ]
    daemon = start_daemon(destinations=destinations)
    send_instances(daemon.port, make_chest_film(1, **CRASH_ATTRIBUTES), make_chest_film(2))

    daemon.wait_for_log("film 1 failed")
    assert query_database(daemon.state_directory, "SELECT status, reason FROM instances ORDER BY id") == [
        ("failed", "set aside after 3 tries: the worker died (Segmentation fault)"),
        ("scored", None),
    ]
    reports = pacs.wait_for_reports(2)
    assert [report.SOPClassUID for report in reports] == [uid.BasicTextSRStorage] * 2
    outcomes = [(report.PatientID, "Not analysed" in report_text(report)) for report in reports]
    assert sorted(outcomes) == [("PHANTOM0001", True), ("PHANTOM0002", False)]

    with open_association(daemon.port):
        assert daemon.stop() == 0
    sql = "SELECT data FROM outbox JOIN reports ON id = report_id WHERE destination = 'stalled'"
    stalled_reports = [dcmread(BytesIO(data)) for (data,) in query_database(daemon.state_directory, sql)]
    stalled_outcomes = [(report.PatientID, "Not analysed" in report_text(report)) for report in stalled_reports]
    assert sorted(stalled_outcomes) == sorted(outcomes * 2)


def test_film_stays_queued_after_device_error_and_death_of_idle_worker(start_daemon, pacs):
    daemon = start_daemon(destinations=[build_destination(pacs.port)])
    port, worker = daemon.port, daemon.worker
    worker.kill()
    wait_until(lambda: has_exited(worker))
    daemon.device_fault_path.touch()

    send_instances(port, make_chest_film())
    assert daemon.wait_for_log(r"the device is broken; \D+ (\d) s", 2) == ["1", "2"]
    daemon.device_fault_path.unlink()

    pacs.wait_for_reports(2)
    assert query_database(daemon.state_directory, "SELECT status, crash_count FROM instances") == [("scored", 0)]


def test_full_disk_returns_a700_until_space_is_freed(start_daemon, pacs, tmp_path):
    (tmp_path / "state").mkdir()
    mount_script = 'mount -t tmpfs -o size=4m none state && exec "$@"'
    wrapper = [require_program("unshare"), "-rm", "sh", "-c", mount_script, "sh"]
    if subprocess.run([*wrapper, "true"], cwd=tmp_path, check=False).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    daemon = start_daemon(destinations=[build_destination(pacs.port)], min_free_mb=0, wrapper=wrapper)
    port, film = daemon.port, make_chest_film()
    filler_path = Path(f"/proc/{daemon.process.pid}/cwd/state/filler")

    with open_association(port) as association, filler_path.open("wb", buffering=0) as filler:
        filler.write(bytes(8 << 20))
        assert association.send_c_store(film).Status == STATUS_OUT_OF_RESOURCES
        filler.truncate(0)
        assert association.send_c_store(film).Status == 0
    assert len(pacs.wait_for_reports(2)) == 2
