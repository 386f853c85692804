"""Negotiation and transfers as real modalities and archives perform them."""

import json
import os
import re
import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
from pydicom import dcmread, uid
from pynetdicom import build_context, evt

from tests.support.dicom_peers import build_destination, capture_store_pdus, open_association, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.orthanc import Orthanc, isolate_network
from tests.support.processes import HANG_ATTRIBUTES, TIMEOUT_S, query_database, wait_until
from tests.support.requirements import require_program
from tests.support.storage_scp import (
    A_ASSOCIATE_AC,
    A_RELEASE_RP,
    MINIMAL_USER_INFORMATION,
    P_DATA_TF,
    PDU_HEADER,
    SUCCESS_STATUS_ELEMENT,
    USER_INFORMATION_VARIANTS,
    exchange_pdu,
    make_small_film,
    read_until_closed,
    replace_user_information,
)

RETIRED_CLASS, PRIVATE_CLASS = "1.2.840.10008.5.1.4.1.1.8", "1.3.12.2.1107.5.9.1"
RELEASE_PDU_BYTES = 10


def run_dcmtk(program_name, port, *arguments):
    command = [require_program(program_name), "--call", "CXRD", "127.0.0.1", str(port), *arguments]
    return subprocess.run(command, check=False, capture_output=True, text=True, timeout=TIMEOUT_S)


def read_spooled_instances(database):
    """Return the data sets in the spool, by SOP Instance UID."""
    return {dataset.SOPInstanceUID: dataset for dataset in map(dcmread, database.directory.glob("spool/*.dcm"))}


def make_30_mb_film():
    return make_chest_film(pixels=np.random.default_rng(0).integers(4096, size=(4000, 3750), dtype=np.uint16))


@pytest.mark.slow
def test_scp_accepts_128_proposed_contexts(start_scp, database, tmp_path, caplog):
    film = make_chest_film()
    result = run_dcmtk("storescu", start_scp(), "--debug", save_dataset(film, tmp_path / "film"))
    assert result.returncode == 0
    assert len(re.findall(r"Context ID: +\d+ \(Accepted\)", result.stderr)) == 128
    assert list(read_spooled_instances(database)) == [film.SOPInstanceUID]
    assert "refused" not in caplog.text


def test_scp_prefers_lossless_syntax_and_logs_class_without_decodable_syntax(start_scp, caplog):
    proposals = [[uid.JPEGBaseline8Bit, uid.JPEG2000, uid.JPEGLSLossless], [uid.JPEG2000], [uid.MPEG2MPML]]
    contexts = [build_context(uid.ComputedRadiographyImageStorage, syntaxes) for syntaxes in proposals]
    contexts.append(build_context(uid.CTImageStorage, uid.MPEG2MPML))
    with open_association(start_scp(), contexts=contexts) as association:
        accepted_syntaxes = [context.transfer_syntax[0] for context in association.accepted_contexts]
    assert accepted_syntaxes == [uid.JPEGLSLossless, uid.JPEG2000]
    assert "refused from MODALITY at 127.0.0.1: CT Image Storage in MPEG2" in caplog.text


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_scp_does_not_log_text_sent_as_uid(start_scp, open_connection, caplog):
    request = capture_store_pdus(start_scp(), make_small_film())[0]
    open_connection(start_scp(), request.replace(b"1.2.840.10008.5.1.4.1.1.1", b"Doe^Jane\nINFO a forged li"))
    wait_until(lambda: "a malformed UID in Explicit VR Little Endian" in caplog.text)
    assert "Jane" not in caplog.text


def test_scp_ignores_optional_user_information(start_scp, open_connection, database):
    port, responses = start_scp(), {}
    request, *store_pdus, release = capture_store_pdus(port, make_small_film())
    variants = {"minimal": MINIMAL_USER_INFORMATION, **USER_INFORMATION_VARIANTS}
    for index, (name, user_information) in enumerate(variants.items()):
        with open_connection(port) as connection:
            responses[name] = exchange_pdu(connection, replace_user_information(request, user_information))
            assert responses[name] == responses["minimal"], name
            store_request = b"".join(store_pdus).replace(b"PHANTOM0000", b"PHANTOM1%03d" % index)
            assert SUCCESS_STATUS_ELEMENT in exchange_pdu(connection, store_request), name
            connection.sendall(release)
    assert len(list(database.directory.glob("spool/*.dcm"))) == len(variants) + 1


@pytest.mark.slow
def test_scp_neither_checks_nor_logs_passcode(start_scp, database, tmp_path, caplog):
    film_path = save_dataset(make_chest_film(), tmp_path / "film")
    result = run_dcmtk("storescu", start_scp(), "--required", "--user", "SECRET", "--password", "SECRET", film_path)
    assert result.returncode == 0
    assert len(read_spooled_instances(database)) == 1
    assert "SECRET" not in caplog.text


@pytest.mark.slow
def test_scp_refuses_query_at_negotiation_and_logs_class(start_scp, caplog):
    result = run_dcmtk("findscu", start_scp(), "--study", "--key", "QueryRetrieveLevel=STUDY")
    assert "No Acceptable Presentation Contexts" in result.stderr
    wait_until(lambda: "refused from FINDSCU at 127.0.0.1: Study Root Query/Retrieve" in caplog.text)


@pytest.mark.slow
def test_orthanc_forwards_complete_study_but_gets_no_storage_commitment(start_scp, database, tmp_path, caplog):
    def call_orthanc(method, path, body):
        with closing(HTTPConnection("127.0.0.1", orthanc.http_port, timeout=TIMEOUT_S)) as connection:
            connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body))
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "{}")

    def upload_instance(dataset):
        _, body = call_orthanc("POST", "/instances", save_dataset(dataset, tmp_path / "upload").read_bytes())
        return body["ID"]

    film = make_chest_film()
    film.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    other_classes = (
        uid.GrayscaleSoftcopyPresentationStateStorage,
        uid.XRayRadiationDoseSRStorage,
        RETIRED_CLASS,
        PRIVATE_CLASS,
    )
    study = [
        make_small_film(SOPClassUID=sop_class, StudyInstanceUID=film.StudyInstanceUID) for sop_class in other_classes
    ]
    study += [make_text_sr("Clear.", film), film]
    with isolate_network(), closing(Orthanc(tmp_path / "orthanc")) as orthanc:
        port = start_scp()
        orthanc.wait_until_ready()
        call_orthanc("PUT", "/modalities/cxrd", ["CXRD", "127.0.0.1", port])
        store_request = {"Resources": list(map(upload_instance, study))}
        status, _ = call_orthanc("POST", "/modalities/cxrd/store", store_request)
        assert status == 200
        assert set(read_spooled_instances(database)) == {dataset.SOPInstanceUID for dataset in study}
        status, _ = call_orthanc("POST", "/modalities/cxrd/store", store_request | {"StorageCommitment": True})
        assert status == 500
    assert read_spooled_instances(database)[film.SOPInstanceUID].PixelData == film.PixelData
    assert len(list(database.directory.glob("spool/*.dcm"))) == len(study)
    wait_until(lambda: "refused from PACS at 127.0.0.1: Storage Commitment Push Model" in caplog.text)


@pytest.mark.slow
@pytest.mark.parametrize("uses_tls", [False, True])
def test_scp_answers_every_pipelined_request_before_release(
    start_scp, open_connection, database, monkeypatch, tls, modality_credentials, uses_tls
):
    request, *store_pdus, release = capture_store_pdus(start_scp(), make_small_film())
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.005))  # a disk that is slower than the network
    context = modality_credentials.create_context() if uses_tls else None
    connection = open_connection(start_scp(tls=tls if uses_tls else None), context=context)
    assert exchange_pdu(connection, request)[0] == A_ASSOCIATE_AC
    store_requests = [b"".join(store_pdus).replace(b"PHANTOM0000", b"PHANTOM%04d" % index) for index in range(30)]

    connection.sendall(b"".join(store_requests) + release)
    responses = read_until_closed(connection)
    assert responses.count(SUCCESS_STATUS_ELEMENT) == 30
    assert responses[-RELEASE_PDU_BYTES] == A_RELEASE_RP
    assert query_database(database.directory, "SELECT count(*) FROM instances") == [(30,)]


def test_sender_that_aborts_does_not_wait_for_analysis_and_gets_reports(start_daemon, pacs, tmp_path):
    daemon = start_daemon(destinations=[build_destination(pacs.port)], film_timeout_s=600, quiet_s=600)
    send_instances(daemon.port, make_chest_film(**HANG_ATTRIBUTES))
    daemon.wait_for_log("the worker hangs")
    film = make_chest_film(1)
    options = ["--required", "--dimse-timeout", "5", "--abort"]
    assert run_dcmtk("storescu", daemon.port, *options, save_dataset(film, tmp_path / "film")).returncode == 0
    daemon.worker.kill()
    assert {report.PatientID for report in pacs.wait_for_reports(2)} == {film.PatientID}


@pytest.mark.slow
@pytest.mark.parametrize(("sender_max_pdu", "scp_max_pdu"), [(0, 1 << 20), (4096, 1 << 20), (1 << 20, 1 << 16)])
def test_30_mb_film_arrives_intact_for_any_announced_pdu_size(start_scp, database, sender_max_pdu, scp_max_pdu):
    film = make_30_mb_film()
    with open_association(start_scp(max_pdu_bytes=scp_max_pdu), max_pdu=sender_max_pdu) as association:
        assert association.acceptor.maximum_length == scp_max_pdu
        assert association.send_c_store(film).Status == 0
    assert read_spooled_instances(database) == {film.SOPInstanceUID: film}


@pytest.mark.slow
def test_30_mb_film_arrives_intact_from_dcmtk_in_smallest_pdus(start_scp, database, tmp_path):
    film = make_30_mb_film()
    options = ["--required", "--max-pdu", "4096", save_dataset(film, tmp_path / "film")]
    assert run_dcmtk("storescu", start_scp(max_pdu_bytes=4096), *options).returncode == 0
    assert read_spooled_instances(database) == {film.SOPInstanceUID: film}


def test_response_fits_senders_pdu_size(start_scp):
    pdus = []
    handlers = [(evt.EVT_DATA_RECV, lambda event: pdus.append(event.data))]
    assert send_instances(start_scp(), make_small_film(), max_pdu=64, evt_handlers=handlers) == [0]
    assert max(len(pdu) - PDU_HEADER.size for pdu in pdus if pdu[0] == P_DATA_TF) == 64
