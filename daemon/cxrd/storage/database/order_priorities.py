"""The priorities of recent HL7 orders that are or were STAT. They outrank the copy in an image, which may be older."""

import time
from sqlite3 import Connection
from typing import NamedTuple

from cxrd.storage.database import patients
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.patient_identity import PatientIdentity

_LIFETIME_S = 7 * 86400


class OrderPriority(NamedTuple):
    identifiers: PatientStudyIdentifiers
    is_stat: bool


def record_priority(db: Connection, priority: OrderPriority) -> None:
    """Apply `priority` to the order's studies, now and when their images arrive."""
    order = patients.resolve_identifiers(db, priority.identifiers)
    now, patient = time.time(), PatientIdentity.from_identifiers(order)
    query = """SELECT * FROM studies
               WHERE id IN (SELECT study_id FROM instances WHERE accession_number = ? AND patient_id = ?)"""
    rows = db.execute(query, (order.accession_number, order.patient_id))
    studies = [study for study in rows if PatientIdentity.from_row(study).is_same_patient(patient)]
    if not (priority.is_stat or find_priority(db, order) or any(study["is_stat"] for study in studies)):
        return
    db.execute("DELETE FROM order_priorities WHERE received_at < ?", (now - _LIFETIME_S,))
    query = "INSERT OR REPLACE INTO order_priorities VALUES (?, ?, ?, ?, ?)"
    db.execute(query, (order.accession_number, *patient.to_columns(), priority.is_stat, now))
    for study in studies:
        is_stat = priority.is_stat or _has_stat_order(db, study["id"])
        db.execute("UPDATE studies SET is_stat = ? WHERE id = ?", (is_stat, study["id"]))


def find_priority(db: Connection, identifiers: PatientStudyIdentifiers) -> OrderPriority | None:
    """Find the latest priority of the order that `identifiers` name. Its patient may have been merged since."""
    patient = _resolve_patient(db, identifiers)
    query = "SELECT * FROM order_priorities WHERE accession_number = ? ORDER BY rowid DESC"
    for row in db.execute(query, (identifiers.accession_number,)).fetchall():
        stored = PatientIdentity.from_row(row)
        order = PatientStudyIdentifiers(stored.patient_id, identifiers.accession_number, dict(stored.issuers))
        if _resolve_patient(db, order).is_same_patient(patient):
            return OrderPriority(order, bool(row["is_stat"]))
    return None


def _resolve_patient(db: Connection, identifiers: PatientStudyIdentifiers) -> PatientIdentity:
    return PatientIdentity.from_identifiers(patients.resolve_identifiers(db, identifiers))


def _has_stat_order(db: Connection, study_id: int) -> bool:
    """A study can have several accession numbers."""
    query = "SELECT DISTINCT identifiers FROM instances WHERE study_id = ? AND identifiers IS NOT NULL"
    images = [PatientStudyIdentifiers.from_json(row["identifiers"]) for row in db.execute(query, (study_id,))]
    return any(priority and priority.is_stat for priority in (find_priority(db, image) for image in images))
