"""`cxrd retrieve` against Orthanc and DCMTK's dcmqrscp."""

import json
import os
from contextlib import closing
from unittest.mock import patch

import pytest
from pydicom import dcmread, uid

from cxrd.config import Config
from cxrd.doctor.archives import check_archive
from cxrd.system.checks import CheckStatus
from tests.support.archives import (
    Dcmqrscp,
    build_archive,
    get_dicomweb_settings,
    list_uids,
    make_study_film,
    upload_to_orthanc,
)
from tests.support.dicom_peers import find_free_port
from tests.support.dictations import make_text_sr
from tests.support.orthanc import Orthanc, isolate_network
from tests.support.storage_scp import run_storage_scp

pytestmark = pytest.mark.slow

MATCH_CAP = 5
MAY = ("--since", "2024-05-01", "--until", "2024-05-31")
FILM = make_study_film(1, StudyDate="20240501", StudyDescription="XR CHEST")
UNLABELLED_FILM = make_study_film(2, StudyDate="20240531", BodyPartExamined=None, ViewPosition=None)
KNEE = make_study_film(3, BodyPartExamined="KNEE")
CT = make_study_film(4, Modality="CT", SOPClassUID=uid.CTImageStorage)
EXPECTED = [
    FILM,
    make_study_film(1, StudyDate="20240501", StudyDescription="XR CHEST", ViewPosition="LL"),
    make_text_sr("Clear lungs.", FILM, final=True),
    UNLABELLED_FILM,
    make_text_sr("Small effusion.", UNLABELLED_FILM),
    # More than the cap on one day, at one time.
    *(make_study_film(number, StudyDate="20240515") for number in range(10, 12 + MATCH_CAP)),
]
UNEXPECTED = [
    make_text_sr("Pneumonia: present.", FILM, Manufacturer="cxrd"),
    make_text_sr("Pneumonia: absent.", UNLABELLED_FILM, Manufacturer="cxrd", final=True),
    KNEE,
    make_text_sr("No fracture.", KNEE),
    CT,
    make_text_sr("No embolus.", CT),
    make_study_film(5, StudyDate="20240430"),
    make_study_film(6, StudyDate="20240601"),
]
COMPRESSED_FILM = make_study_film(7, StudyDate="20230101")
COMPRESSED_FILM.compress(uid.RLELossless, generate_instance_uid=False)


@pytest.fixture(scope="module", autouse=True)
def _isolate_peers():
    with isolate_network(), patch.dict(os.environ, TCP_NODELAY="1"):
        yield


@pytest.fixture(scope="module")
def move_port():
    return find_free_port()


@pytest.fixture(scope="module")
def daemon_port():
    return find_free_port()


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory, move_port, daemon_port):
    settings = get_dicomweb_settings() | {
        "DicomModalities": {"daemon": ["CXRD", "127.0.0.1", daemon_port], "move": ["PULL", "127.0.0.1", move_port]},
        "LimitFindResults": MATCH_CAP,
        "SyncStorageArea": False,
    }
    with closing(Orthanc(tmp_path_factory.mktemp("orthanc") / "storage", **settings)) as server:
        server.wait_until_ready()
        upload_to_orthanc(server, [*EXPECTED, *UNEXPECTED, COMPRESSED_FILM])
        yield server


@pytest.fixture(params=["c-get", "c-move", "dicomweb"])
def orthanc_archive(request, orthanc, move_port):
    return {
        "c-get": build_archive(orthanc.port),
        "c-move": build_archive(orthanc.port, method="c-move", listener={"ae_title": "PULL", "port": move_port}),
        "dicomweb": {"name": "main", "kind": "dicomweb", "url": f"http://127.0.0.1:{orthanc.http_port}/dicom-web"},
    }[request.param]


@pytest.fixture(scope="module")
def dcmqrscp(tmp_path_factory):
    with closing(Dcmqrscp(tmp_path_factory.mktemp("dcmqrscp"), [*EXPECTED, *UNEXPECTED])) as server:
        yield server


def test_orthanc_gives_every_chest_study_past_match_cap(retrieve, orthanc, orthanc_archive, capsys):
    assert retrieve(orthanc_archive, *MAY) == (0, "", list_uids(*EXPECTED), [])
    assert "9 retrieved, 0 already present. 2 had no chest film" in capsys.readouterr().err
    stored_count = json.loads(orthanc.get_resource("/statistics"))["CountInstances"]
    assert stored_count == len([*EXPECTED, *UNEXPECTED, COMPRESSED_FILM])


def test_orthanc_gives_listed_studies_as_they_are_stored(retrieve, orthanc_archive, tmp_path):
    (tmp_path / "list.txt").write_text("ACC000007\nACC000004\nACC999999\n")

    result = retrieve(orthanc_archive, "--accessions", "list.txt")

    assert (result.exit_code, result.uids) == (1, list_uids(COMPRESSED_FILM))
    assert {row["accession_number"]: row["reason"].partition(";")[0] for row in result.failures} == {
        "ACC000004": "the study has no chest film",
        "ACC999999": "the archive has no study with this accession number",
    }
    retrieved = dcmread(tmp_path / "out" / "1.2.7" / f"{COMPRESSED_FILM.SOPInstanceUID}.dcm")
    assert (retrieved.file_meta.TransferSyntaxUID, retrieved.PixelData) == (uid.RLELossless, COMPRESSED_FILM.PixelData)


def test_doctor_accepts_orthanc(orthanc_archive):
    config = Config(bundle="bundle", state_dir="state", archives=[orthanc_archive])
    assert [result.status for result in check_archive(config, *config.archives)] == [CheckStatus.OK]


def test_daemon_refuses_study_that_orthanc_moves_to_it(retrieve, orthanc, daemon_port, database):
    """The command's configuration has another port for CXRD than the archive, so its port is free."""
    with run_storage_scp(database, port=daemon_port):
        result = retrieve(
            build_archive(orthanc.port, method="c-move"),
            "--since",
            "2023-01-01",
            "--until",
            "2023-01-01",
            listener={"port": find_free_port()},
        )

    assert (result.exit_code, result.uids) == (1, [])
    assert "check its address for CXRD" in result.failures[0]["reason"]
    with database.transaction() as db:
        assert db.execute("SELECT count(*) FROM instances").fetchone()[0] == 0


@pytest.mark.parametrize("method", ["c-get", "c-move"])
def test_dcmqrscp_gives_every_chest_study_without_optional_keys(retrieve, dcmqrscp, method, capsys):
    archive, listener = build_archive(dcmqrscp.port, method=method), {"port": dcmqrscp.move_port}
    assert retrieve(archive, *MAY, listener=listener) == (0, "", list_uids(*EXPECTED), [])
    assert retrieve(archive, *MAY, listener=listener).exit_code == 0
    assert "0 retrieved, 9 already present. 2 had no chest film" in capsys.readouterr().err
