"""The Secondary Capture report: its rendered text and film, its attributes, and how other software reads it."""

import json
import subprocess
from contextlib import closing
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.ImageDraw import ImageDraw
from pydicom.data import get_testdata_file
from pydicom.uid import ImplicitVRLittleEndian

from cxrd.config import DicomDestination
from cxrd.delivery.dicom.storage_scu import store_reports
from cxrd.delivery.transport import DeliveryAction
from cxrd.reports import ReportKind, build_report, wording
from cxrd.reports.secondary_capture.text_layout import Paragraph, TextColumn, TextStyle, load_font
from cxrd.reports.source_attributes import extract_identity
from cxrd.worker.jobs import ReportJob
from cxrd.worker.report_handler import write_reports
from cxrd_models.errors import FilmFailedError
from cxrd_models.films import view_film
from cxrd_models.results import Draft, Score
from cxrd_models.scoring.observations import SECONDARY_FINDINGS
from tests.daemon.reports.cases import (
    HEADER_VARIANTS,
    NEGATIVE_SCORE,
    NOT_ANALYSED_RESULT,
    PIXELS,
    PROVENANCE,
    make_analysis,
    make_analysis_from_findings,
    make_header,
    read_report,
    save_report,
)
from tests.support.dicom_peers import build_destination
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.orthanc import Orthanc, isolate_network
from tests.support.requirements import require_program, skip_or_fail
from tests.support.validators import run_dciodvfy

SENTENCE = "Dense consolidation in the right lower lobe, larger than before. "
FILM_AREA_TOP, FILM_AREA_HEIGHT, FILM_AREA_WIDTH = 64, 960, 876  # in the default layout


def build_picture(result=None, film=None, pixels=PIXELS, **options):
    film = make_header() if film is None else film
    return build_report(ReportKind.PICTURE, result or make_analysis(), film, pixels=pixels, **options)


def send_picture(report, port):
    results = store_reports("CXRD", DicomDestination(**build_destination(port)), None, [report])
    assert [result.action for result in results] == [DeliveryAction.ACCEPT]


@pytest.fixture
def render_text(monkeypatch):
    """Return a function that builds a picture and returns its text.

    The function asserts that every line is inside the image, and overlaps neither the film nor another line.
    """
    drawn_lines = []
    original_draw_text = ImageDraw.text

    def record_text(canvas, position, text, fill, font, anchor):
        drawn_lines.append((text, canvas.textbbox(position, text, font, anchor)))
        original_draw_text(canvas, position, text, fill, font, anchor)

    def build_and_get_text(*arguments, **options):
        drawn_lines.clear()
        pixel_array = read_report(build_picture(*arguments, **options)).pixel_array
        is_occupied = pixel_array == 255
        for _, (left, top, right, bottom) in drawn_lines:
            assert 0 <= left < right <= pixel_array.shape[1]
            assert 0 <= top <= bottom <= pixel_array.shape[0]
            box = np.s_[int(top) : int(bottom), int(left) : int(right)]
            assert not is_occupied[box].any()
            is_occupied[box] = True
        return " ".join(text for text, _ in drawn_lines)

    monkeypatch.setattr(ImageDraw, "text", record_text)
    return build_and_get_text


def test_picture_contains_all_sentences_of_srs(render_text):
    secondary_scores = {"Edema": Score(0.7, 0.6, True), "Fracture": None}
    result = make_analysis_from_findings(secondary_scores=secondary_scores, caveat="Untried.")
    text = render_text(result)
    for expected in (
        *wording.warnings(result),
        *wording.remarks(result.draft),
        *wording.other_findings(result),
        wording.score_basis(result),
        *wording.method(result),
        result.draft.impression,
        "Pneumonia: present",
        "0.8731",
        "threshold 0.5000",
    ):
        assert expected in text


def test_present_secondary_finding_comes_before_the_draft(render_text):
    scores = {"Cardiomegaly": Score(0.1, 0.5, True), "Edema": Score(0.7, 0.6, True), "Pleural Other": None}
    result = make_analysis(0.1, secondary_scores=scores)
    text = render_text(result)
    assert text.index("Edema: present") < text.index("DRAFT IMPRESSION") < text.index("Cardiomegaly: absent")
    assert "Not assessed: other pleural finding," in text


@pytest.mark.parametrize(("score", "threshold"), [(0, 1), (1, 0), (0.5 - 1e-13, 0.5)])
def test_displayed_score_is_on_correct_side_of_threshold(render_text, score, threshold):
    words = render_text(make_analysis(score, threshold)).split()
    assert ("absent" in words) == (score < threshold)
    displayed_score, displayed_threshold = [float(word) for word in words if word.startswith(("0.", "1."))]
    assert (displayed_score < displayed_threshold) == (score < threshold)


def test_long_impression_is_not_truncated(render_text):
    impression = (SENTENCE * 20).strip()
    assert impression in render_text(make_analysis(impression=impression))


@pytest.mark.slow
def test_overflowing_text_is_marked_as_truncated_and_warnings_remain(render_text):
    draft = Draft(SENTENCE * 300, from_findings=True, disagreements=("They disagree.",) * 3, notes=("x" * 5000,))
    secondary_scores = dict.fromkeys(SECONDARY_FINDINGS, Score(0.2, 0.5, True))
    result = replace(make_analysis(caveat="Untried.", secondary_scores=secondary_scores), draft=draft)
    text = render_text(result)
    assert text.count("[CUT SHORT:") == 3
    assert text.count("They disagree.") == 3
    for expected in (*wording.warnings(result), "any other finding.", PROVENANCE.bundle_id):
        assert expected in text
    assert len(build_picture(result).data) < 2_000_000


def test_undrawable_character_is_replaced_by_code_point(render_text):
    text = render_text(make_analysis(impression="≥ 2 µm Mu\u0308ller Жук 気 \x00 \u202e א\tend"))
    assert "≥ 2 µm Müller Жук [U+6C17] [U+0000] [U+202E] [U+05D0] end" in text


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.sampled_from(["W" * 60, "i", "AV", "lobe,", " ", " ", "\n", "é"]), max_size=60).map("".join))
def test_wrapping_keeps_all_characters_within_column_width(text):
    column = TextColumn.from_paragraphs([Paragraph(TextStyle(0), text)], width=300, font_size=25)
    lines = [line for paragraph in column.paragraphs for line in paragraph.lines]
    assert "".join("".join(lines).split()) == "".join(text.split())
    assert all(load_font(25).getlength(line) <= 302 for line in lines)


def test_not_analysed_picture_has_text_and_no_film(render_text):
    text = render_text(NOT_ANALYSED_RESULT)
    for expected in (wording.NOTICE, "Not analysed", "a blank picture", PROVENANCE.bundle_id):
        assert expected in text
    for result_word in ("pneumonia", "score", "threshold", "impression"):
        assert result_word not in text.lower()
    assert read_report(build_picture(NOT_ANALYSED_RESULT)).pixel_array.max() < 255
    assert "[CUT SHORT:" in render_text(replace(NOT_ANALYSED_RESULT, reason=SENTENCE * 30))


@pytest.mark.parametrize(
    ("shape", "attributes", "expected_ratio"),
    [
        ((300, 200), {}, 1.5),
        ((200, 4000), {}, 0.05),
        ((200, 200), {"ImagerPixelSpacing": [0.2, 0.1]}, 2),
        ((200, 200), {"PixelAspectRatio": [1, 2]}, 0.5),
        ((200, 200), {"PixelSpacing": [0, 0], "ImagerPixelSpacing": [-1, 1]}, 1),
    ],
)
def test_film_keeps_aspect_ratio_and_has_no_overlay(shape, attributes, expected_ratio):
    report = build_picture(film=make_header(**attributes), pixels=np.full(shape, 255, np.uint8))
    is_film = read_report(report).pixel_array == 255
    row_count, column_count = is_film.any(axis=1).sum(), is_film.any(axis=0).sum()
    assert row_count / column_count == pytest.approx(expected_ratio, rel=0.01)
    assert is_film.sum() == row_count * column_count


def test_film_without_window_uses_full_grey_range(tmp_path):
    path = save_dataset(make_chest_film(pixels=make_chest_pixels() // 16), tmp_path / "film")
    assert view_film(path).max() == 255


@pytest.mark.slow
@pytest.mark.parametrize("variant", HEADER_VARIANTS)
@pytest.mark.parametrize("result", [make_analysis(), NOT_ANALYSED_RESULT], ids=["scored", "not analysed"])
def test_picture_is_valid_and_has_identity_of_film(variant, result, tmp_path):
    film = make_header(**HEADER_VARIANTS[variant])
    first_report = build_picture(result, film)
    revised_report = build_picture(make_analysis(NEGATIVE_SCORE), film, predecessor=first_report.data)
    for report in (first_report, revised_report):
        assert run_dciodvfy(save_report(report, tmp_path)) == []
        dataset = read_report(report)
        assert extract_identity(dataset) == extract_identity(film)
        assert dataset.ImageType == ["DERIVED", "SECONDARY"]
        assert dataset.SourceImageSequence[0].ReferencedSOPInstanceUID == film.SOPInstanceUID
        assert dataset.SeriesInstanceUID != film.SeriesInstanceUID


def test_revision_has_new_series_and_cites_replaced_picture(render_text):
    film = make_header()
    first_report = build_picture(NOT_ANALYSED_RESULT, film)
    assert "Revision 2 replaces 1" in render_text(film=film, predecessor=first_report.data)
    first, revised = read_report(first_report), read_report(build_picture(film=film, predecessor=first_report.data))
    assert (first.SeriesNumber, first.SeriesDescription) == (9101, f"{wording.DRAFT}: not analysed")
    assert (revised.SeriesNumber, revised.SeriesDescription) == (9102, f"{wording.DRAFT}: picture, revision 2")
    assert first.SeriesInstanceUID != revised.SeriesInstanceUID
    assert revised.ReferencedImageSequence[0].ReferencedSOPInstanceUID == first_report.sop_instance_uid
    with pytest.raises(FilmFailedError, match="another patient, study or kind"):
        build_picture(predecessor=first_report.data)


@pytest.mark.parametrize(
    ("film_value", "result", "expected"),
    [
        ("NO", make_analysis(), "NO"),
        ("YES", make_analysis(), "YES"),
        (None, make_analysis(), "YES"),
        ("NO", make_analysis_from_findings(), "YES"),
        ("YES", NOT_ANALYSED_RESULT, "NO"),
    ],
)
def test_burned_in_annotation_is_no_only_if_identifiers_are_impossible(film_value, result, expected):
    report = build_picture(result, make_header(BurnedInAnnotation=film_value))
    assert read_report(report).BurnedInAnnotation == expected


def test_lossy_compression_flag_is_inherited():
    assert read_report(build_picture(film=make_header(LossyImageCompression="01"))).LossyImageCompression == "01"


@pytest.mark.slow
def test_pixels_are_unchanged_when_sent_as_implicit_vr(start_pacs):
    report = build_picture()
    pacs = start_pacs(sop_classes=[report.sop_class_uid], syntaxes=[ImplicitVRLittleEndian])
    send_picture(report, pacs.port)
    assert np.array_equal(pacs.stored[0].pixel_array, read_report(report).pixel_array)


@pytest.mark.slow
def test_orthanc_and_dcmtk_render_picture_and_film_as_cxrd_does(tmp_path):
    def render_with_dcmtk(path, *options):
        png_path = tmp_path / "rendered.png"
        subprocess.run([require_program("dcmj2pnm"), "+Wi", "1", "+on", *options, path, png_path], check=True)
        return np.asarray(Image.open(png_path)).astype(int)

    film_path = get_testdata_file("RG1_UNCR.dcm", download=False) or skip_or_fail("pydicom-data is not installed")
    (report,) = write_reports(ReportJob(make_analysis(), frozenset({"picture"}), Path(film_path)))
    with isolate_network(), closing(Orthanc(tmp_path / "orthanc")) as orthanc:
        orthanc.wait_until_ready()
        send_picture(report, orthanc.port)
        (instance_id,) = json.loads(orthanc.get_resource("/instances"))
        orthanc_image = Image.open(BytesIO(orthanc.get_resource(f"/instances/{instance_id}/rendered")))

    pixel_array = read_report(report).pixel_array
    assert abs(np.asarray(orthanc_image).astype(int) - pixel_array).max() <= 1
    assert abs(render_with_dcmtk(save_report(report, tmp_path)) - pixel_array).max() <= 1
    dcmtk_film = render_with_dcmtk(film_path, "+Sxv", str(FILM_AREA_WIDTH))
    film_top = FILM_AREA_TOP + (FILM_AREA_HEIGHT - len(dcmtk_film)) // 2
    assert abs(dcmtk_film - pixel_array[film_top : film_top + len(dcmtk_film), :FILM_AREA_WIDTH]).mean() < 2
