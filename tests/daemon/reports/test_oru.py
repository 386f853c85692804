"""The ORU's findings, withdrawals, demographics, character sets and times."""

import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from cxrd.reports import Demographics, ReportKind, build_report
from cxrd.reports.oru import build_oru, build_oru_withdrawal
from cxrd_models.dicom.attributes import get_string
from tests.daemon.reports.cases import (
    HEADER_VARIANTS,
    NEGATIVE_SCORE,
    make_analysis,
    make_header,
    make_localised_analysis,
)

NULL = '""'


def get_fields(message, name):
    """Return the fields of the first segment `name`, indexed by number. Those of MSH are one lower."""
    return next(line for line in message.split(b"\r") if line.startswith(name.encode())).split(b"|")


def get_observations(message):
    """Return OBX-5, OBX-8 and OBX-11 by code."""
    rows = [line.split("|") for line in message.decode(errors="replace").split("\r") if line.startswith("OBX")]
    return {row[3].partition("^")[0]: (row[5], row[8], row[11]) for row in rows}


@pytest.fixture
def _utc_machine(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


def test_each_assessed_finding_has_observations_and_revision_clears_regions():
    film = make_header()
    _, message = build_oru(make_localised_analysis(), film)
    observations = get_observations(message)
    assert {code: value[:2] for code, value in observations.items() if code.startswith(("EFF", "CMEG", "REGION"))} == {
        "REGION": (
            "right lower zone; box=0.1250,0.5000,0.2500,0.2500"
            "~upper zone (side uncertain); box=0.6250,0.1250,0.1250,0.1250",
            "",
        ),
        "CMEG": ("272519000^Absent^SCT", ""),
        "CMEG_SCORE": ("0.1000", ""),
        "CMEG_THRESHOLD": ("0.2000", ""),
        "CMEG_CALIBRATED": ("Y^Yes^HL70136", ""),
        "EFF": ("52101004^Present^SCT", "A"),
        "EFF_SCORE": ("0.8000", "A"),
        "EFF_THRESHOLD": ("0.3000", ""),
        "EFF_CALIBRATED": ("Y^Yes^HL70136", ""),
        "EFF_REGION": ("left lower zone; box=0.6250,0.7500,0.3750,0.2500", ""),
    }
    assert b"|EFF^Pleural effusion by AI^99CXRD|" in message

    revised = get_observations(build_oru(make_analysis(NEGATIVE_SCORE), film, message, revision=2)[1])
    assert revised["REGION"] == revised["EFF"] == revised["EFF_REGION"] == (NULL, "", "R")


def test_oru_says_that_a_frontal_film_was_not_analysed():
    result = replace(make_analysis(NEGATIVE_SCORE), unanalysed_frontal_reasons=("it does not decode",))
    observations = get_observations(build_oru(result, make_header())[1])
    assert observations["UNANALYSED"][0] == "1"
    assert "A frontal film of this study was not analysed" in observations["CONCLUSION"][0]


def test_withdrawal_clears_every_result_and_retake_clears_withdrawal():
    film = make_header(**HEADER_VARIANTS["complete"])
    first_id, first_message = build_oru(make_localised_analysis(), film)

    withdrawal_id, withdrawal = build_oru_withdrawal("Wrong patient | order", first_message, revision=2)

    assert get_fields(withdrawal, "PID") == get_fields(first_message, "PID")
    assert get_fields(withdrawal, "OBR")[:22] == get_fields(first_message, "OBR")[:22]
    observations = get_observations(withdrawal)
    values = {code: value for code, (value, _, status) in observations.items() if status == "R"}
    assert values.keys() == {"NOTICE", "REASON", "CONCLUSION", "STUDY", "REVISION", "REPLACES"}
    assert (values["REASON"], values["REPLACES"]) == ("Wrong patient \\F\\ order", first_id)
    assert "withdrawn" in values["CONCLUSION"]
    assert {observations[code] for code in get_observations(first_message).keys() - values.keys()} == {(NULL, "", "W")}

    _, retake = build_oru(make_analysis(), film, withdrawal, revision=3, earlier_reports=[first_message])
    observations = get_observations(retake)
    assert observations["REASON"] == (NULL, "", "R")
    assert observations["REPLACES"][0] == f"{withdrawal_id}~{first_id}"


@pytest.mark.parametrize(
    ("demographics", "expected"),
    [
        (Demographics("NEW", "South", "Новая^Анна", "19800102", "M"), "PID|1||NEW^^^South||Новая^Анна||19800102|M"),
        (Demographics("NEW", "North"), "PID|1||NEW^^^North&1.2.3&ISO||Phantom^Number0||19700304|F"),
        (Demographics(name="Right^Name"), "PID|1||PHANTOM0000^^^North&1.2.3&ISO||Right^Name||19700304|F"),
    ],
)
def test_revision_and_withdrawal_carry_corrected_demographics(demographics, expected):
    film = make_header(**HEADER_VARIANTS["complete"])
    _, first_message = build_oru(make_analysis(), film)
    for _, message in (
        build_oru(make_analysis(), film, first_message, revision=2, demographics=demographics),
        build_oru_withdrawal("Wrong film", first_message, revision=2, demographics=demographics),
    ):
        assert b"|".join(get_fields(message, "PID")).decode() == expected


@pytest.mark.parametrize(("codec", "expected_impression"), [("utf-8", "≥ 2 cm"), ("cp1251", ">= 2 cm")])
def test_name_in_undeclared_character_set_keeps_bytes(codec, expected_impression):
    name = "Иванов^Пётр".encode(codec)
    _, message = build_oru(make_analysis(impression="≥ 2 cm"), make_header(PatientName=name))
    _, withdrawal = build_oru_withdrawal("Wrong film", message, revision=2)
    assert get_fields(message, "PID")[5] == get_fields(withdrawal, "PID")[5] == name
    assert get_observations(message)["IMPRESSION"][0] == expected_impression


def test_corrected_name_from_another_film_keeps_bytes_in_oru_and_sr():
    name, film = "Иванов^Пётр".encode("cp1251"), make_header()
    corrected_film = make_header(StudyInstanceUID=film.StudyInstanceUID, PatientName=name)
    options = {"others": [corrected_film], "demographics": Demographics(name=get_string(corrected_film, "PatientName"))}
    assert get_fields(build_oru(make_analysis(), film, **options)[1], "PID")[5] == name
    assert name in build_report(ReportKind.TEXT, make_analysis(), film, **options).data


def test_corrected_name_is_in_utf_8_although_film_has_undeclared_bytes():
    film = make_header(PatientName=b"M\xfcler")
    _, message = build_oru(make_analysis(), film, demographics=Demographics(name="Müller"))
    assert get_fields(message, "PID")[5].decode() == "Müller"


@pytest.mark.usefixtures("_utc_machine")
@pytest.mark.parametrize(
    "attributes",
    [
        {"TimezoneOffsetFromUTC": "-0330"},
        {"TimezoneOffsetFromUTC": b"-03:30"},
        {"AcquisitionDateTime": "20240506070909.5-0330"},
    ],
)
def test_every_time_has_offset_of_study(attributes):
    _, message = build_oru(make_analysis(), make_header(**attributes))
    assert get_fields(message, "OBR")[7] == b"20240506070809-0330"
    for timestamp in (get_fields(message, "MSH")[6], get_fields(message, "OBR")[22]):
        assert timestamp.endswith(b"-0330")
        assert abs(datetime.strptime(timestamp.decode(), "%Y%m%d%H%M%S%z") - datetime.now(UTC)) < timedelta(minutes=1)


@pytest.mark.usefixtures("_utc_machine")
def test_offset_of_machine_is_not_default_for_study_time_without_offset():
    _, message = build_oru(make_analysis(), make_header())
    assert get_fields(message, "OBR")[7] == b"20240506070809"
    assert get_fields(message, "MSH")[6].isdigit()
    assert get_fields(message, "OBR")[22].endswith(b"+0000")
