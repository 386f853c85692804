"""Random transformations of square training images."""

import io
import math

import numpy as np
from PIL import Image, ImageFilter

from cxrd_export.synthetic_images import NON_RADIOGRAPH_GENERATORS, PixelArray


def augment_image(pixels: PixelArray, size: int, rng: np.random.Generator) -> PixelArray:
    """Return a randomly transformed copy of `pixels`, `size` by `size`.

    In public datasets the classes differ in brightness, sharpness and compression, so all three are randomised.
    """
    image = Image.fromarray(pixels)
    if rng.random() < 0.3:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if rng.random() < 0.6:
        image = image.rotate(rng.uniform(-10, 10), Image.Resampling.BICUBIC)

    width, height = rng.uniform(0.8, 1, 2) * image.width
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.width - height)
    reduced_size = round(size * min(rng.uniform(0.6, 1.4), 1))
    image = image.resize(
        (reduced_size, reduced_size), Image.Resampling.BICUBIC, (left, top, left + width, top + height)
    )
    if rng.random() < 0.4:
        jpeg_buffer = io.BytesIO()
        image.save(jpeg_buffer, "JPEG", quality=int(rng.integers(50, 96)))
        image = Image.open(jpeg_buffer)
    image = image.resize((size, size), Image.Resampling.BICUBIC)
    if rng.random() < 0.4:
        image = image.filter(ImageFilter.UnsharpMask(rng.uniform(0.6, 3), int(rng.integers(20, 120)), 0))

    gamma = math.exp(rng.uniform(-0.4, 0.4))
    contrast, brightness = rng.uniform(0.85, 1.15), rng.uniform(-0.06, 0.06)
    intensities = ((np.asarray(image) / 255) ** gamma - 0.5) * contrast + 0.5 + brightness
    if rng.random() < 0.3:
        intensities += rng.normal(0, rng.uniform(0, 0.015), intensities.shape)
    return np.asarray(np.rint(intensities.clip(0, 1) * 255), np.uint8)


def make_out_of_distribution_image(pixels: PixelArray, size: int, rng: np.random.Generator) -> PixelArray:
    """Return a non-radiograph, a partial crop of `pixels`, or a lateral view simulated from them."""
    choice, side = rng.random(), len(pixels)
    if choice < 0.08:
        generators = list(NON_RADIOGRAPH_GENERATORS.values())
        draw_image = generators[rng.integers(len(generators))]
        image = Image.fromarray(draw_image(rng))
    elif choice < 0.3:
        width, height = rng.uniform([0.3, 0.4], [0.6, 1]) * side
        left, top = rng.uniform(0, side - width), rng.uniform(0, side - height)
        image = Image.fromarray(pixels).crop((left, top, left + width, top + height))
        image = image.rotate(rng.choice([0, 0, 90, 180, 270]), expand=True)
    else:
        image = simulate_lateral_view(pixels, rng)
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))


def simulate_lateral_view(pixels: PixelArray, rng: np.random.Generator) -> Image.Image:
    """Superimpose the two lungs of a frontal image, with the spine curving behind them and air around the body."""
    side = len(pixels)
    y, x = np.mgrid[0 : 1 : side * 1j, 0 : 1 : side * 1j]
    posterior_edge = rng.uniform(0.05, 0.2) + rng.uniform(0.1, 0.6) * (y - 0.5) ** 2
    chest_depth = rng.uniform(0.55, 0.8) * (1 - rng.uniform(0.5, 3) * (0.45 - y).clip(0) ** 2)
    depth_fraction = (x - posterior_edge) / chest_depth  # 0 at the back, 1 at the front
    midline_distance = depth_fraction * rng.uniform(0.42, 0.52) - 0.07
    rows = np.arange(side)[:, np.newaxis]
    left_lung = pixels[rows, ((0.5 + midline_distance) * side).astype(int).clip(0, side - 1)]
    right_lung = pixels[rows, ((0.5 - midline_distance) * side).astype(int).clip(0, side - 1)]
    left_weight = rng.uniform(0.3, 0.9)
    body_mask = (np.minimum(depth_fraction, 1 - depth_fraction) / rng.uniform(0.03, 0.15) + 0.5).clip(0, 1)
    intensities = (left_weight * left_lung + (1 - left_weight) * right_lung) * body_mask
    if rng.choice([False, True]):
        intensities = intensities[:, ::-1]
    return Image.fromarray(np.asarray(intensities * 255 / max(intensities.max(), 1), np.uint8))
