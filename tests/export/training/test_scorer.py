"""LoRA training of tiny models with random weights, on synthetic images whose "pneumonia" is a bright patch."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from cxrd_export.export import export_bundle
from cxrd_export.training import loop
from cxrd_export.training.scorer.adapt import adapt_with_lora
from cxrd_models.adaptation.scorer import AdaptationOptions, TrainingOptions
from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets.labels import read_labelled_images
from cxrd_models.errors import SetupError
from cxrd_models.results import Population
from cxrd_models.scoring.fitted_parameters import FittedParameters
from tests.support.labelled_images import write_labelled_images
from tests.support.medimageinsight import copy_tiny_weights
from tests.support.scorer_bundles import load_analyzer_without_drafter
from tests.support.training import StepRecorder, compute_max_difference, load_adapter_tensors
from tests.support.weights import write_recipe

IMAGE_COUNT = 240


def make_options(epochs):
    return AdaptationOptions(training=TrainingOptions(epochs))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """One image per patient. Those at odd indices are positive."""
    table_path = write_labelled_images(tmp_path_factory.mktemp("images"), range(IMAGE_COUNT), patient=lambda seed: seed)
    return read_labelled_images(table_path)


@pytest.fixture(scope="module")
def trained_bundle(images, tiny_bundle, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("lora") / "trained"
    return adapt_with_lora(images, Bundle(tiny_bundle), output_directory, make_options(epochs=8))


def test_training_improves_auroc_on_unseen_images(trained_bundle, tiny_bundle, tmp_path):
    test_images = read_labelled_images(write_labelled_images(tmp_path, range(1000, 1060)))

    def measure_auroc(bundle_directory):
        analyzer = load_analyzer_without_drafter(bundle_directory)
        scores = [analyzer.analyse(image.path).primary_score.value for image in test_images]
        return roc_auc_score([image.pneumonia for image in test_images], scores)

    assert measure_auroc(trained_bundle.path) > 0.95
    assert measure_auroc(tiny_bundle) < 0.8


def test_training_keeps_prompts_and_drafter(trained_bundle, tiny_bundle):
    original_vectors = np.load(tiny_bundle / "scorer" / "prompt_vectors.npz")["templates"]
    trained_vectors = np.load(trained_bundle.path / "scorer" / "prompt_vectors.npz")["templates"]

    assert np.array_equal(trained_vectors, original_vectors)
    assert trained_bundle.provenance.drafter == Bundle(tiny_bundle).provenance.drafter


def test_threshold_is_fitted_on_held_out_patients(trained_bundle):
    parameters = FittedParameters.load(trained_bundle.path / "scorer" / "fit")

    classifier = parameters.classifiers[Population.ADULT]
    assert (classifier.head, classifier.calibrated) == ("combined", True)
    training_hashes = parameters.patient_hashes["adapter"]
    held_out_hashes = parameters.patient_hashes["threshold adult"]
    assert training_hashes.isdisjoint(held_out_hashes)
    assert len(training_hashes | held_out_hashes) == 2 * IMAGE_COUNT  # one of the patient ID, one of the file


def test_training_stores_rank_8_adapter_and_leaves_no_work_directory(trained_bundle):
    adapter_config = json.loads((trained_bundle.path / "scorer/adapter/adapter_config.json").read_text())

    assert adapter_config["r"] == 8
    assert not adapter_config["base_model_name_or_path"]
    assert list(trained_bundle.path.parent.iterdir()) == [trained_bundle.path]


def test_trained_bundle_rebuilds_to_same_scorer(trained_bundle, tmp_path):
    rebuilt_bundle = export_bundle(str(trained_bundle.path), tmp_path / "rebuilt")

    assert rebuilt_bundle.provenance.scorer == trained_bundle.provenance.scorer


def test_interrupted_training_resumes_to_same_adapter(images, trained_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_S", 0)
    recorder, options = StepRecorder(interrupted_step=4), make_options(epochs=0.5)

    with pytest.raises(KeyboardInterrupt):
        adapt_with_lora(images, trained_bundle, tmp_path / "resumed", options, recorder)
    adapt_with_lora(images, trained_bundle, tmp_path / "resumed", options, recorder)
    adapt_with_lora(images, trained_bundle, tmp_path / "uninterrupted", options)

    assert recorder.steps == list(range(7))
    expected = load_adapter_tensors(tmp_path / "uninterrupted" / "scorer")
    assert compute_max_difference(expected, load_adapter_tensors(tmp_path / "resumed" / "scorer")) == 0
    initial_tensors = load_adapter_tensors(trained_bundle.path / "scorer")
    assert 0 < compute_max_difference(expected, initial_tensors) < 0.01  # training continued from the bundle's adapter


def test_training_adapts_only_image_tower_of_medimageinsight(images, tiny_weights, tmp_path):
    scorer_keys = {"family": "medimageinsight", "source": copy_tiny_weights(tmp_path / "weights", image_size=96)}
    recipe = write_recipe(tmp_path / "recipe.toml", scorer_keys, {"source": tiny_weights / "t5"})
    bundle = export_bundle(recipe, tmp_path / "original")

    trained_bundle = adapt_with_lora(images[:60], bundle, tmp_path / "trained", make_options(epochs=0.5))

    adapter_keys = load_adapter_tensors(trained_bundle.path / "scorer").keys()
    assert all(key.startswith("base_model.model.image_encoder.") for key in adapter_keys)
    assert trained_bundle.provenance.scorer.name.endswith("+ LoRA")


def test_training_rejects_single_class_before_starting(images, tiny_bundle, tmp_path):
    with pytest.raises(SetupError, match="120 films with pneumonia and 0 without"):
        adapt_with_lora(images[1::2], Bundle(tiny_bundle), tmp_path / "trained", make_options(epochs=1))

    assert not any(tmp_path.iterdir())


def test_training_rejects_too_few_images_for_held_out_set(images, tiny_bundle, tmp_path):
    with pytest.raises(SetupError, match="too few to train on"):
        adapt_with_lora(images[:20], Bundle(tiny_bundle), tmp_path / "trained", AdaptationOptions())
