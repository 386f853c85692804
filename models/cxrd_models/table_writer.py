"""CSV output in which a spreadsheet evaluates no cell as a formula."""

import csv
from collections.abc import Iterable, Sequence
from typing import TextIO

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_rows(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Quoting keeps a cell intact in locales that split at semicolons.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
