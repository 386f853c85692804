"""Performance targets, and the correctness check that makes a timing valid."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A row of the final table."""

    workload: str
    goal: str
    measured: str
    is_met: bool


def make_speedup_target(workload: str, baseline_name: str, min_speedup: float, speedup: float) -> Target:
    return Target(workload, f"{min_speedup:g}x {baseline_name}", f"{speedup:.2f}x", speedup >= min_speedup)


def make_limit_target(workload: str, limit: float, value: float, unit: str) -> Target:
    return Target(workload, f"Under {limit:g} {unit}", f"{value:.3g} {unit}", value < limit)


def require(condition: bool, message: str) -> None:
    """Fail the part with `message` unless `condition` is true."""
    if not condition:
        raise SystemExit(message)
