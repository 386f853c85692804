import shutil

import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import SiglipModel, T5ForConditionalGeneration

from cxrd_export.adapters import merge_adapter
from cxrd_export.export import export_bundle
from cxrd_export.loaders.pretrained import load_t5
from cxrd_models.bundle.reader import Bundle
from cxrd_models.drafting.generator import Generator
from cxrd_models.errors import ExportError
from cxrd_models.scoring.encoders import ImageEncoder
from tests.support.graphs import predict_with_pytorch
from tests.support.weights import write_recipe

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
PROMPT = "clear lungs"


def save_random_adapter(model, adapter_directory, target_modules, **options):
    torch.manual_seed(1)
    config = LoraConfig(r=8, target_modules=target_modules, init_lora_weights=False, **options)
    peft_model = get_peft_model(model, config).eval().requires_grad_(False)
    peft_model.save_pretrained(adapter_directory)
    return peft_model


def merge_into_t5(tiny_weights, adapter_directory):
    model = load_t5(tiny_weights / "t5")
    merge_adapter(
        model, str(adapter_directory), adapter_directory, lambda: predict_with_pytorch(model, [3, 4, 5], [6, 7, 8])
    )


@pytest.fixture
def t5(tiny_weights):
    return T5ForConditionalGeneration.from_pretrained(tiny_weights / "t5")


def test_export_merges_adapters_and_stores_them_for_rebuild(tiny_weights, tiny_bundle, tmp_path, t5):
    siglip = SiglipModel.from_pretrained(tiny_weights / "siglip")
    adapted_siglip = save_random_adapter(siglip, tmp_path / "siglip-lora", ["q_proj", "v_proj"])
    adapted_t5 = save_random_adapter(t5, tmp_path / "t5-lora", ["q", "v", "wo"], task_type="SEQ_2_SEQ_LM")
    (tmp_path / "t5-lora").chmod(0o700)  # makes the bundle private, which a rebuild must record in the same way
    recipe = write_recipe(
        tmp_path / "adapted.toml",
        scorer={"source": tiny_weights / "siglip", "precision": "fp32", "adapter": "./siglip-lora"},
        drafter={"source": tiny_weights / "t5", "precision": "fp32", "adapter": "./t5-lora"},
    )

    bundle = export_bundle(recipe, tmp_path / "bundle")

    def embed_image(bundle_directory):
        return ImageEncoder(bundle_directory / "scorer", "cpu", 64, 3).embed_image(IMAGE)

    pixel_values = torch.from_numpy(IMAGE / np.float32(127.5) - 1).expand(1, 3, 64, 64)
    expected_embedding = torch.nn.functional.normalize(adapted_siglip.get_image_features(pixel_values))[0].numpy()
    assert abs(embed_image(bundle.path) - expected_embedding).max() < 1e-4
    assert abs(embed_image(tiny_bundle) - expected_embedding).max() > 0.02

    def predict_tokens(bundle_directory):
        return Generator(bundle_directory / "drafter", "cpu", 0, 1).compute_probabilities(PROMPT, tokens)

    tokens = Tokenizer.from_file(str(tiny_weights / "t5" / "tokenizer.json")).encode(PROMPT).ids
    expected_probabilities = predict_with_pytorch(adapted_t5, tokens, tokens)
    assert abs(predict_tokens(bundle.path) - expected_probabilities).max() < 1e-4
    assert abs(predict_tokens(tiny_bundle) - expected_probabilities).max() > 0.02

    assert bundle.provenance.scorer.name == "siglip + LoRA"
    assert bundle.manifest.private
    shutil.rmtree(tmp_path / "siglip-lora")
    shutil.rmtree(tmp_path / "t5-lora")
    moved_directory = bundle.path.rename(tmp_path / "moved")
    assert export_bundle(str(moved_directory), tmp_path / "rebuilt").provenance == Bundle(moved_directory).provenance


@pytest.mark.parametrize(
    ("corrupt_tensors", "message"),
    [
        (
            lambda tensors: {key.replace("base_model.model.", "model."): tensor for key, tensor in tensors.items()},
            "missing.*unexpected",
        ),
        (lambda tensors: dict(list(tensors.items())[1:]), "1 missing"),
        (lambda tensors: {**tensors, "base_model.model.other.lora_A.weight": torch.ones(1)}, "1 unexpected"),
        (lambda tensors: {key: torch.ones(3, 3) for key in tensors}, "cannot be loaded"),
        (lambda tensors: {key: tensor * 0 for key, tensor in tensors.items()}, "does not change the model's output"),
        (lambda tensors: {key: tensor * np.nan for key, tensor in tensors.items()}, "cannot be loaded"),
    ],
)
def test_merge_rejects_adapter_with_invalid_tensors(tiny_weights, tmp_path, t5, corrupt_tensors, message):
    save_random_adapter(t5, tmp_path, ["q", "v"])
    weights_path = tmp_path / "adapter_model.safetensors"
    save_file(corrupt_tensors(load_file(weights_path)), weights_path)

    with pytest.raises(ExportError, match=message):
        merge_into_t5(tiny_weights, tmp_path)


def test_export_rejects_drafter_adapter_for_scorer(tiny_weights, tmp_path, t5):
    save_random_adapter(t5, tmp_path / "t5-lora", ["q", "v"])
    recipe = write_recipe(
        tmp_path / "adapted.toml",
        scorer={"source": tiny_weights / "siglip", "adapter": "./t5-lora"},
        drafter={"source": tiny_weights / "t5"},
    )

    with pytest.raises(ExportError, match="cannot be loaded"):
        export_bundle(recipe, tmp_path / "bundle")


def test_merge_rejects_adapter_that_is_not_lora(tiny_weights, tmp_path, t5):
    get_peft_model(t5, IA3Config()).save_pretrained(tmp_path)

    with pytest.raises(ExportError, match="Only LoRA"):
        merge_into_t5(tiny_weights, tmp_path)
