"""`cxrd doctor`. The checks run in a child process, `cxrd.doctor.__main__`, that has the daemon's permissions."""

import json
from collections import Counter
from pathlib import Path

import typer

from cxrd.doctor.check import Check
from cxrd.doctor.run_as_service_user import run_checks_as_service_user
from cxrd.formatting import escape_unprintable
from cxrd.system.checks import CheckStatus

_COLOUR_BY_STATUS = {CheckStatus.OK: "green", CheckStatus.WARNING: "yellow", CheckStatus.FAILED: "red"}


def run_doctor(config_path: Path, user_name: str | None, *, as_json: bool) -> bool:
    """Print each check as it completes or, if `as_json`, all of them at the end. Return True if none failed."""
    checks = []
    for check in run_checks_as_service_user(config_path.absolute(), user_name):
        checks.append(check)
        if not as_json:
            typer.echo(_format_check(check))
    count_by_status = Counter(check.status for check in checks)
    has_passed = count_by_status[CheckStatus.FAILED] == 0
    if as_json:
        print(json.dumps({"ok": has_passed, "checks": [check.to_json_object() for check in checks]}, indent=2))
    else:
        totals = [f"{status}: {count_by_status[status]}" for status in CheckStatus if count_by_status[status]]
        print("\n" + ", ".join(totals))
    return has_passed


def _format_check(check: Check) -> str:
    status_text = typer.style(f"{check.status:<8}", fg=_COLOUR_BY_STATUS.get(check.status))
    return f"{status_text} {escape_unprintable(f'{check.name:<18} {check.detail}')}"
