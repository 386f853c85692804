"""Regions in the SRs, the picture and the presentation state."""

from dataclasses import replace
from io import BytesIO

import highdicom
import numpy as np
import pytest
from pydicom.sr.codedict import codes

from cxrd.reports import ReportKind, build_report, build_withdrawal, wording
from cxrd_models.errors import FilmFailedError
from cxrd_models.results import PRIMARY_FINDING, Region, Score
from tests.daemon.reports.cases import (
    NEGATIVE_SCORE,
    PIXELS,
    PNEUMONIA_CODE,
    build_report_dataset,
    make_analysis,
    make_dataset,
    make_header,
    make_localised_analysis,
    read_report,
)

FILM_SIZE = {"Columns": 400, "Rows": 800}
# The outlines of `make_localised_analysis` on a film of FILM_SIZE, as (column, row).
EXPECTED_OUTLINES = [
    [[50, 400], [150, 400], [150, 600], [50, 600], [50, 400]],
    [[250, 100], [300, 100], [300, 200], [250, 200], [250, 100]],
    [[250, 600], [400, 600], [400, 800], [250, 800], [250, 600]],
]


def make_analysis_with_box(box, score=0.9):
    return replace(make_analysis(), scores={PRIMARY_FINDING: Score(score, 0.5, False, (Region(box, None, "lower"),))})


def read_content(result, film):
    return highdicom.sr.srread(BytesIO(build_report(ReportKind.MEASUREMENT, result, film).data)).content


def build_presentation_state(film, result=None):
    return build_report_dataset(film, result or make_localised_analysis(), ReportKind.PRESENTATION_STATE)


def test_highdicom_reads_planar_regions_with_side_and_zone():
    film = make_header(**FILM_SIZE)
    content = read_content(make_localised_analysis(), film)

    groups = content.get_planar_roi_measurement_groups()
    assert [group.roi.value.tolist() for group in groups] == EXPECTED_OUTLINES
    assert [group.finding_type.value for group in groups] == [PNEUMONIA_CODE, PNEUMONIA_CODE, "60046008"]
    assert [(site.value, site.laterality, site.topographical_modifier) for g in groups for site in g.finding_sites] == [
        (codes.SCT.Lung, codes.SCT.Right, codes.SCT.LowerZoneOfLung),
        (codes.SCT.Lung, None, codes.SCT.UpperZoneOfLung),
        (codes.SCT.Pleura, codes.SCT.Left, codes.SCT.LowerZoneOfLung),
    ]
    assert len(content.get_planar_roi_measurement_groups(referenced_sop_instance_uid=film.SOPInstanceUID)) == 3
    assert len({group.tracking_uid for group in groups}) == 3


def test_each_assessed_finding_has_group_with_distinct_concepts():
    groups = read_content(make_localised_analysis(), make_header()).get_image_measurement_groups()
    assert [[(item.name.value, item.value) for item in group.get_measurements()] for group in groups] == [
        [("246262008", 0.87312), ("THRESHOLD", 0.5)],
        [("CMEG_SCORE", 0.1), ("CMEG_THRESHOLD", 0.2)],
        [("EFF_SCORE", 0.8), ("EFF_THRESHOLD", 0.3)],
    ]


@pytest.mark.parametrize("report_kind", [ReportKind.MEASUREMENT, ReportKind.TEXT, ReportKind.PICTURE])
def test_report_gives_locations_in_words(report_kind, collect_text):
    _, text = collect_text(build_report, report_kind, make_localised_analysis(), make_header(), pixels=PIXELS)
    assert "Pneumonia location: right lower zone; upper zone (side uncertain)." in text
    assert "Pleural effusion location: left lower zone." in text


def test_region_of_heart_has_no_lung_zone():
    cardiomegaly = Score(0.9, 0.5, True, (Region((0.3, 0.4, 0.5, 0.3), "left", "lower"),))
    result = make_analysis(secondary_scores={"Cardiomegaly": cardiomegaly})
    (group,) = read_content(result, make_header()).get_planar_roi_measurement_groups()
    (site,) = group.finding_sites
    assert (site.value, site.laterality, site.topographical_modifier) == (codes.SCT.Heart, None, None)
    assert wording.describe_locations(result) == []


def test_finding_from_another_film_is_neither_outlined_on_nor_attributed_to_deciding_film():
    result = replace(make_localised_analysis(), findings_from_other_films=("Pleural Effusion",))
    content = read_content(result, make_header(**FILM_SIZE))
    assert [group.roi.value.tolist() for group in content.get_planar_roi_measurement_groups()] == EXPECTED_OUTLINES[:2]
    assert content.get_image_measurement_groups()[-1].get_measurements()[0].referenced_images == []
    assert wording.describe_locations(result)[-1].endswith("left lower zone, on another film of the study.")


def test_absent_finding_has_no_region():
    result = make_analysis_with_box((0.1, 0.1, 0.2, 0.2), NEGATIVE_SCORE)
    assert read_content(result, make_header()).get_planar_roi_measurement_groups() == []
    assert wording.describe_locations(result) == []


def test_box_is_clipped_to_film():
    content = read_content(make_analysis_with_box((-0.5, 0.5, 1, 1)), make_header(**FILM_SIZE))
    (group,) = content.get_planar_roi_measurement_groups()
    assert group.roi.value.tolist() == [[0, 400], [200, 400], [200, 800], [0, 800], [0, 400]]


@pytest.mark.parametrize("box", [(0.1, 0.1, 0, 0.2), (1.5, 0.1, 0.2, 0.2), (float("nan"), 0.1, 0.2, 0.2)])
def test_build_report_rejects_box_without_area(box):
    with pytest.raises(FilmFailedError, match="no area"):
        build_report_dataset(result=make_analysis_with_box(box))


@pytest.mark.parametrize("attributes", [{}, {"PixelSpacing": [0.2, 0.1]}], ids=["square pixels", "tall pixels"])
def test_picture_outlines_region_at_expected_position(attributes):
    film_grey, box = 100, (0.125, 0.5, 0.25, 0.25)
    pixels = np.full((300, 200), film_grey, np.uint8)
    plain, outlined = (
        build_report_dataset(make_header(**attributes), result, ReportKind.PICTURE, pixels=pixels).pixel_array[
            64:, :876
        ]
        for result in (make_analysis(), make_analysis_with_box(box))
    )
    film_rows, film_columns = np.nonzero(plain == film_grey)
    film_area = np.s_[film_rows.min() : film_rows.max() + 1, film_columns.min() : film_columns.max() + 1]
    is_white = outlined[film_area] == 255
    row_count, column_count = is_white.shape
    edge_rows = np.flatnonzero(is_white.sum(axis=1) > 0.95 * box[2] * column_count)
    edge_columns = np.flatnonzero(is_white.sum(axis=0) > 0.95 * box[3] * row_count)
    assert edge_rows[[0, -1]] / row_count == pytest.approx([0.5, 0.75], abs=0.005)
    assert edge_columns[[0, -1]] / column_count == pytest.approx([0.125, 0.375], abs=0.005)
    assert (outlined[film_area][edge_rows[0] + 5 : edge_rows[-1] - 5, edge_columns[0] + 5] == film_grey).all()


def test_presentation_state_outlines_and_labels_regions_of_film():
    film = make_header(**FILM_SIZE)
    dataset = build_presentation_state(film)
    (series,) = dataset.ReferencedSeriesSequence
    assert series.SeriesInstanceUID == film.SeriesInstanceUID
    assert series.ReferencedImageSequence[0].ReferencedSOPInstanceUID == film.SOPInstanceUID
    assert dataset.DisplayedAreaSelectionSequence[0].DisplayedAreaBottomRightHandCorner == [400, 800]
    _, regions = dataset.GraphicAnnotationSequence
    outlines = [np.reshape(item.GraphicData, (-1, 2)).tolist() for item in regions.GraphicObjectSequence]
    assert outlines == EXPECTED_OUTLINES
    assert [item.UnformattedTextValue for item in regions.TextObjectSequence] == [
        "Pneumonia, right lower zone",
        "Pneumonia, upper zone (side uncertain)",
        "Pleural effusion, left lower zone",
    ]


def test_presentation_state_without_regions_states_result(collect_text):
    result = make_analysis(NEGATIVE_SCORE, caveat="Untried.")
    _, text = collect_text(build_report, ReportKind.PRESENTATION_STATE, result, make_header())
    for expected in (*wording.warnings(result), wording.conclusions(result)[0], result.provenance.bundle_id):
        assert expected in text


def test_presentation_state_and_withdrawal_repeat_grayscale_transforms_of_film():
    film = make_header(
        PhotometricInterpretation="MONOCHROME1",
        RescaleSlope=2,
        RescaleIntercept=-100,
        WindowCenter=[1, 2000],
        WindowWidth=[0, 4000],
        ImagerPixelSpacing=[0.2, 0.1],
        ShutterShape="CIRCULAR",
        CenterOfCircularShutter=[200, 210],
        RadiusOfCircularShutter=190,
    )
    report = build_report(ReportKind.PRESENTATION_STATE, make_analysis(), film)
    withdrawal = build_withdrawal(ReportKind.PRESENTATION_STATE, "Wrong patient", report.data)
    for dataset in map(read_report, (report, withdrawal)):
        assert (dataset.PresentationLUTShape, dataset.RescaleSlope, dataset.RescaleIntercept) == ("INVERSE", 2, -100)
        (window,) = dataset.SoftcopyVOILUTSequence
        assert (window.WindowCenter, window.WindowWidth) == (2000, 4000)
        assert dataset.DisplayedAreaSelectionSequence[0].PresentationPixelAspectRatio == [2000, 1000]
        assert (dataset.CenterOfCircularShutter, dataset.RadiusOfCircularShutter) == ([200, 210], 190)


def test_presentation_state_copies_lut_that_exceeds_short_length_field():
    lut_data = np.arange(0x10000, dtype="<u2").tobytes()
    lut = make_dataset()
    lut.add_new("LUTDescriptor", "US", [0, 0, 16])
    lut.add_new("LUTData", "OW", lut_data)
    (voi_transform,) = build_presentation_state(make_header(VOILUTSequence=[lut])).SoftcopyVOILUTSequence
    assert voi_transform.VOILUTSequence[0].LUTDescriptor == [0, 0, 16]
    assert voi_transform.VOILUTSequence[0].LUTData == lut_data
