"""The log lines for received films and dictations."""

import logging
import threading
import time
from collections import Counter

from cxrd.formatting import format_count
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import DictationContent, Rejection
from cxrd.storage.database.instance_insertion import InsertResult
from cxrd.system.loop import Clock

_log = logging.getLogger(__name__)

_SUMMARY_INTERVAL_S = 60
_MAX_LOGGED_FILES = 10  # in each interval
_MAX_SUMMARY_REASONS = 3


class UnusedFileLog:
    """Logs the first input files of each interval that are skipped or fail, and one summary of the others."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()  # each watched directory has its own thread
        self._interval_ends_at = clock()
        self._file_count = 0
        self._unlogged_counts: Counter[str] = Counter()

    def record_file(self, status: str, reason: str | None) -> None:
        self.log_summary_if_due()
        with self._lock:
            if not self._file_count:
                self._interval_ends_at = self._clock() + _SUMMARY_INTERVAL_S
            self._file_count += 1
            if self._file_count <= _MAX_LOGGED_FILES:
                _log.info("an input file is %s: %s", status, reason)
            else:
                self._unlogged_counts[f"{status}: {reason}"] += 1

    def log_summary_if_due(self) -> None:
        if self._clock() >= self._interval_ends_at:
            self._log_summary(ends_interval=True)

    def log_summary(self) -> None:
        """Summarise now, without allowing further lines for single files."""
        self._log_summary(ends_interval=False)

    def _log_summary(self, *, ends_interval: bool) -> None:
        with self._lock:
            counts, self._unlogged_counts = self._unlogged_counts, Counter()
            if ends_interval:
                self._file_count = 0
        if counts:
            reasons = "; ".join(f"{count:,} {reason}" for reason, count in counts.most_common(_MAX_SUMMARY_REASONS))
            total = format_count(counts.total(), "more input file")
            _log.info("%s not used, mostly: %s. See `cxrd status --troubled`", total, reasons)


def log_instance(result: InsertResult, sender: Sender) -> None:
    action = "received again" if result.is_duplicate else "received"
    _log.info("film %d of study %s %s from %s", result.instance_id, result.study_id, action, sender)
    for study_id in result.corrected_study_ids:
        _log.info("film %d corrects study %d", result.instance_id, study_id)
    if result.conflicting_instance_id:
        _log.warning(
            "film %d has the SOP Instance UID of film %d but different content; both are stored",
            result.instance_id,
            result.conflicting_instance_id,
        )


def log_dictation(
    dictation_id: int, content: DictationContent | Rejection, sender: Sender, *, is_duplicate: bool
) -> None:
    action = "received again" if is_duplicate else "received"
    _log.info("dictation %d %s from %s", dictation_id, action, sender)
    if isinstance(content, Rejection):
        level = logging.WARNING if content.status is DictationStatus.UNREADABLE else logging.INFO
        _log.log(level, "dictation %d: %s", dictation_id, content.reason)
