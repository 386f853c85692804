"""Results and labels are stored by finding."""

from dataclasses import replace
from datetime import date

import pytest

from cxrd.storage.database import labels, studies
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.database.studies import RoutedResult, StudyResultKind
from cxrd.storage.queries import worklist
from cxrd.storage.queries.study_summary import FindingResult
from cxrd_models.results import Score
from tests.support.in_process_service import make_scored_film

SECONDARY_SCORES = {"Edema": None, "Pleural Effusion": Score(0.8, 0.4, True), "Fracture": Score(0.1, 0.6, True)}


@pytest.fixture
def reported_service(service):
    """A service with one delivered study that is negative for pneumonia and positive for an effusion."""
    analyse_film = service.worker.analyse_film

    def add_secondary_scores(path):
        analysis = analyse_film(path)
        return replace(analysis, scores=analysis.scores | SECONDARY_SCORES)

    service.worker.analyse_film = add_secondary_scores
    service.receive_objects(make_scored_film(1, 20))
    service.deliver_reports()
    return service


def test_revision_stores_result_of_each_assessed_finding(reported_service):
    with reported_service.database.transaction() as db:
        row = worklist.get_row(db, 1)
        routed_result = studies.get_routed_result(db, 1)

    assert list(row.summary.results.items()) == [
        ("Pneumonia", FindingResult(0.2, 0.5, is_positive=False)),
        ("Pleural Effusion", FindingResult(0.8, 0.4, is_positive=True)),
        ("Fracture", FindingResult(0.1, 0.6, is_positive=False)),
    ]
    assert row.group is worklist.WorklistGroup.NEGATIVE
    assert row.positive_findings == ("Pleural Effusion",)
    assert routed_result == RoutedResult(StudyResultKind.SCORED, frozenset({"Pleural Effusion"}))


def test_purge_keeps_only_primary_finding(reported_service):
    reported_service.run_retention(31)

    assert list(reported_service.get_summary().results) == ["Pneumonia"]


def test_labels_of_different_findings_are_independent(reported_service):
    reader = Actor("ann")
    with reported_service.database.transaction() as db:
        labels.save_label(db, 1, "first", reader, predicted_positive=False, agrees=True)
        labels.save_label(db, 1, "first", reader, predicted_positive=True, agrees=True, finding="Pleural Effusion")
        assert [label.is_positive for label in labels.list_for_study(db, 1)] == [False]

        labels.delete_label(db, 1, reader)

        assert labels.list_for_study(db, 1) == []
        assert [label.is_positive for label in labels.list_for_study(db, 1, "Pleural Effusion")] == [True]


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize(
    ("dicom_date", "expected"), [("20240229", date(2024, 2, 29)), ("20240230", None), ("29990101", None), ("", None)]
)
def test_worklist_sorts_by_date_of_receipt_when_study_date_is_invalid_or_future(service, dicom_date, expected):
    service.store_objects(make_scored_film(StudyDate=dicom_date))

    with service.database.transaction() as db:
        row = worklist.get_row(db, 1)
        (sort_key,) = db.execute("SELECT study_date FROM studies").fetchone()

    assert sort_key == (expected or row.received_at.date()).isoformat()
