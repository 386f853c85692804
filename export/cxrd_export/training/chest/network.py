"""The image tower as it is trained: from ImageNet weights, in the basis of the prompts, with a map of opacities."""

from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from cxrd_export.download import fetch_files
from cxrd_export.loaders.chest_network import PATCH_FEATURE_SIZE, PIXEL_MEAN, PIXEL_STD, ChestNetwork
from cxrd_export.training.chest.prompt_space import PromptSpace

_PRETRAINED_SOURCE = "timm/mobilenetv3_large_100.ra_in1k"
_WEIGHTS_FILENAME = "model.safetensors"
_FROZEN_STAGE_COUNT = 2  # they find edges and textures, and would take a third of the training time
_INITIAL_LOGIT = -3.0


class Prediction(NamedTuple):
    logits: Tensor  # those of `PromptSpace.directions`
    opacity_logits: Tensor  # on the patch grid


class TrainableNetwork(nn.Module):
    def __init__(self, space: PromptSpace, device: torch.device) -> None:
        super().__init__()
        self.network = ChestNetwork(space.basis.shape[1])
        self.opacity_head = nn.Conv2d(PATCH_FEATURE_SIZE, 1, 1)
        self._directions, self._basis, self._origin = (
            torch.tensor(array, dtype=torch.float32, device=device)
            for array in (space.directions, space.basis, space.origin)
        )
        nn.init.constant_(self.opacity_head.bias, _INITIAL_LOGIT)  # type: ignore[arg-type]
        nn.init.constant_(self.network.projection.bias[: len(space.directions)], _INITIAL_LOGIT)

        backbone = self.network.backbone
        weights = load_file(fetch_files(_PRETRAINED_SOURCE, [_WEIGHTS_FILENAME], {}).directory / _WEIGHTS_FILENAME)
        weights["conv_stem.weight"] = weights["conv_stem.weight"].sum(dim=1, keepdim=True)
        backbone.load_state_dict({name: weights[name] for name in backbone.state_dict()})
        for layer in (backbone.conv_stem, backbone.bn1, backbone.blocks[:_FROZEN_STAGE_COUNT]):
            layer.eval().requires_grad_(False)
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Prediction:
        pixel_values = ((images - PIXEL_MEAN) / PIXEL_STD).to(memory_format=torch.channels_last)
        coordinates, patch_features = self.network(pixel_values)
        embeddings = normalize(coordinates @ self._basis.T + self._origin, dim=1)
        return Prediction(embeddings @ self._directions.T, self.opacity_head(patch_features))

    @torch.no_grad()
    def build_image_tower(self) -> ChestNetwork:
        """Return the trained network with the change of basis folded into its projection."""
        projection = self.network.projection
        tower = ChestNetwork(len(self._origin))
        folded_projection = {
            "projection.weight": self._basis @ projection.weight,
            "projection.bias": self._basis @ projection.bias + self._origin,
        }
        tower.load_state_dict(self.network.state_dict() | folded_projection)
        return tower
