"""The released configuration keys with their defaults, the environment variables, and the systemd files."""

import json
import os
from pathlib import Path

import pytest
from pydantic import BaseModel
from typer.testing import CliRunner

from cxrd.cli import app
from cxrd.config import load_config
from cxrd_models.environment import get_cache_directory
from cxrd_models.errors import SetupError

UNIT_DIRECTORY = Path(__file__).parents[2] / "systemd"
DIGEST = "sha256:" + "0" * 64
TLS_FILES = {"certificate": "/c.pem", "key": "/k.pem", "trusted": "/t.pem"}
DESTINATION_DEFAULTS = {"senders": None, "studies": "all", "not_analysed": "frontal", "max_retry_s": 60}
DESTINATION_DEFAULTS |= {"findings": ["Pneumonia"]}
DEFAULT_REPORTS = {"reports": ["tid1500", "tid2000"]}
HL7_DEFAULTS = {"character_set": "UNICODE UTF-8", "processing_id": "P"}
DICOM_DESTINATION = {"name": "d", "ae_title": "PACS", "host": "127.0.0.1", "port": 104}
DICOMWEB_DESTINATION = {"name": "d", "kind": "dicomweb", "url": "http://127.0.0.1/dicom-web"}
HL7_DESTINATION = {"name": "d", "kind": "hl7", "host": "127.0.0.1", "port": 2575}
CHARACTER_SETS = ["UNICODE UTF-8", *(f"8859/{part}" for part in (1, 2, 3, 4, 5, 6, 7, 8, 9, 15))]


def format_toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {format_toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_toml_value, value)) + "]"
    return json.dumps(value)


def to_plain_value(value):
    """Convert a parsed configuration value to dictionaries, lists, strings and numbers."""
    if isinstance(value, BaseModel):
        return {key: to_plain_value(item) for key, item in value}
    if isinstance(value, tuple | frozenset):
        return [to_plain_value(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
    return value if value is None or isinstance(value, str | int | float) else str(value)


@pytest.fixture
def load_settings(tmp_path):
    def load(**settings):
        settings = {"bundle": "/bundle", "state_dir": "/state"} | settings
        path = tmp_path / "cxrd.toml"
        path.write_text("".join(f"{key} = {format_toml_value(value)}\n" for key, value in settings.items()))
        return load_config(path)

    return load


def test_top_level_and_listener_keys_have_released_defaults(load_settings):
    assert to_plain_value(load_settings()) == {
        "bundle": "/bundle",
        "state_dir": "/state",
        "shadow": False,
        "keep_days": 30,
        "max_study_age_days": None,
        "max_queue": 10000,
        "quiet_s": 5,
        "film_timeout_s": 120,
        "min_free_mb": 500,
        "max_object_mb": 1024,
        "listener": {
            "host": "127.0.0.1",
            "ae_title": "CXRD",
            "port": 11112,
            "senders": [],
            "max_associations": 32,
            "max_pdu_bytes": 1048576,
            "request_timeout_s": 30,
            "idle_timeout_s": 120,
            "tls": None,
        },
        "hl7": None,
        "http": None,
        "destinations": [],
        "watch": [],
        "archives": [],
    }


def test_listener_sender_and_tls_keys_are_released(load_settings):
    senders = [{"ae_title": "ROOM1"}, {"address": "192.0.2.1"}, {"network": "192.0.2.0/24", "certificate_name": "a"}]
    listener = to_plain_value(load_settings(listener={"senders": senders, "tls": TLS_FILES}).listener)
    assert listener["tls"] == TLS_FILES
    assert listener["senders"] == [
        {"ae_title": "ROOM1", "network": None, "certificate_name": None},
        {"ae_title": None, "network": "192.0.2.1/32", "certificate_name": None},
        {"ae_title": None, "network": "192.0.2.0/24", "certificate_name": "a"},
    ]


def test_hl7_keys_have_released_defaults(load_settings):
    assert to_plain_value(load_settings(hl7={}).hl7) == HL7_DEFAULTS | {
        "host": "127.0.0.1",
        "port": 2575,
        "addresses": [],
        "applications": [],
        "accession_field": None,
        "assigning_authority": None,
        "identifier_type": None,
        "max_message_mb": 16,
        "max_connections": 16,
        "message_timeout_s": 30,
        "idle_timeout_s": 3600,
        "tls": None,
    }
    assert to_plain_value(load_settings(hl7={"tls": TLS_FILES}).hl7.tls) == TLS_FILES


def test_http_keys_have_released_defaults(load_settings):
    assert to_plain_value(load_settings(http={}).http) == {
        "host": "127.0.0.1",
        "port": 8080,
        "users": [],
        "allow_anonymous": False,
        "tls": None,
        "max_requests": 32,
        "request_timeout_s": 30,
        "draft_timeout_s": 30,
        "viewer_url": None,
    }
    settings = {"users": [{"name": "ann", "digest": DIGEST}], "tls": {"certificate": "/c.pem", "key": "/k.pem"}}
    http = to_plain_value(load_settings(http=settings).http)
    assert http["users"] == [{"name": "ann", "digest": DIGEST, "may": ["draft", "metrics", "review", "store"]}]
    assert http["tls"] == TLS_FILES | {"trusted": None}


def test_watch_keys_have_released_defaults(load_settings):
    assert to_plain_value(load_settings(watch=[{"path": "/in"}]).watch) == [
        {"path": "/in", "name": "FOLDER", "settle_s": 1, "rescan_s": 30, "incomplete_s": 600}
    ]


@pytest.mark.parametrize(
    ("required", "defaults"),
    [
        (DICOM_DESTINATION, DEFAULT_REPORTS | {"kind": "dicom", "timeout_s": 30, "tls": None}),
        (
            DICOMWEB_DESTINATION,
            DEFAULT_REPORTS | {"user": None, "password_file": None, "token_file": None, "timeout_s": 30, "tls": None},
        ),
        ({"name": "d", "kind": "folder", "path": "/out"}, DEFAULT_REPORTS),
        (
            HL7_DESTINATION,
            HL7_DEFAULTS
            | {"sending_application": "", "sending_facility": "", "receiving_application": "", "receiving_facility": ""}
            | {"version": "2.5.1", "timeout_s": 30, "tls": None},
        ),
    ],
    ids=["dicom", "dicomweb", "folder", "hl7"],
)
def test_destination_keys_have_released_defaults(load_settings, required, defaults):
    config = load_settings(destinations=[required])
    assert to_plain_value(config.destinations) == [required | DESTINATION_DEFAULTS | defaults]


def test_destination_tls_keys_are_released(load_settings):
    destinations = [
        DICOM_DESTINATION | {"name": "dicom", "tls": TLS_FILES},
        HL7_DESTINATION | {"name": "hl7", "tls": TLS_FILES},
        DICOMWEB_DESTINATION | {"url": "https://127.0.0.1/dicom-web", "tls": {"trusted": "/t.pem"}},
    ]
    assert [to_plain_value(peer.tls) for peer in load_settings(destinations=destinations).destinations] == [
        TLS_FILES | {"server_name": None},
        TLS_FILES | {"server_name": None},
        {"trusted": "/t.pem", "certificate": None, "key": None},
    ]


@pytest.mark.parametrize(
    ("required", "key", "values"),
    [
        (DICOM_DESTINATION, "studies", ["all", "positive"]),
        (DICOM_DESTINATION, "not_analysed", ["frontal", "all", "none"]),
        (DICOM_DESTINATION, "reports", [["tid1500"], ["tid2000"], ["picture"]]),
        (HL7_DESTINATION, "version", ["2.3", "2.3.1", "2.4", "2.5", "2.5.1"]),
        (HL7_DESTINATION, "processing_id", ["P", "T", "D"]),
        (HL7_DESTINATION, "character_set", CHARACTER_SETS),
    ],
)
def test_destination_accepts_released_values(load_settings, required, key, values):
    for value in values:
        (destination,) = load_settings(destinations=[required | {key: value}]).destinations
        assert to_plain_value(destination)[key] == value
    with pytest.raises(SetupError, match=f"destinations.0.{key}"):
        load_settings(destinations=[required | {key: "other"}])


@pytest.mark.parametrize("field", ["OBR-18", "OBR-3"])
def test_hl7_accepts_released_accession_fields(load_settings, field):
    assert load_settings(hl7={"accession_field": field}).hl7.accession_field == field


def test_cache_directory_variable_sets_daemon_cache(load_settings, monkeypatch):
    monkeypatch.delenv("CACHE_DIRECTORY", raising=False)
    assert load_settings().cache_dir == Path("/state/cache")
    monkeypatch.setenv("CACHE_DIRECTORY", "/var/cache/first:/var/cache/second")
    assert load_settings().cache_dir == Path("/var/cache/first")


def test_xdg_cache_home_variable_sets_user_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/var/cache/user")
    assert get_cache_directory() == Path("/var/cache/user/cxrd")


def test_cxrd_config_variable_replaces_config_option(tmp_path):
    path = tmp_path / "from-environment.toml"
    result = CliRunner().invoke(app, ["status"], env={"CXRD_CONFIG": os.fspath(path)})
    assert result.exit_code != 0
    assert path.name in f"{result.output}{result.exception}"


@pytest.mark.parametrize(
    ("file_name", "expected_texts"),
    [
        (
            "cxrd.service",
            [
                "\nExecStart=/opt/cxrd/venv/bin/cxrd serve --config /etc/cxrd/cxrd.toml\n",
                "\nType=notify\n",
                "\nUser=cxrd\nGroup=cxrd\n",
                "\nStateDirectory=cxrd\n",
                "\nCacheDirectory=cxrd\n",
                "\nEnvironment=XDG_CACHE_HOME=/var/cache/cxrd\n",
            ],
        ),
        ("cxrd-nvidia.service", ["\nType=oneshot\n"]),
        ("nvidia.conf", ["\nWants=cxrd-nvidia.service\n", "\nEnvironment=CUDA_CACHE_PATH=/var/cache/cxrd/cuda\n"]),
        ("sysusers.conf", ['u cxrd - "cxrd daemon" /var/lib/cxrd\n']),
        (
            "install.sh",
            [
                "usage: install.sh WHEELS cpu|gpu",
                "${DESTDIR:",
                "${PYTHON:-/usr/bin/python3}",
                "/opt/cxrd/venv\n",
                "/etc/systemd/system\n",
                "/etc/cxrd/cxrd.toml\n",
                "/usr/local/bin/cxrd\n",
                "/etc/sysusers.d/cxrd.conf",
                "/cxrd.service.d/nvidia.conf",
                "--bundle /opt/cxrd/bundle --state-dir /var/lib/cxrd",
            ],
        ),
    ],
)
def test_systemd_file_has_released_names_and_paths(file_name, expected_texts):
    content = (UNIT_DIRECTORY / file_name).read_text()
    assert [text for text in expected_texts if text not in content] == []
