"""The DICOM destination: negotiation, misbehaving peers and TLS."""

import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydicom import uid
from pynetdicom import evt

from cxrd.reports import SR_KINDS
from cxrd.storage.database import outbox
from tests.support.certificates import CertificateAuthority

pytestmark = pytest.mark.slow

A_ASSOCIATE_AC_TYPE = 2
P_DATA_TF_TYPE = 4
TLS_HANDSHAKE_RECORD_TYPE = 22


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path)


def list_stored_uids(pacs):
    return [dataset.SOPInstanceUID for dataset in pacs.stored]


def register_sent_pdu_handler(pacs, handler):
    pacs._entity._servers[0].bind(evt.EVT_DATA_SENT, handler)


def test_pacs_that_stalls_inside_a_pdu_times_out(harness):
    harness.enqueue_revision()
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        delays_future = pool.submit(harness.run_dispatcher, server.getsockname()[1], max_delay_count=1, timeout_s=0.3)
        with server.accept()[0] as connection:
            connection.sendall(b"\x02\0\0\0\1\0")  # the header of a 256-byte A-ASSOCIATE-AC
            assert delays_future.result(30) == [1]
    assert harness.list_states() == ["pending"]


def test_second_report_is_resent_if_pacs_aborts_after_first(harness, pacs, monkeypatch):
    record_attempt = outbox.record_attempt

    def record_attempt_and_abort(*arguments):
        record_attempt(*arguments)
        for association in pacs._entity.active_associations:
            association.abort()

    monkeypatch.setattr(outbox, "record_attempt", record_attempt_and_abort)
    report_uids = harness.enqueue_revision(kinds=SR_KINDS)

    assert harness.run_dispatcher(pacs.port, timeout_s=3600) == [1]
    assert list_stored_uids(pacs) == report_uids
    assert harness.list_states() == ["delivered"] * 2


def test_duplicate_response_is_not_attributed_to_next_report(harness, start_pacs):
    pacs, duplicated_pdus = start_pacs(answers=[0, 0xA900, 0xA900]), []

    def send_first_response_again(event):
        if event.data[0] == P_DATA_TF_TYPE and len(pacs.attempts) == 1 and not duplicated_pdus:
            duplicated_pdus.append(event.data)
            event.assoc.dul.socket.socket.send(event.data)

    register_sent_pdu_handler(pacs, send_first_response_again)
    harness.enqueue_revision(kinds=SR_KINDS)
    harness.run_dispatcher(pacs.port)

    assert len(duplicated_pdus) == 1
    assert harness.list_states() == ["delivered", "dead_lettered"]


def test_rejected_association_is_logged_with_reason(harness, pacs, caplog):
    harness.enqueue_revision()
    harness.run_dispatcher(pacs.port, max_delay_count=1, ae_title="WRONG")
    assert "rejected the association: Called AE title not recognised" in caplog.text
    assert harness.list_states() == ["pending"]


@pytest.mark.parametrize(
    ("syntaxes", "max_pdu", "expected_syntax"),
    [
        ([uid.ImplicitVRLittleEndian], 4096, uid.ImplicitVRLittleEndian),
        ([uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian], 0, uid.ExplicitVRLittleEndian),
    ],
)
def test_explicit_vr_is_preferred_to_implicit_vr(harness, start_pacs, syntaxes, max_pdu, expected_syntax):
    pacs = start_pacs(syntaxes=syntaxes, max_pdu=max_pdu)
    report_uids = harness.enqueue_revision(kinds=SR_KINDS)
    harness.run_dispatcher(pacs.port)
    assert list_stored_uids(pacs) == report_uids
    assert {dataset.file_meta.TransferSyntaxUID for dataset in pacs.stored} == {expected_syntax}


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_tls_sends_reports_only_after_mutual_verification(harness, start_pacs, authority, tmp_path, caplog, version):
    def start_tls_pacs(name, **certificate_options):
        credentials = authority.create_credentials(name, **certificate_options)
        return start_pacs(tls=credentials.create_context(server=True, version=version))

    own_credentials, other_authority = authority.create_credentials("cxrd"), CertificateAuthority(tmp_path, "other")
    valid_tls = own_credentials.to_config()
    untrusted_tls = other_authority.create_credentials("stranger").to_config(trusted=authority.certificate)
    valid_pacs = start_tls_pacs("pacs.example")
    report_uids = harness.enqueue_revision(kinds=SR_KINDS)

    for pacs, tls, expected_cause in [
        (valid_pacs, valid_tls | {"server_name": "else.example"}, "not valid for 'else.example'.*set `server_name`"),
        (start_tls_pacs("no-ip", has_alternative_names=False), valid_tls, "for '127.0.0.1'.*set `server_name`"),
        (valid_pacs, valid_tls | {"trusted": other_authority.certificate}, "or its issuer to `trusted`"),
        (start_tls_pacs("expired", validity_days=(-9, -1)), valid_tls, "has expired"),
        (valid_pacs, untrusted_tls, "cxrd's certificate"),
        (start_pacs(), valid_tls, "does not speak TLS|check that it uses TLS"),
    ]:
        caplog.clear()
        assert harness.run_dispatcher(pacs.port, max_delay_count=1, tls=tls, timeout_s=2) == [1]
        assert re.search(f"TLS with PACS at 127.0.0.1:{pacs.port} failed: .*({expected_cause})", caplog.text)
        assert pacs.attempts == []
        assert harness.list_states() == ["pending"] * 2

    assert harness.run_dispatcher(valid_pacs.port, tls=valid_tls) == []
    assert list_stored_uids(valid_pacs) == report_uids


def test_stalled_tls_handshake_times_out_and_sends_only_client_hello(harness, authority):
    harness.enqueue_revision()
    tls = authority.create_credentials("cxrd").to_config()
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert harness.run_dispatcher(server.getsockname()[1], max_delay_count=1, timeout_s=0.3, tls=tls) == [1]
        with server.accept()[0] as connection, connection.makefile("rb") as stream:
            received_bytes = stream.read()

    record_header, record_body = received_bytes[:5], received_bytes[5:]
    assert record_header[0] == TLS_HANDSHAKE_RECORD_TYPE
    assert len(record_body) == int.from_bytes(record_header[3:])
    assert harness.list_states() == ["pending"]


def test_partial_tls_record_from_pacs_does_not_block_sending(harness, start_pacs, authority):
    """Like a late session ticket or a key update, it makes the socket readable but yields no PDU."""

    def send_partial_record(event):
        if event.data[0] == A_ASSOCIATE_AC_TYPE:
            socket.socket.sendall(event.assoc.dul.socket.socket, b"\x17\x03")

    pacs = start_pacs(tls=authority.create_credentials("pacs").create_context(server=True))
    register_sent_pdu_handler(pacs, send_partial_record)
    harness.enqueue_revision()
    tls = authority.create_credentials("cxrd").to_config()
    harness.run_dispatcher(pacs.port, max_delay_count=1, timeout_s=5, tls=tls)
    assert len(pacs.attempts) == 1
