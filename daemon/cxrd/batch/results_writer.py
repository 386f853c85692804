"""Writes the output directory. Every file in it is derived from the database."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from cxrd.batch.results_csv import write_results_csv
from cxrd.batch.results_jsonl import format_result_line
from cxrd.pipeline.final_report import find_final_report
from cxrd.storage.database import Database, batch_results, input_files, report_history, studies
from cxrd.storage.database.batch_results import BatchResultRow
from cxrd.storage.database.input_files import InputFileResult
from cxrd.storage.database.instances import InstanceStatus
from cxrd_models.atomic_files import open_atomically, write_atomically

RESULTS_JSONL_NAME = "results.jsonl"
RESULTS_CSV_NAME = "results.csv"
TABLE_ROWS_NAME = "table-rows.jsonl"
REPORTS_DIRECTORY_NAME = "reports"
DATABASE_DIRECTORY_NAME = "ledger"
OUTPUT_NAMES = (RESULTS_JSONL_NAME, RESULTS_CSV_NAME, TABLE_ROWS_NAME, REPORTS_DIRECTORY_NAME, DATABASE_DIRECTORY_NAME)

_MIN_REWRITE_INTERVAL_S = 2.0
_CSV_INTERVAL_FACTOR = 10  # limits rewrites of a long results.csv to a tenth of the run's time


class ResultsWriter:
    """Truncates results.jsonl, then appends each input file's line as soon as its result is final.

    A written line becomes stale only with `--watch`; `refresh_jsonl` then rewrites the file. results.csv is always
    written in full. `file_count` counts the input files seen so far. `count_by_status` and `positive_count` (of the
    primary finding) count those that have a final result.
    """

    def __init__(self, output_directory: Path, database: Database) -> None:
        self.file_count = 0
        self.count_by_status: Counter[InstanceStatus] = Counter()
        self.positive_count = 0
        self._output_directory = output_directory
        self._database = database
        self._jsonl_path = output_directory / RESULTS_JSONL_NAME
        self._temporary_path = database.directory / "output.tmp"  # the input scanner excludes this directory
        self._is_jsonl_stale = False
        self._jsonl_rewritten_at = time.monotonic()
        self._is_csv_stale = True
        self._csv_due_at = time.monotonic()
        with database.transaction(durable=False) as db:
            batch_results.clear_rows(db)
        (output_directory / REPORTS_DIRECTORY_NAME).mkdir(exist_ok=True)
        for name in (TABLE_ROWS_NAME, RESULTS_CSV_NAME):
            (output_directory / name).unlink(missing_ok=True)
        self._jsonl_file = self._jsonl_path.open("wb")

    def update_file(self, resolved_path: Path) -> None:
        with self._database.transaction() as db:
            results = input_files.list_results_for_file(db, resolved_path)
        self._update_results(results)

    def update_instance(self, instance_id: int) -> None:
        with self._database.transaction() as db:
            results = input_files.list_results_for_instance(db, instance_id)
        self._update_results(results)

    def update_dictation(self, dictation_id: int) -> None:
        with self._database.transaction() as db:
            results = input_files.list_results_for_dictation(db, dictation_id)
        self._update_results(results)

    def update_study(self, study_id: int) -> None:
        with self._database.transaction() as db:
            results = input_files.list_results_for_study(db, study_id)
            is_withdrawn = studies.get_latest_revision(db, study_id).withdrawal is not None
        if is_withdrawn:  # no line has a score to bring these along, and the earlier reports are still in the directory
            self._write_reports(study_id)
        self._update_results(results)

    def write_table_rows(self, json_lines: bytes) -> None:
        self._replace_file(self._output_directory / TABLE_ROWS_NAME, [json_lines])

    def refresh_jsonl(self, *, immediately: bool) -> None:
        """Rewrite results.jsonl if it is stale. Unless `immediately`, do so at most every `_MIN_REWRITE_INTERVAL_S`."""
        if not self._is_jsonl_stale:
            return
        if immediately or time.monotonic() - self._jsonl_rewritten_at > _MIN_REWRITE_INTERVAL_S:
            with self._database.transaction() as db:
                self._replace_file(self._jsonl_path, batch_results.iter_json_lines(db))
            self._jsonl_file.close()
            self._jsonl_file = self._jsonl_path.open("ab")
            self._is_jsonl_stale = False
            self._jsonl_rewritten_at = time.monotonic()

    def refresh_csv(self) -> float | None:
        """Rewrite results.csv if it is stale and due. Returns the seconds until it is due, or None if it is current."""
        if not self._is_csv_stale:
            return None
        started_at = time.monotonic()
        if started_at < self._csv_due_at:
            return self._csv_due_at - started_at
        self._write_csv()
        duration_s = time.monotonic() - started_at
        self._csv_due_at = started_at + max(_MIN_REWRITE_INTERVAL_S, _CSV_INTERVAL_FACTOR * duration_s)
        return None

    def close(self) -> None:
        if self._is_csv_stale:
            self._write_csv()
        self.refresh_jsonl(immediately=True)
        self._jsonl_file.close()

    def _write_csv(self) -> None:
        self.refresh_jsonl(immediately=True)
        csv_path = self._output_directory / RESULTS_CSV_NAME
        with (
            self._jsonl_path.open("rb") as json_lines,
            write_atomically(csv_path, temporary_path=self._temporary_path, durable=False) as temporary_path,
        ):
            write_results_csv(temporary_path, json_lines)
        self._is_csv_stale = False

    def _update_results(self, results: Sequence[InputFileResult]) -> None:
        """Write the reports and lines of `results`, which all belong to one study."""
        study_id = next((result.study_id for result in results if result.is_complete and result.analysis), None)
        report_paths, final_report = [], None
        if study_id:
            report_paths = self._write_reports(study_id)
            with self._database.transaction() as db:
                final_report = find_final_report(db, study_id)
        for result in results:
            json_line = format_result_line(result, report_paths, final_report) if result.is_complete else None
            is_positive = bool(result.analysis and result.analysis.primary_score.present)
            row = BatchResultRow(json_line, result.status, is_positive)
            with self._database.transaction(durable=False) as db:
                previous_row = batch_results.replace_row(db, result.resolved_path, row)
            self._update_counts(row, previous_row)
            self._update_line(json_line, previous_row.json_line if previous_row else None)

    def _update_counts(self, row: BatchResultRow, previous_row: BatchResultRow | None) -> None:
        if previous_row is None:
            self.file_count += 1
        elif previous_row.json_line:
            self.count_by_status[previous_row.status] -= 1
            self.positive_count -= int(previous_row.is_positive)
        if row.json_line:
            self.count_by_status[row.status] += 1
            self.positive_count += int(row.is_positive)

    def _update_line(self, json_line: bytes | None, previous_line: bytes | None) -> None:
        if json_line == previous_line:
            return
        self._is_csv_stale = True
        if previous_line:
            self._is_jsonl_stale = True
        elif json_line and not self._is_jsonl_stale:
            self._jsonl_file.write(json_line)
            self._jsonl_file.flush()

    def _write_reports(self, study_id: int) -> list[str]:
        """Write the study's latest reports, and return their paths relative to the output directory."""
        with self._database.transaction() as db:
            reports = report_history.list_latest_reports(db, study_id)
        relative_paths = []
        for report in reports:
            # cxrd generated this UID, so it is safe as a file name.
            relative_path = f"{REPORTS_DIRECTORY_NAME}/{report.sop_instance_uid}.dcm"
            path = self._output_directory / relative_path
            if not path.exists() or path.read_bytes() != report.data:
                self._replace_file(path, [report.data])
            relative_paths.append(relative_path)
        return relative_paths

    def _replace_file(self, path: Path, chunks: Iterable[bytes]) -> None:
        # No fsync: the next run restores any of these files from the database.
        with open_atomically(path, temporary_path=self._temporary_path, durable=False) as file:
            file.writelines(chunks)
