"""Measurements taken during an analysis. They vary between runs, so they are not part of its result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class StageMetrics:
    """The out-of-distribution filter rejects a film if `ood_excess` is above 0 or `polarity` is below 0."""

    seconds_by_stage: dict[str, float] = field(default_factory=dict)
    ood_excess: float | None = None
    polarity: float | None = None

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Record the block's duration under `stage`, unless the block raises."""
        start = time.perf_counter()
        yield
        self.seconds_by_stage[stage] = time.perf_counter() - start
