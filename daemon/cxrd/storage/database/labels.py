"""Readers' labels: whether a reader agrees with the prediction for one instance and finding."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from sqlite3 import Connection, Row

from cxrd.storage.database import audit_log
from cxrd.storage.database.audit_log import Actor, AuditEventType
from cxrd.storage.database.image_conditions import IS_NOT_REMOVED
from cxrd_models.results import PRIMARY_FINDING

_COLUMNS = "instance_id, finding, digest, bundle_id, predicted_positive, agrees, reader, labelled_at"
_IS_FOR_FINDING = "instance_id = :instance_id AND finding = :finding"


@dataclass(frozen=True)
class Label:
    """A reader's verdict. `predicted_positive` is the prediction that the reader saw."""

    instance_id: int
    finding: str
    digest: str
    bundle_id: str
    predicted_positive: bool
    agrees: bool
    reader: str
    labelled_at: float
    is_exported: bool

    @property
    def is_positive(self) -> bool:
        return self.predicted_positive == self.agrees

    def is_by_user(self, user: Actor) -> bool:
        """Return whether `user` made the label, from any address."""
        return user.name in (self.reader, self.reader.rpartition(" at ")[0])

    @classmethod
    def from_row(cls, row: Row) -> "Label":
        return cls(
            instance_id=row["instance_id"],
            finding=row["finding"],
            digest=row["digest"],
            bundle_id=row["bundle_id"],
            predicted_positive=bool(row["predicted_positive"]),
            agrees=bool(row["agrees"]),
            reader=row["reader"],
            labelled_at=row["labelled_at"],
            is_exported=bool(row["is_exported"]),
        )


@dataclass(frozen=True)
class LabelledInstance:
    """A label and its instance. `path` is None once the instance is purged."""

    label: Label
    path: bytes | None
    accession_number: str | None
    patient_id: str | None
    study_instance_uid: str | None
    sop_instance_uid: str | None


def save_label(
    db: Connection,
    instance_id: int,
    bundle_id: str,
    reader: Actor,
    *,
    predicted_positive: bool,
    agrees: bool,
    finding: str = PRIMARY_FINDING,
) -> bool:
    """Store the label that counts from now on. Return False if `bundle_id` never scored the instance.

    The instance may have been rescored or purged since the reader saw it. One that has left its study gets no label.
    """
    parameters = {
        "instance_id": instance_id,
        "finding": finding,
        "bundle_id": bundle_id,
        "predicted_positive": predicted_positive,
        "agrees": agrees,
        "reader": str(reader),
        "labelled_at": time.time(),
    }
    instance = db.execute(
        f"""SELECT digest FROM instances
            WHERE id = :instance_id AND digest IS NOT NULL AND {IS_NOT_REMOVED} AND EXISTS (
                SELECT 1 FROM audit_events
                WHERE study_id IN (SELECT instances.study_id UNION SELECT id FROM studies
                                   WHERE merged_into_id = instances.study_id)
                  AND instance_id = :instance_id AND event_type = 'scored' AND bundle_id = :bundle_id)""",
        parameters,
    ).fetchone()
    if instance is None:
        return False
    for statement in (
        f"INSERT OR REPLACE INTO replaced_labels SELECT {_COLUMNS} FROM labels WHERE {_IS_FOR_FINDING}",
        f"DELETE FROM replaced_labels WHERE {_IS_FOR_FINDING} AND reader = :reader",
        f"""INSERT OR REPLACE INTO labels ({_COLUMNS}) VALUES (
                :instance_id, :finding, :digest, :bundle_id, :predicted_positive, :agrees, :reader, :labelled_at)""",
    ):
        db.execute(statement, {**parameters, "digest": instance["digest"]})
    prediction = f"the {'positive' if predicted_positive else 'negative'} call of bundle {bundle_id[:12]}"
    truth = finding.lower() if predicted_positive == agrees else f"no {finding.lower()}"
    detail = f"{truth}, which {'agrees' if agrees else 'disagrees'} with {prediction}"
    audit_log.record_event(db, AuditEventType.LABELLED, instance_id=instance_id, actor=reader, detail=detail)
    return True


def delete_label(
    db: Connection, instance_id: int, reader: Actor, finding: str = PRIMARY_FINDING, labelled_at: float | None = None
) -> None:
    """Delete the label that `reader` made at `labelled_at`, by default the latest. Another reader's may then count."""
    candidates = (
        label
        for label in list_for_instance(db, instance_id)
        if label.finding == finding and label.is_by_user(reader) and labelled_at in (None, label.labelled_at)
    )
    label = next(candidates, None)
    if label is None:
        return
    for statement in (
        f"DELETE FROM labels WHERE {_IS_FOR_FINDING} AND reader = :reader",
        f"DELETE FROM replaced_labels WHERE {_IS_FOR_FINDING} AND reader = :reader",
        f"""INSERT OR IGNORE INTO labels ({_COLUMNS})
            SELECT {_COLUMNS} FROM replaced_labels WHERE {_IS_FOR_FINDING} ORDER BY labelled_at DESC LIMIT 1""",
        f"""DELETE FROM replaced_labels
            WHERE {_IS_FOR_FINDING} AND reader IN (SELECT reader FROM labels WHERE {_IS_FOR_FINDING})""",
    ):
        db.execute(statement, vars(label))
    detail = "its label is withdrawn"
    audit_log.record_event(db, AuditEventType.LABELLED, instance_id=instance_id, actor=reader, detail=detail)


def list_for_instance(db: Connection, instance_id: int) -> list[Label]:
    """List each reader's label for each finding. Of a finding's labels, the first is the one that counts."""
    rows = db.execute(
        f"""SELECT {_COLUMNS}, is_exported, TRUE AS is_current FROM labels WHERE instance_id = :id
            UNION ALL SELECT {_COLUMNS}, FALSE, FALSE FROM replaced_labels WHERE instance_id = :id
            ORDER BY is_current DESC, labelled_at DESC""",
        {"id": instance_id},
    )
    return [Label.from_row(row) for row in rows]


def get_latest_time(db: Connection) -> float:
    return float(db.execute("SELECT coalesce(max(labelled_at), 0) FROM labels").fetchone()[0])


def list_for_study(db: Connection, study_id: int, finding: str | None = PRIMARY_FINDING) -> list[Label]:
    """List the study's labels for `finding` or, if that is None, for every finding."""
    query = f"""SELECT labels.* FROM instances CROSS JOIN labels ON instance_id = id
                WHERE study_id = ? AND finding = coalesce(?, finding) AND {IS_NOT_REMOVED}"""
    return [Label.from_row(row) for row in db.execute(query, (study_id, finding))]


def list_labelled_instances(db: Connection, since: float, finding: str = PRIMARY_FINDING) -> list[LabelledInstance]:
    """List the labels for `finding` of the instances queued at or after `since`, oldest label first."""
    rows = db.execute(
        f"""SELECT labels.*, path, accession_number, patient_id, study_instance_uid, sop_instance_uid
           FROM labels CROSS JOIN instances ON id = instance_id WHERE queued_at >= ? AND finding = ?
             AND {IS_NOT_REMOVED} ORDER BY labelled_at""",
        (since, finding),
    )
    return [
        LabelledInstance(
            label=Label.from_row(row),
            path=row["path"],
            accession_number=row["accession_number"],
            patient_id=row["patient_id"],
            study_instance_uid=row["study_instance_uid"],
            sop_instance_uid=row["sop_instance_uid"],
        )
        for row in rows
    ]


def has_all_digests(db: Connection, digests: Iterable[str]) -> bool:
    """Return whether every digest belongs to an instance that this database has received."""
    unlabelled_digests = set(digests) - {row["digest"] for row in db.execute("SELECT digest FROM labels")}
    query = "SELECT 1 FROM instances WHERE digest = ?"
    return all(db.execute(query, (digest,)).fetchone() for digest in unlabelled_digests)


def mark_exported(db: Connection, labels: Iterable[Label]) -> None:
    """Mark `labels` as exported, except any that a reader has replaced in the meantime."""
    db.executemany(
        """UPDATE labels SET is_exported = 1
           WHERE instance_id = ? AND finding = ? AND labelled_at = ? AND NOT is_exported""",
        [(label.instance_id, label.finding, label.labelled_at) for label in labels],
    )


def count_unexported(db: Connection, last_event_before: float) -> int:
    """Count the unexported labels of studies that are purged or have had no event since `last_event_before`."""
    query = f"""SELECT count(*) FROM labels CROSS JOIN instances ON instances.id = labels.instance_id
               CROSS JOIN studies ON studies.id = study_id
               WHERE NOT is_exported AND {IS_NOT_REMOVED} AND (study_key IS NULL OR last_event_at < ?)"""
    return int(db.execute(query, (last_event_before,)).fetchone()[0])
