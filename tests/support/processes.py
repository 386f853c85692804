"""Runs the real `cxrd` command in a subprocess, and waits for its log lines."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil

TIMEOUT_S = 90  # only a failing test waits this long
CRASH_ATTRIBUTES = {"StudyDescription": "WORKER-CRASHES"}
HANG_ATTRIBUTES = {"StudyDescription": "WORKER-HANGS"}
# Inherited if the tests themselves run in a systemd unit.
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "CACHE_DIRECTORY")


def wait_until(condition):
    """Poll `condition` and return its first true value. Use it where there is no event to wait for."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {TIMEOUT_S} s"
        time.sleep(0.02)
    return value


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def query_database(state_directory, sql):
    with closing(sqlite3.connect(state_directory / "ledger.sqlite")) as db:
        return db.execute(sql).fetchall()


class Command:
    """A `cxrd` subprocess whose standard error is collected in `log`.

    `faults` names the directory of the sitecustomize module that injects faults. With the default, the worker crashes
    on a film with `CRASH_ATTRIBUTES`, hangs on one with `HANG_ATTRIBUTES`, and raises a device error while
    `device_fault_path` exists.
    """

    def __init__(self, work_directory, *arguments, wrapper=(), environment=None, faults="faults"):
        self.device_fault_path = work_directory / "device-is-broken"
        self.log = ""
        self._closed = False
        self._changed = threading.Condition()
        python_path = filter(None, [faults and str(Path(__file__).parent / faults), os.environ.get("PYTHONPATH")])
        variables = {name: value for name, value in os.environ.items() if name not in _SYSTEMD_VARIABLES}
        variables |= {"PYTHONPATH": os.pathsep.join(python_path), "DEVICE_IS_BROKEN": str(self.device_fault_path)}
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, "-m", "cxrd", *map(str, arguments)],
            cwd=work_directory,
            env=variables | (environment or {}),
            stderr=subprocess.PIPE,
            text=True,
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                with self._changed:
                    self.log += line
                    self._changed.notify_all()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def wait_for_log(self, pattern, count=1):
        """Wait until `pattern` matches the log `count` times, and return the matches."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or len(re.findall(pattern, self.log)) >= count, TIMEOUT_S)
        matches = re.findall(pattern, self.log)
        assert len(matches) >= count, f"{pattern!r} matches fewer than {count} times in:\n{self.log}"
        return matches

    @property
    def worker(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def wait(self, timeout=TIMEOUT_S):
        exit_status = self.process.wait(timeout)
        self._reader.join(TIMEOUT_S)
        return exit_status

    def stop(self):
        self.process.terminate()
        return self.wait(timeout=10)

    def kill(self):
        self.process.kill()
        self.wait()


def format_toml(settings):
    def format_value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{key} = {format_value(inner)}" for key, inner in item.items()) + "}"
        if isinstance(item, list):
            return "[" + ", ".join(map(format_value, item)) + "]"
        return json.dumps(str(item) if isinstance(item, Path) else item)

    return "".join(f"{key} = {format_value(item)}\n" for key, item in settings.items())


class Daemon(Command):
    """`cxrd serve`, with `settings` as its configuration."""

    def __init__(
        self, work_directory, bundle, *, listener=None, wrapper=(), environment=None, faults="faults", **settings
    ):
        self.state_directory = work_directory / "state"
        settings = {"bundle": bundle, "state_dir": "state", "listener": {"port": 0} | (listener or {})} | settings
        (work_directory / "cxrd.toml").write_text(format_toml(settings))
        super().__init__(
            work_directory, "serve", "--config", "cxrd.toml", wrapper=wrapper, environment=environment, faults=faults
        )

    @property
    def port(self):
        """The DICOM port, once the daemon is ready."""
        return int(self.wait_for_log(r"ready.* listening on \S+:(\d+)")[0])
