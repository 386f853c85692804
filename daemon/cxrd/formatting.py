"""Formats text for terminals and spreadsheets."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from cxrd_models.table_writer import write_rows


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character with its Python escape, so that untrusted text cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "1 film" and "1,200 films"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file in which a spreadsheet evaluates no cell as a formula."""
    # Excel reads UTF-8 only after a byte order mark.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        write_rows(file, columns, rows)
