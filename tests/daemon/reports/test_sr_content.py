"""The content of an SR, read as its consumers would read it."""

import re
from dataclasses import replace
from io import BytesIO

import highdicom
import pytest
from pydicom.sr.codedict import codes

from cxrd.reports import ReportKind, build_report, report_text
from cxrd.reports.codes import CODES, FINDING_CODES
from cxrd_models.results import ModelIdentity, Population, Score
from cxrd_models.scoring.observations import SECONDARY_FINDINGS
from tests.daemon.reports.cases import (
    FINDING_CODE,
    IMPRESSION_CODE,
    NEGATIVE_SCORE,
    PNEUMONIA_CODE,
    POSITIVE_SCORE,
    build_report_dataset,
    find_content_items,
    make_analysis,
    make_analysis_from_findings,
    make_header,
    read_report,
)

ALGORITHM_PARAMETERS_CODE = "111002"
IMPRESSIONS_SECTION_CODE = "121072"
TRACKING_IDENTIFIER_CODE = "112039"
TRACKING_UID_CODE = "112040"


def render_report(result=None, kind=ReportKind.MEASUREMENT):
    return report_text(build_report_dataset(result=result, kind=kind))


def get_coded_value(dataset, code_value):
    (item,) = find_content_items(dataset, code_value)
    return item.ConceptCodeSequence[0]


def test_positive_sr_has_pneumonia_finding_item(kind):
    code = get_coded_value(build_report_dataset(result=make_analysis(POSITIVE_SCORE), kind=kind), FINDING_CODE)
    assert (code.CodeValue, code.CodingSchemeDesignator) == (PNEUMONIA_CODE, "SCT")


def test_negative_sr_has_no_finding_item_and_no_pneumonia_value(kind):
    dataset = build_report_dataset(result=make_analysis(NEGATIVE_SCORE), kind=kind)
    assert find_content_items(dataset, FINDING_CODE) == []
    values = [element.value[0].CodeValue for element in dataset.iterall() if element.keyword == "ConceptCodeSequence"]
    assert values
    assert PNEUMONIA_CODE not in values


def test_negative_sr_never_says_normal(kind):
    report = build_report(kind, make_analysis(NEGATIVE_SCORE), make_header())
    assert not re.search(rb"normal|no finding|unremarkable", report.data, re.IGNORECASE)
    assert "Not assessed: any other finding." in report_text(read_report(report))


@pytest.mark.parametrize(
    ("score", "expected"), [(POSITIVE_SCORE, "Present"), (0.5, "Present"), (NEGATIVE_SCORE, "Absent")]
)
def test_sr_states_decision_explicitly(score, expected):
    decision = get_coded_value(build_report_dataset(result=make_analysis(score)), PNEUMONIA_CODE)
    assert decision.CodeValue == getattr(codes.CID240, expected).value
    assert f"Pneumonia: {expected.lower()}." in render_report(make_analysis(score), ReportKind.TEXT)


@pytest.mark.parametrize(("score", "expected_finding"), [(POSITIVE_SCORE, PNEUMONIA_CODE), (NEGATIVE_SCORE, None)])
def test_highdicom_reads_measurement_group(score, expected_finding):
    film = make_header()
    report = build_report(ReportKind.MEASUREMENT, make_analysis(score, 0.4), film)
    (group,) = highdicom.sr.srread(BytesIO(report.data)).content.get_image_measurement_groups()
    measurements = group.get_measurements()
    assert [(measurement.name.value, measurement.value, measurement.unit) for measurement in measurements] == [
        (codes.SCT.Score.value, score, codes.UCUM.NoUnits),
        ("THRESHOLD", 0.4, codes.UCUM.NoUnits),
    ]
    assert [image.referenced_sop_instance_uid for image in measurements[0].referenced_images] == [film.SOPInstanceUID]
    assert (group.finding_type and group.finding_type.value) == expected_finding
    assert group.tracking_identifier == "cxrd pneumonia assessment"


def test_tracking_uid_depends_only_on_study():
    def get_tracking_values(film, result):
        dataset = build_report_dataset(film, result)
        (identifier_item,) = find_content_items(dataset, TRACKING_IDENTIFIER_CODE)
        (uid_item,) = find_content_items(dataset, TRACKING_UID_CODE)
        return identifier_item.TextValue, uid_item.UID

    film = make_header()
    identifier, uid = get_tracking_values(film, make_analysis(POSITIVE_SCORE))
    assert get_tracking_values(film, make_analysis(NEGATIVE_SCORE, bundle_id="another")) == (identifier, uid)
    other_identifier, other_uid = get_tracking_values(make_header(), make_analysis(POSITIVE_SCORE))
    assert other_identifier == identifier
    assert other_uid != uid


def test_remarks_are_separate_from_impression(kind):
    dataset = build_report_dataset(result=make_analysis_from_findings(), kind=kind)
    assert [item.TextValue for item in find_content_items(dataset, IMPRESSION_CODE)] == ["No pneumonia."]
    assert all(len(section.ContentSequence) == 1 for section in find_content_items(dataset, IMPRESSIONS_SECTION_CODE))
    for remark in ("from the dictated findings", "Disagreement: They disagree.", "A word is masked."):
        assert remark in report_text(dataset)
    assert "dictated" not in render_report(kind=kind)


def test_sr_states_draft_status_and_provenance(kind):
    result = make_analysis(0.7, 0.4321, caveat="Near chance on films.", notes=("No window.", "Padding masked."))
    text = render_report(result, kind)
    for expected in (
        "AI draft, not reviewed",
        "research software, not a medical device",
        "AI model: starter, version 0f1e2d3c4b5a.",
        "Score 0.7000 is at or above the threshold 0.4321",
        "Near chance on films.",
        "No window.",
        "Padding masked.",
        "Impression: A draft.",
    ):
        assert expected in text


def test_text_report_leaves_model_names_and_whole_bundle_id_to_its_header():
    bundle_id = "0123456789abcdef" * 4
    result = make_analysis(bundle_id=bundle_id, scorer=ModelIdentity("acme/scorer + LoRA", "Acme", "a" * 64))
    dataset = build_report_dataset(result=result, kind=ReportKind.TEXT)
    assert not re.search("LoRA|acme|[0-9a-f]{64}", report_text(dataset))
    assert dataset.ContributingEquipmentSequence[0].DeviceSerialNumber == bundle_id


def test_uncalibrated_score_is_not_coded_as_probability(kind):
    dataset = build_report_dataset(kind=kind)
    assert find_content_items(dataset, codes.DCM.Probability.value) == []
    assert "The score is uncalibrated and is not a probability." in report_text(dataset)


def test_calibrated_score_is_described_as_calibrated(kind):
    text = render_report(make_analysis(calibrated=True), kind)
    assert "The score is calibrated." in text
    assert "uncalibrated" not in text


@pytest.mark.parametrize(("calibrated", "expected"), [(True, "calibrated=true"), (False, "calibrated=false")])
def test_algorithm_parameters_are_key_value_pairs(calibrated, expected):
    dataset = build_report_dataset(result=make_analysis(calibrated=calibrated))
    parameters = [item.TextValue for item in find_content_items(dataset, ALGORITHM_PARAMETERS_CODE)]
    assert parameters == ["bundle=0f1e2d3c4b5a", "threshold=0.5000", expected, "population=adult", "views=1"]


def test_impression_has_no_control_characters_except_line_breaks(kind):
    result = make_analysis(impression=" Opacity\t≥ 2 cm.\nC:\\1\x00\x1b ")
    dataset = build_report_dataset(make_header(SpecificCharacterSet="ISO_IR 100"), result, kind)
    (impression,) = find_content_items(dataset, IMPRESSION_CODE)
    assert impression.TextValue == "Opacity ≥ 2 cm.\r\nC:\\1"


def test_blank_impression_has_no_content_item(kind):
    assert "Impression" not in render_report(make_analysis(impression=" \n\t"), kind)


@pytest.mark.slow
def test_codes_match_pydicom_dictionary():
    standard_codes = {
        (code.value, code.scheme_designator, code.meaning.lower().removesuffix(" (attribute)"))
        for scheme in (codes.DCM, codes.SCT, codes.LN, codes.UCUM)
        for code in scheme.concepts.values()
    }
    unmatched_keys = {
        key
        for key, code in CODES.items()
        if code.scheme_designator != "99CXRD" and code._replace(meaning=code.meaning.lower()) not in standard_codes
    }
    unmatched_findings = {"Atelectasis", "Cardiomegaly", "Consolidation", "Fracture", "Pneumonia"}
    assert unmatched_keys == {"english", "evaluations", *unmatched_findings}


def test_every_finding_has_codes_that_fit_their_value_representation():
    assert FINDING_CODES.keys() == {"Pneumonia", *SECONDARY_FINDINGS}
    assert len({finding_codes.prefix for finding_codes in FINDING_CODES.values()}) == len(FINDING_CODES)
    assert all(len(code.value) <= 16 and len(code.meaning) <= 64 for code in CODES.values())


def test_report_text_is_indented_by_depth():
    film = make_header()
    dataset = build_report_dataset(film, make_analysis(NEGATIVE_SCORE, impression="One.\nTwo."))
    lines = report_text(dataset).splitlines()
    assert lines[0] == "Imaging Measurement Report"
    score_index = lines.index("      Score: 0.1200")
    assert lines[score_index + 1 : score_index + 5] == [
        f"        Source of Measurement: {film.SOPInstanceUID}",
        "      Threshold Value: 0.5000",
        "  Qualitative Evaluations",
        "    Pneumonia: Absent",
    ]
    assert lines[lines.index("    Impression: One.") + 1] == "        Two."


@pytest.mark.parametrize(
    ("population", "age_known", "expected"),
    [
        (Population.CHILD, True, "By the patient's age, the child threshold was used."),
        (Population.ADULT, True, "By the patient's age, the adult threshold was used."),
        (Population.ADULT, False, "The age is unknown, so the adult threshold was used."),
    ],
)
def test_sr_states_population_of_threshold(kind, population, age_known, expected):
    assert expected in render_report(replace(make_analysis(), population=population, age_known=age_known), kind)


def test_secondary_findings_are_present_absent_or_not_assessed(kind):
    assessed_scores = {"Pleural Effusion": Score(0.8, 0.3, True), "Cardiomegaly": Score(0.1, 0.2, True)}
    result = make_analysis(NEGATIVE_SCORE, secondary_scores=dict.fromkeys(SECONDARY_FINDINGS) | assessed_scores)
    dataset = build_report_dataset(result=result, kind=kind)

    text = report_text(dataset).replace("other pleural finding", "pleural other")
    assert "Pleural effusion: present. Score 0.8000 is at or above the threshold 0.3000." in text
    assert "Cardiomegaly: absent." in text
    (not_assessed_text,) = re.findall("Not assessed: (.*)", text)
    assert {
        finding for finding in SECONDARY_FINDINGS if finding.lower() not in not_assessed_text
    } == assessed_scores.keys()
    assert find_content_items(dataset, FINDING_CODE) == []
    assert find_content_items(dataset, CODES["Pneumothorax"].value) == []
    if kind is ReportKind.MEASUREMENT:
        assert get_coded_value(dataset, "60046008").CodeMeaning == "Present"
        assert get_coded_value(dataset, "8186001").CodeMeaning == "Absent"
