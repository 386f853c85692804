"""Format detection, truncation checks and robustness to damaged files."""

import copy
import io
import os
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image
from pydicom import Dataset, FileMetaDataset, dcmwrite, uid
from pydicom.dataelem import RawDataElement
from pydicom.fileset import FileSet
from pydicom.tag import Tag

from cxrd_models.dicom import deflate, file_reader
from cxrd_models.errors import FilmDeclinedError, FilmFailedError, FilmIncompleteError
from cxrd_models.films import check_complete, read_film, read_header
from tests.support.black_edges import BLACK_EDGES, make_film_with_aligned_black_edge
from tests.support.images import make_chest_film, make_chest_pixels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PIXELS = (make_chest_pixels(size=120) >> 4).astype(np.uint8)
COMPRESSED_SYNTAXES = {"RLE": uid.RLELossless, "JPEG-LS": uid.JPEGLSLossless, "JPEG 2000": uid.JPEG2000Lossless}


def encode_without_file_meta(film, **encoding_options):
    film.file_meta = FileMetaDataset()
    buffer = io.BytesIO()
    dcmwrite(buffer, film, **encoding_options)
    return buffer.getvalue()


@pytest.fixture(params=["native", "sequences", "deflated", *COMPRESSED_SYNTAXES, "PNG", "JPEG"])
def valid_content(request, write_file):
    """The bytes of a valid film in each container format."""
    container = request.param
    if container in ("PNG", "JPEG"):
        # An end-of-image marker inside a segment, as in an Exif thumbnail, does not end the image.
        return write_file(Image.fromarray(PIXELS), container, comment=b"\xff\xd9").read_bytes()
    film = make_chest_film(pixels=PIXELS, SOPInstanceUID="1.2.3", StudyInstanceUID="1.2.4", SeriesInstanceUID="1.2.5")
    if container in COMPRESSED_SYNTAXES:
        film.compress(COMPRESSED_SYNTAXES[container], generate_instance_uid=False)
    elif container == "deflated":
        film.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    elif container == "sequences":
        film.ViewCodeSequence = [Dataset()]
        film.ViewCodeSequence[0].CodeMeaning = "postero-anterior"
        film["ViewCodeSequence"].is_undefined_length = True
    return write_file(film).read_bytes()


@pytest.mark.slow
def test_file_is_incomplete_when_truncated_at_any_offset(valid_content, write_file):
    path = write_file(valid_content)
    check_complete(path)
    assert read_film(path).picture.shape == PIXELS.shape
    size = len(valid_content) - (b"1.2.1.99" in valid_content)  # a Deflated stream may end with a padding byte
    for length in sorted({*range(900), *range(0, size, 499), *range(size - 20, size)}, reverse=True):
        os.truncate(path, length)
        for read_file in (check_complete, read_film):
            with pytest.raises(FilmIncompleteError):
                read_file(path)


@pytest.mark.slow
@settings(suppress_health_check=list(HealthCheck))
@given(changes=st.lists(st.tuples(st.integers(0, 1100), st.integers(0, 255)), min_size=1, max_size=6))
def test_read_film_raises_only_film_errors_for_corrupted_bytes(valid_content, write_file, changes):
    content = bytearray(valid_content)
    for offset, byte in changes:
        content[offset] = byte
    with suppress(FilmDeclinedError, FilmFailedError):
        assert read_film(write_file(bytes(content))).picture.dtype == np.uint8


@pytest.mark.parametrize(
    "keyword",
    [
        *("Modality", "Manufacturer", "BodyPartExamined", "ViewPosition", "PatientOrientation", "SeriesDescription"),
        *("ViewCodeSequence", "AnatomicRegionSequence", "PatientSpeciesCodeSequence", "PresentationIntentType"),
        *("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence", "ModalityLUTSequence", "NumberOfFrames"),
        *("RescaleSlope", "RescaleIntercept", "PresentationLUTShape", "ShutterShape", "PixelPaddingValue", "HighBit"),
    ],
)
def test_malformed_optional_attribute_does_not_change_pixels(load_pixels, keyword):
    film = make_chest_film(pixels=PIXELS, WindowCenter=128, WindowWidth=256)
    film.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    expected = load_pixels(film)
    tag = Tag(keyword)
    for value in (b"", b"x", b"junk", b"nan ", b"1e999\\-", b"\\\\", b"\xff" * 7):
        film.pop(keyword, None)
        film[tag] = RawDataElement(tag, None, len(value), value, 0, True, True)
        film.set_original_encoding(True, True, film._character_set)  # makes pydicom write the value unconverted
        assert_array_equal(load_pixels(film), expected, err_msg=repr(value))


@pytest.mark.parametrize("keyword", ["Rows", "Columns", "BitsAllocated", "PhotometricInterpretation"])
def test_read_film_fails_without_required_pixel_attribute(load_film, keyword):
    with pytest.raises(FilmFailedError, match="export the film"):
        load_film(make_chest_film(**{keyword: None}))


@pytest.mark.parametrize("implicit_vr", [True, False])
def test_read_film_accepts_data_set_without_file_meta(write_file, load_pixels, implicit_vr):
    path = write_file(encode_without_file_meta(make_chest_film(), implicit_vr=implicit_vr, little_endian=True))
    assert read_header(path).file_meta.TransferSyntaxUID.is_implicit_VR == implicit_vr
    assert_array_equal(read_film(path).picture, load_pixels(make_chest_film()))


def test_read_film_accepts_file_without_preamble(write_file, load_pixels):
    content = write_file(make_chest_film()).read_bytes()
    assert_array_equal(load_pixels(content[132:]), load_pixels(content))


def test_compression_is_not_inferred_without_file_meta(load_film):
    film = make_chest_film()
    film.compress(uid.RLELossless)
    with pytest.raises(FilmFailedError, match="not encoded as"):
        load_film(encode_without_file_meta(film, implicit_vr=False, little_endian=True))


def test_read_header_is_unfiltered_excludes_pixels_and_is_independent_of_file(write_file):
    path = write_file(make_chest_film(Modality="CT", SpecificCharacterSet="ISO_IR 100", PatientName="Röntgen^Test"))
    header = read_header(path)
    path.unlink()
    assert copy.deepcopy(header).PatientName == "Röntgen^Test"
    assert "PixelData" not in header


def test_read_header_returns_none_for_png(write_file):
    assert read_header(write_file(Image.fromarray(PIXELS))) is None


def test_object_without_pixels_is_complete_unless_truncated(write_file):
    path = write_file(make_chest_film(SOPClassUID=uid.BasicTextSRStorage, PixelData=None))
    check_complete(path)
    assert read_header(path).SOPClassUID == uid.BasicTextSRStorage
    with pytest.raises(FilmIncompleteError):
        read_header(write_file(path.read_bytes()[:-1]))


@pytest.mark.parametrize("content", [b"Read me\n", b"MZ" + bytes(500), bytes(500), b"\x02\0\0\0" * 90, b"GIF89a"])
def test_unknown_format_is_declined(write_file, content):
    path = write_file(content)
    check_complete(path)
    for read_file in (read_header, read_film):
        with pytest.raises(FilmDeclinedError, match="not a DICOM"):
            read_file(path)


def test_dicomdir_is_declined(tmp_path):
    file_set = FileSet()
    file_set.add(make_chest_film())
    file_set.write(tmp_path)
    with pytest.raises(FilmDeclinedError, match="DICOMDIR"):
        read_header(tmp_path / "DICOMDIR")


def test_fifo_is_declined_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(FilmDeclinedError):
        read_film(tmp_path / "fifo")


def test_oversized_file_is_declined(write_file):
    path = write_file(make_chest_film())
    os.truncate(path, 2 << 30)
    with pytest.raises(FilmDeclinedError, match="GiB"):
        read_film(path)


def test_deflated_film_larger_than_inflation_window_has_same_pixels_and_keeps_its_syntax(write_file, monkeypatch):
    monkeypatch.setattr(deflate, "_CHUNK_BYTES", 10_000)
    film = make_chest_film()
    expected = read_film(write_file(film)).picture
    film.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    path = write_file(film)
    assert_array_equal(read_film(path).picture, expected)
    assert read_header(path).file_meta.TransferSyntaxUID == uid.DeflatedExplicitVRLittleEndian


def test_deflated_file_is_declined_by_inflated_size_in_constant_memory(write_file, monkeypatch):
    for module in (deflate, file_reader):
        monkeypatch.setattr(module, "MAX_FILE_BYTES", 16 << 20)
    film = make_chest_film(PixelData=bytes(17 << 20))
    film.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    path = write_file(film)
    tracemalloc.start()
    try:
        with pytest.raises(FilmDeclinedError, match="larger than any film"):
            read_header(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 << 20


@pytest.mark.parametrize("edge", BLACK_EDGES)
def test_film_whose_black_edge_starts_at_block_boundary_is_complete(write_file, edge):
    path = write_file(make_film_with_aligned_black_edge(edge))
    assert len(path.read_bytes().rstrip(b"\0")) % 4096 in (0, 4095)
    check_complete(path)
    assert read_film(path).picture.any()


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.JPEGLSLossless])
@pytest.mark.parametrize("block_count", [1, 2, 5])
def test_unfinished_copy_of_preallocated_file_is_incomplete(write_file, syntax, block_count):
    film = make_chest_film(SOPInstanceUID="1.2", StudyInstanceUID="1.3", SeriesInstanceUID="1.4")
    if syntax.is_compressed:
        film.compress(syntax, generate_instance_uid=False)
    content = write_file(film).read_bytes()
    path = write_file(content[: 4096 * block_count].ljust(len(content), b"\0"))
    for read_file in (check_complete, read_film):
        with pytest.raises(FilmIncompleteError):
            read_file(path)


def test_memory_error_is_not_reported_as_damage(write_file, monkeypatch):
    monkeypatch.setattr(file_reader.DicomFile, "read_pixel_data", lambda _: bytes(1 << 60))
    with pytest.raises(MemoryError):
        read_film(write_file(make_chest_film()))


def test_missing_file_error_excludes_file_name(tmp_path):
    with pytest.raises(FilmFailedError, match=r"No such file or directory$"):
        read_film(tmp_path / "Phantom^Number0")


@pytest.mark.slow
def test_films_package_does_not_import_onnxruntime():
    script = "import sys, cxrd_models.films; sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
