"""What the destinations receive after retractions, final reports and text from several applications."""

import csv
from itertools import permutations

import pytest

from cxrd.admin.case_export import export_cases
from cxrd.config import Hl7Destination
from cxrd.pipeline.final_report import find_final_report
from cxrd.pipeline.routing import Router
from cxrd.pipeline.runner import Pipeline
from cxrd.storage.database import outbox
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.queries.study_detail import get_study_detail
from tests.daemon.intake.hl7.outcomes import build_timed_message, get_ack_code, get_draft, list_statuses
from tests.support.dictations import make_text_sr
from tests.support.hl7 import (
    FINDINGS,
    RADIOLOGIST,
    build_mdm_message,
    build_message,
    build_msh,
    build_obr,
    build_obx,
    build_pid,
    build_txa,
)
from tests.support.in_process_service import make_scored_film

OTHER_FINDINGS = "Left pleural effusion."
PRELIMINARY = build_timed_message(1)
LATER_HEADER = build_msh(f7="202405060930")


def build_combined_message(**obr_fields):
    orders = ("ORC|CN", build_obr(1, f25=""), "ORC|RE", build_obr(2, **obr_fields))
    return build_message(LATER_HEADER, build_pid(), *orders, build_obx(OTHER_FINDINGS))


def insert_windows_byte(message):
    return message.replace(b"effusion", b"effusion \x96")


FINAL_MESSAGES = {
    "ORU": build_timed_message(30, build_obx(OTHER_FINDINGS), f25="F"),
    "Windows-1252": insert_windows_byte(build_timed_message(30, build_obx(OTHER_FINDINGS), f25="F")),
    "combined": build_combined_message(f25="F"),
    "MDM": build_mdm_message(build_txa(), build_obx(OTHER_FINDINGS), f7="202405060930"),
    "MDM with TXA-14": build_mdm_message(
        build_txa(f14="ACC000001", f15=""), build_obx(OTHER_FINDINGS), f7="202405060930"
    ),
    "notice": build_timed_message(30, build_obx(f"{OTHER_FINDINGS}~AI draft, not reviewed."), f25="F"),
}
RETRACTION_MESSAGES = {
    "OBX-11": build_timed_message(30, build_obx(f11="W")),
    "Windows-1252": insert_windows_byte(build_timed_message(30, build_obx(OTHER_FINDINGS, f11="W"))),
    "combined": build_combined_message(f25="X"),
    "MDM": build_mdm_message(build_txa(), event="T11", f7="202405060930"),
}


@pytest.fixture
def service(service):
    """The in-process service, with the destination "ris" for ORUs as well as "pacs"."""
    router = Router([*service.config.destinations, Hl7Destination(name="ris", kind="hl7", host="127.0.0.1", port=2575)])
    service.pipeline = Pipeline(service.database, service.worker, service.ingestor.completion_tracker, router)
    return service


@pytest.fixture
def receive_inputs(service, send_message):
    """Return a function that receives films, SRs and messages, and runs the pipeline after each."""

    def receive_each(*inputs):
        for item in inputs:
            if isinstance(item, bytes):
                assert get_ack_code(send_message(item)) == "AA"
            else:
                service.receive_objects(item)

    return receive_each


def deliver_all(service, destination):
    """Return the bytes of each report that `destination` is sent when it comes up."""
    reports = []
    with service.database.transaction() as db:
        while entries := outbox.list_pending(db, destination, 1, high_priority=True):
            outbox.record_attempt(db, Actor(destination), entries[0], DeliveryState.DELIVERED, "")
            reports.append(entries[0].report.data)
    return reports


def list_orders(*inputs):
    return list(permutations(inputs))


@pytest.mark.parametrize(
    "inputs",
    [
        *list_orders(make_scored_film(), PRELIMINARY, RETRACTION_MESSAGES["OBX-11"]),
        *((make_scored_film(), PRELIMINARY, message) for message in list(RETRACTION_MESSAGES.values())[1:]),
    ],
)
def test_retracted_draft_is_not_sent_to_destination_that_was_down(service, receive_inputs, inputs):
    receive_inputs(*inputs)

    for destination in ("pacs", "ris"):
        (report,) = deliver_all(service, destination)
        assert FINDINGS.encode() not in report
    assert {"RETRACTED", "RETRACTION"} <= set(list_statuses(service))


@pytest.mark.parametrize("message", [RETRACTION_MESSAGES["OBX-11"], FINAL_MESSAGES["ORU"]], ids=["retraction", "final"])
def test_queued_draft_is_held_from_acknowledgement_on(service, receive_inputs, send_message, message):
    receive_inputs(make_scored_film(), PRELIMINARY)

    send_message(message, run_pipeline=False)

    assert deliver_all(service, "pacs") == deliver_all(service, "ris") == []


@pytest.mark.parametrize(
    "inputs",
    [
        *list_orders(make_scored_film(), PRELIMINARY, FINAL_MESSAGES["ORU"]),
        *((make_scored_film(), PRELIMINARY, message) for message in list(FINAL_MESSAGES.values())[1:]),
        (make_scored_film(), PRELIMINARY, make_text_sr(OTHER_FINDINGS, make_scored_film(), final=True)),
    ],
)
def test_no_oru_or_draft_follows_final_report(service, receive_inputs, tmp_path, inputs):
    receive_inputs(*inputs)
    assert deliver_all(service, "ris") == []
    receive_inputs(build_timed_message(40), make_scored_film(score=90))

    assert deliver_all(service, "ris") == []
    assert not any(FINDINGS.encode() in report for report in deliver_all(service, "pacs"))
    export_cases(service.database, tmp_path / "cases", since=0)
    with (tmp_path / "cases" / "cases.csv").open(encoding="utf-8-sig") as table:
        assert {row["findings"][:21] for row in csv.DictReader(table)} == {OTHER_FINDINGS[:21]}
    with service.database.transaction() as db:
        (final_report,) = (dictation for dictation in get_study_detail(db, 1).dictations if dictation.is_final)
    assert final_report.content.findings.startswith(OTHER_FINDINGS[:21])


def test_oru_is_sent_again_after_final_report_is_cancelled(service, receive_inputs):
    receive_inputs(FINAL_MESSAGES["ORU"], make_scored_film(), build_timed_message(31, f25="X"), build_timed_message(32))

    assert FINDINGS.encode() in deliver_all(service, "ris")[-1]


@pytest.mark.parametrize(
    ("message", "is_complete", "condition"),
    [
        (FINAL_MESSAGES["ORU"] + b"OBX|2|ED|PDF||^AP^PDF^Base64^AAAA", False, "102"),
        (FINAL_MESSAGES["ORU"] + b"DSC|7\r", True, "100"),
        (FINAL_MESSAGES["ORU"].replace(b"2.5.1", b"2.5.1||||||CNS 11643-1992"), True, "103"),
    ],
    ids=["too large", "continued", "unsupported character set"],
)
def test_final_status_is_acted_on_even_if_text_gets_an_error(service, send_message, message, is_complete, condition):
    service.receive_objects(make_scored_film())

    ack = send_message(message, is_complete=is_complete)

    assert (get_ack_code(ack), ack["ERR.3.1.1"]) == ("AE", condition)
    assert list_statuses(service) == ["FINAL"]


def test_chest_order_of_combined_report_is_drafted(service, receive_inputs):
    receive_inputs(make_scored_film(), build_combined_message())

    assert get_draft(service).impression == OTHER_FINDINGS


def test_reports_name_sender_and_do_not_call_unattributed_text_dictated(service, receive_inputs):
    receive_inputs(make_scored_film(), build_timed_message(1, application="SECONDLOOK"))

    for destination in ("pacs", "ris"):
        (report,) = deliver_all(service, destination)
        assert b"sent by SECONDLOOK" in report
        assert b"dictated" not in report.lower()


@pytest.mark.parametrize(
    "inputs",
    [
        *list_orders(
            make_scored_film(),
            build_timed_message(1, application="SCRIBE", f32=RADIOLOGIST),
            build_timed_message(2, build_obx(OTHER_FINDINGS), application="SECONDLOOK"),
        ),
        (
            make_scored_film(),
            make_text_sr(FINDINGS, make_scored_film(), Manufacturer="SCRIBE"),
            build_timed_message(2, build_obx(OTHER_FINDINGS), application="SECONDLOOK"),
        ),
    ],
)
def test_text_of_person_outranks_newer_unattributed_text(service, receive_inputs, inputs):
    receive_inputs(*inputs)

    (report,) = deliver_all(service, "ris")
    assert FINDINGS.encode() in report
    assert b"dictated findings, sent by SCRIBE" in report
    assert sorted(list_statuses(service)) == ["OUTRANKED", "USED"]


def build_other_final_message(minute, text=OTHER_FINDINGS, **obr_fields):
    return build_timed_message(minute, build_obx(text), application="SECONDLOOK", f25="F", **obr_fields)


DICTATED = build_timed_message(2, application="SCRIBE", f32=RADIOLOGIST)


@pytest.mark.parametrize("minute", [1, 3], ids=["older", "newer"])
@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_final_status_of_other_ai_does_not_end_drafting(service, receive_inputs, order, minute):
    inputs = (make_scored_film(), DICTATED, build_other_final_message(minute))

    receive_inputs(*(inputs[index] for index in order))

    for destination in ("pacs", "ris"):
        assert FINDINGS.encode() in deliver_all(service, destination)[-1]
    assert sorted(list_statuses(service)) == ["OUTRANKED", "USED"]
    with service.database.transaction() as db:
        assert find_final_report(db, 1) is None


def test_unsigned_final_status_does_not_count_on_feed_that_has_signed_reports(service, receive_inputs):
    signed_report = build_timed_message(1, patient=build_pid(2), f18="ACC000002", f25="F", f32=RADIOLOGIST)

    receive_inputs(signed_report, build_other_final_message(2), make_scored_film())

    assert b"sent by SECONDLOOK" in deliver_all(service, "ris")[-1]


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        (build_other_final_message(3, f"{FINDINGS} No effusion."), {}),
        (build_other_final_message(3, f"{OTHER_FINDINGS}~Electronically signed by R. Phantom"), {}),
        (build_other_final_message(3, f32=RADIOLOGIST), {}),
        (build_other_final_message(3), {"applications": ["SECONDLOOK"]}),
        (build_timed_message(3, build_obx(OTHER_FINDINGS), application="NORTH_RIS", f25="F"), {}),
    ],
    ids=["relayed", "signature", "author", "listed", "RIS"],
)
def test_final_report_of_other_application_ends_drafting(service, receive_inputs, send_message, message, settings):
    receive_inputs(make_scored_film(), DICTATED)

    send_message(message, **settings)

    assert list_statuses(service) == ["SUPERSEDED_BY_FINAL", "FINAL"]
