"""Reads a list of accession numbers: one on each line, all on one line, or a column of a table."""

import re
from collections.abc import Iterator
from pathlib import Path

from cxrd_models.errors import SetupError
from cxrd_models.table_reader import normalise_column_name, read_table
from cxrd_models.text_files import read_utf8_file

_COLUMN = "accession_number"
_SYNONYMS = dict.fromkeys(
    [
        f"{stem}{separator}{ending}".rstrip("_")
        for stem in ("accession", "acc")
        for separator in ("", "_")
        for ending in ("", "s", "number", "numbers", "no", "nr", "num", "id")
    ],
    _COLUMN,
)
_MAX_FILE_BYTES = 1 << 26
_MAX_LENGTH = 64  # the standard allows 16, which some archives exceed
_SEPARATOR = re.compile(r"[,;\t|]")
_QUOTED = re.compile(r"""=?"(.*)"|'(.*?)'?""")  # also the two ways in which a spreadsheet marks text
_REFORMATTED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+|\d+[.,]0", re.IGNORECASE)


def read_accession_numbers(path: Path) -> list[str]:
    """Return the distinct values in file order. Raises SetupError, which names a line but never its value."""
    accession_numbers: dict[str, None] = {}
    for line_number, cell in _iter_cells(path):
        value = _strip_quotes(cell)
        location = f"{path}, line {line_number}"
        _check_not_reformatted(location, value)
        if len(value) > _MAX_LENGTH or not value.isprintable() or re.search(r'[*?\\"]', value):
            raise SetupError(f"{location}: an accession number has up to {_MAX_LENGTH} characters, and no wildcard")
        if value:
            accession_numbers[value] = None
    if not accession_numbers:
        raise SetupError(f"{path} has no accession numbers; write one on each line")
    return list(accession_numbers)


def _iter_cells(path: Path) -> Iterator[tuple[int, str]]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise SetupError(f"{path} is larger than {_MAX_FILE_BYTES >> 20} MB; split it")
        text = read_utf8_file(path).replace("\ufeff", "")  # concatenated files repeat the byte order mark
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if not line.startswith(("# ", "```"))]
    for number, line in lines:  # before a decimal comma is taken for a separator
        _check_not_reformatted(f"{path}, line {number}", _strip_quotes(line))
    rows = [(number, cells) for number, line in lines if (cells := list(filter(_strip_quotes, _SEPARATOR.split(line))))]
    heading_lines = [number for number, cells in rows if any(map(_is_heading, cells))]
    rows = [(number, cells) for number, cells in rows if number >= min(heading_lines, default=0)]  # drops a title
    if text.lstrip().startswith("{") or (len(rows) > 1 and any(len(cells) > 1 for _, cells in rows)):
        for row in read_table(path, [_COLUMN], _SYNONYMS):
            yield row.line_number, row.cells.get(_COLUMN, "")
    else:
        yield from ((number, cell) for number, cells in rows if number not in heading_lines for cell in cells)


def _check_not_reformatted(location: str, value: str) -> None:
    if _REFORMATTED_NUMBER.fullmatch(value):
        raise SetupError(f"{location}: a spreadsheet has reformatted the accession number; export the column as text")


def _is_heading(cell: str) -> bool:
    return normalise_column_name(cell) in _SYNONYMS


def _strip_quotes(cell: str) -> str:
    match = _QUOTED.fullmatch(cell.strip())
    return (match[1] or match[2] or "" if match else cell).strip()
