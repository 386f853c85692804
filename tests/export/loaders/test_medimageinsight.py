"""The loader against reference outputs of the published implementation, at a small size with random weights."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file

from cxrd_export.adapters import merge_adapter
from cxrd_export.export import export_bundle, export_recipe
from cxrd_export.loaders.medimageinsight import WEIGHTS_FILE, MedImageInsight, convert_checkpoint, load_medimageinsight
from cxrd_export.recipe import read_recipe
from cxrd_export.synthetic_images import draw_chest_pair
from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import ExportError
from cxrd_models.scoring.encoders import ImageEncoder, TextEncoder
from tests.support.graphs import embed_with_pytorch
from tests.support.medimageinsight import build_full_size_config, get_tiny_weights_directory, read_published_shapes
from tests.support.weights import write_recipe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def weights_directory():
    return get_tiny_weights_directory()


@pytest.fixture(scope="module")
def expected(weights_directory):
    return json.loads((weights_directory / "expected.json").read_text())


@pytest.fixture(scope="module")
def export_scorer_in(weights_directory, tiny_bundle):
    """A function that exports MedImageInsight, with the tiny bundle's drafter, to `bundle` in a directory."""

    def export_scorer(work_directory, published_embeddings):
        recipe_path = work_directory / "recipe.toml"
        scorer_keys = {"family": "medimageinsight", "source": weights_directory, "precision": "fp32"}
        write_recipe(recipe_path, scorer_keys, {"source": "unused"})
        with recipe_path.open("a") as file:
            file.write("\n[scorer.published_embeddings]\n")
            for text, embedding in published_embeddings.items():
                file.write(f'"{text}" = {embedding[:3] + embedding[-3:]}\n')
        recipe = read_recipe(str(recipe_path))
        return export_recipe(recipe, work_directory / "bundle", "cpu", copy_drafter_from=Bundle(tiny_bundle))

    return export_scorer


@pytest.fixture(scope="module")
def bundle(export_scorer_in, expected, tmp_path_factory):
    return export_scorer_in(tmp_path_factory.mktemp("medimageinsight"), published_embeddings=expected["texts"])


def test_exported_image_encoder_matches_reference(bundle, weights_directory, expected):
    settings = bundle.manifest.scorer
    encoder = ImageEncoder(bundle.path / "scorer", "cpu", settings.image_size, settings.resampling)

    for filename, expected_embedding in expected["images"].items():
        image = np.asarray(Image.open(weights_directory / filename).convert("L"))
        assert abs(encoder.embed_image(image) - expected_embedding).max() < 1e-4


def test_exported_text_encoder_matches_reference_with_and_without_padding(bundle, expected):
    encoder, embedding_by_text = TextEncoder(bundle.path / "scorer"), expected["texts"]
    longest_text = max(embedding_by_text, key=len)

    assert abs(encoder.embed_texts(list(embedding_by_text)) - list(embedding_by_text.values())).max() < 1e-4
    assert abs(encoder.embed_texts([longest_text]) - embedding_by_text[longest_text]).max() < 1e-4


def test_tokenizer_normalises_typographic_apostrophe(weights_directory):
    tokenizer = load_medimageinsight(weights_directory).tokenizer

    assert tokenizer.encode("patient\N{RIGHT SINGLE QUOTATION MARK}s").ids[:5] == [49406, 6262, 568, 49407, 49407]


def test_published_keys_and_shapes_match_full_size_model():
    with torch.device("meta"):
        model = MedImageInsight(build_full_size_config(), vocabulary_size=49408)
        checkpoint = {key: torch.empty(shape) for key, shape in read_published_shapes().items()}

    shapes = {key: tensor.shape for key, tensor in convert_checkpoint(checkpoint).items()}

    assert shapes == {key: tensor.shape for key, tensor in model.state_dict().items()}
    assert sum(shape.numel() for shape in shapes.values()) == 615_996_417


def test_export_rejects_weights_that_differ_from_published_embeddings(export_scorer_in, expected, tmp_path):
    with pytest.raises(ExportError, match="differs from `published_embeddings`"):
        export_scorer_in(tmp_path, published_embeddings={"chest Pneumonia": expected["texts"]["chest No Finding"]})


def test_built_in_recipe_rejects_files_with_other_digests(weights_directory, tmp_path):
    (tmp_path / "recipe.toml").write_text(f'extends = "medimageinsight"\n[scorer]\nsource = "{weights_directory}"')

    with pytest.raises(ExportError, match="does not match the recipe's `sha256`"):
        export_bundle(str(tmp_path / "recipe.toml"), tmp_path / "bundle")


@pytest.mark.parametrize(
    ("corrupt_tensors", "message"),
    [
        (lambda tensors: tensors.pop("image_encoder.norms.bias"), "1 missing"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "1 unexpected"),
        (lambda tensors: tensors.update(image_projection=torch.ones(2, 2)), "size mismatch"),
    ],
)
def test_loader_rejects_mismatched_keys_and_shapes(weights_directory, tmp_path, corrupt_tensors, message):
    copy_directory = shutil.copytree(weights_directory, tmp_path / "weights", copy_function=shutil.copyfile)
    weights_path = copy_directory / WEIGHTS_FILE
    tensors = load_file(weights_path)
    corrupt_tensors(tensors)
    weights_path.parent.chmod(0o755)
    save_file(tensors, weights_path)

    with pytest.raises(ExportError, match=message):
        load_medimageinsight(copy_directory)


def test_adapter_merges_into_image_tower(weights_directory, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=1, target_modules=["qkv"], init_lora_weights=False)
    get_peft_model(load_medimageinsight(weights_directory).model, config).save_pretrained(tmp_path / "lora")
    encoder = load_medimageinsight(weights_directory)
    embed_sample = partial(embed_with_pytorch, encoder, draw_chest_pair()[:1])
    base_embedding = embed_sample()

    merge_adapter(encoder.model, str(tmp_path / "lora"), tmp_path, embed_sample)

    assert abs(embed_sample() - base_embedding).max() > 0.01
