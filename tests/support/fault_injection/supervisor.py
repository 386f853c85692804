"""Restart `cxrd serve` whenever it exits, as a service manager would, and send it signals."""

import re
import signal
import threading
import time
from contextlib import suppress

import psutil

from tests.support.fault_injection.fork_server import ForkServer
from tests.support.processes import TIMEOUT_S, format_toml, wait_until

_LOG_TIMEOUT_S = 3
_IDLE_TIMEOUT_S = 1.5
_ANALYSED_FILM_PATTERN = re.compile(r"film \d+ (scored|skipped|failed)")
_RESTART_DELAY_S = 0.3  # after an exit that no signal caused
_EXIT_STATUS_BY_SIGNAL = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 0}


class _DaemonRun:
    """One process of the daemon, from start to exit."""

    def __init__(self, fork_server, on_log_line):
        self.command = fork_server.start_command("serve", "--config", "cxrd.toml")
        self.start_time = time.monotonic()
        self.is_ready = False
        self.sent_signal = None
        self.last_log_line = ""
        self._on_log_line = on_log_line
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self):
        with self.command.output as lines:
            for line in lines:
                self._on_log_line(self, line.rstrip())

    def list_workers(self):
        with suppress(psutil.NoSuchProcess):
            return self.command.process.children() if self.command.process else []
        return []

    def wait_for_exit(self):
        exit_status = self.command.wait_for_exit()
        self._reader.join(_LOG_TIMEOUT_S)  # an orphaned worker would keep the pipe open
        return exit_status


class Supervisor:
    """`log_lines` covers all runs. `unexplained_failures` has each exit or failed command that no fault explains."""

    def __init__(self, work_directory, disk, settings):
        self.log_lines = []
        self.unexplained_failures = []
        self.start_count = 1
        self._fork_server = ForkServer(work_directory, disk.command_prefix)
        self._queue_batch_size = max(1, 3 * settings["max_queue"] // 4)
        self._analysed_film_count = 0
        self._disk = disk
        self._changed = threading.Condition()
        self._is_closing = False
        self._startup_duration_s = 0
        (work_directory / "cxrd.toml").write_text(format_toml(settings))
        self._current_run = self._start_daemon()
        self._restart_thread = threading.Thread(target=self._restart_on_exit, daemon=True)
        self._restart_thread.start()

    def wait_until_ready(self):
        with self._changed:
            self._wait_for(lambda: self._current_run.is_ready or self._is_closing, "become ready")
            return self._current_run

    def get_processes(self):
        daemon_run = self.wait_until_ready()
        return {"daemon": daemon_run.command.process, "worker": wait_until(daemon_run.list_workers)[0]}

    def wait_for_next_log_line(self, pattern):
        """Return when the daemon next logs a line that matches `pattern`, or after `_LOG_TIMEOUT_S`."""
        with self._changed:
            start_index = len(self.log_lines)
            self._changed.wait_for(
                lambda: any(re.search(pattern, line) for line in self.log_lines[start_index:]), _LOG_TIMEOUT_S
            )

    def wait_for_queue_space(self):
        """Return when a batch of films has been analysed, or when none has been for `_IDLE_TIMEOUT_S`.

        All refused senders resume together. Retrying at random would spend most of the CPU on refusals.
        """
        with self._changed:
            expected_count = (self._analysed_film_count // self._queue_batch_size + 1) * self._queue_batch_size
            while (count := self._analysed_film_count) < expected_count and not self._is_closing:
                if not self._changed.wait_for(lambda count=count: self._analysed_film_count > count, _IDLE_TIMEOUT_S):
                    return

    def is_worker_running(self):
        with suppress(psutil.NoSuchProcess):
            return any(worker.status() == psutil.STATUS_RUNNING for worker in self._current_run.list_workers())
        return False

    def restart_daemon(self, signal_number):
        """Send `signal_number` to the daemon, and return once its replacement has been spawned."""
        with self._changed:
            daemon_run = self._current_run
            daemon_run.is_ready = False
            daemon_run.sent_signal = signal_number
            daemon_run.command.send_signal(signal_number)
            self._wait_for(lambda: self._current_run is not daemon_run, "exit")

    def kill_worker(self):
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda: self._current_run.list_workers())[0].kill()

    def sleep_during_startup(self, fraction):
        """Sleep for `fraction` of the time that the last start-up took."""
        time.sleep(fraction * self._startup_duration_s)

    def wait_until_ready_or_exited(self):
        with self._changed:
            daemon_run = self._current_run
            self._wait_for(lambda: daemon_run.is_ready or self._current_run is not daemon_run, "become ready or exit")

    def run_command(self, *arguments):
        """Return the output of an administrator's command, or None if it failed with one line on a full disk."""
        start_time = time.monotonic()
        command = self._fork_server.start_command(*arguments, "--config", "cxrd.toml")
        with command.output:
            output = command.output.read()
        if exit_status := command.wait_for_exit():
            if self._disk.has_been_full_since(start_time) and len(output.splitlines()) == 1:
                return None
            self.unexplained_failures.append(f"cxrd {arguments[0]} exited with status {exit_status}: {output}")
        return output

    def close(self, signal_number=signal.SIGKILL):
        with self._changed:
            self._is_closing = True
            self._current_run.sent_signal = signal_number
            self._current_run.command.send_signal(signal_number)
            self._changed.notify_all()
        self._restart_thread.join(TIMEOUT_S)
        assert not self._restart_thread.is_alive(), f"the daemon did not exit within {TIMEOUT_S} s"
        self._fork_server.close()

    def _wait_for(self, predicate, expected_action):
        assert self._changed.wait_for(predicate, TIMEOUT_S), (
            f"the daemon did not {expected_action} within {TIMEOUT_S} s"
        )

    def _start_daemon(self):
        return _DaemonRun(self._fork_server, self._on_log_line)

    def _on_log_line(self, daemon_run, line):
        with self._changed:
            self.log_lines.append(line)
            daemon_run.last_log_line = line
            self._analysed_film_count += bool(_ANALYSED_FILM_PATTERN.search(line))
            if " INFO ready: " in line and not daemon_run.sent_signal:
                daemon_run.is_ready = True
                self._startup_duration_s = time.monotonic() - daemon_run.start_time
            self._changed.notify_all()

    def _restart_on_exit(self):
        while True:
            daemon_run = self._current_run
            exit_status = daemon_run.wait_for_exit()
            if not self._is_exit_explained(daemon_run, exit_status):
                self.unexplained_failures.append(
                    f"the daemon exited with status {exit_status}: {daemon_run.last_log_line}"
                )
            if not daemon_run.sent_signal:
                daemon_run.is_ready = False
                time.sleep(_RESTART_DELAY_S)
            with self._changed:
                if self._is_closing:
                    return
                self._current_run = self._start_daemon()
                self.start_count += 1
                self._changed.notify_all()

    def _is_exit_explained(self, daemon_run, exit_status):
        if exit_status == _EXIT_STATUS_BY_SIGNAL.get(daemon_run.sent_signal):
            return True
        last_line = daemon_run.last_log_line
        is_disk_error = self._disk.has_been_full_since(daemon_run.start_time) and re.search("disk|space", last_line)
        is_worker_kill = "died (Killed) while loading" in last_line
        return exit_status == 1 and not daemon_run.is_ready and (is_disk_error or is_worker_kill)
