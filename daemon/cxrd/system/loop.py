"""Task loops that sleep until there is work, and retry after errors."""

import logging
import math
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from cxrd.system.logs import format_error

_log = logging.getLogger(__name__)

_SIGNAL_POLL_INTERVAL_S = 0.5  # a signal delivered to another thread is handled only when the main thread wakes
_MAX_BACKOFF_EXPONENT = 20

Clock = Callable[[], float]
# One iteration of a loop. It returns the seconds until the next one, or None to sleep until notified.
Step = Callable[[], float | None]


def compute_backoff_s(failure_count: int, max_delay_s: float = 60) -> float:
    """Return the delay after `failure_count` consecutive failures: 1, 2, 4 seconds and so on, up to `max_delay_s`."""
    return min(2.0 ** min(failure_count - 1, _MAX_BACKOFF_EXPONENT), max_delay_s)


class WakeupEvent:
    """Wakes or stops one loop. It uses SimpleQueue which, unlike threading.Event, is safe in a signal handler."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._notifications: queue.SimpleQueue[None] = queue.SimpleQueue()

    def notify(self) -> None:
        if self._notifications.empty():
            self._notifications.put(None)

    def stop(self) -> None:
        self.is_stopped = True
        self._notifications.put(None)

    def sleep(self, duration_s: float) -> None:
        """Block for `duration_s` seconds or until stopped. Notifications are discarded."""
        deadline = time.monotonic() + duration_s
        while not self.is_stopped and (remaining_s := deadline - time.monotonic()) > 0:
            self.wait(remaining_s)

    def wait(self, timeout_s: float | None) -> None:
        """Block until notified or stopped, for at most `timeout_s` seconds unless that is None."""
        remaining_s = math.inf if timeout_s is None else max(timeout_s, 0)
        while not self.is_stopped and remaining_s >= 0:
            with suppress(queue.Empty):
                self._notifications.get(timeout=min(remaining_s, _SIGNAL_POLL_INTERVAL_S))
                return
            remaining_s -= _SIGNAL_POLL_INTERVAL_S


def run_loop(name: str, step: Step, wakeup: WakeupEvent) -> None:
    """Call `step` until `wakeup` is stopped. An exception, such as from a full disk, is logged and causes a backoff."""
    failure_count = 0
    while not wakeup.is_stopped:
        try:
            wakeup.wait(step())
            failure_count = 0
        except Exception as error:
            if wakeup.is_stopped:
                return
            failure_count += 1
            delay_s = compute_backoff_s(failure_count)
            _log.error("%s: %s; trying again in %g s", name, format_error(error), delay_s)
            wakeup.sleep(delay_s)


def start_loop(name: str, step: Step, wakeup: WakeupEvent) -> threading.Thread:
    """Run `run_loop` in a new daemon thread."""
    thread = threading.Thread(target=run_loop, args=(name, step, wakeup), name=name, daemon=True)
    thread.start()
    return thread


def register_stop_handlers(*handlers: Callable[[], None]) -> None:
    """Call `handlers` in order on SIGTERM or SIGINT."""

    def handle_signal(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C terminates the process immediately
        for handler in handlers:
            handler()

    signal.signal(signal.SIGTERM, handle_signal)
    signal.signal(signal.SIGINT, handle_signal)
