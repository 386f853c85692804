"""The checks `listener` and `listener TLS`."""

import re
import socket

import pytest

from cxrd.doctor.network import check_dicom_listener, check_dicom_listener_tls
from tests.support.certificates import CertificateAuthority
from tests.support.dicom_peers import find_free_port


@pytest.fixture
def check_listener(get_check_output):
    return lambda **settings: get_check_output(check_dicom_listener, listener=settings)


@pytest.fixture
def check_listener_tls(get_check_output):
    return lambda **settings: get_check_output(check_dicom_listener_tls, listener=settings)


def test_listener_check_fails_only_while_port_is_in_use(check_listener):
    port = find_free_port()
    with socket.create_server(("127.0.0.1", port)):
        assert re.match("failed: .*Address already in use; stop the program", check_listener(port=port))
    assert re.match("ok: .* is free, for senders on this machine only", check_listener(port=port))


def test_listener_check_warns_of_port_zero(check_listener):
    assert check_listener(port=0).startswith("warning: port 0")


def test_listener_check_fails_for_non_local_address(check_listener):
    output = check_listener(port=find_free_port(), host="192.0.2.1", senders=[{"ae_title": "A"}])
    assert re.match("failed: .*set `host` to an address of this machine", output)


@pytest.mark.usefixtures("database")  # Its lock makes the check see a running daemon.
def test_listener_check_warns_when_daemon_uses_another_port(check_listener):
    assert re.match("warning: a daemon is running, but not on", check_listener(port=find_free_port()))


@pytest.mark.usefixtures("database")
def test_listener_check_requires_c_echo_from_running_daemon_unless_senders_are_restricted(check_listener, pacs):
    assert re.match("failed: .* does not answer C-ECHO", check_listener(port=pacs.port))
    output = check_listener(port=pacs.port, senders=[{"ae_title": "ROOM1"}])
    assert re.match("ok: .* no C-ECHO was sent, as only its senders may connect", output)


def test_tls_check_warns_of_plain_text_only_off_loopback(check_listener_tls):
    assert check_listener_tls() == ""
    assert re.match("warning: .*unencrypted", check_listener_tls(host="0.0.0.0", senders=[{"ae_title": "A"}]))


def test_tls_check_reports_expiry_of_own_and_trusted_certificates(check_listener_tls, tmp_path):
    authority = CertificateAuthority(tmp_path)
    expiring_authority = CertificateAuthority(tmp_path, "expiring-authority", (-1, 5))
    valid = authority.create_credentials("valid")
    expiring = authority.create_credentials("expiring", validity_days=(-1, 10))
    expired = authority.create_credentials("expired", validity_days=(-9, -1))

    assert re.fullmatch("ok: .*valid.pem .* 365 more days", check_listener_tls(tls=valid.to_config()))
    output = check_listener_tls(tls=valid.to_config(trusted=expiring_authority.certificate))
    assert re.match("warning: .*expiring-authority.pem expires in 5 days", output)
    assert re.match("warning: .*in 10 days; renew", check_listener_tls(tls=expiring.to_config()))
    assert re.match("failed: .*has expired.*renew", check_listener_tls(tls=expired.to_config()))
