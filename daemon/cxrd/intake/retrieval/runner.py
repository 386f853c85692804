"""Runs `cxrd retrieve`: searches the archive, fetches each study, and lists what could not be retrieved."""

import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from cxrd.config import Archive, Config, DicomArchive
from cxrd.formatting import format_count, write_csv
from cxrd.intake.retrieval.archive import ArchiveClient, Study
from cxrd.intake.retrieval.clients import create_client
from cxrd.intake.retrieval.fetcher_pool import fetch_concurrently
from cxrd.intake.retrieval.journal import Failure, Journal
from cxrd.intake.retrieval.output_directory import OutputDirectory, StudyReceiver
from cxrd.intake.retrieval.study_fetcher import FetchTask, Outcome, RateLimiter, StudyFetcher
from cxrd.intake.retrieval.study_search import StudySearch
from cxrd.net.pynetdicom_patches import abort_associations
from cxrd_models.atomic_files import write_atomically
from cxrd_models.errors import CxrdError, SetupError

_log = logging.getLogger(__name__)

FAILURES_FILE_NAME = "failures.csv"
_JOURNAL_FILE_NAME = "journal.sqlite"

_Track = Callable[[Sequence[Any], str], Iterable[Any]]


@dataclass(frozen=True)
class DateRange:
    """Both dates are included."""

    first_date: date
    last_date: date


@dataclass(frozen=True)
class RetrievalOptions:
    """`criteria` is a range of study dates, or accession numbers."""

    archive_name: str
    criteria: DateRange | Sequence[str]
    output_directory: Path
    studies_per_minute: float | None = None


def run_retrieval(config: Config, options: RetrievalOptions, track: _Track) -> None:
    """Retrieve the studies, and log a summary. Raises CxrdError if any could not be retrieved.

    `track` shows the progress of an iteration, under a description.
    """
    archive = config.get_archive(options.archive_name)
    config.check_output_directory(options.output_directory)
    try:
        with ExitStack() as stack:
            _Retrieval(config, archive, options, track, stack).run()
    except sqlite3.Error as error:
        raise SetupError(f"cannot use the journal in {options.output_directory}: {error}") from None


class _Retrieval:
    """One run. The constructor connects before it creates anything. `stack` closes the clients and the journal."""

    def __init__(
        self, config: Config, archive: Archive, options: RetrievalOptions, track: _Track, stack: ExitStack
    ) -> None:
        self._config = config
        self._archive = archive
        self._options = options
        self._criteria = options.criteria
        self._track = track
        self._stack = stack
        self._output = OutputDirectory(options.output_directory)
        self._failures_path = self._output.path / FAILURES_FILE_NAME
        self._fetchers: list[StudyFetcher] = []
        client = self._add_connection()
        self._output.create_state_directory()
        self._journal = Journal(self._output.state_directory / _JOURNAL_FILE_NAME, archive.name)
        stack.callback(self._journal.close)
        self._search = StudySearch(client, self._journal)

    def run(self) -> None:
        started_at = time.monotonic()
        self._output.delete_partial_files()
        try:
            self._search_archive()
            counts = self._fetch_studies()
        except (CxrdError, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt):
                abort_associations()  # an orderly abort would wait for a stalled archive
            cause = str(error) or "interrupted"
            self._journal.add_failure(Failure(f"the run ended early: {cause}"))
            raise CxrdError(f"{cause}. See {self._failures_path}; the same command resumes") from None
        finally:
            self._output.delete_partial_files()
            failure_count = self._write_failures()
        _log.info(
            "Studies in %s after %.1f s: %s retrieved, %s already present. %s had no chest film.",
            self._output.path,
            time.monotonic() - started_at,
            *(f"{counts[outcome]:,}" for outcome in (Outcome.RETRIEVED, Outcome.ALREADY_PRESENT, Outcome.NO_FILM)),
        )
        if failure_count:
            raise CxrdError(
                f"{self._failures_path} lists {format_count(failure_count, 'failure')}; the same command tries again"
            )

    def _add_connection(self) -> ArchiveClient:
        receiver = StudyReceiver(self._output, self._config, len(self._fetchers))
        client = self._stack.enter_context(closing(create_client(self._config, self._archive, receiver)))
        client.connect()
        self._fetchers.append(StudyFetcher(client, receiver, RateLimiter(self._options.studies_per_minute)))
        return client

    def _add_further_connections(self, study_count: int) -> None:
        """A rate applies to one connection, and the objects of concurrent C-MOVEs would share a listener."""
        if self._options.studies_per_minute or (
            isinstance(self._archive, DicomArchive) and self._archive.method == "c-move"
        ):
            return
        with suppress(CxrdError):  # the archive may allow fewer
            while len(self._fetchers) < min(self._archive.max_connections, study_count):
                self._add_connection()

    def _search_archive(self) -> None:
        if isinstance(self._criteria, DateRange):
            dates = self._criteria
            self._search.search_dates(dates.first_date, dates.last_date, lambda items: self._track(items, "Searching"))
        else:
            for accession_number in self._track(self._criteria, "Searching"):
                self._search.search_accession_number(accession_number)

    def _fetch_studies(self) -> Counter[Outcome]:
        study_count = self._journal.count_studies()
        _log.info("Studies that match, of any modality: %s", f"{study_count:,}")
        self._add_further_connections(study_count)
        pairs = zip(self._track(range(study_count), "Retrieving"), self._journal.iter_studies(), strict=True)
        counts = self._fetch_and_record((study for _, study in pairs), needs_film=True)
        # Some dictation systems store a report as a study of its own.
        report_counts = self._fetch_and_record(self._journal.iter_report_candidates(), needs_film=False)
        counts.update(report_counts)
        counts[Outcome.NO_FILM] -= report_counts.total()
        if not isinstance(self._criteria, DateRange):
            self._journal.fail_unselected_accession_numbers("the study has no chest film")
        return counts

    def _fetch_and_record(self, studies: Iterable[Study], *, needs_film: bool) -> Counter[Outcome]:
        counts: Counter[Outcome] = Counter()
        tasks = (FetchTask(study, self._journal.find_completion(study), needs_film) for study in studies)
        with closing(fetch_concurrently(self._fetchers, tasks)) as results:
            for study, outcome, completion, failure in results:
                if completion:
                    self._journal.record_completion(study, completion)
                self._journal.record_outcome(study, is_selected=outcome is not Outcome.NO_FILM, failure=failure)
                counts[outcome] += 1
        return counts

    def _write_failures(self) -> int:
        """Write failures.csv, or delete an earlier run's if there are none. Return the number of rows."""
        failure_count = sum(1 for _ in self._journal.iter_failures())
        if not failure_count:
            self._failures_path.unlink(missing_ok=True)
            return 0
        temporary_path = self._output.state_directory / FAILURES_FILE_NAME
        with write_atomically(self._failures_path, temporary_path=temporary_path, durable=False) as path:
            path.touch(mode=0o600)
            write_csv(path, Failure._fields, self._journal.iter_failures())
        return failure_count
