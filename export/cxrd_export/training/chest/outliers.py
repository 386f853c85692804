"""Images that the pixel filter must reject. No real ones may be trained on, so they are made from the frontal films."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from cxrd_export.loaders.chest_network import IMAGE_SIZE
from cxrd_export.synthetic_images import NON_RADIOGRAPH_GENERATORS, PixelArray
from cxrd_export.training.scorer.augmentation import simulate_lateral_view

_Generator = Callable[[PixelArray, np.random.Generator], PixelArray]
_Y, _X = np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j]


def make_outliers(films: PixelArray, count: int) -> tuple[PixelArray, list[str]]:
    """Return `count` images, and the filter's reason for rejecting each."""
    source_films = films[np.random.default_rng(0).integers(len(films), size=count)]
    with ProcessPoolExecutor() as pool:
        images, reasons = zip(*pool.map(_make_outlier, source_films, range(count), chunksize=64), strict=True)
    return np.stack(images), list(reasons)


def _make_outlier(film: PixelArray, seed: int) -> tuple[PixelArray, str]:
    rng = np.random.default_rng(seed)
    if rng.random() < 0.06:
        reason = str(rng.choice(list(NON_RADIOGRAPH_GENERATORS)))
        return _resize(NON_RADIOGRAPH_GENERATORS[reason](rng)), reason
    _, generate, reason = _GENERATORS[rng.choice(len(_GENERATORS), p=[fraction for fraction, _, _ in _GENERATORS])]
    image = _resize(generate(film, rng))
    if generate is not _turn_film and rng.random() < 0.25:
        image = np.rot90(image, int(rng.integers(1, 4)))
    return image, reason


def _resize(pixels: PixelArray) -> PixelArray:
    return np.asarray(Image.fromarray(pixels).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))


def _make_smooth_noise(rng: np.random.Generator, cell_count: int) -> NDArray[np.float32]:
    cells = Image.fromarray(rng.normal(size=(cell_count, cell_count)).astype(np.float32))
    return np.asarray(cells.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))


def _simulate_lateral(film: PixelArray, rng: np.random.Generator) -> PixelArray:
    return np.asarray(simulate_lateral_view(film, rng))


def _stretch_hemithorax(film: PixelArray, rng: np.random.Generator) -> PixelArray:
    """Return one lung with the spine at its edge, beside air, which is the layout of a lateral view."""
    film = film[:, :: rng.choice([-1, 1])]
    hemithorax = film[:, : round(IMAGE_SIZE * rng.uniform(0.48, 0.62))]
    margins = tuple(rng.integers(0, IMAGE_SIZE // 6, 2))
    return np.pad(hemithorax, ((0, 0), margins), "linear_ramp")[:, :: rng.choice([-1, 1])]


def _crop_part(film: PixelArray, rng: np.random.Generator) -> PixelArray:
    width, height = (rng.uniform([0.15, 0.15], [0.5, 0.6]) * IMAGE_SIZE).astype(int)
    left, top = rng.integers(IMAGE_SIZE - width), rng.integers(IMAGE_SIZE - height)
    part = film[top : top + height, left : left + width]
    return np.pad(part, ((0, 0), (width // 3, width // 3))) if rng.random() < 0.3 else part


def _crop_abdomen_or_neck(film: PixelArray, rng: np.random.Generator) -> PixelArray:
    """Return the bottom or the top of the film, which is symmetric about a spine and has little lung."""
    height = round(IMAGE_SIZE * rng.uniform(0.12, 0.26))
    strip = film[-height:] if rng.random() < 0.75 else film[:height]
    return np.pad(strip, ((0, int(rng.integers(0, 3)) * height), (0, 0)), "symmetric")


def _turn_film(film: PixelArray, rng: np.random.Generator) -> PixelArray:
    return np.ascontiguousarray(np.rot90(film, int(rng.integers(1, 4))))


def _draw_limb(film: PixelArray, rng: np.random.Generator) -> PixelArray:
    """Return tapering cylinders of soft tissue and bone, with the texture of part of the film."""
    intensities = np.zeros((IMAGE_SIZE, IMAGE_SIZE))
    for index in range(rng.integers(2, 7)):
        axis = _X + rng.normal(0, 0.2) + rng.normal(0, 0.25) * _Y + 0.05 * _make_smooth_noise(rng, 4)
        radius = rng.uniform(0.3, 0.9) if index == 0 else rng.uniform(0.04, 0.2)
        thickness = (1 - (axis / (radius * np.exp(0.25 * _make_smooth_noise(rng, 4)))) ** 2).clip(0)
        intensities += thickness ** rng.uniform(0.2, 0.6) * rng.uniform(0.3, 1)
    intensities *= 0.5 + _resize(_crop_part(film, rng)) / 255
    return np.asarray(intensities * 255 / max(intensities.max(), 1e-3), np.uint8)


def _draw_cross_section(film: PixelArray, rng: np.random.Generator) -> PixelArray:
    """Return an ellipse or a sector on black, as in CT, MRI and ultrasound."""
    texture = sum(_make_smooth_noise(rng, count) * count ** -rng.uniform(0, 0.6) for count in (5, 12, 40, 128))
    intensities = rng.uniform(60, 180) + 90 * texture + rng.uniform(0, 0.6) * (_resize(_crop_part(film, rng)) - 128.0)
    if rng.random() < 0.5:  # two lungs
        intensities *= 0.1 + 0.9 * (np.hypot((abs(_X) - 0.38) / 0.27, _Y / 0.45) + 0.15 * texture > 1)
    if rng.random() < 0.7:
        is_inside = np.hypot(_X / rng.uniform(0.5, 1), _Y / rng.uniform(0.5, 1)) < 1
    else:
        is_inside = (abs(_X) < rng.uniform(0.4, 1) * (_Y + 1)) & (np.hypot(_X, _Y + 1) < 1.8)
    return np.asarray((intensities * is_inside).clip(0, 255), np.uint8)


def _draw_occluding_shapes(_: PixelArray, rng: np.random.Generator) -> PixelArray:
    """Return overlapping shapes of all sizes, whose statistics resemble a photograph's."""
    image = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), int(rng.integers(256)))
    canvas = ImageDraw.Draw(image)
    for size in np.sort(rng.pareto(1.2, rng.integers(10, 200)) * 12 + 3)[::-1]:
        left, top = rng.uniform(-20, IMAGE_SIZE, 2)
        draw_shape = canvas.ellipse if rng.random() < 0.6 else canvas.rectangle
        draw_shape(
            (left, top, left + min(size, 200), top + min(size * rng.uniform(0.3, 3), 200)), int(rng.integers(256))
        )
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 3))))
    return np.asarray(
        (blurred + 25 * _make_smooth_noise(rng, 6) + 8 * _make_smooth_noise(rng, 90)).clip(0, 255), np.uint8
    )


# The fraction of outliers that each generator makes, and its reason in gate.toml.
_GENERATORS: list[tuple[float, _Generator, str]] = [
    (0.24, _simulate_lateral, "a lateral view"),
    (0.16, _stretch_hemithorax, "a lateral view"),
    (0.16, _crop_part, "another body part"),
    (0.12, _crop_abdomen_or_neck, "another body part"),
    (0.10, _turn_film, "another body part"),
    (0.08, _draw_limb, "another body part"),
    (0.07, _draw_cross_section, "another modality"),
    (0.07, _draw_occluding_shapes, "a photograph"),
]
