from functools import partial

import pytest

from cxrd.config import Config
from cxrd.doctor.check import run_check


@pytest.fixture
def get_check_output(tmp_path, monkeypatch):
    """Return a function that runs one check with the given settings, and returns its "status: detail" lines.

    The check is called with the configuration, and then with any destination or watched directory in it.
    """

    def run_with_settings(check_function, **settings):
        config = Config.model_validate({"bundle": tmp_path / "bundle", "state_dir": tmp_path / "state"} | settings)
        checks = run_check("", partial(check_function, config, *config.destinations, *config.watch))
        return "\n".join(f"{check.status}: {check.detail}" for check in checks)

    monkeypatch.delenv("CACHE_DIRECTORY", raising=False)
    return run_with_settings
