"""The real daemon between a modality and a PACS: results, revisions, privacy and start-up errors."""

import copy
import json
import os
import shutil
import subprocess
import time
from contextlib import closing
from io import BytesIO
from pathlib import Path
from unittest.mock import Mock

import pytest
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file

from cxrd import service
from cxrd.intake.dicom import listener
from cxrd_models.bundle.reader import Bundle
from tests.support.batch import save_image_file
from tests.support.dicom_peers import SR_SOP_CLASSES, Pacs, build_destination, open_association, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.in_process_cli import run_cxrd
from tests.support.orthanc import Orthanc, isolate_network
from tests.support.processes import Daemon, format_toml, has_exited, query_database, wait_until
from tests.support.requirements import require_program, skip_or_fail

OLDEST_STUDY_TIMESTAMP = 1_600_000_000  # in 2020


@pytest.fixture(scope="module")
def shared_pacs():
    with closing(Pacs()) as pacs:
        yield pacs


@pytest.fixture(scope="module")
def shared_daemon(other_bundle, shared_pacs, tmp_path_factory):
    """One daemon for the tests that do not restart it. Each uses its own Study Instance UID."""
    destinations = [build_destination(shared_pacs.port)]
    settings = {"quiet_s": 600, "max_study_age_days": (time.time() - OLDEST_STUDY_TIMESTAMP) / 86400}
    daemon = Daemon(tmp_path_factory.mktemp("shared"), other_bundle, destinations=destinations, **settings)
    try:
        assert daemon.port
        yield daemon
    finally:
        daemon.kill()


def wait_for_study_reports(pacs, film, count):
    def list_reports():
        reports = [report for report in pacs.stored if report.StudyInstanceUID == film.StudyInstanceUID]
        return reports if len(reports) >= count else None

    return wait_until(list_reports)


def query_study_instances(daemon, film, columns, join=""):
    """Select `columns` for each instance that has the Study Instance UID of `film`."""
    sql = f"SELECT {columns} FROM instances {join} WHERE study_instance_uid = '{film.StudyInstanceUID}' ORDER BY 1"
    return query_database(daemon.state_directory, sql)


def list_deciding_instance_uids(daemon, film):
    """Return the SOP Instance UID of the film behind each revision of the study of `film`, in order."""
    join = "JOIN reports ON instances.id = instance_id AND kind = 'tid1500'"
    rows = query_study_instances(daemon, film, "reports.id, instances.sop_instance_uid", join)
    return [sop_instance_uid for _, sop_instance_uid in rows]


def get_first_impression(daemon):
    sql = "SELECT json_extract(analysis, '$.draft.impression') FROM instances ORDER BY id LIMIT 1"
    ((impression,),) = query_database(daemon.state_directory, sql)
    return impression


def get_predecessor_uid(report):
    series = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    return series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID


def read_memory_map(pid):
    return Path(f"/proc/{pid}/maps").read_text()


def test_film_gets_two_reports_from_isolated_worker_and_state_is_private(shared_daemon, shared_pacs, other_bundle):
    daemon, film = shared_daemon, make_chest_film()
    assert Bundle(other_bundle).provenance.bundle_id in daemon.log
    assert send_instances(daemon.port, film) == [0]

    reports = wait_for_study_reports(shared_pacs, film, 2)
    assert {report.SOPClassUID for report in reports} == set(SR_SOP_CLASSES)
    identifiers = {(report.PatientID, report.StudyInstanceUID) for report in reports}
    assert identifiers == {(film.PatientID, film.StudyInstanceUID)}
    state_paths = [daemon.state_directory, *daemon.state_directory.rglob("*")]
    assert [path for path in state_paths if path.stat().st_mode & 0o077] == []

    worker = daemon.worker
    assert "onnxruntime" not in read_memory_map(daemon.process.pid)
    assert "onnxruntime" in read_memory_map(worker.pid)
    assert worker.nice() == min(os.nice(0) + 10, 19)
    assert os.getsid(worker.pid) == os.getsid(0)
    assert os.getpgid(worker.pid) != os.getpgid(daemon.process.pid)  # Ctrl-C signals the daemon's group


def test_highest_score_decides_and_only_changed_result_creates_revision(shared_daemon, shared_pacs, study_films):
    low_film, middle_film, high_film = study_films
    second_low_film = copy.deepcopy(low_film)
    second_low_film.SOPInstanceUID = uid.generate_uid()
    daemon = shared_daemon

    with open_association(daemon.port) as association:
        for film in (low_film, middle_film):
            association.send_c_store(film)
            instance_id, *_ = query_study_instances(daemon, film, "id")[-1]
            daemon.wait_for_log(f"film {instance_id} scored")
    first_reports = wait_for_study_reports(shared_pacs, low_film, 2)
    assert send_instances(daemon.port, second_low_film, middle_film, high_film) == [0, 0, 0]
    wait_until(
        lambda: query_database(daemon.state_directory, "SELECT DISTINCT state FROM studies") == [("up_to_date",)]
    )
    assert list_deciding_instance_uids(daemon, low_film) == [middle_film.SOPInstanceUID]
    send_instances(daemon.port, make_text_sr("Small left pleural effusion.", high_film))
    revised_reports = wait_for_study_reports(shared_pacs, low_film, 4)[2:]

    assert list_deciding_instance_uids(daemon, low_film) == [middle_film.SOPInstanceUID, high_film.SOPInstanceUID]
    assert set(map(get_predecessor_uid, revised_reports)) == {report.SOPInstanceUID for report in first_reports}
    assert len({report.SOPInstanceUID for report in first_reports + revised_reports}) == 4


def test_reused_uids_keep_both_patients_and_own_reports_are_skipped(shared_daemon, shared_pacs):
    first_film = make_chest_film(1)
    second_film = make_chest_film(
        2, SOPInstanceUID=first_film.SOPInstanceUID, StudyInstanceUID=first_film.StudyInstanceUID
    )
    ct_image = make_chest_film(3, SOPClassUID=uid.CTImageStorage, StudyInstanceUID=first_film.StudyInstanceUID)
    daemon = shared_daemon

    assert send_instances(daemon.port, first_film, second_film, first_film) == [0, 0, 0]
    reports = wait_for_study_reports(shared_pacs, first_film, 4)
    assert sorted(report.PatientID for report in reports) == [first_film.PatientID] * 2 + [second_film.PatientID] * 2
    (first_id,), (second_id,) = query_study_instances(daemon, first_film, "id")
    daemon.wait_for_log(f"film {second_id} has the SOP Instance UID of film {first_id}")

    assert send_instances(daemon.port, reports[0], ct_image) == [0, 0]
    daemon.wait_for_log(r"dictation \d+: cxrd's own output")
    daemon.wait_for_log(f"film {second_id + 1} skipped")
    _, statuses, reasons = zip(*query_study_instances(daemon, first_film, "id, status, reason"), strict=True)
    assert statuses == ("scored", "scored", "skipped")
    assert "CT Image Storage" in reasons[2]
    assert len(list_deciding_instance_uids(daemon, first_film)) == 2


def test_study_older_than_max_study_age_days_is_not_reported(shared_daemon):
    prior_film = make_chest_film(4, StudyDate="20110304")
    assert send_instances(shared_daemon.port, prior_film) == [0]
    sql = (
        f"SELECT is_too_old, revision FROM studies WHERE patient_id = '{prior_film.PatientID}' AND state = 'up_to_date'"
    )
    assert wait_until(lambda: query_database(shared_daemon.state_directory, sql)) == [(1, 0)]


def test_startup_error_of_worker_exits_with_one_line(start_daemon, tiny_bundle, tmp_path):
    incomplete_bundle = tmp_path / "incomplete"
    incomplete_bundle.mkdir()
    shutil.copy(tiny_bundle / "manifest.json", incomplete_bundle)
    daemon = start_daemon(bundle=incomplete_bundle)

    assert daemon.wait() == 1
    (line,) = daemon.log.splitlines()
    assert "lacks" in line


def test_startup_error_before_loading_exits_with_one_line(shared_daemon, tiny_bundle, tmp_path, monkeypatch, caplog):
    def get_startup_error(**settings):
        settings = {"bundle": tiny_bundle, "state_dir": "state", "listener": {"port": 0}} | settings
        (tmp_path / "cxrd.toml").write_text(format_toml(settings))
        result = run_cxrd(tmp_path, "serve", "--config", "cxrd.toml")
        assert (result.exit_code, caplog.text) == (1, "")
        (line,) = result.error.splitlines()
        return line

    caplog.set_level("INFO", "cxrd")
    for name in ("start_logging", "register_stop_handlers", "ctypes"):  # they would change the test's process
        monkeypatch.setattr(service, name, Mock())
    monkeypatch.setattr(listener, "patch_dataset_files", Mock())
    port = shared_daemon.port

    assert "is not a bundle" in get_startup_error(bundle="absent")
    assert "another cxrd is using" in get_startup_error(state_dir=shared_daemon.state_directory)
    assert f"cannot listen on 127.0.0.1:{port}" in get_startup_error(listener={"port": port})
    monkeypatch.setenv("CXRD_LOG_LEVEL", "LOUD")
    assert "CXRD_LOG_LEVEL=LOUD" in get_startup_error()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_watched_files_are_reported_once_and_logs_hold_no_patient_data(start_daemon, pacs, tmp_path):
    watched_directory = tmp_path / "in"
    private_attributes = {
        "PatientName": "SECRET NAME",
        "PatientID": "SECRET-ID",
        "AccessionNumber": "SECRET-ACC",
        "PatientBirthDate": "SECRET",
        "PatientSex": "SECRET",
        "SeriesDescription": "SECRET",
    }
    film = make_chest_film(**private_attributes)
    original_bytes = save_dataset(film, watched_directory / "SECRET.dcm").read_bytes()
    (watched_directory / "SECRET.txt").write_text("not a film")
    (watched_directory / "SECRET-link").symlink_to("SECRET-absent")
    save_image_file(watched_directory / "SECRET.png")
    settings = {"destinations": [build_destination(pacs.port)], "watch": [{"path": "in", "settle_s": 0.1}]}

    first_daemon = start_daemon(**settings)
    reports = pacs.wait_for_reports(2)
    first_daemon.wait_for_log("skipped: a PNG or JPEG has no patient identity")
    first_daemon.wait_for_log("delivered", 2)
    lateral_film = make_chest_film(1, ViewPosition="LL", **private_attributes)
    assert send_instances(first_daemon.port, film, lateral_film) == [0, 0]
    first_daemon.wait_for_log("film 1 of study 1 received again")
    first_daemon.wait_for_log("film 2 skipped")
    worker = first_daemon.worker
    assert first_daemon.stop() == 0
    assert has_exited(worker)

    second_daemon = start_daemon(**settings)
    assert second_daemon.port
    save_dataset(make_chest_film(2), watched_directory / "new" / "SECRET")
    assert [report.PatientID for report in pacs.wait_for_reports(4)[2:]] == ["PHANTOM0002"] * 2
    assert (watched_directory / "SECRET.dcm").read_bytes() == original_bytes
    impression = get_first_impression(second_daemon)
    assert impression in [element.value for element in reports[0].iterall()]
    assert [text for text in ("SECRET", "PHANTOM", impression) if text in first_daemon.log + second_daemon.log] == []


def test_film_from_storescu_is_reported_to_orthanc(start_daemon, starter_bundle, tmp_path):
    film_path = get_testdata_file("RG1_UNCR.dcm", download=False) or skip_or_fail("pydicom-data is not installed")
    with isolate_network(), closing(Orthanc(tmp_path / "orthanc")) as orthanc:
        daemon = start_daemon(bundle=starter_bundle, destinations=[build_destination(orthanc.port)])
        orthanc.wait_until_ready()
        command = [require_program("storescu"), "-aec", "CXRD", "127.0.0.1", str(daemon.port), film_path]
        subprocess.run(command, check=True)
        daemon.wait_for_log("delivered: status 0000", 2)
        orthanc_ids = json.loads(orthanc.get_resource("/instances"))
        reports = [dcmread(BytesIO(orthanc.get_resource(f"/instances/{name}/file"))) for name in orthanc_ids]

    film = dcmread(film_path)
    impression = get_first_impression(daemon)
    assert sorted(report.SOPClassUID for report in reports) == sorted(SR_SOP_CLASSES)
    for report in reports:
        assert (report.PatientID, report.StudyInstanceUID) == (film.PatientID, film.StudyInstanceUID)
        assert report.VerificationFlag == "UNVERIFIED"
        assert impression in [element.value for element in report.iterall() if element.keyword == "TextValue"]
