"""Compares the tables of docs/configuration.md with the configuration models."""

import json
import re

import pytest

from cxrd.config import (
    Config,
    DestinationBase,
    DestinationTlsConfig,
    DicomArchive,
    DicomDestination,
    Hl7Config,
    HttpConfig,
    ListenerConfig,
    WatchConfig,
)
from cxrd.config.destinations import get_config_model, list_kinds
from tests.support.manual import read_section, read_table, split_cell

PAGE = "configuration.md"


def assert_table_matches_model(heading, model, keys_documented_elsewhere):
    documented_defaults = {key: default for keys, default, _ in read_table(PAGE, heading) for key in split_cell(keys)}
    assert documented_defaults.keys() == model.model_fields.keys() - keys_documented_elsewhere
    for key, documented_default in documented_defaults.items():
        field = model.model_fields[key]
        if field.is_required():
            expected_texts = ["required"]
        elif field.default == "":
            expected_texts = ["empty", "none"]
        elif field.default in (None, (), frozenset()):
            expected_texts = ["none", "all"]
        else:
            expected_texts = [json.dumps(field.default, default=sorted).strip('"')]
        assert documented_default in expected_texts, key


@pytest.mark.parametrize(
    ("heading", "model", "nested_tables"),
    [
        ("Configuration", Config, {"listener", "destinations", "watch", "archives", "hl7", "http"}),
        ("`[listener]`", ListenerConfig, {"senders"}),
        ("`[[destinations]]`", DicomDestination, set()),
        ("`[[watch]]`", WatchConfig, set()),
        ("`[[archives]]`", DicomArchive, set()),
        ("`[hl7]`", Hl7Config, set()),
        ("`[http]`", HttpConfig, set()),
    ],
)
def test_reference_lists_every_key_and_default(heading, model, nested_tables):
    assert_table_matches_model(heading, model, nested_tables)


@pytest.mark.parametrize("kind", [kind for kind in list_kinds() if kind != "dicom"])
def test_reference_lists_every_key_of_destination_kind(kind):
    heading, model = f'`kind = "{kind}"`', get_config_model(kind)
    introduction = read_section(PAGE, heading).partition("|")[0]
    keys_shared_with_dicom = set(re.findall(r"`(\w+)`", introduction))
    for key in keys_shared_with_dicom:
        assert model.model_fields[key].default == DicomDestination.model_fields[key].default, key
    assert_table_matches_model(heading, model, keys_shared_with_dicom | DestinationBase.model_fields.keys())


def test_reference_lists_every_tls_key():
    assert {key for key, _ in read_table(PAGE, "TLS")} == DestinationTlsConfig.model_fields.keys()
