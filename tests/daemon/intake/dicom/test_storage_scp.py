"""What the SCP stores, and the status that it returns."""

import errno
import os
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread, uid
from pynetdicom import _config

from cxrd.intake.instance_metadata import read_instance_metadata
from cxrd_models.films import read_header
from tests.support.dicom_peers import capture_store_pdus, open_association, send_instances
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.processes import query_database, wait_until
from tests.support.storage_scp import (
    A_ABORT,
    A_ASSOCIATE_AC,
    P_DATA_TF,
    PDU_HEADER,
    connect_socket,
    encode_pdu,
    exchange_pdu,
    make_small_film,
)


def list_spool_files(database):
    """Return the complete and the partial files."""
    return [path for path in (database.directory / "spool").rglob("*") if path.is_file()]


def test_success_status_follows_fsync_of_file_and_directory(start_scp, database, monkeypatch):
    def record_fsync(descriptor):
        original_fsync(descriptor)
        synced_inodes.append(os.fstat(descriptor).st_ino)

    port, synced_inodes, original_fsync = start_scp(), [], os.fsync
    monkeypatch.setattr(os, "fsync", record_fsync)
    film = make_chest_film()
    assert send_instances(port, film) == [0]
    (path,) = list_spool_files(database)
    assert synced_inodes == [path.stat().st_ino, path.parent.stat().st_ino]
    assert dcmread(path) == film
    rows = query_database(database.directory, "SELECT actor, status FROM instances, audit_events")
    assert rows == [("MODALITY", "queued")]


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_spool_path_never_contains_uid(start_scp, database, tmp_path):
    film = make_chest_film(SOPInstanceUID="../../escape", StudyInstanceUID="../study")
    assert send_instances(start_scp(), film) == [0]
    assert [len(path.stem) for path in list_spool_files(database)] == [64]
    assert list(tmp_path.iterdir()) == [database.directory]


@pytest.mark.parametrize("limit", [{"min_free_mb": 10**12}, {"max_object_mb": 1}])
def test_scp_returns_a700_and_stores_nothing_past_space_limit(start_scp, database, limit):
    assert send_instances(start_scp(**limit), make_chest_film(pixels=make_chest_pixels(size=800))) == [0xA700]
    assert list_spool_files(database) == []
    assert query_database(database.directory, "SELECT * FROM instances") == []


def test_scp_returns_a700_if_database_is_read_only(start_scp, database):
    port = start_scp()
    with database.transaction() as db:
        db.execute("PRAGMA query_only = ON")
    assert send_instances(port, make_chest_film()) == [0xA700]


@pytest.mark.parametrize(
    ("module", "function_name"), [(tempfile, "mkstemp"), (os, "write"), (os, "fsync"), (os, "rename")]
)
def test_scp_returns_a700_only_while_spool_is_read_only(start_scp, database, monkeypatch, module, function_name):
    def raise_read_only_error(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    film = make_chest_film()
    with open_association(start_scp()) as association:
        with monkeypatch.context() as patch:  # file modes would not restrict root
            patch.setattr(module, function_name, raise_read_only_error)
            assert association.send_c_store(film).Status == 0xA700
        assert list_spool_files(database) == []
        assert association.send_c_store(film).Status == 0
    assert list(map(dcmread, list_spool_files(database))) == [film]


def test_scp_rejects_truncated_and_mislabelled_data_sets(start_scp, database, tmp_path, monkeypatch):
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)  # sends a file without parsing it
    content = save_dataset(make_chest_film(), tmp_path / "film").read_bytes()
    (tmp_path / "truncated").write_bytes(content[: content.index(b"Phantom^") + 3])
    head, _, tail = content.rpartition(uid.ComputedRadiographyImageStorage.encode())
    (tmp_path / "mislabelled").write_bytes(head + uid.CTImageStorage.encode() + tail)
    with open_association(start_scp()) as association:
        assert association.send_c_store(tmp_path / "truncated").Status == 0xC000
        assert association.send_c_store(tmp_path / "mislabelled").Status == 0xA900
    assert list_spool_files(database) == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_request_without_instance_uid_aborts_and_logs_sender(start_scp, open_connection, database, caplog):
    port, film = start_scp(), make_small_film()
    request, *store_pdus, _ = capture_store_pdus(port, film)
    connection = open_connection(port)
    assert exchange_pdu(connection, request)[0] == A_ASSOCIATE_AC
    connection.sendall(b"".join(store_pdus).replace(film.SOPInstanceUID.encode(), bytes(len(film.SOPInstanceUID))))
    wait_until(lambda: "the association with MODALITY at 127.0.0.1 was aborted" in caplog.text)
    assert list(map(dcmread, list_spool_files(database))) == [film]


def test_scp_stores_both_films_that_share_instance_uid(start_scp, database, caplog):
    first = make_chest_film()
    uids = {"SOPInstanceUID": first.SOPInstanceUID, "StudyInstanceUID": first.StudyInstanceUID}
    second = make_chest_film(pixels=make_chest_pixels(1), **uids)
    assert send_instances(start_scp(), first, second) == [0, 0]
    assert {dcmread(path).PixelData for path in list_spool_files(database)} == {first.PixelData, second.PixelData}
    assert "film 2 has the SOP Instance UID of film 1" in caplog.text


@pytest.mark.parametrize("ending", ["close", "abort", pytest.param("stall", marks=pytest.mark.slow), "oversized PDU"])
def test_interrupted_transfer_leaves_no_partial_file(start_scp, open_connection, database, ending):
    port = start_scp(max_pdu_bytes=16384, idle_timeout_s=1 if ending == "stall" else 600)
    request, *store_pdus = capture_store_pdus(port, make_chest_film())
    connection = open_connection(port)
    exchange_pdu(connection, request)
    connection.sendall(b"".join(store_pdus[:3]))
    wait_until(lambda: len(list_spool_files(database)) == 2)
    final_data = {
        "abort": encode_pdu(A_ABORT, bytes(4)),
        "stall": store_pdus[3][:100],
        "oversized PDU": PDU_HEADER.pack(P_DATA_TF, 1 << 31),
    }
    if ending == "close":
        connection.close()
    else:
        connection.sendall(final_data[ending])
    wait_until(lambda: len(list_spool_files(database)) == 1)


@pytest.mark.slow
def test_stored_file_and_digest_are_independent_of_fragmentation(start_scp, database, tmp_path):
    port, film = start_scp(), make_chest_film(pixels=make_chest_pixels(size=400))
    request, command, data_pdu, release = capture_store_pdus(port, film)
    context_id, encoded_dataset = data_pdu[10], data_pdu[12:]
    film_path = save_dataset(film, tmp_path / "film")
    expected_digest = read_instance_metadata(film_path, read_header(film_path)).digest

    def encode_pdv(fragment, *, is_last):
        return struct.pack(">LBB", len(fragment) + 2, context_id, 0b10 if is_last else 0) + fragment

    @settings(max_examples=20)
    @given(st.lists(st.tuples(st.integers(0, 40_000), st.booleans()), max_size=20))
    def check_fragmentation(fragments):
        pdu_bodies, offset = [command[PDU_HEADER.size :]], 0
        for size, starts_pdu in fragments:
            if starts_pdu:
                pdu_bodies.append(b"")
            pdu_bodies[-1] += encode_pdv(encoded_dataset[offset : offset + size], is_last=False)
            offset += size
        pdu_bodies.append(encode_pdv(encoded_dataset[offset:], is_last=True))
        list_spool_files(database)[0].unlink()
        with connect_socket(port) as connection:
            for data in (request, b"".join(encode_pdu(P_DATA_TF, body) for body in pdu_bodies), release):
                assert exchange_pdu(connection, data)[0] != A_ABORT
        (path,) = list_spool_files(database)
        assert path.stem == expected_digest
        assert dcmread(path) == film

    check_fragmentation()


def test_partial_files_are_deleted_at_start(start_scp, database):
    (database.directory / "spool/partial").mkdir(parents=True)
    (database.directory / "spool/partial/abandoned").write_bytes(b"half")
    start_scp()
    assert list_spool_files(database) == []


def test_abort_completes_study(start_scp, completion_tracker):
    with open_association(start_scp()) as association:
        association.send_c_store(make_chest_film())
        assert completion_tracker.get_remaining_s(1) == 5
        association.abort()
    wait_until(lambda: completion_tracker.get_remaining_s(1) == 0)


@pytest.mark.slow
def test_concurrent_senders_store_each_content_once(start_scp, database):
    port, shared_film = start_scp(), make_chest_film(99)
    with ThreadPoolExecutor(12) as pool:
        statuses = list(pool.map(lambda seed: send_instances(port, shared_film, make_chest_film(seed)), range(12)))
    assert statuses == [[0, 0]] * 12
    assert len(list_spool_files(database)) == 13
    assert query_database(database.directory, "SELECT count(*) FROM instances") == [(13,)]
