"""Times several implementations under the same conditions, and prints tables."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Larger than the share of any processor's last-level cache that one process can use.
_CACHE_FLUSH_BYTES = 128 * 2**20
_IDLE_INTERVAL_S = 0.01
_IDLE_TIMEOUT_S = 0.5


@dataclass(frozen=True)
class Timings:
    """One implementation's duration and output for each input."""

    durations_s: list[float] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)

    @property
    def median_s(self) -> float:
        return statistics.median(self.durations_s)


def measure_on_inputs(
    implementations: Mapping[str, Callable[[Any], object]],
    inputs: Sequence[object],
    prepare: Callable[[], None] = lambda: None,
) -> dict[str, Timings]:
    """Time every implementation on each input, in rotating order. The first input is an untimed warm-up.

    `prepare` runs untimed before each call.
    """
    names = list(implementations)
    timings = {name: Timings() for name in names}
    cache_flush_buffer = np.zeros(_CACHE_FLUSH_BYTES // 8, np.int64)
    warm_up_input, *timed_inputs = inputs
    for implementation in implementations.values():
        prepare()
        implementation(warm_up_input)
    for iteration, timed_input in enumerate(timed_inputs):
        offset = iteration % len(names)
        for name in names[offset:] + names[:offset]:
            prepare()
            _wait_for_idle_threads()
            # In production other work runs between requests, so the weights are not in the processor's caches.
            cache_flush_buffer += 1
            started_at = time.perf_counter()
            output = implementations[name](timed_input)
            timings[name].durations_s.append(time.perf_counter() - started_at)
            timings[name].outputs.append(output)
    return timings


def measure_medians(
    implementations: Mapping[str, Callable[[], object]], round_count: int, prepare: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Return each implementation's median seconds over `round_count` calls, after one untimed call.

    An implementation that could cache a result must use a new input in each of its `round_count + 1` calls.
    """
    functions = {name: lambda _, function=function: function() for name, function in implementations.items()}
    timings_by_name = measure_on_inputs(functions, range(round_count + 1), prepare)
    return {name: timings.median_s for name, timings in timings_by_name.items()}


def format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table."""
    header_line, *row_lines = ("| " + " | ".join(map(str, row)) + " |" for row in (header, *rows))
    print("", header_line, "|" + "---|" * len(header), *row_lines, sep="\n", flush=True)


def _wait_for_idle_threads() -> None:
    """Wait until this process uses no CPU. Thread pools spin for a while after their work."""
    deadline = time.perf_counter() + _IDLE_TIMEOUT_S
    while time.perf_counter() < deadline:
        cpu_time_before = time.process_time()
        time.sleep(_IDLE_INTERVAL_S)
        if time.process_time() - cpu_time_before < _IDLE_INTERVAL_S / 10:
            return
