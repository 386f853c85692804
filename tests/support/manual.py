"""Reads sections and tables from the Markdown pages in docs/."""

import re
from pathlib import Path

_DOCS_DIRECTORY = Path(__file__).resolve().parents[2] / "docs"


def read_page(file_name):
    return (_DOCS_DIRECTORY / file_name).read_text()


def read_section(file_name, heading):
    """Return the text from `heading` to the next heading of any level."""
    match = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", read_page(file_name), re.MULTILINE | re.DOTALL)
    assert match, f"{file_name} has no heading {heading!r}"
    return match[1]


def read_table(file_name, heading):
    """Return the body rows of the table under `heading`, as tuples of cells without backticks."""
    lines = [line for line in read_section(file_name, heading).splitlines() if line.startswith("|")]
    body_lines = lines[2:]
    assert body_lines, f"{file_name} has no table under {heading!r}"
    return [tuple(cell.strip().replace("`", "") for cell in line[1:-1].split("|")) for line in body_lines]


def split_cell(cell):
    """Return the comma-separated values of a table cell."""
    return cell.split(", ") if cell else []
