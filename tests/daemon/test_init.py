"""`cxrd init`."""

import re
import sys
from ipaddress import ip_network

import pytest

from cxrd.config import Config, load_config
from cxrd.config.http import User
from tests.support.in_process_cli import run_cxrd

INVALID_PACS_OPTIONS = ["", "host:104", "P@host", "P@h:0", "P@h:99999", f"{'P' * 17}@h:1", "\x1b@h:1"]
INVALID_SENDER_OPTIONS = ["XRAY1", "192.0.2.1", "XRAY1@room1"]
INVALID_BUNDLE_OPTIONS = ["a\nshadow = true", "\udcff"]


def test_init_writes_short_file_with_default_settings(tmp_path):
    output = run_cxrd(tmp_path, "init", "--no-http").stdout
    config_path = tmp_path / "cxrd.toml"
    expected = Config(bundle=tmp_path / "bundles/starter", state_dir=tmp_path / "state", max_study_age_days=7)
    assert load_config(config_path) == expected
    assert len(config_path.read_text().splitlines()) < 45
    for step in ("cxrd export", "modalities", "[[destinations]]", "`applications`", "cxrd doctor --config cxrd.toml"):
        assert step in output
    assert "cxrd serve" in output
    assert "password" not in output


def test_init_creates_http_user_and_prints_its_password_once(tmp_path):
    password = run_cxrd(tmp_path, "init").stdout.split()[-1]
    http = load_config(tmp_path / "cxrd.toml").http
    assert http.is_loopback
    assert http.is_anonymous_allowed
    assert [(user.name, user.digest) for user in http.users] == [("admin", User.hash_password(password))]
    assert password not in (tmp_path / "cxrd.toml").read_text()


def test_init_omits_http_without_its_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "cxrd.web", raising=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    run_cxrd(tmp_path, "init")
    assert load_config(tmp_path / "cxrd.toml").http is None


def test_init_trusts_only_named_hl7_applications(tmp_path):
    run_cxrd(tmp_path, "init", "--hl7-sender", "RIS@192.0.2.30", "--hl7-sender", 'Speech "2"@192.0.2.30')
    hl7 = load_config(tmp_path / "cxrd.toml").hl7
    assert (hl7.host, hl7.addresses) == ("0.0.0.0", (ip_network("192.0.2.30"),))
    assert hl7.applications == {"RIS", 'Speech "2"'}


@pytest.mark.parametrize("options", [[], ["--shadow", "--pacs", "P@pacs:1", "--sender", "A@192.0.2.1"]])
def test_init_writes_file_that_loads_with_examples_uncommented(tmp_path, options):
    run_cxrd(tmp_path, "init", *options)
    config_path = tmp_path / "cxrd.toml"
    config_path.write_text(re.sub(r"(?m)^# (?![A-Z])", "", config_path.read_text()))  # Prose starts with a capital.
    config = load_config(config_path)
    assert len(config.listener.senders) == len(config.destinations) == len(config.watch) == 1
    assert config.shadow
    assert config.hl7.applications == {"RIS"}


def test_init_needs_no_further_edits_when_all_options_are_given(tmp_path):
    bundle_name = 'a "b" \\ {{ c }} $d é 🩻'
    (tmp_path / bundle_name).mkdir()
    options = ["--config", "new site/c.toml", "--bundle", bundle_name, "--state-dir", "s", "--shadow"]
    options += ["--pacs", "MY@PACS@pacs.example:104", "--sender", "A@192.0.2.21", "--sender", "B #@192.0.2.0/24"]
    output = run_cxrd(tmp_path, "init", *options).stdout

    config = load_config(tmp_path / "new site/c.toml")
    assert (config.bundle, config.state_dir, config.shadow) == (tmp_path / bundle_name, tmp_path / "s", True)
    (pacs,) = config.destinations
    assert (pacs.ae_title, pacs.host, pacs.port) == ("MY@PACS", "pacs.example", 104)
    network_by_ae_title = {sender.ae_title: sender.network for sender in config.listener.senders}
    assert network_by_ae_title == {"A": ip_network("192.0.2.21"), "B #": ip_network("192.0.2.0/24")}
    assert config.listener.host == "0.0.0.0"
    assert "--config 'new site/c.toml'" in output
    assert not re.search("export|In the file", output)


def test_init_accepts_ipv6_addresses(tmp_path):
    run_cxrd(tmp_path, "init", "--pacs", "PACS@[2001:db8::1]:104", "--sender", "A@2001:db8::2")
    config = load_config(tmp_path / "cxrd.toml")
    assert config.listener.host == "::"
    assert config.destinations[0].host == "2001:db8::1"


def test_init_never_overwrites_a_file_or_follows_a_link(tmp_path):
    (tmp_path / "cxrd.toml").write_text("original")
    (tmp_path / "link").symlink_to("target")
    assert "cxrd.toml already exists" in run_cxrd(tmp_path, "init").error
    assert "link already exists" in run_cxrd(tmp_path, "init", "--config", "link").error
    error = run_cxrd(tmp_path, "init", "--config", "cxrd.toml/inner").error
    assert "cannot write cxrd.toml/inner: Not a directory" in error
    assert (tmp_path / "cxrd.toml").read_text() == "original"
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize(
    ("option", "value"),
    [("--pacs", value) for value in INVALID_PACS_OPTIONS]
    + [("--sender", value) for value in INVALID_SENDER_OPTIONS]
    + [("--hl7-sender", value) for value in INVALID_SENDER_OPTIONS]
    + [("--bundle", value) for value in INVALID_BUNDLE_OPTIONS],
)
def test_init_quotes_invalid_option_in_error_and_writes_nothing(tmp_path, option, value):
    error = run_cxrd(tmp_path, "init", option, value).error
    assert error.startswith("cxrd: ")
    assert repr(value)[1:] in error  # The opening quote is omitted, because a path is made absolute.
    assert error.isprintable()
    assert list(tmp_path.iterdir()) == []
