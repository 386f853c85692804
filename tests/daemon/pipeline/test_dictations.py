"""Matching dictations to studies, selecting among their versions, and the revisions that they cause."""

from itertools import permutations

import pytest
from pydicom import dcmread, uid

from cxrd.storage.database import open_database_exclusive
from tests.daemon.pipeline.harness import (
    EFFUSION,
    IMAGE_IMPRESSION,
    NODULE,
    OTHER_STUDY_UID,
    PipelineHarness,
    make_film,
    make_sr,
)
from tests.support.dictations import make_container, make_dataset, make_observer_context, make_text_item

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value")


def make_predecessor_attributes(sop_instance_uid):
    series = make_dataset(ReferencedSOPSequence=[make_dataset(ReferencedSOPInstanceUID=sop_instance_uid)])
    return {"PredecessorDocumentsSequence": [make_dataset(ReferencedSeriesSequence=[series])]}


def make_accession_issuer(name):
    return {"IssuerOfAccessionNumberSequence": [make_dataset(LocalNamespaceEntityID=name)]}


@pytest.mark.parametrize(
    ("film_attributes", "sr_attributes", "status"),
    [
        ({}, {}, "USED"),
        ({}, {"AccessionNumber": ""}, "USED"),
        ({}, OTHER_STUDY_UID, "USED"),
        ({}, {"PatientName": "PHANTOM^N^MIDDLE", "PatientBirthDate": ""}, "USED"),
        ({"PatientName": "Muller^Ida"}, {"PatientName": "Müller^I", "PatientBirthDate": "1970.03.04"}, "USED"),
        ({"IssuerOfPatientID": "NORTH"}, {}, "USED"),
        ({}, {"PatientName": "Other^Person"}, "DEMOGRAPHICS_CONFLICT"),
        ({}, {"PatientBirthDate": "19800101"}, "DEMOGRAPHICS_CONFLICT"),
        ({}, {"PatientID": "OTHER"}, "IDENTIFIER_CONFLICT"),
        ({}, {"PatientID": "OTHER", **OTHER_STUDY_UID}, "IDENTIFIER_CONFLICT"),
        ({"IssuerOfPatientID": "NORTH"}, {"IssuerOfPatientID": "SOUTH"}, "IDENTIFIER_CONFLICT"),
        (make_accession_issuer("NORTH"), make_accession_issuer("SOUTH") | OTHER_STUDY_UID, "IDENTIFIER_CONFLICT"),
        ({}, {"AccessionNumber": "OTHER", **OTHER_STUDY_UID}, "NO_STUDY"),
        ({"AccessionNumber": ""}, {"AccessionNumber": "", **OTHER_STUDY_UID}, "NO_STUDY"),
        ({"AccessionNumber": "NA"}, {"AccessionNumber": "NA", **OTHER_STUDY_UID}, "NO_STUDY"),
        ({"PatientID": ""}, {"PatientID": ""}, "UNIDENTIFIED"),
        ({"PatientID": "UNKNOWN"}, {"PatientID": "UNKNOWN"}, "USED"),
        ({"PatientID": "UNKNOWN"}, {"PatientID": "UNKNOWN", "StudyTime": "1200"}, "UNIDENTIFIED"),
        ({"PatientID": "0000"}, {"PatientID": "0000", **OTHER_STUDY_UID}, "UNIDENTIFIED"),
        ({"PatientID": "TEMP7"}, {"PatientID": "TEMP7", **OTHER_STUDY_UID}, "USED"),
        ({"PatientID": "TEMP7"}, {"PatientID": "TEMP7", "AccessionNumber": ""}, "UNIDENTIFIED"),
        ({}, {"AccessionNumber": "OTHER"}, "IDENTIFIER_CONFLICT"),
    ],
)
@pytest.mark.parametrize("is_film_first", [True, False])
def test_sr_matches_only_study_of_same_patient(harness, film_attributes, sr_attributes, status, is_film_first):
    film, sr = make_film(**film_attributes), make_sr(**sr_attributes)

    harness.receive_separately(*([film, sr] if is_film_first else [sr, film]))

    assert harness.dictation_statuses == [status]
    if status != "USED":
        assert harness.impressions == [IMAGE_IMPRESSION]
    else:
        assert harness.impressions == ([IMAGE_IMPRESSION, EFFUSION] if is_film_first else [EFFUSION])


def test_first_report_includes_dictation_received_during_report_job(harness):
    harness.worker.during_report.append(lambda: harness.store_objects(make_sr()))

    harness.receive_together(make_film())

    assert harness.impressions == [EFFUSION]


def test_versions_in_one_association_make_one_revision(harness):
    harness.receive_together(make_film())

    harness.ingest_objects(make_sr())
    harness.run_until_idle()
    harness.receive_together(make_sr(NODULE, ContentTime="10"))

    assert harness.impressions == [IMAGE_IMPRESSION, NODULE]


def test_revision_is_made_only_when_report_text_changes(harness):
    first, changed = make_sr(impression="Pneumothorax."), make_sr(NODULE)
    reformatted = make_sr(EFFUSION.replace(" ", "  "), impression="Pneumothorax.")

    harness.receive_separately(make_film(), first, first, reformatted, make_sr(""), changed)

    assert harness.impressions == [IMAGE_IMPRESSION, EFFUSION, NODULE]
    assert harness.dictation_statuses == ["SUPERSEDED", "SUPERSEDED", "EMPTY", "USED"]
    cited_instance_uids = [instance_uid for job in harness.committed_jobs for *_, instance_uid in job.cited_uids]
    assert cited_instance_uids == [first.SOPInstanceUID, changed.SOPInstanceUID]


def test_draft_job_has_impression_of_each_version(harness):
    first, second = make_sr(impression=EFFUSION), make_sr(NODULE, impression=EFFUSION, ContentTime="10")
    third = make_sr(NODULE, impression="Pneumothorax.", ContentTime="11")

    harness.receive_separately(make_film(), first, second, third)

    assert [job.report_impression for job in harness.worker.draft_jobs] == [EFFUSION, EFFUSION, "Pneumothorax."]


def test_draft_job_omits_impression_that_is_copy_of_draft(harness):
    first = make_sr(impression=IMAGE_IMPRESSION)
    second = make_sr(NODULE, impression=EFFUSION, ContentTime="10")
    third = make_sr(NODULE, impression=IMAGE_IMPRESSION, ContentTime="11")

    harness.receive_separately(make_film(), first, second, third)

    assert [job.report_impression for job in harness.worker.draft_jobs] == ["", ""]


def test_draft_job_has_identifiers_of_film_and_sr(harness):
    harness.receive_together(make_film(), make_sr(**OTHER_STUDY_UID, SeriesInstanceUID="1.02"))

    assert [job.study_identifiers for job in harness.worker.draft_jobs] == [{"ACC000000", "1.2.3", "1.2.99"}]
    assert harness.committed_jobs[0].cited_uids == ()  # the Series Instance UID is invalid


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ({"ContentDate": "20240505", "ContentTime": "2359"}, {}),
        ({}, {"ContentTime": "090000.5"}),
        ({}, {"InstanceNumber": 2}),
        ({"ContentDate": None}, {}),
        ({"TimezoneOffsetFromUTC": "+0200"}, {"ContentTime": "0830", "TimezoneOffsetFromUTC": "+0100"}),
        ({"SOPInstanceUID": "1.5"}, {"ContentTime": "08", **make_predecessor_attributes("1.5")}),
    ],
)
def test_newest_version_is_used_when_older_one_arrives_last(harness, older, newer):
    harness.receive_separately(make_film(), make_sr(NODULE, **newer), make_sr(**older))

    assert harness.impressions == [IMAGE_IMPRESSION, NODULE]
    assert harness.dictation_statuses == ["USED", "SUPERSEDED"]


def test_addendum_is_used_only_with_base_report(harness):
    report = make_sr()
    section = make_container(("121078", "DCM", "Addendum"), make_text_item(("121071", "DCM", "Finding"), NODULE))
    addendum = make_sr(
        ContentSequence=[*make_observer_context("Person"), section],
        ContentTime="10",
        **make_predecessor_attributes(report.SOPInstanceUID),
    )

    harness.receive_separately(make_film(), addendum)
    assert harness.impressions == [IMAGE_IMPRESSION]
    assert harness.dictation_statuses == ["ORPHAN_ADDENDUM"]

    harness.receive_together(report)
    assert harness.impressions == [IMAGE_IMPRESSION, f"{EFFUSION}\nAddendum: {NODULE}"]


@pytest.mark.parametrize("addendum", ["Discussed with the ward.", "left pneumothorax."])
def test_addendum_is_appended_regardless_of_text(harness, addendum):
    report = f"{EFFUSION} No left pneumothorax."

    harness.receive_together(make_film(), make_sr(report), make_sr(f"ADDENDUM: {addendum}", ContentTime="10"))

    assert harness.impressions == [f"{report}\nAddendum: {addendum}"]


def test_dictation_is_drafted_again_when_later_film_decides(harness):
    harness.receive_separately(make_sr(), make_film(), make_film(10), make_film(90))

    assert harness.impressions == [EFFUSION, EFFUSION]
    assert [job.analysis.primary_score.value for job in harness.worker.draft_jobs] == [0.2, 0.9]


def test_draft_is_invalidated_when_second_study_matches(harness):
    harness.receive_separately(make_film(), make_sr(**OTHER_STUDY_UID), make_film(StudyInstanceUID="1.2.4"))

    assert harness.impressions == [IMAGE_IMPRESSION, EFFUSION, IMAGE_IMPRESSION, IMAGE_IMPRESSION]
    assert harness.dictation_statuses == ["AMBIGUOUS"]
    has_warning = ["Disregard" in str(job.analysis.draft.notes) for job in harness.committed_jobs]
    assert has_warning == [False, False, True, False]


def test_draft_is_invalidated_after_final_report_when_dictation_moves(harness):
    harness.receive_separately(
        make_film(), make_sr(**OTHER_STUDY_UID), make_sr(NODULE, final=True), make_film(**OTHER_STUDY_UID)
    )

    assert harness.impressions == [IMAGE_IMPRESSION, EFFUSION, "", EFFUSION]
    assert dcmread(harness.committed_jobs[-1].film_path).StudyInstanceUID == "1.2.99"


def test_non_image_object_does_not_make_match_ambiguous(harness):
    presentation_state = make_film(
        SOPClassUID=uid.GrayscaleSoftcopyPresentationStateStorage, StudyInstanceUID="1.2.4", Rows=None
    )

    harness.receive_separately(make_film(), presentation_state, make_sr(**OTHER_STUDY_UID))

    assert harness.dictation_statuses == ["USED"]


@pytest.mark.slow
def test_latest_drafts_are_independent_of_arrival_order(tmp_path, clock):
    datasets = [
        make_film(),
        make_film(StudyInstanceUID="1.2.4"),
        make_sr(),
        make_sr(NODULE, ContentTime="10", **OTHER_STUDY_UID),
    ]
    for index, order in enumerate(permutations(datasets)):
        with open_database_exclusive(tmp_path / str(index)) as database:
            harness = PipelineHarness(database, clock)

            harness.receive_separately(*order)

            latest_impressions = {
                dcmread(job.film_path).StudyInstanceUID: job.analysis.draft.impression for job in harness.committed_jobs
            }
            assert latest_impressions == {"1.2.3": EFFUSION, "1.2.4": IMAGE_IMPRESSION}
            assert sorted(harness.dictation_statuses) == ["AMBIGUOUS", "USED"]


@pytest.mark.parametrize("is_final", [False, True])
def test_device_authored_sr_is_ignored(harness, is_final):
    device_sr = make_sr(NODULE, final=is_final)
    device_sr.ContentSequence[:2] = make_observer_context("Device")
    own_sr = make_sr(NODULE, Manufacturer="cxrd", final=is_final)

    harness.receive_separately(make_film(), device_sr, own_sr, make_sr())

    assert harness.impressions == [IMAGE_IMPRESSION, EFFUSION]
    assert harness.dictation_statuses == ["DEVICE_AUTHORED", "OWN_OUTPUT", "USED"]


@pytest.mark.parametrize(("is_final", "expected_status"), [(False, "OWN_OUTPUT"), (True, "FINAL")])
def test_sr_with_draft_notice_in_findings_counts_only_if_signed(harness, is_final, expected_status):
    harness.receive_together(make_film(), make_sr(f"AI draft, not reviewed. {EFFUSION}", final=is_final))

    assert harness.dictation_statuses == [expected_status]


@pytest.mark.parametrize("names_person", [False, True])
def test_draft_from_sr_names_its_equipment(harness, names_person):
    sr = make_sr(ManufacturerModelName="Scribe 2")
    sr.ContentSequence = sr.ContentSequence[0 if names_person else 2 :]

    harness.receive_together(make_film(), sr)

    origin = harness.committed_jobs[-1].analysis.draft.findings_origin
    assert (origin.application, origin.is_dictated) == ("Phantom Dictation Scribe 2", names_person)


def test_oversized_sr_is_recorded_as_unreadable(harness):
    harness.receive_together(make_film(), make_sr("x" * 1_000_001))

    assert harness.impressions == [IMAGE_IMPRESSION]
    assert harness.dictation_statuses == ["UNREADABLE"]
    assert "send the report alone" in harness.dictation_reasons[0]


def test_final_report_ends_drafting_but_not_scoring(harness):
    harness.receive_separately(
        make_film(), make_sr(), make_sr(NODULE, final=True), make_sr(NODULE, ContentTime="23"), make_film(10)
    )
    assert harness.impressions == [IMAGE_IMPRESSION, EFFUSION]
    assert harness.dictation_statuses == ["SUPERSEDED_BY_FINAL", "FINAL", "SUPERSEDED_BY_FINAL"]

    harness.receive_together(make_film(90))

    assert harness.impressions[2:] == [""]
    assert harness.committed_jobs[2].analysis.primary_score.present
    assert "has a final report" in harness.latest_notes
    assert len(harness.worker.draft_jobs) == 1
    assert harness.select_column("SELECT DISTINCT status FROM instances") == ["scored"]


def test_film_gets_no_draft_after_final_report_without_findings(harness):
    harness.receive_separately(make_sr("", impression="Normal.", final=True), make_film())

    assert harness.impressions == [""]


def test_film_is_rescored_before_drafting_when_bundle_has_changed(harness):
    harness.receive_together(make_film())

    harness.worker.bundle_id = "second"
    harness.receive_together(make_sr())

    assert [job.analysis.provenance.bundle_id for job in harness.committed_jobs] == ["first", "second"]
