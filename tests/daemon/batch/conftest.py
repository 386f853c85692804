import logging
from contextlib import chdir
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest

from cxrd.batch import runner
from cxrd.worker.client import WorkerClient
from cxrd.worker.handlers import call_handler, load_handler
from cxrd.worker.process import WorkerProcess, WorkerRole
from cxrd_models.environment import get_cache_directory
from cxrd_models.errors import CxrdError
from cxrd_models.stage_metrics import StageMetrics
from tests.support.batch import read_finished_results


@cache
def load_analysis_handler(bundle_directory):
    return load_handler(WorkerRole.ANALYSIS, bundle_directory, get_cache_directory())


class InProcessWorker(WorkerClient):
    """Runs the real job handler in this process, and loads each bundle only once."""

    def __init__(self, process, bundle_directory, cache_directory, timeout_s):
        self._provenance, self._handler = load_analysis_handler(bundle_directory)

    def start(self):
        return self._provenance

    def run_job(self, job):
        outcome = call_handler(self._handler, job, StageMetrics())
        if isinstance(outcome, CxrdError):
            raise outcome
        return outcome

    def close(self):
        pass


class InProcessBatch:
    """Runs `run_batch` in `work_directory` with the output directory "out". `log` is the last run's standard error."""

    def __init__(self, work_directory, default_bundle, capsys):
        self.log = ""
        self._work_directory = work_directory
        self._default_bundle = default_bundle
        self._capsys = capsys

    def run(self, *input_paths, bundle=None, findings_path=None):
        options = runner.BatchOptions(
            [str(path) for path in input_paths],
            bundle or self._default_bundle,
            Path("out"),
            findings_path,
            watch=False,
            film_timeout_s=120,
        )
        with chdir(self._work_directory):
            runner.run_batch(options, Mock(spec=WorkerProcess))
        self.log = self._capsys.readouterr().err
        return read_finished_results(self._work_directory / "out", self.log)


@pytest.fixture
def batch(tmp_path, tiny_bundle, monkeypatch, capsys):
    """An `InProcessBatch`. The process-wide state that a run changes is restored afterwards."""

    def start_logging(level, handler):
        handler.setLevel(level)
        monkeypatch.setattr(logging.getLogger("cxrd"), "handlers", [handler])

    monkeypatch.setattr(runner, "WorkerClient", InProcessWorker)
    monkeypatch.setattr(runner, "start_logging", start_logging)
    monkeypatch.setattr(runner, "register_stop_handlers", Mock())
    monkeypatch.setattr(runner.dictation_status_log, "disabled", False)
    return InProcessBatch(tmp_path, tiny_bundle, capsys)
