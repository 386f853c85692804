"""Retention's cutoffs while the wall clock jumps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrd.storage.retention_clock import ClockJump, RetentionClock

DAY_S = 86400
YEAR_S = 365 * DAY_S
AGE_S = 30 * DAY_S
# The wall clock's error, and how long it lasts.
PERIODS = st.tuples(st.sampled_from([0, 0, DAY_S, -DAY_S, YEAR_S, -YEAR_S]), st.sampled_from([3, DAY_S, 20 * DAY_S]))


@pytest.mark.slow
@given(periods=st.lists(PERIODS, max_size=8))
def test_cutoff_never_passes_recent_timestamp_and_recovers_after_one_period(tmp_path_factory, periods):
    true_time, error_s = 50.0 * YEAR_S, 0
    path = tmp_path_factory.mktemp("clock") / "jumps"
    clock = RetentionClock(path, None, lambda: true_time + error_s, lambda: true_time)
    events = [(true_time, true_time)]
    for error_s, duration_s in [*periods, (0, AGE_S)]:
        for elapsed_s in (0, duration_s):
            true_time += elapsed_s
            events.append((true_time, true_time + error_s))
            clock.read_clocks()
            recent_timestamps = [timestamp for event_time, timestamp in events if true_time - event_time < AGE_S]
            assert clock.compute_cutoff(AGE_S) <= min(recent_timestamps)
    assert clock.compute_cutoff(AGE_S) == true_time - AGE_S


def test_clock_that_is_corrected_after_start_never_counts_downtime(tmp_path):
    true_time, error_s = 50.0 * YEAR_S, YEAR_S
    last_event_time = true_time - 60
    downtime = ClockJump(last_event_time, true_time + error_s)
    clock = RetentionClock(tmp_path / "jumps", downtime, lambda: true_time + error_s, lambda: true_time)
    for elapsed_s, error_s in [(3, YEAR_S), (0, 0), (DAY_S, 0)]:  # noqa: B007 (the wall clock reads error_s)
        true_time += elapsed_s
        clock.read_clocks()
        assert clock.compute_cutoff(AGE_S) < last_event_time - 28 * DAY_S
