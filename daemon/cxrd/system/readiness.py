"""Tells a parent process that `cxrd serve` is ready, and on which addresses it listens.

The parent passes the write end of a pipe and puts its descriptor number in `CXRD_READY_FD`. The daemon writes one JSON
object to it, such as {"dicom": "127.0.0.1:11112", "hl7": null, "http": null}, and closes it. End of file without data
means that the daemon exited during start-up. This is how a parent learns the ports that `port = 0` selected.
"""

import json
import os
from dataclasses import asdict, dataclass
from typing import IO

from cxrd_models.errors import SetupError

READY_FD_VARIABLE = "CXRD_READY_FD"


@dataclass(frozen=True)
class ListenerAddresses:
    """The HOST:PORT of each listener, or None for one that is not configured."""

    dicom: str
    hl7: str | None = None
    http: str | None = None

    @property
    def dicom_port(self) -> int:
        return int(self.dicom.rpartition(":")[2])


def open_ready_pipe() -> IO[bytes] | None:
    """Open the descriptor in `CXRD_READY_FD`, or return None if the variable is not set.

    Call this before opening files and sockets, one of which could otherwise get a number that the parent never passed.
    """
    value = os.environ.pop(READY_FD_VARIABLE, "")
    if not value:
        return None
    try:
        return os.fdopen(int(value), "wb", buffering=0)
    except (ValueError, OSError):
        raise SetupError(f"{READY_FD_VARIABLE}={value} is not an open file descriptor") from None


def write_addresses(pipe: IO[bytes], addresses: ListenerAddresses) -> None:
    """Write `addresses` and close `pipe`."""
    with pipe:
        pipe.write(json.dumps(asdict(addresses)).encode() + b"\n")


def read_addresses(pipe: IO[bytes]) -> ListenerAddresses | None:
    """Block until the daemon is ready. Returns None if it exits first."""
    line = pipe.readline()
    return ListenerAddresses(**json.loads(line)) if line else None
