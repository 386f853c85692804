"""The installer and the units, checked with systemd's offline tools."""

import ensurepip
import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from cxrd.config import load_config
from tests.support.manual import read_page
from tests.support.requirements import require_program, skip_or_fail
from tests.support.systemd import UNIT_DIRECTORY, read_unit_settings, run_systemd_analyze

pytestmark = pytest.mark.slow

INSTALLED_UNITS = "etc/systemd/system"
LISTENER_EXTRAS = ("hl7", "http")
FAKE_CXRD_SOURCE = """
import os, sys
def main():
    if sys.argv[1:2] == ["init"]:
        os.execv({python!r}, [{python!r}, "-m", "cxrd", *sys.argv[1:]])
    print({version!r})
"""


def write_wheel(directory, name, version, *, source="", metadata="", entry_points=""):
    """Write a wheel whose one module is `fake_<name>`."""
    dist_info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"fake_{name}.py", source)
        wheel.writestr(f"{dist_info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}")
        wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{dist_info}/entry_points.txt", entry_points)
        wheel.writestr(f"{dist_info}/RECORD", "")


def create_wheel_directory(directory, version, extra_metadata=""):
    """Write pip, and a fake cxrd that prints its version and delegates `init` to the real one.

    Each listener's extra depends on an empty package, whose presence shows that the extra was installed.
    """
    directory.mkdir()
    pip_wheels = [
        *Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"),
        *Path("/usr/share/python-wheels").glob("pip-*.whl"),
    ]
    shutil.copy(pip_wheels[0] if pip_wheels else skip_or_fail("no wheel of pip"), directory)
    metadata = "".join(f"Provides-Extra: {extra}\n" for extra in ("cpu", "gpu", *LISTENER_EXTRAS))
    for extra in LISTENER_EXTRAS:
        write_wheel(directory, f"{extra}_dependency", "1")
        metadata += f"Requires-Dist: {extra}_dependency; extra == '{extra}'\n"
    write_wheel(
        directory,
        "cxrd",
        version,
        source=FAKE_CXRD_SOURCE.format(python=sys.executable, version=version),
        metadata=metadata + extra_metadata,
        entry_points="[console_scripts]\ncxrd = fake_cxrd:main\n",
    )
    return directory


def run_installer(root, *arguments):
    require_program("systemd-sysusers")
    environment = os.environ | {"DESTDIR": str(root), "PYTHON": sys.executable}
    command = ["sh", UNIT_DIRECTORY / "install.sh", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, umask=0o077)


def verify_units(root):
    """Return the output of `systemd-analyze verify`, which is empty if the units are valid."""
    units = ("cxrd.service", "cxrd-nvidia.service")
    result = run_systemd_analyze("verify", f"--root={root}", "--recursive-errors=yes", *units)
    output = result.stdout + result.stderr
    assert output or result.returncode == 0
    return output


def get_security_review(unit_path):
    """Return the rows of `systemd-analyze security`, by setting."""
    rows = json.loads(run_systemd_analyze("security", "--offline=true", "--json=short", unit_path).stdout)
    return {row["name"]: row for row in rows}


def assert_listener_extras_installed(root):
    for extra in LISTENER_EXTRAS:
        assert list(root.glob(f"opt/cxrd/venv/lib/*/site-packages/fake_{extra}_dependency.py")), extra


@pytest.fixture(scope="module")
def installations(tmp_path_factory):
    """A root with version 1 installed for `gpu`, and a copy of it. Only the original's venv is usable."""
    directory = tmp_path_factory.mktemp("install")
    original = directory / "original"
    result = run_installer(original, create_wheel_directory(directory / "wheels", "1"), "gpu")
    assert result.returncode == 0, result.stderr
    return original, shutil.copytree(original, directory / "copy", symlinks=True)


@pytest.fixture(scope="module")
def installed_root(installations):
    """A root that tests only read. It also has the driver's programs, and the target that every service requires."""
    _, root = installations
    (root / "usr/bin").mkdir(parents=True)
    for name in ("nvidia-smi", "nvidia-modprobe"):
        (root / "usr/bin" / name).touch(0o755)
    (root / INSTALLED_UNITS / "sysinit.target").write_text("[Unit]\n")
    return root


def test_units_verify_with_and_without_documented_drop_ins(installed_root, tmp_path):
    root = shutil.copytree(installed_root, tmp_path / "root", symlinks=True)
    drop_in_directory = root / INSTALLED_UNITS / "cxrd.service.d"
    drop_ins = re.findall(r"```ini\n(.*?)```", read_page("systemd.md"), re.DOTALL)
    assert len(drop_ins) == 5
    for index, text in enumerate(drop_ins):
        (drop_in_directory / f"{index}.conf").write_text(text)
    assert verify_units(root) == ""
    (drop_in_directory / "0.conf").write_text("[Service]\nProtectHomes=yes\n")
    assert "ProtectHomes" in verify_units(root)
    shutil.rmtree(drop_in_directory)
    assert verify_units(root) == ""
    (root / "opt/cxrd/venv/bin/cxrd").unlink()
    assert "is not executable" in verify_units(root)


def test_unit_exposure_is_under_two(installed_root, tmp_path):
    def is_under_two(unit_path):
        return run_systemd_analyze("security", "--offline=true", "--threshold=19", unit_path).returncode == 0

    assert is_under_two(UNIT_DIRECTORY / "cxrd.service")
    assert is_under_two(installed_root / INSTALLED_UNITS / "cxrd.service")
    (tmp_path / "open.service").write_text("[Service]\nExecStart=/bin/true\n")
    assert not is_under_two(tmp_path / "open.service")


def test_nvidia_drop_in_allows_only_gpu_devices_after_their_nodes_exist(installed_root):
    assert get_security_review(UNIT_DIRECTORY / "cxrd.service")["PrivateDevices="]["set"]
    gpu_review = get_security_review(installed_root / INSTALLED_UNITS / "cxrd.service")
    assert not gpu_review["PrivateDevices="]["set"]
    (pattern,) = re.findall(r"char-(nvidia\S*):rw", gpu_review["DeviceAllow="]["description"])
    drivers = ["nvidia", "nvidia-frontend", "nvidiactl", "nvidia-uvm", "nvidia-caps"]
    assert fnmatch.filter([*drivers, "mem", "drm", "nvme"], pattern) == drivers
    unit = read_unit_settings("cxrd.service", "nvidia.conf")
    assert "cxrd-nvidia.service" in set(unit["Wants"]) & set(unit["After"])
    # If the GPU becomes available late, each restart must create its device nodes again.
    assert unit["Restart"] == ["always"]
    assert unit["StartLimitIntervalSec"] == ["0"]
    assert read_unit_settings("cxrd-nvidia.service")["RemainAfterExit"] == []


def test_installed_user_configuration_and_caches_match_unit(installed_root):
    unit = read_unit_settings("cxrd.service", "nvidia.conf")
    (passwd_line,) = (installed_root / "etc/passwd").read_text().splitlines()
    user_name, _, user_id, *_, shell = passwd_line.split(":")
    assert [user_name] == unit["User"]
    assert user_id != "0"
    assert shell.endswith("nologin")

    executable, *_, config_path = unit["ExecStart"][0].split()
    config = load_config(installed_root / config_path.lstrip("/"))
    assert config.state_dir == Path("/var/lib", *unit["StateDirectory"])
    assert config.bundle == Path("/opt/cxrd/bundle")
    assert (installed_root / "usr/local/bin/cxrd").readlink() == Path(executable)
    cache_paths = [Path(assignment.partition("=")[2]) for assignment in unit["Environment"] if "CACHE" in assignment]
    assert len(cache_paths) == 2
    assert all(path.is_relative_to(Path("/var/cache", *unit["CacheDirectory"])) for path in cache_paths)

    # Every user can read these and only root can write them, despite the installer's restrictive umask.
    paths = [path for path in (installed_root / "opt").rglob("*") if not path.is_symlink()]
    paths += [installed_root / "etc/cxrd", installed_root / "etc/cxrd/cxrd.toml"]
    assert {path.stat().st_mode & 0o026 for path in paths} == {0o004}


def test_installer_and_documented_wheel_command_include_listener_extras(installed_root):
    assert_listener_extras_installed(installed_root)
    for extra in LISTENER_EXTRAS:
        assert re.search(rf"pip wheel .*,{extra}\b", read_page("systemd.md"))


def test_upgrade_keeps_site_files_and_failed_upgrade_keeps_program(installations, tmp_path):
    def get_installed_version():
        return subprocess.check_output([root / "opt/cxrd/venv/bin/cxrd"], text=True).strip()

    root, _ = installations
    site_paths = [root / "etc/cxrd/cxrd.toml", root / INSTALLED_UNITS / "cxrd.service.d/override.conf"]
    for path in site_paths:
        path.write_text("# edited")
    new_wheels = create_wheel_directory(tmp_path / "new wheels", "3")
    assert "usage" in run_installer(root, new_wheels, "cuda").stderr
    assert "no wheel of pip" in run_installer(root, tmp_path, "cpu").stderr

    result = run_installer(root, create_wheel_directory(tmp_path / "incomplete", "2", "Requires-Dist: numpy\n"), "cpu")
    assert result.returncode == 1
    assert "numpy" in result.stderr
    assert get_installed_version() == "1"

    assert run_installer(root, new_wheels, "cpu").returncode == 0
    assert get_installed_version() == "3"
    assert_listener_extras_installed(root)
    assert [path.read_text() for path in site_paths] == ["# edited"] * 2
    assert [path.name for path in (root / "opt/cxrd").iterdir()] == ["venv"]
    assert list(root.rglob("*nvidia*")) == []
