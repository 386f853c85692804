"""Starts a worker process. The imports are light, so that the daemon and the worker can load in parallel."""

import os
import subprocess
import sys
from enum import StrEnum
from multiprocessing.connection import Pipe
from pathlib import Path

_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC")  # only the daemon may notify systemd
# Indexes of state, utime and stime among the fields of /proc/PID/stat that follow the command name. See proc(5).
_STATE_INDEX = 0
_USER_TIME_INDEX = 11
_SYSTEM_TIME_INDEX = 12


class WorkerRole(StrEnum):
    """The kind of jobs that a worker runs. Only ANALYSIS loads the image encoder."""

    ANALYSIS = "analysis"
    DRAFTS = "drafts"
    PREVIEWS = "previews"


class WorkerProcess:
    """A `cxrd.worker` child process and the pipe to it.

    Create it on a long-lived thread: the kernel kills the child when that thread exits.
    """

    def __init__(self, role: WorkerRole = WorkerRole.ANALYSIS) -> None:
        self.role = role
        self._cpu_ticks = 0
        self.pipe, child_pipe = Pipe()
        with child_pipe:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "cxrd.worker", role, str(child_pipe.fileno())],
                pass_fds=[child_pipe.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if name not in _SYSTEMD_VARIABLES},
                # A new process group keeps Ctrl-C from the worker. A new session would also give it its own
                # scheduler autogroup, which cancels its niceness.
                process_group=0,
            )

    def has_used_cpu(self) -> bool:
        """Return whether the process has used CPU time since the previous call."""
        fields = self._read_stat_fields()
        previous_ticks = self._cpu_ticks
        self._cpu_ticks = int(fields[_USER_TIME_INDEX]) + int(fields[_SYSTEM_TIME_INDEX])
        return self._cpu_ticks > previous_ticks

    def is_sleeping(self) -> bool:
        """Return whether the main thread waits for an event, and not for a processor or a disk."""
        return self._read_stat_fields()[_STATE_INDEX] == b"S"

    def _read_stat_fields(self) -> list[bytes]:
        return Path(f"/proc/{self.popen.pid}/stat").read_bytes().rpartition(b")")[2].split()

    def close(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self.pipe.close()
