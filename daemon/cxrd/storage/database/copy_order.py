"""The order of the copies of an image or an SR. The last one says which patient it belongs to.

A network sender's copies count in order of arrival. Files that are found together have no such order, so their
modification times decide.
"""

import os
from collections.abc import Sequence
from sqlite3 import Connection, Row
from typing import NamedTuple

from cxrd.storage.database import audit_log
from cxrd.storage.database.audit_log import Sender, SourceFile
from cxrd.system.files import get_modification_time_ns

_MAX_COMPARED_COPIES = 8  # a faulty modality may give every image the same UID


class CopyTable(NamedTuple):
    """`id_column` refers to a row of the table in `input_files` and `audit_events`."""

    name: str
    id_column: str
    uid_column: str


IMAGES = CopyTable("instances", "instance_id", "original_uid")
DICTATIONS = CopyTable("dictations", "dictation_id", "sop_instance_uid")


def assign_arrival_order(db: Connection, table: CopyTable, row_id: int, sender: Sender) -> None:
    """Order the copy after all others, except those in a newer file that was found with its own."""
    arrival_order = audit_log.get_latest_id(db)
    for other in _list_other_copies(db, table, row_id) if sender.file else ():
        if sender.file and _is_in_newer_file(db, table, other["id"], sender.file):
            arrival_order = min(arrival_order, other["arrival_order"] - 1)
    db.execute(f"UPDATE {table.name} SET arrival_order = ? WHERE id = ?", (arrival_order, row_id))


def is_sent_back(db: Connection, table: CopyTable, row_id: int, sender: Sender) -> bool:
    """Return whether receiving a known copy again reverses a later one.

    Only the sender of the later copy can reverse it. Any other sender's copy is stale.
    """
    later_ids = [other["id"] for other in _list_other_copies(db, table, row_id) if other["is_later"]]
    later_receipts = _list_receipts(db, table, later_ids[0]) if later_ids else []
    if sender.name not in {receipt["actor"] for receipt in later_receipts}:
        return False
    file = sender.file
    if file is None:
        return sender.high_priority
    if _list_receipts(db, table, row_id)[0]["occurred_at"] >= file.found_at:
        return True  # both of its files were found together
    # If both known copies appear again, their directory was copied or restored.
    is_restored = later_receipts[0]["occurred_at"] < file.found_at <= later_receipts[-1]["occurred_at"]
    return not (is_restored or _is_known_file(db, table, row_id, file))


def _list_other_copies(db: Connection, table: CopyTable, row_id: int) -> list[Row]:
    """List the rows that share the UID, latest first. Those whose pixels differ may yet prove to be transcoded."""
    return db.execute(
        f"""SELECT other.id, other.arrival_order,
                   (other.arrival_order, other.id) > (own.arrival_order, own.id) AS is_later
            FROM {table.name} AS own CROSS JOIN {table.name} AS other USING ({table.uid_column})
            WHERE own.id = ? AND other.id != own.id ORDER BY other.arrival_order DESC, other.id DESC LIMIT ?""",
        (row_id, _MAX_COMPARED_COPIES),
    ).fetchall()


def _list_receipts(db: Connection, table: CopyTable, row_id: int) -> Sequence[Row]:
    if table is DICTATIONS:
        return audit_log.list_dictation_receipts(db, row_id)
    return audit_log.list_instance_receipts(db, row_id)


def _list_fingerprints(db: Connection, table: CopyTable, row_id: int) -> list[str]:
    query = f"""SELECT stat_fingerprint FROM input_files
                WHERE {table.id_column} = ? AND input_path IS NOT NULL AND stat_fingerprint IS NOT NULL"""
    return [row[0] for row in db.execute(query, (row_id,))]


def _is_in_newer_file(db: Connection, table: CopyTable, row_id: int, file: SourceFile) -> bool:
    is_found_together = any(receipt["occurred_at"] >= file.found_at for receipt in _list_receipts(db, table, row_id))
    modification_times_ns = map(get_modification_time_ns, _list_fingerprints(db, table, row_id))
    return is_found_together and max(modification_times_ns, default=0) > get_modification_time_ns(file.stat_fingerprint)


def _is_known_file(db: Connection, table: CopyTable, row_id: int, file: SourceFile) -> bool:
    """Return whether the file was not written again, and has only another path, owner or mode."""
    query = f"SELECT stat_fingerprint FROM input_files WHERE resolved_path = ? AND {table.id_column} = ?"
    if previous := db.execute(query, (os.fsencode(file.resolved_path), row_id)).fetchone():
        # A migration clears the fingerprint.
        return not previous[0] or get_modification_time_ns(previous[0]) == get_modification_time_ns(
            file.stat_fingerprint
        )
    return file.stat_fingerprint in _list_fingerprints(db, table, row_id)
