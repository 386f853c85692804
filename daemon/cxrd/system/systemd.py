"""The sd_notify(3) protocol for `cxrd serve`. Without NOTIFY_SOCKET, nothing is sent."""

import logging
import math
import os
import socket
import time
from collections.abc import Mapping

from cxrd.system.logs import format_error
from cxrd.system.loop import Clock, WakeupEvent

_log = logging.getLogger(__name__)

_DEFAULT_TIMEOUT_USEC = 60_000_000  # for a unit without a watchdog
_MAX_STATUS_LENGTH = 300


class SystemdNotifier:
    """Sends readiness, status and watchdog messages to systemd.

    Only the analysis loop's thread sends, so whatever blocks that loop also stops the watchdog pings.
    """

    def __init__(self, environment: Mapping[str, str], clock: Clock = time.monotonic) -> None:
        address = environment.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._watchdog_usec = _get_watchdog_usec(environment) if address else 0
        self._timeout_usec = self._watchdog_usec or _DEFAULT_TIMEOUT_USEC
        # A quarter of the timeout. A ping that is slightly early is skipped, so pings are at most half of it apart.
        self._ping_interval_s = self._timeout_usec / 1e6 / 4
        self._clock = clock
        self._last_ping_at = -math.inf
        self._last_listener_iteration_at = -math.inf
        self._is_ready = False
        self._is_unreachable = False
        self._is_listener_stalled = False
        self._status = ""
        self._unsent_fields: dict[str, object] = {}

    def report_progress(self) -> None:
        """Report that the analysis loop is running: extend the start timeout or, once ready, ping the watchdog."""
        now = self._clock()
        if now >= self._last_ping_at + self._ping_interval_s:
            if not self._is_ready:
                self._unsent_fields["EXTEND_TIMEOUT_USEC"] = self._timeout_usec
                self._last_ping_at = now
            elif self._watchdog_usec and self._check_listener(now):
                self._unsent_fields["WATCHDOG"] = 1
                self._last_ping_at = now
        self._send_fields()

    def record_listener_iteration(self) -> None:
        """Record that the DICOM listener is running. Call it in every iteration of the accept loop."""
        self._last_listener_iteration_at = self._clock()

    def clamp_timeout(self, timeout_s: float | None) -> float | None:
        """Return `timeout_s`, limited to the ping interval if the daemon runs under systemd."""
        if not self._address:
            return timeout_s
        return self._ping_interval_s if timeout_s is None else min(timeout_s, self._ping_interval_s)

    def set_status(self, status: str) -> None:
        """Set the line that `systemctl status` shows. It must hold no patient data."""
        if status != self._status:
            self._status = status
            single_line = " ".join(status.split())  # a newline would start another field
            self._unsent_fields["STATUS"] = single_line[:_MAX_STATUS_LENGTH]
        self._send_fields()

    def notify_ready(self, status: str) -> None:
        self._is_ready = True
        self._last_ping_at = self._last_listener_iteration_at = self._clock()
        self._unsent_fields["READY"] = 1
        self.set_status(status)

    def notify_stopping(self) -> None:
        self._unsent_fields["STOPPING"] = 1
        self.set_status("stopping")

    def _check_listener(self, now: float) -> bool:
        """Return whether the accept loop has run since the last ping, and log once when it stalls."""
        is_stalled = now - self._last_listener_iteration_at >= 2 * self._ping_interval_s
        if is_stalled and not self._is_listener_stalled:
            _log.error("the listener has stopped accepting connections; the watchdog will restart cxrd")
        self._is_listener_stalled = is_stalled
        return self._last_listener_iteration_at > self._last_ping_at

    def _send_fields(self) -> None:
        """Send the unsent fields without blocking. If that fails, they are sent with the next message."""
        if not (self._address and self._unsent_fields):
            return
        message = "\n".join(f"{name}={value}" for name, value in self._unsent_fields.items())
        try:
            # A new socket for each message: a daemon with no free descriptor cannot accept, and must not ping.
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            if not self._is_unreachable:
                _log.warning("cannot notify the service manager: %s", format_error(error))
            self._is_unreachable = True
        else:
            self._is_unreachable = False
            self._unsent_fields.clear()


class WatchdogWakeupEvent(WakeupEvent):
    """Wakes its loop for every ping. An idle loop then still runs a step, and so detects a blocked database."""

    def __init__(self, notifier: SystemdNotifier) -> None:
        super().__init__()
        self._notifier = notifier

    def wait(self, timeout_s: float | None) -> None:
        self._notifier.report_progress()
        super().wait(self._notifier.clamp_timeout(timeout_s))


def _get_watchdog_usec(environment: Mapping[str, str]) -> int:
    """Return the watchdog timeout of this process, or 0 if it has none."""
    timeout_usec = environment.get("WATCHDOG_USEC", "")
    if not timeout_usec.isdecimal():
        return 0
    process_id = str(os.getpid())
    watchdog_pid = environment.get("WATCHDOG_PID", process_id)
    if watchdog_pid != process_id:
        _log.warning(
            "WATCHDOG_PID=%s is not this process (%s); let ExecStart run cxrd directly, or a script that uses exec",
            watchdog_pid,
            process_id,
        )
        return 0
    return int(timeout_usec)
