"""Which films count, and when another film makes a revision: companions, failures, repeats and old studies."""

from dataclasses import replace
from datetime import datetime, timedelta

import pytest
from pydicom.uid import SecondaryCaptureImageStorage

from cxrd.reports import report_text
from cxrd.storage.queries import worklist
from cxrd.storage.queries.worklist import WorklistGroup
from cxrd_models.results import Draft, Score
from tests.support.corrections import (
    classify_report,
    collect_conclusions,
    collect_reports,
    copy_instance,
    make_rejection_note,
)
from tests.support.dictations import make_dataset, make_text_sr
from tests.support.in_process_service import FAILING_ATTRIBUTES, make_scored_film

ORIGINAL = {"ImageType": ["ORIGINAL", "PRIMARY"]}
DERIVED = {"ImageType": ["DERIVED", "PRIMARY"]}
BONE_ONLY = {"ImageType": ["DERIVED", "SECONDARY"]}
EDGE_ENHANCED = DERIVED | {"SourceImageSequence": [make_dataset(ReferencedSOPInstanceUID="1.2.3")]}
CAPTURE = {"SOPClassUID": SecondaryCaptureImageStorage}
UNANALYSED_STATEMENT = "frontal film"


def format_days_ago(days):
    return f"{datetime.now().astimezone() - timedelta(days):%Y%m%d}"


@pytest.mark.parametrize("is_companion_first", [False, True])
@pytest.mark.parametrize(
    ("source", "companion"),
    [(ORIGINAL, DERIVED), ({}, BONE_ONLY), (ORIGINAL, CAPTURE), (DERIVED, EDGE_ENHANCED), (BONE_ONLY, CAPTURE)],
)
def test_less_derived_film_decides(service, source, companion, is_companion_first):
    films = [make_scored_film(1, 20, **source), make_scored_film(1, 90, **companion)]

    for film in films[::-1] if is_companion_first else films:
        service.receive_objects(film)

    assert collect_conclusions(service) == ["negative"]


@pytest.mark.parametrize("attributes", [DERIVED, BONE_ONLY, CAPTURE])
def test_derived_film_decides_when_only_original_is_lateral(service, attributes):
    service.receive_objects(make_scored_film(1, ViewPosition="LL", **ORIGINAL), make_scored_film(1, 90, **attributes))

    assert collect_conclusions(service) == ["positive"]


@pytest.mark.parametrize("is_companion_first", [False, True])
@pytest.mark.parametrize(
    ("defect", "companion"),
    [(FAILING_ATTRIBUTES, DERIVED), (FAILING_ATTRIBUTES, CAPTURE), ({"ViewPosition": "AP"}, BONE_ONLY)],
)
def test_companion_of_unanalysed_original_does_not_decide(service, defect, companion, is_companion_first):
    service.start(destinations=[{"not_analysed": "frontal"}])
    films = [make_scored_film(1, **ORIGINAL, **defect), make_scored_film(1, 90, **companion)]

    for film in films[::-1] if is_companion_first else films:
        service.receive_objects(film)

    assert collect_conclusions(service) == ["withdrawn" if is_companion_first else "not analysed"]


@pytest.mark.parametrize("is_capture_first", [False, True])
def test_capture_of_rejected_film_does_not_decide(service, is_capture_first):
    film = make_scored_film(1, 20, **ORIGINAL)
    objects = [film, make_rejection_note(film), make_scored_film(1, 90, **CAPTURE)]

    for dataset in objects[::-1] if is_capture_first else objects:
        service.receive_objects(dataset)

    assert collect_conclusions(service) == ["withdrawn"]


@pytest.mark.parametrize("attributes", [FAILING_ATTRIBUTES, {"ViewPosition": "AP"}], ids=["failed", "declined"])
@pytest.mark.parametrize("is_scored_first", [False, True])
def test_report_says_that_frontal_film_was_not_analysed(service, attributes, is_scored_first):
    films = [make_scored_film(1, **attributes), make_scored_film(1, 20)]

    for film in films[::-1] if is_scored_first else films:
        service.receive_objects(film)

    (report,) = collect_reports(service)
    assert classify_report(report) == "negative"
    assert UNANALYSED_STATEMENT in report_text(report)


@pytest.mark.parametrize("attributes", [{"ViewPosition": "LL"}, FAILING_ATTRIBUTES | BONE_ONLY])
def test_report_does_not_mention_lateral_or_failed_companion(service, attributes):
    service.receive_objects(make_scored_film(1, 20), make_scored_film(1, **attributes))

    assert UNANALYSED_STATEMENT not in report_text(collect_reports(service)[0])


@pytest.mark.parametrize("remedy", ["sent again intact", "rejected"])
def test_statement_is_removed_when_failed_film_is_resolved(service, remedy):
    damaged = make_scored_film(1, 10, **FAILING_ATTRIBUTES)
    service.receive_objects(make_scored_film(1, 20), damaged)
    assert UNANALYSED_STATEMENT in report_text(collect_reports(service)[0])
    intact = copy_instance(damaged, StudyDescription="", PixelData=damaged.PixelData[::-1])

    service.receive_objects(make_rejection_note(damaged) if remedy == "rejected" else intact)

    assert UNANALYSED_STATEMENT not in report_text(collect_reports(service)[0])


@pytest.mark.parametrize("findings", [[], ["Small left pleural effusion."]], ids=["film alone", "dictated"])
def test_repeat_exposure_with_same_decision_makes_no_revision(service, findings):
    film = make_scored_film(1, 17)
    service.receive_objects(film, *(make_text_sr(text, film) for text in findings))
    assert service.deliver_reports() == [(1, 1)]

    service.receive_objects(make_scored_film(1, 18))
    service.receive_objects(film)

    assert service.deliver_reports() == []
    assert service.get_summary().primary_result.score == 0.17


def test_findings_that_give_same_draft_make_no_revision_until_rejected(service):
    service.worker.draft_impression = lambda job: replace(job.analysis, draft=Draft("Effusion.", from_findings=True))
    film = make_scored_film()
    first, second = make_text_sr("Left effusion.", film), make_text_sr("A left effusion.", film, ContentTime="10")
    service.receive_objects(film, first)
    service.deliver_reports()

    service.receive_objects(second)
    assert service.deliver_reports() == []

    service.receive_objects(make_rejection_note(first, second))
    assert "Disregard the previous draft" in report_text(collect_reports(service)[0])


def test_destination_gets_study_that_is_positive_for_any_configured_finding(service):
    routes = {"effusion": ["Pleural Effusion", "Edema"], "edema": ["Edema"], "pneumonia": ["Pneumonia"]}
    service.start([{"name": name, "studies": "positive", "findings": findings} for name, findings in routes.items()])
    analyse_film = service.worker.analyse_film
    effusion = {"Pleural Effusion": Score(0.8, 0.5, calibrated=True)}
    service.worker.analyse_film = lambda path: replace(analyse_film(path), scores=analyse_film(path).scores | effusion)

    service.receive_objects(make_scored_film(1, 20))

    assert [name for name in routes if service.deliver_reports(name)] == ["effusion"]


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    ("study_date", "limit", "is_too_old"),
    [
        ("20110304", 7, True),
        ("2011.03.04", 7, True),
        (format_days_ago(9), 7, True),
        (format_days_ago(6), 7, False),
        ("20110304", None, False),
        ("20110230", 7, False),
        ("", 7, False),
    ],
)
def test_study_older_than_limit_gets_no_report(service, study_date, limit, is_too_old):
    service.start([{"not_analysed": "all"}], max_study_age_days=limit)
    film = make_scored_film(1, 90, StudyDate=study_date)

    service.receive_objects(film, make_text_sr("Clear.", film))

    assert collect_conclusions(service) == ([] if is_too_old else ["positive"])
    with service.database.transaction() as db:
        row = worklist.get_row(db, 1)
    expected = ("too old", WorklistGroup.OTHER) if is_too_old else ("delivered", WorklistGroup.POSITIVE)
    assert (row.summary.outcome, row.group) == expected


def test_too_old_study_is_reported_when_sent_again_without_limit(service):
    service.start(max_study_age_days=7)
    film = make_scored_film(1, 20)
    service.receive_objects(film, make_scored_film(1, 90))

    service.start()
    service.receive_objects(film)

    assert collect_conclusions(service) == ["positive"]


def test_reported_study_is_still_corrected_after_age_limit(service):
    film = make_scored_film(1, 90)
    service.receive_objects(film)

    service.start(max_study_age_days=7)
    service.receive_objects(make_rejection_note(film), make_scored_film(1, 20))

    assert collect_conclusions(service) == ["negative"]
