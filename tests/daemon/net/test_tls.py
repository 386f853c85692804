"""Certificate errors at start-up, and the real daemon between DCMTK's programs over TLS."""

import re
import ssl
import subprocess

import pytest
from pydicom import dcmread

from cxrd.config import DicomDestination, ListenerConfig
from cxrd.net.tls import create_client_context, create_server_context
from cxrd_models.errors import SetupError
from tests.support.certificates import CLIENT, SERVER, CertificateAuthority
from tests.support.dicom_peers import SR_SOP_CLASSES, build_destination, find_free_port
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.orthanc import isolate_network
from tests.support.processes import TIMEOUT_S, query_database
from tests.support.requirements import require_program

EXPIRED = (-9, -1)
DCMTK_PROFILES = ("--profile-bcp195-nd", "--profile-bcp195-ex")


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path)


def create_listener_context(tls):
    return create_server_context(ListenerConfig(tls=tls))


def create_destination_context(tls):
    return create_client_context(DicomDestination(**build_destination(104, tls=tls)))


@pytest.mark.parametrize(
    ("create_context", "endpoint", "wrong_use"),
    [(create_listener_context, "[listener.tls]", CLIENT), (create_destination_context, "destination pacs", SERVER)],
)
def test_context_error_names_invalid_file_and_hint(authority, tmp_path, create_context, endpoint, wrong_use):
    def write_file(name, content):
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o600)
        return tmp_path / name

    def create_config(name, **options):
        return authority.create_credentials(name, **options).to_config()

    valid = create_config("valid")
    exposed = create_config("exposed")
    exposed["key"].chmod(0o644)
    pem = valid["certificate"].read_bytes()
    der_path = write_file("der", ssl.PEM_cert_to_DER_cert(pem.decode()))
    corrupt_path = write_file("broken", pem[:99] + pem[230:])
    expired_authority = CertificateAuthority(tmp_path, "retired", EXPIRED)
    for tls, message in [
        (valid | {"key": tmp_path / "absent"}, "cannot read .*absent: No such file or directory; correct `key`"),
        (valid | {"trusted": tmp_path}, "Is a directory; correct `trusted`"),
        (valid | {"certificate": der_path}, "der contains no certificate in PEM .*correct `certificate`, or convert"),
        (valid | {"key": valid["certificate"]}, "valid.pem contains no private key in PEM"),
        (valid | {"trusted": write_file("empty", b"")}, "empty contains no certificate in PEM .*correct `trusted`"),
        (valid | {"certificate": corrupt_path}, "broken or .*valid.key is corrupt; copy both again"),
        (valid | {"trusted": corrupt_path}, "broken is corrupt; copy it again"),
        (valid | {"key": create_config("other")["key"]}, "other.key is not the key of .*valid.pem; use a matching"),
        (valid | {"key": create_config("rsa", rsa_bits=2048)["key"]}, "rsa.key is not the key of"),
        (exposed, "exposed.key is accessible to every user; run `chmod o= "),
        (create_config("locked", passphrase=b"word"), "locked.key has a passphrase; write it without"),
        (create_config("weak", rsa_bits=1024), "weak.pem is too weak; have one issued"),
        (create_config("old", validity_days=EXPIRED), r"old.pem \(certificate has expired\); renew it"),
        (create_config("early", validity_days=(1, 9)), "not yet valid.* set this machine's clock"),
        (create_config("use", uses=[wrong_use]), "must allow serverAuth"),
        (valid | {"trusted": expired_authority.certificate}, "in .*retired.pem has expired; add"),
    ]:
        with pytest.raises(SetupError, match=f"^{re.escape(endpoint)}: .*{message}"):
            create_context(tls)


def test_client_context_rejects_invalid_server_name(authority):
    with pytest.raises(SetupError, match="is not a host name; correct `server_name`"):
        create_destination_context(authority.create_credentials("cxrd").to_config(server_name=".example"))


@pytest.mark.parametrize(
    ("create_context", "use"), [(create_listener_context, SERVER), (create_destination_context, CLIENT)]
)
def test_context_accepts_single_use_certificate_and_warns_only_near_expiry(authority, caplog, create_context, use):
    assert create_context(authority.create_credentials("fresh", uses=[use]).to_config())
    assert caplog.messages == []
    assert create_context(authority.create_credentials("ageing", validity_days=(-1, 10)).to_config())
    assert "ageing.pem expires in 10 days; renew it" in caplog.text


def test_context_warns_about_plaintext_except_on_loopback(caplog):
    for host in ("127.0.0.1", "::1", "localhost", "192.0.2.10", "pacs.example"):
        assert create_client_context(DicomDestination(**build_destination(104, name=host, host=host))) is None
    for host in ("127.0.0.1", "192.0.2.1"):
        assert create_server_context(ListenerConfig(host=host, senders=[{"ae_title": "ROOM1"}])) is None
    endpoints = [message.partition(" has no ")[0] for message in caplog.messages]
    assert endpoints == ["destination 192.0.2.10", "destination pacs.example", "the DICOM listener"]


def test_daemon_exits_at_start_with_expired_certificate(start_daemon, authority):
    tls = authority.create_credentials("old", validity_days=EXPIRED).to_config()
    for settings in ({"listener": {"tls": tls}}, {"destinations": [build_destination(find_free_port(), tls=tls)]}):
        daemon = start_daemon(**settings)
        assert daemon.wait() == 1
        assert re.fullmatch("cxrd: .*old.pem .*has expired.*", daemon.log.splitlines()[-1])
        assert "ready" not in daemon.log


def test_daemon_interoperates_with_dcmtk_in_each_bcp195_profile(start_daemon, authority, tmp_path, cleanup):
    def run_storescu(*options):
        command = [require_program("storescu"), *options, "--call", "CXRD", "127.0.0.1", str(daemon.port), film_path]
        return subprocess.run(command, check=False, timeout=TIMEOUT_S).returncode

    def start_storescp(profile, archive_directory):
        archive_directory.mkdir()
        port = find_free_port()
        options = [*pacs.dcmtk_options, profile, "--output-directory", archive_directory]
        process = cleanup.enter_context(subprocess.Popen([require_program("storescp"), *options, str(port)]))
        cleanup.callback(process.kill)
        return build_destination(port, archive_directory.name, tls=local.to_config(server_name="pacs"))

    local, modality, pacs = (authority.create_credentials(name, rsa_bits=2048) for name in ("cxrd", "room1", "pacs"))
    film = make_chest_film(pixels=make_chest_pixels(size=(3000, 2500)))
    film_path = save_dataset(film, tmp_path / "film")
    archive_by_profile = {profile: tmp_path / profile.removeprefix("--") for profile in DCMTK_PROFILES}
    with isolate_network():  # storescp cannot bind a single address
        daemon = start_daemon(
            listener={"tls": local.to_config(), "senders": [{"certificate_name": "room1"}]},
            destinations=[start_storescp(profile, archive) for profile, archive in archive_by_profile.items()],
        )
        assert run_storescu() != 0
        for profile in DCMTK_PROFILES:
            assert run_storescu("--anonymous-tls", "--add-cert-file", authority.certificate, profile) != 0
            assert run_storescu(*pacs.dcmtk_options, profile) != 0
        assert query_database(daemon.state_directory, "SELECT * FROM instances") == []
        for profile in DCMTK_PROFILES:
            assert run_storescu(*modality.dcmtk_options, profile) == 0
        daemon.wait_for_log("delivered: status 0000", len(DCMTK_PROFILES) * len(SR_SOP_CLASSES))

    (spooled_path,) = daemon.state_directory.glob("spool/*.dcm")
    assert dcmread(spooled_path).PixelData == film.PixelData
    expected = {(sop_class, film.PatientID) for sop_class in SR_SOP_CLASSES}
    for archive_directory in archive_by_profile.values():
        reports = map(dcmread, archive_directory.iterdir())
        assert {(report.SOPClassUID, report.PatientID) for report in reports} == expected
    assert daemon.stop() == 0
