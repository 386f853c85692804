"""Sets up a batch run, passes it to the local or the Ray executor, and prints its summary."""

import logging
import os
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from cxrd.batch.context import BatchContext, Executor
from cxrd.batch.findings_table import FindingsTable
from cxrd.batch.local_executor import LocalExecutor
from cxrd.batch.results_writer import DATABASE_DIRECTORY_NAME, OUTPUT_NAMES, RESULTS_JSONL_NAME, ResultsWriter
from cxrd.formatting import format_count
from cxrd.intake.directory.scanner import DirectoryScanner
from cxrd.pipeline.dictation_step import dictation_status_log
from cxrd.storage.database import Database, dictations, input_files, instances, open_database_exclusive
from cxrd.storage.database.dictation_status import WARNING_STATUSES, DictationStatus
from cxrd.storage.database.instances import InstanceStatus
from cxrd.system.logs import start_logging
from cxrd.system.loop import WakeupEvent, register_stop_handlers
from cxrd.system.progress import ConsoleHandler
from cxrd.worker.client import WorkerClient
from cxrd.worker.process import WorkerProcess
from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import CxrdError, DeviceError, SetupError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchOptions:
    """`input_paths` are strings because results.jsonl repeats them as they were typed."""

    input_paths: Sequence[str]
    bundle_directory: Path
    output_directory: Path
    findings_path: Path | None
    watch: bool
    film_timeout_s: float

    @property
    def database_directory(self) -> Path:
        return self.output_directory / DATABASE_DIRECTORY_NAME


@dataclass(frozen=True)
class RayOptions:
    """`address` is the HOST:PORT of the cluster's head."""

    address: str
    cpus_per_actor: int


def run_batch(options: BatchOptions, backend: WorkerProcess | RayOptions) -> None:
    """Analyse the inputs in a local worker process or on a Ray cluster. Raises CxrdError if stopped early."""
    for path in options.input_paths:
        if not os.path.exists(path):  # noqa: PTH110 (Path would treat "" as ".")
            raise SetupError(f"{path} does not exist or cannot be reached")
    wakeup = WakeupEvent()
    executor = _create_executor(options, backend, wakeup)
    log_handler = ConsoleHandler()
    start_logging(logging.WARNING, log_handler)
    dictation_status_log.disabled = True  # `_report_unused_dictations` summarises them
    table = FindingsTable(options.findings_path) if options.findings_path else None
    started_at = time.monotonic()
    register_stop_handlers(wakeup.stop, executor.interrupt)
    try:
        results = _write_output_directory(options, executor, table, wakeup, log_handler.console)
    except sqlite3.Error as error:
        raise SetupError(f"cannot use the database in {options.database_directory}: {error}") from None
    except DeviceError:
        if not wakeup.is_stopped:
            raise
    else:
        log_handler.console.print(_format_summary(results, time.monotonic() - started_at, options.output_directory))
    if wakeup.is_stopped and not options.watch:
        raise CxrdError("stopped before the end; the same command resumes")


def _create_executor(options: BatchOptions, backend: WorkerProcess | RayOptions, wakeup: WakeupEvent) -> Executor:
    bundle = Bundle(options.bundle_directory)  # rejects an invalid manifest before anything is written
    if isinstance(backend, WorkerProcess):
        cache_directory = options.database_directory.absolute() / "cache"
        worker = WorkerClient(backend, options.bundle_directory, cache_directory, options.film_timeout_s)
        return LocalExecutor(worker, watch=options.watch)
    if options.watch:
        raise SetupError("--watch cannot be used with --ray; repeat the run instead, which analyses only new files")
    from cxrd.batch.ray.cluster import ClusterClient
    from cxrd.batch.ray.executor import RayExecutor

    return RayExecutor(ClusterClient(backend.address, backend.cpus_per_actor, bundle, options.film_timeout_s, wakeup))


def _write_output_directory(
    options: BatchOptions, executor: Executor, table: FindingsTable | None, wakeup: WakeupEvent, console: Console
) -> ResultsWriter:
    output_directory = options.output_directory
    # Add "no access for others" to the umask: `output_directory` may already exist and be world-readable.
    os.umask(os.umask(0o077) | 0o007)
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    excluded_paths = [output_directory, *(output_directory / name for name in OUTPUT_NAMES)]
    scanner = DirectoryScanner(options.input_paths, excluded_paths, skip_temporary=options.watch)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with open_database_exclusive(options.database_directory) as database, closing(executor):
        provenance = executor.start()  # if this fails, the previous run's results stay intact
        with database.transaction() as db:
            input_files.reset_inputs(db)
            instances.requeue_outdated(db, provenance.bundle_id)
            if table:
                table.insert_dictations(db)
        with (
            closing(ResultsWriter(output_directory, database)) as results,
            Progress(*columns, console=console) as progress,
        ):
            executor.run(BatchContext(database, scanner, results, progress, wakeup))
            if options.watch or not wakeup.is_stopped:
                _report_unused_dictations(database, results, table)
    return results


def _report_unused_dictations(database: Database, results: ResultsWriter, table: FindingsTable | None) -> None:
    """Write table-rows.jsonl, and warn about the table rows and SRs whose findings reached no draft."""
    with database.transaction() as db:
        statuses = dictations.get_statuses(db)
        if table:
            results.write_table_rows(table.report_row_statuses(statuses, instances.get_patient_accession_pairs(db)))
    table_dictation_ids = table.dictation_ids if table else set()
    sr_count_by_reason = Counter(
        reason
        for dictation_id, (status, reason) in statuses.items()
        if dictation_id not in table_dictation_ids
        and (status in WARNING_STATUSES or status is DictationStatus.NO_STUDY)
    )
    for reason, sr_count in sr_count_by_reason.items():
        _log.warning("%s in %s: %s", format_count(sr_count, "SR"), RESULTS_JSONL_NAME, reason)


def _format_summary(results: ResultsWriter, duration_s: float, output_directory: Path) -> str:
    counts = results.count_by_status
    return (
        f"{format_count(counts.total(), 'file')} in {duration_s:.1f} s: "
        f"{counts[InstanceStatus.SCORED]} scored ({results.positive_count} at or above the threshold), "
        f"{counts[InstanceStatus.SKIPPED]} skipped, {counts[InstanceStatus.FAILED]} failed. "
        f"See {output_directory / RESULTS_JSONL_NAME}"
    )
