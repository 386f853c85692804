"""The starter's image tower: a convolutional backbone whose output is projected into a text encoder's space."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import interpolate

from cxrd_export.loaders.chest_backbone import MobileNetBackbone

IMAGE_SIZE = 192
PATCH_SIZE = 16
PIXEL_MEAN = 0.5
PIXEL_STD = 0.25
LOGIT_SCALE = 100.0
PATCH_FEATURE_SIZE = 64


class ChestNetwork(nn.Module):
    """Maps normalised grayscale pixels to unnormalised embeddings, and to patch features on a square grid."""

    def __init__(self, embedding_size: int) -> None:
        super().__init__()
        self.backbone = MobileNetBackbone()
        fine_width, coarse_width = self.backbone.widths
        self.reduce_fine = nn.Conv2d(fine_width, PATCH_FEATURE_SIZE, 1)
        self.reduce_coarse = nn.Conv2d(coarse_width, PATCH_FEATURE_SIZE, 1)
        self.merge = nn.Sequential(
            nn.Conv2d(PATCH_FEATURE_SIZE, PATCH_FEATURE_SIZE, 3, padding=1, bias=False),
            nn.BatchNorm2d(PATCH_FEATURE_SIZE),
            nn.ReLU(),
        )
        self.projection = nn.Linear(coarse_width + 2 * PATCH_FEATURE_SIZE, embedding_size)

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        fine, coarse = self.backbone(pixel_values)
        context = interpolate(self.reduce_coarse(coarse), scale_factor=2, mode="bilinear")
        patch_features = self.merge(self.reduce_fine(fine) + context)
        # The maximum keeps a small opacity from being averaged away.
        pooled = torch.cat([coarse.mean((2, 3)), patch_features.mean((2, 3)), patch_features.amax((2, 3))], dim=1)
        return self.projection(pooled), patch_features


def save_weights(network: nn.Module, path: Path) -> None:
    """Write the weights with each convolution in fp16, which halves the file. They are run in fp32."""
    tensors = {name: tensor.half() if tensor.ndim == 4 else tensor for name, tensor in network.state_dict().items()}
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)
