"""The grayscale pipeline, compared with DCMTK and between equivalent encodings of one film."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import Dataset
from pydicom.data import get_testdata_file

from cxrd_models.dicom.file_reader import open_film
from cxrd_models.errors import FilmDeclinedError
from cxrd_models.films import read_film
from cxrd_models.films.grayscale_pipeline import build_dicom_image
from cxrd_models.films.pixel_decoding import decode_dicom
from tests.support.images import make_chest_film, make_chest_pixels
from tests.support.pixel_encoding import run_dcmtk
from tests.support.requirements import require_shared_path

PIXELS = make_chest_pixels()
SIGNED_PIXELS = PIXELS.astype(np.int16) - 2048
S_CURVE = 4095 / (1 + np.exp(np.linspace(6, -6, 4096)))
WINDOW = {"WindowCenter": 1500, "WindowWidth": 2000}


def make_lut_sequence(entries, first_mapped_value=0, bits=12, dtype="<u2"):
    item = Dataset()
    descriptor_vr = "SS" if first_mapped_value < 0 else "US"
    item.add_new("LUTDescriptor", descriptor_vr, [len(entries) % 65536, first_mapped_value, bits])
    item.add_new("LUTData", "OW", np.rint(entries).astype(dtype).tobytes())
    return [item]


def render_without_normalisation(path):
    with open_film(path) as file:
        mapping = build_dicom_image(file.header, decode_dicom(file, []), []).build_mapping([])
    return mapping.render_pixels(mapping.brightness).astype(int)


@pytest.mark.slow
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    ("dcmtk_options", "attributes"),
    [
        ("-W", {}),
        ("-W", {"pixels": SIGNED_PIXELS}),
        ("+Wi 1", WINDOW),
        ("+Wi 1", {"WindowCenter": [1500, 3000], "WindowWidth": [2000, 500]}),
        ("+Wi 1 +Wfs", {**WINDOW, "VOILUTFunction": "SIGMOID"}),
        ("+Wi 1", {**WINDOW, "RescaleSlope": 2, "RescaleIntercept": -1000}),
        ("+Wi 1", {**WINDOW, "RescaleSlope": -1, "RescaleIntercept": 3500}),
        ("+Wi 1", {"pixels": SIGNED_PIXELS, "WindowCenter": -300, "WindowWidth": 2500}),
        ("+Wi 1", {**WINDOW, "ModalityLUTSequence": make_lut_sequence(S_CURVE)}),
        ("+Wl 1", {"VOILUTSequence": make_lut_sequence(S_CURVE)}),
        ("+Wl 1", {"VOILUTSequence": make_lut_sequence(S_CURVE[::2] * 16, first_mapped_value=700, bits=16)}),
        ("+Wl 1", {"VOILUTSequence": make_lut_sequence(S_CURVE / 16.06, bits=8, dtype="u1")}),
        ("+Wl 1", {"VOILUTSequence": make_lut_sequence(np.sqrt(np.arange(65536)) * 255, bits=16)}),
        ("+Wl 1", {"pixels": SIGNED_PIXELS, "VOILUTSequence": make_lut_sequence(S_CURVE, first_mapped_value=-2048)}),
    ],
)
def test_synthetic_film_matches_dcmtk_in_each_native_syntax(
    write_file, tmp_path, photometric, dcmtk_options, attributes
):
    explicit_path = write_file(make_chest_film(PhotometricInterpretation=photometric, **attributes))
    implicit_path = run_dcmtk("dcmconv +ti", explicit_path, tmp_path / "implicit")
    big_endian_path = run_dcmtk("dcmconv +tb", explicit_path, tmp_path / "big_endian")
    expected = Image.open(run_dcmtk(f"dcmj2pnm {dcmtk_options}", explicit_path, tmp_path / "expected"))
    for path in (explicit_path, implicit_path, big_endian_path):
        assert_allclose(render_without_normalisation(path), expected, atol=1, err_msg=path.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dcmtk_options"),
    [
        ("RG1_UNCR.dcm", "+Wi 1"),
        ("highdicom_dx_image.dcm", "+Wi 1"),
        ("offis_vlut_04.dcm", "+Wl 1"),
        ("siim_fake_monochrome1.dcm", "-W"),
        ("siim_jpeg_baseline.dcm", "-W"),
        ("udacity_test1.dcm", "-W"),
        ("wg04_RG2_JPLL.dcm", "+Wi 1"),
        ("wg04_RG2_JPLY.dcm", "+Wi 1"),
        ("wg04_RG3_RLE.dcm", "+Wi 1"),
    ],
)
def test_real_film_matches_dcmtk(tmp_path, name, dcmtk_options):
    path = Path(get_testdata_file(name)) if name.startswith("RG1") else require_shared_path(f"data/dicom/{name}")
    expected = Image.open(run_dcmtk(f"dcmj2pnm {dcmtk_options}", path, tmp_path / "expected"))
    assert_allclose(render_without_normalisation(path), expected, atol=1)


def test_linear_exact_window_has_no_half_level_offset(write_file):
    pixels = (PIXELS // 256).astype(np.uint8)
    film = make_chest_film(pixels=pixels, WindowCenter=7.5, WindowWidth=15, VOILUTFunction="LINEAR_EXACT")
    assert_array_equal(render_without_normalisation(write_file(film)), pixels * 17)


@pytest.mark.parametrize(("lut_shape", "expects_note"), [(None, False), ("INVERSE", False), ("IDENTITY", True)])
def test_monochrome1_is_inverted_once_after_window(load_film, load_pixels, lut_shape, expects_note):
    inverted_attributes = {"pixels": 4095 - PIXELS, "WindowCenter": 4096 - 1500, "WindowWidth": 2000}
    film = load_film(
        make_chest_film(PhotometricInterpretation="MONOCHROME1", PresentationLUTShape=lut_shape, **inverted_attributes)
    )
    assert_array_equal(film.picture, load_pixels(make_chest_film(**WINDOW)))
    assert any("contradicts" in note for note in film.notes) == expects_note


def test_monochrome2_is_not_inverted_by_inverse_lut_shape(load_film, load_pixels):
    film = load_film(make_chest_film(PresentationLUTShape="INVERSE"))
    assert_array_equal(film.picture, load_pixels(make_chest_film()))
    assert "contradicts" in film.notes[-1]


def test_voi_lut_takes_precedence_over_windows(load_pixels):
    film = make_chest_film(
        VOILUTSequence=make_lut_sequence(S_CURVE), WindowCenter=[900, 1500, 2000], WindowWidth=[1500, 2000, 900]
    )
    pretransformed_film = make_chest_film(pixels=np.rint(S_CURVE).astype(np.uint16)[PIXELS])
    assert_array_equal(load_pixels(film), load_pixels(pretransformed_film))


@pytest.mark.parametrize(
    "attributes",
    [
        {"WindowCenter": 2000, "WindowWidth": 0},
        {"WindowCenter": 2000, "WindowWidth": -50},
        {"WindowCenter": 2000, "WindowWidth": 2},
        {"WindowCenter": 90000, "WindowWidth": 100},
        {"WindowCenter": 128, "WindowWidth": 256},
        {"WindowCenter": -90000, "WindowWidth": 100, "VOILUTFunction": "SIGMOID"},
        {"VOILUTSequence": [Dataset()]},
        {"VOILUTSequence": make_lut_sequence(np.zeros(4096))},
        {"ModalityLUTSequence": [Dataset()]},
        {"RescaleSlope": 0},
        {"PresentationLUTSequence": make_lut_sequence(S_CURVE)},
        {"ShutterShape": "BITMAP", "ShutterOverlayGroup": 0x6000},
        {"ShutterShape": "CIRCULAR"},
        {"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [1, 1, 2, 2, 3, 3]},
    ],
)
def test_unusable_transform_is_ignored_with_note(load_film, load_pixels, attributes):
    film = load_film(make_chest_film(**attributes))
    assert_array_equal(film.picture, load_pixels(make_chest_film()))
    assert any(note.endswith("ignored") for note in film.notes)


def test_second_window_is_used_when_first_is_unusable(load_pixels):
    film = make_chest_film(WindowCenter=[0, 1500], WindowWidth=[0, 2000])
    assert_array_equal(load_pixels(film), load_pixels(make_chest_film(**WINDOW)))


def test_negative_rescale_slope_does_not_overflow(load_pixels):
    pixels = (PIXELS >> 4).astype(np.uint8)
    film = make_chest_film(pixels=255 - pixels, RescaleSlope=-10, RescaleIntercept=3000)
    assert_array_equal(load_pixels(film), load_pixels(make_chest_film(pixels=pixels)))


@pytest.mark.parametrize(
    ("pixels", "border_value", "attributes"),
    [
        (PIXELS // 8 + 1, 4095, {"PixelPaddingValue": 4095}),
        (PIXELS // 8 + 1, 4000, {"PixelPaddingValue": 4095, "PixelPaddingRangeLimit": 3900}),
        (PIXELS // 8 + 3000, 0, {"PixelPaddingValue": 0, "PhotometricInterpretation": "MONOCHROME1"}),
        (SIGNED_PIXELS // 8, -2000, {"PixelPaddingValue": -2000, "RescaleIntercept": 500}),
    ],
)
def test_padding_is_black_and_does_not_affect_other_pixels(load_pixels, pixels, border_value, attributes):
    padded_film = make_chest_film(pixels=np.pad(pixels, 20, constant_values=border_value), **attributes)
    expected = load_pixels(make_chest_film(pixels=pixels, **attributes))
    assert_array_equal(load_pixels(padded_film), expected)

    split_pixels = np.insert(pixels, [120] * 20, border_value, axis=1)  # Padding in the middle cannot be cropped.
    split_film = make_chest_film(pixels=split_pixels, **attributes)
    assert_array_equal(load_pixels(split_film), np.insert(expected, [120] * 20, 0, axis=1))


def test_image_of_only_padding_is_declined(load_film):
    with pytest.raises(FilmDeclinedError, match="padding"):
        load_film(make_chest_film(PixelPaddingValue=0, PixelPaddingRangeLimit=4095))


ROW, COLUMN = np.mgrid[1:257, 1:241]
VISIBLE_MASKS = {
    "RECTANGULAR": (COLUMN >= 11) & (COLUMN <= 200) & (ROW >= 31) & (ROW <= 250),
    "CIRCULAR": (ROW - 140) ** 2 + (COLUMN - 100) ** 2 <= 110**2,
    "POLYGONAL": (COLUMN >= 5) & (ROW >= 10) & (ROW + COLUMN <= 240),
}


@pytest.mark.parametrize("shapes", [["RECTANGULAR"], ["CIRCULAR"], ["POLYGONAL"], ["RECTANGULAR", "CIRCULAR"]])
def test_shuttered_area_is_black_and_does_not_affect_other_pixels(load_pixels, shapes):
    visible_mask = np.all([VISIBLE_MASKS[shape] for shape in shapes], axis=0)
    pixels = np.where(visible_mask, PIXELS // 2, 4095)
    film = make_chest_film(
        pixels=pixels,
        ShutterShape=shapes,
        ShutterLeftVerticalEdge=11,
        ShutterRightVerticalEdge=200,
        ShutterUpperHorizontalEdge=31,
        ShutterLowerHorizontalEdge=250,
        CenterOfCircularShutter=[140, 100],
        RadiusOfCircularShutter=110,
        VerticesOfThePolygonalShutter=[10, 5, 10, 230, 235, 5],
    )
    assert_array_equal(load_pixels(film), load_pixels(make_chest_film(pixels=pixels, PixelPaddingValue=4095)))


def test_real_chest_film_has_lungs_darker_than_mediastinum():
    pixels = read_film(Path(get_testdata_file("RG1_UNCR.dcm"))).picture
    assert pixels.shape == (1955, 1841)
    lung, mediastinum = pixels[600:900, 400:600], pixels[900:1300, 850:1000]
    assert lung.mean() + 40 < mediastinum.mean()
