"""The result type of the checks that `cxrd doctor` runs. Each kind of destination implements one such check."""

from enum import StrEnum
from typing import NamedTuple


class CheckStatus(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


class CheckResult(NamedTuple):
    """One line of a check's output. For a warning or a failure, `detail` gives the cause and then the fix."""

    status: CheckStatus
    detail: str
