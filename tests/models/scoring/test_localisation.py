"""Boxes from patch scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cxrd_models.scoring.fitted_parameters import RegionValidation
from cxrd_models.scoring.heads import LinearHead
from cxrd_models.scoring.localisation import locate_boxes

IDENTITY_HEAD = LinearHead(np.ones(1))


def locate_in_grid(logits):
    return locate_boxes(IDENTITY_HEAD, logits.reshape(-1, 1))


def test_boxes_match_separate_rectangles_with_strongest_first():
    logits = np.full((10, 10), -9.0)
    logits[1:4, 6:8] = 0.5
    logits[5:9, 1:4] = 3

    assert locate_in_grid(logits) == [pytest.approx((0.1, 0.5, 0.3, 0.4)), pytest.approx((0.6, 0.1, 0.2, 0.3))]


def test_weak_second_peak_gives_no_box():
    logits = np.full((10, 10), -9.0)
    logits[2, 2], logits[7, 7] = 3, -1

    assert locate_in_grid(logits) == [pytest.approx((0.2, 0.2, 0.1, 0.1))]


@given(arrays(np.float64, (6, 6), elements=st.floats(-50, 50)))
def test_any_scores_give_one_to_three_boxes_inside_image(logits):
    boxes = np.array(locate_in_grid(logits))

    assert 1 <= len(boxes) <= 3
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, 2:] > 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= 1 + 1e-9).all()


@pytest.mark.parametrize(
    ("hit_rate", "fixed_point_hit_rate", "film_count", "expected"),
    [(0.8, 0.5, 400, True), (0.8, 0.5, 20, False), (0.7, 0.2, 400, False), (1, 1, 400, False)],
)
def test_regions_are_validated_only_above_minimum_and_fixed_point(hit_rate, fixed_point_hit_rate, film_count, expected):
    validation = RegionValidation(hit_rate=hit_rate, fixed_point_hit_rate=fixed_point_hit_rate, films=film_count)

    assert validation.is_validated is expected
