"""A site's table of labelled films."""

import json
import logging
import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from cxrd_models.dicom.patient_age import MAX_AGE_YEARS, parse_age
from cxrd_models.errors import SetupError
from cxrd_models.films.geometry import Box
from cxrd_models.labelling import LabelStatus, MinedLabel, label_report
from cxrd_models.scoring.observations import NO_FINDING, OBSERVATIONS, PNEUMONIA, SECONDARY_FINDINGS
from cxrd_models.table_reader import TableRow, normalise_column_name, read_table

_log = logging.getLogger(__name__)

_SYNONYMS = tomllib.loads(files(__package__).joinpath("synonyms.toml").read_text("utf-8"))
_COLUMN_BY_SYNONYM = {
    normalise_column_name(synonym): column for column, synonyms in _SYNONYMS["columns"].items() for synonym in synonyms
}
_OBSERVATION_BY_TERM = {
    normalise_column_name(term): observation
    for observation in OBSERVATIONS
    for term in [observation, *_SYNONYMS["observations"].get(observation, [])]
}
_RECOGNISED_TERMS = {*_OBSERVATION_BY_TERM, *map(normalise_column_name, _SYNONYMS["others"])}
_BOX_TOLERANCE = 0.01  # for rounded fractions
_MISSING_VALUES = ("na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?")
_COLUMN_BY_FINDING = {finding: normalise_column_name(finding) for finding in (PNEUMONIA, *SECONDARY_FINDINGS)}
_BATCH_DECISIONS = ("positive", "negative", "not assessed")
_BATCH_LABEL_PREFIX = "reader_"
# In batch results these hold the model's decisions, the input's path, and an ID that a spreadsheet may have rounded.
_IGNORED_BATCH_COLUMNS = {*_COLUMN_BY_FINDING.values(), "source", "patient_id"}
_UNREADABLE_REPORT_LABELS = {PNEUMONIA: MinedLabel("uncertain")}


@dataclass(frozen=True)
class LabelledImage:
    row: TableRow
    path: Path
    pneumonia: bool
    age: float | None
    observations: dict[str, bool]  # only those whose label is known for this film
    boxes: dict[str, list[Box]] = field(default_factory=dict)  # by finding, as fractions of the image as it is stored
    mined_labels: Mapping[str, MinedLabel] = field(default_factory=dict)  # of each finding that no reader labelled

    def get_label(self, finding: str) -> LabelStatus | None:
        """Return the reader's label, or else the report's. Return None if there is neither."""
        if finding in self.mined_labels:
            return self.mined_labels[finding].status
        is_present = self.pneumonia if finding == PNEUMONIA else self.observations.get(finding)
        if is_present is None:
            return None
        return "positive" if is_present else "negative"

    def get_cell(self, column: str) -> str:
        """Return the cell in `column`, or "" if it is blank or a missing-value marker such as NA."""
        return _get_cell(self.row, column)

    @property
    def has_only_other_disease(self) -> bool:
        return not self.pneumonia and self.observations.get(NO_FINDING) is False


class LabelTable(NamedTuple):
    """`uncertain_images` have a report that leaves pneumonia open, so their `pneumonia` field is not a label."""

    images: list[LabelledImage]
    uncertain_images: list[LabelledImage]
    unlabelled_count: int


def get_observation(term: str) -> str | None:
    """Return the observation that `term` names, in CheXpert's or ChestX-ray14's words, or None."""
    return _OBSERVATION_BY_TERM.get(normalise_column_name(term))


def read_labelled_images(path: Path) -> list[LabelledImage]:
    """Return the films of the table at `path` that are certainly positive or negative for pneumonia."""
    return read_label_table(path).images


def read_label_table(path: Path) -> LabelTable:
    """Read the label table at `path`, with one result per distinct file. Raise SetupError for an invalid row."""
    rows = read_table(path, ("file", ("pneumonia", "report")), _COLUMN_BY_SYNONYM)
    if any(map(_is_batch_result, rows)):
        rows = [_convert_batch_result(row) for row in rows if "file" in row.cells]
    if not rows:
        raise SetupError(f"{path} lists no films.")
    has_reports = any("report" in row.columns for row in rows)
    labelled_rows = [row for row in rows if not has_reports or _get_cell(row, "pneumonia") or _get_cell(row, "report")]
    if not labelled_rows:
        raise SetupError(f"{path} has no labels: `pneumonia` is empty and `report` is empty in every row. Fill one in.")
    _warn_about_finding_cells(labelled_rows)
    images_by_path: dict[Path, LabelledImage] = {}
    for row, observations in zip(labelled_rows, _parse_observation_labels(labelled_rows), strict=True):
        image = _parse_row(row, observations)
        first_image = images_by_path.setdefault(image.path, image)
        if (PNEUMONIA in first_image.mined_labels) != (PNEUMONIA in image.mined_labels):
            images_by_path[image.path] = first_image if PNEUMONIA in image.mined_labels else image
        elif first_image.get_label(PNEUMONIA) != image.get_label(PNEUMONIA):
            raise row.make_error(f"line {first_image.row.line_number} gives the same file the other label. Delete one.")
    table = LabelTable(
        [image for image in images_by_path.values() if image.get_label(PNEUMONIA) != "uncertain"],
        [image for image in images_by_path.values() if image.get_label(PNEUMONIA) == "uncertain"],
        len(rows) - len(labelled_rows),
    )
    _log_label_sources(table)
    return table


def _is_batch_result(row: TableRow) -> bool:
    """Recognise a result of `cxrd batch`, also after most columns were deleted in a spreadsheet."""
    has_decision = "pneumonia_score" in row.columns and row.cells.get("pneumonia") in _BATCH_DECISIONS
    return has_decision or "logged_as" in row.columns


def _convert_batch_result(row: TableRow) -> TableRow:
    """Return a row of results.csv or results.jsonl as a row of labels, which a reader adds as `reader_FINDING`."""
    if row.cells.get("pneumonia") not in (None, *_BATCH_DECISIONS) and "pneumonia" not in row.json_values:
        raise row.make_error("in batch results, `pneumonia` is the model's decision. Put labels in `reader_pneumonia`.")
    cells = {
        column.removeprefix(_BATCH_LABEL_PREFIX): cell
        for column, cell in row.cells.items()
        if column not in _IGNORED_BATCH_COLUMNS
    }
    return replace(row, cells=cells, columns=(*row.columns, "report"))


def _log_label_sources(table: LabelTable) -> None:
    mined_count = sum(PNEUMONIA in image.mined_labels for image in table.images)
    if mined_count or table.uncertain_images:
        _log.info(
            "Pneumonia labels: %d from readers and %d mined from reports. %d more are uncertain, and count as neither.",
            len(table.images) - mined_count,
            mined_count,
            len(table.uncertain_images),
        )
    if table.unlabelled_count:
        _log.warning("%d films have neither a label nor a `report`, and are left out", table.unlabelled_count)


def _parse_row(row: TableRow, observations: dict[str, bool]) -> LabelledImage:
    """`observations` come from `labels`. A finding's own column outranks them, and they outrank the report."""
    reader_labels: dict[str, bool | None] = {**observations}
    for finding in SECONDARY_FINDINGS:
        if _get_cell(row, _COLUMN_BY_FINDING[finding]):
            reader_labels[finding] = _parse_finding_cell(row, _COLUMN_BY_FINDING[finding])
    report = _get_cell(row, "report")
    if _get_cell(row, "pneumonia") or not report:
        reader_labels[PNEUMONIA] = row.get_boolean("pneumonia")
    report_labels = (label_report(report) or _UNREADABLE_REPORT_LABELS) if report else {}
    mined_labels = {finding: label for finding, label in report_labels.items() if finding not in reader_labels}
    labels = {finding: is_present for finding, is_present in reader_labels.items() if is_present is not None}
    labels |= {name: label.status == "positive" for name, label in mined_labels.items() if label.status != "uncertain"}
    if report and any(is_present and finding != "Support Devices" for finding, is_present in labels.items()):
        labels.setdefault(NO_FINDING, False)
    has_pneumonia = labels.pop(PNEUMONIA, False)
    boxes = _parse_boxes(row, has_pneumonia)
    return LabelledImage(row, _resolve_film_path(row), has_pneumonia, _parse_age(row), labels, boxes, mined_labels)


def _parse_finding_cell(row: TableRow, column: str) -> bool | None:
    """Parse the cell of a secondary finding. Any value but a boolean, such as CheXpert's -1, gives no label."""
    try:
        return row.get_boolean(column)
    except SetupError:
        return None


def _warn_about_finding_cells(rows: list[TableRow]) -> None:
    for column in map(_COLUMN_BY_FINDING.__getitem__, SECONDARY_FINDINGS):
        unclear = [row for row in rows if _get_cell(row, column) and _parse_finding_cell(row, column) is None]
        if unclear:
            message = "`%s` is neither 1 nor 0 in %d rows, the first on line %d. They have no label for it."
            _log.warning(message, column, len(unclear), unclear[0].line_number)


def _parse_observation_labels(rows: list[TableRow]) -> list[dict[str, bool]]:
    """Return each row's known labels, from the `labels` and `source` columns."""
    terms_by_row = [_split_terms(_get_cell(row, "labels")) for row in rows]
    unrecognised_rows = [row for row, terms in zip(rows, terms_by_row, strict=True) if terms - _RECOGNISED_TERMS]
    if unrecognised_rows:
        _log.warning(
            "%d rows, the first on line %d, have `labels` that are not CheXpert's or ChestX-ray14's names. "
            "No observation counts as absent in those rows.",
            len(unrecognised_rows),
            unrecognised_rows[0].line_number,
        )
    # A source that never lists an observation did not annotate it, so there its absence is not a negative label.
    annotated_by_source: dict[str, set[str]] = defaultdict(set)
    for row, terms in zip(rows, terms_by_row, strict=True):
        annotated_by_source[_get_cell(row, "source")] |= _map_terms_to_observations(terms)
    labels_by_row = []
    for row, terms in zip(rows, terms_by_row, strict=True):
        positives = _map_terms_to_observations(terms)
        is_exhaustive = bool(terms) and terms <= _RECOGNISED_TERMS
        labelled = annotated_by_source[_get_cell(row, "source")] if is_exhaustive else positives
        labels_by_row.append({observation: observation in positives for observation in sorted(labelled)})
    return labels_by_row


def _split_terms(cell: str) -> set[str]:
    return {normalise_column_name(term) for term in re.split("[|;,]", cell)} - {""}


def _map_terms_to_observations(terms: set[str]) -> set[str]:
    """Return the observations that `terms` name, except pneumonia, which has its own column."""
    return {_OBSERVATION_BY_TERM[term] for term in terms if term in _OBSERVATION_BY_TERM} - {PNEUMONIA}


def _get_cell(row: TableRow, column: str) -> str:
    value = row.cells.get(column, "")
    return "" if value.lower() in _MISSING_VALUES else value


def _resolve_film_path(row: TableRow) -> Path:
    path = row.path.parent / row.get_text("file").replace("\\", "/")
    if not path.is_file():
        raise row.make_error(f"there is no file {path}. Paths are relative to the table's directory.")
    return path.resolve()


def _parse_boxes(row: TableRow, has_pneumonia: bool) -> dict[str, list[Box]]:
    """Parse a JSON list of `[label, left, top, width, height]`. A box with no label is one of pneumonia."""
    boxes: dict[str, list[Box]] = defaultdict(list)
    try:
        for *labels, left, top, width, height in json.loads(_get_cell(row, "boxes") or "[]"):
            (label,) = labels or [PNEUMONIA]
            far_edge = max(left + width, top + height)
            if not (min(left, top) >= -_BOX_TOLERANCE and min(width, height) > 0 and far_edge <= 1 + _BOX_TOLERANCE):
                raise ValueError
            finding = get_observation(label)
            if finding in _SYNONYMS["pneumonia_boxes"]:
                finding = PNEUMONIA if has_pneumonia else None
            if finding and finding != NO_FINDING:
                boxes[finding].append((left, top, width, height))
    except (AttributeError, TypeError, ValueError):
        raise row.make_error(
            '`boxes` must be JSON such as [["Pneumonia", 0.1, 0.5, 0.2, 0.25]]: a label, then left, top, width and '
            "height as fractions of the image."
        ) from None
    return dict(boxes)


def _parse_age(row: TableRow) -> float | None:
    value = _get_cell(row, "age")
    if not value:
        return None
    age = parse_age(value.strip("+>"))
    if age is None:
        raise row.make_error(f"`age` is {value[:20]!r}. Write years, such as 54 or 0.5, or leave it empty.")
    return age if age <= MAX_AGE_YEARS else None
