import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, dcmwrite, uid
from pydicom.data import get_testdata_file
from pynetdicom import _config

from cxrd.intake import ingest, store_request, structure_limits
from cxrd.intake.directory import watcher
from cxrd.intake.directory.scanner import DirectoryScanner
from cxrd.intake.structure_limits import MAX_DEPTH, MAX_ELEMENTS, MAX_HEADER_MB, check_structure
from cxrd.storage.spool import PartialFile, Spool
from cxrd_models.errors import FilmDeclinedError, FilmFailedError, FilmIncompleteError
from cxrd_models.films import read_header
from tests.support.dicom_peers import open_association
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.processes import query_database

SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian)
# In little endian encoding.
SOP_CLASS_TAG, ROWS_TAG, PIXEL_DATA_TAG = b"\x08\0\x16\0", b"\x28\0\x10\0", b"\xe0\x7f\x10\0"
EMPTY_ITEM = b"\xfe\xff\0\xe0\0\0\0\0"
UNDEFINED_LENGTH_ITEM = b"\xfe\xff\0\xe0\xff\xff\xff\xff"
SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"
OVERRUNNING_ELEMENT = struct.pack("<HHL", 0x0027, 0x1002, 9000)  # its length reaches into the pixel data


def make_nested_film(depth, has_undefined_lengths=True):
    film = parent = make_chest_film()
    for _ in range(depth):
        item = Dataset()
        parent.ContentSequence = [item]
        parent["ContentSequence"].is_undefined_length = has_undefined_lengths
        item.is_undefined_length_sequence_item = has_undefined_lengths
        parent = item
    return film


def write_film_with_element(path, element):
    """Write a film that has the bytes of `element` just before its pixel data."""
    head, tag, tail = save_dataset(make_chest_film(), path).read_bytes().partition(PIXEL_DATA_TAG)
    path.write_bytes(head + element + tag + tail)
    return path


def encode_element_header(tag, vr, length=0xFFFFFFFF):
    return struct.pack("<HH2s2xL", tag >> 16, tag & 0xFFFF, vr, length)


@pytest.mark.parametrize("has_file_meta", [True, False])
@pytest.mark.parametrize("has_undefined_lengths", [False, True])
@pytest.mark.parametrize("syntax", SYNTAXES)
def test_depth_is_limited_in_every_encoding(tmp_path, syntax, has_undefined_lengths, has_file_meta):
    def write_film(depth):
        film = make_nested_film(depth, has_undefined_lengths)
        film.file_meta.TransferSyntaxUID = syntax
        if not has_file_meta:
            del film.file_meta
        encoding = {"implicit_vr": syntax.is_implicit_VR, "little_endian": syntax.is_little_endian}
        dcmwrite(tmp_path / "film", film, enforce_file_format=has_file_meta, **encoding)
        return tmp_path / "film"

    path = write_film(MAX_DEPTH)
    check_structure(path)
    assert read_header(path).Rows == 256
    with pytest.raises(FilmDeclinedError, match="more than 64 deep"):
        check_structure(write_film(MAX_DEPTH + 1))


@pytest.mark.slow
@pytest.mark.parametrize(("tag", "vr"), [(0x0040A730, b"SQ"), (0x00411001, b"UN"), (0x7FE00010, b"OB")])
def test_element_limit_counts_items_and_fragments(tmp_path, tag, vr):
    element = encode_element_header(tag, vr) + EMPTY_ITEM * MAX_ELEMENTS + SEQUENCE_DELIMITER
    with pytest.raises(FilmDeclinedError, match="more than 500,000 elements"):
        check_structure(write_film_with_element(tmp_path / "film", element))


@pytest.mark.parametrize(
    ("syntax", "next_tag", "element"),
    [
        pytest.param(uid.ExplicitVRLittleEndian, SOP_CLASS_TAG, struct.pack("<HHLH", 0, 0x0100, 2, 1), id="command"),
        pytest.param(
            uid.ExplicitVRLittleEndian,
            ROWS_TAG,
            encode_element_header(0x00271001, b"SQ", 16) + UNDEFINED_LENGTH_ITEM + OVERRUNNING_ELEMENT,
            id="corrupt private sequence",
        ),
        pytest.param(
            uid.ExplicitVRLittleEndian,
            ROWS_TAG,
            encode_element_header(0x00271001, b"OB") + b"Vendor 1" + OVERRUNNING_ELEMENT + SEQUENCE_DELIMITER,
            id="bytes of undefined length",
        ),
        pytest.param(
            uid.ImplicitVRLittleEndian,
            ROWS_TAG,
            b"\x27\0\x01\x10\xff\xff\xff\xff" + bytes(4094) + SEQUENCE_DELIMITER,
            id="bytes of undefined length with implicit VR",
        ),
    ],
)
def test_limits_stay_correct_after_malformed_element_that_pydicom_accepts(tmp_path, syntax, next_tag, element):
    def write_film(film):
        film.file_meta.TransferSyntaxUID = syntax
        path = save_dataset(film, tmp_path / "film")
        path.write_bytes(path.read_bytes().replace(next_tag, element + next_tag, 1))
        assert read_header(path).Modality == "CR"
        return path

    pixels = np.zeros((2500, 2500), np.uint16)  # a misaligned scan would count black pixels as empty elements
    pixels[-256:, :240] = make_chest_pixels()
    check_structure(write_film(make_chest_film(pixels=pixels)))
    with pytest.raises(FilmDeclinedError, match="more than 64 deep"):
        check_structure(write_film(make_nested_film(MAX_DEPTH + 1)))


def test_header_size_limit_excludes_pixel_data(tmp_path):
    def write_large_element(tag):
        path = write_film_with_element(tmp_path / "film", encode_element_header(tag, b"OB", MAX_HEADER_MB * 10**6))
        with path.open("ab") as file:
            file.truncate((MAX_HEADER_MB + 1) * 10**6)
        return path

    check_structure(write_large_element(0x7FE00010))
    with pytest.raises(FilmDeclinedError, match="more than 128 MB besides its pixels"):
        check_structure(write_large_element(0x00420011))


def test_preallocated_file_of_zeros_is_incomplete(tmp_path, monkeypatch):
    monkeypatch.setattr(structure_limits, "MAX_ELEMENTS", 1000)
    with pytest.raises(FilmIncompleteError):
        check_structure(write_film_with_element(tmp_path / "film", bytes(8 * 1000)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_depth_agrees_with_pydicom_on_bundled_test_files(monkeypatch):
    """Each file passes if MAX_DEPTH is the depth that pydicom finds, and fails if it is one less."""

    def measure_depth(dataset):
        sequences = [element.value for element in dataset if element.VR == "SQ"]
        return max((1 + max(map(measure_depth, items), default=0) for items in sequences), default=0)

    depths = []
    for path in sorted(Path(get_testdata_file("CT_small.dcm", download=False)).parent.glob("*.dcm")):
        try:
            depth = measure_depth(read_header(path))
        except Exception:  # some files are corrupt on purpose
            continue
        depths.append(depth)
        monkeypatch.setattr(structure_limits, "MAX_DEPTH", depth)
        check_structure(path)
        if depth:
            monkeypatch.setattr(structure_limits, "MAX_DEPTH", depth - 1)
            with pytest.raises(FilmDeclinedError):
                check_structure(path)
    assert len(depths) > 50
    assert max(depths) > 3


@pytest.mark.slow
def test_corrupt_file_raises_only_film_errors(tmp_path):
    path = tmp_path / "film"
    content = save_dataset(make_nested_film(3), path).read_bytes()[:1500]

    @given(st.integers(0, 1500), st.binary(max_size=12), st.integers(0, 1500))
    def check_corruption(offset, noise, length):
        path.write_bytes((content[:offset] + noise + content[offset + len(noise) :])[:length])
        with suppress(FilmDeclinedError, FilmFailedError):
            check_structure(path)

    check_corruption()


def test_object_past_limit_is_rejected_unparsed_from_network_and_directory(
    start_scp, database, completion_tracker, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)
    for module, reader_name in [(store_request, "read_header"), (ingest, "read_header"), (watcher, "check_complete")]:
        monkeypatch.setattr(module, reader_name, lambda _: pytest.fail("the file was parsed"))
    path = save_dataset(make_nested_film(MAX_DEPTH + 1), tmp_path / "in/film")

    with open_association(start_scp()) as association:
        assert association.send_c_store(path).Status == 0xC000
    assert "answered C000 to MODALITY at 127.0.0.1: the object has sequences more than 64 deep" in caplog.text

    (entry,) = DirectoryScanner([str(path)]).scan_all()
    assert not watcher._is_truncated(entry)
    assert ingest.InPlaceIngestor(database, completion_tracker).ingest_file(entry, session=None)
    assert "an input file is skipped: the object has sequences more than 64 deep" in caplog.text
    assert query_database(database.directory, "SELECT * FROM instances") == []


def test_oversized_watched_file_is_not_copied(database, completion_tracker, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "cxrd")
    monkeypatch.setattr(PartialFile, "write", lambda *_: pytest.fail("the file was copied"))
    path = save_dataset(make_chest_film(pixels=make_chest_pixels(size=800)), tmp_path / "film")
    (entry,) = DirectoryScanner([str(path)]).scan_all()
    spool = Spool(database.directory, min_free_mb=0, max_object_mb=1)
    ingest.SpoolingIngestor(database, completion_tracker, spool, 9).ingest_file(entry, session=None)
    assert "the object is larger than max_object_mb" in caplog.text
