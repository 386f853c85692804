"""A film gives the same picture with and without collimation or padding."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageDraw

from cxrd_models.errors import FilmDeclinedError
from cxrd_models.films import view_film
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset


@pytest.fixture
def expected_pixels(load_pixels, chest_pixels):
    pixels = load_pixels(Image.fromarray(chest_pixels))
    assert pixels.shape == chest_pixels.shape
    return pixels


@pytest.mark.parametrize("seed", range(18))
def test_nested_and_noisy_borders_of_any_shade_are_cropped(load_pixels, chest_pixels, expected_pixels, seed):
    rng = np.random.default_rng(seed)
    pixels, shade = chest_pixels, [0, 255, rng.integers(256)][seed % 3]
    for _ in range(1 + seed % 2):
        pixels = np.pad(
            pixels.astype(float),
            rng.integers(1, 90, (2, 2)) * (rng.random((2, 2)) < 0.7),
            "constant",
            constant_values=np.nan,
        )
        border = np.rint(rng.normal(shade, seed // 6 * 1.5, pixels.shape)).clip(0, 255)
        pixels, shade = np.where(np.isnan(pixels), border, pixels).astype(np.uint8), (shade + 128) % 256
    assert_array_equal(load_pixels(Image.fromarray(pixels)), expected_pixels)


@pytest.mark.parametrize(("shade", "text_shade"), [(0, 255), (255, 0), (90, 255)])
def test_border_with_text_and_marker_is_cropped(load_pixels, chest_pixels, expected_pixels, shade, text_shade):
    image = Image.fromarray(np.pad(chest_pixels, 40, constant_values=shade))
    draw = ImageDraw.Draw(image)
    draw.text((2, -2), "PHANTOM HOSPITAL 2024-05-06", text_shade, font_size=14)
    draw.text((60, 39), "PORTABLE AP", text_shade, anchor="ls", font_size=16)  # touches the film
    draw.text((8, 100), "R", text_shade, font_size=36)
    draw.rectangle((100, 287, 180, 307), text_shade)
    assert_array_equal(load_pixels(image), expected_pixels)


@pytest.mark.parametrize("shade", [0, 128, 255])
def test_border_is_cropped_after_jpeg_compression(load_film, chest_pixels, shade):
    image = Image.fromarray(np.pad(chest_pixels, ((37, 21), (12, 0)), constant_values=shade))
    film = load_film(image, image_format="JPEG", quality=70)
    assert film.picture.shape == pytest.approx(chest_pixels.shape, abs=1)


def test_thin_border_with_penumbra_is_cropped(load_pixels, chest_pixels):
    pixels = np.pad(np.pad(chest_pixels, 8, "linear_ramp", end_values=255), 8, constant_values=255)
    assert load_pixels(Image.fromarray(pixels)).shape == pytest.approx(np.add(chest_pixels.shape, 14), abs=2)


def test_window_is_selected_without_border(load_film, chest_pixels):
    attributes = {"WindowCenter": 128, "WindowWidth": 200}
    expected = load_film(make_chest_film(pixels=chest_pixels, **attributes))

    film = load_film(make_chest_film(pixels=np.pad(chest_pixels, 446), **attributes))  # 40% on each side

    assert_array_equal(film.picture, expected.picture)
    assert film.notes == ("collimation or padding, 96% of the image, was cropped for analysis",)


def test_border_far_brighter_than_large_film_is_cropped_exactly(load_pixels):
    pixels = make_chest_pixels(size=(900, 700))
    image = Image.fromarray(np.pad(pixels, ((1, 133), (250, 0)), constant_values=65535))
    assert_array_equal(load_pixels(image), load_pixels(Image.fromarray(pixels)))


@pytest.mark.parametrize("quarter_turns", range(4))
def test_anatomy_that_protrudes_into_border_is_kept(load_film, chest_pixels, quarter_turns):
    pixels = np.pad(chest_pixels, ((60, 0), (0, 0)))
    pixels[20:60, 90:140] = chest_pixels[100:140, 90:140]  # like a neck above the shoulders
    film = load_film(Image.fromarray(np.rot90(pixels, quarter_turns)))
    assert sorted(film.picture.shape) == [chest_pixels.shape[1], len(chest_pixels) + 40]


def test_smooth_bright_abdomen_is_kept(load_pixels, chest_pixels):
    rows, columns = np.mgrid[:50, : chest_pixels.shape[1]]
    abdomen = np.rint(240 + rows / 10 + 4 * np.sin(columns / 30))
    pixels = np.vstack([chest_pixels, abdomen]).astype(np.uint8)
    assert load_pixels(Image.fromarray(pixels)).shape == pixels.shape


def test_film_that_is_too_small_without_border_is_declined(load_film, chest_pixels):
    with pytest.raises(FilmDeclinedError, match="too small"):
        load_film(Image.fromarray(np.pad(chest_pixels[::3, ::3], 40)))


def test_viewer_shows_border(chest_pixels, tmp_path):
    pixels = np.pad(np.rot90(chest_pixels), 30)
    assert view_film(save_dataset(make_chest_film(pixels=pixels), tmp_path / "film.dcm")).shape == pixels.shape


@pytest.mark.slow
def test_border_does_not_change_real_films(load_pixels, validation_films):
    rng = np.random.default_rng(0)
    for pixels in validation_films:
        bordered_pixels = np.pad(pixels, rng.integers(1, 100, (2, 2)), constant_values=rng.integers(64, 192))
        assert_array_equal(load_pixels(Image.fromarray(bordered_pixels)), load_pixels(Image.fromarray(pixels)))
