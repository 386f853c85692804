"""Each supported transfer syntax against the uncompressed image, and Pixel Data that contradicts its header."""

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pydicom import dcmread, uid

from cxrd_models.errors import FilmFailedError
from cxrd_models.films import list_transfer_syntaxes, read_film
from tests.support.images import make_chest_film
from tests.support.pixel_encoding import (
    CODESTREAM_SYNTAXES,
    LOSSLESS_ENCODERS,
    LOSSY_ENCODERS,
    PIXELS_8_BIT,
    PIXELS_12_BIT,
    PIXELS_BY_TYPE,
    PIXELS_RGB,
    encode_film,
    run_dcmtk,
)
from tests.support.requirements import require_shared_path


def get_syntax_keyword(syntax):
    return syntax.keyword


def replace_transfer_syntax_uid(path, syntax):
    """Return the file's bytes with only the Transfer Syntax UID changed."""
    data = path.read_bytes()
    length_offset = data.index(b"\x02\x00\x10\x00UI") + 6
    old_length = data[length_offset]
    value = syntax.encode() + b"\0" * (len(syntax) % 2)
    return data[:length_offset] + bytes([len(value), 0]) + value + data[length_offset + 2 + old_length :]


def test_list_transfer_syntaxes_returns_tested_syntaxes_lossless_first():
    syntaxes = list_transfer_syntaxes()
    assert set(syntaxes[: len(LOSSLESS_ENCODERS)]) == set(LOSSLESS_ENCODERS)
    assert set(syntaxes[len(LOSSLESS_ENCODERS) :]) == set(LOSSY_ENCODERS)


@pytest.mark.slow
def test_syntax_is_neither_listed_nor_decoded_when_codec_is_missing(monkeypatch, load_film):
    monkeypatch.setattr(imagecodecs.JPEG8, "available", False)
    assert uid.JPEGLosslessSV1 not in list_transfer_syntaxes()
    with pytest.raises(FilmFailedError, match=r"no decoder .* JPEG Lossless"):
        load_film(encode_film(uid.JPEGLosslessSV1))


@pytest.mark.slow
@pytest.mark.parametrize("pixel_type", PIXELS_BY_TYPE)
@pytest.mark.parametrize("syntax", LOSSLESS_ENCODERS, ids=get_syntax_keyword)
def test_lossless_syntax_equals_uncompressed_image(load_pixels, syntax, pixel_type):
    expected = load_pixels(make_chest_film(pixels=PIXELS_BY_TYPE[pixel_type]))
    assert_array_equal(load_pixels(encode_film(syntax, pixel_type)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("pixel_type", ["8-bit", "12-bit", "RGB"])
@pytest.mark.parametrize("syntax", LOSSY_ENCODERS, ids=get_syntax_keyword)
def test_lossy_syntax_approximates_uncompressed_image(load_pixels, syntax, pixel_type):
    expected = load_pixels(make_chest_film(pixels=PIXELS_BY_TYPE[pixel_type])).astype(int)
    assert np.abs(load_pixels(encode_film(syntax, pixel_type)) - expected).mean() < 1.5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Photometric Interpretation")
@pytest.mark.parametrize("pixels", [PIXELS_RGB, PIXELS_RGB // 4 + 96], ids=["normal", "low contrast"])
@pytest.mark.parametrize("colour_option", ["+cr", "+cy +s2"])
def test_colour_jpeg_is_converted_once_for_any_photometric_interpretation(
    write_file, load_pixels, tmp_path, colour_option, pixels
):
    path = run_dcmtk(f"dcmcjpeg +eb {colour_option}", write_file(make_chest_film(pixels=pixels)), tmp_path / "jpeg")
    expected = read_film(run_dcmtk("dcmdjpeg", path, tmp_path / "decoded")).picture.astype(int)
    for photometric in ("RGB", "YBR_FULL", "YBR_FULL_422"):
        film = dcmread(path)
        film.PhotometricInterpretation = photometric
        assert np.abs(load_pixels(film) - expected).max() <= 2, photometric


@pytest.mark.slow
@pytest.mark.parametrize("interleave_option", ["+in", "+il", "+is"])
def test_colour_jpeg_ls_decodes_in_any_interleave_mode(write_file, load_pixels, tmp_path, interleave_option):
    film = make_chest_film(pixels=np.dstack([PIXELS_8_BIT, PIXELS_8_BIT, PIXELS_8_BIT | 7]))
    path = run_dcmtk(f"dcmcjpls +el {interleave_option}", write_file(film), tmp_path / "encoded")
    assert_array_equal(read_film(path).picture, load_pixels(film))


@pytest.mark.slow
@pytest.mark.parametrize("syntax", [*CODESTREAM_SYNTAXES, uid.ExplicitVRLittleEndian], ids=get_syntax_keyword)
@pytest.mark.parametrize(
    "wrong_attributes",
    [
        {"PixelRepresentation": 1},
        {"BitsStored": 16, "HighBit": 15},
        {"BitsStored": 16, "HighBit": 15, "PixelRepresentation": 1},
    ],
)
def test_values_do_not_wrap_when_header_has_wrong_sign_or_depth(load_pixels, syntax, wrong_attributes):
    film = encode_film(syntax)
    film.update(wrong_attributes)
    assert_array_equal(load_pixels(film), load_pixels(make_chest_film(pixels=PIXELS_12_BIT)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("syntax", "pixel_type", "wrong_attributes"),
    [
        *((syntax, "12-bit", {"BitsStored": 10, "HighBit": 9}) for syntax in CODESTREAM_SYNTAXES),
        (uid.JPEG2000Lossless, "signed", {"PixelRepresentation": 0}),
    ],
)
def test_decoding_fails_when_values_exceed_declared_range(load_film, syntax, pixel_type, wrong_attributes):
    film = encode_film(syntax, pixel_type)
    film.update(wrong_attributes)
    with pytest.raises(FilmFailedError, match="outside Bits Stored"):
        load_film(film)


@pytest.mark.slow
@pytest.mark.parametrize("syntax", CODESTREAM_SYNTAXES, ids=get_syntax_keyword)
def test_decoding_fails_when_codestream_shape_differs_from_header(load_film, syntax):
    film = encode_film(syntax)
    film.Rows, film.Columns = film.Columns, film.Rows
    with pytest.raises(FilmFailedError, match="size or depth"):
        load_film(film)


@pytest.mark.slow
@pytest.mark.parametrize("names", [("RG2_J2KR", "RG2_JPLL"), ("RG3_JLSL", "RG3_RLE")])
def test_real_film_decodes_identically_in_two_lossless_syntaxes(load_pixels, names):
    first, second = (dcmread(require_shared_path(f"data/dicom/wg04_{name}.dcm")) for name in names)
    first.BodyPartExamined = second.BodyPartExamined = "CHEST"
    assert_array_equal(load_pixels(first), load_pixels(second))


def test_native_pixel_data_tolerates_few_surplus_bytes(load_pixels):
    film = make_chest_film(pixels=PIXELS_12_BIT, PixelData=PIXELS_12_BIT.tobytes() + b"\0\0")
    assert_array_equal(load_pixels(film), load_pixels(make_chest_film(pixels=PIXELS_12_BIT)))


@pytest.mark.parametrize(
    "wrong_attributes", [{"PixelData": PIXELS_12_BIT.tobytes()[:-2]}, {"PixelData": b""}, {"Columns": 240}]
)
def test_native_pixel_data_fails_when_length_is_wrong(load_film, wrong_attributes):
    with pytest.raises(FilmFailedError, match="where the header needs"):
        load_film(make_chest_film(pixels=PIXELS_12_BIT, **wrong_attributes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actual_syntax", "declared_syntax"),
    [
        (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian),
        (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian),
    ],
)
def test_decoding_warns_and_succeeds_when_declared_vr_encoding_is_wrong(
    write_file, load_pixels, actual_syntax, declared_syntax
):
    content = replace_transfer_syntax_uid(write_file(encode_film(actual_syntax)), declared_syntax)
    with pytest.warns(UserWarning, match="but found"):
        pixels = load_pixels(content)
    assert_array_equal(pixels, load_pixels(encode_film(actual_syntax)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actual_syntax", "declared_syntax", "reason"),
    [
        (uid.JPEGLosslessSV1, uid.ExplicitVRLittleEndian, "not encoded as"),
        (uid.ExplicitVRLittleEndian, uid.JPEGLosslessSV1, "not encoded as"),
        (uid.JPEGLosslessSV1, uid.JPEG2000Lossless, "not a whole JPEG 2000"),
        (uid.JPEGLosslessSV1, uid.RLELossless, "does not decode"),
        (uid.JPEGLosslessSV1, uid.MPEG2MPML, "no decoder .* MPEG2"),
        (uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, "Deflated"),
    ],
)
def test_decoding_fails_when_declared_compression_is_wrong(
    write_file, load_film, actual_syntax, declared_syntax, reason
):
    content = replace_transfer_syntax_uid(write_file(encode_film(actual_syntax)), declared_syntax)
    with pytest.raises(FilmFailedError, match=reason):
        load_film(content)
