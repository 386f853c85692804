"""Runs one check function, and converts its results and exceptions to named lines of output."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from cxrd.system.checks import CheckResult, CheckStatus
from cxrd.system.logs import format_error
from cxrd_models.errors import CxrdError

CheckFunction = Callable[[], Iterator[CheckResult]]


@dataclass(frozen=True)
class Check:
    """One line of doctor's output. Several lines can have the same `name`."""

    name: str
    status: CheckStatus
    detail: str

    def to_json_object(self) -> dict[str, str]:
        """Return an entry of `checks` in `cxrd doctor --json`. Its keys are released."""
        return {"name": self.name, "status": self.status, "detail": self.detail}

    @classmethod
    def from_json_object(cls, json_object: Mapping[str, str]) -> Self:
        return cls(json_object["name"], CheckStatus(json_object["status"]), json_object["detail"])


def run_check(name: str, check_function: CheckFunction) -> list[Check]:
    """Collect the results of `check_function`. An exception becomes a last, failed result, and is not propagated."""
    checks = []
    try:
        for status, detail in check_function():
            checks.append(Check(name, status, detail))
    except Exception as error:
        checks.append(Check(name, CheckStatus.FAILED, _describe_exception(error)))
    return checks


def _describe_exception(error: Exception) -> str:
    if isinstance(error, CxrdError):
        return str(error)
    if isinstance(error, OSError):
        prefix = f"cannot use {error.filename}: " if error.filename else ""
        hint = "give the daemon's user access" if isinstance(error, PermissionError) else "check the path and its disk"
        return f"{prefix}{format_error(error)}; {hint}"
    return f"the check raised {format_error(error)}; reinstall cxrd"
