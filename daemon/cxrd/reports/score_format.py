"""Decimal formatting of a score and its threshold."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Self

from cxrd_models.errors import FilmFailedError
from cxrd_models.results import Score

_MIN_DECIMALS = 4
_MAX_DECIMALS = 14  # the DS value representation holds 16 characters


@dataclass(frozen=True)
class FormattedScore:
    """A score and its threshold. `score >= threshold` equals `present`, whether the values are exact or rounded."""

    present: bool
    score: float
    threshold: float
    score_text: str
    threshold_text: str

    @classmethod
    def from_score(cls, result: Score) -> Self:
        """Format `result`. Raises FilmFailedError if its value or threshold is outside [0, 1]."""
        present, score, threshold = bool(result.present), float(result.value), float(result.threshold)
        if not (0 <= score <= 1 and 0 <= threshold <= 1):
            raise FilmFailedError("The score or its threshold is not a number from 0 to 1. Check the bundle.")
        if present:
            # NumPy compares in float32, where a score can equal a threshold that it is below in float64.
            score = max(score, threshold)
        return cls(present, score, threshold, *_round_consistently(score, threshold, present))

    @property
    def comparison(self) -> str:
        return "at or above" if self.present else "below"


def _round_consistently(score: float, threshold: float, present: bool) -> tuple[str, str]:
    """Format both numbers with the fewest decimals at which every comparison between them still gives `present`."""
    for decimals in range(_MIN_DECIMALS, _MAX_DECIMALS + 1):
        score_text, threshold_text = f"{score:z.{decimals}f}", f"{threshold:z.{decimals}f}"
        scores, thresholds = (score, float(score_text)), (threshold, float(threshold_text))
        if all((left >= right) == present for left in scores for right in thresholds):
            return score_text, threshold_text
    # The numbers are too close for _MAX_DECIMALS, so round them away from each other.
    if present:
        return _round_directed(score, ROUND_CEILING), _round_directed(threshold, ROUND_FLOOR)
    return _round_directed(score, ROUND_FLOOR), _round_directed(threshold, ROUND_CEILING)


def _round_directed(number: float, rounding: str) -> str:
    return f"{Decimal(number).quantize(Decimal(10) ** -_MAX_DECIMALS, rounding):zf}"
