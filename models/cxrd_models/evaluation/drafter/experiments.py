"""MID-M's experiments (its Tables 3 to 6): each masking rate crossed with each ablation and shot count."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from cxrd_models.drafting.masking import mask_subwords
from cxrd_models.evaluation.drafter.baselines import BUNDLE_SYSTEM, Baselines
from cxrd_models.evaluation.drafter.sample_metrics import (
    SampleMetrics,
    aggregate_metrics,
    compare_rouge,
    evaluate_outputs,
)
from cxrd_models.evaluation.drafter.samples import Sample
from cxrd_models.evaluation.metrics import Json, compute_ratio

MASK_RATES = (0, 0.1, 0.3, 0.5)


@dataclass(frozen=True)
class Trial:
    """The results for one sample at one masking rate. `findings` is the masked text."""

    mask_rate: float
    findings: str
    metrics_by_system: Mapping[str, SampleMetrics]


def select_indices(population_size: int, sample_size: int) -> list[int]:
    """Return up to `sample_size` sorted indices, chosen at random with a fixed seed."""
    return sorted(np.random.default_rng(0).permutation(population_size)[:sample_size].tolist())


def run_trials(
    sample: Sample, seed: int, baselines: Baselines, variants: Mapping[str, Mapping[str, Any]], tokenizer: Tokenizer
) -> list[Trial]:
    """Run the bundle and each of the `variants` on `sample`, at each masking rate."""
    trials = []
    for mask_rate in MASK_RATES:
        findings = sample.report.findings
        if mask_rate:  # With the same seed, a higher rate masks every subword that a lower rate does.
            findings = mask_subwords(findings, mask_rate, tokenizer, np.random.default_rng(seed))
        outputs = {BUNDLE_SYSTEM: baselines.run_bundle(sample, findings)}
        for name, overrides in variants.items():
            outputs |= baselines.run_model(name, sample, findings, overrides)
        trials.append(Trial(mask_rate, findings, evaluate_outputs(sample, outputs)))
    return trials


def aggregate_trials(trials: Sequence[Trial]) -> Json:
    """Aggregate `trials` by system and then by masking rate, as `experiments` in evaluation.json."""
    if not trials:
        return {}
    return {system: _aggregate_by_rate(trials, system) for system in trials[0].metrics_by_system}


def _aggregate_by_rate(trials: Sequence[Trial], system: str) -> Json:
    # A variant is compared with the unmodified model at the same stage and masking rate.
    reference_system = "model_before_guard" if system.endswith("_before_guard") else "model_after_guard"
    metrics_by_rate: Json = {}
    for rate in MASK_RATES:
        rows = [trial.metrics_by_system for trial in trials if trial.mask_rate == rate]
        difference = None if system == reference_system else compare_rouge(rows, system, reference_system)
        metrics_by_rate[str(rate)] = aggregate_metrics([row[system] for row in rows]) | {
            "rouge_l_difference": difference
        }
    unmasked_rouge = metrics_by_rate["0"]["rouge_l"]["all"]["mean"]
    for metrics in metrics_by_rate.values():
        metrics["share_of_unmasked"] = compute_ratio(metrics["rouge_l"]["all"]["mean"], unmasked_rouge)
    return metrics_by_rate
