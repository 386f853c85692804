"""Corrections through each of a running daemon's inputs, and `cxrd withdraw` beside it."""

import pytest

from tests.support.corrections import OTHER_PATIENT, classify_report, copy_instance, make_rejection_note
from tests.support.dicom_peers import build_destination, send_instances
from tests.support.images import make_chest_film, save_dataset
from tests.support.in_process_cli import run_cxrd
from tests.support.web import HTTP_SETTINGS, create_daemon_client, encode_dataset, post_stow


@pytest.mark.slow
def test_daemon_withdraws_results_after_corrections_from_every_source(tmp_path, start_daemon, pacs):
    (tmp_path / "in").mkdir()
    daemon = start_daemon(
        destinations=[build_destination(pacs.port, reports=["tid2000"])], http=HTTP_SETTINGS, watch=[{"path": "in"}]
    )
    films = [make_chest_film(seed) for seed in range(4)]
    assert send_instances(daemon.port, *films) == [0] * 4
    pacs.wait_for_reports(4)

    assert send_instances(daemon.port, make_rejection_note(films[0])) == [0]
    with create_daemon_client(daemon) as client:
        assert post_stow(client, encode_dataset(copy_instance(films[1], **OTHER_PATIENT))).status_code == 200
    save_dataset(make_rejection_note(films[2]), tmp_path / "in/note.dcm")
    result = run_cxrd(tmp_path, "withdraw", films[3].AccessionNumber, "--reason", "Wrong", "--config", "cxrd.toml")

    assert result.exit_code == 0, result.error
    is_withdrawn = {report.PatientID: classify_report(report) == "withdrawn" for report in pacs.wait_for_reports(9)}
    assert is_withdrawn == {film.PatientID: True for film in films} | {OTHER_PATIENT["PatientID"]: False}
