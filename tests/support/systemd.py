"""Reads the unit files, and fakes systemd's side of the notify protocol. Nothing contacts a real service manager."""

import socket
import struct
import subprocess
import time
import uuid
from collections import defaultdict
from pathlib import Path

from tests.support.processes import TIMEOUT_S
from tests.support.requirements import require_program

UNIT_DIRECTORY = Path(__file__).resolve().parents[2] / "systemd"
WATCHDOG_S = 1
_UCRED = struct.Struct("iII")  # process, user and group ID


def read_unit_settings(*file_names):
    """Return the values of each key in the unit files, in order."""
    values_by_key = defaultdict(list)
    for file_name in file_names:
        for line in (UNIT_DIRECTORY / file_name).read_text().splitlines():
            if "=" in line and not line.startswith("#"):
                key, _, value = line.partition("=")
                values_by_key[key].append(value)
    return values_by_key


def run_systemd_analyze(*arguments):
    """Run systemd-analyze. Use only the subcommands that work offline."""
    return subprocess.run([require_program("systemd-analyze"), *map(str, arguments)], capture_output=True, text=True)


class FakeSystemd:
    """A notify socket. `messages` holds the fields of each message read so far, and `sender_pids` their senders."""

    def __init__(self, address=None):
        address = address or f"@cxrd-test-{uuid.uuid4()}"
        self.environment = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": str(WATCHDOG_S * 1_000_000)}
        self.messages = []
        self.sender_pids = set()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(address.replace("@", "\0"))

    def close(self):
        self._socket.close()

    def drain_messages(self):
        """Return the messages that are waiting in the socket."""
        return list(iter(lambda: self._read_message(0), None))

    def wait_for_field(self, field):
        """Return the next message that has `field`."""
        message = self._find_message(field, TIMEOUT_S)
        assert message, f"no {field} after {self.messages[-5:]}"
        return message

    def assert_field_repeats(self, field):
        """Assert that new messages with `field` keep arriving for longer than the watchdog timeout."""
        self.drain_messages()
        for _ in range(6):  # at least a quarter of the timeout apart
            self.wait_for_field(field)

    def assert_field_stops(self, field):
        """Assert that the watchdog timeout passes without `field`, after at most two messages that were in flight."""
        self.drain_messages()
        assert not all(self._find_message(field, WATCHDOG_S) for _ in range(3)), f"{field} is still being sent"

    def _find_message(self, field, timeout_s):
        deadline = time.monotonic() + timeout_s
        while message := self._read_message(deadline - time.monotonic()):
            if field in message:
                return message
        return None

    def _read_message(self, timeout_s):
        self._socket.settimeout(max(timeout_s, 0))
        try:
            data, ancillary_data, _, _ = self._socket.recvmsg(4096, socket.CMSG_SPACE(_UCRED.size))
        except (TimeoutError, BlockingIOError):
            return None
        ((_, _, credentials),) = ancillary_data
        process_id, _, _ = _UCRED.unpack(credentials)
        self.sender_pids.add(process_id)
        message = dict(line.split("=", 1) for line in data.decode().split("\n"))
        self.messages.append(message)
        return message
