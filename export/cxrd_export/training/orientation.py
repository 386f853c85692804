"""Train the network of `cxrd_models.films.orientation_model` on upright frontal chest films.

    python -m cxrd_export.training.orientation OUTPUT.npz TABLE.csv [TABLE.csv:SOURCE ...]

A table has `file` and `patient_id` columns. With `:SOURCE`, only its rows with that `source` are used. The shipped
weights were trained on ChestX-ray14 (Wang et al. 2017, NIH Clinical Center; in part by way of the RSNA Pneumonia
Detection Challenge and the COVID-19 Radiography Database) and on Kermany et al. (2018), in about 3 CPU minutes.

No labels are needed. Rotations and flips are applied here. A landmark is learned as the point that stays on the same
anatomy in two random views of a film, and lies on average at its default position in `Landmarks`.
"""

import csv
import logging
import sys
import zlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from cxrd_models.films.geometry import Landmarks
from cxrd_models.films.orientation_model import CONVOLUTION_STRIDES, THUMBNAIL_SIDE, standardise_thumbnails

log = logging.getLogger(__name__)

_SOURCE_SIDE = 64
_POSITIONS = (2 * torch.arange(THUMBNAIL_SIDE) + 1) / THUMBNAIL_SIDE - 1  # of the pixel centres
_STEP_COUNT = 3600
_FILMS_PER_STEP = 32
_PEAK_LEARNING_RATE = 6e-3
_HELD_OUT_PATIENT_DIVISOR = 10  # One patient in this many is left out, for choosing the decision thresholds.
_CONSISTENCY_WEIGHT = 6.0
_PRIOR_WEIGHT = 2.0


def is_held_out(patient_id: str) -> bool:
    return zlib.crc32(patient_id.encode()) % _HELD_OUT_PATIENT_DIVISOR == 0


def load_films(table_arguments: Sequence[str]) -> Tensor:
    """Return the training films of each `PATH` or `PATH:SOURCE`, as bytes of shape (films, 1, side, side)."""
    thumbnails = []
    for argument in table_arguments:
        table_name, _, source = argument.partition(":")
        with Path(table_name).open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if not source or row["source"] == source]
        for row in rows:
            if not is_held_out(row["patient_id"]):
                with Image.open(Path(table_name).parent / row["file"]) as image:
                    image.draft("L", (_SOURCE_SIDE, _SOURCE_SIDE))
                    thumbnails.append(np.asarray(image.convert("L").resize((_SOURCE_SIDE, _SOURCE_SIDE))))
    return torch.from_numpy(np.stack(thumbnails)).unsqueeze(1)


def build_network() -> nn.Sequential:
    first_stride, second_stride = CONVOLUTION_STRIDES
    return nn.Sequential(
        *(nn.Conv2d(1, 24, 8, first_stride, bias=False), nn.BatchNorm2d(24), nn.ReLU(inplace=True)),
        *(nn.Conv2d(24, 48, 3, second_stride, bias=False), nn.BatchNorm2d(48), nn.ReLU(inplace=True)),
        nn.Flatten(),
        *(nn.Linear(48 * 5 * 5, 160, bias=False), nn.BatchNorm1d(160), nn.ReLU(inplace=True)),
        *(nn.Linear(160, 96, bias=False), nn.BatchNorm1d(96), nn.ReLU(inplace=True)),
        nn.Linear(96, 5),
    )


def train_network(films: Tensor, step_count: int = _STEP_COUNT) -> nn.Sequential:
    torch.manual_seed(0)
    network = build_network()
    for parameter in network[-1].parameters():
        nn.init.zeros_(parameter)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_LEARNING_RATE, step_count, pct_start=0.1)
    for step in range(step_count):
        losses = _compute_losses(network, films[torch.randint(len(films), (_FILMS_PER_STEP,))] / 255)
        optimizer.zero_grad()
        losses.sum().backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            log.info("Step %d. Upright, mirrored, consistency and prior losses: %s", step, losses.detach().numpy())
    return network.eval()


def list_weights(network: nn.Sequential) -> list[NDArray[np.float16]]:
    """Return each layer's kernel and bias in the layout of `run_network`, with batch normalisation folded in."""
    modules: list[Any] = list(network)
    layers: list[Any] = []
    for layer, next_layer in pairwise(modules):
        if isinstance(layer, nn.Conv2d):
            layers.append(nn.utils.fuse_conv_bn_eval(layer, next_layer))
        elif isinstance(layer, nn.Linear):
            layers.append(nn.utils.fuse_linear_bn_eval(layer, next_layer))
    tensors = [tensor for layer in (*layers, modules[-1]) for tensor in (layer.weight.movedim(0, -1), layer.bias)]
    return [tensor.detach().half().numpy() for tensor in tensors]


def _compute_losses(network: nn.Sequential, films: Tensor) -> Tensor:
    """Give the network two upright views of each film, one rotated view, and some images that are not frontals."""
    film_count = len(films)
    transforms = _draw_transforms(3 * film_count, scale_range=(0.72, 1.25), max_shift=0.24)
    first, second, third = _warp_images(films.repeat(3, 1, 1, 1), transforms).chunk(3)
    # A half turn is the hardest to recognise, so it gets half of the rotated views.
    rotated = [part.rot90(turns, (2, 3)) for part, turns in zip(third.chunk(4), (1, 2, 2, 3), strict=True)]
    images = _augment_intensities(torch.cat([first, second, *rotated, _draw_non_frontals(films[: film_count // 4])]))
    outputs = network(torch.from_numpy(standardise_thumbnails(images.numpy())))

    upright_count = 2 * film_count
    is_upright = torch.arange(len(outputs)) < upright_count
    upright_outputs, transforms = outputs[:upright_count], transforms[:upright_count]
    is_mirrored = transforms[:, 0, 0] < 0
    landmarks = _map_landmarks_to_film(upright_outputs[:, 2:], transforms)
    first_landmarks, second_landmarks = landmarks.chunk(2)
    prior = (torch.tensor(Landmarks()) - 0.5).expand_as(landmarks)
    return torch.stack(
        [
            functional.binary_cross_entropy_with_logits(outputs[:, 0], is_upright.float()),
            functional.binary_cross_entropy_with_logits(upright_outputs[:, 1], is_mirrored.float()),
            _CONSISTENCY_WEIGHT * functional.smooth_l1_loss(first_landmarks, second_landmarks, beta=0.02),
            _PRIOR_WEIGHT * functional.smooth_l1_loss(landmarks, prior, beta=0.05),
        ]
    )


def _draw_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def _draw_transforms(count: int, scale_range: tuple[float, float], max_shift: float) -> Tensor:
    """Return affine maps from a view to its film, in coordinates from -1 to 1. Half of them flip left and right."""
    scales = _draw_uniform(*scale_range, count, 1, 1) * _draw_uniform(0.85, 1.15, count, 1, 2)
    scales[:, 0, 0] *= torch.randint(2, (count,)) * 2 - 1
    angles = torch.randn(count) * 0.08
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=1).view(count, 2, 2)
    return torch.cat([rotations * scales, _draw_uniform(-max_shift, max_shift, count, 2, 1)], dim=2)


def _warp_images(images: Tensor, transforms: Tensor) -> Tensor:
    weights = transforms[..., np.newaxis, np.newaxis]
    grid = weights[:, :, 0] * _POSITIONS + (weights[:, :, 1] * _POSITIONS.unsqueeze(1) + weights[:, :, 2])
    views = functional.grid_sample(images, grid.movedim(1, -1), padding_mode="border", align_corners=False)
    # Some views get collimation that is tilted, which cropping would not remove.
    limits = _draw_uniform(0.75, 2.0, len(images), 1, 1, 1)
    is_collimated = torch.maximum(*grid.abs().chunk(2, dim=1)) > limits
    return torch.where(is_collimated, _draw_uniform(-1, 1.3, len(images), 1, 1, 1).clamp(0, 1), views)


def _map_landmarks_to_film(offsets: Tensor, transforms: Tensor) -> Tensor:
    """Convert the landmarks' offsets from the centre of each view to offsets from the centre of its film."""
    midline, apex, base = offsets.unbind(dim=1)
    rows = torch.stack([(apex + base) / 2, apex, base], dim=1)
    points = torch.stack([midline.unsqueeze(1).expand_as(rows), rows, torch.full_like(rows, 0.5)], dim=1)
    film_points = transforms @ points
    return torch.cat([film_points[:, 0, :1], film_points[:, 1, 1:]], dim=1)


def _draw_non_frontals(films: Tensor) -> Tensor:
    """Return an enlarged lateral part of each film, and as many smooth random patterns, in a random rotation."""
    transforms = _draw_transforms(len(films), scale_range=(0.3, 0.9), max_shift=0.4)
    transforms[:, :, 0] *= 0.5
    transforms[:, 0, 2] = transforms[:, 0, 2].sign() * _draw_uniform(0.35, 0.6, len(films))
    cell_counts = torch.randint(2, 10, (2,)).tolist()
    patterns = functional.interpolate(torch.rand(len(films), 1, *cell_counts), THUMBNAIL_SIDE, mode="bicubic")
    return torch.cat([_warp_images(films, transforms), patterns]).rot90(int(torch.randint(4, ())), (2, 3))


def _augment_intensities(images: Tensor) -> Tensor:
    """Apply a tone curve, shading, a label, noise and, to one image in six, inversion."""
    count = len(images)
    images = (images.clamp(1e-3, 1).log() * _draw_uniform(-0.8, 0.8, count, 1, 1, 1).exp()).exp()
    images = (images * _draw_uniform(1, 1.25, count, 1, 1, 1)).clamp(max=1)
    slopes = torch.randn(2, count, 1, 1, 1) * 0.05
    images += slopes[0] * _POSITIONS + slopes[1] * _POSITIONS.unsqueeze(1)
    half_sizes = _draw_uniform(-0.1, 0.3, 2, count, 1, 1, 1)
    in_columns, in_rows = (_POSITIONS - _draw_uniform(-1, 1, 2, count, 1, 1, 1)).abs() < half_sizes
    images = torch.where(in_columns & in_rows.mT, _draw_uniform(0, 1.2, count, 1, 1, 1), images)
    images += torch.randn(THUMBNAIL_SIDE, THUMBNAIL_SIDE) * _draw_uniform(0, 0.02, count, 1, 1, 1)
    return images * torch.where(torch.rand(count, 1, 1, 1) < 1 / 6, -1, 1)


def main(output_filename: str, *table_arguments: str) -> None:
    logging.basicConfig(level=logging.INFO)
    torch.set_num_threads(1)  # The result depends on the number of threads.
    np.savez(output_filename, *list_weights(train_network(load_films(table_arguments))))


if __name__ == "__main__":
    main(*sys.argv[1:])
