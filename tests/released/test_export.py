"""Released names of recipes, of a bundle's files and graphs, and of the parameters that adapters refer to."""

import json
import re

import numpy as np
import onnx
import pytest
import torch

from cxrd_export.loaders.medimageinsight import MedImageInsight
from cxrd_export.recipe import read_recipe

RECIPE_WITH_ALL_KEYS = """
extends = "siglip"
name = "site"
caveat = "For tests."
private = true

[scorer]
source = "owner/scorer"
family = "medimageinsight"
adapter = "owner/scorer-adapter"
precision = "fp32"
sha256 = { "model.safetensors" = "00" }
published_embeddings = { pneumonia = [1, 2, 3, 4, 5, 6] }
views = "adaptive"
gate = false
report_prompts = "/site/prompts.jsonl"
fit = "/site/fit"
manufacturer = "Site"
licence = "MIT"

[drafter]
source = "owner/drafter"
adapter = false
precision = "auto"
sha256 = {}
corpus = "/site/corpus.jsonl"
lexicon = "/site/lexicon.toml"
manufacturer = "Site"
licence = "MIT"

[drafter.method]
prompt = "mid-m"
description = "percentages"
shots = 1
text = false
image = false
candidates = 4
prompt_tokens = 512
max_new_tokens = 32
"""
FILE_NAMES_BY_DIRECTORY = {
    ".": "manifest.json",
    "scorer": "image_encoder.onnx image_encoder.weights text_encoder.onnx text_encoder.weights tokenizer.json gate.npz "
    "known_answers.npz prompt_vectors.npz report_prompts.jsonl saturation.onnx saturation.weights",
    "scorer/fit": "patients.json rules.json samples.npy",
    "drafter": "encoder.onnx encoder.weights decoder.onnx decoder.weights tokenizer.json known_answers.npz "
    "corpus.jsonl corpus_index.npz lexicon.toml wording.toml saturation.onnx saturation.weights",
}
MEDIMAGEINSIGHT_CONFIG = {
    "IMAGE_ENCODER": {
        "SPEC": {
            "DEPTHS": [1],
            "DIM_EMBED": [8],
            "NUM_HEADS": [2],
            "NUM_GROUPS": [2],
            "PATCH_SIZE": [7],
            "PATCH_STRIDE": [4],
            "PATCH_PADDING": [3],
            "PATCH_PRENORM": [False],
            "WINDOW_SIZE": 12,
        }
    },
    "LANG_ENCODER": {"WIDTH": 8, "LAYERS": 1, "HEADS": 2, "CONTEXT_LENGTH": 8},
    "UNICL_MODEL": {"DIM_PROJECTION": 8},
}


@pytest.mark.parametrize("name", ["starter", "siglip", "medimageinsight", "medimageinsight-xl", "medsiglip"])
def test_built_in_recipe_name_is_stable(name):
    assert read_recipe(name).name == name


def test_recipe_accepts_all_released_keys(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE_WITH_ALL_KEYS)

    recipe = read_recipe(str(tmp_path / "recipe.toml"))  # an unknown key raises

    assert (recipe.name, recipe.scorer.family, recipe.drafter.adapter) == ("site", "medimageinsight", None)


def test_export_writes_released_file_names(tiny_bundle):
    actual = {path for path in tiny_bundle.rglob("*") if path.is_file()}

    assert actual == {
        tiny_bundle / directory / name for directory, names in FILE_NAMES_BY_DIRECTORY.items() for name in names.split()
    }


@pytest.mark.parametrize(
    ("graph_path", "input_names", "output_names"),
    [
        ("scorer/image_encoder.onnx", "pictures", "embeddings patch_features"),
        ("scorer/text_encoder.onnx", "input_ids", "embeddings"),
        ("scorer/saturation.onnx", "zero", "ones"),
        ("drafter/encoder.onnx", "tokens places chunks padding", "prompt_keys0 prompt_values0"),
        (
            "drafter/decoder.onnx",
            "tokens places chunks padding keys0 values0 prompt_keys0 prompt_values0",
            "keys0:updated values0:updated logits best total",
        ),
    ],
)
def test_export_writes_released_graph_inputs_and_outputs(tiny_bundle, graph_path, input_names, output_names):
    graph = onnx.load(tiny_bundle / graph_path, load_external_data=False).graph

    assert [value.name for value in graph.input] == input_names.split()
    assert [value.name for value in graph.output] == output_names.split()


@pytest.mark.parametrize(
    ("archive_path", "array_names"),
    [
        ("scorer/gate.npz", "directions margin polarity reasons"),
        ("scorer/known_answers.npz", "embeddings pictures"),
        ("scorer/prompt_vectors.npz", "labels reports templates"),
        ("drafter/known_answers.npz", "answer probabilities prompt"),
        ("drafter/corpus_index.npz", "data indices indptr offsets terms"),
    ],
)
def test_export_writes_released_array_names(tiny_bundle, archive_path, array_names):
    with np.load(tiny_bundle / archive_path) as archive:
        assert sorted(archive) == array_names.split()


def test_export_writes_released_manifest_keys(tiny_bundle):
    manifest = json.loads((tiny_bundle / "manifest.json").read_text())

    assert " ".join(manifest) == "bundle_id format_version name caveat private device scorer drafter recipe files"
    assert " ".join(manifest["scorer"]) == (
        "source precision image_parity text_parity image_size resampling logit_scale weights_digest templates views"
    )
    assert " ".join(manifest["drafter"]) == "source precision parity start_token end_token method"
    assert " ".join(manifest["drafter"]["source"]) == "name manufacturer licence"
    assert " ".join(manifest["drafter"]["parity"]) == "measure value limit device"


@pytest.mark.slow
def test_medimageinsight_keeps_parameter_names_for_adapters():
    with torch.device("meta"):
        model = MedImageInsight(MEDIMAGEINSIGHT_CONFIG, 16)
    expected = {
        "image_encoder.convs.0.conv",
        "image_encoder.convs.0.norm",
        "image_norm",
        "image_projection",
        "lang_encoder.embeddings.token_embedding",
        "lang_encoder.embeddings.position_embedding",
        "lang_encoder.final_layer_norm",
        "lang_projection",
        "logit_scale",
    }
    for block, attention in (("spatial_block", "window_attn"), ("channel_block", "channel_attn")):
        layers = ["conv1", "norm1", f"{attention}.qkv", f"{attention}.proj", "conv2", "norm2", "ffn.fc1", "ffn.fc2"]
        expected |= {f"image_encoder.blocks.0.0.{block}.{layer}" for layer in layers}
    text_layers = ["layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2"]
    text_layers += [f"self_attn.{projection}_proj" for projection in ("q", "k", "v", "out")]
    expected |= {f"lang_encoder.encoder.layers.0.{layer}" for layer in text_layers}

    assert {re.sub(r"\.(weight|bias)$", "", name) for name in model.state_dict()} == expected
