"""MLLP framing."""

import socket

import pytest

from cxrd.hl7.mllp import MllpConnection
from tests.support.hl7 import build_frame


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 7, 100])
def test_receive_frame_applies_exact_size_limit_for_any_chunk_size(chunk_size):
    messages = [b"12\x1c45", b"123456", b"1234\x1cx\r" * 3, b"", b"1"]
    stream = bytearray(b"\n".join(map(build_frame, messages)))

    class ChunkedSocket(socket.socket):
        def recv(self, _size):
            chunk = bytes(stream[:chunk_size])
            del stream[:chunk_size]
            return chunk

    with ChunkedSocket() as connection:
        mllp_connection = MllpConnection(connection, max_bytes=5, timeout_s=60)
        frames = list(iter(lambda: mllp_connection.receive_frame(60), None))

    assert [frame.data if frame.is_complete else None for frame in frames] == [messages[0], None, None, b"", b"1"]
