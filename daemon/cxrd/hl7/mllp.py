"""The Minimal Lower Layer Protocol (MLLP), which sends each message in one frame."""

import errno
import socket
import time
from dataclasses import dataclass, field

_FRAME_START, _FRAME_END = b"\x0b", b"\x1c\r"
_PADDING_BYTES = b"\r\n\0 "  # tolerated between frames
_RECEIVE_BYTES = 1 << 18


@dataclass(frozen=True)
class MllpFrame:
    """A received frame. If it exceeded the size limit, `is_complete` is False and `data` is truncated."""

    data: bytes = field(repr=False)
    is_complete: bool


class MllpConnection:
    """Sends and receives frames on a socket.

    Methods raise OSError, or TimeoutError if one frame takes more than `timeout_s` in total.
    """

    def __init__(self, connection: socket.socket, max_bytes: int, timeout_s: float) -> None:
        self._connection = connection
        self._max_bytes = max_bytes
        self._timeout_s = timeout_s
        self._buffer = bytearray()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send_message(self, message: bytes) -> None:
        self._connection.settimeout(self._timeout_s)
        self._connection.sendall(_FRAME_START + message + _FRAME_END)

    def receive_frame(self, idle_timeout_s: float) -> MllpFrame | None:
        """Return the next frame, or None if the peer closes or no frame starts within `idle_timeout_s`."""
        if not self._wait_for_frame_start(time.monotonic() + idle_timeout_s):
            return None
        deadline = time.monotonic() + self._timeout_s
        search_offset, is_truncated = 0, False
        while (end_offset := self._buffer.find(_FRAME_END, search_offset)) < 0:
            if len(self._buffer) > self._max_bytes + len(_FRAME_END):
                # Discard the excess but read on, so that the sender gets an ACK. The last byte may start _FRAME_END.
                is_truncated = True
                del self._buffer[self._max_bytes : -1]
            search_offset = len(self._buffer) - 1
            if not self._fill_buffer(deadline):
                raise OSError(errno.EPIPE, "the peer closed the connection inside a message")
        data = bytes(self._buffer[len(_FRAME_START) : end_offset])
        del self._buffer[: end_offset + len(_FRAME_END)]
        return MllpFrame(data, is_complete=not is_truncated and len(data) <= self._max_bytes)

    def _wait_for_frame_start(self, deadline: float) -> bool:
        """Skip padding up to the start of a frame. Return False at `deadline`, or if the peer closes.

        Any other byte is an error. Otherwise a web page could POST a message to a loopback port.
        """
        while not self._buffer.startswith(_FRAME_START):
            if not self._buffer:
                try:
                    if not self._fill_buffer(deadline):
                        return False
                except TimeoutError:
                    return False
            elif self._buffer[0] not in _PADDING_BYTES:
                raise OSError(
                    errno.EPROTO, "the peer does not speak MLLP; check its framing, and that both or neither use TLS"
                )
            self._buffer = self._buffer.lstrip(_PADDING_BYTES)
        return True

    def _fill_buffer(self, deadline: float) -> bool:
        """Append one read to the buffer. Return False if the peer has closed the connection."""
        remaining_s = deadline - time.monotonic()
        if remaining_s <= 0:
            raise TimeoutError
        self._connection.settimeout(remaining_s)
        # Disable delayed ACKs: a sender that writes a frame in parts waits for each part's ACK (Nagle's algorithm).
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        chunk = self._connection.recv(_RECEIVE_BYTES)
        self._buffer += chunk
        return bool(chunk)
