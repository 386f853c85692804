"""Parsing of MDM messages."""

import pytest

from cxrd.storage.database.dictation_status import DictationStatus
from tests.daemon.intake.hl7.parsing import parse_content, parse_dictations, parse_identifiers
from tests.support.hl7 import FINDINGS, build_mdm_message, build_obr, build_obx, build_txa


@pytest.mark.parametrize(
    ("event", "txa_fields", "expected"),
    [
        *((event, {"f17": status}, "final") for event in ("T02", "T04", "T08", "T10") for status in ("AU", "LA")),
        *(("T02", {"f17": status}, "preliminary") for status in ("DI", "DO", "IP", "IN", "PA", "")),
        ("T02", {"f17": "F"}, "final"),
        ("T02", {"f17": "", "f22": "77^Phantom"}, "final"),
        ("T11", {}, "retraction"),
        ("T04", {"f19": "CA"}, "retraction"),
    ],
)
def test_event_and_txa_determine_preliminary_final_or_retraction(event, txa_fields, expected):
    content = parse_content(build_mdm_message(build_txa(**txa_fields), build_obx(f11="F"), event=event))
    assert (content.is_final, content.is_retraction) == (expected == "final", expected == "retraction")
    assert content.findings == ("" if expected == "retraction" else FINDINGS)


def test_unsigned_document_is_preliminary_even_if_observations_are_final():
    obx = build_obx(f"FINDINGS: {FINDINGS}~IMPRESSION: Pneumonia.", f11="F")
    assert not parse_content(build_mdm_message(build_txa(f17="PA"), obx)).is_final


@pytest.mark.parametrize("event", ["T01", "T03"])
def test_notification_without_content_can_be_final(event):
    assert parse_content(build_mdm_message(build_txa(), event=event)).is_final


def test_addendum_event_adds_to_earlier_report():
    assert parse_content(build_mdm_message(event="T06")).is_addendum
    assert not parse_content(build_mdm_message(event="T10")).is_addendum


@pytest.mark.parametrize(
    ("segments", "settings", "expected"),
    [
        ([build_txa()], {}, "ACC000001"),
        ([build_txa()], {"accession_field": "OBR-18"}, "ACC000001"),
        (["ORC|RE", build_obr(2), build_txa()], {}, "ACC000002"),
        (["ORC|RE||A7", build_txa()], {}, "A7"),
        ([build_obr(f3="", f18=""), build_txa()], {}, "ACC000001"),
        ([build_txa(f15="")], {}, "DOCUMENT9"),
    ],
)
def test_accession_number_is_from_order_or_else_txa(segments, settings, expected):
    assert parse_identifiers(build_mdm_message(*segments, build_obx()), **settings).accession_number == expected


@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        ([build_txa(f2="CN", f14="A7", f15="")], {"A7"}),
        ([build_txa(f14="A7~A8", f15="")], {"A7", "A8", "DOCUMENT9"}),
        ([build_txa(f14="A7")], {"A7", "ACC000001"}),
        ([build_txa(f14="ACC000001")], {"ACC000001"}),
        ([build_obr(f18=""), build_txa(f14="A7")], {"A7", "ORDER9"}),
        ([build_obr(), build_txa(f14="A7")], {"ACC000001"}),
    ],
)
def test_placer_order_number_may_be_accession_number(segments, expected):
    dictations = parse_dictations(build_mdm_message(*segments, build_obx()))
    assert sorted(metadata.identifiers.accession_number for metadata, _ in dictations) == sorted(expected)


def test_document_applies_to_each_order():
    message = build_mdm_message("ORC|RE", build_obr(1), "ORC|RE", build_obr(2), build_txa(), build_obx())
    assert [(content.findings, content.is_final) for _, content in parse_dictations(message)] == [(FINDINGS, True)] * 2


@pytest.mark.parametrize(
    "txa", [build_txa(f2="DS", f15=""), build_txa(f19="OB")], ids=["discharge summary", "obsolete"]
)
def test_document_that_is_not_a_current_report_gives_no_dictation(txa):
    assert parse_dictations(build_mdm_message(txa, build_obx())) == []


def test_imaging_report_without_any_number_is_rejected():
    assert parse_content(build_mdm_message(build_txa(f12="", f15=""))).status is DictationStatus.UNREADABLE


def test_document_without_txa_uses_obr_status():
    assert parse_content(build_mdm_message(build_obr(f25="F"), build_obx())).is_final
