"""The effect of a received message on the database, and its acknowledgement."""

import logging
import sqlite3
from contextlib import closing

import pytest
from hl7apy.parser import parse_message

from cxrd.config import Hl7Destination
from cxrd.delivery.registry import create_transport
from cxrd.reports.oru import build_oru
from cxrd.storage.database.studies import StoredReport
from cxrd.storage.queries import statistics
from tests.daemon.intake.hl7.outcomes import build_timed_message, get_ack_code, get_draft, list_statuses
from tests.daemon.reports.cases import make_analysis, make_header
from tests.support.hl7 import (
    FINDINGS,
    FakeRis,
    build_message,
    build_msh,
    build_obr,
    build_obx,
    build_oru_message,
    build_pid,
)
from tests.support.in_process_service import make_scored_film
from tests.support.processes import query_database

SECONDARY_FINDINGS = "Left pleural effusion."


@pytest.mark.parametrize(("is_film_first", "expected_revision"), [(True, 2), (False, 1)])
def test_findings_match_study_whether_before_or_after_film(service, send_message, is_film_first, expected_revision):
    service.receive_objects(make_scored_film(2))  # an unrelated study, which gets ID 1
    if is_film_first:
        service.receive_objects(make_scored_film(1))
    assert get_ack_code(send_message(build_oru_message())) == "AA"
    if not is_film_first:
        service.receive_objects(make_scored_film(1))

    assert get_draft(service, study_id=2).impression == FINDINGS
    assert service.get_summary(study_id=2).revision == expected_revision
    assert not get_draft(service, study_id=1).from_findings


def test_resent_message_is_ignored_but_reused_control_id_is_not(service, send_message):
    service.receive_objects(make_scored_film())
    for text, time in [(FINDINGS, "0900"), (SECONDARY_FINDINGS, "0901"), (FINDINGS, "0902")]:
        ack = send_message(build_oru_message(build_obx(text), header=build_msh(f10="1", f7=f"20240506{time}")))
        assert get_ack_code(ack) == "AA"

    assert get_draft(service).impression == SECONDARY_FINDINGS
    assert service.get_summary().revision == 3
    assert list_statuses(service) == ["SUPERSEDED", "USED"]


def test_latest_version_is_used_even_if_it_repeats_earlier_text(service, send_message):
    service.receive_objects(make_scored_film())
    send_message(build_timed_message(1, build_obx(SECONDARY_FINDINGS), f22="202405060830"))
    send_message(build_timed_message(2, build_obx(), f22="202405060820"))
    assert get_draft(service).impression == SECONDARY_FINDINGS

    send_message(build_timed_message(3, build_obx(), f22="202405060830"))
    assert get_draft(service).impression == FINDINGS


@pytest.mark.parametrize(
    ("patient_segment", "expected_status"),
    [
        (build_pid(2), "IDENTIFIER_CONFLICT"),
        (build_pid(f3="PHANTOM0001^^^ELSEWHERE"), "IDENTIFIER_CONFLICT"),
        (build_pid(f3="PHANTOM0001^^^ELSEWHERE^MR~PHANTOM0002^^^HERE^MR"), "UNREADABLE"),
        (build_pid(f5="Other^Person^^^Dr"), "DEMOGRAPHICS_CONFLICT"),
        (build_pid(f7="19700305"), "DEMOGRAPHICS_CONFLICT"),
        ("PV1|1", "UNREADABLE"),
    ],
)
def test_patient_mismatch_stays_unmatched_and_changes_no_study(service, send_message, patient_segment, expected_status):
    service.receive_objects(make_scored_film(1, IssuerOfPatientID="HERE"), make_scored_film(2))

    ack = send_message(build_oru_message(patient=patient_segment))

    assert get_ack_code(ack) == "AA"
    assert list_statuses(service) == [expected_status]
    assert [service.get_summary(study_id).revision for study_id in (1, 2)] == [1, 1]
    with service.database.transaction() as db:
        assert [dictation.accession_number for dictation in statistics.list_unmatched_dictations(db)] == ["ACC000001"]


def test_unmatched_message_is_used_when_resent_after_configuration_change(service, send_message):
    service.receive_objects(make_scored_film())
    message = build_oru_message(patient=build_pid(f3="7^^^ELSEWHERE~PHANTOM0001^^^HERE"))
    send_message(message)
    send_message(message, assigning_authority="HERE")
    assert get_draft(service).impression == FINDINGS


def test_final_report_ends_drafting(service, send_message):
    service.receive_objects(make_scored_film())
    service.deliver_reports()
    send_message(build_timed_message(1, f25="F"))
    send_message(build_timed_message(2, build_obx(SECONDARY_FINDINGS)))
    assert list_statuses(service) == ["FINAL", "SUPERSEDED_BY_FINAL"]
    assert service.get_summary().revision == 1


@pytest.mark.parametrize("second_status", ["P", "F"])
def test_wrong_patient_status_retracts_draft(service, send_message, second_status):
    service.receive_objects(make_scored_film())
    first_message = build_timed_message(1)
    send_message(first_message)
    service.deliver_reports()
    send_message(build_timed_message(2, f25=second_status))
    send_message(build_timed_message(3, build_obx(f11="W"), f25="C"))
    send_message(first_message)
    assert not get_draft(service).from_findings
    assert "Disregard" in get_draft(service).notes[-1]
    assert list_statuses(service) == ["RETRACTED", "RETRACTED", "RETRACTION"]
    assert service.get_summary().revision == 3

    send_message(build_timed_message(4, build_obx(SECONDARY_FINDINGS)))
    assert (get_draft(service).impression, get_draft(service).notes) == (SECONDARY_FINDINGS, ())


def test_own_output_is_not_used_and_does_not_end_drafting(service, send_message):
    service.receive_objects(make_scored_film())
    final_order = build_obr(f25="F")
    for message in (
        build_oru_message(header=build_msh(f3="CXRD"), order=final_order),
        build_oru_message(build_obx(label="IMPRESSION^Draft impression^99CXRD"), order=final_order),
        build_oru_message(build_obx("AI draft, not"), build_obx("reviewed."), build_obx()),
    ):
        assert get_ack_code(send_message(message)) == "AA"
    send_message(build_oru_message(build_obx(SECONDARY_FINDINGS)))

    assert list_statuses(service) == ["OWN_OUTPUT"] * 3 + ["USED"]
    assert get_draft(service).impression == SECONDARY_FINDINGS


def build_default_message(header):
    return build_oru_message(header=header)


def build_message_with(*segments, **options):
    """Return a function that builds an ORU from its header."""
    return lambda header: build_oru_message(*segments, header=header, **options)


@pytest.mark.parametrize(
    ("msh_fields", "build_test_message", "original_mode_code", "enhanced_mode_code", "condition"),
    [
        ({"f9": "ADT^A08", "f11": "T"}, build_default_message, "AA", "CA", None),
        ({"f9": "ORU^R30"}, build_default_message, "AA", "CA", None),
        ({}, build_message_with(order=build_obr(f25="I")), "AA", "CA", None),
        ({"f9": "ACK"}, build_default_message, None, None, None),
        ({"f11": "T"}, build_default_message, "AR", "CR", "202"),
        ({"f11": "D^T"}, build_default_message, "AR", "CR", "202"),
        ({"f12": "3.0"}, build_default_message, "AR", "CR", "203"),
        ({"f18": "EBCDIC"}, build_default_message, "AE", "CE", "103"),
        ({"f18": "~ISO IR87"}, build_message_with(build_obx("Phantom \x1b$B\x7f\x7f")), "AE", "CE", "102"),
        ({"f9": "ADT^A01"}, build_default_message, "AA", "CA", None),
        ({"f9": "MDM^T02"}, lambda msh: build_message(msh, build_pid(), build_obx()), "AE", "CE", "100"),
        ({}, build_message_with(build_obx("~" * 200_000)), "AE", "CE", "102"),
        ({}, build_message_with(patient=build_pid(f5="Phantom" * 3000)), "AE", "CE", "102"),
        ({}, build_message_with(*[build_obr()] * 200), "AE", "CE", "100"),
        ({}, build_message_with(build_obx(), "DSC|7"), "AE", "CE", "100"),
        ({}, lambda header: build_message(header, build_pid(), build_obx()), "AE", "CE", "100"),
        ({}, lambda header: build_default_message(header)[:-20] + b"\x0b" + build_oru_message(), "AE", "CE", "100"),
        ({}, lambda _: b"BHS|^~\\&|Phantom\r" + build_oru_message(), "AR", "AR", "100"),
    ],
)
def test_message_that_is_not_stored_gets_standard_ack(
    service, send_message, caplog, msh_fields, build_test_message, original_mode_code, enhanced_mode_code, condition
):
    caplog.set_level(logging.INFO, "cxrd")
    original_mode_ack = send_message(build_test_message(build_msh(**msh_fields)))
    enhanced_mode_ack = send_message(build_test_message(build_msh(**msh_fields, f15="AL", f16="NE")))

    assert get_ack_code(original_mode_ack) == original_mode_code
    assert get_ack_code(enhanced_mode_ack) == enhanced_mode_code
    assert list_statuses(service) == []
    if condition:
        assert original_mode_ack["ERR.3.1.1"] == enhanced_mode_ack["ERR.3.1.1"] == condition
        assert f"answered {original_mode_code}" in caplog.text
    assert "phantom" not in caplog.text.lower()


def test_training_message_is_accepted_if_processing_id_is_t(service, send_message):
    ack = send_message(build_oru_message(header=build_msh(f11="T")), processing_id="T")
    assert get_ack_code(ack) == "AA"
    assert list_statuses(service) == ["NO_STUDY"]


@pytest.mark.parametrize(
    ("msh_15", "msh_16", "success_code", "error_code"),
    [
        ("AL", "AL", "CA", "CE"),
        ("NE", "AL", "AA", "AE"),
        ("ER", "NE", None, "CE"),
        ("SU", "ER", "CA", "AE"),
        ("NE", "NE", None, None),
    ],
)
def test_enhanced_mode_sends_requested_ack(service, send_message, msh_15, msh_16, success_code, error_code):
    header = build_msh(f15=msh_15, f16=msh_16)
    assert get_ack_code(send_message(build_oru_message(header=header))) == success_code
    assert get_ack_code(send_message(build_message(header, build_pid()))) == error_code
    assert len(list_statuses(service)) == 1


def test_full_disk_or_database_error_gives_internal_error_ack(service, send_message, monkeypatch):
    def raise_database_error(*_):
        raise sqlite3.OperationalError("database or disk is full")

    message = build_oru_message()
    service.start(min_free_mb=10**12)
    acks = [send_message(message), send_message(build_oru_message(header=build_msh(f15="AL")))]
    service.start()
    with monkeypatch.context() as patch:
        patch.setattr("cxrd.storage.database.dictations.insert_dictation", raise_database_error)
        acks.append(send_message(message))
    assert [(get_ack_code(ack), ack["ERR.3.1.1"]) for ack in acks] == [("AR", "207"), ("CE", "207"), ("AR", "207")]
    assert list_statuses(service) == []

    assert get_ack_code(send_message(message)) == "AA"
    assert list_statuses(service) == ["NO_STUDY"]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.3", "2.3.1", "2.4", "2.5.1", "2.6", "2.8"])
@pytest.mark.parametrize("processing_id", "PT")
def test_ack_is_valid_in_version_of_sender(send_message, version, processing_id):
    ack = send_message(build_oru_message(header=build_msh(f10="X7", f6="WARD", f11=processing_id, f12=version)))
    if version == "2.3":  # MSH-9 has no message structure in 2.3, and hl7apy needs one to validate an ACK
        assert str(ack.segment("MSH")[9]) == "ACK^R01"
    else:
        assert parse_message(str(ack), validation_level=1).validate()
    assert [ack[f"MSH.{number}"] for number in (3, 4, 5, 6, 12)] == ["CXRD", "WARD", "RIS", "GENERAL", version]
    assert (ack["MSA.2"], ack["MSH.9.1.2"]) == ("X7", "R01")


def test_ack_keeps_delimiters_and_bytes_of_sender(send_message):
    message = build_oru_message(header=build_msh(f4="Köln", f10="é1", f18="8859/1"), encoding="latin-1")
    ack_text = str(send_message(message.replace(b"|", b"!")))
    assert ack_text.startswith("MSH!^~\\&!CXRD!!RIS!Köln!")
    assert ack_text.endswith("!8859/1\rMSA!AA!é1\r")


def test_own_oru_that_is_returned_as_final_does_not_end_drafting(service, send_message, cleanup):
    ris = cleanup.enter_context(closing(FakeRis()))
    transport = create_transport(Hl7Destination(**ris.get_destination_settings()), "WARD_AI")
    list(transport.send_reports([StoredReport("oru", "", *build_oru(make_analysis(), make_header()))]))
    service.receive_objects(make_scored_film(0))

    ack = send_message(ris.raw_messages[0].replace(b"|R", b"|F"))

    assert get_ack_code(ack) == "AA"
    assert query_database(service.database.directory, "SELECT status, is_final FROM dictations") == [("OWN_OUTPUT", 0)]
