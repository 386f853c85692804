"""The check `destination`: what all kinds share, and the DICOM kind against pynetdicom and DCMTK."""

import re
import socket
import subprocess
from contextlib import suppress

import pytest
from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import Verification

from cxrd.doctor.destinations import check_destination
from tests.support.certificates import CertificateAuthority
from tests.support.dicom_peers import SR_SOP_CLASSES, build_destination, find_free_port
from tests.support.orthanc import isolate_network
from tests.support.processes import wait_until
from tests.support.requirements import require_program


@pytest.fixture
def check_pacs(get_check_output):
    """Return a function that checks the DICOM destination on a loopback port."""

    def check_port(port, *, shadow=False, **settings):
        return get_check_output(check_destination, destinations=[build_destination(port, **settings)], shadow=shadow)

    return check_port


@pytest.mark.parametrize("kind", ["dicom", "dicomweb", "hl7"])
def test_connection_is_attempted_only_with_valid_tls_files(get_check_output, tmp_path, kind):
    credentials = CertificateAuthority(tmp_path).create_credentials("cxrd.example")
    closed_port = find_free_port()
    endpoint_by_kind = {
        "dicom": {"ae_title": "PACS", "host": "127.0.0.1", "port": closed_port},
        "dicomweb": {"url": f"https://127.0.0.1:{closed_port}"},
        "hl7": {"host": "127.0.0.1", "port": closed_port},
    }
    destinations = [{"name": "peer", "kind": kind, "tls": credentials.to_config()} | endpoint_by_kind[kind]]

    assert re.fullmatch("ok: .*\nfailed: .*refused.*", get_check_output(check_destination, destinations=destinations))
    credentials.key.unlink()
    assert re.fullmatch("failed: .*\nskipped: .*", get_check_output(check_destination, destinations=destinations))


def test_check_passes_and_stores_nothing_when_pacs_accepts_every_class(check_pacs, start_pacs):
    pacs = start_pacs(sop_classes=[Verification, *SR_SOP_CLASSES])
    output = check_pacs(pacs.port)
    assert re.fullmatch("ok: .* answers C-ECHO\nok: it accepts Comprehensive SR Storage and Basic .*", output)
    assert pacs.attempts == []


def test_check_fails_for_each_configured_class_that_pacs_rejects(check_pacs, start_pacs):
    text_only_pacs = start_pacs(sop_classes=[Verification, uid.BasicTextSRStorage])
    output = check_pacs(text_only_pacs.port)
    assert re.search("failed: it does not accept Comprehensive .* tid1500 .*`reports`", output)
    assert "failed" not in check_pacs(text_only_pacs.port, reports=["tid2000"])
    assert text_only_pacs.attempts == []

    ct_only_pacs = start_pacs(sop_classes=[uid.CTImageStorage])
    assert check_pacs(ct_only_pacs.port).count("failed: it does not accept") == 2


def test_check_warns_when_pacs_does_not_offer_verification(check_pacs, pacs):
    assert re.fullmatch("warning: .* does not offer C-ECHO.*\nok: it accepts .*", check_pacs(pacs.port))
    assert pacs.attempts == []


def test_rejected_association_is_failure_except_in_shadow_mode(check_pacs, pacs):
    output = check_pacs(pacs.port, ae_title="WRONG")
    assert re.fullmatch("failed: .*Called AE title not recognised; correct .*", output)
    assert check_pacs(pacs.port, ae_title="WRONG", shadow=True).startswith("warning")


def test_check_requires_secondary_capture_class_for_picture_reports(check_pacs, start_pacs):
    sr_pacs = start_pacs(sop_classes=[Verification, *SR_SOP_CLASSES])
    output = check_pacs(sr_pacs.port, reports=["picture"])
    assert re.search("failed: it does not accept Secondary Capture .* picture .*`reports`", output)

    capture_pacs = start_pacs(sop_classes=[Verification, uid.SecondaryCaptureImageStorage])
    assert check_pacs(capture_pacs.port, reports=["picture"]).endswith("ok: it accepts Secondary Capture Image Storage")


@pytest.mark.parametrize(
    ("handle_echo", "expected_text"),
    [(lambda event: 0x0122, "0122"), (lambda event: event.assoc.abort(), "no answer")],
    ids=["failure status", "abort"],
)
def test_check_fails_when_c_echo_fails(check_pacs, cleanup, handle_echo, expected_text):
    application_entity = AE("PACS")
    application_entity.add_supported_context(Verification)
    cleanup.callback(application_entity.shutdown)
    server = application_entity.start_server(("127.0.0.1", 0), False, evt_handlers=[(evt.EVT_C_ECHO, handle_echo)])
    _, port = server.server_address
    assert re.match(f"failed: .*{expected_text}.*; .*its log", check_pacs(port))


def is_listening(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.mark.slow
def test_check_diagnoses_storescp_with_and_without_tls(check_pacs, tmp_path, cleanup):
    def start_storescp(*options):
        port = find_free_port()
        command = [require_program("storescp"), *options, "--output-directory", archive_directory, str(port)]
        process = cleanup.enter_context(subprocess.Popen(command))
        cleanup.callback(process.kill)
        wait_until(lambda: is_listening(port))
        return port

    archive_directory = tmp_path / "archive"
    archive_directory.mkdir()
    authority = CertificateAuthority(tmp_path)
    valid_tls = authority.create_credentials("cxrd").to_config()
    expired_tls = authority.create_credentials("expired", validity_days=(-9, -1)).to_config()
    pacs_credentials = authority.create_credentials("pacs", validity_days=(-1, 10), rsa_bits=2048)
    with isolate_network():  # storescp cannot bind to loopback only.
        plain_port = start_storescp()
        refusing_port = start_storescp("--refuse")
        tls_port = start_storescp(*pacs_credentials.dcmtk_options)

        assert re.fullmatch("ok: .* answers C-ECHO\nok: it accepts .* and .*", check_pacs(plain_port))
        assert re.fullmatch("failed: .* rejected the association: .*", check_pacs(refusing_port))
        output = check_pacs(tls_port, tls=valid_tls)
        assert re.fullmatch("(ok: .*\n){3}warning: its own certificate expires in 10 days.*", output)
        assert re.fullmatch("failed: .* whether it needs TLS", check_pacs(tls_port))
        assert re.fullmatch("ok: .*\nfailed: TLS with .*", check_pacs(plain_port, tls=valid_tls, timeout_s=1))
        assert re.fullmatch("failed: .*has expired.*\nskipped: .*", check_pacs(tls_port, tls=expired_tls))
    assert list(archive_directory.iterdir()) == []
