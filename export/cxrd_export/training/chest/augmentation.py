"""Random changes to a batch of films, computed on the training device. Values are from 0 to 1."""

import math
import string
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, conv2d, conv_transpose2d, grid_sample, interpolate

from cxrd_export.loaders.chest_network import IMAGE_SIZE, PATCH_SIZE

_TEXT_OVERLAY_COUNT = 512
_TONE_SEGMENT_COUNT = 6
_TONE_LEVEL_COUNT = 1024
_STRETCH_QUANTILE = 0.0075  # as in `normalise_contrast`


class Augmenter:
    """Varies what differs between modalities, and what tells the public collections' classes apart by accident."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        rng = np.random.default_rng(0)
        overlays = np.stack([_draw_text_overlay(rng) for _ in range(_TEXT_OVERLAY_COUNT)])
        self._text_overlays = torch.from_numpy(overlays)[:, None].to(device) / 255
        frequencies = torch.arange(8.0, device=device)
        basis = torch.cos((frequencies + 0.5) * frequencies[:, None] * math.pi / 8) / 2
        basis[0] /= math.sqrt(2)
        self._dct_filters = torch.einsum("uy,vx->uvyx", basis, basis).reshape(64, 1, 8, 8)
        self._quantisation_steps = ((frequencies[:, None] + frequencies) * 7 + 10).view(1, 64, 1, 1) / 255

    def augment_batch(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the changed `images`, and `masks` moved with them and reduced to the patch grid."""
        count = len(images)
        grid = affine_grid(self._sample_transforms(count), list(images.shape), align_corners=False)
        masks = grid_sample(masks, grid[:, 2::4, 2::4], align_corners=False)
        images = grid_sample(images, grid, padding_mode="border", align_corners=False)
        images = self._apply_to_some(self._reduce_resolution, images, 0.3)
        images = self._apply_to_some(self._change_sharpness, images, 0.8)
        images = self._change_tone(images.clamp(0, 1))
        is_outside = torch.maximum(*grid.abs().unbind(-1))[:, None] > 1
        border_shades = self._sample(count, 0, 1) * self._choose(count, 0.3)
        images = torch.where(is_outside & self._choose(count, 0.8), border_shades, images)
        images = self._apply_to_some(self._add_noise, images, 0.4)
        images = self._apply_to_some(_stretch_contrast, images, 0.8)
        images = self._apply_to_some(self._overlay_text, images, 0.25)
        images = self._apply_to_some(self._compress, images, 0.3)
        return images.clamp(0, 1), avg_pool2d(masks, PATCH_SIZE // 4)

    def _apply_to_some(self, change: Callable[[Tensor], Tensor], images: Tensor, fraction: float) -> Tensor:
        indices = torch.randperm(len(images), device=self._device)[: math.ceil(fraction * len(images))]
        return images.index_copy_(0, indices, change(images[indices]))

    def _sample(self, count: int, low: float, high: float) -> Tensor:
        return torch.empty(count, 1, 1, 1, device=self._device).uniform_(low, high)

    def _choose(self, count: int, probability: float) -> Tensor:
        return self._sample(count, 0, 1) < probability

    def _sample_transforms(self, count: int) -> Tensor:
        field, aspect = self._sample(count, -0.2, 0.16).exp(), self._sample(count, -0.09, 0.09).exp()
        width, height = field * aspect * torch.where(self._choose(count, 0.2), -1, 1), field / aspect
        angle = self._sample(count, -0.17, 0.17) * self._choose(count, 0.6)
        x_row = [width * angle.cos(), -height * angle.sin(), self._sample(count, -0.1, 0.1)]
        y_row = [width * angle.sin(), height * angle.cos(), self._sample(count, -0.1, 0.1)]
        return torch.cat([*x_row, *y_row], dim=1).view(count, 2, 3)

    def _reduce_resolution(self, images: Tensor) -> Tensor:
        size = images.shape[-1]
        reduced = interpolate(images, int(torch.randint(size * 3 // 4, size, ())), mode="bilinear", antialias=True)
        return interpolate(reduced, size, mode="bilinear")

    def _change_sharpness(self, images: Tensor) -> Tensor:
        count = len(images)
        fine_detail = images - avg_pool2d(images, 3, 1, 1, count_include_pad=False)
        coarse_detail = images - interpolate(avg_pool2d(images, 16), images.shape[-1], mode="bilinear")
        coarse_gain = self._sample(count, -0.25, 0.8) * self._choose(count, 0.6)
        return images + fine_detail * self._sample(count, -0.2, 1.8) + coarse_detail * coarse_gain

    def _change_tone(self, images: Tensor) -> Tensor:
        """Apply a random gamma and a random piecewise linear curve, through a lookup table."""
        count = len(images)
        slopes = (torch.randn(count, _TONE_SEGMENT_COUNT, 1, 1, device=self._device) * 0.25).exp()
        starts = torch.arange(_TONE_SEGMENT_COUNT, device=self._device).view(1, -1, 1, 1)
        levels = torch.linspace(0, 1, _TONE_LEVEL_COUNT, device=self._device)
        positions = levels ** self._sample(count, -0.4, 0.4).exp() * _TONE_SEGMENT_COUNT
        tables = ((positions - starts).clamp(0, 1) * slopes).sum(1) / slopes.sum(1)
        level_indices = (images * (_TONE_LEVEL_COUNT - 1)).long()
        return tables.flatten(1).gather(1, level_indices.flatten(1)).view_as(images)

    def _add_noise(self, images: Tensor) -> Tensor:
        return images + torch.randn_like(images) * self._sample(len(images), 0, 0.025)

    def _overlay_text(self, images: Tensor) -> Tensor:
        count = len(images)
        overlays = self._text_overlays[torch.randint(_TEXT_OVERLAY_COUNT, (count,), device=self._device)]
        overlays = interpolate(overlays, images.shape[-1], mode="bilinear")
        return torch.lerp(images, self._choose(count, 0.8).float(), overlays)

    def _compress(self, images: Tensor) -> Tensor:
        """Quantise 8 x 8 blocks of DCT coefficients, as JPEG does."""
        steps = self._quantisation_steps * self._sample(len(images), 0.1, 1)
        coefficients = (conv2d(images, self._dct_filters, stride=8) / steps).round() * steps
        return conv_transpose2d(coefficients, self._dct_filters, stride=8)


def _stretch_contrast(images: Tensor) -> Tensor:
    levels = images[..., ::8, ::8].flatten(1).sort().values
    tail_index = round(_STRETCH_QUANTILE * levels.shape[1])
    black, white = levels[:, tail_index, None, None, None], levels[:, -1 - tail_index, None, None, None]
    return ((images - black) / (white - black).clamp_min(0.05)).clamp(0, 1)


def _draw_text_overlay(rng: np.random.Generator) -> np.typing.NDArray[np.uint8]:
    side = 2 * IMAGE_SIZE
    overlay = Image.new("L", (side, side))
    characters = list(string.ascii_uppercase + string.digits + "    :/")
    for _ in range(rng.integers(1, 6)):
        lines = ["".join(rng.choice(characters, rng.integers(1, 24))) for _ in range(rng.integers(1, 4))]
        left, top = rng.beta(0.5, 0.5, 2) * side * 0.92
        font = ImageFont.load_default(int(rng.integers(9, 36)))
        ImageDraw.Draw(overlay).multiline_text((left - side * 0.03, top), "\n".join(lines), 255, font)
    return np.asarray(overlay.reduce(2))
