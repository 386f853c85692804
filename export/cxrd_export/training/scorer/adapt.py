"""`cxrd adapt scorer --method lora` and `finetune`: train a model, export it, and calibrate on held-out patients."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cxrd_export.download import FetchedFiles
from cxrd_export.export import export_recipe
from cxrd_export.loaders.timm_network import TimmSource
from cxrd_export.ood_filter import is_accepted
from cxrd_export.recipe import Recipe, ScorerRecipe, read_recipe
from cxrd_export.scorer import fetch_scorer, load_scorer
from cxrd_export.synthetic_images import PixelArray
from cxrd_export.training.scorer.augmentation import simulate_lateral_view
from cxrd_export.training.scorer.finetune import select_labels, trace_classifier, train_classifier
from cxrd_export.training.scorer.lora import train_adapter
from cxrd_models.adaptation.operating_points import MIN_FILMS_PER_CLASS, has_enough_samples
from cxrd_models.adaptation.scorer import (
    AdaptationOptions,
    TrainingOptions,
    adapt_scorer,
    require_both_classes,
    select_populations_to_fit,
)
from cxrd_models.bundle.reader import SCORER, Bundle, hash_json
from cxrd_models.bundle.writer import lock_work_directory
from cxrd_models.datasets.cohort import Cohort, ProgressTracker, embed_cohort, track_silently
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.datasets.labels import LabelledImage
from cxrd_models.errors import ExportError, SetupError
from cxrd_models.films import read_film
from cxrd_models.results import Population
from cxrd_models.scoring.encoders import ImageEncoder
from cxrd_models.scoring.ood_filter import OodFilter
from cxrd_models.scoring.scorer import Scorer, require_prompts

log = logging.getLogger(__name__)

_HELD_OUT_FRACTIONS = np.arange(0.15, 0.7, 0.05)  # the first that leaves enough films is used
_UNCALIBRATED_BUNDLE_NAME = "uncalibrated"
_SIMULATED_LATERAL_COUNT = 24
_MAX_ADDITIONAL_ACCEPTED_LATERALS = 3


class _TrainingJob(NamedTuple):
    scorer: Scorer  # of the original bundle
    training_cohort: Cohort
    held_out_cohort: Cohort
    directory: Path  # for the checkpoint and the intermediate files

    @property
    def held_out_images(self) -> list[LabelledImage]:
        return [sample.image for sample in self.held_out_cohort.samples]


def read_lora_recipe(bundle: Bundle) -> tuple[Recipe, ScorerRecipe]:
    """Return the bundle's recipe and its `[scorer]`. Raise SetupError if that is a classifier."""
    require_prompts(bundle.manifest.scorer, "The method `lora`")
    recipe = read_recipe(str(bundle.path.absolute()))
    assert isinstance(recipe.scorer, ScorerRecipe)
    return recipe, recipe.scorer


def adapt_with_lora(
    images: Sequence[LabelledImage],
    bundle: Bundle,
    output_directory: Path,
    options: AdaptationOptions,
    track_progress: ProgressTracker = track_silently,
) -> Bundle:
    """Write a private bundle whose image encoder is trained on `images`. Repeating an interrupted call resumes it."""
    recipe, scorer_recipe = read_lora_recipe(bundle)
    if options.report_prompts:
        raise SetupError(
            "`--report-prompts` cannot be used with `--method lora`, which trains against the bundle's prompts. "
            "Change them first, with `--method prompts`."
        )
    require_both_classes(images)
    weights = fetch_scorer(scorer_recipe)
    with _open_job(images, bundle, weights, output_directory, options, track_progress) as job:
        adapter_directory = train_adapter(
            load_scorer(scorer_recipe, weights.directory),
            scorer_recipe.adapter,
            job.scorer,
            job.training_cohort,
            options.training,
            job.directory,
            track_progress,
        )

        scorer_recipe = scorer_recipe.model_copy(
            update={"adapter": str(adapter_directory), "fit": None, "views": job.scorer.settings.views}
        )
        earlier_patient_hashes = job.scorer.fitted_parameters.patient_hashes.get("adapter", set())
        trained_bundle = export_recipe(
            recipe.model_copy(update={"scorer": scorer_recipe, "private": True}),
            job.directory / _UNCALIBRATED_BUNDLE_NAME,
            bundle.manifest.device,
            copy_drafter_from=bundle,
            training_patient_hashes=earlier_patient_hashes | job.training_cohort.patient_hashes,
        )
        _verify_lateral_rejection(job.training_cohort, bundle, trained_bundle)
        return adapt_scorer(job.held_out_images, "threshold", trained_bundle, output_directory, options, track_progress)


def adapt_with_finetuning(
    images: Sequence[LabelledImage],
    bundle: Bundle,
    output_directory: Path,
    options: AdaptationOptions,
    track_progress: ProgressTracker = track_silently,
) -> Bundle:
    """Write a private bundle whose scorer is `options.training.network`, trained on `images` as a classifier.

    `bundle` supplies the pixel filter and the drafter. Repeating an interrupted call resumes it.
    """
    if options.report_prompts:
        raise SetupError("`--report-prompts` cannot be used with `--method finetune`: a classifier has no prompts.")
    require_both_classes(images)
    source = TimmSource(options.training.network)
    recipe = read_recipe(str(bundle.path.absolute()))
    with _open_job(images, bundle, source.files, output_directory, options, track_progress) as job:
        model = train_classifier(source, job.training_cohort, options.training, job.directory, track_progress)
        labels = select_labels(job.training_cohort)
        update = {
            "name": "finetune",
            "caveat": None,  # the original's describes its own scorer
            "private": True,
            "scorer": trace_classifier(model, source, labels, job.directory / "classifier.onnx"),
            "pixel_filter": recipe.pixel_filter or recipe.scorer,
        }
        trained_bundle = export_recipe(
            recipe.model_copy(update=update),
            job.directory / _UNCALIBRATED_BUNDLE_NAME,
            bundle.manifest.device,
            copy_pixel_filter_from=bundle,
            copy_drafter_from=bundle,
            training_patient_hashes=job.training_cohort.patient_hashes,
        )
        return adapt_scorer(job.held_out_images, "threshold", trained_bundle, output_directory, options, track_progress)


@contextmanager
def _open_job(
    images: Sequence[LabelledImage],
    bundle: Bundle,
    initial_weights: FetchedFiles,
    output_directory: Path,
    options: AdaptationOptions,
    track_progress: ProgressTracker,
) -> Iterator[_TrainingJob]:
    """Split the films that `bundle` accepts, and yield a job whose directory is kept unless the block succeeds."""
    with lock_work_directory(output_directory, "training") as training_directory:
        scorer = Scorer(bundle.path / SCORER, bundle.manifest.scorer)
        cohort, _ = embed_cohort(images, EmbeddingCache(bundle), scorer, "single", track_progress)
        populations = select_populations_to_fit(cohort, options.population)
        training_cohort, held_out_cohort = _split_cohort(cohort, populations)
        # The directory is named by the job's inputs, so a different job never resumes from its checkpoint.
        job_directory = training_directory / _hash_job(bundle, initial_weights, options.training, training_cohort)
        job_directory.mkdir(exist_ok=True)
        shutil.rmtree(job_directory / _UNCALIBRATED_BUNDLE_NAME, ignore_errors=True)
        yield _TrainingJob(scorer, training_cohort, held_out_cohort, job_directory)
        shutil.rmtree(training_directory)


def _hash_job(bundle: Bundle, initial_weights: FetchedFiles, options: TrainingOptions, cohort: Cohort) -> str:
    rows = [
        (sample.digest, sample.population, sample.image.pneumonia, sample.image.observations)
        for sample in cohort.samples
    ]
    return hash_json([bundle.provenance.bundle_id, initial_weights.sha256, asdict(options), rows])[:16]


def _split_cohort(cohort: Cohort, populations: list[Population]) -> tuple[Cohort, Cohort]:
    """Return the training and the held-out films. The split is by patient hash, so further training repeats it."""
    cohort = cohort.filter_samples(lambda sample: sample.population in populations)
    hash_fractions = np.array([int(patient_hash[:6], 16) / 16**6 for patient_hash in cohort.patients])
    for held_out_fraction in _HELD_OUT_FRACTIONS:
        training_cohort = cohort.select_indices(np.flatnonzero(hash_fractions >= held_out_fraction))
        held_out_cohort = cohort.select_indices(np.flatnonzero(hash_fractions < held_out_fraction))
        can_calibrate = all(has_enough_samples(held_out_cohort.select_population(name)) for name in populations)
        if can_calibrate and len(set(training_cohort.labels)) == 2:
            return training_cohort, held_out_cohort
    raise SetupError(
        f"Training holds out {MIN_FILMS_PER_CLASS} films of each class to fit thresholds, which leaves too few to "
        "train on. Give more films, or use `--method auto`."
    )


def _verify_lateral_rejection(cohort: Cohort, original_bundle: Bundle, trained_bundle: Bundle) -> None:
    """Raise ExportError if training has made the out-of-distribution filter accept more lateral views.

    No real lateral can be distributed with cxrd, so laterals are simulated from the site's frontal films.
    """
    rng = np.random.default_rng(0)
    laterals = []
    for index in rng.integers(len(cohort), size=_SIMULATED_LATERAL_COUNT):
        frontal = Image.fromarray(read_film(cohort.samples[index].image.path).picture).resize((512, 512))
        laterals.append(np.asarray(simulate_lateral_view(np.asarray(frontal), rng)))
    count_before = _count_accepted(original_bundle, laterals)
    count_after = _count_accepted(trained_bundle, laterals)
    summary = f"{count_before} of {len(laterals)} simulated lateral views before training, and {count_after} after"
    log.info("The pixel filter accepts %s", summary)
    if count_after > count_before + _MAX_ADDITIONAL_ACCEPTED_LATERALS:
        raise ExportError(f"Training has weakened the pixel filter: it accepts {summary}. Train for fewer `--epochs`.")


def _count_accepted(bundle: Bundle, images: list[PixelArray]) -> int:
    ood_filter, encoder = OodFilter(bundle.path / SCORER), EmbeddingCache(bundle).encoder
    assert isinstance(encoder, ImageEncoder)
    return sum(is_accepted(ood_filter, encoder, image) for image in images)
