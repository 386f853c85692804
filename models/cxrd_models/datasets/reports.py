"""Read a site's reports from a table or a directory."""

import logging
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from pathlib import Path

from cxrd_models.datasets.report_directory import ReportFile, read_report_directory
from cxrd_models.errors import SetupError
from cxrd_models.report_text.sections import extract_impression, split_sections
from cxrd_models.table_reader import TableRow, normalise_column_name, read_table

log = logging.getLogger(__name__)

_COLUMN_DATA = tomllib.loads(files(__package__).joinpath("report_columns.toml").read_text("utf-8"))
_COLUMNS_BY_ROLE = {role: tuple(map(normalise_column_name, names)) for role, names in _COLUMN_DATA["roles"].items()}
_COLUMN_BY_SYNONYM = {
    normalise_column_name(synonym): column
    for column, synonyms in _COLUMN_DATA["synonyms"].items()
    for synonym in synonyms
}
_TEXT_COLUMNS = (*_COLUMNS_BY_ROLE["findings"], *_COLUMNS_BY_ROLE["report"])
# The placeholders that R, pandas, Excel and databases write for a missing value.
_MISSING_VALUES = frozenset(("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N", "-"))
_MAX_LISTED_LINES = 10


@dataclass(frozen=True)
class Report:
    """One report of a dataset.

    `study_identifiers` holds its ID, accession number and Study Instance UID, and `cells` its other non-blank columns.
    `line_number` is the first line of its row, or 0 for a file in a directory.
    """

    id: str | int
    findings: str
    impression: str
    study_identifiers: frozenset[str]
    cells: Mapping[str, str]
    line_number: int = 0


def read_reports(path: Path, *, with_impressions: bool) -> list[Report]:
    """Read the table or directory at `path`, and log one warning that counts what was skipped.

    With `with_impressions`, skip reports that lack findings or an impression, and raise SetupError if none remains.
    """
    skipped_counts: Counter[str] = Counter()
    if path.is_dir():
        reports = [_convert_report_file(file) for file in read_report_directory(path, skipped_counts)]
    else:
        reports = read_report_table(path)
    if with_impressions:
        incomplete = [report for report in reports if not (report.findings and report.impression)]
        skipped_counts[f"without findings or an impression{_format_line_numbers(incomplete)}"] = len(incomplete)
        reports = [report for report in reports if report.findings and report.impression]
    # Files are counted, not listed, because their names often contain patient names.
    summary = "; ".join(f"{count} {reason}" for reason, count in skipped_counts.items() if count)
    if with_impressions and not reports:
        detail = f": {summary}" if summary else ""
        raise SetupError(
            f"{path} has no report with both findings and an impression{detail}. "
            "Provide the columns `findings` and `impression`, or complete reports with those headings."
        )
    if summary:
        log.warning("Skipped in %s: %s.", path, summary)
    return reports


def read_report_table(path: Path, required_columns: Sequence[str] = ()) -> list[Report]:
    """Return a report for each row. Raise SetupError if the table lacks a text column or one of `required_columns`."""
    rows = read_table(path, [*required_columns, _TEXT_COLUMNS], _COLUMN_BY_SYNONYM)
    if rows:  # JSON Lines has no header row for read_table to check.
        columns = {column for row in rows for column in row.columns}
        if columns.isdisjoint(_TEXT_COLUMNS):
            raise SetupError(f"{path} has no `findings` or `report` in any line. Put the report's text in one of them.")
        for column in required_columns:
            if column not in columns:
                raise SetupError(f"{path} has no `{column}` in any line. It is required to match findings to a study.")
    return [_parse_row(row) for row in rows]


def _format_line_numbers(reports: Sequence[Report]) -> str:
    line_numbers = ", ".join(str(report.line_number) for report in reports[:_MAX_LISTED_LINES] if report.line_number)
    if not line_numbers:
        return ""
    return f" (line {line_numbers}{' and more' if len(reports) > _MAX_LISTED_LINES else ''})"


def _convert_report_file(file: ReportFile) -> Report:
    identifiers = _collect_study_identifiers(file.relative_path, file.cells)
    return Report(file.relative_path, file.sections.findings, file.sections.impression, identifiers, file.cells)


def _parse_row(row: TableRow) -> Report:
    column_by_role = _assign_column_roles(row.columns)
    sections = split_sections(_get_text(row, column_by_role["findings"]))
    findings = sections.findings
    impression = extract_impression(_get_text(row, column_by_role["impression"])) or sections.impression
    if not (findings and impression) and (full_text := _get_text(row, column_by_role["report"])):
        sections = split_sections(full_text)
        findings, impression = findings or sections.findings, impression or sections.impression
    cells = {
        column: _replace_surrogates(value)
        for column, value in row.cells.items()
        if column not in column_by_role.values()
    }
    id_text = row.cells.get(column_by_role["id"], "")
    json_id = row.json_values.get(column_by_role["id"])
    return Report(
        id=json_id if type(json_id) is int else id_text or row.line_number,
        findings=_replace_surrogates(findings),
        impression=_replace_surrogates(impression),
        study_identifiers=_collect_study_identifiers(id_text, cells),
        cells=cells,
        line_number=row.line_number,
    )


@lru_cache(maxsize=64)
def _assign_column_roles(columns: tuple[str, ...]) -> dict[str, str]:
    """Map each role to the one of `columns` that has it, or to "" if none does."""
    return {role: next((name for name in names if name in columns), "") for role, names in _COLUMNS_BY_ROLE.items()}


def _get_text(row: TableRow, column: str) -> str:
    """Return a cell's text. In JSON Lines, a list of strings is read as the lines of one text."""
    if column not in row.json_values:
        text = row.cells.get(column, "")
        return "" if text in _MISSING_VALUES else text
    lines = row.json_values[column]
    if isinstance(lines, list) and all(isinstance(line, str) for line in lines):
        return "\n".join(lines)
    raise row.make_error(f"`{column}` is not text. Write it as a JSON string.")


def _replace_surrogates(text: str) -> str:
    """Replace unpaired surrogates, which JSON can express and UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def _collect_study_identifiers(report_id: str, cells: Mapping[str, str]) -> frozenset[str]:
    identifiers = frozenset((report_id, cells.get("accession_number", ""), cells.get("study_instance_uid", "")))
    return identifiers - _MISSING_VALUES - {""}
