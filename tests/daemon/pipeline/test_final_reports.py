"""What a final report stops, and which corrections are still sent after it."""

import pytest

from cxrd.config import Hl7Destination
from cxrd.pipeline.routing import Router
from cxrd.pipeline.runner import Pipeline
from cxrd.reports import report_text
from tests.support.corrections import (
    classify_report,
    collect_conclusions,
    collect_reports,
    copy_instance,
    make_rejection_note,
)
from tests.support.dictations import make_dataset, make_text_sr
from tests.support.in_process_service import make_scored_film

EFFUSION = "Small left pleural effusion."


@pytest.fixture
def service(service):
    """The service with a PACS and an HL7 destination named "ris"."""
    ris = Hl7Destination(name="ris", kind="hl7", host="127.0.0.1", port=2575)
    router = Router([*service.config.destinations, ris])
    service.pipeline = Pipeline(service.database, service.worker, service.ingestor.completion_tracker, router)
    return service


def make_final_report():
    return make_text_sr("Clear.", make_scored_film(), final=True, ContentTime="12")


def collect_oru_types(service):
    return ["withdrawal" if b"Withdrawn" in message else "result" for message in collect_reports(service, "ris")]


def test_film_after_final_report_gets_scores_but_no_oru(service):
    service.receive_objects(make_final_report(), make_scored_film(1, 20))
    service.receive_objects(make_scored_film(1, 90))

    assert collect_oru_types(service) == []
    assert collect_conclusions(service) == ["positive"]


def test_final_report_stops_queued_oru_without_revision(service):
    service.receive_objects(make_scored_film())
    service.deliver_reports()

    service.store_objects(make_final_report())
    assert collect_oru_types(service) == []
    service.run_until_idle()

    assert collect_oru_types(service) == []
    assert (service.get_summary().revision, service.get_summary().outcome) == (1, "delivered")


def test_stopped_oru_is_sent_when_final_report_is_taken_back(service):
    final_report = make_final_report()
    service.receive_objects(make_scored_film())
    service.deliver_reports()
    service.receive_objects(final_report)

    service.receive_objects(make_rejection_note(final_report))

    assert collect_oru_types(service) == ["result"]


def test_stopped_oru_is_not_resumed_after_purge(service):
    repeat = make_scored_film(1, 10)
    service.receive_objects(make_scored_film(), repeat)
    service.deliver_reports()
    service.receive_objects(make_final_report())
    service.run_retention(31)

    service.receive_objects(make_rejection_note(repeat))

    assert collect_oru_types(service) == []


def test_final_report_replaces_queued_draft_with_scores(service):
    film = make_scored_film(1, 90)
    service.receive_objects(film, make_text_sr(EFFUSION, film))

    service.receive_objects(make_final_report())
    service.receive_objects(film)

    (report,) = collect_reports(service)
    assert (report.InstanceNumber, classify_report(report)) == (2, "positive")
    assert EFFUSION not in report_text(report)
    assert collect_oru_types(service) == []


@pytest.mark.parametrize("is_final_first", [True, False])
def test_oru_is_withdrawn_when_final_report_stops_correction(service, is_final_first):
    film = make_scored_film(1, 90)
    service.receive_objects(film, make_scored_film(1, 20))
    assert collect_oru_types(service) == ["result"]
    objects = [make_final_report(), make_rejection_note(film)]

    for dataset in objects if is_final_first else objects[::-1]:
        service.deliver_reports()
        service.receive_objects(dataset)
    service.receive_objects(make_scored_film(1, 10))

    assert collect_oru_types(service) == ["withdrawal"]
    assert collect_conclusions(service) == ["negative"]


@pytest.mark.parametrize("manufacturer", ["cxrd", "Archive Vendor"])
@pytest.mark.parametrize(("verifier", "expected"), [("Phantom^Reader", []), ("", ["result"])])
def test_own_report_ends_drafting_once_person_has_verified_it(service, manufacturer, verifier, expected):
    film = make_scored_film()
    service.receive_objects(film)
    (report,) = collect_reports(service)
    service.receive_objects(
        copy_instance(
            report,
            SOPInstanceUID="1.2.77",
            Manufacturer=manufacturer,
            VerificationFlag="VERIFIED",
            VerifyingObserverSequence=[make_dataset(VerifyingObserverName=verifier)],
        )
    )

    service.receive_objects(make_text_sr(EFFUSION, film))

    assert collect_oru_types(service) == expected
    assert len(collect_reports(service)) == len(expected)
