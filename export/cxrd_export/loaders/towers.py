"""The interface between a vision-language model family and the exporter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from cxrd_export.graphs.image import ImageGraphSpec
from cxrd_models.scoring.encoders import tokenize_texts


class ImageOutputs(NamedTuple):
    features: Tensor  # [batch, embedding_size], unnormalised
    patch_features: Tensor  # [batch, positions, channels], on a square grid in row-major order


@dataclass(frozen=True)
class DualEncoder(ImageGraphSpec):
    """A loaded model with an image tower and a text tower. `add_image_tower` is `get_image_outputs` in ONNX."""

    model: Any  # has `logit_scale`; an adapter's keys are relative to it
    get_image_outputs: Callable[[Tensor], ImageOutputs]
    get_text_features: Callable[[Tensor, Tensor], Tensor]
    tokenizer: Tokenizer
    lora_target_pattern: str  # matches the modules that LoRA trains: the last two thirds of the image tower
    is_trained_on_filter_prompts: bool = False  # if so, the pixel filter needs no rules from example images

    def tokenize_texts(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        inputs = tokenize_texts(self.tokenizer, texts)
        return torch.from_numpy(inputs["input_ids"]), torch.from_numpy(inputs["attention_mask"])


def set_fixed_length(tokenizer: Tokenizer, length: int, pad_token: str) -> None:
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(pad_token), pad_token=pad_token)


class ImageTower(nn.Module):
    """Map grayscale images with values from 0 to 255 to unit-length embeddings."""

    def __init__(self, encoder: DualEncoder) -> None:
        super().__init__()
        self.model = encoder.model  # registers the parameters
        self.get_outputs = encoder.get_image_outputs
        self.mean = nn.Buffer(torch.tensor(encoder.mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(encoder.std).view(-1, 1, 1))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        embeddings, _ = self.compute_outputs(images)
        return embeddings

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image graph's outputs: the embeddings and the patch features."""
        features, patch_features = self.get_outputs((images.unsqueeze(1) / 255 - self.mean) / self.std)
        return nn.functional.normalize(features, dim=-1), patch_features


class TraceableImageTower(nn.Module):
    """Has the inputs and outputs of the image graph."""

    def __init__(self, encoder: DualEncoder) -> None:
        super().__init__()
        self.tower = ImageTower(encoder)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.tower.compute_outputs(images)


class TextTower(nn.Module):
    """Map padded tokens to unit-length embeddings."""

    def __init__(self, encoder: DualEncoder) -> None:
        super().__init__()
        self.model = encoder.model  # registers the parameters
        self.get_features = encoder.get_text_features
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return nn.functional.normalize(self.get_features(input_ids, attention_mask), dim=-1)
