"""Corrections of a patient who was registered under a placeholder ID, or with a wrong birth date."""

import time
from itertools import permutations

import pytest

from cxrd.reports import report_text
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.instances import PatientStudyIdentifiers
from tests.support.corrections import collect_conclusions, collect_reports, copy_instance
from tests.support.dictations import make_text_sr
from tests.support.in_process_service import make_scored_film

EFFUSION = "Small left pleural effusion."
UNIDENTIFIED = {"PatientID": "TRAUMA1", "PatientName": "Unknown^Male"}
IDENTIFIED = {"PatientID": "P4711", "PatientName": "Weber^Karl"}
SENDER = Sender("HL7", high_priority=True)


def update_birth_date(service, birth_date):
    patient = PatientStudyIdentifiers("PHANTOM0001", "", birth_date=birth_date)
    service.ingestor.update_patient(patient, SENDER, time.time(), is_local=True)


def test_renamed_film_keeps_study_under_placeholder_id(service):
    film = make_scored_film(1, 20, **UNIDENTIFIED)
    service.receive_objects(film)
    service.deliver_reports()
    renamed = copy_instance(film, PatientName="Weber^Karl")

    service.receive_objects(renamed)
    assert collect_reports(service) == []
    service.receive_objects(make_scored_film(1, 90, PatientID="TRAUMA1", PatientName="Weber^Karl"))
    service.receive_objects(make_text_sr(EFFUSION, renamed))

    (report,) = collect_reports(service)
    assert (report.PatientName, report.InstanceNumber) == ("Weber^Karl", 3)
    assert EFFUSION in report_text(report)


@pytest.mark.parametrize("attributes", [{"PatientID": "0000"}, {"AccessionNumber": ""}], ids=str)
def test_renamed_film_is_moved_when_identifier_is_absent(service, attributes):
    film = make_scored_film(1, 90, **UNIDENTIFIED | attributes)
    service.receive_objects(film)

    service.receive_objects(copy_instance(film, PatientName="Weber^Karl"))

    assert sorted(collect_conclusions(service)) == ["positive", "withdrawn"]


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_findings_reach_study_of_merged_placeholder_in_any_order(service, order):
    service.receive_objects(make_scored_film(2, PatientID="TRAUMA1"))  # another person
    film = make_scored_film(1, **UNIDENTIFIED)
    old, surviving = PatientStudyIdentifiers("TRAUMA1", ""), PatientStudyIdentifiers("P4711", "")
    service.receive_objects(make_scored_film(3, PatientID="TRAUMA1"))  # so that the ID denotes several people
    events = [
        lambda: service.store_objects(film),
        lambda: service.ingestor.merge_patient(old, surviving, SENDER, 1),
        lambda: service.store_objects(make_text_sr(EFFUSION, film, **IDENTIFIED)),
    ]

    for index in order:
        events[index]()
        service.run_until_idle()

    has_findings = {report.AccessionNumber: EFFUSION in report_text(report) for report in collect_reports(service)}
    assert has_findings == {"ACC000001": True, "ACC000002": False, "ACC000003": False}


@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_film_is_scored_for_corrected_birth_date(service, moment):
    analyse_film = service.worker.analyse_film

    def analyse_during_update(path):
        update_birth_date(service, "20140101")
        return analyse_film(path)

    if moment == "before":
        update_birth_date(service, "20140101")
    elif moment == "during":
        service.worker.analyse_film = analyse_during_update
    service.receive_objects(make_scored_film(1, 20))
    update_birth_date(service, "20140101")
    service.run_until_idle()
    assert collect_conclusions(service) == ["positive"]

    service.worker.analyse_film = analyse_film
    update_birth_date(service, "19700304")
    service.run_until_idle()
    assert collect_conclusions(service) == ["negative"]


def test_adult_is_not_scored_again_for_corrected_birth_date(service):
    service.receive_objects(make_scored_film(1, 20))

    update_birth_date(service, "19800101")
    service.run_until_idle()

    assert len(service.worker.analysed_accession_numbers) == 1
