"""The same objects and storage faults through C-STORE, STOW-RS, a watched directory and `batch`."""

import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from numpy.testing import assert_array_equal
from pydicom import Dataset, uid

from cxrd.intake.directory.scanner import DirectoryScanner
from cxrd.intake.ingest import InPlaceIngestor
from cxrd.intake.structure_limits import MAX_DEPTH
from cxrd.storage.database import Database
from cxrd_models.films import read_film, read_header
from tests.support.black_edges import make_film_with_aligned_black_edge
from tests.support.dicom_peers import send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.processes import query_database
from tests.support.storage_scp import make_small_film, run_storage_scp
from tests.support.web import post_stow, serve_http

OUT_OF_RESOURCES = 0xA700


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """The HTTP server and a DICOM listener at `dicom_port`, on one database. `max_object_mb` is 1."""
    with (
        serve_http(tmp_path_factory.mktemp("routes")) as web,
        run_storage_scp(web.service.database, max_object_mb=1) as web.dicom_port,
    ):
        yield web


@pytest.fixture(params=["C-STORE", "STOW-RS", "watched directory", "batch"])
def route(request):
    return request.param


@pytest.fixture
def store_object(route, web, tmp_path):
    """Return a function that sends a data set by `route`, and returns its stored file's path, or None."""
    database, ingestor = web.service.database, web.service.ingestor
    if route == "batch":
        ingestor = InPlaceIngestor(database, ingestor.completion_tracker)

    def send_dataset(dataset):
        if route == "C-STORE":
            send_instances(web.dicom_port, dataset)
        elif route == "STOW-RS":
            post_stow(web.client, dataset)
        else:
            (entry,) = DirectoryScanner([str(save_dataset(dataset, tmp_path / dataset.SOPInstanceUID))]).scan_all()
            ingestor.ingest_file(entry, session=None)
        table = "dictations" if dataset.Modality == "SR" else "instances"
        sql = f"SELECT path FROM {table} WHERE sop_instance_uid = '{dataset.SOPInstanceUID}'"
        return next((database.directory / path.decode() for (path,) in query_database(database.directory, sql)), None)

    return send_dataset


def deflate_dataset(dataset):
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    return dataset


def test_deflated_film_and_sr_are_read(store_object, tmp_path):
    film = make_chest_film()
    expected = read_film(save_dataset(film, tmp_path / "uncompressed")).picture

    assert_array_equal(read_film(store_object(deflate_dataset(film))).picture, expected)
    assert "ContentSequence" in read_header(store_object(deflate_dataset(make_text_sr("Clear.", film))))


def test_size_and_depth_limits_apply_after_inflation(store_object, route):
    nested_film = parent = make_small_film()
    for _ in range(MAX_DEPTH + 1):
        parent.ContentSequence = [Dataset()]
        (parent,) = parent.ContentSequence
    assert store_object(deflate_dataset(nested_film)) is None

    large_film = deflate_dataset(make_small_film(PixelData=bytes(1_100_000)))
    assert (store_object(large_film) is None) == (route != "batch")  # `batch` has no max_object_mb


def test_film_whose_black_edge_starts_at_block_boundary_is_read(store_object):
    assert read_film(store_object(make_film_with_aligned_black_edge())).picture.any()


def test_film_from_c_store_is_complete_with_zeros_at_any_offset(web):
    film = make_chest_film(SOPInstanceUID="1.2.3.1")
    sql = "SELECT path FROM instances WHERE sop_instance_uid LIKE '1.2.3._' ORDER BY id DESC"

    def store_film():
        assert send_instances(web.dicom_port, film) == [0]
        return web.service.database.directory / query_database(web.service.database.directory, sql)[0][0].decode()

    zero_count = store_film().stat().st_size - 25 * 4096
    film.SOPInstanceUID, film.PixelData = "1.2.3.2", film.PixelData[:-zero_count] + bytes(zero_count)
    path = store_film()

    assert len(path.read_bytes().rstrip(b"\0")) % 4096 in (0, 4095)
    assert read_film(path).picture.any()


def test_key_object_selection_document_is_accepted_over_network(web):
    document = make_text_sr("Clear.", make_small_film(), Modality="KO")
    document.SOPClassUID = document.file_meta.MediaStorageSOPClassUID = uid.KeyObjectSelectionDocumentStorage
    assert send_instances(web.dicom_port, document) == [0]
    assert post_stow(web.client, document).status_code == 200


def test_locked_database_fails_health_and_refuses_senders_promptly(web, monkeypatch):
    monkeypatch.setattr(web.service.database, "_busy_timeout_s", 0.1)
    with closing(sqlite3.connect(web.service.database.directory / "ledger.sqlite")) as other_process:
        other_process.execute("BEGIN IMMEDIATE")
        health = web.client.get("/healthz")
        assert (health.status_code, health.json()["status"]) == (503, "failing")
        assert "locked by another process" in health.text
        assert "cxrd_faults 1.0" in web.client.get("/metrics").text
        assert send_instances(web.dicom_port, make_small_film()) == [OUT_OF_RESOURCES]
        assert post_stow(web.client, make_small_film()).status_code == 503

    assert web.client.get("/healthz").status_code == 200
    assert send_instances(web.dicom_port, make_small_film()) == [0]


def test_timeouts_of_concurrent_transactions_do_not_add_up(database):
    def begin_transaction(_):
        with pytest.raises(sqlite3.OperationalError, match="locked"), blocked_database.transaction():
            pass

    with closing(Database(database.directory, busy_timeout_s=0.1)) as blocked_database, database.transaction():
        started_at = time.monotonic()
        with ThreadPoolExecutor(8) as executor:
            list(executor.map(begin_transaction, range(100)))
        assert 0.1 <= time.monotonic() - started_at < 5


def test_unwritable_spool_fails_health(web):
    partial_directory = web.service.database.directory / "spool/partial"
    shutil.rmtree(partial_directory)
    health = web.client.get("/healthz")
    partial_directory.mkdir()

    assert (health.status_code, health.json()["status"]) == (503, "failing")
    assert "Nothing can be stored" in health.text
