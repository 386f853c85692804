"""Withdrawals, corrected demographics, and the statements that every report kind must make."""

import re
from dataclasses import replace

import pytest

from cxrd.reports import Demographics, ReportKind, build_report, build_withdrawal, wording
from cxrd.reports.source_attributes import extract_identity
from cxrd_models.errors import FilmFailedError
from cxrd_models.results import Draft, FindingsOrigin
from tests.daemon.reports.cases import (
    HEADER_VARIANTS,
    NEGATIVE_SCORE,
    PIXELS,
    build_report_dataset,
    find_content_items,
    make_analysis,
    make_dataset,
    make_header,
    make_localised_analysis,
    read_report,
)

REASON = "The film was rejected: incorrect modality worklist entry"
SUMMARY_OF_ANALYSES_CODE = "111065"
MERGE = Demographics("SURVIVOR", "South", "Новая^Анна", "19800102", "M")


def list_replaced_uids(dataset):
    if dataset.Modality == "PR":
        lines = [item.UnformattedTextValue for item in dataset.GraphicAnnotationSequence[0].TextObjectSequence]
        return re.findall(r"Replaces ([\d.]+)\.", " ".join(lines))
    if dataset.Modality == "OT":
        return [item.ReferencedSOPInstanceUID for item in dataset.ReferencedImageSequence]
    (study,) = dataset.PredecessorDocumentsSequence
    return [item.ReferencedSOPInstanceUID for item in study.ReferencedSeriesSequence[0].ReferencedSOPSequence]


def test_withdrawal_names_predecessor_and_reason_and_has_no_result(any_kind, collect_text):
    film = make_header(**HEADER_VARIANTS["complete"])
    first_report = build_report(any_kind, make_localised_analysis(), film, pixels=PIXELS)

    withdrawal, text = collect_text(build_withdrawal, any_kind, REASON, first_report.data)

    dataset = read_report(withdrawal)
    assert list_replaced_uids(dataset) == [first_report.sop_instance_uid]
    assert (dataset.SOPClassUID, dataset.InstanceNumber) == (any_kind.sop_class_uid, 2)
    assert extract_identity(dataset) == extract_identity(film)
    for expected in ("withdrawn", f"Reason: {REASON}.", wording.NOTICE):
        assert expected in text
    assert re.findall("pneumonia|absent|present|normal|negative|finding|score|threshold", text, re.IGNORECASE) == []
    keywords = {element.keyword for element in dataset.iterall()}
    assert keywords.isdisjoint({"NumericValue", "GraphicData", "SourceImageSequence"})


def test_withdrawn_sr_keeps_series_and_request_and_does_not_cite_film(kind):
    film = make_header(**HEADER_VARIANTS["complete"])
    first_report = build_report(kind, make_analysis(), film)
    withdrawal = build_withdrawal(kind, REASON, first_report.data)
    for keyword in ("SeriesInstanceUID", "SeriesDescription", "ReferencedRequestSequence", "VerificationFlag"):
        assert read_report(withdrawal)[keyword] == read_report(first_report)[keyword]
    assert film.SOPInstanceUID.encode() not in withdrawal.data


def test_measurement_report_codes_withdrawal():
    first_report = build_report(ReportKind.MEASUREMENT, make_analysis(), make_header())
    dataset = read_report(build_withdrawal(ReportKind.MEASUREMENT, REASON, first_report.data))
    (summary,) = find_content_items(dataset, SUMMARY_OF_ANALYSES_CODE)
    assert summary.ConceptCodeSequence[0].CodeValue == "WITHDRAWN"


def test_retake_replaces_withdrawal_and_report_that_a_destination_still_holds(any_kind):
    film = make_header()
    first_report = build_report(any_kind, make_analysis(), film, pixels=PIXELS)
    withdrawal = build_withdrawal(any_kind, REASON, first_report.data)
    retake = make_header(StudyInstanceUID=film.StudyInstanceUID)
    dataset = build_report_dataset(
        retake, kind=any_kind, pixels=PIXELS, predecessor=withdrawal.data, earlier_reports=[first_report.data]
    )
    assert dataset.InstanceNumber == 3
    assert list_replaced_uids(dataset) == [withdrawal.sop_instance_uid, first_report.sop_instance_uid]


def test_withdrawal_rejects_report_of_another_kind_or_study():
    text_report, unrelated_report = (build_report(ReportKind.TEXT, make_analysis(), make_header()) for _ in range(2))
    with pytest.raises(FilmFailedError, match="predecessor"):
        build_withdrawal(ReportKind.MEASUREMENT, REASON, text_report.data)
    with pytest.raises(FilmFailedError, match="predecessor"):
        build_withdrawal(ReportKind.TEXT, REASON, text_report.data, earlier_reports=[unrelated_report.data])


def test_revision_and_withdrawal_carry_merged_demographics(any_kind):
    film = make_header(**HEADER_VARIANTS["complete"], PatientName="Müller^Jörg".encode("latin-1"))
    later_film = make_header(StudyInstanceUID=film.StudyInstanceUID, PatientID="SURVIVOR")
    first_report = build_report(any_kind, make_analysis(), film, pixels=PIXELS)
    options = {"predecessor": first_report.data, "demographics": MERGE}
    for report in (
        build_report(any_kind, make_analysis(), film, others=[later_film], pixels=PIXELS, **options),
        build_withdrawal(any_kind, REASON, **options),
    ):
        dataset = read_report(report)
        keywords = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex")
        assert Demographics(*(str(dataset.get(keyword)) for keyword in keywords)) == MERGE
        assert "IssuerOfPatientIDQualifiersSequence" not in dataset
        assert "PatientAge" not in dataset
        assert dataset.AccessionNumber == film.AccessionNumber


def test_corrected_name_changes_nothing_else_and_does_not_relax_patient_check():
    qualifiers = [make_dataset(UniversalEntityID="1.2.3", UniversalEntityIDType="ISO")]
    film = make_header(PatientAge="054Y", IssuerOfPatientIDQualifiersSequence=qualifiers)
    demographics = Demographics(issuer="", name="Right^Name", birth_date=film.PatientBirthDate)
    dataset = build_report_dataset(film, demographics=demographics)
    assert extract_identity(dataset) == {**extract_identity(film), "PatientName": "Right^Name"}
    assert (dataset.PatientAge, dataset.PatientSex) == ("054Y", "F")
    other_patient_film = make_header(StudyInstanceUID=film.StudyInstanceUID, PatientID="ANOTHER")
    with pytest.raises(FilmFailedError, match="more than one patient"):
        build_report_dataset(film, others=[other_patient_film], demographics=demographics)


@pytest.mark.parametrize(
    ("reasons", "expected"),
    [
        (("it does not decode",), "A frontal film of this study was not analysed, and this result does not cover it."),
        (("it does not decode",) * 2, "2 frontal films of this study were not analysed"),
    ],
)
def test_every_kind_says_that_a_frontal_film_was_not_analysed(any_kind, collect_text, reasons, expected):
    result = replace(make_analysis(NEGATIVE_SCORE), unanalysed_frontal_reasons=reasons)
    report, text = collect_text(build_report, any_kind, result, make_header(), pixels=PIXELS)
    assert expected in text
    assert text.count("Reason: it does not decode.") == 1
    if any_kind is ReportKind.MEASUREMENT:
        (summary,) = find_content_items(read_report(report), SUMMARY_OF_ANALYSES_CODE)
        assert summary.ConceptCodeSequence[0].CodeMeaning == "Partially Succeeded"


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (FindingsOrigin("PSCRIBE", is_dictated=True), "from the dictated findings, sent by PSCRIBE."),
        (FindingsOrigin("OTHER_AI", is_dictated=False), "from text sent by OTHER_AI, which names no author"),
        (FindingsOrigin("", is_dictated=False), "from text sent by an unnamed application"),
    ],
)
def test_findings_are_called_dictated_only_if_message_names_a_person(kind, collect_text, origin, expected):
    result = replace(make_analysis(), draft=Draft("No pneumonia.", from_findings=True, findings_origin=origin))
    _, text = collect_text(build_report, kind, result, make_header())
    assert expected in text
    assert ("dictated" in text) == origin.is_dictated
