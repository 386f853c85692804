"""A film gives the same pixels in every encoding, and an image that is not a film is declined."""

import tracemalloc

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageOps

from cxrd_models.errors import FilmDeclinedError
from cxrd_models.films import read_film
from tests.support.images import make_chest_film, make_chest_pixels

GREY = (make_chest_pixels() >> 4).astype(np.uint8)
GREY_UINT16 = GREY.astype(np.uint16)
GREY_12_BIT = GREY_UINT16 * 16
RGB = np.dstack([GREY] * 3)
MID_GREY = np.full_like(GREY, 128)
BAND_INDICES = [120] * 20


def make_palette_image():
    image = Image.fromarray(255 - GREY)
    image.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    return image


def make_orientation_exif(value=6):  # 6 is displayed rotated by 90 degrees clockwise.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif


ENCODINGS = {
    "8-bit PNG": Image.fromarray(GREY),
    "16-bit PNG": Image.fromarray(GREY_UINT16 * 257),
    "12 bits in a 16-bit PNG": Image.fromarray(GREY_12_BIT),
    "palette PNG": make_palette_image(),
    "RGB PNG": Image.fromarray(RGB),
    "RGBA PNG": Image.fromarray(RGB).convert("RGBA"),
    "16-bit RGB PNG": imagecodecs.png_encode(RGB.astype(np.uint16) * 257),
    "12 bits in a 16-bit RGB PNG": imagecodecs.png_encode(RGB.astype(np.uint16) * 16),
    "12 bits in a 16-bit grey and alpha PNG": imagecodecs.png_encode(np.dstack([GREY_12_BIT, GREY_UINT16 * 0 + 9])),
    "grey and alpha PNG": Image.fromarray(GREY).convert("LA"),
    "8-bit": make_chest_film(pixels=GREY),
    "12-bit": make_chest_film(pixels=GREY_12_BIT),
    "12 bits declared as 16": make_chest_film(pixels=GREY_12_BIT, BitsStored=16, HighBit=15),
    "12 bits under an overlay": make_chest_film(
        pixels=GREY_12_BIT, PixelData=(GREY_12_BIT | (GREY_UINT16 & 15) << 12).tobytes()
    ),
    "12 bits at the top of the word": make_chest_film(
        pixels=GREY_UINT16, PixelData=(GREY_UINT16 * 256).tobytes(), HighBit=15
    ),
    "MONOCHROME1": make_chest_film(pixels=4095 - GREY_12_BIT, PhotometricInterpretation="MONOCHROME1"),
    "signed": make_chest_film(pixels=GREY_12_BIT.astype(np.int16) - 2048),
    "rescaled": make_chest_film(pixels=GREY, RescaleSlope=0.37, RescaleIntercept=-12.5),
    "wide window": make_chest_film(pixels=GREY_12_BIT, WindowCenter=3000, WindowWidth=9000),
    "RGB": make_chest_film(pixels=RGB),
    "planar RGB": make_chest_film(pixels=RGB, PlanarConfiguration=1, PixelData=GREY.tobytes() * 3),
    "YBR": make_chest_film(pixels=np.dstack([GREY, MID_GREY, MID_GREY]), PhotometricInterpretation="YBR_FULL"),
    "YBR 4:2:2": make_chest_film(
        pixels=RGB,
        PhotometricInterpretation="YBR_FULL_422",
        PixelData=np.hstack([GREY.reshape(-1, 2), MID_GREY.reshape(-1, 2)]).tobytes(),
    ),
}


@pytest.fixture
def reference_pixels(load_pixels):
    """The result for GREY as an 8-bit PNG."""
    return load_pixels(Image.fromarray(GREY))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_identical_pixels(load_pixels, reference_pixels, encoding):
    pixels = load_pixels(ENCODINGS[encoding])
    assert pixels.dtype == np.uint8
    assert_array_equal(pixels, reference_pixels)


def test_contrast_stretch_spans_tail_means(load_pixels):
    pixels = make_chest_pixels(size=200)
    sorted_pixels = np.sort(pixels, axis=None)
    black, white = sorted_pixels[200:400].mean(), sorted_pixels[-400:-200].mean()  # 0.5% to 1% from each end
    expected = ((pixels - black) * 255 / (white - black)).clip(0, 255)
    assert_allclose(load_pixels(make_chest_film(pixels=pixels)), expected, atol=0.501)


def test_bright_marker_does_not_darken_film(load_pixels):
    pixels = make_chest_pixels() // 8
    pixels_with_marker = pixels.copy()
    pixels_with_marker[120:130, 100:110] = 4095
    expected = load_pixels(make_chest_film(pixels=pixels))
    assert_allclose(load_pixels(make_chest_film(pixels=pixels_with_marker))[:120], expected[:120], atol=2)


@pytest.mark.parametrize("seed", range(4))
def test_8_and_12_bit_encodings_agree_within_one_level(load_pixels, seed):
    pixels = make_chest_pixels(seed)
    image_8_bit = Image.fromarray(np.rint(pixels / 4095 * 255).astype(np.uint8))
    assert_allclose(load_pixels(make_chest_film(pixels=pixels)).astype(int), load_pixels(image_8_bit), atol=1)


def test_different_films_give_different_pixels(load_pixels):
    first, second = (load_pixels(make_chest_film(seed)).astype(int) for seed in (1, 2))
    assert np.abs(first - second).max() > 20


@pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "RGB"])
def test_jpeg_file_equals_dicom_of_decoded_pixels(write_file, load_pixels, pixels):
    path = write_file(Image.fromarray(pixels), "JPEG", progressive=True)
    assert_array_equal(read_film(path).picture, load_pixels(make_chest_film(pixels=np.asarray(Image.open(path)))))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
@pytest.mark.parametrize("exif_value", range(10))
def test_exif_orientation_is_applied(write_file, load_pixels, image_format, exif_value):
    noise = np.random.default_rng(0).integers(256, size=(120, 100), dtype=np.uint8)
    path = write_file(Image.fromarray(noise), image_format, exif=make_orientation_exif(exif_value))
    assert_array_equal(read_film(path).picture, load_pixels(ImageOps.exif_transpose(Image.open(path))))


def test_exif_orientation_is_applied_when_chunk_follows_pixel_data(write_file, load_pixels, reference_pixels):
    png = write_file(Image.fromarray(np.rot90(GREY)), exif=make_orientation_exif()).read_bytes()
    exif_start, data_start, iend_start = (png.index(chunk_type) - 4 for chunk_type in (b"eXIf", b"IDAT", b"IEND"))
    reordered_png = png[:exif_start] + png[data_start:iend_start] + png[exif_start:data_start] + png[iend_start:]
    assert_array_equal(load_pixels(reordered_png), reference_pixels)


@pytest.mark.parametrize(
    ("pixels", "transparent_value"),
    [(GREY, 255), (GREY_12_BIT, 4095), (RGB, (255, 255, 255))],
    ids=["8-bit", "16-bit", "RGB"],
)
def test_transparent_value_is_treated_as_padding(load_pixels, reference_pixels, pixels, transparent_value):
    # The band is in the middle, because one at an edge would be cropped whether or not it is transparent.
    image = Image.fromarray(np.insert(pixels, BAND_INDICES, np.max(transparent_value), axis=1))
    expected = np.insert(reference_pixels, BAND_INDICES, 0, axis=1)
    assert_array_equal(load_pixels(image, transparency=transparent_value), expected)


def test_zero_alpha_is_treated_as_padding(load_pixels, reference_pixels):
    image = Image.fromarray(np.insert(np.dstack([GREY, MID_GREY]), BAND_INDICES, [255, 0], axis=1))
    assert_array_equal(load_pixels(image), np.insert(reference_pixels, BAND_INDICES, 0, axis=1))


def test_coloured_16_bit_png_is_declined(load_film):
    with pytest.raises(FilmDeclinedError, match="colour"):
        load_film(imagecodecs.png_encode(np.dstack([GREY_12_BIT, 4095 - GREY_12_BIT, GREY_12_BIT // 2])))


def test_small_coloured_annotation_is_accepted(load_pixels):
    annotated_pixels = RGB.copy()
    annotated_pixels[5:25, 5:60] = 255, 0, 0
    expected = load_pixels(make_chest_film(pixels=RGB))
    assert_allclose(load_pixels(make_chest_film(pixels=annotated_pixels))[25:], expected[25:], atol=1)


@pytest.mark.parametrize(
    "make_content", [Image.fromarray, lambda pixels: make_chest_film(pixels=pixels)], ids=["PNG", "DICOM"]
)
@pytest.mark.parametrize(
    ("pixels", "reason"),
    [
        (np.dstack([GREY, 255 - GREY, GREY // 2]), "colour"),
        (MID_GREY, "flat"),
        (GREY // 128 * 255, "flat"),
        (np.pad(GREY[100:110, 100:110], 120), "flat"),
        (GREY[:64, :64].copy(), "too small"),
        (GREY[:8].copy(), "too small"),
    ],
)
def test_coloured_flat_or_small_image_is_declined(load_film, make_content, pixels, reason):
    with pytest.raises(FilmDeclinedError, match=reason):
        load_film(make_content(pixels))


def test_multi_frame_image_is_declined(load_film):
    with pytest.raises(FilmDeclinedError, match="multi-frame"):
        load_film(make_chest_film(pixels=GREY, NumberOfFrames=2, PixelData=GREY.tobytes() * 2))
    with pytest.raises(FilmDeclinedError, match="multi-frame"):
        load_film(Image.fromarray(GREY), save_all=True, append_images=[Image.fromarray(MID_GREY)])


def test_oversized_image_is_declined_before_decoding(write_file, load_film):
    with pytest.raises(FilmDeclinedError, match="over the limit"):
        load_film(make_chest_film(Rows=9000, Columns=9000))
    jpeg = write_file(Image.fromarray(GREY), "JPEG").read_bytes()
    actual_dimensions, huge_dimensions = b"\x08\x01\x00\x00\xf0", b"\x08\xff\x00\xff\x00"
    with pytest.raises(FilmDeclinedError, match="over the limit"):
        load_film(jpeg.replace(actual_dimensions, huge_dimensions, 1))


@pytest.mark.parametrize("core_count", [1, 3])
def test_large_film_is_processed_completely_with_any_core_count(monkeypatch, load_pixels, core_count):
    monkeypatch.setattr("os.sched_getaffinity", lambda _pid: range(core_count))
    tile = make_chest_pixels()[:, 45:195]  # without the dark margins, which would be cropped
    expected = np.tile(load_pixels(make_chest_film(pixels=tile)), (9, 11))
    assert_array_equal(load_pixels(make_chest_film(pixels=np.tile(tile, (9, 11)))), expected)


def test_read_film_allocates_no_64_bit_copy_of_large_film(write_file):
    pixels = np.tile(make_chest_pixels(), (12, 10))
    path = write_file(make_chest_film(pixels=pixels, WindowCenter=1500, WindowWidth=3000))
    tracemalloc.start()
    try:
        read_film(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2.5 * pixels.nbytes
