"""`cxrd adapt scorer`: fit a bundle's scorer to labelled films, and write the result as a new bundle."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cxrd_models.adaptation.calibration import OperatingPointTarget
from cxrd_models.adaptation.classifiers import FOLD_COUNT
from cxrd_models.adaptation.operating_points import MIN_FILMS_PER_CLASS, FitResult, fit_classifier, has_enough_samples
from cxrd_models.adaptation.regions import fit_region_heads
from cxrd_models.bundle.reader import SCORER, Bundle
from cxrd_models.bundle.writer import copy_bundle_for_update
from cxrd_models.datasets.cohort import Cohort, ProgressTracker, embed_cohort, track_silently
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.datasets.labels import LabelledImage
from cxrd_models.errors import SetupError
from cxrd_models.results import Population
from cxrd_models.scoring.fitted_parameters import (
    FIT_DIRECTORY,
    FittedParameters,
    PopulationClassifier,
    compute_basis_digest,
)
from cxrd_models.scoring.prompts import write_prompts
from cxrd_models.scoring.scorer import Scorer, require_prompts
from cxrd_models.types import AugmentationMode

_log = logging.getLogger(__name__)

_SAMPLE_SIZE_HINT = (
    f"Adapting needs at least {MIN_FILMS_PER_CLASS} films with pneumonia and {MIN_FILMS_PER_CLASS} without, each from "
    f"{FOLD_COUNT} or more patients, among adults or among children."
)


@dataclass(frozen=True)
class TrainingOptions:
    """Options of `--method lora` and `--method finetune`."""

    epochs: float = 4
    other_disease_label: float = 0  # the training label, from 0 to 1, of a film that has only other findings
    network: str = "timm/densenet121.ra_in1k"  # for `finetune`; the baseline of *Beyond the Prompt*


@dataclass(frozen=True)
class AdaptationOptions:
    target: OperatingPointTarget = field(default_factory=OperatingPointTarget)
    population: Population | None = None  # if set, the only one to fit
    views: AugmentationMode | None = None
    report_prompts: Path | None = None
    training: TrainingOptions = field(default_factory=TrainingOptions)


def require_both_classes(images: Sequence[LabelledImage]) -> None:
    """Raise SetupError if a class has too few films. This check is cheap, so it precedes embedding."""
    positive_count = sum(image.pneumonia for image in images)
    negative_count = len(images) - positive_count
    if min(positive_count, negative_count) < MIN_FILMS_PER_CLASS:
        raise SetupError(
            f"The table has {positive_count} films with pneumonia and {negative_count} without. {_SAMPLE_SIZE_HINT}"
        )


def select_populations_to_fit(cohort: Cohort, only_population: Population | None) -> list[Population]:
    """Return the requested populations that have enough samples. Raise SetupError if none has."""
    requested = [only_population] if only_population else list(Population)
    cohorts = {population: cohort.select_population(population) for population in requested}
    selected = [population for population in requested if has_enough_samples(cohorts[population])]
    if not selected:
        counts = "; ".join(f"{population}, {_format_class_counts(cohorts[population])}" for population in requested)
        raise SetupError(f"Films that can be scored: {counts}. {_SAMPLE_SIZE_HINT}")
    for population in requested:
        if population not in selected and cohorts[population]:
            _log.warning("%s: too few films to fit (%s)", population, _format_class_counts(cohorts[population]))
    return selected


def _format_class_counts(cohort: Cohort) -> str:
    return f"{cohort.labels.sum()} with pneumonia and {(~cohort.labels).sum()} without"


def adapt_scorer(
    images: Sequence[LabelledImage],
    method: str,
    bundle: Bundle,
    output_directory: Path,
    options: AdaptationOptions,
    track: ProgressTracker = track_silently,
) -> Bundle:
    """Write a copy of `bundle` fitted to `images`. `method` is `prompts`, `threshold`, `probe`, `knn` or `auto`."""
    require_both_classes(images)
    manifest = bundle.manifest
    if options.report_prompts or method in ("prompts", "knn"):
        require_prompts(manifest.scorer, "`--report-prompts`" if options.report_prompts else f"The method `{method}`")
    settings = manifest.scorer.model_copy(update={"views": options.views or manifest.scorer.views})
    recipe = manifest.recipe | {SCORER: manifest.recipe[SCORER] | {"views": settings.views}}
    with copy_bundle_for_update(bundle, output_directory, {"scorer": settings, "recipe": recipe}) as bundle_directory:
        scorer_directory = bundle_directory / SCORER
        if options.report_prompts:
            write_prompts(scorer_directory, settings.templates, options.report_prompts)
        scorer = Scorer(scorer_directory, settings)
        basis_digest = compute_basis_digest(scorer_directory, settings)
        if scorer.fitted_parameters.basis_digest != basis_digest:
            scorer.fitted_parameters = _drop_report_dependent_classifiers(scorer.fitted_parameters, basis_digest)
        # `adaptive` stops according to the threshold, so the threshold is fitted on `all`, which it approximates.
        mode = "all" if settings.views == "adaptive" else settings.views
        cache = EmbeddingCache(bundle)
        cohort, _ = embed_cohort(images, cache, scorer, mode, track)
        for population in select_populations_to_fit(cohort, options.population):
            population_cohort = cohort.select_population(population)
            result = fit_classifier(population_cohort, population, scorer, method, options.target)
            _store_fit_result(scorer.fitted_parameters, population, result)
            _fit_regions(scorer.fitted_parameters, population, population_cohort, cache, track)
        _warn_about_lost_calibration(Scorer(bundle.path / SCORER, manifest.scorer), scorer)
        shutil.rmtree(scorer_directory / FIT_DIRECTORY)
        scorer.fitted_parameters.save(scorer_directory / FIT_DIRECTORY)
    return Bundle(output_directory)


def _store_fit_result(parameters: FittedParameters, population: Population, result: FitResult) -> None:
    parameters.classifiers[population] = result.classifier
    parameters.heads.pop(population, None)
    if result.trained_head:
        parameters.heads[population] = result.trained_head
    parameters.patient_hashes[f"head {population}"] = result.head_patient_hashes
    parameters.patient_hashes[f"threshold {population}"] = result.threshold_patient_hashes


def _fit_regions(
    parameters: FittedParameters, population: Population, cohort: Cohort, cache: EmbeddingCache, track: ProgressTracker
) -> None:
    """Replace the region head of each finding that has enough boxes in `cohort`, and keep the others."""
    seen_patient_hashes = parameters.patient_hashes.get("adapter", set())
    for finding, (head, validation) in fit_region_heads(cohort, seen_patient_hashes, cache, track).items():
        classifier = parameters.classifiers[population]
        regions = classifier.regions | {finding: validation}
        parameters.classifiers[population] = classifier.model_copy(update={"regions": regions})
        parameters.region_heads[population, finding] = head


def _warn_about_lost_calibration(old_scorer: Scorer, new_scorer: Scorer) -> None:
    for population in Population:
        if old_scorer.is_calibrated(population) and not new_scorer.is_calibrated(population):
            _log.warning("%s: no longer calibrated. Fit it again with films of that population.", population)


def _drop_report_dependent_classifiers(parameters: FittedParameters, basis_digest: str) -> FittedParameters:
    """Return the part of `parameters` that stays valid when the report prompts change, under the new digest."""
    classifiers = {
        population: classifier
        for population, classifier in parameters.classifiers.items()
        if not _is_report_dependent(classifier, population)
    }
    heads = {population: head for population, head in parameters.heads.items() if population in classifiers}
    region_heads = {key: head for key, head in parameters.region_heads.items() if key[0] in classifiers}
    return replace(
        parameters, basis_digest=basis_digest, classifiers=classifiers, heads=heads, region_heads=region_heads
    )


def _is_report_dependent(classifier: PopulationClassifier, population: Population) -> bool:
    if not classifier.head.startswith(("template", "probe", "knn")):
        return True
    # `filtered` ranks augmentations by the zero-shot head, which for adults includes the report prompts.
    return classifier.views == "filtered" and population is not Population.CHILD
