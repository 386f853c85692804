import json

import pytest

from tests.support.dicom_peers import build_destination
from tests.support.in_process_cli import run_cxrd
from tests.support.processes import format_toml


class AdminCli:
    """Runs admin commands with the cxrd.toml in `directory`."""

    def __init__(self, directory):
        self._directory = directory

    def run(self, *arguments):
        """Return the output of a command that must succeed."""
        result = run_cxrd(self._directory, *arguments, "--config", "cxrd.toml")
        assert result.exit_code == 0, result.error
        return result.stdout

    def get_error(self, *arguments):
        """Return the error message of a command that must fail."""
        result = run_cxrd(self._directory, *arguments, "--config", "cxrd.toml")
        assert result.exit_code == 1, result.stdout
        return result.error

    def get_json_status(self, *arguments):
        return json.loads(self.run("status", *arguments, "--json"))


@pytest.fixture
def cli(tmp_path):
    return AdminCli(tmp_path)


@pytest.fixture
def service(service, tmp_path):
    """The in-process service, with a cxrd.toml that points `cli` at its database."""
    settings = {"bundle": "b", "state_dir": "state", "destinations": [build_destination(104)]}
    (tmp_path / "cxrd.toml").write_text(format_toml(settings))
    return service
