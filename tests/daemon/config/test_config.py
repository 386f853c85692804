import subprocess
import sys
import textwrap
from importlib import import_module

import pytest

from cxrd.config import ListenerConfig, load_config
from cxrd.config.destinations import KINDS_PACKAGE
from cxrd_models.errors import SetupError

REQUIRED_KEYS = 'bundle = "bundles/starter"\nstate_dir = "state"\n'
PACS = '[[destinations]]\nname = "pacs"\nae_title = "PACS"\nhost = "127.0.0.1"\nport = 4242\n'


def load_text(directory, text):
    (directory / "cxrd.toml").write_text(text, "utf-8")
    return load_config(directory / "cxrd.toml")


def test_load_config_applies_defaults_and_resolves_paths_against_file(tmp_path):
    config = load_text(tmp_path, REQUIRED_KEYS + PACS + '[[watch]]\npath = "in"\n[[watch]]\npath = "/srv/in"')
    assert config.bundle == tmp_path / "bundles/starter"
    assert config.state_dir == tmp_path / "state"
    assert [str(watch.path) for watch in config.watch] == [str(tmp_path / "in"), "/srv/in"]
    assert (config.listener.ae_title, config.listener.host, config.listener.port) == ("CXRD", "127.0.0.1", 11112)
    assert config.destinations[0].reports == {"tid1500", "tid2000"}


def test_load_config_accepts_byte_order_mark_and_crlf(tmp_path):
    text = REQUIRED_KEYS + PACS
    assert load_text(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == load_text(tmp_path, text)


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-16", "is UTF-16"), ("utf-16-be", "is UTF-16"), ("utf-32", "UTF-32"), ("cp1252", "line 3, is not UTF-8")],
)
def test_load_config_names_wrong_encoding(tmp_path, encoding, message):
    (tmp_path / "cxrd.toml").write_text(REQUIRED_KEYS + "# Röntgen", encoding)
    with pytest.raises(SetupError, match=f"{message}.*save .* as UTF-8"):
        load_config(tmp_path / "cxrd.toml")


@pytest.mark.parametrize("host", ["pacs", "pacs_1.example.", "röntgen.example", "::1", "fe80::1%eth0"])
def test_load_config_accepts_host_names_and_addresses(tmp_path, host):
    assert load_text(tmp_path, REQUIRED_KEYS + PACS.replace("127.0.0.1", host)).destinations[0].host == host


def test_load_config_expands_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert load_text(tmp_path, REQUIRED_KEYS.replace('"state"', '"~/state"')).state_dir == tmp_path / "home/state"


@pytest.mark.parametrize(
    ("text", "message"), [('state_dir = "state"', "bundle: Field required"), ("bundle = ", "not valid TOML")]
)
def test_load_config_rejects_incomplete_file(tmp_path, text, message):
    with pytest.raises(SetupError, match=message):
        load_text(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[listener]\nprot = 1", "listener.prot: unknown key"),
        ("[listener]\nport = 70000", "listener.port"),
        ('[listener]\nhost = "0.0.0.0"', r"\[\[listener.senders\]\]"),
        ('[listener]\nhost = ""', "listener.host"),
        ('[listener]\nae_title = "SEVENTEEN-LETTERS"', "AE title"),
        ("[[listener.senders]]", "a sender needs"),
        ('[[listener.senders]]\naddress = "room-1"', "listener.senders.0.address"),
        ('[[listener.senders]]\ncertificate_name = "room1"', r"certificate_name needs \[listener.tls\]"),
        ('[listener.tls]\ncertificate = "a"\nkey = "b"', "listener.tls.trusted: Field required"),
        (PACS + "tls = true", "destinations.0.tls: must be one table"),
        ("max_object_mb = 2000", "max_object_mb: .* 1024"),
        (PACS + PACS, "unique name, but 2 are named 'pacs'"),
        (PACS + 'reports = ["pdf"]', "tid1500"),
        (PACS + "reports = []", "destinations.0.reports"),
        (PACS + 'kind = "ftp"', "destinations.0: `kind` must be dicom, dicomweb, folder or hl7, not 'ftp'"),
        (PACS + "kind = [1]", "destinations.0: `kind` must be"),
        ('destinations = ["pacs"]', "destinations.0: must be one table"),
        (PACS.replace("[[destinations]]", "[destinations]"), r"destinations: .*\[\[double brackets"),
        ("[[listener]]", "listener: must be one table"),
        (PACS + 'reports = "tid1500"', "reports: must be a list"),
        ("quiet_s = nan", "quiet_s"),
        (PACS + 'studies = "positive"\nfindings = ["effusion"]', "findings.0: 'effusion' is not .* Pleural Effusion"),
        (PACS + 'findings = ["Pleural Effusion"]', 'needs studies = "positive"'),
        ("max_study_age_days = 0", "max_study_age_days"),
        (PACS.replace("0.1", "0.1:104"), r'destinations.0.host: .* includes a port; write host = "127.0.0.1" and port'),
        (PACS.replace("127.0.0.1", "[::1]:104"), 'write host = "::1" and port = 104'),
        ('[[destinations]]\nname = "ris"\nkind = "hl7"\nhost = "ris:2575"\nport = 1', "includes a port"),
        ('[hl7]\nhost = "0.0.0.0:2575"', "hl7.host: .* includes a port"),
        ('[http]\nhost = "box.example"', "http.host: .* not an IP address"),
        *(
            (PACS.replace("127.0.0.1", host), "not a host name or an IP address")
            for host in ("", "dicom://pacs", "PACS@pacs", "pacs ", "[::1]", "192.0.2.0/24")
        ),
    ],
)
def test_load_config_names_invalid_key(tmp_path, text, message):
    with pytest.raises(SetupError, match=message):
        load_text(tmp_path, REQUIRED_KEYS + text)


def test_load_config_validates_new_kind_with_model_from_kind_module(tmp_path, monkeypatch, cleanup):
    source = """
        from typing import Literal
        from cxrd.config.base import DicomReportDestination, FilePath

        class PrinterDestination(DicomReportDestination):
            kind: Literal["printer"]
            device: FilePath

            @property
            def address(self):
                return str(self.device)

        CONFIG_MODEL = PrinterDestination
    """
    (tmp_path / "printer.py").write_text(textwrap.dedent(source))
    package = import_module(KINDS_PACKAGE)
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    cleanup.callback(sys.modules.pop, f"{KINDS_PACKAGE}.printer", None)
    text = REQUIRED_KEYS + '[[destinations]]\nname = "ward"\nkind = "printer"\n'

    (destination,) = load_text(tmp_path, text + 'device = "lp0"').destinations
    assert destination.address == str(tmp_path / "lp0")
    with pytest.raises(SetupError, match=r"destinations\.0\.device: Field required"):
        load_text(tmp_path, text)


@pytest.mark.slow
def test_load_config_imports_no_transport_for_built_in_kind(tmp_path):
    load_text(tmp_path, REQUIRED_KEYS + PACS)
    script = "import pathlib, sys, cxrd.config; cxrd.config.load_config(pathlib.Path('cxrd.toml')); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert "cxrd.config.destinations" in module_names
    assert not {"cxrd.delivery", "pynetdicom"} & set(module_names)


@pytest.mark.parametrize(
    ("address", "ae_title", "is_allowed"),
    [
        ("192.0.2.7", "ROOM1", True),
        ("::ffff:192.0.2.7", "ROOM1", True),
        ("192.0.2.8", "ROOM1", False),
        ("192.0.2.7", "OTHER", False),
        ("198.51.100.200", "OTHER", True),
        ("::1", "OTHER", False),
    ],
)
def test_sender_is_allowed_only_if_it_matches_every_key_of_one_entry(address, ae_title, is_allowed):
    senders = [{"ae_title": "ROOM1", "address": "192.0.2.7"}, {"network": "198.51.100.0/24"}]
    assert ListenerConfig(host="0.0.0.0", senders=senders).is_sender_allowed(address, ae_title) is is_allowed
