import sys
from subprocess import Popen

import pytest

from cxrd.worker import client, process
from cxrd_models.errors import DeviceError


@pytest.mark.slow
def test_worker_that_deadlocks_while_loading_is_stopped(monkeypatch, tmp_path):
    command = [sys.executable, "-S", "-c", "import time; time.sleep(30)"]
    monkeypatch.setattr(process.subprocess, "Popen", lambda _, **options: Popen(command, **options))
    monkeypatch.setattr(client, "_LOAD_STALL_TIMEOUT_S", 0.1)
    worker = client.WorkerClient(process.WorkerRole.ANALYSIS, tmp_path, tmp_path, timeout_s=1)

    with pytest.raises(
        DeviceError, match=r"no progress .* while loading the bundle; check that there is enough memory"
    ):
        worker.start()
