"""Released names of the reports, the ORU and the directory destination. Consumers match on these literals."""

from io import BytesIO

import numpy as np
import pytest
from pydicom import Dataset, dcmread

from cxrd.config import DirectoryDestination
from cxrd.delivery.registry import create_transport
from cxrd.reports import ReportKind, build_report, report_text, wording
from cxrd.reports.oru import build_oru
from cxrd.storage.database.studies import StoredReport
from cxrd_models.results import Score
from tests.daemon.reports.cases import NOT_ANALYSED_RESULT, make_analysis, make_analysis_from_findings, make_header

NOTICE = "AI draft, not reviewed. Made by research software, not a medical device."
NO_RESULT = "This report says nothing about what the study shows. Read the study as usual."
DECISION = "Pneumonia: present. Score 0.8731 is at or above the threshold 0.5000."
SCORE_BASIS = "The score is uncalibrated and is not a probability. The age is unknown, so the adult threshold was used."
NOT_ASSESSED = "Not assessed by the scorer: any other finding."
DRAFT_BASIS = "The impression is drafted from the dictated findings. The scores come from the film alone."
METHOD = "AI model: starter, version 0f1e2d3c4b5a."
OBSERVER_UID = "2.25.14947534650845951398387912655239085222"
TRACKING_UID = "2.25.137179777233172267496408617780460507174"
CONTEXT_LINES = [
    "  Language of Content Item and Descendants: English (United States)",
    "  Observer Type: Device",
    f"  Device Observer UID: {OBSERVER_UID}",
    "  Device Observer Name: cxrd",
]
FINDING_CODES = {
    "Atelectasis": ("46621007", "SCT", "Atelectasis"),
    "Cardiomegaly": ("8186001", "SCT", "Cardiomegaly"),
    "Consolidation": ("95436008", "SCT", "Lung consolidation"),
    "Edema": ("19242006", "SCT", "Pulmonary edema"),
    "Enlarged Cardiomediastinum": ("ECM", "99CXRD", "Enlarged cardiomediastinum"),
    "Fracture": ("125605004", "SCT", "Fracture of bone"),
    "Lung Lesion": ("52988006", "SCT", "Lesion"),
    "Lung Opacity": ("112033", "DCM", "Abnormal opacity"),
    "Pleural Effusion": ("60046008", "SCT", "Pleural effusion"),
    "Pleural Other": ("PLO", "99CXRD", "Other pleural finding"),
    "Pneumothorax": ("36118008", "SCT", "Pneumothorax"),
    "Support Devices": ("DEV", "99CXRD", "Support device"),
}


@pytest.fixture(scope="module")
def film():
    return make_header(StudyInstanceUID="1.2.3.4", SOPInstanceUID="1.2.3.4.5")


def parse_report(report) -> Dataset:
    return dcmread(BytesIO(report.data))


def test_report_kind_members_and_values():
    assert {kind.name: kind.value for kind in ReportKind} == {
        "MEASUREMENT": "tid1500",
        "TEXT": "tid2000",
        "PICTURE": "picture",
        "PRESENTATION_STATE": "gsps",
    }


@pytest.mark.parametrize(
    ("kind", "sop_class_uid", "series_number", "description"),
    [
        ("tid1500", "1.2.840.10008.5.1.4.1.1.88.33", 9001, "pneumonia score"),
        ("tid2000", "1.2.840.10008.5.1.4.1.1.88.11", 9002, "chest report"),
        ("picture", "1.2.840.10008.5.1.4.1.1.7", 9102, "picture, revision 2"),
    ],
)
def test_build_report_parameters_and_header_of_a_revision(film, kind, sop_class_uid, series_number, description):
    pixels = np.zeros((30, 20), np.uint8)
    first_report = build_report(ReportKind(kind), make_analysis(), film, pixels=pixels)
    revised_report = build_report(
        ReportKind(kind), make_analysis(), film, others=[film], predecessor=first_report.data, pixels=pixels
    )

    first, revised = parse_report(first_report), parse_report(revised_report)
    assert (revised.SOPClassUID, revised.SeriesNumber, revised.InstanceNumber) == (sop_class_uid, series_number, 2)
    assert revised.SeriesDescription == f"AI draft, not reviewed: {description}"
    assert (revised.SeriesInstanceUID == first.SeriesInstanceUID) == (kind != "picture")
    assert revised.SeriesInstanceUID.startswith("2.25.")
    assert (revised.Manufacturer, revised.ManufacturerModelName) == ("cxrd", "cxrd")
    assert revised.file_meta.ImplementationClassUID == "2.25.306843468570841503015623692168059722577"
    assert revised.file_meta.ImplementationVersionName.startswith("cxrd_")
    assert [equipment.DeviceUID for equipment in revised.ContributingEquipmentSequence] == [
        "2.25.34722014896761267162866792997580487042",
        "2.25.264082111084337924937025516715650307588",
    ]


def test_measurement_report_text(film):
    report = build_report(ReportKind.MEASUREMENT, make_analysis_from_findings(), film)

    assert report_text(parse_report(report)).splitlines() == [
        "Imaging Measurement Report",
        *CONTEXT_LINES,
        "  Procedure reported: Imaging procedure",
        "  Imaging Measurements",
        "    Measurement Group",
        "      Tracking Identifier: cxrd pneumonia assessment",
        f"      Tracking Unique Identifier: {TRACKING_UID}",
        "      Finding: Pneumonia",
        "      Finding Site: Lung",
        "      Algorithm Name: acme/scorer",
        f"      Algorithm Version: {'a' * 64}",
        "      Algorithm Parameters: bundle=0f1e2d3c4b5a",
        "      Algorithm Parameters: threshold=0.5000",
        "      Algorithm Parameters: calibrated=false",
        "      Algorithm Parameters: population=adult",
        "      Algorithm Parameters: views=1",
        "      Score: 0.8731",
        "        Source of Measurement: 1.2.3.4.5",
        "      Threshold Value: 0.5000",
        "  Qualitative Evaluations",
        "    Pneumonia: Present",
        f"    Summary: {NOTICE}",
        f"    Conclusion: {DECISION} {SCORE_BASIS}",
        f"    Conclusion: {NOT_ASSESSED}",
        "    Impression: No pneumonia.",
        f"    Comment: {DRAFT_BASIS}",
        "    Comment: Disagreement: They disagree.",
        "    Comment: A word is masked.",
        f"    Comment: {METHOD}",
    ]


def test_text_report_text(film):
    report = build_report(ReportKind.TEXT, make_analysis_from_findings(), film)

    assert report_text(parse_report(report)).splitlines() == [
        "Diagnostic Imaging Report",
        *CONTEXT_LINES,
        "  Summary",
        f"    Summary: {NOTICE}",
        f"    Summary: {DRAFT_BASIS}",
        "    Summary: Disagreement: They disagree.",
        "    Summary: A word is masked.",
        "  Findings",
        "    Finding: Pneumonia",
        f"    Conclusion: {DECISION} {SCORE_BASIS}",
        f"    Conclusion: {NOT_ASSESSED}",
        "  Impressions",
        "    Impression: No pneumonia.",
        "  Current Procedure Descriptions",
        f"    Procedure Description: {METHOD}",
        "    Source of Measurement: 1.2.3.4.5",
    ]


def test_finding_codes(film):
    result = make_analysis(secondary_scores=dict.fromkeys(FINDING_CODES, Score(0.1, 0.5, False)))

    evaluations = parse_report(build_report(ReportKind.MEASUREMENT, result, film)).ContentSequence[-1]

    names = [item.ConceptNameCodeSequence[0] for item in evaluations.ContentSequence if item.ValueType == "CODE"]
    assert [(name.CodeValue, name.CodingSchemeDesignator, name.CodeMeaning) for name in names] == [
        ("233604007", "SCT", "Pneumonia"),
        *FINDING_CODES.values(),
    ]


def test_wording_names():
    result = make_analysis_from_findings()
    disagreement = "Disagreement: They disagree."

    assert wording.DRAFT == "AI draft, not reviewed"
    assert wording.NOTICE == NOTICE
    assert wording.NOT_ANALYSED == "Not analysed"
    assert wording.NO_RESULT == NO_RESULT
    assert wording.warnings(result) == [NOTICE]
    assert wording.conclusions(result) == [f"{DECISION} {SCORE_BASIS}", NOT_ASSESSED]
    assert wording.conclusions(NOT_ANALYSED_RESULT) == [f"Not analysed. {NO_RESULT}", "Reason: a blank picture."]
    assert wording.reason(NOT_ANALYSED_RESULT) == "Reason: a blank picture."
    assert wording.decision("Pneumonia", Score(0.87312, 0.5, False)) == DECISION
    assert wording.score_basis(result) == SCORE_BASIS
    assert wording.other_findings(result) == [NOT_ASSESSED]
    assert wording.remarks(result.draft) == [DRAFT_BASIS, disagreement, "A word is masked."]
    assert wording.basis(result.draft) == [DRAFT_BASIS]
    assert wording.disagreements(result.draft) == [disagreement]
    assert wording.method(result, film_count=2) == [METHOD, "The score is the highest of 2 films."]


def test_oru_fields(film):
    first_control_id, first_message = build_oru(NOT_ANALYSED_RESULT, film, None)
    control_id, message = build_oru(make_analysis_from_findings(), film, first_message, revision=2)

    msh, pid, obr, *obx_segments = message.decode().rstrip("\r").split("\r")
    timestamp = msh.split("|")[6]
    assert msh == f"MSH|^~\\&|||||{timestamp}|||{control_id}"
    assert pid == "PID|1||PHANTOM0000||Phantom^Number0||19700304|F"
    assert obr == (
        "OBR|1||ACC000000|CXRD^AI draft, not reviewed^99CXRD|||20240506070809|||||||||||ACC000000"
        f"||||{obr.split('|')[22]}||RAD|R||1"
    )
    assert obr.split("|")[22].startswith(timestamp)
    expected_observations = [
        ("FT", "NOTICE^Draft notice", NOTICE, ""),
        ("CE", "PNEUMONIA^Pneumonia by AI", "52101004^Present^SCT", "A"),
        ("NM", "SCORE^Pneumonia score", "0.8731", "A"),
        ("NM", "THRESHOLD^Pneumonia threshold", "0.5000", ""),
        ("CE", "CALIBRATED^Score is calibrated", "N^No^HL70136", ""),
        ("FT", "CONCLUSION^AI conclusion", f"{DECISION} {SCORE_BASIS}\\.br\\{NOT_ASSESSED}", ""),
        ("FT", "IMPRESSION^Draft impression", "No pneumonia.", ""),
        ("FT", "DISAGREEMENT^Findings and score disagree", "Disagreement: They disagree.", ""),
        ("FT", "NOTE^Notes on the draft", f"{DRAFT_BASIS}\\.br\\A word is masked.", ""),
        ("FT", "METHOD^Method", METHOD, ""),
        ("ST", "BUNDLE^Bundle", "0f1e2d3c4b5a", ""),
        ("ST", "STUDY^Study Instance UID", "1.2.3.4", ""),
        ("NM", "REVISION^Revision", "2", ""),
        ("ST", "REPLACES^Replaces message", first_control_id, ""),
    ]
    assert obx_segments == [
        f"OBX|{set_id}|{value_type}|{identifier}^99CXRD|1|{value}|||{flag}|||R||||||AI^Algorithm^99CXRD"
        for set_id, (value_type, identifier, value, flag) in enumerate(expected_observations, 1)
    ]


def test_directory_destination_file_names(tmp_path, monkeypatch):
    names_before_rename = []
    monkeypatch.setattr("os.fsync", lambda _: names_before_rename.extend(path.name for path in tmp_path.glob(".*")))
    transport = create_transport(DirectoryDestination(name="share", kind="folder", path=tmp_path), "CXRD")

    list(transport.send_reports([StoredReport("tid2000", "1.2", "2.25.7", b"report")]))

    assert names_before_rename == [".2.25.7.dcm.part"]
    assert [path.name for path in tmp_path.iterdir()] == ["2.25.7.dcm"]
