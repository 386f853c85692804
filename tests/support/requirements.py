"""Outside programs and data. Without them a test skips on a user's machine and fails in CI."""

import os
import shutil
from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared"


def skip_or_fail(reason):
    if os.environ.get("CI"):
        pytest.fail(f"{reason}; CI may not skip")
    pytest.skip(reason)


def require_program(name):
    """Return the path of a system program. A venv's scripts are ignored, since pynetdicom installs a `storescu`."""
    directories = [
        directory
        for directory in [*os.get_exec_path(), "/usr/sbin"]
        if not (Path(directory).parent / "pyvenv.cfg").exists()
    ]
    return shutil.which(name, path=os.pathsep.join(directories)) or skip_or_fail(f"{name} is not installed")


def require_shared_path(relative_path):
    """Return a path in the test data directory, which is beside the repository."""
    path = SHARED_DIRECTORY / relative_path
    return path if path.exists() else skip_or_fail(f"../shared/{relative_path} is absent")
