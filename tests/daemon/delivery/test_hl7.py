"""The ORU that cxrd sends, as received by python-hl7's server and validated by hl7apy."""

import re
import socket
from contextlib import closing
from dataclasses import replace

import pytest
from hl7apy.exceptions import ValidationError
from hl7apy.parser import parse_message

from cxrd.config import Hl7Destination
from cxrd.delivery.registry import create_transport
from cxrd.delivery.transport import DeliveryAction, DestinationUnavailableError
from cxrd.reports import wording
from cxrd.reports.oru import build_oru
from cxrd.storage.database.studies import StoredReport
from cxrd_models.results import Draft, NotAnalysed, Score
from tests.daemon.reports.cases import (
    NEGATIVE_SCORE,
    PROVENANCE,
    make_analysis,
    make_analysis_from_findings,
    make_dataset,
    make_header,
)
from tests.support.certificates import CertificateAuthority
from tests.support.hl7 import FakeRis, get_observation_fields

NOT_ANALYSED_RESULT = NotAnalysed("not a frontal view", PROVENANCE)
VALUE_TYPE_FIELD, ABNORMAL_FLAG_FIELD, STATUS_FIELD = 2, 8, 11


def make_report(result=None, predecessor=None, revision=1, **film_attributes):
    predecessor_data = predecessor.data if predecessor else None
    film = make_header(**film_attributes)
    control_id, message = build_oru(result or make_analysis(), film, predecessor_data, revision=revision)
    return StoredReport("oru", "", control_id, message)


def send_reports(settings, *reports):
    return list(create_transport(Hl7Destination(**settings), "WARD_AI").send_reports(reports))


def list_segment_names(message):
    return [str(segment[0]) for segment in message]


@pytest.fixture
def start_ris(cleanup):
    return lambda *responders, **options: cleanup.enter_context(closing(FakeRis(responders, **options)))


@pytest.fixture
def deliver_report(start_ris):
    """Return a function that delivers a report, and returns the message as the RIS parsed it."""
    ris = start_ris()

    def deliver_and_parse(report, **settings):
        (result,) = send_reports(ris.get_destination_settings(**settings), report)
        assert result.action is DeliveryAction.ACCEPT
        return ris.messages[-1]

    return deliver_and_parse


def test_positive_oru_has_expected_fields(deliver_report):
    report = make_report(make_analysis_from_findings())
    message = deliver_report(report, receiving_application="RIS^1.2.3^ISO", receiving_facility="A&E")

    assert str(message.segment("MSH")) == (
        f"MSH|^~\\&|WARD_AI||RIS^1.2.3^ISO|A\\T\\E|{message['MSH.7']}||ORU^R01^ORU_R01|{report.sop_instance_uid}|P|2.5.1"
    )
    assert str(message.segment("PID")) == "PID|1||PHANTOM0000||Phantom^Number0||19700304|F"
    assert [message[f"OBR.{number}"] for number in (3, 7, 18, 25)] == ["ACC000000", "20240506070809", "ACC000000", "R"]
    values = get_observation_fields(message)
    expected_values = {
        "NOTICE": wording.NOTICE,
        "PNEUMONIA": "52101004^Present^SCT",
        "SCORE": "0.8731",
        "THRESHOLD": "0.5000",
        "CALIBRATED": "N^No^HL70136",
        "IMPRESSION": "No pneumonia.",
        "DISAGREEMENT": "Disagreement: They disagree.",
        "BUNDLE": PROVENANCE.bundle_id,
    }
    assert expected_values.items() <= values.items()
    assert values["NOTE"].endswith("\\.br\\A word is masked.")
    assert get_observation_fields(message, ABNORMAL_FLAG_FIELD) == {"PNEUMONIA": "A", "SCORE": "A"}
    assert get_observation_fields(message, VALUE_TYPE_FIELD)["SCORE"] == "NM"


def test_negative_oru_flags_only_other_positives_and_lists_every_finding(deliver_report):
    result = make_analysis(NEGATIVE_SCORE, secondary_scores={"Edema": Score(0.7, 0.6, True), "Fracture": None})
    message = deliver_report(make_report(result))
    assert get_observation_fields(message, ABNORMAL_FLAG_FIELD) == {"EDEM": "A", "EDEM_SCORE": "A"}
    conclusions = get_observation_fields(message)["CONCLUSION"].split("\\.br\\")
    assert conclusions[0].startswith("Pneumonia: absent.")
    assert conclusions[1:] == [
        "Edema: present. Score 0.7000 is at or above the threshold 0.6000.",
        "Not assessed: fracture, any other finding.",
    ]


def test_not_analysed_oru_has_reason_and_no_flag_or_score(deliver_report):
    message = deliver_report(make_report(NOT_ANALYSED_RESULT))
    values = get_observation_fields(message)
    assert get_observation_fields(message, ABNORMAL_FLAG_FIELD) == {}
    assert values["PNEUMONIA"] == "262008008^Not performed^SCT"
    assert values["CONCLUSION"].endswith("Read the study as usual.\\.br\\Reason: not a frontal view.")
    assert values.keys().isdisjoint({"SCORE", "THRESHOLD", "IMPRESSION"})


def test_revision_is_unverified_cites_predecessor_and_nulls_removed_observations(deliver_report):
    first_report = make_report(NOT_ANALYSED_RESULT)
    second_report = make_report(make_analysis_from_findings(), first_report, revision=2)
    third_report = make_report(make_analysis(impression=""), second_report, revision=3)

    messages = [deliver_report(report) for report in (first_report, second_report, third_report)]

    for message in messages:
        assert {message["OBR.25"], *get_observation_fields(message, STATUS_FIELD).values()} == {"R"}
    values_by_revision = [get_observation_fields(message) for message in messages]
    assert [(values["REVISION"], values.get("REPLACES")) for values in values_by_revision] == [
        ("1", None),
        ("2", first_report.sop_instance_uid),
        ("3", second_report.sop_instance_uid),
    ]
    null_codes = {code for code, value in values_by_revision[2].items() if value == '""'}
    assert null_codes == {"IMPRESSION", "DISAGREEMENT", "NOTE"}


def test_oru_has_identity_and_issuers_of_film(deliver_report):
    report = make_report(
        SpecificCharacterSet="ISO_IR 192",
        PatientName="Yamada^Tarou^M^Dr^Jr=山田^太郎",
        IssuerOfPatientID="HERE",
        IssuerOfPatientIDQualifiersSequence=[make_dataset(UniversalEntityID="1.2", UniversalEntityIDType="ISO")],
        IssuerOfAccessionNumberSequence=[make_dataset(LocalNamespaceEntityID="RIS")],
    )
    message = deliver_report(report)
    assert str(message.segment("PID")[3]) == "PHANTOM0000^^^HERE&1.2&ISO"
    assert str(message.segment("PID")[5]) == "Yamada^Tarou^M^Jr^Dr^^^A~山田^太郎^^^^^^I"
    assert str(message.segment("OBR")[3]) == "ACC000000^RIS"
    assert message["MSH.18"] == "UNICODE UTF-8"


def test_delimiters_and_framing_bytes_in_values_are_escaped(deliver_report):
    special_text = 'a|b~c&d\\e\x1c\r\x0bMSH|""'
    impression = f"{special_text}^\nOBX|9"
    report = make_report(
        replace(make_analysis(), draft=Draft(impression)),
        PatientName=special_text.encode(),
        PatientID=f"{special_text}^".encode(),
        AccessionNumber=b'""',
    )
    message = deliver_report(report)

    assert list_segment_names(message) == list_segment_names(deliver_report(make_report()))
    assert (message["PID.5"], message["PID.3"], message["OBR.18"]) == (special_text, f"{special_text}^", '""')
    assert str(message.segment("OBR")[18]) != '""'
    assert message.unescape(get_observation_fields(message)["IMPRESSION"]).split() == impression.split()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.3", "2.3.1", "2.4", "2.5", "2.5.1"])
def test_oru_passes_strict_validation_in_each_version(deliver_report, version):
    first_report = make_report(NOT_ANALYSED_RESULT)
    for report in (first_report, make_report(make_analysis_from_findings(), first_report, revision=2)):
        # hl7apy limits every OBX-5 to the length of ST, although FT allows 65,536 characters.
        text = re.sub(r"(\|FT\|[^|]*\|1\|[^|]{150})[^|]*", r"\1", str(deliver_report(report, version=version)))
        assert parse_message(text, validation_level=1).validate()
    with pytest.raises(ValidationError):
        parse_message(text.replace("Phantom^Number0", ""), validation_level=1).validate()


def test_oru_without_patient_id_or_encodable_name_is_dead_lettered(start_ris):
    ris = start_ris(encoding="latin-1")
    results = send_reports(
        ris.get_destination_settings(character_set="8859/1"),
        make_report(PatientID=None),
        make_report(PatientID="UNKNOWN"),
        make_report(SpecificCharacterSet="ISO_IR 192", PatientName="Łukasz"),
        make_report(SpecificCharacterSet="ISO_IR 192", PatientName="Müller"),
    )
    assert [result.action for result in results] == [DeliveryAction.DEAD_LETTER] * 3 + [DeliveryAction.ACCEPT]
    assert [(message["PID.5"], message["MSH.18"]) for message in ris.messages] == [("Müller", "8859/1")]


def test_name_in_undeclared_character_set_is_sent_as_bytes_of_film(start_ris):
    ris, name = start_ris(encoding="cp1251"), "Иванов^Иван"
    report = make_report(SpecificCharacterSet=None, PatientName=name.encode("cp1251").decode("latin-1"))

    send_reports(ris.get_destination_settings(), report)

    assert [(str(message.segment("PID")[5]), message["MSH.18"]) for message in ris.messages] == [(name, "")]


def make_responder(*msa_templates):
    """Return a responder that sends an ACK for each template, in which {} is the message's control ID."""
    msh = "MSH|^~\\&|RIS||||||ACK|1|P|2.5"
    return lambda message: [f"{msh}\rMSA|{template.format(message['MSH.10'])}\r" for template in msa_templates]


@pytest.mark.parametrize(
    ("responder", "expected_action"),
    [
        (make_responder("CA|{}"), DeliveryAction.ACCEPT),
        (make_responder("AR|OTHER", "AA|{}|Müller"), DeliveryAction.ACCEPT),
        (make_responder("AA|OTHER"), DeliveryAction.RETRY),
        (make_responder("AA|"), DeliveryAction.RETRY),
        (make_responder(), DeliveryAction.RETRY),
        (lambda message: ["OK", message], DeliveryAction.RETRY),
        (make_responder("AR|{}\rERR|||207^Müller"), DeliveryAction.RETRY),
        (make_responder("CE|{}\rERR|^^^206&Müller"), DeliveryAction.RETRY),
        (make_responder("AR|{}|Müller"), DeliveryAction.RETRY_LIMITED),
        (make_responder("AE|{}\rERR|||207"), DeliveryAction.RETRY_LIMITED),
        (make_responder("Müller|{}\rERR|||Müller"), DeliveryAction.RETRY_LIMITED),
        (make_responder("AE|{}|Müller|||204"), DeliveryAction.DEAD_LETTER),
        (make_responder("CR|{}"), DeliveryAction.DEAD_LETTER),
    ],
)
def test_only_matching_ack_determines_action_and_retry_sends_same_bytes(start_ris, responder, expected_action):
    ris, report = start_ris(responder), make_report()
    (first_result,) = send_reports(ris.get_destination_settings(), report)
    (second_result,) = send_reports(ris.get_destination_settings(), report)

    assert (first_result.action, second_result.action) == (expected_action, DeliveryAction.ACCEPT)
    assert "ller" not in first_result.detail
    assert ris.raw_messages[0] == ris.raw_messages[1]


def test_closed_port_is_unavailable_and_silent_receiver_is_retried():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        settings = {"name": "ris", "kind": "hl7", "host": "127.0.0.1", "port": server.getsockname()[1]}
        with pytest.raises(DestinationUnavailableError, match="connection refused"):
            send_reports(settings, make_report())

        server.listen()
        (result,) = send_reports(settings | {"timeout_s": 0.1}, make_report())
        assert result.action is DeliveryAction.RETRY


def test_tls_requires_matching_server_name(start_ris, tmp_path):
    authority = CertificateAuthority(tmp_path)
    ris = start_ris(tls=authority.create_credentials("ris").create_context(server=True))
    tls = authority.create_credentials("cxrd").to_config()
    with pytest.raises(DestinationUnavailableError, match="set `server_name`"):
        send_reports(ris.get_destination_settings(tls=tls | {"server_name": "other"}), make_report())

    (result,) = send_reports(ris.get_destination_settings(tls=tls), make_report())
    assert result.action is DeliveryAction.ACCEPT
    assert len(ris.messages) == 1
