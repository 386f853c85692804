"""`cxrd doctor` run by root: as the daemon's user, and with the settings of its systemd unit."""

import json
import os
import pwd
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import cxrd
from cxrd.doctor import run_as_service_user
from cxrd.doctor.filesystem import check_state_directory
from cxrd.doctor.run_as_service_user import run_checks_as_service_user
from cxrd.storage.database import open_database_exclusive
from tests import support
from tests.support.certificates import CertificateAuthority
from tests.support.dicom_peers import find_free_port
from tests.support.in_process_cli import run_cxrd
from tests.support.processes import TIMEOUT_S, format_toml
from tests.support.requirements import require_program, skip_or_fail
from tests.support.systemd import UNIT_DIRECTORY

EXECUTE_COMMAND_SCRIPT = 'while [ "$1" != -- ]; do shift; done; shift; exec "$@"'


@pytest.fixture(autouse=True)
def _shorten_imports(monkeypatch):
    """Give child processes the sitecustomize module that skips optional imports."""
    monkeypatch.setenv("PYTHONPATH", str(Path(support.__file__).parent / "faults"), prepend=os.pathsep)


@pytest.fixture
def site_directory():
    """A world-readable directory that root owns, with a state directory that `nobody` owns."""
    if os.geteuid() != 0:
        skip_or_fail("only root can act as another user")
    with TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o755)
        with open_database_exclusive(directory / "state"):
            subprocess.run(["chown", "-R", "nobody", directory / "state"], check=True)
        yield directory


def build_python_access_wrapper():
    """Return a command prefix under which every user can run this Python, even if it is in root's home.

    In a mount namespace, a tmpfs covers each private ancestor directory, and only the needed child is mounted on it.
    """
    required_paths = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, cxrd.__file__)]
    ancestors = {ancestor for path in required_paths for ancestor in (path, *path.parents)}
    hidden_paths = sorted(path for path in ancestors if not path.parent.stat().st_mode & stat.S_IXOTH)
    assert len(hidden_paths) < 7  # A shell can only open descriptors 3 to 9.

    commands = [f"exec {descriptor}<{shlex.quote(str(path))}" for descriptor, path in enumerate(hidden_paths, 3)]
    for descriptor, path in enumerate(hidden_paths, 3):
        parent, child = shlex.quote(str(path.parent)), shlex.quote(str(path))
        commands.append(f'[ "$(stat -c %a {parent})" = 755 ] || mount -t tmpfs -o mode=755 none {parent}')
        commands.append(f"mkdir {child}; mount --no-canonicalize --bind /proc/self/fd/{descriptor} {child}")
    return [require_program("unshare"), "--mount", "sh", "-ec", "\n".join([*commands, 'exec "$@"']), "sh"]


def run_doctor(directory, *options):
    """Return the output of `cxrd doctor --json`."""
    command = [sys.executable, "-m", "cxrd", "doctor", "--config", directory / "cxrd.toml", "--json", *options]
    wrapped_command = [*build_python_access_wrapper(), *command]
    return subprocess.run(wrapped_command, capture_output=True, text=True, timeout=TIMEOUT_S).stdout


def parse_failures(output):
    return {check["name"]: check["detail"] for check in json.loads(output)["checks"] if check["status"] == "failed"}


def test_root_checks_as_owner_of_state_directory_and_creates_no_root_files(site_directory, tiny_bundle):
    state_directory = site_directory / "state"
    bundle_directory = shutil.copytree(tiny_bundle, site_directory / "bundle")
    bundle_directory.chmod(0o755)
    credentials = CertificateAuthority(site_directory).create_credentials("cxrd")
    shutil.chown(credentials.key, "nobody")
    film_path = site_directory / "films/Doe^Jane.dcm"
    film_path.parent.mkdir()
    film_path.touch()
    settings = {
        "bundle": "bundle",
        "state_dir": "state",
        "watch": [{"path": "films"}],
        "listener": {"port": find_free_port(), "tls": credentials.to_config()},
    }
    (site_directory / "cxrd.toml").write_text(format_toml(settings))
    assert parse_failures(run_doctor(site_directory)) == {}
    assert {path.owner() for path in state_directory.rglob("*")} == {"nobody"}

    weights_path = bundle_directory / "scorer/text_encoder.weights"
    for path in (credentials.key, film_path, weights_path, state_directory / "lock"):
        shutil.chown(path, "root")
        path.chmod(0o600)
    output = run_doctor(site_directory)
    assert set(parse_failures(output)) == {"listener TLS", "watch FOLDER", "bundle", "state"}
    assert "chown -R nobody " in parse_failures(output)["state"]
    assert "Doe" not in output

    output = run_cxrd(site_directory, "doctor", "--config", "cxrd.toml", "--json", "--user", "root").stdout
    assert parse_failures(output) == {}
    assert "checking as root, which can read any file" in output
    assert [path.name for path in state_directory.rglob("*") if path.owner() == "root"] == ["lock"]


def test_state_check_fails_when_user_cannot_write(site_directory, get_check_output, cleanup):
    shutil.chown(site_directory / "state", "root")
    cleanup.callback(os.seteuid, 0)
    os.seteuid(pwd.getpwnam("nobody").pw_uid)
    output = get_check_output(check_state_directory, state_dir=site_directory / "state")
    assert output.startswith("failed: nobody cannot write in")


@pytest.mark.slow
def test_checks_fail_when_named_user_cannot_read_configuration(site_directory):
    config_path = site_directory / "cxrd.toml"
    config_path.write_text(format_toml({"bundle": "absent", "state_dir": "state", "listener": {"port": 0}}))
    config_path.chmod(0o600)
    failures = parse_failures(run_doctor(site_directory, "--user", "nobody"))
    assert "let the daemon's user read it" in failures["configuration"]


@pytest.mark.slow
def test_user_check_fails_when_user_cannot_run_python(site_directory, monkeypatch):
    (site_directory / "python").touch(0o700)
    (site_directory / "cxrd.toml").write_text(format_toml({"bundle": "bundle", "state_dir": "state"}))
    monkeypatch.setattr(sys, "executable", str(site_directory / "python"))
    (check,) = run_checks_as_service_user(site_directory / "cxrd.toml", None)
    assert check.status == "failed"
    assert check.detail.startswith("nobody cannot run")


@pytest.fixture
def run_with_fake_systemd(tmp_path, monkeypatch):
    """Return a function that runs the checks as root, with a fake `systemctl` and `systemd-run` and the real unit.

    It returns the checks, and the arguments that `systemd-run` received.
    """
    unit_path = tmp_path / "unit"
    arguments_path = tmp_path / "arguments"

    def run_checks(config_path, systemd_run_script=EXECUTE_COMMAND_SCRIPT):
        script_by_program = {
            "systemctl": f"cat {unit_path}",
            "systemd-run": f'printf "%s\\n" "$@" >{arguments_path}; {systemd_run_script}',
        }
        for program, script in script_by_program.items():
            (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / program).chmod(0o755)
        arguments_path.write_text("")
        checks = list(run_checks_as_service_user(config_path, None))
        return checks, arguments_path.read_text().splitlines()

    unit_text = (UNIT_DIRECTORY / "cxrd.service").read_text().replace("/etc/cxrd", str(tmp_path))
    drop_in_text = f"[Service]\nUser={pwd.getpwuid(os.geteuid()).pw_name}\nEnvironment=A=1\\\n# a=b\nB=2\n"
    unit_path.write_text(unit_text + (UNIT_DIRECTORY / "nvidia.conf").read_text() + drop_in_text)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    return run_checks


@pytest.fixture
def _stub_run_as_user(monkeypatch):
    """Replace the checks that run outside the unit with one placeholder."""
    monkeypatch.setattr(run_as_service_user, "_run_as_user", lambda *arguments, **options: iter(["outside the unit"]))


@pytest.mark.slow
def test_checks_run_with_unit_settings_for_the_units_configuration(run_with_fake_systemd, tmp_path):
    checks, arguments = run_with_fake_systemd(tmp_path / "cxrd.toml")
    assert "sandbox of cxrd.service" in checks[0].detail
    assert checks[1].name == "configuration"
    properties = {argument.removeprefix("--property=") for argument in arguments}
    assert {"User=cxrd", "CacheDirectory=cxrd", "ProtectHome=yes", "SupplementaryGroups=video"} <= properties
    assert {"Wants=cxrd-nvidia.service", "Environment=A=1 B=2"} <= properties
    assert not any(re.match("Type|ExecStart|Restart|Watchdog|Timeout|WantedBy", setting) for setting in properties)


@pytest.mark.slow
@pytest.mark.usefixtures("_stub_run_as_user")
def test_checks_run_outside_unit_for_another_configuration(run_with_fake_systemd, tmp_path):
    checks, arguments = run_with_fake_systemd(tmp_path / "another.toml")
    assert arguments == []
    assert checks == ["outside the unit"]


@pytest.mark.slow
@pytest.mark.usefixtures("_stub_run_as_user")
def test_checks_continue_outside_unit_when_sandbox_setup_fails(run_with_fake_systemd, tmp_path):
    (user_check, *other_checks), _ = run_with_fake_systemd(tmp_path / "cxrd.toml", systemd_run_script="exit 226")
    assert user_check.status == "failed"
    assert "status 226" in user_check.detail
    assert other_checks == ["outside the unit"]
