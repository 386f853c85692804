"""Rounding of the score and threshold, as it appears in an SR."""

import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cxrd.reports import build_report, report_text
from cxrd_models.errors import FilmFailedError
from tests.daemon.reports.cases import (
    SCORE_CODE,
    THRESHOLD_CODE,
    build_report_dataset,
    find_content_items,
    make_analysis,
    make_header,
)

SCORES_NEAR_THRESHOLD = st.builds(
    lambda threshold, sign, exponent: (min(max(threshold + sign * 10.0**exponent, 0), 1), threshold),
    st.floats(0, 1),
    st.sampled_from([-1, 0, 1]),
    st.integers(-17, -1),
)


@pytest.fixture(scope="module")
def film():
    return make_header()


def get_measured_value(dataset, code_value):
    (item,) = find_content_items(dataset, code_value)
    return item.MeasuredValueSequence[0]


@pytest.mark.parametrize(
    ("score", "threshold", "expected_score", "expected_threshold"),
    [
        (0.1 + 0.2, 0.5, "0.3000", "0.5000"),
        (np.float32(0.87312), 0.5, "0.8731", "0.5000"),
        (0.49996, 0.5, "0.49996", "0.50000"),
        (1e-30, 0.5, "0.0000", "0.5000"),
        (1, 1, "1.0000", "1.0000"),
        (math.nextafter(0.5, 0), 0.5, "0.49999999999999", "0.50000000000000"),
    ],
)
def test_numbers_have_four_decimals_unless_decision_needs_more(
    film, score, threshold, expected_score, expected_threshold
):
    dataset = build_report_dataset(film, make_analysis(score, threshold))
    assert str(get_measured_value(dataset, SCORE_CODE).NumericValue) == expected_score
    assert str(get_measured_value(dataset, THRESHOLD_CODE).NumericValue) == expected_threshold


@pytest.mark.slow
@given(score_and_threshold=SCORES_NEAR_THRESHOLD)
@example(score_and_threshold=(np.float32(0.7), 0.7))
@example(score_and_threshold=(0.0, 5e-324))
@example(score_and_threshold=(1 / 3, 1 / 3))
def test_rounding_never_contradicts_decision(film, score_and_threshold):
    result = make_analysis(*score_and_threshold)
    dataset = build_report_dataset(film, result)
    score, threshold = get_measured_value(dataset, SCORE_CODE), get_measured_value(dataset, THRESHOLD_CODE)
    for score_value in (float(score.NumericValue), score.FloatingPointValue):
        for threshold_value in (float(threshold.NumericValue), threshold.FloatingPointValue):
            assert (score_value >= threshold_value) == result.primary_score.present
    assert len(str(score.NumericValue)) <= 16
    assert float(score.NumericValue) == pytest.approx(result.primary_score.value, abs=1e-4)
    assert f"Score {score.NumericValue} is" in report_text(dataset)


@pytest.mark.parametrize(
    ("score", "threshold"), [(math.nan, 0.5), (math.inf, 0.5), (-0.1, 0.5), (1.1, 0.5), (0.5, math.nan)]
)
def test_build_report_rejects_number_outside_unit_interval(kind, film, score, threshold):
    with pytest.raises(FilmFailedError, match="from 0 to 1"):
        build_report(kind, make_analysis(score, threshold), film)
