"""Validation of SRs by three external validators, and proof that each validator can fail."""

import csv
import warnings
from dataclasses import replace
from pathlib import Path

import pydicom.data
import pytest
from pydicom import dcmread

from cxrd.reports import InstanceReference, ReportKind, build_report, build_withdrawal
from cxrd_models.results import ModelIdentity, Score
from cxrd_models.scoring.observations import SECONDARY_FINDINGS
from tests.daemon.reports.cases import (
    HEADER_VARIANTS,
    IMPRESSION_CODE,
    NEGATIVE_SCORE,
    NOT_ANALYSED_RESULT,
    PIXELS,
    POSITIVE_SCORE,
    THRESHOLD_CODE,
    build_report_dataset,
    find_content_items,
    make_analysis,
    make_analysis_from_findings,
    make_header,
    make_localised_analysis,
    read_report,
    save_report,
)
from tests.support.dictations import make_text_sr
from tests.support.requirements import require_shared_path
from tests.support.validators import run_dciodvfy, run_dcmpschk, run_dsrdump, start_pixelmed

pytestmark = pytest.mark.slow

MEASUREMENT_GROUP_CODE = "125007"
# The two files with "SQ" in their names are fragments that have no patient or UIDs.
CHARACTER_SET_PATHS = sorted(
    path for path in (Path(pydicom.data.__file__).parent / "charset_files").glob("*.dcm") if "SQ" not in path.name
)
EDGE_CASE_OPTIONS = {
    "impression": "Opacity\t≥ 2 cm.\nA second line.\x00",
    "notes": ("The window was unusable.", ""),
    "secondary_scores": {finding: Score(index % 2, 0.5, True) for index, finding in enumerate(SECONDARY_FINDINGS)},
    "caveat": "Near chance on films.",
    "scorer": ModelIdentity("C:\\models\\" + "é" * 70, "", "c" * 64),
}


@pytest.fixture(scope="module")
def run_pixelmed():
    with start_pixelmed() as validator:
        yield validator


@pytest.fixture
def assert_valid(tmp_path):
    def assert_no_errors(*reports, validators=(run_dciodvfy, run_dsrdump)):
        for report in reports:
            path = save_report(report, tmp_path)
            for validator in validators:
                assert validator(path) == []

    return assert_no_errors


def build_two_revisions(kind, film, scores=(POSITIVE_SCORE, NEGATIVE_SCORE), others=(), **analysis_options):
    first_result, second_result = (make_analysis(score, **analysis_options) for score in scores)
    first_report = build_report(kind, first_result, film)
    return first_report, build_report(kind, second_result, film, others=others, predecessor=first_report.data)


@pytest.fixture
def assert_valid_with_identity(kind, assert_valid):
    def assert_reports_of_film(film_path):
        first_report, second_report = build_two_revisions(kind, dcmread(film_path, stop_before_pixels=True))
        assert_valid(first_report, second_report)
        film, dataset = dcmread(film_path, stop_before_pixels=True), read_report(first_report)
        with warnings.catch_warnings(action="ignore"):
            for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "AccessionNumber"):
                assert dataset.get(keyword) == film.get(keyword, "")

    return assert_reports_of_film


@pytest.mark.parametrize("scores", [(POSITIVE_SCORE, NEGATIVE_SCORE), (NEGATIVE_SCORE, POSITIVE_SCORE)])
@pytest.mark.parametrize("variant", HEADER_VARIANTS)
def test_sr_is_valid_for_each_header_variant(kind, variant, scores, assert_valid):
    film = make_header(**HEADER_VARIANTS[variant])
    other_film = make_header(**HEADER_VARIANTS[variant], StudyInstanceUID=film.StudyInstanceUID)
    assert_valid(*build_two_revisions(kind, film, scores, [other_film], **EDGE_CASE_OPTIONS))


def test_sr_is_valid_with_blank_impression(kind, assert_valid):
    assert_valid(*build_two_revisions(kind, make_header(), impression=""))


@pytest.mark.parametrize("path", CHARACTER_SET_PATHS, ids=lambda path: path.stem)
def test_sr_is_valid_for_each_character_set(path, assert_valid_with_identity):
    assert_valid_with_identity(path)


def test_sr_is_valid_for_real_headers(assert_valid_with_identity):
    with require_shared_path("data/dicom/files.csv").open() as table:
        paths = [require_shared_path(f"data/dicom/{row['file']}") for row in csv.DictReader(table)]
    assert paths
    for path in paths:
        assert_valid_with_identity(path)


def test_sr_is_valid_for_demo_film(assert_valid_with_identity):
    assert_valid_with_identity(pydicom.data.get_testdata_file("RG1_UNCR.dcm", download=False))


@pytest.mark.parametrize(
    ("variant", "score", "is_revision"),
    [
        ("invalid", NEGATIVE_SCORE, False),
        ("minimal", POSITIVE_SCORE, True),
        ("japanese", NEGATIVE_SCORE, True),
    ],
)
def test_sr_conforms_to_template(kind, variant, score, is_revision, assert_valid, run_pixelmed):
    if variant == "japanese":
        film = dcmread(require_shared_path("data/dicom/agfa_chrJapMulti.dcm"))
    else:
        film = make_header(**HEADER_VARIANTS[variant])
    # PixelMed's time grows with the number of measurement groups, which differ only in their codes.
    secondary_scores = {"Support Devices": Score(0.7, 0.5, True)} if variant == "minimal" else {}
    options = EDGE_CASE_OPTIONS | {"secondary_scores": secondary_scores}
    first_report, revised_report = build_two_revisions(kind, film, (score, score), **options)
    assert_valid(revised_report if is_revision else first_report, validators=[run_pixelmed])


def test_sr_is_valid_with_cited_dictations(kind, assert_valid, run_pixelmed):
    film = make_header()
    dictations = [InstanceReference.from_dataset(sr) for sr in (make_text_sr("Clear.", film), make_text_sr("Clear."))]
    report = build_report(kind, make_analysis_from_findings(), film, dictations=dictations)
    assert_valid(report, validators=[run_dciodvfy, run_dsrdump, run_pixelmed])


def test_not_analysed_sr_and_scored_revision_are_valid(kind, assert_valid, run_pixelmed):
    film = make_header()
    first_report = build_report(kind, NOT_ANALYSED_RESULT, film)
    assert_valid(first_report, validators=[run_dciodvfy, run_dsrdump, run_pixelmed])
    assert_valid(build_report(kind, make_analysis(), film, predecessor=first_report.data))


def test_report_with_regions_and_withdrawal_are_valid(any_kind, assert_valid, run_pixelmed):
    film = make_header(**HEADER_VARIANTS["complete"], WindowCenter=2048, WindowWidth=4096)
    result = replace(make_localised_analysis(), unanalysed_frontal_reasons=("it does not decode",))
    report = build_report(any_kind, result, film, pixels=PIXELS)
    validators = {ReportKind.PICTURE: [], ReportKind.PRESENTATION_STATE: [run_dcmpschk]}.get(
        any_kind, [run_dsrdump, run_pixelmed]
    )
    assert_valid(
        report, build_withdrawal(any_kind, "Wrong patient", report.data), validators=[run_dciodvfy, *validators]
    )


def validate_dataset(validator, dataset, output_directory):
    path = output_directory / "corrupted.dcm"
    dataset.save_as(path)
    return "\n".join(validator(path))


@pytest.mark.parametrize("validator", [run_dciodvfy, run_dsrdump])
def test_validator_detects_missing_completion_flag(validator, tmp_path):
    dataset = build_report_dataset()
    del dataset.CompletionFlag
    assert "CompletionFlag" in validate_dataset(validator, dataset, tmp_path)


def test_dciodvfy_detects_missing_evidence(tmp_path):
    dataset = build_report_dataset()
    del dataset.CurrentRequestedProcedureEvidenceSequence
    assert "Evidence" in validate_dataset(run_dciodvfy, dataset, tmp_path)


def test_dciodvfy_warning_of_unexpected_attribute_is_not_ignored(tmp_path):
    dataset = build_report_dataset()
    dataset.KVP = 120
    assert "KVP" in validate_dataset(run_dciodvfy, dataset, tmp_path)


def test_dsrdump_detects_numeric_item_in_basic_text_sr(tmp_path):
    dataset = build_report_dataset(kind=ReportKind.TEXT)
    dataset.ContentSequence.append(find_content_items(build_report_dataset(), THRESHOLD_CODE)[0])
    assert "NUM" in validate_dataset(run_dsrdump, dataset, tmp_path)


def test_pixelmed_detects_item_outside_template(tmp_path, run_pixelmed):
    dataset = build_report_dataset()
    (group,) = find_content_items(dataset, MEASUREMENT_GROUP_CODE)
    group.ContentSequence.append(find_content_items(dataset, IMPRESSION_CODE)[0])
    assert "not in template" in validate_dataset(run_pixelmed, dataset, tmp_path)


def test_validators_reject_file_that_is_not_dicom(tmp_path, run_pixelmed):
    path = tmp_path / "text.dcm"
    path.write_text("Not DICOM.")
    for validator in (run_dciodvfy, run_dsrdump, run_pixelmed):
        assert validator(path)
