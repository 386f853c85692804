"""Which peers get an association: the list of senders, and TLS."""

import ssl

import pytest
from pydicom import dcmread

from cxrd.config import ListenerConfig
from tests.support.certificates import SERVER, CertificateAuthority
from tests.support.dicom_peers import capture_store_pdus, open_association, send_instances
from tests.support.images import make_chest_film, make_chest_pixels
from tests.support.processes import query_database, wait_until
from tests.support.storage_scp import (
    A_ABORT,
    A_ASSOCIATE_AC,
    A_RELEASE_RP,
    P_DATA_TF,
    can_associate,
    connect_socket,
    exchange_pdu,
    make_small_film,
    make_tls_options,
)

TLS_VERSIONS = (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3)


def test_scp_accepts_only_listed_senders_with_correct_called_ae_title(start_scp, caplog):
    port = start_scp(senders=[{"ae_title": "ROOM1", "address": "127.0.0.1"}])
    with open_association(port, calling="ROOM1") as association:
        assert association.send_c_echo().Status == 0
    for ae_titles in ({"calling": "ROOM2"}, {"calling": "ROOM1", "called": "OTHER"}):
        with open_association(port, **ae_titles) as association:
            assert association.is_rejected
    wait_until(lambda: "ROOM2 at 127.0.0.1 calling CXRD: Calling AE title not recognised" in caplog.text)
    wait_until(lambda: "ROOM1 at 127.0.0.1 calling OTHER: Called AE title not recognised" in caplog.text)

    assert not can_associate(port, calling="ROOM1", bind_address=("127.0.0.2", 0))
    assert "refused a connection from 127.0.0.2" in caplog.text


def test_scp_accepts_nul_padded_ae_titles_and_logs_blank_one(start_scp, open_connection, caplog):
    port = start_scp(senders=[{"ae_title": "MODALITY"}])
    request = capture_store_pdus(port, make_small_film())[0]
    called, calling = request[10:26], request[26:42]
    for ae_titles, expected_pdu_type in [
        ((called + calling).replace(b" ", b"\0"), A_ASSOCIATE_AC),
        (called + b" " * 16, A_ABORT),
    ]:
        with open_connection(port) as connection:
            assert exchange_pdu(connection, request[:10] + ae_titles + request[42:])[0] == expected_pdu_type
    wait_until(lambda: "could not decode the association request from 127.0.0.1" in caplog.text)


def test_scp_accepts_no_context_if_sender_check_raises(start_scp, monkeypatch):
    port = start_scp()
    monkeypatch.setattr(ListenerConfig, "is_sender_allowed", lambda *_: 1 / 0)
    with open_association(port) as association:
        assert association.accepted_contexts == []
        assert len(association.rejected_contexts) == 2


@pytest.mark.slow
@pytest.mark.parametrize("version", TLS_VERSIONS)
@pytest.mark.parametrize("pdu_bytes", [4096, 1 << 20])  # several PDUs per record, and many records per PDU
def test_films_arrive_intact_over_tls(start_scp, database, tls, modality_credentials, version, pdu_bytes):
    films = [make_chest_film(pixels=make_chest_pixels(size=1000)), make_chest_film(1)]
    port = start_scp(tls=tls, max_pdu_bytes=pdu_bytes)
    assert send_instances(port, *films, **make_tls_options(modality_credentials.create_context(version=version))) == [
        0,
        0,
    ]
    rows = query_database(database.directory, "SELECT path FROM instances ORDER BY id")
    assert [dcmread(database.directory / path.decode()) for (path,) in rows] == films


def test_scp_reads_all_pdus_of_one_tls_record_and_sends_close_notify(start_scp, tls, modality_credentials):
    port = start_scp(tls=tls, idle_timeout_s=600)
    options = make_tls_options(modality_credentials.create_context())
    request, *store_pdus, release = capture_store_pdus(port, make_small_film(), **options)
    context = modality_credentials.create_context()
    context.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF
    with (
        connect_socket(port) as plain_socket,
        context.wrap_socket(plain_socket, server_hostname="cxrd", suppress_ragged_eofs=False) as connection,
    ):
        assert exchange_pdu(connection, request)[0] == A_ASSOCIATE_AC
        assert exchange_pdu(connection, b"".join(store_pdus))[0] == P_DATA_TF
        assert exchange_pdu(connection, release)[0] == A_RELEASE_RP
        assert connection.recv(1) == b""


@pytest.mark.parametrize("version", TLS_VERSIONS)
def test_scp_requires_valid_certificate_from_trusted_issuer(start_scp, tls, authority, tmp_path, caplog, version):
    port = start_scp(tls=tls)
    anonymous = ssl.create_default_context(cafile=authority.certificate)
    untrusted = CertificateAuthority(tmp_path, "other").create_credentials("untrusted").create_context()
    untrusted.load_verify_locations(authority.certificate)
    expired = authority.create_credentials("old", validity_days=(-9, -1)).create_context()
    server_only = authority.create_credentials("server", uses=[SERVER]).create_context()
    for context, message in [
        (anonymous, "the peer sent no certificate"),
        (untrusted, "add it or its issuer to `trusted`"),
        (expired, "(certificate has expired); renew it"),
        (server_only, "a sender's clientAuth"),
    ]:
        context.verify_flags = ssl.VERIFY_DEFAULT
        context.maximum_version = version
        assert not can_associate(port, context)
        wait_until(lambda message=message: message in caplog.text)


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion.TLSv1_1 is deprecated")
@pytest.mark.parametrize(
    ("version", "ciphers", "message"),
    [
        (ssl.TLSVersion.TLSv1_1, "ALL", "neither TLS 1.2 nor 1.3"),
        (ssl.TLSVersion.TLSv1_2, "AES256-GCM-SHA384", "no cipher suite of BCP 195"),  # no forward secrecy
        (ssl.TLSVersion.TLSv1_2, "ECDHE-RSA-AES256-SHA384", "no cipher suite of BCP 195"),  # CBC
    ],
)
def test_scp_refuses_old_tls_versions_and_weak_ciphers(
    start_scp, authority, modality_credentials, caplog, version, ciphers, message
):
    port = start_scp(tls=authority.create_credentials("cxrd", rsa_bits=2048).to_config())
    context = modality_credentials.create_context(version=version)
    context.set_ciphers(f"{ciphers}:@SECLEVEL=0")
    assert not can_associate(port, context)
    wait_until(lambda: message in caplog.text)


def test_scp_refuses_and_explains_tls_on_only_one_side(start_scp, tls, modality_credentials, caplog):
    assert not can_associate(start_scp(tls=tls))
    wait_until(lambda: "the peer does not speak TLS" in caplog.text)
    assert not can_associate(start_scp(), modality_credentials.create_context())
    wait_until(lambda: "the peer started a TLS handshake; add [listener.tls]" in caplog.text)


def test_scp_trusts_single_device_without_issuer(start_scp, tls, authority, modality_credentials):
    port = start_scp(tls=tls | {"trusted": modality_credentials.certificate})
    assert can_associate(port, modality_credentials.create_context())
    assert not can_associate(port, authority.create_credentials("workstation").create_context())


def test_scp_matches_sender_by_certificate_name(start_scp, tls, authority, modality_credentials, caplog):
    senders = [{"ae_title": "MODALITY", "certificate_name": "Room1.example"}, {"certificate_name": "room 2"}]
    port = start_scp(tls=tls, senders=senders)
    assert can_associate(port, modality_credentials.create_context())
    assert can_associate(port, authority.create_credentials("Room 2", has_alternative_names=False).create_context())
    assert not can_associate(port, modality_credentials.create_context(), calling="OTHER")
    assert not can_associate(port, authority.create_credentials("workstation.example").create_context())
    wait_until(lambda: "not recognised, with a certificate for 'workstation.example'" in caplog.text)
