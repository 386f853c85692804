"""The experiments of *Beyond the Prompt* (its Table 1 and Figure 4), run on a site's films."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from cxrd_models.adaptation.classifiers import FoldPredictor, HeadTrainer, split_folds
from cxrd_models.datasets.cohort import Cohort, ProgressTracker
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.evaluation.metrics import Json, compute_metrics
from cxrd_models.results import Population
from cxrd_models.scoring.heads import BoolArray, FloatArray
from cxrd_models.scoring.scorer import Scorer
from cxrd_models.scoring.test_time_augmentation import AUGMENTATION_COUNT
from cxrd_models.types import AugmentationMode

_TRAINING_FRACTIONS = (0.01, 0.1, 0.5, 0.8, 1)
_MIN_TRAINING_FILMS_PER_CLASS = 3
_COMPARED_MODES: tuple[AugmentationMode, ...] = ("single", "all", "filtered")


def evaluate_logits(labels: BoolArray, logits: FloatArray) -> Json:
    """Return the metrics of an uncalibrated head, which predicts the nearer class (a logit threshold of 0)."""
    return compute_metrics(labels, logits, logits >= 0)


def sample_balanced(cohort: Cohort, count_per_class: int, seed: int = 0) -> Cohort:
    """Draw up to `count_per_class` random samples of each class."""
    order = np.random.default_rng(seed).permutation(len(cohort))
    positive_indices = order[cohort.labels[order]][:count_per_class]
    negative_indices = order[~cohort.labels[order]][:count_per_class]
    return cohort.select_indices(sorted([*positive_indices, *negative_indices]))


def compare_prompt_types(cohort: Cohort, scorer: Scorer) -> Json:
    if scorer.settings.classifier:
        return {}
    return {
        prompt_type: evaluate_logits(cohort.labels, head.compute_logits(cohort.embeddings))
        for prompt_type, head in scorer.prompt_heads.by_prompt_type.items()
    }


def compare_augmentation_modes(
    cohort: Cohort, population: Population, scorer: Scorer, cache: EmbeddingCache, track: ProgressTracker
) -> Json:
    """Evaluate each prompt type in each mode, and how often the bundle decides the same with `adaptive` and `all`."""
    heads = scorer.heads.by_name
    logits: dict[str, dict[AugmentationMode, list[float]]] = {prompt_type: defaultdict(list) for prompt_type in heads}
    agreements, adaptive_counts = [], []
    for sample in track(cohort.samples, f"Embedding {AUGMENTATION_COUNT} views"):
        with cache.open_film(sample.image.path) as film:
            embeddings = list(film.iter_embeddings())
        for prompt_type, head in heads.items():
            for mode in _COMPARED_MODES:
                pooled_embedding, _ = scorer.pool_for_head(embeddings, mode, head)
                logits[prompt_type][mode].append(head.compute_logits(pooled_embedding[np.newaxis])[0])
        adaptive_embedding, count = scorer.pool_embeddings(film.thumbnail, iter(embeddings), population, "adaptive")
        full_embedding, _ = scorer.pool_embeddings(film.thumbnail, iter(embeddings), population, "all")
        adaptive_score = scorer.score_primary_finding(adaptive_embedding, population)
        agreements.append(adaptive_score.present == scorer.score_primary_finding(full_embedding, population).present)
        adaptive_counts.append(count)
    return {
        "films": len(cohort),
        "prompts": {
            prompt_type: {mode: evaluate_logits(cohort.labels, np.array(values)) for mode, values in by_mode.items()}
            for prompt_type, by_mode in logits.items()
        },
        "adaptive": {
            "agreement": round(float(np.mean(agreements)), 4),
            "mean_views": round(float(np.mean(adaptive_counts)), 2),
        },
    }


def compute_learning_curves(
    cohort: Cohort, trainers: Mapping[str, HeadTrainer], fold_predictors: Mapping[str, FoldPredictor]
) -> list[Json]:
    """For each size of balanced training set, return each method's mean MCC and AUROC over the folds.

    `trainers` fit a head to the embeddings, and `fold_predictors` train a network on the films.
    """
    predictors: dict[str, FoldPredictor] = {
        **{method: partial(_predict_with_head, train) for method, train in trainers.items()},
        **fold_predictors,
    }
    folds = [(cohort.select_indices(train), cohort.select_indices(test)) for train, test in split_folds(cohort)]
    folds = [(train, test) for train, test in folds if len(set(test.labels)) == 2]
    max_per_class = min((int(min(train.labels.sum(), (~train.labels).sum())) for train, _ in folds), default=0)
    if not max_per_class:
        return []
    sizes = {max(round(fraction * max_per_class), _MIN_TRAINING_FILMS_PER_CLASS) for fraction in _TRAINING_FRACTIONS}
    return [
        {"labels": 2 * count_per_class}
        | {method: _evaluate_method(predict, folds, count_per_class) for method, predict in predictors.items()}
        for count_per_class in sorted(sizes)
    ]


def _predict_with_head(train_head: HeadTrainer, train: Cohort, test: Cohort) -> FloatArray:
    return train_head(train).head.compute_logits(test.embeddings)


def _evaluate_method(predict_fold: FoldPredictor, folds: list[tuple[Cohort, Cohort]], count_per_class: int) -> Json:
    results = []
    for seed, (train, test) in enumerate(folds):
        results.append(evaluate_logits(test.labels, predict_fold(sample_balanced(train, count_per_class, seed), test)))
    return {metric: round(float(np.mean([result[metric] for result in results])), 4) for metric in ("mcc", "auroc")}
