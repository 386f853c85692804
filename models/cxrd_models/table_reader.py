"""A tolerant reader for user-supplied tables: CSV with any common separator, or JSON Lines."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from cxrd_models.errors import SetupError

MAX_BYTES = 1 << 30
_MAX_CELL_CHARACTERS = 1 << 20  # The default of 131,072 is less than the longest report that the daemon accepts.
_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 50  # Titles may precede the header.
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False)
_NO_JSON_VALUES: Mapping[str, object] = {}
_BOOLEANS = {"1": True, "true": True, "yes": True, "y": True, "0": False, "false": False, "no": False, "n": False}

_HeadingResolver = Callable[[tuple[str, ...]], tuple[str, ...]]
_RequiredColumns = Sequence[tuple[str, ...]]  # Each tuple lists alternatives.


@dataclass(frozen=True)
class TableRow:
    """One row. Column names are normalised, such as `patient_id` for "Patient ID"."""

    path: Path
    line_number: int
    cells: dict[str, str]  # the non-blank cells; a JSON value that is not a string appears as JSON text
    columns: tuple[str, ...]  # includes those whose cells are blank
    json_values: Mapping[str, object]  # the JSON values that are not strings

    def make_error(self, message: str) -> SetupError:
        return SetupError(f"{self.path}, line {self.line_number}: {message}")

    def get_text(self, column: str) -> str:
        """Return the cell in `column`. Raise SetupError if it is blank."""
        if column not in self.cells:
            raise self.make_error(f"`{column}` is empty. Fill it in, or delete the row.")
        return self.cells[column]

    def get_boolean(self, column: str) -> bool:
        """Parse the cell in `column` as a boolean. Raise SetupError if it is blank or invalid."""
        text = self.get_text(column)
        value = re.sub(r"(?<=\d)[.,]0+$", "", text.lower())  # Spreadsheets write 1 as "1.0" or "1,0".
        if value not in _BOOLEANS:
            raise self.make_error(f"`{column}` is {text[:20]!r}. Write 1 or 0.")
        return _BOOLEANS[value]


class _CsvHeader(NamedTuple):
    line_number: int
    separator: str
    columns: tuple[str, ...]


def normalise_column_name(heading: str) -> str:
    return re.sub(r"\W+", "_", heading.lower()).strip("_")


def read_table(
    path: Path, required: Sequence[str | tuple[str, ...]], synonyms: Mapping[str, str] | None = None
) -> list[TableRow]:
    """Read the non-empty rows of the table at `path`. Raise SetupError if it is unreadable or malformed.

    A CSV header must have every column in `required`, where a tuple lists alternatives. `synonyms` maps a column name
    to its standard name, which replaces it unless the table has that column too.
    """

    @lru_cache(maxsize=256)
    def resolve_headings(headings: tuple[str, ...]) -> tuple[str, ...]:
        names = [normalise_column_name(heading) for heading in headings]
        standard_names = [(synonyms or {}).get(name, name) for name in names]
        return tuple(
            name if standard_name in names else standard_name
            for name, standard_name in zip(names, standard_names, strict=True)
        )

    required_columns = [(column,) if isinstance(column, str) else column for column in required]
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SetupError(f"{path} is larger than {MAX_BYTES >> 20} MB. Split it.")
        with path.open(encoding="utf-8-sig") as file:
            first_lines = list(islice(file, _MAX_HEADER_LINE_NUMBER))
            if re.match(r"\s*(\[\s*)?\{", "".join(first_lines)):
                return list(_parse_json_lines(path, chain(first_lines, file), resolve_headings))
            header = _find_csv_header(path, first_lines, resolve_headings, required_columns)
            return list(_parse_csv(path, chain(first_lines[header.line_number - 1 :], file), header))
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise SetupError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except csv.Error as error:
        raise SetupError(f"{path} is not valid CSV: {error}. Check its quotation marks.") from None


def _parse_json_lines(path: Path, lines: Iterable[str], resolve_headings: _HeadingResolver) -> Iterator[TableRow]:
    for line_number, line in enumerate(lines, 1):
        try:
            record = json.loads(line.lstrip("\ufeff").strip() or "{}")  # Concatenated files repeat the BOM.
            columns = resolve_headings(tuple(record.keys()))
        except (ValueError, AttributeError, RecursionError):
            raise SetupError(f"{path}, line {line_number}: not a JSON object. Write one object to a line.") from None
        _check_unique_columns(path, columns)
        cells, json_values = {}, {}
        for column, value in zip(columns, record.values(), strict=True):
            if isinstance(value, str):
                if text := value.strip():
                    cells[column] = text
            elif value is not None and not (isinstance(value, float) and math.isnan(value)):
                cells[column] = _JSON_ENCODER.encode(value)
                json_values[column] = value
        if columns:
            yield TableRow(path, line_number, cells, columns, json_values)


def _parse_csv(path: Path, lines: Iterator[str], header: _CsvHeader) -> Iterator[TableRow]:
    """Parse `lines`, of which the first is the header."""
    columns, separator = header.columns, header.separator
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    _check_unique_columns(path, columns)
    headings = [heading.strip().lower() for heading in _split_csv_line(next(lines), separator)]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line_number = header.line_number + 1
    for record in reader:
        values = [cell.strip() for cell in record]
        if any(values[len(columns) :]):
            raise SetupError(
                f"{path}, line {line_number}: more cells than columns. Quote a cell that holds {separator!r}."
            )
        cells = {column: value for column, value in zip(columns, values, strict=False) if column and value}
        # Concatenated files repeat the header.
        if cells and [value.strip('\ufeff"').lower() for value in values] != headings:
            yield TableRow(path, line_number, cells, columns, _NO_JSON_VALUES)
        line_number = header.line_number + reader.line_num + 1


def _split_csv_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _find_csv_header(
    path: Path, lines: list[str], resolve_headings: _HeadingResolver, required_columns: _RequiredColumns
) -> _CsvHeader:
    """Find the line and separator that give all of `required_columns`. Raise SetupError if there is none."""
    candidates = []
    for line_number, line in enumerate(lines, 1):
        cells_by_separator = {separator: _split_csv_line(line, separator) for separator in _SEPARATORS}
        if any(cells and cells[-1].endswith("\n") for cells in cells_by_separator.values()):
            break  # A multi-line cell starts here, and one of its lines, such as "Findings", could match.
        for separator, cells in cells_by_separator.items():
            columns = resolve_headings(tuple(cells))
            # A text file with such a line is a single report, not a one-column table.
            is_prose = len(columns) == 1 and (":" in line or path.suffix.lower() == ".txt")
            if not is_prose and all(any(name in columns for name in names) for names in required_columns):
                candidates.append(_CsvHeader(line_number, separator, columns))
    if not candidates:
        noun = "columns" if len(required_columns) > 1 else "column"
        column_names = ", ".join(names[0] for names in required_columns)
        raise SetupError(f"{path} has no header row with the {noun} {column_names}. Add one.")
    return max(candidates, key=_rank_header)


def _rank_header(header: _CsvHeader) -> tuple[bool, int, int]:
    """Prefer a line with several column names to a title such as "Report", then the first line, then more columns."""
    has_several_names = sum(column.isidentifier() for column in header.columns) > 1
    return has_several_names, -header.line_number, len(header.columns)


@lru_cache(maxsize=16)
def _check_unique_columns(path: Path, columns: tuple[str, ...]) -> None:
    if duplicates := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise SetupError(f"{path} has two columns named `{duplicates[0]}`. Rename one.")
