"""The lines of a batch run's results.jsonl. They are stored so that memory use does not grow with the input."""

from collections.abc import Iterator
from dataclasses import dataclass
from sqlite3 import Connection

from cxrd.storage.database.instances import InstanceStatus


@dataclass(frozen=True)
class BatchResultRow:
    """The result for one input file. `json_line` is None until the result is complete."""

    json_line: bytes | None
    status: InstanceStatus
    is_positive: bool


def clear_rows(db: Connection) -> None:
    db.execute("DELETE FROM batch_results")


def replace_row(db: Connection, resolved_path: bytes, row: BatchResultRow) -> BatchResultRow | None:
    """Store `row` as the last row, and return the file's previous row from this run, if any."""
    previous = db.execute("SELECT * FROM batch_results WHERE resolved_path = ?", (resolved_path,)).fetchone()
    db.execute(
        "REPLACE INTO batch_results (resolved_path, json_line, status, is_positive) VALUES (?, ?, ?, ?)",
        (resolved_path, row.json_line, row.status, row.is_positive),
    )
    if previous is None:
        return None
    return BatchResultRow(previous["json_line"], InstanceStatus(previous["status"]), bool(previous["is_positive"]))


def iter_json_lines(db: Connection) -> Iterator[bytes]:
    rows = db.execute("SELECT json_line FROM batch_results WHERE json_line IS NOT NULL ORDER BY rowid")
    return (row["json_line"] for row in rows)
