"""Runs the checks in a child process that has the daemon's user and, under systemd, its sandbox.

As root, the checks would pass on files that the daemon cannot read, and would create files that it cannot replace.
"""

import json
import os
import pwd
import re
import signal
import subprocess
import sys
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from cxrd.config import load_config
from cxrd.doctor.check import Check
from cxrd.system.checks import CheckStatus
from cxrd_models.errors import SetupError

_UNIT_NAME = "cxrd.service"
_DEPENDENCY_KEYS = ("After", "Requires", "RequiresMountsFor", "Wants")
# The keys that start, supervise and stop the daemon. The rest of [Service] sets its user, environment and sandbox.
_LIFECYCLE_KEYS = re.compile(
    r"Exec(Start|Stop|Reload|Condition)|Type|Notify|PIDFile|Remain|Restart|Runtime|Standard|Timeout|Watchdog|\w*Action"
)
_MIN_SYSTEMD_EXIT_CODE = 200  # From here up, systemd failed to set up the process: see systemd.exec(5).
_CHECK_NAME = "user"

_UnitSettings = list[tuple[str, str]]


def run_checks_as_service_user(config_path: Path, user_name: str | None) -> Iterator[Check]:
    """Run the checks as `user_name` or, if that is None, as the user that runs the daemon."""
    command = [sys.executable, "-P", "-m", "cxrd.doctor", str(config_path)]
    is_root = os.geteuid() == 0
    unit_settings = _read_unit_settings(config_path) if user_name is None else []
    if unit_settings and is_root:
        user_name = dict(unit_settings).get("User") or "root"
        has_run = yield from _run_in_transient_unit(command, unit_settings, user_name)
        if has_run:
            return
    uid = _resolve_service_uid(config_path, user_name)
    yield from _run_as_user(command, uid, is_unit_ignored=bool(unit_settings) and not is_root)


def _read_unit_settings(config_path: Path) -> _UnitSettings:
    """Return the dependency and sandbox settings of the unit and its drop-ins, in order.

    The list is empty unless the unit's ExecStart names `config_path`.
    """
    try:
        unit_text = subprocess.run(["systemctl", "cat", _UNIT_NAME], capture_output=True, text=True).stdout
    except OSError:
        return []
    uncommented_text = re.sub(r"(?m)^\s*[#;].*\n", "", unit_text)
    lines = uncommented_text.replace("\\\n", " ").splitlines()

    settings = []
    section = ""
    start_arguments = []
    for line in filter(None, map(str.strip, lines)):
        key, separator, value = map(str.strip, line.partition("="))
        if not separator:
            section = line
        elif key == "ExecStart":
            start_arguments = re.split(r"""[\s="']+""", value)
        elif key in _DEPENDENCY_KEYS or (section == "[Service]" and not _LIFECYCLE_KEYS.match(key)):
            settings.append((key, value))
    argument_paths = {os.path.realpath(argument) for argument in start_arguments if argument.startswith("/")}
    return settings if os.path.realpath(config_path) in argument_paths else []


def _run_in_transient_unit(
    command: list[str], unit_settings: _UnitSettings, user_name: str
) -> Generator[Check, None, bool]:
    """Run `command` through `systemd-run` with `unit_settings`. Return False if it produced no checks."""
    properties = [f"--property={key}={value}" for key, value in unit_settings]
    systemd_run = ["systemd-run", "--quiet", "--pipe", "--collect", f"--unit=cxrd-doctor-{os.getpid()}", *properties]
    detail = f"checking as {user_name}, with the groups, environment and sandbox of {_UNIT_NAME}"
    exit_code = yield from _stream_checks(Check(_CHECK_NAME, CheckStatus.OK, detail), [*systemd_run, "--", *command])
    if exit_code is None:
        return True
    yield Check(
        _CHECK_NAME,
        CheckStatus.FAILED if exit_code >= _MIN_SYSTEMD_EXIT_CODE else CheckStatus.WARNING,
        f"systemd could not run the checks with the settings of {_UNIT_NAME} (status {exit_code}), so they follow "
        "without those settings; see `journalctl -u 'cxrd-doctor-*'`",
    )
    return False


def _resolve_service_uid(config_path: Path, user_name: str | None) -> int:
    """Return the UID of `user_name`. Without one, root gets the owner of `state_dir` or of its nearest ancestor."""
    if user_name is not None:
        try:
            uid = pwd.getpwnam(user_name).pw_uid
        except KeyError:
            raise SetupError(f"there is no user {user_name!r}; set --user to the one that runs the daemon") from None
        if os.geteuid() not in (0, uid):
            raise SetupError(f"only root can check as {user_name}; use sudo")
        return uid
    if os.geteuid() == 0:
        with suppress(SetupError, OSError, ValueError):  # The `configuration` and `state` checks report these.
            state_directory = load_config(config_path).state_dir
            existing_directory = next(filter(Path.exists, (state_directory, *state_directory.parents)))
            return existing_directory.stat().st_uid
    return os.geteuid()


def _run_as_user(command: list[str], uid: int, *, is_unit_ignored: bool) -> Iterator[Check]:
    try:
        account = pwd.getpwuid(uid)
        user_name, gid, home = account.pw_name, account.pw_gid, account.pw_dir
    except KeyError:  # A container's user may have no passwd entry.
        user_name, gid, home = f"user {uid}", uid, "/"
    popen_options: dict[str, Any] = {}
    if uid != os.geteuid():
        popen_options = {
            "user": uid,
            "group": gid,
            "extra_groups": os.getgrouplist(user_name, gid),
            "cwd": "/",
            "env": os.environ | {"HOME": home, "XDG_CACHE_HOME": f"{home}/.cache"},
        }

    user_check = _describe_user(user_name, uid, is_unit_ignored=is_unit_ignored)
    try:
        exit_code = yield from _stream_checks(user_check, command, **popen_options)
    except OSError as error:
        reason = str(error.strerror)
    else:
        if exit_code is None:
            return
        reason = _format_exit_code(exit_code)
    detail = f"{user_name} cannot run {sys.executable} ({reason}); install cxrd where that user can run it"
    yield Check(_CHECK_NAME, CheckStatus.FAILED, detail)


def _describe_user(user_name: str, uid: int, *, is_unit_ignored: bool) -> Check:
    if is_unit_ignored:
        detail = f"checking as {user_name}, without the groups and sandbox of {_UNIT_NAME}; run this as root"
        return Check(_CHECK_NAME, CheckStatus.WARNING, detail)
    if uid == 0:
        detail = "checking as root, which can read any file; if the daemon does not run as root, pass --user"
        return Check(_CHECK_NAME, CheckStatus.WARNING, detail)
    return Check(_CHECK_NAME, CheckStatus.OK, f"checking as {user_name}")


def _stream_checks(user_check: Check, command: list[str], **popen_options: Any) -> Generator[Check, None, int | None]:
    """Run `command`, yield `user_check` and then the checks that it prints, and return None.

    If it prints nothing, yield nothing and return its exit code.
    """
    has_output = False
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, **popen_options) as process:
        for line in process.stdout or ():
            if not has_output:
                has_output = True
                yield user_check
            yield Check.from_json_object(json.loads(line))
    if not has_output:
        return process.returncode
    if process.returncode != 0:
        detail = f"the checks ended early ({_format_exit_code(process.returncode)}); free memory, or reinstall cxrd"
        yield Check("doctor", CheckStatus.FAILED, detail)
    return None


def _format_exit_code(exit_code: int) -> str:
    return str(signal.strsignal(-exit_code)) if exit_code < 0 else f"status {exit_code}"
