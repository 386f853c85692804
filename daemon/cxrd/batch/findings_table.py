"""`--findings`: inserts a table's rows as dictations, and reports the status of each row."""

import hashlib
import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

from cxrd.identifiers import WORD_LISTS, is_absent, normalise_identifier
from cxrd.intake.whole_text import format_whole_text
from cxrd.storage.database import dictations
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import DictationContent
from cxrd.storage.database.instances import InstanceMetadata, PatientStudyIdentifiers
from cxrd_models.datasets.reports import Report, read_report_table
from cxrd_models.errors import SetupError
from cxrd_models.report_text import ReportSections
from cxrd_models.table_reader import TableRow

_log = logging.getLogger(__name__)

_Key = tuple[str, ...]

_REQUIRED_COLUMNS = ("accession_number", "patient_id")
_STATUS_COLUMNS = ("status", "report_status", "result_status")
_FINAL_FLAG_COLUMNS = ("final", "is_final")
_MAX_LOGGED_LINE_NUMBERS = 20
_USED_STATUSES = (DictationStatus.USED, DictationStatus.FINAL)
_UNLOGGED_STATUSES = (*_USED_STATUSES, DictationStatus.SUPERSEDED_BY_FINAL)
_UNMATCHED_STATUSES = (DictationStatus.NO_STUDY, DictationStatus.IDENTIFIER_CONFLICT)
_SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
_CONFLICT_REASON = "held: rows for one study give different findings; keep only the newest"
_SPREADSHEET_REASON = (
    "held: a spreadsheet seems to have stripped leading zeros from its accession number or patient ID, or rewritten "
    "one as a number; export those columns as text"
)


@dataclass(frozen=True)
class _FindingsRow:
    line_number: int
    identifiers: PatientStudyIdentifiers
    findings: str
    impression: str
    is_final: bool

    @property
    def key_without_issuer(self) -> _Key:
        return self.identifiers.patient_id, self.identifiers.accession_number

    @property
    def key(self) -> _Key:
        return *self.key_without_issuer, *self.identifiers.issuers.values()

    @property
    def digest(self) -> str:
        """Identifies the row's dictation from run to run. A change here would revise every study on resuming."""
        return hashlib.sha256(json.dumps([self.key, self.findings, self.is_final]).encode()).hexdigest()


class FindingsTable:
    """The constructor reads the whole table, so that an invalid row ends the run before anything is written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows = [_parse_row(report, path) for report in read_report_table(path, _REQUIRED_COLUMNS)]
        self._dictation_id_by_line: dict[int, int] = {}

    @property
    def dictation_ids(self) -> set[int]:
        return set(self._dictation_id_by_line.values())

    def insert_dictations(self, db: Connection) -> None:
        """Insert each row as a dictation that was written now, except for rows that conflict."""
        timestamp = time.time()
        conflicting_lines = _find_conflicting_lines(self._rows)
        for row in self._rows:
            if row.line_number not in conflicting_lines:
                metadata = InstanceMetadata(row.digest, identifiers=row.identifiers)
                whole_text = format_whole_text(ReportSections(row.findings, row.impression))
                final_text, preliminary_text = (whole_text, "") if row.is_final else ("", whole_text)
                content = DictationContent(
                    row.findings, row.is_final, timestamp, final_text=final_text, preliminary_text=preliminary_text
                )
                dictation_id, _ = dictations.insert_dictation(db, metadata, content, Sender("a table"))
                self._dictation_id_by_line[row.line_number] = dictation_id

    def report_row_statuses(
        self, statuses: Mapping[int, tuple[DictationStatus, str]], film_keys: Collection[_Key]
    ) -> bytes:
        """Return the content of table-rows.jsonl, and log the unused rows by reason.

        `statuses` maps a dictation ID to its status and reason. `film_keys` has each film's patient ID and accession
        number.
        """
        numeric_film_keys = {_convert_like_spreadsheet(key) for key in film_keys}
        json_lines = []
        unused_lines_by_reason = defaultdict(list)
        for row in self._rows:
            dictation_id = self._dictation_id_by_line.get(row.line_number)
            status, reason = (None, _CONFLICT_REASON) if dictation_id is None else statuses[dictation_id]
            key = row.key_without_issuer
            if status in _UNMATCHED_STATUSES and key not in film_keys and _is_altered_key(key, numeric_film_keys):
                reason = _SPREADSHEET_REASON
            fields = {
                "line": row.line_number,
                "used": status in _USED_STATUSES,
                "reason": reason,
                "logged_as": None if dictation_id is None else f"dictation {dictation_id}",
            }
            json_lines.append(f"{json.dumps(fields)}\n")
            if status not in _UNLOGGED_STATUSES:
                unused_lines_by_reason[reason].append(row.line_number)
        for reason, line_numbers in unused_lines_by_reason.items():
            _log.warning("%s, %s: %s", self._path, _format_line_numbers(line_numbers), reason)
        return "".join(json_lines).encode()


def _parse_row(report: Report, path: Path) -> _FindingsRow:
    issuer = report.cells.get("issuer_of_patient_id", "")
    identifiers = PatientStudyIdentifiers(
        report.cells.get("patient_id", ""),
        report.cells.get("accession_number", ""),
        {} if is_absent(issuer) else {"IssuerOfPatientID": issuer},
    )
    is_final = _is_final_report(TableRow(path, report.line_number, dict(report.cells), (), {}))
    return _FindingsRow(report.line_number, identifiers, report.findings, report.impression, is_final)


def _is_final_report(row: TableRow) -> bool:
    """Raises SetupError for an unknown status, which could mean that the report was signed or cancelled."""
    has_final_status = False
    for column in _list_filled_columns(row, _STATUS_COLUMNS):
        status = normalise_identifier(row.cells[column])
        if status in WORD_LISTS["final"]:
            has_final_status = True
        elif status not in WORD_LISTS["preliminary"]:
            raise row.make_error(f"`{column}` is not a report status. Write final or preliminary, or delete the row.")
    try:
        has_final_flag = any(row.get_boolean(column) for column in _list_filled_columns(row, _FINAL_FLAG_COLUMNS))
    except SetupError:  # its message quotes the cell, which may hold the final report's text
        raise row.make_error("`final` is not a boolean. Write 1 or 0.") from None
    return has_final_status or has_final_flag


def _list_filled_columns(row: TableRow, columns: Sequence[str]) -> list[str]:
    return [column for column in columns if not is_absent(row.cells.get(column, ""))]


def _find_conflicting_lines(rows: Sequence[_FindingsRow]) -> set[int]:
    """Return the preliminary rows of each study that has several different texts. Rows have no dates to order them."""
    texts_by_key = defaultdict(set)
    for row in rows:
        if row.findings and not row.is_final and not any(map(is_absent, row.key_without_issuer)):
            text = " ".join(row.findings.split())
            texts_by_key[row.key].add(text)
            texts_by_key[row.key_without_issuer].add(text)
    # A row without an issuer may refer to the study of any issuer.
    keys_lacking_issuer = {row.key for row in rows if not row.identifiers.issuers}
    conflicting_lines = set()
    for row in rows:
        key = row.key_without_issuer if row.key_without_issuer in keys_lacking_issuer else row.key
        if not row.is_final and len(texts_by_key[key]) > 1:
            conflicting_lines.add(row.line_number)
    return conflicting_lines


def _is_altered_key(key: _Key, numeric_film_keys: Collection[_Key]) -> bool:
    """Return whether a spreadsheet seems to have converted one of the identifiers in `key` to a number."""
    is_rounded = any(_SCIENTIFIC_NOTATION.fullmatch(identifier) for identifier in key)
    return is_rounded or _convert_like_spreadsheet(key) in numeric_film_keys


def _convert_like_spreadsheet(key: _Key) -> _Key:
    """Remove leading zeros and a zero fraction from each identifier."""
    return tuple(re.sub(r"^0+|[.,]0+$", "", identifier) for identifier in key)


def _format_line_numbers(line_numbers: Sequence[int]) -> str:
    noun = "lines" if len(line_numbers) > 1 else "line"
    text = f"{noun} {', '.join(map(str, line_numbers[:_MAX_LOGGED_LINE_NUMBERS]))}"
    omitted_count = len(line_numbers) - _MAX_LOGGED_LINE_NUMBERS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
