"""`cxrd evaluate scorer`: a bundle's performance on labelled films, as JSON and as an HTML page."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_curve

from cxrd_models.adaptation.classifiers import (
    FoldPredictor,
    HeadTrainer,
    build_trainers,
    make_constant_trainer,
    predict_out_of_fold,
)
from cxrd_models.adaptation.operating_points import has_enough_samples
from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets.cohort import Cohort, ExcludedImage, ProgressTracker, embed_cohort, track_silently
from cxrd_models.datasets.film_attributes import read_attributes
from cxrd_models.datasets.labels import LabelledImage, read_label_table
from cxrd_models.errors import SetupError
from cxrd_models.evaluation.metrics import (
    METRIC_NAMES,
    Json,
    compute_metrics,
    compute_metrics_with_intervals,
    measure_calibration,
)
from cxrd_models.evaluation.output import write_evaluation
from cxrd_models.evaluation.scorer import baseline, comparisons
from cxrd_models.evaluation.scorer.film_table import AttributesByPath, write_film_table
from cxrd_models.evaluation.scorer.gallery import list_worst_misses, render_thumbnail
from cxrd_models.evaluation.scorer.plots import render_plot
from cxrd_models.evaluation.scorer.regions import evaluate_regions, match_regions
from cxrd_models.evaluation.scorer.scored_films import (
    BundleScorer,
    ScoredFilm,
    build_cohort,
    collect_outcomes,
    list_assessed_findings,
    select_population,
)
from cxrd_models.evaluation.scorer.subgroups import evaluate_subgroups
from cxrd_models.results import PRIMARY_FINDING, Population
from cxrd_models.scoring.heads import BoolArray, FloatArray
from cxrd_models.scoring.scorer import Scorer
from cxrd_models.table_reader import normalise_column_name

_log = logging.getLogger(__name__)

_MAX_ROC_POINTS = 200
_DEFAULT_SUBGROUP_COLUMNS = ("sex", "age")
# The prefixes of the keys of `FittedParameters.patient_hashes`, with their wording in a warning.
_PATIENT_USES = {("adapter", "head"): "trained on", ("threshold",): "calibrated on"}


def evaluate_bundle_scorer(
    table_path: Path,
    bundle: Bundle,
    output_directory: Path,
    subgroup_columns: Sequence[str] = (),
    augmented_film_count: int = 0,
    track: ProgressTracker = track_silently,
    fold_predictors: Mapping[str, FoldPredictor] | None = None,
    baseline_bundle: Bundle | None = None,
) -> Json:
    """Evaluate `bundle` on the label table at `table_path`, write the result to `output_directory`, and return it.

    `subgroup_columns` adds columns or DICOM attributes to sex and age. Augmentation modes are compared on up to
    `augmented_film_count` films. `fold_predictors` adds methods to the learning curves.
    """
    table = read_label_table(table_path)
    _require_both_classes(table_path, table.images)
    images = [*table.images, *table.uncertain_images]
    columns = list(dict.fromkeys([*_DEFAULT_SUBGROUP_COLUMNS, *map(normalise_column_name, subgroup_columns)]))
    attributes = _read_film_attributes(table_path, images, columns, track)
    evaluated, compared = BundleScorer(bundle), BundleScorer(baseline_bundle) if baseline_bundle else None
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    region_matches = match_regions(images, evaluated, track)
    films, excluded_images = evaluated.score_films(images, track)
    if not (cohort := build_cohort(films)):
        raise SetupError("No film with a certain label can be scored. The warnings above give the reasons.")
    result: Json = {
        "bundle": asdict(bundle.provenance) | {"views": evaluated.scorer.settings.views},
        "films": _summarise_films(films, excluded_images) | {"unlabelled": table.unlabelled_count},
        "warnings": _warn_about_overlap(cohort, evaluated.scorer, "bundle"),
        "overall": _evaluate_finding(films, PRIMARY_FINDING),
        "populations": {},
        "misses": list_worst_misses(films),
        "comparison": None,
    }
    populations = [population for population in Population if cohort.select_population(population)]
    for population in populations:
        population_films = select_population(films, population)
        result["populations"][population] = {
            **_evaluate_population(population_films, evaluated.scorer, columns, attributes, fold_predictors or {}),
            "regions": evaluate_regions(population_films, region_matches),
            **_compare_prompts_and_views(population_films, evaluated, augmented_film_count // len(populations), track),
        }
    changes: list[Json] = []
    if compared:
        baseline_films, _ = compared.score_films(images, track)
        changes = baseline.list_changed_decisions(films, baseline_films, attributes)
        result["warnings"] += _warn_about_overlap(cohort, compared.scorer, "baseline")
        result["comparison"] = {
            "baseline": asdict(compared.provenance),
            "populations": baseline.compare_metrics(films, baseline_films),
            "changes": baseline.count_changes(changes),
        }
        baseline.write_changed_decisions(output_directory, changes)
    else:
        (output_directory / baseline.CHANGES_FILENAME).unlink(missing_ok=True)  # It would belong to an earlier run.
    write_film_table(output_directory, films, excluded_images, attributes)
    _write_page(output_directory, result, images, changes)
    return result


def _write_page(output_directory: Path, result: Json, images: Sequence[LabelledImage], changes: list[Json]) -> None:
    paths_by_line = {image.row.line_number: image.path for image in images}
    write_evaluation(
        output_directory,
        "scorer/page.html",
        result,
        metric_names=METRIC_NAMES,
        changes=changes,
        render_plot=render_plot,
        render_thumbnail=cache(lambda line_number: render_thumbnail(paths_by_line[line_number])),
    )


def _require_both_classes(table_path: Path, images: list[LabelledImage]) -> None:
    if len({image.pneumonia for image in images}) < 2:
        raise SetupError(
            f"{table_path} has films of one class only. Evaluation needs some with pneumonia and some without."
        )


def _read_film_attributes(
    table_path: Path, images: list[LabelledImage], subgroup_columns: list[str], track: ProgressTracker
) -> AttributesByPath:
    """Return each film's patient ID and groups. Raise SetupError if no film has a value for a requested column."""
    names = ["patient_id", *(column for column in subgroup_columns if column != "age")]
    attributes = {image.path: read_attributes(image, names) for image in track(images, "Reading headers")}
    for column in subgroup_columns:
        if column not in _DEFAULT_SUBGROUP_COLUMNS and not any(values[column] for values in attributes.values()):
            raise SetupError(
                f"{table_path} has no values in a column `{column}`, and no film has such a DICOM attribute. "
                "Correct `--by`: give a column, a keyword such as StationName, or a tag such as 0008,1010."
            )
    return attributes


def _summarise_films(films: list[ScoredFilm], excluded_images: list[ExcludedImage]) -> Json:
    return {
        "listed": len(films) + len(excluded_images),
        "scored": len(films),
        "patients": len({film.sample.patient_hash for film in films}),
        "age_unknown": sum(film.sample.age is None for film in films),
        "mean_views": round(float(np.mean([film.sample.augmentation_count for film in films])), 2),
        "left_out": [{"line": image.row.line_number, "reason": reason} for image, reason in excluded_images],
    }


def _evaluate_finding(films: Sequence[ScoredFilm], finding: str) -> Json:
    """Return the metrics of an assessed finding, how many of its labels are mined, and the uncertain films apart."""
    uncertain_scores = [
        film.scores[finding]
        for film in films
        if finding in film.scores and film.image.get_label(finding) == "uncertain"
    ]
    return compute_metrics_with_intervals(*collect_outcomes(films, finding)) | {
        "mined": sum(film.is_measurable(finding) and finding in film.image.mined_labels for film in films),
        "uncertain": len(uncertain_scores),
        "uncertain_present": sum(score.present for score in uncertain_scores),
    }


def _compare_prompts_and_views(
    films: list[ScoredFilm], bundle: BundleScorer, augmented_film_count: int, track: ProgressTracker
) -> Json:
    """`films` are of one population."""
    cohort, scorer, population = build_cohort(films), bundle.scorer, films[0].sample.population
    if scorer.settings.views != "single":
        cohort, _ = embed_cohort([sample.image for sample in cohort.samples], bundle.cache, scorer, "single", track)
    subset = comparisons.sample_balanced(cohort, augmented_film_count // 2)
    views = comparisons.compare_augmentation_modes(subset, population, scorer, bundle.cache, track) if subset else None
    return {"prompts": comparisons.compare_prompt_types(cohort, scorer), "views": views}


def _warn_about_overlap(cohort: Cohort, scorer: Scorer, role: str) -> list[str]:
    """Log and return a warning for each way in which the bundle has already used some of the cohort's patients."""
    warnings = []
    for use_prefixes, wording in _PATIENT_USES.items():
        used_hashes: set[str] = set()
        for use, hashes in scorer.fitted_parameters.patient_hashes.items():
            if use.startswith(use_prefixes):
                used_hashes |= hashes
        if shared_patients := cohort.find_shared_patients(used_hashes):
            warning = (
                f"The {role} was {wording} {len(shared_patients)} of these {len(set(cohort.patients))} patients, "
                "so its metrics are optimistic."
            )
            _log.warning(warning)
            warnings.append(warning)
    return warnings


def _evaluate_population(
    films: list[ScoredFilm],
    scorer: Scorer,
    subgroup_columns: list[str],
    attributes: AttributesByPath,
    fold_predictors: Mapping[str, FoldPredictor],
) -> Json:
    cohort, population = build_cohort(films), films[0].sample.population
    outcomes = collect_outcomes(films, PRIMARY_FINDING)
    classifier = scorer.get_classifier(population)
    trainers: dict[str, HeadTrainer] = {}
    if has_enough_samples(cohort):
        zero_shot_head = scorer.heads.get_zero_shot_head(population)
        trainers = {"zero-shot": make_constant_trainer(zero_shot_head), **build_trainers(scorer.heads)}
    logits_by_method = {method: predict_out_of_fold(cohort, trainer)[0] for method, trainer in trainers.items()}
    return {
        "head": classifier.head,
        "threshold": classifier.pneumonia.threshold,
        "calibrated": scorer.is_calibrated(population),
        "pneumonia": _evaluate_finding(films, PRIMARY_FINDING),
        "roc": _compute_roc_points(outcomes.labels, outcomes.scores),
        "calibration": measure_calibration(outcomes.labels, outcomes.scores),
        "observations": _evaluate_observations(films, population, scorer),
        "methods": comparisons.compute_learning_curves(cohort, trainers, fold_predictors) if trainers else [],
        "subgroups": {
            column: evaluate_subgroups(cohort, column, attributes, outcomes, logits_by_method)
            for column in subgroup_columns
        },
    }


def _compute_roc_points(labels: BoolArray, scores: FloatArray) -> list[list[float]]:
    """Return up to _MAX_ROC_POINTS pairs of false and true positive rates, or none if a class is absent."""
    if len(set(labels)) < 2:
        return []
    fpr, tpr, _ = roc_curve(labels, scores)
    indices = np.linspace(0, len(fpr) - 1, min(len(fpr), _MAX_ROC_POINTS)).astype(int)
    points: list[list[float]] = np.column_stack([fpr, tpr])[indices].round(4).tolist()
    return points


def _evaluate_observations(films: list[ScoredFilm], population: Population, scorer: Scorer) -> Json:
    """Evaluate every validated observation, and each other one with labels, at its threshold or a logit of 0."""
    results = {
        finding: _evaluate_finding(films, finding) | {"validated": True}
        for finding in list_assessed_findings(films)
        if finding != PRIMARY_FINDING
    }
    cohort = Cohort([film.sample for film in films])
    calibrations = scorer.get_classifier(population).observations
    for observation, head in scorer.heads.by_observation.items():
        labelled_cohort, labels = cohort.select_labelled(observation)
        if observation in results or len(set(labels)) < 2:
            continue
        logits = head.compute_logits(labelled_cohort.embeddings)
        logit_threshold = calibrations[observation].logit_threshold if observation in calibrations else 0
        results[observation] = compute_metrics(labels, logits, logits >= logit_threshold) | {"validated": False}
    return results
