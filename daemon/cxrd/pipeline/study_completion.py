"""Tracking which studies may still receive instances. DIMSE has no end-of-study signal."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable

from cxrd.system.loop import Clock, WakeupEvent


class StudyCompletionTracker:
    """Delay a study's report while more of its instances may arrive.

    A study is complete when every session that sent one of its instances has closed, or `stability_timeout_s`
    seconds after its last instance, whichever comes first. A session is a DICOM association, a STOW-RS request,
    or a watched directory that has pending files. The state is in memory only, because a restart closes all sessions.
    """

    def __init__(self, stability_timeout_s: float, wakeup: WakeupEvent, clock: Clock = time.monotonic) -> None:
        self._stability_timeout_s = stability_timeout_s
        self._wakeup = wakeup
        self._clock = clock
        self._lock = threading.Lock()
        self._deadlines_by_session: dict[Hashable, OrderedDict[int, float]] = {}

    def record_instance(self, session: Hashable, study_id: int | None) -> None:
        """Restart the study's timeout. Call this inside the instance's transaction, or its report could go first."""
        if study_id is not None:
            with self._lock:
                now = self._clock()
                deadlines = self._deadlines_by_session.setdefault(session, OrderedDict())
                deadlines[study_id] = now + self._stability_timeout_s
                deadlines.move_to_end(study_id)
                # Drop expired entries, because a PACS may keep one association open for months.
                while next(iter(deadlines.values())) < now:
                    deadlines.popitem(last=False)
        self._wakeup.notify()

    def notify_pipeline(self) -> None:
        """Announce a change that belongs to no session."""
        self._wakeup.notify()

    def close_session(self, session: Hashable) -> None:
        with self._lock:
            if self._deadlines_by_session.pop(session, None):
                self._wakeup.notify()

    def get_remaining_s(self, study_id: int) -> float:
        """Return the seconds until the study is complete, or 0 if it is."""
        now = self._clock()
        with self._lock:
            study_deadlines = [deadlines.get(study_id, now) for deadlines in self._deadlines_by_session.values()]
        return max([now, *study_deadlines]) - now
