"""What the local and the Ray executor share: their interface, file ingestion and the progress bar."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Protocol, TypeVar

from rich.progress import Progress

from cxrd.batch.results_writer import ResultsWriter
from cxrd.intake.directory.scanner import DirectoryScanner, FileEntry
from cxrd.intake.ingest import InPlaceIngestor, ParsedFile
from cxrd.pipeline.study_completion import StudyCompletionTracker
from cxrd.storage.database import Database, exclusions
from cxrd.system.loop import WakeupEvent
from cxrd.worker.client import WorkerStoppedError
from cxrd_models.results import Provenance

_T = TypeVar("_T")

_STABILITY_TIMEOUT_S = 5.0


class BatchContext:
    """The state of one run. `wakeup` is stopped by SIGTERM or Ctrl-C."""

    def __init__(
        self,
        database: Database,
        scanner: DirectoryScanner,
        results: ResultsWriter,
        progress: Progress,
        wakeup: WakeupEvent,
    ) -> None:
        self.database = database
        self.scanner = scanner
        self.results = results
        self.wakeup = wakeup
        self.ingestor = InPlaceIngestor(database, StudyCompletionTracker(_STABILITY_TIMEOUT_S, wakeup))
        self._progress = progress
        self._progress_task = progress.add_task("Reading", total=None)

    def list_input_files(self) -> list[FileEntry]:
        return list(takewhile(lambda _: not self.wakeup.is_stopped, self.scanner.scan_all()))

    def ingest_files(self, file_entries: Sequence[FileEntry], parsed_files: Iterable[ParsedFile | None]) -> None:
        """Record every file in the database. A file whose item in `parsed_files` is None is parsed here if it is new.

        Call this before any analysis, so that each study is reported once, wherever its files are.
        """
        # `parsed_files` comes first, so that `zip` runs it to its end.
        pairs = zip(parsed_files, file_entries, strict=False)
        for parsed_file, file_entry in self.track_progress(pairs, len(file_entries), "Reading"):
            self.ingestor.ingest_file(file_entry, session=self, parsed_file=parsed_file)
            self.results.update_file(file_entry.resolved_path)
        with self.database.transaction(durable=False) as db:
            exclusions.mark_detached_absent(db)
        self.ingestor.completion_tracker.close_session(self)

    def track_progress(self, items: Iterable[_T], total: int, description: str) -> Iterator[_T]:
        """Yield `items` and advance the progress bar. Raises WorkerStoppedError once the run is stopped."""
        self._progress.reset(self._progress_task, total=total, description=description)
        for item in items:
            if self.wakeup.is_stopped:
                raise WorkerStoppedError("the run was stopped")
            yield item
            self._progress.advance(self._progress_task)

    def reset_progress(self, description: str) -> None:
        self._progress.reset(self._progress_task, description=description)

    def show_completed_files(self) -> None:
        """Set the progress bar to the number of files that have a final result."""
        completed_count = self.results.count_by_status.total()
        self._progress.update(self._progress_task, total=self.results.file_count, completed=completed_count)


class Executor(Protocol):
    """Runs the pipeline's jobs for a batch."""

    def start(self) -> Provenance:
        """Check that jobs can run, and return the provenance of the bundle that runs them."""

    def run(self, context: BatchContext) -> None:
        """Ingest the input files, analyse them and report their studies."""

    def interrupt(self) -> None:
        """Abort the jobs in progress. Called from a signal handler."""

    def close(self) -> None: ...
