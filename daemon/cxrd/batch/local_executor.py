"""Runs a batch in one local worker process, once or with `--watch`."""

import logging
from contextlib import closing
from itertools import repeat

from cxrd.batch.context import BatchContext
from cxrd.config import WatchTimeouts
from cxrd.intake.directory.scanner import FileEntry
from cxrd.intake.directory.watcher import DirectoryWatcher
from cxrd.pipeline.routing import Router
from cxrd.pipeline.runner import Pipeline
from cxrd.system.loop import compute_backoff_s, run_loop
from cxrd.worker.client import WorkerClient
from cxrd_models.errors import DeviceError
from cxrd_models.results import Provenance

_log = logging.getLogger(__name__)

_MAX_CONSECUTIVE_DEVICE_ERRORS = 3


class LocalExecutor:
    """An `Executor` that runs the same `Pipeline` as the daemon, with no destinations."""

    def __init__(self, worker: WorkerClient, *, watch: bool) -> None:
        self._worker = worker
        self._watch = watch

    def start(self) -> Provenance:
        return self._worker.start()

    def run(self, context: BatchContext) -> None:
        pipeline = Pipeline(
            context.database,
            self._worker,
            context.ingestor.completion_tracker,
            Router(),
            on_instance=context.results.update_instance,
            on_study=context.results.update_study,
            on_dictation=context.results.update_dictation,
        )
        if self._watch:
            _watch_inputs(context, pipeline)
        else:
            context.ingest_files(context.list_input_files(), repeat(None))
            _run_until_idle(context, pipeline)

    def interrupt(self) -> None:
        self._worker.interrupt()

    def close(self) -> None:
        self._worker.close()


def _run_until_idle(context: BatchContext, pipeline: Pipeline) -> None:
    context.reset_progress("Analysing")
    error_count = 0
    while not context.wakeup.is_stopped:
        try:
            if _run_pipeline_step(context, pipeline) is None:
                return
            error_count = 0
        except DeviceError as error:
            error_count += 1
            if error_count >= _MAX_CONSECUTIVE_DEVICE_ERRORS:
                raise DeviceError(f"{error} (the same command resumes)") from None
            if not context.wakeup.is_stopped:
                _log.warning("%s; restarting the worker", error)
                context.wakeup.sleep(compute_backoff_s(error_count))


def _watch_inputs(context: BatchContext, pipeline: Pipeline) -> None:
    """Ingest and analyse files as they appear, until the run is stopped."""

    def update_result(file_entry: FileEntry) -> None:
        context.results.update_file(file_entry.resolved_path)

    def run_step() -> float:
        delays_s = (watcher.run_step(), _run_pipeline_step(context, pipeline), context.results.refresh_csv())
        return min(delay_s for delay_s in delays_s if delay_s is not None)

    context.reset_progress("Watching")
    watcher = DirectoryWatcher(context.scanner, WatchTimeouts(), context.ingestor, context.wakeup, update_result)
    with closing(watcher):
        run_loop("batch", run_step, context.wakeup)


def _run_pipeline_step(context: BatchContext, pipeline: Pipeline) -> float | None:
    """Return the seconds until more work is due: 0 if there is some now, and None if there is none."""
    delay_s = pipeline.run_step()
    context.results.refresh_jsonl(immediately=delay_s != 0)
    context.show_completed_files()
    return delay_s
