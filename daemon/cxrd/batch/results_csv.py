"""The format of results.csv: the lines of results.jsonl as columns that a spreadsheet can sort and filter."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cxrd.formatting import write_csv
from cxrd_models.results import PRIMARY_FINDING
from cxrd_models.scoring.observations import SECONDARY_FINDINGS
from cxrd_models.table_reader import normalise_column_name

_LIST_KEYS = ("disagreements", "notes", "reports")


def _get_finding_columns(finding: str) -> tuple[str, str]:
    """Return the names of a finding's decision column and score column."""
    name = normalise_column_name(finding)
    return name, f"{name}_score"


_COLUMNS_BY_FINDING = {finding: _get_finding_columns(finding) for finding in (PRIMARY_FINDING, *SECONDARY_FINDINGS)}
_COLUMNS = (
    "source",
    "status",
    "reason",
    *_COLUMNS_BY_FINDING[PRIMARY_FINDING],
    "population",
    "impression",
    "drafted_from",
    "disagreements",
    "notes",
    *(column for finding in SECONDARY_FINDINGS for column in _COLUMNS_BY_FINDING[finding]),
    "sop_instance_uid",
    "study_instance_uid",
    "reports",
    "logged_as",
    "accession_number",
    "patient_id",
    "study_date",
    "view",
    "file",
    "report_status",
    "report",
)


def write_results_csv(path: Path, json_lines: Iterable[bytes]) -> None:
    write_csv(path, _COLUMNS, (_convert_to_row(json.loads(line)) for line in json_lines))


def _convert_to_row(result: dict[str, Any]) -> list[object]:
    cells = result | {key: " ".join(result[key]) for key in _LIST_KEYS}
    cells["drafted_from"] = None
    if result["impression"]:
        cells["drafted_from"] = "findings" if result["from_findings"] else "film"
    scores = {PRIMARY_FINDING: result["pneumonia"]} | (result["observations"] or {})
    for finding, (decision_column, score_column) in _COLUMNS_BY_FINDING.items():
        score = scores.get(finding)
        cells[decision_column] = _format_decision(score)
        cells[score_column] = score["score"] if score else None
    return [cells[column] for column in _COLUMNS]


def _format_decision(score: Mapping[str, object] | None) -> str:
    if score is None:
        return "not assessed"  # a blank, 0 or FALSE could be mistaken for a negative
    return "positive" if score["present"] else "negative"
