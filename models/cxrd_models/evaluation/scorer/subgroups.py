"""Differences in performance between subgroups of patients: the paper's Figure 3."""

from collections import Counter

import numpy as np

from cxrd_models.datasets.cohort import Cohort, CohortSample
from cxrd_models.evaluation.metrics import Json, Outcomes, compute_metrics_with_intervals
from cxrd_models.evaluation.scorer.comparisons import evaluate_logits
from cxrd_models.evaluation.scorer.film_table import AttributesByPath
from cxrd_models.results import Population
from cxrd_models.scoring.heads import FloatArray

_AGE_CUTOFFS = {Population.ADULT: 62, Population.CHILD: 5}  # The adult cutoff is the paper's.
_SEX_NAMES = {"F": "female", "FEMALE": "female", "M": "male", "MALE": "male", "O": "other"}
_MAX_GROUPS = 12
_MIN_FILMS_PER_CLASS = 5
_GAP_METRICS = ("auroc", "tpr", "tnr", "mcc")


def evaluate_subgroups(
    cohort: Cohort,
    column: str,
    attributes: AttributesByPath,
    outcomes: Outcomes,
    logits_by_method: dict[str, FloatArray],
) -> Json:
    """Return the bundle's metrics for the largest groups in `column`, and the gaps of the bundle and other methods.

    A gap is the best group's metric minus the worst group's. `other_films` have no value, or are in a smaller group.
    """
    group_names = [_get_group_name(sample, column, attributes) for sample in cohort.samples]
    group_sizes = Counter(name for name in group_names if name)
    largest_groups = sorted(name for name, _ in group_sizes.most_common(_MAX_GROUPS))
    masks = {name: np.array(group_names) == name for name in largest_groups}
    metrics_by_group = {
        name: compute_metrics_with_intervals(*Outcomes._make(array[mask] for array in outcomes))
        for name, mask in masks.items()
    }
    compared_groups = [
        name
        for name, metrics in metrics_by_group.items()
        if min(metrics["positives"], metrics["negatives"]) >= _MIN_FILMS_PER_CLASS
    ]
    gaps = {}
    if len(compared_groups) > 1:
        gaps["this bundle"] = _compute_gaps([metrics_by_group[name] for name in compared_groups])
        for method, logits in logits_by_method.items():
            gaps[method] = _compute_gaps(
                [evaluate_logits(cohort.labels[masks[name]], logits[masks[name]]) for name in compared_groups]
            )
    return {
        "groups": metrics_by_group,
        "gaps": gaps,
        "other_films": len(cohort) - sum(group_sizes[name] for name in masks),
    }


def _compute_gaps(group_metrics: list[Json]) -> Json:
    return {name: round(float(np.ptp([metrics[name] for metrics in group_metrics])), 4) for name in _GAP_METRICS}


def _get_group_name(sample: CohortSample, column: str, attributes: AttributesByPath) -> str:
    """Return the sample's group in `column`, or "" if it is unknown."""
    if column == "age":
        if sample.age is None:
            return ""
        cutoff = _AGE_CUTOFFS[sample.population]
        return f"up to {cutoff}" if int(sample.age) <= cutoff else f"over {cutoff}"
    value = attributes[sample.image.path][column]
    if column == "sex":
        value = _SEX_NAMES.get(value.upper(), value)
    return value.lower()
