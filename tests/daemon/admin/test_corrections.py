"""`cxrd withdraw`, and the alert for a moved film."""

import csv

import pytest

from cxrd.reports import report_text
from tests.support.corrections import (
    OTHER_PATIENT,
    classify_report,
    collect_conclusions,
    collect_reports,
    copy_instance,
)
from tests.support.in_process_service import make_scored_film

ACCESSION_NUMBER = "ACC000001"


@pytest.fixture
def film(service):
    film = make_scored_film(1, 90)
    service.receive_objects(film)
    service.deliver_reports()
    return film


@pytest.mark.parametrize("retention_days", [0, 31])
def test_withdraw_sends_reason_and_outlasts_repeated_film(service, cli, film, retention_days):
    service.run_retention(retention_days)

    assert "Study 1 is withdrawn" in cli.run("withdraw", ACCESSION_NUMBER, "--reason", "Wrong side\nmarker")
    service.receive_objects(film)

    (withdrawal,) = collect_reports(service)
    assert classify_report(withdrawal) == "withdrawn"
    assert "Wrong side marker" in report_text(withdrawal)
    (study,) = cli.get_json_status(ACCESSION_NUMBER)["studies"]
    assert (study["outcome"], study["reason"], study["pneumonia"]) == ("withdrawn", "Wrong side marker", None)
    assert [event["detail"] for event in study["history"] if event["event"] == "withdrawn"] == ["Wrong side marker"]
    assert "no film left" in cli.get_error("withdraw", ACCESSION_NUMBER, "--reason", "Again")


def test_withdraw_stops_queued_report_before_daemon_runs(service, cli):
    service.receive_objects(make_scored_film(1, 90))

    cli.run("withdraw", ACCESSION_NUMBER, "--reason", "Wrong patient")

    assert collect_reports(service) == []


def test_new_film_is_reported_after_withdraw(service, cli, film):
    cli.run("withdraw", ACCESSION_NUMBER, "--reason", "Wrong patient")

    service.receive_objects(make_scored_film(1, 20), copy_instance(film, **OTHER_PATIENT))

    assert collect_conclusions(service) == ["negative", "positive"]


def test_withdraw_refuses_unknown_or_ambiguous_study_and_invalid_reason(service, cli, film):
    service.receive_objects(make_scored_film(2, AccessionNumber=ACCESSION_NUMBER))

    assert "no study matches" in cli.get_error("withdraw", "ACC9", "--reason", "Wrong")
    assert "studies 1, 2 match" in cli.get_error("withdraw", ACCESSION_NUMBER, "--reason", "Wrong")
    for reason in (" ", "x" * 201, "\x1b[2J"):
        assert "1 to 200 printable" in cli.get_error("withdraw", "--study", "1", "--reason", reason)
    assert "Study 2 " in cli.run("withdraw", ACCESSION_NUMBER, "--patient", "PHANTOM0002", "--reason", "Wrong")
    assert service.get_summary(1).outcome == "delivered"


def test_moved_film_is_problem_until_dismissed_and_leaves_cases(service, cli, film, tmp_path):
    service.receive_objects(copy_instance(film, **OTHER_PATIENT))
    service.deliver_reports()

    status = cli.get_json_status("--troubled")
    assert [study["study"] for study in status["studies"]] == [1]
    assert any("1 alert about corrections" in problem for problem in status["problems"])

    assert "Marked 1 alert as seen" in cli.run("dismiss", "--alerts")
    status = cli.get_json_status("--troubled")
    assert status["studies"] == []
    assert not any("moved" in problem for problem in status["problems"])

    cli.run("cases", "--out", "cases")
    with (tmp_path / "cases/cases.csv").open(encoding="utf-8-sig") as file:
        assert [row["film_patient_id"] for row in csv.DictReader(file)] == [OTHER_PATIENT["PatientID"]]
