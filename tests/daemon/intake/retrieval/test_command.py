"""`cxrd retrieve` against a scriptable archive."""

import signal
import stat
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from pydicom import dcmread

from cxrd.config import Config
from cxrd.doctor.archives import check_archive
from cxrd.doctor.check import run_check
from cxrd.intake.directory.scanner import DirectoryScanner
from cxrd.intake.retrieval import study_fetcher
from cxrd.intake.retrieval.journal import Journal
from tests.support import archives
from tests.support.archives import FIND_MODEL, MOVE_MODEL, list_uids, make_study_film
from tests.support.certificates import CertificateAuthority
from tests.support.corrections import make_rejection_note
from tests.support.dicom_peers import find_free_port, send_instances
from tests.support.dictations import make_text_sr
from tests.support.processes import TIMEOUT_S, Command, format_toml
from tests.support.storage_scp import run_storage_scp

FIRST_FILM, SECOND_FILM = make_study_film(1), make_study_film(2, StudyTime="120000")
REPORT = make_text_sr("Clear lungs.", SECOND_FILM)
SIX_MAY = ("--since", "2024-05-06", "--until", "2024-05-06")


def build_archive(port, **settings):
    """Return an archive's table. One connection keeps the order of the requests fixed."""
    return archives.build_archive(port, **{"max_connections": 1} | settings)


def list_requested_studies(archive):
    return [identifier.StudyInstanceUID for identifier in archive.requests]


def test_second_run_fetches_only_changed_or_damaged_studies(retrieve, start_archive, tmp_path):
    archive = start_archive(FIRST_FILM, SECOND_FILM)
    table = build_archive(archive.port)
    retrieve(table)
    retrieve(table)
    assert list_requested_studies(archive) == ["1.2.1", "1.2.2"]

    archive.datasets.append(REPORT)
    film_path = tmp_path / "out" / "1.2.1" / f"{FIRST_FILM.SOPInstanceUID}.dcm"
    film_path.write_bytes(film_path.read_bytes()[:-2])  # as after a power failure

    assert retrieve(table) == (0, "", list_uids(FIRST_FILM, SECOND_FILM, REPORT), [])
    assert dcmread(film_path).PixelData == FIRST_FILM.PixelData


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
def test_stopped_run_leaves_no_partial_study_and_resumes(retrieve, start_archive, tmp_path, cleanup, stop_signal):
    archive, is_mid_study, is_killed = (
        start_archive(FIRST_FILM, SECOND_FILM, REPORT),
        threading.Event(),
        threading.Event(),
    )

    def stall_before_report(event, dataset):
        if dataset is REPORT:
            is_mid_study.set()
            is_killed.wait(TIMEOUT_S)
        return dataset

    archive.before_send = stall_before_report
    settings = {"bundle": "bundle", "state_dir": "state", "min_free_mb": 0, "archives": [build_archive(archive.port)]}
    (tmp_path / "cxrd.toml").write_text(format_toml(settings))
    options = ("--config", "cxrd.toml", "--archive", "main", "--out", "out")
    command = Command(tmp_path, "retrieve", *options, *SIX_MAY, faults=None)
    cleanup.callback(command.kill)
    assert is_mid_study.wait(TIMEOUT_S), command.log
    command.process.send_signal(stop_signal)
    assert command.wait(TIMEOUT_S / 2) == (1 if stop_signal == signal.SIGTERM else -signal.SIGKILL)
    is_killed.set()

    batch_inputs = DirectoryScanner([str(tmp_path / "out")]).scan_all()
    expected_names = [FIRST_FILM.SOPInstanceUID, *(["failures"] if stop_signal == signal.SIGTERM else [])]
    assert [entry.resolved_path.stem for entry in batch_inputs] == expected_names
    assert retrieve(build_archive(archive.port)) == (0, "", list_uids(FIRST_FILM, SECOND_FILM, REPORT), [])
    assert list_requested_studies(archive) == ["1.2.1", "1.2.2", "1.2.2"]
    assert [path.name for path in (tmp_path / "out" / ".cxrd-retrieve").iterdir()] == ["journal.sqlite"]


def test_failed_study_is_listed_until_a_run_gets_it(retrieve, start_archive, capsys):
    archive = start_archive(SECOND_FILM, REPORT, FIRST_FILM)
    archive.before_send = lambda event, dataset: 0xA702 if dataset is REPORT else dataset

    result = retrieve(build_archive(archive.port))

    assert (result.exit_code, result.uids) == (1, list_uids(FIRST_FILM, SECOND_FILM))
    assert "out/failures.csv lists 1 failure" in result.error
    assert result.failures == [
        {
            "reason": "the archive answered C-GET with status A702; see its log",
            "accession_number": "ACC000002",
            "study_date": "20240506",
            "study_instance_uid": "1.2.2",
        }
    ]
    assert not any(value in result.error + capsys.readouterr().err for value in ("ACC0", "PHANTOM", "1.2.2"))
    archive.before_send = lambda event, dataset: dataset
    assert retrieve(build_archive(archive.port)) == (0, "", list_uids(FIRST_FILM, SECOND_FILM, REPORT), [])


@pytest.mark.parametrize(("abort_count", "expected_failures"), [(1, []), (3, ["1.2.1"])])
def test_aborted_transfer_is_retried_and_blocks_no_other_study(retrieve, start_archive, abort_count, expected_failures):
    archive = start_archive(FIRST_FILM, SECOND_FILM)

    def abort_first_requests(event, dataset):
        if len(archive.requests) <= abort_count:
            event.assoc.abort()
        return dataset

    archive.before_send = abort_first_requests
    result = retrieve(build_archive(archive.port))
    assert [row["study_instance_uid"] for row in result.failures] == expected_failures
    assert len(result.uids) == 2 - len(expected_failures)


def test_archive_that_goes_down_ends_run_and_lists_the_rest(retrieve, start_archive):
    archive = start_archive(FIRST_FILM, SECOND_FILM)
    archive.before_send = lambda event, dataset: archive.close() or dataset
    result = retrieve(build_archive(archive.port))
    assert "connection refused" in result.error
    assert [row["accession_number"] for row in result.failures] == ["", "ACC000001", "ACC000002"]


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_uids_never_leave_directory_and_files_are_private(retrieve, start_archive, tmp_path):
    films = [make_study_film(1, SOPInstanceUID="../../../escaped", InstanceNumber=number) for number in (1, 2)]
    archive = start_archive(*films, make_study_film(2, StudyInstanceUID="../escaped", StudyTime="120000"))
    (tmp_path / "out").mkdir(mode=0o755)

    result = retrieve(build_archive(archive.port))

    assert [row["reason"] for row in result.failures] == ["its Study Instance UID is malformed"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cxrd.toml", "out"]
    assert sorted(path.name for path in (tmp_path / "out" / "1.2.1").iterdir()) == ["unnamed+1.dcm", "unnamed.dcm"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in [tmp_path / "out", *tmp_path.glob("out/**/*")]} == {
        0o600,
        0o700,
    }
    assert b"PHANTOM" not in (tmp_path / "out" / ".cxrd-retrieve" / "journal.sqlite").read_bytes()


def test_object_of_another_study_is_refused(retrieve, start_archive):
    archive = start_archive(FIRST_FILM)
    archive.before_send = lambda event, dataset: SECOND_FILM
    result = retrieve(build_archive(archive.port))
    assert (result.exit_code, result.uids, len(result.failures)) == (1, [], 1)


def test_rejection_notes_and_reports_in_their_own_study_are_fetched(retrieve, start_archive):
    note = make_rejection_note(FIRST_FILM)
    note.StudyDate, note.StudyTime, note.AccessionNumber = "20240506", "070809", FIRST_FILM.AccessionNumber
    separate_report = make_text_sr("Clear lungs.", FIRST_FILM, StudyInstanceUID="1.2.8", StudyTime="090000")
    other_report = make_text_sr("No fracture.", FIRST_FILM, StudyInstanceUID="1.2.9", PatientID="OTHER")
    table = build_archive(start_archive(separate_report, other_report, note, FIRST_FILM).port)
    assert retrieve(table) == retrieve(table) == (0, "", list_uids(FIRST_FILM, note, separate_report), [])


def test_studies_are_fetched_on_two_connections_by_default(retrieve, start_archive):
    archive, barrier = start_archive(FIRST_FILM, SECOND_FILM), threading.Barrier(2, timeout=TIMEOUT_S)
    archive.before_send = lambda event, dataset: (barrier.wait(), dataset)[1]
    assert retrieve(archives.build_archive(archive.port)) == (0, "", list_uids(FIRST_FILM, SECOND_FILM), [])


def test_archive_may_refuse_second_connection(retrieve, start_archive):
    archive = start_archive(FIRST_FILM, SECOND_FILM)
    archive.entity.maximum_associations = 1
    assert retrieve(archives.build_archive(archive.port)) == (0, "", list_uids(FIRST_FILM, SECOND_FILM), [])


def test_rate_spaces_studies(retrieve, start_archive, monkeypatch):
    delays_s = []
    monkeypatch.setattr(study_fetcher, "time", SimpleNamespace(monotonic=lambda: sum(delays_s), sleep=delays_s.append))
    archive = start_archive(FIRST_FILM, SECOND_FILM, make_study_film(3, StudyTime="130000"))
    assert retrieve(build_archive(archive.port, max_connections=2), *SIX_MAY, "--rate", "20").exit_code == 0
    assert delays_s == [3, 3]


def test_run_ends_before_disk_fills(retrieve, start_archive):
    result = retrieve(build_archive(start_archive(FIRST_FILM).port), min_free_mb=10**9)
    assert "cannot write to out: its disk must keep 3,000,000,000 MB free" in result.error
    assert result.uids == []


def test_second_run_in_same_directory_is_refused(retrieve, start_archive, tmp_path):
    state_directory = tmp_path / "out" / ".cxrd-retrieve"
    state_directory.mkdir(parents=True)
    with closing(Journal(state_directory / "journal.sqlite", "main")):
        assert "another `cxrd retrieve` is using" in retrieve(build_archive(start_archive().port)).error


@pytest.mark.parametrize("out", ["inbox", "inbox/new", "link/new", "reports/new", "state/new"])
def test_directory_that_daemon_or_pacs_reads_is_refused(retrieve, tmp_path, out):
    (tmp_path / "link").symlink_to("inbox")
    destination = {"name": "share", "kind": "folder", "path": "reports"}
    result = retrieve(build_archive(find_free_port()), out=out, watch=[{"path": "inbox"}], destinations=[destination])
    assert f"--out {out} is inside" in result.error
    assert not (tmp_path / out).exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ("--until", "2024-05-06"),
        ("--since", "2024-05-07", "--until", "2024-05-06"),
        ("--since", "05/06/2024"),
        ("--since", "2024-05-06", "--accessions", "list.txt"),
    ],
)
def test_invalid_selection_is_a_usage_error(retrieve, arguments):
    assert retrieve(build_archive(find_free_port()), *arguments).exit_code == 2


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"name": "old"}, "no entry of [[archives]] is named 'main'; the configured names are: old"),
        ({"kind": "hl7"}, "archives.0: `kind` must be dicom or dicomweb"),
        ({"method": "get"}, "archives.0.method: Input should be 'c-get' or 'c-move'"),
        ({"listener": {}}, '`listener` has no effect without method = "c-move"'),
        ({"method": "c-move", "listener": {"port": 11113}}, "that differ from those of [listener]"),
        ({"method": "c-move", "listener": {"ae_title": "PULL"}}, "that differ from those of [listener]"),
        ({}, "connection refused"),
    ],
)
def test_wrong_archive_settings_are_explained(retrieve, tmp_path, settings, expected_message):
    assert expected_message in retrieve(build_archive(find_free_port(), **settings)).error
    assert not (tmp_path / "out").exists()


def test_move_to_running_daemon_is_never_requested(retrieve, start_archive, database):
    archive = start_archive(FIRST_FILM)
    with run_storage_scp(database) as archive.move_port:
        result = retrieve(build_archive(archive.port, method="c-move"), listener={"port": archive.move_port})
    assert "To use C-MOVE while the daemon is running, give the archive an [archives.listener]" in result.error
    assert archive.requests == []


def test_move_to_unknown_or_wrong_address_ends_run(retrieve, start_archive, database):
    archive, listener = start_archive(FIRST_FILM, SECOND_FILM), {"port": find_free_port()}
    table = build_archive(archive.port, method="c-move")
    assert "does not know the C-MOVE destination; register CXRD" in retrieve(table, listener=listener).error
    with run_storage_scp(database, ae_title="OTHER") as archive.move_port:
        archive.move_options = {"ae_title": "OTHER"}
        assert "sent a study to another address" in retrieve(table, listener=listener).error
    assert list_requested_studies(archive) == ["1.2.1"]


def test_move_on_daemon_port_admits_archive_and_defers_new_films(retrieve, start_archive):
    archive, statuses = start_archive(FIRST_FILM), []
    archive.move_port = find_free_port()
    archive.before_send = lambda event, film: statuses.extend(send_instances(archive.move_port, SECOND_FILM)) or film
    listener = {"port": archive.move_port, "senders": [{"ae_title": "MODALITY"}]}
    assert retrieve(build_archive(archive.port, method="c-move"), listener=listener) == (
        0,
        "",
        list_uids(FIRST_FILM),
        [],
    )
    assert statuses == [0xA700]


@pytest.mark.parametrize("method", ["c-get", "c-move"])
def test_tls_covers_queries_and_images(retrieve, start_archive, tmp_path, method):
    authority = CertificateAuthority(tmp_path)
    credentials, peer_credentials = authority.create_credentials("cxrd"), authority.create_credentials("pacs")
    archive = start_archive(FIRST_FILM, tls=peer_credentials.create_context(server=True))
    archive.move_port, archive.move_options = (
        find_free_port(),
        {"tls_args": (peer_credentials.create_context(), "cxrd")},
    )
    table, listener = build_archive(archive.port, method=method), {"port": archive.move_port}

    wrong_name_error = retrieve(table | {"tls": credentials.to_config(server_name="other")}, listener=listener).error
    assert "its certificate is refused" in wrong_name_error
    assert retrieve(table | {"tls": credentials.to_config()}, listener=listener) == (0, "", list_uids(FIRST_FILM), [])


def test_doctor_names_missing_service_and_shared_listener(start_archive):
    def run_archive_check(**settings):
        config = Config(bundle="bundle", state_dir="state", archives=[build_archive(archive.port, **settings)])
        checks = run_check("", lambda: check_archive(config, *config.archives))
        return "\n".join(f"{check.status}: {check.detail}" for check in checks)

    archive = start_archive(FIRST_FILM, models=(FIND_MODEL, MOVE_MODEL))
    endpoint = f"PACS at 127.0.0.1:{archive.port}"
    assert run_archive_check().startswith(f"failed: {endpoint} does not offer C-GET")
    assert run_archive_check(method="c-move").startswith(
        f"ok: {endpoint} answers C-FIND, and offers C-MOVE\nwarning: C-MOVE needs the daemon's port"
    )
    assert archive.requests == []
