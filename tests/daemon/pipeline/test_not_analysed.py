"""Which destinations get a "not analysed" report, and what follows it."""

from io import BytesIO
from unittest.mock import DEFAULT, patch

import pytest
from pydicom import dcmread, uid

from cxrd.admin import actions
from cxrd.admin.status import get_status
from cxrd.config import DicomDestination
from cxrd.pipeline.routing import Router
from cxrd.reports import report_text
from cxrd.storage.database import instances
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.database.studies import RoutedResult, StudyResultKind
from cxrd.storage.queries.study_summary import StudyFilter
from cxrd.storage.spool import Spool
from cxrd.worker.client import WorkerCrashError
from cxrd_models.errors import FilmFailedError
from cxrd_models.films import read_film
from tests.daemon.reports.cases import make_dataset
from tests.support.dicom_peers import SR_SOP_CLASSES, build_destination, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film
from tests.support.in_process_service import FAILING_ATTRIBUTES, make_scored_film
from tests.support.processes import CRASH_ATTRIBUTES, query_database

FRONTAL_ROUTE = {"not_analysed": "frontal"}
PICTURE_ROUTE = {"name": "viewer", "reports": ["picture"]} | FRONTAL_ROUTE
ALL_KINDS = ["tid1500", "tid2000", "picture"]
DECLINED_ATTRIBUTES = {"ViewPosition": "AP"}  # a frontal chest image by its header, which FakeWorker declines


def read_reports(service, kind="tid2000"):
    rows = query_database(service.database.directory, f"SELECT data FROM reports WHERE kind = '{kind}' ORDER BY id")
    return [dcmread(BytesIO(data)) for (data,) in rows]


def make_declined_film(study=1, **attributes):
    return make_scored_film(study, **DECLINED_ATTRIBUTES, **attributes)


def make_failing_film(study=1):
    return make_scored_film(study, **FAILING_ATTRIBUTES)


def make_renderable_film(study=1, score=20, **attributes):
    """Build a film that is large enough for a secondary capture."""
    return make_chest_film(study, StudyInstanceUID=f"1.2.{study}", InstanceNumber=score, **attributes)


@pytest.mark.parametrize(
    ("route", "expected_studies"),
    [
        (FRONTAL_ROUTE, [1, 2]),
        ({"not_analysed": "all"}, [1, 2, 3, 4, 5]),
        ({"not_analysed": "none"}, []),
        ({"studies": "positive", "not_analysed": "frontal"}, [1, 2]),
        ({"senders": ["ROOM2"], "not_analysed": "all"}, []),
    ],
)
def test_report_is_routed_by_not_analysed_setting(service, route, expected_studies):
    service.start([route])

    service.receive_objects(make_declined_film(1), make_failing_film(2), make_scored_film(3, ViewPosition="LL"))
    service.receive_objects(
        make_declined_film(4, BodyPartExamined="HAND"),
        make_declined_film(5, BodyPartExamined=None),
        make_scored_film(6, ViewPosition="LL", Rows=None, PixelData=None, SOPClassUID=uid.EncapsulatedPDFStorage),
    )

    assert service.deliver_reports() == [(study, 1) for study in expected_studies]
    assert len(read_reports(service)) == len(expected_studies)


def test_positive_only_destination_gets_no_report_by_default(database):
    router = Router([DicomDestination(**build_destination(104, name, studies=name)) for name in ("all", "positive")])

    with database.transaction() as db:
        destinations = router.select_destinations(db, 1, RoutedResult(StudyResultKind.FRONTAL_NOT_ANALYSED))

    assert [destination.name for destination in destinations] == ["all"]


def test_study_with_scored_film_gets_no_not_analysed_report(service):
    service.start([{"not_analysed": "all"}])

    service.receive_objects(make_failing_film(), make_scored_film(), make_scored_film(ViewPosition="LL"))
    service.receive_objects(make_declined_film())

    assert service.deliver_reports() == [(1, 2)]
    assert not any("Not analysed" in report_text(report) for report in read_reports(service))


def test_report_is_issued_once_and_cites_first_frontal_film(service):
    service.start([FRONTAL_ROUTE])
    failing_film = make_failing_film()

    service.receive_objects(make_scored_film(ViewPosition="LL"), failing_film)
    service.receive_objects(failing_film, make_declined_film())
    service.receive_objects(make_text_sr("Clear.", failing_film))

    assert service.deliver_reports() == [(1, 1)]
    (report,) = read_reports(service)
    assert "Reason: it does not decode." in report_text(report)
    (evidence,) = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    assert evidence.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == failing_film.SOPInstanceUID


def test_later_score_revises_report_for_all_recipients(service):
    service.start([{"studies": "positive", "not_analysed": "frontal"}, {"name": "other", "not_analysed": "none"}])
    service.receive_objects(make_declined_film(), make_text_sr("Clear.", make_scored_film()))

    service.receive_objects(make_scored_film(1, 20))

    assert service.deliver_reports() == [(1, 2)]
    assert service.deliver_reports("other") == [(1, 2)]
    first, second = read_reports(service)
    (predecessor,) = second.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert predecessor.ReferencedSOPInstanceUID == first.SOPInstanceUID
    assert "Impression: Clear." in report_text(second)


def test_retry_sends_nothing_until_film_is_scored(service):
    def retry_film():
        with service.database.transaction() as db:
            instances.requeue_instance(db, 1)
        service.run_until_idle()

    service.start([FRONTAL_ROUTE])
    service.receive_objects(make_failing_film())
    assert service.deliver_reports() == [(1, 1)]

    retry_film()
    assert service.deliver_reports() == []

    service.worker.is_repaired = True
    retry_film()
    assert service.deliver_reports() == [(1, 2)]
    assert service.get_summary().outcome == "delivered"


def test_report_is_not_issued_after_final_report(service):
    service.start([FRONTAL_ROUTE])

    service.receive_objects(make_declined_film(), make_text_sr("Clear.", make_scored_film(), final=True))

    assert service.deliver_reports() == []
    assert service.get_summary().outcome == "not analysed"


def test_film_from_shadow_mode_is_reported_only_when_sender_repeats_it(service):
    first, second, third = map(make_declined_film, (1, 2, 3))
    service.start([FRONTAL_ROUTE], shadow=True)
    service.receive_objects(first, second, third)
    assert service.deliver_reports() == []
    assert read_reports(service) == []

    service.start([FRONTAL_ROUTE])
    service.receive_objects(first, make_text_sr("Clear.", second))
    service.receive_objects(third, high_priority=False)

    assert service.deliver_reports() == [(1, 1)]


def test_status_shows_reason_and_delivery_problem_without_result(service):
    service.start([FRONTAL_ROUTE])
    service.receive_objects(make_declined_film(1), make_failing_film(2))
    service.deliver_reports(state=DeliveryState.DEAD_LETTERED)

    with service.database.transaction() as db:
        status = get_status(db, service.config, 10)

    assert sorted((study.outcome, study.primary_result, study.reason) for study in status.studies) == [
        ("failed", None, "film 2 failed: it does not decode; tid2000 for pacs is parked (no)"),
        ("not analysed", None, "not a frontal view; tid2000 for pacs is parked (no)"),
    ]
    assert any("pacs has refused 2 reports" in problem for problem in status.problems)


def test_retention_purges_study_only_after_delivery(service):
    service.start([FRONTAL_ROUTE])
    service.receive_objects(make_declined_film())

    service.run_retention(31)
    assert service.spooled_patient_numbers == [1]

    assert service.deliver_reports() == [(1, 1)]
    service.run_retention(31)
    assert service.spooled_patient_numbers == []
    assert service.get_summary().outcome == "not analysed"
    assert query_database(service.database.directory, "SELECT DISTINCT data FROM reports") == [(None,)]


@pytest.mark.filterwarnings("ignore:Failed to decode")
@pytest.mark.parametrize("view", ["PA", "AP"])
def test_report_is_withheld_when_patient_id_cannot_be_decoded(service, view):
    service.start([FRONTAL_ROUTE])
    film = make_scored_film(1, ViewPosition=view, SpecificCharacterSet="ISO_IR 192")
    film.update(dict(make_dataset(PatientID=b"P\xfc1").items()))
    film.set_original_encoding(False, True, film._character_set)

    service.receive_objects(film, make_scored_film(2))

    assert service.deliver_reports() == [(2, 1)]
    query = "SELECT detail FROM audit_events WHERE event_type = 'withheld'"
    ((detail,),) = query_database(service.database.directory, query)
    assert detail.startswith("no report can be made of it: The film's PatientID is not in the character set")


@pytest.mark.parametrize(("crash_count", "outcome"), [(2, "not analysed"), (3, "failed")])
def test_report_crashes_fail_film_until_retry(service, crash_count, outcome):
    service.start([FRONTAL_ROUTE])
    side_effects = [WorkerCrashError("died")] * crash_count + [DEFAULT]

    with patch.object(service.worker, "write_reports", wraps=service.worker.write_reports, side_effect=side_effects):
        service.receive_objects(make_declined_film())
        assert service.get_summary().outcome == outcome

        with service.database.transaction() as db:
            actions.retry_failed_work(db, service.config, StudyFilter(), None, Actor("ann"))
        service.run_until_idle()

    assert service.deliver_reports() == [(1, 1)]
    assert service.get_summary().outcome == "not analysed"


@pytest.mark.parametrize("error", [WorkerCrashError("died"), FilmFailedError("the disk gave an error")])
def test_report_error_is_shown_and_later_report_gives_original_reason(service, error):
    service.start([FRONTAL_ROUTE])
    with patch.object(service.worker, "write_reports", side_effect=error):
        service.receive_objects(make_declined_film())

    service.run_retention(400)
    assert service.spooled_patient_numbers == [1]
    assert service.get_summary().outcome == "failed"
    assert service.get_summary().reason.endswith(str(error))

    service.receive_objects(make_declined_film())
    (report,) = read_reports(service)
    assert "Reason: not a frontal view" in report_text(report)


@pytest.mark.slow
def test_picture_is_built_only_for_routed_studies(service):
    service.start([{}, PICTURE_ROUTE | {"studies": "positive", "not_analysed": "none"}])

    service.receive_objects(
        make_renderable_film(1, 20), make_renderable_film(2, 80), make_renderable_film(3, **DECLINED_ATTRIBUTES)
    )

    assert service.deliver_reports("viewer") == [(2, 1)]
    assert len(read_reports(service, "picture")) == 1


@pytest.mark.slow
def test_missing_report_kind_is_built_when_film_is_received_again(service):
    first, second = make_renderable_film(1), make_renderable_film(2, **DECLINED_ATTRIBUTES)
    service.start([PICTURE_ROUTE], shadow=True)
    service.receive_objects(first)
    service.start([FRONTAL_ROUTE])
    service.receive_objects(second)
    assert read_reports(service, "picture") == []

    service.start([FRONTAL_ROUTE, PICTURE_ROUTE])
    service.receive_objects(first, second)
    assert sorted(service.deliver_reports("viewer")) == [(1, 1), (2, 1)]

    service.receive_objects(first, second)
    assert service.deliver_reports("viewer") == []


@pytest.mark.slow
@pytest.mark.parametrize("attributes", [{}, DECLINED_ATTRIBUTES, {"PatientBirthDate": "00000000"}])
@pytest.mark.filterwarnings("ignore:Invalid value")
def test_own_reports_forwarded_by_pacs_cause_no_report_and_match_no_dictation(service, attributes):
    service.start([{"reports": ALL_KINDS, "not_analysed": "all"}])
    service.spool = Spool(service.database.directory, min_free_mb=0, max_object_mb=3)
    film = make_renderable_film(1, **attributes)
    service.receive_objects(film)
    assert service.deliver_reports() == [(1, 1)] * 3
    own_reports = [report for kind in ALL_KINDS for report in read_reports(service, kind)]
    service.worker.analyse_film = read_film  # the real header filter declines them

    service.receive_objects(*own_reports)
    assert service.deliver_reports() == []

    service.receive_objects(make_text_sr("Clear.", film, StudyInstanceUID="1.2.99"))
    query = "SELECT study_id FROM dictations WHERE content IS NOT NULL"
    assert query_database(service.database.directory, query) == [(1,)]

    service.deliver_reports()
    service.run_retention(31)
    service.receive_objects(*own_reports)
    assert service.deliver_reports() == []


def test_daemon_reports_crashing_film_in_every_kind_by_default(start_daemon, start_pacs):
    pacs = start_pacs(sop_classes=[*SR_SOP_CLASSES, uid.SecondaryCaptureImageStorage])
    daemon = start_daemon(destinations=[build_destination(pacs.port, reports=ALL_KINDS)])
    film = make_chest_film(**CRASH_ATTRIBUTES)

    assert send_instances(daemon.port, film) == [0]

    *structured_reports, picture = pacs.wait_for_reports(3)
    for report in structured_reports:
        assert "Reason: set aside after 3 tries: the worker died" in report_text(report)
    assert picture.SeriesDescription.endswith("not analysed")
    assert {report.PatientID for report in (*structured_reports, picture)} == {film.PatientID}
