"""The logs, metrics and error responses of the daemon and its worker hold no patient data."""

import re
import warnings

import pytest
from pydicom import dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pynetdicom import _config

from cxrd.storage.database import open_database_exclusive
from cxrd.storage.spool import Spool
from tests.support.dicom_peers import build_destination, open_association
from tests.support.dictations import make_container, make_dataset, make_text_item, make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.processes import CRASH_ATTRIBUTES, query_database, wait_until
from tests.support.web import HTTP_SETTINGS, create_daemon_client, post_stow

MARKER = "Zq"  # occurs in every private value, and in none of cxrd's messages
PATIENT = {
    "PatientName": "Zqname^Zqgiven",
    "PatientID": "ZQ-ID",
    "AccessionNumber": "ZQ-ACC",
    "PatientBirthDate": "19310527",
}
FINDINGS = "Small left pleural effusion. Discussed with Dr Zqreader."
UNFINISHED_WORK_QUERY = """
    SELECT 1 FROM instances WHERE status = 'queued'
    UNION SELECT 1 FROM studies WHERE state != 'up_to_date'
    UNION SELECT 1 FROM outbox WHERE state = 'pending'
"""


def set_raw_values(dataset, **values):
    """Set (VR, bytes) values that pydicom would refuse to assign, and that it warns about when it reads them."""
    for keyword, (vr, value) in values.items():
        dataset[keyword] = RawDataElement(Tag(keyword), vr, len(value), value, 0, False, True)
    dataset.set_original_encoding(False, True, dataset._character_set)
    return dataset


def make_film(seed, **attributes):
    return make_chest_film(seed, **PATIENT | attributes)


def make_corrupt_rle_film():
    film = make_film(6)
    film.compress(uid.RLELossless)
    film.PixelData = film.PixelData[:90] + b"Zq" * ((len(film.PixelData) - 90) // 2)
    return film


def write_input_files(directory):
    """Write valid and invalid objects whose file names hold the patient's name. Return the paths by description."""
    film = make_film(0)
    nested_content = make_text_item("Finding", FINDINGS)
    for _ in range(40):
        nested_content = make_container("Zqsection", nested_content)
    german_findings = "Zqkein Erguss, die Lunge ist frei und das Herz ist nicht vergrößert."
    datasets = {
        "film": film,
        "SR": make_text_sr(FINDINGS, film, impression="Zqimpression."),
        "German SR": make_text_sr(german_findings, film, ContentTime="08"),
        "unmatched SR": make_text_sr(FINDINGS, film, PatientID="ZQ-OTHER"),
        "nested SR": make_text_sr(FINDINGS, film, ContentSequence=[nested_content]),
        "corrupt SR": set_raw_values(make_text_sr(FINDINGS, film), ContentSequence=("SQ", b"Zqdamaged sequence")),
        "invalid IDs": make_film(1, PatientID="ZQ-ID" * 20, AccessionNumber="ZQ-ACC" * 9, StudyInstanceUID="Zq 1"),
        "invalid codes": make_film(2, SpecificCharacterSet="ZQ_SET", PatientSex="Zq", StudyDate="Zqdate"),
        "invalid numbers": set_raw_values(
            make_film(3), WindowCenter=("DS", b"Zqname"), InstanceNumber=("IS", b"ZQ-ACC")
        ),
        "invalid rows": set_raw_values(make_film(4), Rows=("US", b"Zqname^")),
        "lateral": make_film(5, ViewPosition="LL", SeriesDescription="Zqname lateral"),
        "corrupt pixels": make_corrupt_rle_film(),
        "invalid photometric": make_film(7, PhotometricInterpretation="ZQNAME"),
        "oversized": make_film(8, Rows=60_000, Columns=60_000),
        "crash": make_film(9, **CRASH_ATTRIBUTES),
    }
    paths = {
        description: save_dataset(dataset, directory / f"Zqname {index}")
        for index, (description, dataset) in enumerate(datasets.items())
    }
    content = paths["film"].read_bytes()
    paths["truncated"] = directory / "Zqname truncated"
    paths["truncated"].write_bytes(content[: content.index(b"Zqgiven")])
    return paths


def find_leaks(output, extra_values):
    private_values = [MARKER, PATIENT["PatientBirthDate"], "effusion", *extra_values]
    return [value for value in private_values if value.lower() in output.lower()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pydicom_warnings_quote_input_values(tmp_path):
    """This shows that the tests below would detect a leaked warning."""
    paths = write_input_files(tmp_path)
    for description, value in [("invalid IDs", "Zq 1"), ("invalid codes", "ZQ_SET")]:
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always")
            list(dcmread(paths[description]))
        assert value in str([record.message for record in records])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_log_holds_no_patient_data_from_dicom_or_directory(start_daemon, start_pacs, tmp_path, monkeypatch, capfd):
    input_directory = tmp_path / "Zqname"
    paths = write_input_files(input_directory)
    truncated_path = paths.pop("truncated")
    monkeypatch.setenv("PYTHONWARNINGS", "always")
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)  # sends a file without parsing it
    pacs = start_pacs(answers=[make_dataset(Status=0xA900, ErrorComment="Zqname is unknown")])
    (tmp_path / "in").mkdir()
    watch = {"path": "in", "settle_s": 0.1, "incomplete_s": 0.1}
    daemon = start_daemon(destinations=[build_destination(pacs.port)], watch=[watch])

    with open_association(daemon.port, make_chest_film(), make_corrupt_rle_film(), make_text_sr("")) as association:
        for description, path in paths.items():
            assert association.send_c_store(path).Status == 0, description
        assert association.send_c_store(truncated_path).Status == 0xC000
    (input_directory / "Zqname.txt").write_text(FINDINGS)
    (input_directory / "Zqlink").symlink_to("Zqnowhere")
    input_directory.rename(tmp_path / "in/Zqname")
    daemon.wait_for_log("received again from FOLDER", len(paths))
    daemon.wait_for_log("an input file is", 3)
    wait_until(lambda: not query_database(daemon.state_directory, UNFINISHED_WORK_QUERY))
    assert daemon.stop() == 0

    for event in ("scored", "is over the limit", "does not decode", "set aside", "held", "parked", "delivered"):
        assert event in daemon.log
    assert "The film's PatientSex is invalid" in daemon.log  # so the log includes the worker's records
    texts = {element.value for report in pacs.stored for element in report.iterall() if element.keyword == "TextValue"}
    sentences = {sentence for text in texts for sentence in re.findall(r"\w[^.\n]{15,}\.", text)}
    assert any("effusion" in sentence for sentence in sentences)
    study_uids = {report.StudyInstanceUID for report in pacs.stored}
    assert find_leaks(daemon.log + capfd.readouterr().out, sentences | study_uids) == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_log_metrics_and_error_responses_hold_no_patient_data_from_http(start_daemon, tmp_path, cleanup, capfd):
    daemon = start_daemon(http=HTTP_SETTINGS)
    paths = write_input_files(tmp_path / "Zqname")
    del paths["crash"]
    contents = [path.read_bytes() for path in paths.values()]
    client = cleanup.enter_context(create_daemon_client(daemon))
    identifiers = {"accession_number": PATIENT["AccessionNumber"], "patient_id": PATIENT["PatientID"]}

    assert post_stow(client, *contents, b"Zqname").status_code == 202
    wait_until(lambda: not query_database(daemon.state_directory, UNFINISHED_WORK_QUERY))
    assert PATIENT["PatientID"] in client.get("/v1/studies", params=identifiers).text
    assert "effusion" in client.post("/v1/draft", json={"findings": FINDINGS}).text
    assert post_stow(client, *contents, path="/dicomweb/studies/Zq").status_code == 409
    error_responses = [
        client.post("/v1/draft", json={"findings": FINDINGS} | identifiers),
        client.post("/v1/draft", json={FINDINGS: FINDINGS}),
        client.get("/v1/studies/ZQ-ID"),
        client.get("/v1/studies?patient_id=ZQ-NONE"),
        client.get("/Zqname"),
        client.get("/?q=ZQ-ID", headers={"Host": "zqname.example"}, auth=None),
        client.get("/?q=ZQ-ID", headers={"Origin": "http://zqname.example"}),
        post_stow(client, b"Zq", **{"Content-Type": "multipart/related; boundary=Zq"}),
    ]
    assert [response.status_code for response in error_responses] == [409, 422, 422, 404, 404, 401, 403, 400]
    bodies = "".join(response.text for response in [*error_responses, client.get("/metrics"), client.get("/healthz")])
    assert daemon.stop() == 0

    assert "cxrd_pneumonia_score_bucket" in bodies
    assert "films failed" in bodies
    rows = query_database(daemon.state_directory, "SELECT study_instance_uid FROM instances")
    study_uids = {study_uid for (study_uid,) in rows if study_uid}
    assert find_leaks(bodies + daemon.log + capfd.readouterr().out, study_uids) == []


def test_restored_state_files_are_made_private(tmp_path):
    (tmp_path / "spool").mkdir()
    (tmp_path / "ledger.sqlite").touch()
    operator_backup = tmp_path / "ledger.sqlite.bak"  # cxrd does not own it, and may be unable to change its mode
    operator_backup.touch()
    for path in tmp_path.iterdir():
        path.chmod(0o755)
    with open_database_exclusive(tmp_path):
        Spool(tmp_path, min_free_mb=0, max_object_mb=1)
        assert (tmp_path / "ledger.sqlite-wal").exists()
        assert [path for path in tmp_path.iterdir() if path.stat().st_mode & 0o077] == [operator_backup]
