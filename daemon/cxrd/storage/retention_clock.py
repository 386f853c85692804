"""The age of stored timestamps, when the wall clock that made them can jump."""

import json
import logging
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cxrd.system.loop import Clock
from cxrd_models.atomic_files import open_atomically

_log = logging.getLogger(__name__)

_MIN_JUMP_S = 60
_MAX_JUMP_COUNT = 1000
_STARTUP_DISTRUST_S = 600  # NTP corrects a wrong clock within this time after boot


class ClockJump(NamedTuple):
    """The wall clock's readings on either side of a discontinuity."""

    before: float
    after: float


class RetentionClock:
    """Computes cutoffs that count only time which has elapsed.

    Jumps are detected against `monotonic_clock`, and are saved in `path` so that they outlast a restart. The monotonic
    clock cannot confirm `downtime`, the interval from the last event to this start, so at first that counts as a jump.
    """

    def __init__(
        self,
        path: Path,
        downtime: ClockJump | None,
        wall_clock: Clock = time.time,
        monotonic_clock: Clock = time.monotonic,
    ) -> None:
        self._path = path
        self._downtime = downtime
        self._wall_clock = wall_clock
        self._monotonic_clock = monotonic_clock
        self._now, self._monotonic_now = wall_clock(), monotonic_clock()
        self._jumps: list[ClockJump] = []
        with suppress(FileNotFoundError, ValueError, TypeError):
            self._jumps = [ClockJump(*map(float, readings)) for readings in json.loads(path.read_bytes())]
        self._startup_index = len(self._jumps)

    def read_clocks(self) -> float | None:
        """Read the clocks, and record a jump since the previous reading.

        If that jump undoes an earlier one forwards, return the current time: every later timestamp is wrong.
        """
        is_corrected = False
        previous, previous_monotonic = self._now, self._monotonic_now
        self._now, self._monotonic_now = self._wall_clock(), self._monotonic_clock()
        jump = ClockJump(previous, self._now - (self._monotonic_now - previous_monotonic))
        if abs(jump.after - jump.before) >= _MIN_JUMP_S:
            _log.warning("the system clock jumped by %+.0f s, which retention does not count", jump.after - jump.before)
            is_corrected = any(last.before <= jump.after < last.after for last in self._list_jumps()[-1:])
            self._jumps.append(jump)
            with suppress(OSError), open_atomically(self._path, mode=0o600) as file:  # a full disk needs retention most
                file.write(json.dumps(self._jumps[-_MAX_JUMP_COUNT:]).encode())
        if self._downtime and self._now - self._downtime.after > _STARTUP_DISTRUST_S:
            self._downtime = None
        return self._now if is_corrected else None

    def compute_cutoff(self, age_s: float) -> float:
        """Return a timestamp below which every timestamp was at least `age_s` seconds old at the last reading."""
        end, remaining_s, lowest = self._now, age_s, math.inf
        for jump in reversed(self._list_jumps()):
            if end - jump.after >= remaining_s:
                break
            lowest = min(lowest, jump.after)  # while the clock was behind, new events got old timestamps
            remaining_s -= max(end - jump.after, 0)
            end = jump.before
        return min(lowest, end - remaining_s, self._now - age_s)

    def _list_jumps(self) -> list[ClockJump]:
        jumps = list(self._jumps)
        if self._downtime:
            jumps.insert(self._startup_index, self._downtime)
        return jumps
