"""`lora` and `finetune` for the learning curves of `cxrd evaluate scorer`. Each trains a model and discards it."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from cxrd_export.loaders.timm_network import TimmSource
from cxrd_export.loaders.towers import ImageTower
from cxrd_export.scorer import fetch_scorer, load_scorer
from cxrd_export.training.loop import prepare_mixed_precision, select_training_device
from cxrd_export.training.scorer.adapt import read_lora_recipe
from cxrd_export.training.scorer.finetune import compute_logits, train_classifier
from cxrd_export.training.scorer.lora import train_adapter
from cxrd_models.adaptation.classifiers import FoldPredictor
from cxrd_models.adaptation.scorer import TrainingOptions
from cxrd_models.bundle.reader import SCORER, Bundle
from cxrd_models.datasets.cohort import Cohort, ProgressTracker
from cxrd_models.films import read_film
from cxrd_models.scoring.encoders import resize_to_batch
from cxrd_models.scoring.heads import FloatArray
from cxrd_models.scoring.scorer import Scorer


def build_fold_predictors(
    methods: Iterable[str], bundle: Bundle, options: TrainingOptions, track_progress: ProgressTracker
) -> dict[str, FoldPredictor]:
    """Return a predictor for each of `methods`. Weights are fetched now, so that a failure precedes the evaluation."""
    builders = {"lora": _build_lora_predictor, "finetune": _build_finetune_predictor}
    return {method: builders[method](bundle, options, track_progress) for method in methods}


def _build_lora_predictor(bundle: Bundle, options: TrainingOptions, track_progress: ProgressTracker) -> FoldPredictor:
    _, recipe = read_lora_recipe(bundle)
    weights_directory = fetch_scorer(recipe).directory
    scorer = Scorer(bundle.path / SCORER, bundle.manifest.scorer)

    def predict_fold(training_cohort: Cohort, test_cohort: Cohort) -> FloatArray:
        encoder = load_scorer(recipe, weights_directory)
        with tempfile.TemporaryDirectory() as directory:
            train_adapter(encoder, recipe.adapter, scorer, training_cohort, options, Path(directory), track_progress)
        tower, device = ImageTower(encoder), select_training_device()
        autocast = prepare_mixed_precision(tower, device)
        logits = []
        for sample in test_cohort.samples:
            batch = resize_to_batch(read_film(sample.image.path).picture, encoder.image_size, encoder.resampling)
            with torch.no_grad(), autocast():
                embeddings = tower(torch.tensor(batch, device=device)).float().cpu().numpy()
            logits.append(scorer.heads.get_zero_shot_head(sample.population).compute_logits(embeddings))
        return np.concatenate(logits)

    return predict_fold


def _build_finetune_predictor(_: Bundle, options: TrainingOptions, track_progress: ProgressTracker) -> FoldPredictor:
    source = TimmSource(options.network)

    def predict_fold(training_cohort: Cohort, test_cohort: Cohort) -> FloatArray:
        with tempfile.TemporaryDirectory() as directory:
            model = train_classifier(source, training_cohort, options, Path(directory), track_progress)
        return compute_logits(model, (read_film(sample.image.path).picture for sample in test_cohort.samples))[:, 0]

    return predict_fold
