"""Synthetic images. A bundle may be redistributed, so it must contain no patient's film."""

import string

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

PixelArray = NDArray[np.uint8]
_IMAGE_SIZE = 512


def draw_chest_pair() -> PixelArray:
    """Return a stack of two images: an upright chest, and its transpose."""
    y, x = np.mgrid[-1:1:256j, -1:1:256j]
    lungs = np.exp(-((((abs(x) - 0.42) / 0.3) ** 2 + (y / 0.7) ** 2) ** 2))
    ribs = np.sin(28 * y - 9 * x**2)
    chest = 200 - 150 * lungs + 20 * ribs * lungs
    return np.stack([chest, chest.T]).astype(np.uint8)


def draw_text_page(rng: np.random.Generator) -> PixelArray:
    background = int(rng.choice([0, 255]))
    font = ImageFont.load_default(int(rng.integers(12, 28)))
    characters = list(string.ascii_lowercase + " " * 6)
    lines = ["".join(rng.choice(characters, rng.integers(10, 60))) for _ in range(rng.integers(6, 30))]
    image = Image.new("L", (_IMAGE_SIZE, _IMAGE_SIZE), background)
    ImageDraw.Draw(image).multiline_text((24, 24), "\n".join(lines), 255 - background, font)
    return np.asarray(image)


def draw_test_pattern(rng: np.random.Generator) -> PixelArray:
    cells = rng.integers(0, 256, rng.integers(2, 12, 2), np.uint8)
    pixels = np.array(Image.fromarray(cells).resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.NEAREST))
    grid_spacing = rng.integers(24, 96)
    pixels[::grid_spacing] = 255
    pixels[:, ::grid_spacing] = 255
    return pixels


def draw_noise(rng: np.random.Generator) -> PixelArray:
    size = rng.integers(64, _IMAGE_SIZE)
    noise = rng.normal(128, 50, (size, size))
    gradient = np.linspace(-60, 60, size) * rng.uniform(-1, 1)
    return np.asarray((noise + gradient).clip(0, 255), np.uint8)


# Each key is the reason that the out-of-distribution filter gives for rejecting such an image. Bundles store it.
NON_RADIOGRAPH_GENERATORS = {
    "a page of text": draw_text_page,
    "a test pattern": draw_test_pattern,
    "a blank or noise": draw_noise,
}
