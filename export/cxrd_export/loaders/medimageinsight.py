"""MedImageInsight, built from transformers modules: Florence-2's DaViT, and CLIP's text layers with no causal mask."""

import re
from pathlib import Path
from typing import Any

import torch
import yaml
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import normalizers
from torch import Tensor, nn
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizerFast,
    Florence2VisionBackbone,
    Florence2VisionConfig,
)

from cxrd_export.graphs import davit
from cxrd_export.loaders.keys import require_matching_keys
from cxrd_export.loaders.towers import DualEncoder, ImageOutputs, set_fixed_length
from cxrd_models.errors import ExportError

CONFIG_FILE = "2024.09.27/config.yaml"
# The misspelling is the publisher's. Despite its suffix, the file is in safetensors format, and holds both towers.
WEIGHTS_FILE = "2024.09.27/vision_model/medimageinsigt-v1.0.0.pt"
VOCABULARY_FILE = "2024.09.27/language_model/clip_tokenizer_4.16.2/vocab.json"
MERGES_FILE = "2024.09.27/language_model/clip_tokenizer_4.16.2/merges.txt"
FILES = (CONFIG_FILE, WEIGHTS_FILE, VOCABULARY_FILE, MERGES_FILE)

# Substitutions from the published checkpoint's keys to those of `MedImageInsight`, applied in order.
_KEY_SUBSTITUTIONS = (
    (r"^image_encoder\.norms", "image_norm"),
    (r"(convs\.\d)\.proj", r"\1.conv"),
    (r"\.fn\.dw", ""),
    (r"(window|channel)_attn\.norm", "norm1"),
    (r"ffn\.norm", "norm2"),
    (r"\.fn(\.net)?\.", "."),
    (r"^lang_encoder\.token_embedding", "lang_encoder.embeddings.token_embedding"),
    (r"positional_embedding", "embeddings.position_embedding.weight"),
    (r"resblocks", "encoder.layers"),
    (r"\.attn\.", ".self_attn."),
    (r"ln_final", "final_layer_norm"),
    (r"ln_(\d)", r"layer_norm\1"),
    (r"c_fc", "fc1"),
    (r"c_proj", "fc2"),
)


class MedImageInsight(nn.Module):
    """The model. Users' adapters refer to its submodules and parameters by name, so those names must not change."""

    def __init__(self, config: dict[str, Any], vocabulary_size: int) -> None:
        super().__init__()
        image_config, text_config = config["IMAGE_ENCODER"]["SPEC"], config["LANG_ENCODER"]
        embedding_size = config["UNICL_MODEL"]["DIM_PROJECTION"]
        self.image_encoder = Florence2VisionBackbone(
            Florence2VisionConfig(
                depths=image_config["DEPTHS"],
                embed_dim=image_config["DIM_EMBED"],
                num_heads=image_config["NUM_HEADS"],
                num_groups=image_config["NUM_GROUPS"],
                patch_size=image_config["PATCH_SIZE"],
                patch_stride=image_config["PATCH_STRIDE"],
                patch_padding=image_config["PATCH_PADDING"],
                patch_prenorm=image_config["PATCH_PRENORM"],
                window_size=image_config["WINDOW_SIZE"],
                attn_implementation="eager",
            )
        )
        self.image_norm = nn.LayerNorm(image_config["DIM_EMBED"][-1])
        self.image_projection = nn.Parameter(torch.empty(image_config["DIM_EMBED"][-1], embedding_size))
        self.lang_encoder = CLIPTextModel(
            CLIPTextConfig(
                vocab_size=vocabulary_size,
                hidden_size=text_config["WIDTH"],
                intermediate_size=4 * text_config["WIDTH"],
                num_hidden_layers=text_config["LAYERS"],
                num_attention_heads=text_config["HEADS"],
                max_position_embeddings=text_config["CONTEXT_LENGTH"],
                layer_norm_eps=1e-12,
                attn_implementation="eager",
            )
        ).text_model
        self.lang_encoder.embeddings.position_ids = torch.arange(text_config["CONTEXT_LENGTH"], device="cpu")[None]
        self.lang_projection = nn.Parameter(torch.empty(text_config["WIDTH"], embedding_size))
        self.logit_scale = nn.Parameter(torch.empty(()))

    def get_image_features(self, pixel_values: Tensor) -> Tensor:
        return self.get_image_outputs(pixel_values).features

    def get_image_outputs(self, pixel_values: Tensor) -> ImageOutputs:
        patches = self.image_encoder(pixel_values).flatten(2).transpose(1, 2)
        return ImageOutputs(self.image_norm(patches.mean(dim=1)) @ self.image_projection, self.image_norm(patches))

    def get_text_features(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # The layers are called directly because CLIP's forward pass adds a causal mask.
        tower = self.lang_encoder
        additive_mask = (1 - attention_mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        hidden_states = tower.encoder(tower.embeddings(input_ids), attention_mask=additive_mask).last_hidden_state
        end_token_positions = input_ids.argmax(dim=1)  # the end token has the highest ID
        pooled: Tensor = tower.final_layer_norm(hidden_states[torch.arange(input_ids.shape[0]), end_token_positions])
        return pooled @ self.lang_projection


def load_medimageinsight(directory: Path) -> DualEncoder:
    config = yaml.safe_load((directory / CONFIG_FILE).read_bytes())
    tokenizer = CLIPTokenizerFast(str(directory / VOCABULARY_FILE), str(directory / MERGES_FILE)).backend_tokenizer
    # The training text was preprocessed with ftfy, which replaces typographic apostrophes with ASCII ones.
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"), tokenizer.normalizer]
    )
    set_fixed_length(tokenizer, config["LANG_ENCODER"]["CONTEXT_LENGTH"], "<|endoftext|>")
    with torch.device("meta"):
        model = MedImageInsight(config, tokenizer.get_vocab_size())
    weights_path = directory / WEIGHTS_FILE
    try:
        load_result = model.load_state_dict(convert_checkpoint(load_file(weights_path)), strict=False, assign=True)
    except (RuntimeError, SafetensorError) as error:
        raise ExportError(f"{weights_path} cannot be loaded: {str(error)[:300]} Download it again.") from error
    require_matching_keys(f"The weights in {directory}", load_result.missing_keys, load_result.unexpected_keys)
    model.float().eval().requires_grad_(False)
    image_size = config["IMAGE_ENCODER"]["IMAGE_SIZE"][0]
    grid_size = image_size
    for embedding in model.image_encoder.convs:
        grid_size = (grid_size + 2 * embedding.padding - embedding.patch_size) // embedding.stride + 1
    return DualEncoder(
        model=model,
        get_image_outputs=model.get_image_outputs,
        get_text_features=model.get_text_features,
        add_image_tower=lambda layers, pixels: davit.add_image_tower(layers, pixels, model, image_size),
        tokenizer=tokenizer,
        embedding_size=model.image_projection.shape[1],
        patch_shape=(grid_size**2, model.image_projection.shape[0]),
        image_size=image_size,
        resampling=Image.Resampling.BICUBIC,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        lora_target_pattern=r"image_encoder\.blocks\.(2\.[2-9]|3)\..*\.(qkv|fc1|fc2)",
    )


def convert_checkpoint(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename the published checkpoint's keys, and split its fused query, key and value projections."""
    state_dict = {}
    for key, tensor in checkpoint.items():
        for pattern, replacement in _KEY_SUBSTITUTIONS:
            key = re.sub(pattern, replacement, key)
        if "in_proj_" in key:
            for projection, rows in zip("qkv", tensor.chunk(3), strict=True):
                state_dict[key.replace("in_proj_", f"{projection}_proj.")] = rows.clone()
        else:
            state_dict[key] = tensor
    return state_dict
