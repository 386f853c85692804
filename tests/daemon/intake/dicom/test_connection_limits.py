"""The resources that idle, slow and misbehaving peers can use."""

import gc
import re
import socket
import ssl
import struct
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from pydicom import uid
from pynetdicom import timer

from cxrd.net import connection_limiter
from tests.support.dicom_peers import capture_store_pdus, open_association, send_instances
from tests.support.images import make_chest_film, save_dataset
from tests.support.processes import TIMEOUT_S, wait_until
from tests.support.requirements import require_program
from tests.support.storage_scp import (
    A_ABORT,
    A_ASSOCIATE_AC,
    A_ASSOCIATE_RQ,
    P_DATA_TF,
    PDU_HEADER,
    SUCCESS_STATUS_ELEMENT,
    can_associate,
    connect_socket,
    encode_pdu,
    exchange_pdu,
    make_small_film,
    make_tls_options,
    read_until_closed,
)


def capture_association_request(port):
    return capture_store_pdus(port, make_small_film())[0]


def make_client_hello(context):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="cxrd").do_handshake()
    return outgoing.read()


@pytest.mark.slow
@pytest.mark.parametrize("uses_tls", [False, True])
def test_stalled_connections_use_no_slot_and_expire(start_scp, open_connection, tls, modality_credentials, uses_tls):
    context = modality_credentials.create_context() if uses_tls else None
    request = capture_association_request(start_scp())
    # The last one calls another AE title, and stalls before it can be rejected.
    partial_requests = [b"", request[:1], request[:-1], request.replace(b"CXRD", b"ELSE") + bytes([P_DATA_TF])]
    for timeout_s in (600, 1):
        settings = {"max_associations": 1, "request_timeout_s": timeout_s, "idle_timeout_s": 600}
        port = start_scp(tls=tls if uses_tls else None, **settings)
        stalled_connections = [open_connection(port, data, context=context) for data in partial_requests]
        if uses_tls:
            hello = make_client_hello(context)
            stalled_connections += [open_connection(port, data) for data in (b"", hello[:20], hello)]
        assert send_instances(port, make_small_film(), **make_tls_options(context)) == [0]
    for connection in stalled_connections:
        assert not read_until_closed(connection).startswith(bytes([A_ASSOCIATE_AC]))


def test_pending_limit_evicts_from_address_with_most_connections(start_scp, open_connection, monkeypatch, caplog):
    monkeypatch.setattr(connection_limiter, "MAX_PENDING_CONNECTIONS", 4)
    request = capture_association_request(start_scp())
    port = start_scp(request_timeout_s=600, idle_timeout_s=600)
    slow_connection = open_connection(port, request[:9])
    idle_connections = [open_connection(port, source="127.0.0.2") for _ in range(10)]
    assert [read_until_closed(connection) for connection in idle_connections[:7]] == [b""] * 7
    assert exchange_pdu(slow_connection, request[9:])[0] == A_ASSOCIATE_AC
    assert "dropped a connection from 127.0.0.2: the limit of 4 pending connections was reached" in caplog.text


@pytest.mark.slow
def test_slot_is_freed_after_release_abort_and_idle_timeout(start_scp, open_connection):
    port = start_scp(max_associations=1, idle_timeout_s=1)
    request = capture_association_request(port)
    for _ in range(3):
        assert can_associate(port)
    with open_association(port) as association:
        association.abort()
    wait_until(lambda: can_associate(port))
    assert read_until_closed(open_connection(port, request))[0] == A_ASSOCIATE_AC
    wait_until(lambda: can_associate(port))


def test_health_checks_use_no_slot_but_associations_do(start_scp, caplog):
    port = start_scp(max_associations=1)
    for data in [b"", b"GET / HTTP/1.0\r\n\r\n"] * 50:
        with connect_socket(port) as probe:
            probe.sendall(data)
    with open_association(port) as first, open_association(port) as second:
        assert first.is_established
        assert second.is_rejected
    wait_until(lambda: "Local limit exceeded" in caplog.text)


def test_scp_stores_film_while_ten_associations_are_idle(start_scp, open_connection):
    port = start_scp()
    request = capture_association_request(port)
    for _ in range(10):
        assert exchange_pdu(open_connection(port), request)[0] == A_ASSOCIATE_AC
    assert send_instances(port, make_chest_film()) == [0]


def test_association_survives_70_s_pauses_but_not_idle_timeout(start_scp, open_connection, monkeypatch, clock):
    port = start_scp()
    request, *store_pdus, _ = capture_store_pdus(port, make_small_film())
    clock.now = time.time()
    monkeypatch.setattr(timer, "time", SimpleNamespace(time=clock))
    connection = open_connection(port)
    assert exchange_pdu(connection, request)[0] == A_ASSOCIATE_AC
    for _ in range(3):
        clock.now += 70
        assert send_instances(port, make_small_film()) == [0]  # meanwhile the idle association's timer is checked
        assert SUCCESS_STATUS_ELEMENT in exchange_pdu(connection, b"".join(store_pdus))
    clock.now += 121
    assert connection.recv(4096)[0] == A_ABORT


@pytest.mark.slow
def test_single_bytes_do_not_extend_idle_timeout(start_scp, open_connection):
    def is_closed_by_peer():
        try:
            connection.sendall(b"\0")
        except ConnectionError:
            return True
        return False

    port = start_scp(idle_timeout_s=0.5)
    request = capture_association_request(port)
    connection = open_connection(port)
    assert exchange_pdu(connection, request)[0] == A_ASSOCIATE_AC
    connection.sendall(PDU_HEADER.pack(P_DATA_TF, 1 << 20))
    wait_until(is_closed_by_peer)


def test_oversized_association_request_is_refused_from_header(start_scp, open_connection, caplog):
    connection = open_connection(start_scp(request_timeout_s=600), PDU_HEADER.pack(A_ASSOCIATE_RQ, 1 << 21))
    assert read_until_closed(connection) == b""
    assert "the association request of 2,097,152 bytes exceeds 1 MiB" in caplog.text


@pytest.mark.parametrize(
    ("stream_name", "message"),
    [
        ("command", "not a C-STORE data set exceeds 1 MiB"),
        ("data set without command", "not a C-STORE data set exceeds 1 MiB"),
        ("object", "twice max_object_mb=1"),
        ("commands without data sets", "more than 8 C-STORE requests incomplete"),
    ],
)
def test_unbounded_stream_aborts_association(start_scp, open_connection, database, caplog, stream_name, message):
    def encode_fragment(*, is_command):
        return encode_pdu(P_DATA_TF, struct.pack(">LBB", 60_002, context_id, is_command) + bytes(60_000))

    port = start_scp(max_object_mb=1, idle_timeout_s=600)
    request, command, *_ = capture_store_pdus(port, make_small_film())
    context_id = command[10]
    streams = {
        "command": encode_fragment(is_command=True) * 50,
        "data set without command": encode_fragment(is_command=False) * 50,
        "object": command + encode_fragment(is_command=False) * 50,
        "commands without data sets": command * 50,
    }
    connection = open_connection(port)
    assert exchange_pdu(connection, request)[0] == A_ASSOCIATE_AC
    with suppress(ConnectionError):
        connection.sendall(streams[stream_name])
    read_until_closed(connection)
    wait_until(lambda: message in caplog.text)
    assert list((database.directory / "spool/partial").iterdir()) == []


def test_associations_leak_no_descriptor(start_scp, cleanup):
    port, process = start_scp(), psutil.Process()
    initial_count = process.num_fds()
    gc.disable()
    cleanup.callback(gc.enable)
    for seed in range(5):
        assert send_instances(port, make_chest_film(seed)) == [0]
    wait_until(lambda: process.num_fds() <= initial_count)


def test_daemon_memory_is_bounded_for_health_checks_and_500_mb_object(start_daemon, tmp_path, cleanup):
    def run_health_checks(count):
        for _ in range(count):
            with connect_socket(port) as connection:
                connection.shutdown(socket.SHUT_WR)
                assert connection.recv(1) == b""

    def get_peak_memory_mb():
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000

    size = 500_000_000
    volume = make_small_film(SOPClassUID=uid.EnhancedCTImageStorage, PixelData=None)
    volume_path = save_dataset(volume, tmp_path / "volume")
    with volume_path.open("ab") as file:
        file.write(struct.pack("<HH2s2xL", 0x7FE0, 0x0010, b"OW", size))
        file.truncate(file.tell() + size)
    daemon = start_daemon(min_free_mb=0)
    cleanup.callback(lambda: [path.unlink() for path in daemon.state_directory.glob("spool/*.dcm")])
    port, process = daemon.port, psutil.Process(daemon.process.pid)
    send_instances(port, make_chest_film())
    daemon.wait_for_log("film 1 scored")
    run_health_checks(100)
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets VmHWM
    baseline_mb, descriptor_count = get_peak_memory_mb(), process.num_fds()

    run_health_checks(3000)
    assert get_peak_memory_mb() - baseline_mb < 3
    wait_until(lambda: process.num_fds() <= descriptor_count)

    command = [require_program("storescu"), "--required", "--call", "CXRD", "127.0.0.1", str(port), volume_path]
    subprocess.run(command, check=True, timeout=TIMEOUT_S)
    assert max(path.stat().st_size for path in daemon.state_directory.glob("spool/*.dcm")) > size
    assert get_peak_memory_mb() - baseline_mb < 30
