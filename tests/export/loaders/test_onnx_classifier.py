"""A recipe's preprocessing and labels, applied to a graph whose outputs can be computed by hand."""

import numpy as np
import onnx
import pytest
from PIL import Image

from cxrd_export.loaders.onnx_classifier import load_onnx_classifier
from cxrd_export.recipe import read_recipe
from cxrd_models.errors import ExportError
from cxrd_models.scoring.classifier import convert_to_logits, preprocess_image
from cxrd_models.scoring.encoders import resize_to_batch
from cxrd_models.scoring.heads import apply_sigmoid
from tests.support.classifiers import IMAGE_SIZE, compute_expected_logits, save_classifier, write_classifier_recipe
from tests.support.labelled_images import make_labelled_pixels

IMAGES = [make_labelled_pixels(seed, pneumonia=seed % 2) for seed in range(7)]
INTENSITIES = np.asarray(Image.fromarray(IMAGES[0]).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)) / 255
SYMBOLIC_SHAPE = ("batch", "channels", "height", "width")


@pytest.fixture
def load_classifier(tmp_path):
    def save_and_load(graph_options, **keys):
        path = save_classifier(tmp_path / "classifier.onnx", **graph_options)
        recipe = read_recipe(write_classifier_recipe(tmp_path / "site.toml", "siglip", **keys))
        return load_onnx_classifier(recipe.scorer, path, IMAGES)

    return save_and_load


def get_probabilities(classifier):
    logits = convert_to_logits(classifier.sample_outputs[0], classifier.signature)
    return dict(zip(classifier.signature.output_indices, apply_sigmoid(logits), strict=True))


@pytest.mark.parametrize(
    ("graph_options", "keys", "expected_input"),
    [
        ({}, {}, INTENSITIES),
        ({}, {"range": [-1024, 1024]}, 2048 * INTENSITIES - 1024),
        ({}, {"range": [1, 0]}, 1 - INTENSITIES),
        ({}, {"range": None, "mean": 0.5, "std": 0.25}, 4 * INTENSITIES - 2),
        (
            {"shape": (1, 3, 32, 32)},
            {"range": None, "mean": [0, 0, 0.3], "std": [1, 0.5, 0.1]},
            13 / 3 * INTENSITIES - 1,
        ),
        ({"shape": ("batch", 32, 32, 3)}, {}, INTENSITIES),
        ({"shape": SYMBOLIC_SHAPE}, {"input_size": 32, "channels": 3}, INTENSITIES),
        ({"save_as_external_data": True, "location": "weights.bin"}, {}, INTENSITIES),
    ],
)
def test_graph_receives_image_as_recipe_specifies(load_classifier, graph_options, keys, expected_input):
    classifier = load_classifier(graph_options, **keys)

    assert classifier.sample_outputs[0] == pytest.approx(compute_expected_logits(expected_input), rel=1e-4)


def test_image_is_resized_as_in_training(load_classifier):
    signature = load_classifier({}, resampling="bicubic").signature.model_copy(update={"input_size": (224, 224)})
    pixels = np.random.default_rng(0).integers(256, size=(245, 231), dtype=np.uint8)

    expected = resize_to_batch(pixels, 224, Image.Resampling.BICUBIC) / 255
    assert np.allclose(preprocess_image(pixels, signature)[0], expected)


def test_input_size_is_height_then_width(load_classifier):
    signature = load_classifier({"shape": (1, 1, "height", "width")}, input_size=[16, 64]).signature

    assert preprocess_image(IMAGES[0], signature).shape == (1, 1, 16, 64)


@pytest.mark.parametrize(("activation", "outputs"), [(None, "logits"), ("Sigmoid", "probabilities")])
def test_sigmoid_is_applied_once_and_unknown_label_is_ignored(load_classifier, activation, outputs, caplog):
    classifier = load_classifier({"activation": activation}, outputs=outputs)

    effusion, _, pneumonia = apply_sigmoid(compute_expected_logits(INTENSITIES))
    assert get_probabilities(classifier) == pytest.approx({"Pleural Effusion": effusion, "Pneumonia": pneumonia}, 1e-4)
    assert "are ignored: Hernia" in caplog.text


@pytest.mark.parametrize(("activation", "outputs"), [(None, "logits"), ("Softmax", "probabilities")])
def test_softmax_labels_of_one_observation_are_summed(load_classifier, activation, outputs):
    observations = {"bacterial": "Pneumonia", "viral": "pneumonia"}
    keys = {"labels": ["bacterial", "NORMAL", "viral"], "observations": observations, "activation": "softmax"}

    classifier = load_classifier({"activation": activation}, outputs=outputs, **keys)

    odds = np.exp(compute_expected_logits(INTENSITIES))
    normal = odds[1] / odds.sum()
    assert get_probabilities(classifier) == pytest.approx({"No Finding": normal, "Pneumonia": 1 - normal}, rel=1e-4)


def test_sigmoid_labels_of_one_observation_give_largest(load_classifier):
    classifier = load_classifier({}, labels=["Mass", "Nodule", "Pneumonia"])

    expected = apply_sigmoid(compute_expected_logits(INTENSITIES)[:2].max())
    assert get_probabilities(classifier)["Lung Lesion"] == pytest.approx(expected, rel=1e-4)


def test_label_mapped_to_empty_name_is_dropped(load_classifier):
    assert list(get_probabilities(load_classifier({}, observations={"Effusion": ""}))) == ["Pneumonia"]


@pytest.mark.parametrize(
    ("graph_options", "keys", "message"),
    [
        ({"activation": "Sigmoid"}, {}, "does not give logits"),
        ({"activation": "HardSigmoid"}, {}, "does not give logits"),
        ({}, {"outputs": "probabilities"}, "does not give sigmoid probabilities"),
        ({"activation": "Sigmoid"}, {"outputs": "probabilities", "activation": "softmax"}, "not give softmax"),
        ({"activation": "Log"}, {}, "not finite"),
        ({"activation": "Sign"}, {"range": [100, 101]}, "same for every sample image"),
        ({}, {"labels": ["Pneumonia"]}, r"shape \[1, 3\], and `labels` has 1"),
        ({}, {"labels": ["a", "b", "Pnuemonia"]}, "No label means Pneumonia"),
        ({}, {"labels": ["Pneumonia"] * 3, "activation": "softmax"}, "at least one label must not"),
        ({}, {"observations": {"Efusion": "Edema"}}, "not in `labels`"),
        ({}, {"observations": {"Hernia": "Edma"}}, "maps 'Hernia' to 'Edma'"),
        ({}, {"input_size": 64}, r"fails on an input of shape \[1, 1, 64, 64\]"),
        ({"shape": (8, 1, 32, 32)}, {}, "a batch of one image"),
        ({"shape": SYMBOLIC_SHAPE}, {}, "Set `input_size`"),
        ({}, {"range": None, "mean": [0, 0, 0], "std": 1}, "one for each channel"),
        ({}, {"output_name": "scores"}, r"outputs: \['output'\]"),
        ({}, {"feature_map_name": "absent"}, "`feature_map_name`"),
        ({}, {"feature_map_name": "row"}, "must be a square grid"),
        ({}, {"range": None}, "either `range`"),
        ({}, {"mean": 0.5, "std": 0.5}, "either `range`"),
        ({}, {"range": [1, 1]}, "two different values"),
        ({}, {"range": None, "mean": 0.5, "std": 0}, "scorer.std"),
        ({}, {"outputs": None}, "scorer.outputs: Field required"),
        ({}, {"report_prompts": "own.csv"}, "scorer.report_prompts: Extra inputs"),
        ({}, {"gate": False}, "scorer.gate: Extra inputs"),
        ({}, {"adapter": "owner/adapter"}, "scorer.adapter"),
    ],
)
def test_recipe_that_contradicts_graph_is_rejected(load_classifier, graph_options, keys, message):
    with pytest.raises(ExportError, match=message):
        load_classifier(graph_options, **keys)


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", onnx.ModelProto(ir_version=7).SerializeToString()]
)
def test_file_that_is_not_a_graph_is_rejected(tmp_path, content):
    (tmp_path / "classifier.onnx").write_bytes(content)
    recipe = read_recipe(write_classifier_recipe(tmp_path / "site.toml", "siglip"))

    with pytest.raises(ExportError, match="cannot be loaded as an ONNX graph"):
        load_onnx_classifier(recipe.scorer, tmp_path / "classifier.onnx", IMAGES)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1.5, -0.1])
def test_invalid_probability_gives_no_logit(load_classifier, value):
    signature = load_classifier({"activation": "Sigmoid"}, outputs="probabilities").signature

    assert np.isnan(convert_to_logits(np.array([0.5, 0.5, value]), signature)).all()


def test_classifier_inherits_only_pixel_filter_and_drafter(tmp_path):
    recipe, parent = read_recipe(write_classifier_recipe(tmp_path / "site.toml", "starter")), read_recipe("starter")

    assert (recipe.pixel_filter, recipe.drafter) == (parent.scorer, parent.drafter)
    assert (recipe.caveat, recipe.scorer.fit, recipe.scorer.licence) == (None, None, "Not stated")


def test_classifier_without_pixel_filter_is_rejected(tmp_path):
    path = tmp_path / "site.toml"
    write_classifier_recipe(path, "starter")
    path.write_text(path.read_text().replace('extends = "starter"', 'drafter.source = "owner/drafter"'))

    with pytest.raises(ExportError, match="needs another model's pixel filter"):
        read_recipe(str(path))
