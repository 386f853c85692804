"""A small disk for the daemon's state: a tmpfs in a mount namespace that a helper process holds across restarts."""

import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.processes import has_exited
from tests.support.requirements import require_program

# SQLite resolves symbolic links, so it cannot open the database through /proc. The helper runs the queries instead.
_HELPER_SCRIPT = """
import contextlib, json, sqlite3, sys
print("mounted", flush=True)
for sql in sys.stdin:
    try:
        with contextlib.closing(sqlite3.connect("state/ledger.sqlite")) as db:
            print(json.dumps(db.execute(sql).fetchall(), default=bytes.decode), flush=True)
    except sqlite3.Error as error:
        print(json.dumps([[str(error)]]), flush=True)
"""
_REFILL_INTERVAL_S = 0.005


class TmpfsDisk:
    """Mounted at `work_directory`/state for a command that starts with `command_prefix`.

    This process reaches it at `state_directory`.
    """

    def __init__(self, work_directory, size_mb):
        (work_directory / "state").mkdir()
        mount_script = f'mount -t tmpfs -o size={size_mb}m none state && exec "$@"'
        command = [
            require_program("unshare"),
            "-rm",
            "sh",
            "-c",
            mount_script,
            "sh",
            sys.executable,
            "-c",
            _HELPER_SCRIPT,
        ]
        self._helper = subprocess.Popen(
            command, cwd=work_directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        if not self._helper.stdout.readline():
            self._helper.communicate()
            pytest.skip("a tmpfs cannot be mounted in a user namespace on this system")
        nsenter_options = [f"--target={self._helper.pid}", "--user", "--mount", "--wd", "--preserve-credentials"]
        self.command_prefix = [require_program("nsenter"), *nsenter_options]
        self.state_directory = Path(f"/proc/{self._helper.pid}/cwd/state")
        self._query_lock = threading.Lock()
        self._full_until = 0

    def query_database(self, sql):
        """Return the rows of `sql`. If it fails, the only row is the error message."""
        with self._query_lock:
            print(" ".join(sql.split()), file=self._helper.stdin, flush=True)
            return [tuple(row) for row in json.loads(self._helper.stdout.readline())]

    def has_been_full_since(self, monotonic_time):
        return self._full_until >= monotonic_time

    @contextmanager
    def fill_disk(self, free_bytes=0):
        """Allocate all but `free_bytes`, and any space that is freed meanwhile, as another program's log might."""
        stop_event, filler_path = threading.Event(), self.state_directory / "filler"

        def allocate_free_space():
            with suppress(OSError):
                excess_bytes = shutil.disk_usage(self.state_directory).free - free_bytes
                if excess_bytes > 0:
                    os.posix_fallocate(filler_file.fileno(), filler_path.stat().st_size, excess_bytes)

        def allocate_until_stopped():
            while not stop_event.wait(_REFILL_INTERVAL_S):
                allocate_free_space()

        self._full_until = math.inf
        with filler_path.open("wb") as filler_file:
            allocate_free_space()
            if not free_bytes:
                # Otherwise SQLite would reuse the allocated part of its write-ahead log, and get no error.
                self.query_database("PRAGMA wal_checkpoint(TRUNCATE)")
                allocate_free_space()
            thread = threading.Thread(target=allocate_until_stopped)
            thread.start()
            try:
                yield
            finally:
                stop_event.set()
                thread.join()
                filler_path.unlink()
        self._full_until = time.monotonic()

    def list_processes(self):
        """Return the running processes in the mount namespace, except the helper."""
        namespace = _get_mount_namespace(self._helper.pid)
        return [
            process
            for process in psutil.process_iter()
            if process.pid != self._helper.pid
            and _get_mount_namespace(process.pid) == namespace
            and not has_exited(process)
        ]

    def close(self):
        self._helper.communicate()


def _get_mount_namespace(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/ns/mnt").readlink()
    return None
