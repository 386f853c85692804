"""Films that are sent again with another patient or name, and patient merges and updates."""

import time
from itertools import permutations

import pytest
from pydicom.uid import RLELossless

from cxrd.reports import report_text
from cxrd.storage.database import labels
from cxrd.storage.database.audit_log import Actor, Sender
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.queries import study_summary, worklist
from cxrd.storage.queries.study_summary import StudyFilter
from cxrd.storage.queries.worklist import WorklistFilter
from tests.support.corrections import (
    OTHER_PATIENT,
    classify_report,
    collect_conclusions,
    collect_reports,
    copy_instance,
    list_predecessor_uids,
    make_rejection_note,
)
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film
from tests.support.in_process_service import FAILING_ATTRIBUTES, make_scored_film
from tests.support.processes import query_database

EFFUSION = "Small left pleural effusion."
OWN_ID, OTHER_ID = "PHANTOM0001", OTHER_PATIENT["PatientID"]
HL7_SENDER = Sender("HL7", high_priority=True)


def collect_patient_conclusions(service):
    return [(report.PatientID, classify_report(report)) for report in collect_reports(service)]


def list_worklist_patients(service):
    with service.database.transaction() as db:
        rows = worklist.list_rows(db, WorklistFilter(), worklist.WorklistOrder(), 0, 99)
    return sorted((row.identifiers.patient_id, row.identifiers.patient_name) for row in rows)


def make_patient(patient_id, issuer=None, **fields):
    return PatientStudyIdentifiers(patient_id, "", {"IssuerOfPatientID": issuer} if issuer else {}, **fields)


def merge_patient(service, old_id, surviving_id, occurred_at=1, issuer=None):
    old, surviving = make_patient(old_id, issuer), make_patient(surviving_id, issuer, birth_date="19700304")
    study_count = service.ingestor.merge_patient(old, surviving, HL7_SENDER, occurred_at)
    service.ingestor.update_patient(surviving, HL7_SENDER, occurred_at)
    service.run_until_idle()
    return study_count


def update_name(service, name, occurred_at, patient_id=OWN_ID):
    service.ingestor.update_patient(make_patient(patient_id, patient_name=name), HL7_SENDER, occurred_at)
    service.run_until_idle()


@pytest.mark.parametrize("retention_days", [0, 31])
def test_moved_film_is_withdrawn_from_first_patient(service, film, retention_days):
    with service.database.transaction() as db:
        labels.save_label(db, 1, "first", Actor("ann"), predicted_positive=True, agrees=True)
    service.run_retention(retention_days)

    service.receive_objects(copy_instance(film, **OTHER_PATIENT))

    withdrawal, report = collect_reports(service)
    assert (withdrawal.PatientID, classify_report(withdrawal)) == (OWN_ID, "withdrawn")
    assert OTHER_ID not in str(withdrawal)
    assert (report.PatientID, classify_report(report)) == (OTHER_ID, "positive")
    with service.database.transaction() as db:
        assert study_summary.list_blocked_study_ids(db, 9) == [1]
        assert labels.list_labelled_instances(db, 0) == []
        assert not labels.save_label(db, 1, "first", Actor("ann"), predicted_positive=True, agrees=True)


@pytest.mark.parametrize("has_pixel_digest", [True, False], ids=["transcoded", "stored by format 2"])
def test_moved_film_is_recognised_by_decoded_pixels(service, has_pixel_digest):
    film = make_chest_film(1, InstanceNumber=90)  # the decoder declines a tiny film
    service.receive_objects(film)
    collect_reports(service)
    copy = copy_instance(film, **OTHER_PATIENT)
    if has_pixel_digest:
        copy.compress(RLELossless, generate_instance_uid=False)
    else:
        with service.database.transaction() as db:
            db.execute("UPDATE instances SET pixel_digest = NULL")

    service.receive_objects(copy)

    assert collect_patient_conclusions(service) == [(OWN_ID, "withdrawn"), (OTHER_ID, "positive")]


def test_film_is_not_reported_when_transcoded_moved_copy_is_queued(service):
    film = make_chest_film(1, InstanceNumber=90)
    copy = copy_instance(film, **OTHER_PATIENT)
    copy.compress(RLELossless, generate_instance_uid=False)

    service.receive_objects(film, copy)

    assert collect_patient_conclusions(service) == [(OTHER_ID, "positive")]


def test_reused_uid_with_different_pixels_withdraws_nothing(service):
    film = make_chest_film(1, InstanceNumber=90)
    service.receive_objects(film)
    collect_reports(service)

    service.receive_objects(copy_instance(film, PixelData=film.PixelData[:-2] + b"\1\1", **OTHER_PATIENT))

    assert collect_patient_conclusions(service) == [(OTHER_ID, "positive")]
    assert service.get_summary().alert is None


@pytest.mark.parametrize("attributes", [{"IssuerOfPatientID": "SITE"}, {"StudyInstanceUID": "1.2.99"}])
def test_copy_for_same_patient_withdraws_nothing(service, film, attributes):
    service.receive_objects(copy_instance(film, **attributes))

    assert collect_conclusions(service) == ["positive"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"IssuerOfPatientID": "NORTH"}, {"IssuerOfPatientID": "SOUTH"}),
        ({"PatientID": "UNKNOWN"}, {"PatientID": "UNKNOWN", "PatientName": "Other^Person"}),
    ],
)
def test_film_is_moved_when_same_id_denotes_another_person(service, first, second):
    film = make_scored_film(1, 90, **first)
    service.receive_objects(film)

    service.receive_objects(copy_instance(film, **second))

    assert collect_conclusions(service) == ["withdrawn", "positive"]


def test_first_patient_keeps_result_of_film_that_was_not_moved(service, film):
    service.receive_objects(make_scored_film(1, 20), copy_instance(film, **OTHER_PATIENT))

    assert sorted(collect_patient_conclusions(service)) == [(OWN_ID, "negative"), (OTHER_ID, "positive")]


def test_move_is_reversed_only_by_sender_that_made_it(service, film):
    service.receive_objects(copy_instance(film, **OTHER_PATIENT), sender="PACS")
    collect_reports(service)

    service.receive_objects(film)
    service.receive_objects(film, sender="PACS", high_priority=False)
    assert collect_reports(service) == []

    service.receive_objects(film, sender="PACS")
    assert sorted(collect_patient_conclusions(service)) == [(OWN_ID, "positive"), (OTHER_ID, "withdrawn")]


def test_note_for_first_patient_does_not_reject_moved_copy(service, film):
    service.receive_objects(copy_instance(film, **OTHER_PATIENT), make_rejection_note(film))

    assert sorted(collect_patient_conclusions(service)) == [(OWN_ID, "withdrawn"), (OTHER_ID, "positive")]


def test_corrected_name_updates_study_and_keeps_draft(service, film):
    service.receive_objects(make_text_sr(EFFUSION, film))
    collect_reports(service)
    corrected = copy_instance(film, PatientName="Corrected^Name", PatientBirthDate="19710101")

    service.receive_objects(corrected)
    assert collect_reports(service) == []
    assert list_worklist_patients(service) == [(OWN_ID, "Corrected^Name")]
    assert query_database(service.database.directory, "SELECT instance_id FROM studies") == [(2,)]

    service.receive_objects(make_text_sr("Large right pneumothorax.", corrected, ContentTime="10"))
    (report,) = collect_reports(service)
    assert (report.PatientName, report.PatientBirthDate) == ("Corrected^Name", "19710101")
    assert "pneumothorax" in report_text(report)
    assert "Disregard" not in report_text(report)


def test_corrected_name_applies_to_report_on_other_film(service, film):
    service.receive_objects(make_scored_film(1, 20), copy_instance(film, PatientName="Corrected^Name"))

    service.receive_objects(make_rejection_note(film))

    (report,) = collect_reports(service)
    assert (report.PatientName, classify_report(report)) == ("Corrected^Name", "negative")


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [({"InstanceNumber": 20}, ["negative"]), ({"ViewPosition": "AP"}, []), ({"ImageType": ["DERIVED"]}, [])],
)
def test_later_copy_replaces_earlier_one_only_if_it_is_scored(service, film, attributes, expected):
    service.receive_objects(copy_instance(film, **attributes))

    assert collect_conclusions(service) == expected
    assert service.get_summary().outcome == "delivered"


@pytest.mark.parametrize("dictation_id", [OWN_ID, OTHER_ID], ids=["old ID", "surviving ID"])
@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_findings_join_merged_patient_in_any_order(service, order, dictation_id):
    film = make_scored_film(1, 90)
    events = [
        lambda: service.receive_objects(film),
        lambda: merge_patient(service, OWN_ID, OTHER_ID, issuer="SITE"),
        lambda: service.receive_objects(make_text_sr(EFFUSION, film, PatientID=dictation_id)),
    ]

    for index in order:
        events[index]()

    (report,) = collect_reports(service)
    assert EFFUSION in report_text(report)
    assert "Disregard" not in report_text(report)
    assert report.PatientID == OTHER_ID
    assert list_worklist_patients(service) == [(OTHER_ID, "Phantom^Number1")]


@pytest.mark.parametrize("expected", ["positive", "not analysed", "withdrawn"])
@pytest.mark.parametrize("correction", ["merge", "update"])
def test_queued_report_is_replaced_after_correction_of_patient(service, correction, expected):
    service.start([{"not_analysed": "frontal"}])
    film = make_scored_film(1, 90, **FAILING_ATTRIBUTES if expected == "not analysed" else {})
    service.receive_objects(film)
    if expected == "withdrawn":
        service.receive_objects(make_rejection_note(film))

    if correction == "merge":
        service.ingestor.merge_patient(make_patient(OWN_ID), make_patient(OTHER_ID), HL7_SENDER, 1)
    else:
        service.ingestor.update_patient(make_patient(OWN_ID, patient_name="New^Name"), HL7_SENDER, time.time())
    assert collect_reports(service) == []
    service.run_until_idle()

    (report,) = collect_reports(service)
    expected_patient = (OTHER_ID, film.PatientName) if correction == "merge" else (OWN_ID, "New^Name")
    assert (report.PatientID, report.PatientName, classify_report(report)) == (*expected_patient, expected)


def test_routine_update_keeps_queued_report(service):
    service.receive_objects(make_scored_film(1, 90))

    update_name(service, "PHANTOM^NUMBER1^M", time.time())

    assert service.deliver_reports() == [(1, 1)]


def test_merge_is_audited_once_and_does_not_revise_delivered_report(service, film):
    assert [merge_patient(service, OWN_ID, OTHER_ID) for _ in range(2)] == [1, 0]

    assert collect_reports(service) == []
    query = "SELECT study_id, actor, detail FROM audit_events WHERE event_type = 'merged'"
    assert query_database(service.database.directory, query) == [(1, "HL7", f"patient {OWN_ID} into {OTHER_ID}")]
    with service.database.transaction() as db:
        for patient_id in (OWN_ID, OTHER_ID):
            assert study_summary.find_study_ids(db, StudyFilter(patient_id=patient_id)) == [1]


@pytest.mark.parametrize("attributes", [{}, OTHER_PATIENT], ids=["old ID", "surviving ID"])
def test_film_and_note_after_merge_reach_same_study(service, film, attributes):
    merge_patient(service, OWN_ID, OTHER_ID)

    service.receive_objects(make_rejection_note(film, **attributes), make_scored_film(1, 20, **attributes))

    assert collect_patient_conclusions(service) == [(OTHER_ID, "negative")]
    assert len(list_worklist_patients(service)) == 1


def test_film_sent_again_under_surviving_id_is_not_moved(service, film):
    merge_patient(service, OWN_ID, OTHER_ID)

    service.receive_objects(copy_instance(film, **OTHER_PATIENT))

    assert collect_reports(service) == []
    assert service.get_summary().alert is None


def test_merge_combines_two_halves_of_study_and_replaces_both_reports(service):
    service.receive_objects(make_scored_film(1, 20), make_scored_film(1, 90, **OTHER_PATIENT))
    earlier_uids = {report.SOPInstanceUID for report in collect_reports(service)}

    merge_patient(service, OWN_ID, OTHER_ID)

    (report,) = collect_reports(service)
    assert (report.PatientID, classify_report(report)) == (OTHER_ID, "positive")
    assert set(list_predecessor_uids(report)) == earlier_uids
    assert len(list_worklist_patients(service)) == 1
    service.run_retention(31)
    assert service.spooled_patient_numbers == []


@pytest.mark.parametrize("is_reversed", [False, True], ids=["in order", "reversed"])
@pytest.mark.parametrize(
    ("merges", "expected"),
    [([(OWN_ID, "B2", 1), ("B2", "C3", 2)], "C3"), ([(OWN_ID, "B2", 1), ("B2", OWN_ID, 2)], OWN_ID)],
    ids=["chain", "reversal"],
)
def test_merges_resolve_by_their_time(service, film, merges, expected, is_reversed):
    for merge in (merges[::-1] if is_reversed else merges) + merges[:1]:
        merge_patient(service, *merge)

    service.receive_objects(make_scored_film(2, PatientID=OWN_ID), make_scored_film(3, PatientID="B2"))

    assert [patient_id for patient_id, _ in list_worklist_patients(service)] == [expected] * 3


def test_merge_leaves_same_id_of_other_issuer(service):
    service.receive_objects(make_scored_film(1, IssuerOfPatientID="NORTH"))
    service.receive_objects(make_scored_film(2, PatientID=OWN_ID, IssuerOfPatientID="SOUTH"))

    assert merge_patient(service, OWN_ID, OTHER_ID, issuer="NORTH") == 1

    assert list_worklist_patients(service) == [(OWN_ID, "Phantom^Number2"), (OTHER_ID, "Phantom^Number1")]


def test_placeholder_id_is_merged_only_while_one_person_has_it(service):
    service.receive_objects(make_scored_film(1, PatientID="TRAUMA1"))
    assert merge_patient(service, "TRAUMA1", OTHER_ID) == 1

    service.receive_objects(make_scored_film(2, PatientID="TRAUMA1"), make_scored_film(3, PatientID="TRAUMA1"))
    assert merge_patient(service, "TRAUMA1", "B2") == 0

    assert [patient_id for patient_id, _ in list_worklist_patients(service)] == [OTHER_ID, "TRAUMA1", "TRAUMA1"]


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_newest_update_applies_in_any_order(service, order):
    now, film = time.time(), make_scored_film(1, 90)
    events = [
        lambda: service.receive_objects(film),
        lambda: update_name(service, "Older^Entry", now - 60),
        lambda: update_name(service, "Newer^Value", now),
    ]
    for index in order:
        events[index]()

    service.receive_objects(make_text_sr(EFFUSION, film, PatientName="Newer^Value", StudyInstanceUID="1.2.99"))

    (report,) = collect_reports(service)
    assert (report.PatientName, report.PatientBirthDate) == ("Newer^Value", film.PatientBirthDate)
    assert EFFUSION in report_text(report)


def test_update_with_same_name_in_other_format_keeps_name_of_film(service):
    update_name(service, "DOE^JANE", time.time())

    service.receive_objects(make_scored_film(1, PatientName="Doe^Jane^^Dr"))

    assert collect_reports(service)[0].PatientName == "Doe^Jane^^Dr"


def test_update_from_before_study_date_does_not_rename_later_film(service):
    update_name(service, "Former^Name", time.mktime((2024, 5, 1, 12, 0, 0, 0, 0, -1)))

    service.receive_objects(make_scored_film(1))

    assert collect_reports(service)[0].PatientName == "Phantom^Number1"


def test_retention_erases_updated_names(service, film):
    update_name(service, "Newer^Value", time.time())
    update_name(service, "Never^Imaged", time.time(), patient_id=OTHER_ID)

    service.run_retention(31)

    content = b"".join(path.read_bytes() for path in service.database.directory.glob("ledger.sqlite*"))
    assert b"Newer^Value" not in content
    assert b"Never^Imaged" not in content
