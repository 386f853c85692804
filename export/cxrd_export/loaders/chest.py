"""Load the starter's model: the project's image tower, with the sentence encoder whose space it projects into."""

import math
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import BertModel

from cxrd_export.loaders import chest_network
from cxrd_export.loaders.chest_network import ChestNetwork
from cxrd_export.loaders.keys import require_matching_keys
from cxrd_export.loaders.pretrained import load_pretrained
from cxrd_export.loaders.towers import DualEncoder, ImageOutputs
from cxrd_models.errors import ExportError

FILES = ("config.json", "tokenizer.json", "model.safetensors")
_MAX_TEXT_TOKENS = 128


class ChestModel(nn.Module):
    def __init__(self, text_model: Any) -> None:
        super().__init__()
        self.text_model = text_model
        self.image_model = ChestNetwork(text_model.config.hidden_size)
        self.logit_scale = torch.tensor(math.log(chest_network.LOGIT_SCALE))

    def get_image_outputs(self, pixel_values: Tensor) -> ImageOutputs:
        features, feature_maps = self.image_model(pixel_values)
        return ImageOutputs(features, feature_maps.flatten(2).transpose(1, 2))

    def get_text_features(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the sum of the tokens' states, which has the direction of the sentence encoder's mean pooling."""
        hidden_states: Tensor = self.text_model(input_ids, attention_mask).last_hidden_state
        return (hidden_states * attention_mask.unsqueeze(2)).sum(dim=1)


def load_chest_model(text_directory: Path, image_tower_path: Path) -> DualEncoder:
    model = ChestModel(load_pretrained(BertModel, text_directory))
    try:
        load_result = model.image_model.load_state_dict(load_file(image_tower_path), strict=False)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise ExportError(
            f"{image_tower_path} cannot be loaded: {str(error)[:300]} Correct the recipe's `image_tower`."
        ) from error
    require_matching_keys(f"The weights in {image_tower_path}", load_result.missing_keys, load_result.unexpected_keys)
    tokenizer = Tokenizer.from_file(str(text_directory / "tokenizer.json"))
    tokenizer.enable_truncation(_MAX_TEXT_TOKENS)
    tokenizer.no_padding()  # most prompts have a tenth of that length
    return DualEncoder(
        model=model.eval().requires_grad_(False),
        get_image_outputs=model.get_image_outputs,
        get_text_features=model.get_text_features,
        add_image_tower=None,
        tokenizer=tokenizer,
        embedding_size=model.image_model.projection.out_features,
        patch_shape=((chest_network.IMAGE_SIZE // chest_network.PATCH_SIZE) ** 2, chest_network.PATCH_FEATURE_SIZE),
        image_size=chest_network.IMAGE_SIZE,
        resampling=Image.Resampling.BICUBIC,
        mean=[chest_network.PIXEL_MEAN],
        std=[chest_network.PIXEL_STD],
        lora_target_pattern=r"image_model\.(backbone\.blocks\.[345]\.\d\.conv_pwl?|projection)",
        is_trained_on_filter_prompts=True,
    )
