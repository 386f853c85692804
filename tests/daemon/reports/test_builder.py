"""The attributes that cxrd generates for an SR: flags, series, evidence, equipment and revisions."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from io import BytesIO

import pytest
from pydicom.uid import BasicTextSRStorage, ComprehensiveSRStorage, ExplicitVRLittleEndian

from cxrd.reports import SR_KINDS, ReportKind, build_report, report_text
from cxrd_models import MANUFACTURER
from cxrd_models.errors import FilmFailedError
from cxrd_models.results import ModelIdentity
from tests.daemon.reports.cases import (
    NEGATIVE_SCORE,
    build_report_dataset,
    make_analysis,
    make_analysis_from_findings,
    make_header,
    read_report,
)


def list_referenced_uids(sequence):
    """Flatten a Hierarchical SOP Instance Reference to tuples like those of `get_uids`."""
    return [
        (study.StudyInstanceUID, series.SeriesInstanceUID, item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID)
        for study in sequence
        for series in study.ReferencedSeriesSequence
        for item in series.ReferencedSOPSequence
    ]


def get_uids(dataset):
    return dataset.StudyInstanceUID, dataset.SeriesInstanceUID, dataset.SOPClassUID, dataset.SOPInstanceUID


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("kind", "sop_class", "template_id"),
    [(ReportKind.MEASUREMENT, ComprehensiveSRStorage, "1500"), (ReportKind.TEXT, BasicTextSRStorage, "2000")],
)
def test_report_is_part10_file_with_sop_class_of_kind(kind, sop_class, template_id):
    report = build_report(kind, make_analysis(), make_header())
    dataset = read_report(report)
    assert report.kind is kind
    assert report.sop_class_uid == dataset.SOPClassUID == dataset.file_meta.MediaStorageSOPClassUID == sop_class
    assert report.sop_instance_uid == dataset.SOPInstanceUID == dataset.file_meta.MediaStorageSOPInstanceUID
    assert dataset.file_meta.TransferSyntaxUID == ExplicitVRLittleEndian
    assert dataset.ContentTemplateSequence[0].TemplateIdentifier == template_id
    assert (dataset.Modality, dataset.Manufacturer) == ("SR", MANUFACTURER)


def test_encoded_bytes_equal_those_of_pydicom(kind):
    film = make_header()
    first_report = build_report(kind, make_analysis(), film)
    report = build_report(kind, make_analysis_from_findings(), film, predecessor=first_report.data)
    dataset, pydicom_output = read_report(report), BytesIO()
    assert len(list(dataset.iterall())) > 100  # iterating decodes every element, so pydicom re-encodes each one
    dataset.save_as(pydicom_output, enforce_file_format=True)
    assert pydicom_output.getvalue() == report.data


def test_build_report_rejects_identifier_longer_than_length_field(kind):
    with pytest.raises(FilmFailedError, match="StudyID is too long"):
        build_report_dataset(make_header(StudyID="1" * 70_000), kind=kind)


def test_sr_is_flagged_as_unverified_draft(kind):
    dataset = build_report_dataset(kind=kind)
    assert (dataset.VerificationFlag, dataset.PreliminaryFlag) == ("UNVERIFIED", "PRELIMINARY")
    assert dataset.CompletionFlag == "PARTIAL"
    assert "VerifyingObserverSequence" not in dataset
    assert dataset.SeriesDescription.startswith("AI draft, not reviewed")


def test_each_sr_has_new_series_in_study_of_film():
    film = make_header()
    datasets = [build_report_dataset(film, kind=kind) for kind in SR_KINDS]
    for dataset in datasets:
        assert (dataset.StudyInstanceUID, dataset.AccessionNumber) == (film.StudyInstanceUID, film.AccessionNumber)
    new_uids = {uid for dataset in datasets for uid in (dataset.SeriesInstanceUID, dataset.SOPInstanceUID)}
    assert len(new_uids) == 4
    for uid in new_uids:
        assert uid.is_valid
        assert uid.startswith("2.25.")
        assert int(uid.removeprefix("2.25.")) < 2**128


def test_evidence_lists_each_citable_film_once(kind):
    film = make_header()
    same_series_film = make_header(StudyInstanceUID=film.StudyInstanceUID, SeriesInstanceUID=film.SeriesInstanceUID)
    other_series_film = make_header(StudyInstanceUID=film.StudyInstanceUID)
    uncitable_film = make_header(StudyInstanceUID=film.StudyInstanceUID, SeriesInstanceUID=None)

    dataset = build_report_dataset(film, kind=kind, others=[other_series_film, film, uncitable_film, same_series_film])

    expected_uids = [get_uids(film), get_uids(same_series_film), get_uids(other_series_film)]
    assert list_referenced_uids(dataset.CurrentRequestedProcedureEvidenceSequence) == expected_uids
    assert "highest of 3 films" in report_text(dataset)
    assert f"Source of Measurement: {film.SOPInstanceUID}" in report_text(dataset)


def test_revision_keeps_series_and_cites_predecessor(kind):
    film = make_header()
    previous_report = build_report(kind, make_analysis(NEGATIVE_SCORE), film)
    assert "PredecessorDocumentsSequence" not in read_report(previous_report)
    for revision in (2, 3):
        later_film = make_header(StudyInstanceUID=film.StudyInstanceUID)
        report = build_report(kind, make_analysis(), later_film, others=[film], predecessor=previous_report.data)
        previous, revised = read_report(previous_report), read_report(report)
        assert revised.InstanceNumber == revision
        assert revised.SOPInstanceUID != previous.SOPInstanceUID
        assert (revised.SeriesInstanceUID, revised.SeriesTime) == (previous.SeriesInstanceUID, previous.SeriesTime)
        assert list_referenced_uids(revised.PredecessorDocumentsSequence) == [get_uids(previous)]
        previous_report = report


@pytest.mark.parametrize("override", [{"PatientID": "B"}, {"IssuerOfPatientID": "B"}, {"StudyInstanceUID": "1.2.4"}])
def test_build_report_rejects_film_or_predecessor_of_another_study(kind, override):
    film = make_header(StudyInstanceUID="1.2.3")
    unrelated_film = make_header(**{"StudyInstanceUID": "1.2.3"} | override)
    unrelated_report = build_report(kind, make_analysis(), unrelated_film)
    with pytest.raises(FilmFailedError, match="more than one patient or study"):
        build_report(kind, make_analysis(), film, others=[unrelated_film])
    with pytest.raises(FilmFailedError, match="predecessor"):
        build_report(kind, make_analysis(), film, predecessor=unrelated_report.data)


def test_build_report_rejects_predecessor_of_another_kind():
    film = make_header()
    text_report = build_report(ReportKind.TEXT, make_analysis(), film)
    with pytest.raises(FilmFailedError, match="predecessor"):
        build_report(ReportKind.MEASUREMENT, make_analysis(), film, predecessor=text_report.data)


def test_contributing_equipment_identifies_models_by_digest(kind):
    scorer, drafter = build_report_dataset(kind=kind).ContributingEquipmentSequence
    assert [(item.Manufacturer, item.ManufacturerModelName, item.SoftwareVersions) for item in (scorer, drafter)] == [
        ("Acme", "acme/scorer", "a" * 64),
        ("Apex", "apex/drafter", "b" * 64),
    ]
    retrained_result = make_analysis(scorer=ModelIdentity("acme/scorer", "Acme", "c" * 64), bundle_id="another")
    new_scorer, same_drafter = build_report_dataset(result=retrained_result, kind=kind).ContributingEquipmentSequence
    assert same_drafter.DeviceUID == drafter.DeviceUID
    assert len({scorer.DeviceUID, drafter.DeviceUID, new_scorer.DeviceUID}) == 3


@pytest.mark.parametrize("utc_offset", ["+0900", "-0330"])
def test_content_time_is_in_timezone_of_film(utc_offset):
    dataset = build_report_dataset(make_header(TimezoneOffsetFromUTC=utc_offset))
    assert dataset.TimezoneOffsetFromUTC == utc_offset
    content_time = datetime.strptime(dataset.ContentDate + dataset.ContentTime + utc_offset, "%Y%m%d%H%M%S.%f%z")
    assert abs(content_time - datetime.now(UTC)) < timedelta(minutes=1)


@pytest.mark.slow
def test_import_loads_no_large_library_and_does_not_change_character_sets():
    script = """
import sys
from pydicom import charset
import cxrd_models.dicom.attributes
tables_before = dict(charset.python_encoding), dict(charset.CODES_TO_ENCODINGS)
import cxrd.reports
assert (charset.python_encoding, charset.CODES_TO_ENCODINGS) == tables_before
print(*sys.modules)
"""
    module_names = set(run_python(script).split())
    assert "cxrd.reports" in module_names
    assert module_names.isdisjoint({"highdicom", "onnxruntime", "pydicom.sr"})
