"""Sends the reports in one destination's outbox, with retries and exponential backoff."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from cxrd.config import DestinationBase
from cxrd.delivery.registry import create_transport
from cxrd.delivery.transport import DeliveryAction, DeliveryResult, DestinationUnavailableError
from cxrd.storage.database import Database, outbox
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.database.outbox import DeliveryState, OutboxEntry
from cxrd.system.loop import Clock, WakeupEvent, compute_backoff_s

_log = logging.getLogger(__name__)

_HIGH_PRIORITY_BATCH_SIZE = 50
_BACKLOG_BATCH_SIZE = 10  # the most backlog reports that can delay a high-priority report
_MAX_REJECTION_COUNT = 3
_LOG_ENTRY_BY_STATE = {
    DeliveryState.DELIVERED: (logging.INFO, "delivered"),
    DeliveryState.PENDING: (logging.WARNING, "will be sent again"),
    DeliveryState.DEAD_LETTERED: (logging.ERROR, "parked until `cxrd retry` or the next start"),
}


class OutboxDispatcher:
    """Delivers one destination's reports.

    There are two backoffs: each report's own, which is stored in the outbox, and one for the whole destination.
    `last_error` is the reason for the destination's backoff, or None if it accepts reports.
    """

    def __init__(
        self, database: Database, destination: DestinationBase, calling_ae_title: str, clock: Clock = time.monotonic
    ) -> None:
        self.wakeup = WakeupEvent()
        self.name = f"destination {destination.name}"
        self.last_error: str | None = None
        self._database = database
        self._destination = destination
        self._transport = create_transport(destination, calling_ae_title)
        self._is_state_loaded = False
        self._clock = clock
        self._consecutive_failure_count = 0
        self._backoff_deadline = 0.0

    def reset_backoff(self) -> None:
        """Cancel the destination's backoff, and wake the dispatcher."""
        self._consecutive_failure_count = 0
        self._backoff_deadline = 0.0
        self.wakeup.notify()

    def dispatch_due_reports(self) -> float | None:
        """Send one batch over one connection. Return the seconds until the next call, or None if nothing is pending."""
        if not self._is_state_loaded:  # not in the constructor, because an unreachable share can block
            self._transport.load_state(self._database.directory)
            self._is_state_loaded = True
        now, name = self._clock(), self._destination.name
        with self._database.transaction() as db:
            high_priority_entries = outbox.list_pending(db, name, _HIGH_PRIORITY_BATCH_SIZE, high_priority=True)
            backlog_entries = outbox.list_pending(db, name, _BACKLOG_BATCH_SIZE, high_priority=False)
        entries = sorted(backlog_entries + high_priority_entries, key=lambda entry: entry.due_at)
        if not entries:
            self.last_error = None
            return None
        delay_s = max(self._backoff_deadline, entries[0].due_at) - now
        if delay_s > 0:
            return delay_s

        # Only a first attempt has priority. Otherwise one failing report could starve the backlog.
        first_attempts = [entry for entry in high_priority_entries if not entry.attempt_count]
        try:
            self._send_batch(first_attempts or [entry for entry in entries if entry.due_at <= now])
        except DestinationUnavailableError as error:
            backoff_s = self._start_backoff(str(error))
            _log.warning("%s: %s; trying again in %g s", self.name, error, backoff_s)
        return 0

    def _send_batch(self, entries: Sequence[OutboxEntry]) -> None:
        with closing(self._transport.send_reports([entry.report for entry in entries])) as results:
            for entry in entries:
                with self._database.transaction() as db:  # a correction may have arrived during the previous send
                    if not outbox.is_sendable(db, self._destination.name, entry.report_id):
                        return
                result = next(results)
                self._record_result(entry, result)
                if result.action is DeliveryAction.RETRY:  # the destination may be full or down, so end the batch
                    if entry.attempt_count:
                        # The error may be specific to this report, which has its own backoff.
                        self._consecutive_failure_count = 0
                    self._start_backoff(f"report {entry.report_id} was not accepted: {result.detail}")
                    return
                self._consecutive_failure_count = 0
                self.last_error = None
                if self.wakeup.is_stopped:
                    return

    def _start_backoff(self, reason: str) -> float:
        """Suspend delivery to the destination, and return the duration in seconds."""
        self.last_error = reason
        self._consecutive_failure_count += 1
        backoff_s = compute_backoff_s(self._consecutive_failure_count, self._destination.max_retry_s)
        self._backoff_deadline = self._clock() + backoff_s
        return backoff_s

    def _record_result(self, entry: OutboxEntry, result: DeliveryResult) -> None:
        attempt_count, rejection_count = entry.attempt_count + 1, entry.rejection_count
        if result.action is DeliveryAction.RETRY_LIMITED:
            rejection_count += 1
        if result.action is DeliveryAction.ACCEPT:
            state = DeliveryState.DELIVERED
        elif result.action is DeliveryAction.DEAD_LETTER or rejection_count >= _MAX_REJECTION_COUNT:
            state = DeliveryState.DEAD_LETTERED
        else:
            state = DeliveryState.PENDING

        due_at = self._clock() + compute_backoff_s(attempt_count, self._destination.max_retry_s)
        updated_entry = replace(entry, due_at=due_at, attempt_count=attempt_count, rejection_count=rejection_count)
        actor = Actor(self._destination.name, self._destination.address)
        # Not durable: if this commit is lost, the same bytes are sent again.
        with self._database.transaction(durable=False) as db:
            outbox.record_attempt(db, actor, updated_entry, state, result.detail)

        log_level, outcome = _LOG_ENTRY_BY_STATE[state]
        report_label = f"report {entry.report_id} ({entry.report.kind}) of study {entry.study_id}"
        _log.log(log_level, "%s: %s %s: %s", self.name, report_label, outcome, result.detail)
