"""Checks a destination while its outbox is empty, so that an outage shows before a report has to wait for it."""

import logging
import math
import threading
import time
from collections.abc import Sequence

from cxrd.config import Config, DestinationBase
from cxrd.delivery import registry
from cxrd.delivery.dispatcher import OutboxDispatcher
from cxrd.system.checks import CheckStatus
from cxrd.system.logs import format_error
from cxrd.system.loop import Clock
from cxrd_models.errors import CxrdError

_log = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 300  # each check is a line in the destination's log
_RETRY_INTERVAL_S = 30
_MIN_REQUESTED_INTERVAL_S = 10
_RESULT_TIMEOUT_S = 0.5


class DestinationMonitor:
    """Runs `dispatcher`, and its transport's `check_availability` between deliveries.

    Both use the dispatcher's thread, because some receivers accept only one connection at a time.
    """

    def __init__(
        self, dispatcher: OutboxDispatcher, destination: DestinationBase, config: Config, clock: Clock = time.monotonic
    ) -> None:
        self.dispatcher = dispatcher
        self.destination = destination
        self._config = config
        self._clock = clock
        self._check_error: str | None = None
        self._contacted_at = -math.inf
        self._check_due_at = clock() + _CHECK_INTERVAL_S
        self._requested_at = -math.inf
        self._lock = threading.Lock()
        self._has_result = threading.Event()
        self._has_result.set()

    def get_error(self) -> str | None:
        return self.dispatcher.last_error or self._check_error

    def run_step(self) -> float:
        """Send a batch, or else run a check if one is due. Return the seconds until the next call."""
        with self._lock:
            if self._contacted_at >= self._requested_at:  # the caller has recorded the previous step's error by now
                self._has_result.set()
        had_delivery_error = self.dispatcher.last_error is not None
        try:
            delay_s = self.dispatcher.dispatch_due_reports()
        except Exception:
            self._record_contact(None)
            raise
        if delay_s is not None:
            self._record_contact(None)  # the dispatcher's own error applies
            return delay_s if self._has_result.is_set() else 0
        # An outbox also becomes empty when an operator dismisses the reports that could not be delivered.
        if not had_delivery_error and (remaining_s := self._check_due_at - self._clock()) > 0:
            return remaining_s
        check_error = self._run_check()
        if check_error and check_error != self._check_error:
            _log.warning("%s failed its connection test: %s", self.dispatcher.name, check_error)
        self._record_contact(check_error)
        return 0

    def request_check(self) -> None:
        """Make a check due now, unless one is running or the last contact is recent. Any thread may call this."""
        with self._lock:
            now = self._clock()
            if self._has_result.is_set() and now - self._contacted_at >= _MIN_REQUESTED_INTERVAL_S:
                self._has_result.clear()
                self._requested_at = self._check_due_at = now
                self.dispatcher.wakeup.notify()

    def wait_for_result(self) -> bool:
        """Block until `_RESULT_TIMEOUT_S` after the request at most. Return whether its result is recorded."""
        return self._has_result.wait(max(self._requested_at + _RESULT_TIMEOUT_S - self._clock(), 0))

    def _record_contact(self, check_error: str | None) -> None:
        with self._lock:
            self._check_error = check_error
            self._contacted_at = self._clock()
            self._check_due_at = self._contacted_at + (_RETRY_INTERVAL_S if check_error else _CHECK_INTERVAL_S)

    def _run_check(self) -> str | None:
        """Return the first failure, if there is one."""
        try:
            transport = registry.create_transport(self.destination, self._config.listener.ae_title)
            results = list(transport.check_availability(self._config))
        except CxrdError as error:
            return str(error)
        except OSError as error:
            return format_error(error)
        return next((result.detail for result in results if result.status is CheckStatus.FAILED), None)


def check_destinations(monitors: Sequence[DestinationMonitor]) -> list[str]:
    """Check all destinations concurrently, and return the names of those that have not answered yet."""
    for monitor in monitors:
        monitor.request_check()
    return [monitor.destination.name for monitor in monitors if not monitor.wait_for_result()]
