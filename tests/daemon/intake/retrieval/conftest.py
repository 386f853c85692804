import csv
import logging
import signal
import sys
import threading
from contextlib import closing
from typing import NamedTuple

import pytest

from cxrd.intake.retrieval import archive
from tests.support.archives import FakeArchive, list_retrieved_uids
from tests.support.in_process_cli import run_cxrd
from tests.support.processes import format_toml
from tests.support.storage_scp import restore_pynetdicom

DEFAULT_ARGUMENTS = ("--since", "2024-05-06", "--until", "2024-05-06")


class Retrieval(NamedTuple):
    """`uids` are those of every file in the output directory, and `failures` the rows of its failures.csv."""

    exit_code: int
    error: str
    uids: list[str]
    failures: list[dict[str, str]]


@pytest.fixture(autouse=True)
def _skip_retry_delays(monkeypatch):
    monkeypatch.setattr(archive, "_RETRY_DELAYS_S", (0, 0))


@pytest.fixture
def start_archive(cleanup):
    return lambda *datasets, **options: cleanup.enter_context(closing(FakeArchive(datasets, **options)))


@pytest.fixture
def retrieve(tmp_path, cleanup, monkeypatch):
    """Return a function that runs `cxrd retrieve` in this process. `settings` are further configuration keys."""
    cleanup.enter_context(restore_pynetdicom())
    cleanup.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    cleanup.callback(logging.captureWarnings, False)
    for module, name in ((sys, "excepthook"), (sys, "unraisablehook"), (threading, "excepthook")):
        monkeypatch.setattr(module, name, getattr(module, name))

    def run_command(archive_table, *arguments, out="out", **settings):
        settings = {"bundle": "bundle", "state_dir": "state", "min_free_mb": 0, "archives": [archive_table]} | settings
        (tmp_path / "cxrd.toml").write_text(format_toml(settings))
        options = ("--config", "cxrd.toml", "--archive", "main", "--out", out)
        result = run_cxrd(tmp_path, "retrieve", *options, *(arguments or DEFAULT_ARGUMENTS))
        failures_path = tmp_path / out / "failures.csv"
        lines = failures_path.read_text("utf-8-sig").splitlines() if failures_path.exists() else []
        return Retrieval(result.exit_code, result.error, list_retrieved_uids(tmp_path / out), [*csv.DictReader(lines)])

    return run_command
