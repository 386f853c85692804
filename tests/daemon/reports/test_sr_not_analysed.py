"""The content of an SR for a study that was not analysed."""

import re
from dataclasses import replace
from io import BytesIO

import highdicom

from cxrd.reports import ReportKind, build_report, report_text
from tests.daemon.reports.cases import (
    NOT_ANALYSED_RESULT,
    PROVENANCE,
    build_report_dataset,
    find_content_items,
    make_header,
)

RESULT_WITH_CAVEAT = replace(NOT_ANALYSED_RESULT, provenance=replace(PROVENANCE, caveat="Near chance for pneumonia."))
SUMMARY_OF_ANALYSES_CODE = "111065"
NOT_PERFORMED_CODE = "262008008"


def test_sr_contains_reason_notice_and_bundle(kind):
    dataset = build_report_dataset(result=RESULT_WITH_CAVEAT, kind=kind)
    for expected in ("Not analysed.", "Reason: a blank picture.", "AI draft, not reviewed", PROVENANCE.bundle_id):
        assert expected in report_text(dataset)
    assert (dataset.VerificationFlag, dataset.PreliminaryFlag) == ("UNVERIFIED", "PRELIMINARY")


def test_sr_contains_nothing_that_resembles_a_result(kind):
    dataset = build_report_dataset(result=RESULT_WITH_CAVEAT, kind=kind)
    result_words = "pneumonia|absent|present|normal|negative|finding|impression|score|threshold"
    assert re.findall(result_words, report_text(dataset), re.IGNORECASE) == []
    value_types = {element.value for element in dataset.iterall() if element.keyword == "ValueType"}
    assert value_types.isdisjoint({"NUM", "IMAGE"})
    assert "ContributingEquipmentSequence" not in dataset


def test_measurement_report_has_not_performed_code_and_no_measurement():
    dataset = highdicom.sr.srread(BytesIO(build_report(ReportKind.MEASUREMENT, RESULT_WITH_CAVEAT, make_header()).data))
    assert dataset.content.get_image_measurement_groups() == []
    (summary,) = find_content_items(dataset, SUMMARY_OF_ANALYSES_CODE)
    assert summary.ConceptCodeSequence[0].CodeValue == NOT_PERFORMED_CODE
    assert find_content_items(build_report_dataset(), SUMMARY_OF_ANALYSES_CODE) == []
