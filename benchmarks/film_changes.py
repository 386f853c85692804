"""Changes to a film that leave its anatomy as it is, so they should leave its decision as it is."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

FilmChange = Callable[[Image.Image, np.random.Generator], Image.Image]


def _turn_film(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image.rotate(90 * int(rng.integers(1, 4)), expand=True)


def _add_border(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    widths = (rng.uniform(0.03, 0.2, 4) * image.width).astype(int)
    return ImageOps.expand(image, tuple(widths.tolist()), int(rng.choice([0, 0, 128, 255])))


def _burn_in_text(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    image = image.copy()
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(image.height * rng.uniform(0.035, 0.06))
    canvas.multiline_text((4, 4), "PORTABLE AP ERECT\n2026-05-01 14:32", 255, font)
    canvas.text((image.width - 4, rng.uniform(0, 0.2) * image.height), "L", 255, font, anchor="ra")
    canvas.text((4, image.height - 4), "110 kV 2.5 mAs EI 312", 255, font, anchor="ld")
    return image


def _process_differently(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply a random gamma, sharpening and JPEG quality."""
    gamma = np.exp(rng.uniform(-0.3, 0.3))
    image = image.point(lambda level: round(255 * (level / 255) ** gamma))
    buffer = io.BytesIO()
    sharpened = image.filter(ImageFilter.UnsharpMask(2, int(rng.integers(100)), 0))
    sharpened.save(buffer, "JPEG", quality=int(rng.integers(60, 96)))
    return Image.open(buffer)


FILM_CHANGES: dict[str, FilmChange] = {
    "A quarter or half turn": _turn_film,
    "A black, grey or white border": _add_border,
    "Burned-in text": _burn_in_text,
    "Tone, sharpening and compression": _process_differently,
}
