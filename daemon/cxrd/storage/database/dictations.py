"""Dictations: report text for a study, from an SR, an HL7 message or a row of a table."""

import os
import time
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from sqlite3 import Connection, Row

from cxrd.storage.database import audit_log, study_state
from cxrd.storage.database.audit_log import AuditEventType, Sender
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.instances import InstanceMetadata, PatientStudyIdentifiers
from cxrd.storage.database.stored_json import decode_origin, dump_json, encode_origin, load_json
from cxrd_models.report_text.sections import label_addendum
from cxrd_models.results import FindingsOrigin

# A change of `is_active` must be followed by matching, which attaches or detaches the dictation.
_SET_ACTIVE = """UPDATE dictations SET is_active = :is_active, match_pending = match_pending OR content IS NOT NULL
                 WHERE is_active != :is_active"""


@dataclass(frozen=True)
class DictationContent:
    """One version of a report. Drafting uses its `findings` and its `authored_impression`.

    `written_at` is Unix time, and `sequence_number` orders versions with the same time. `predecessor_uids` are the SOP
    Instance UIDs that this version replaces. `reference_uids` are an SR's study, series, SOP class and SOP instance
    UIDs, if a report can cite them. A retraction invalidates every earlier version. `origin` is None for a row of a
    table, and for a dictation from format 2 or earlier.
    """

    findings: str = field(repr=False)
    is_final: bool
    written_at: float
    sequence_number: int = 0
    is_addendum: bool = False
    predecessor_uids: tuple[str, ...] = ()
    reference_uids: tuple[str, str, str, str] | None = None
    is_retraction: bool = False
    origin: FindingsOrigin | None = None
    # Whether nothing but the status of its message says that a radiologist has signed this final report.
    is_unattested: bool = False
    # The findings and the impression, if this is a final report or a COMPLETE SR. Labels are mined from it.
    final_text: str = field(default="", repr=False)
    # The same for any other version. Critical findings are mined from it.
    preliminary_text: str = field(default="", repr=False)
    # The impression, if it was recognised as a copy of cxrd's draft when the dictation was matched.
    copied_impression: str = field(default="", repr=False)

    @property
    def authored_impression(self) -> str:
        """The impression in `whole_text`, unless it is cxrd's own draft."""
        text = self.final_text or self.preliminary_text
        if self.is_addendum:
            impression = text.removesuffix(label_addendum(self.findings)).removeprefix(label_addendum("")).strip()
        else:
            impression = f"\n{text}".partition("\nIMPRESSION:\n")[2].strip()
        return "" if impression == self.copied_impression else impression

    @property
    def whole_text(self) -> str:
        return self.final_text or self.preliminary_text or self.findings

    def to_json(self) -> str:
        return dump_json({**vars(self), "origin": encode_origin(self.origin)})

    @classmethod
    def from_json(cls, text: str) -> "DictationContent":
        stored = load_json(text)
        values = {name: stored[name] for name in cls.__dataclass_fields__ if name != "copied_impression"}
        values["copied_impression"] = stored.get("copied_impression", "")  # a migrated dictation lacks it
        values["predecessor_uids"] = tuple(values["predecessor_uids"])
        values["reference_uids"] = tuple(values["reference_uids"]) if values["reference_uids"] else None
        values["origin"] = decode_origin(values["origin"])
        return cls(**values)


@dataclass(frozen=True)
class Rejection:
    """Why an SR or a message gives no findings for any study."""

    status: DictationStatus
    reason: str


@dataclass(frozen=True)
class Dictation:
    id: int
    sop_instance_uid: str | None
    identifiers: PatientStudyIdentifiers
    content: DictationContent
    is_dismissed: bool = False


@dataclass(frozen=True)
class PendingMatch:
    """A dictation that needs matching. `study_id` is the study that it is currently attached to."""

    id: int
    identifiers: PatientStudyIdentifiers
    is_active: bool
    study_id: int | None


def insert_dictation(
    db: Connection,
    metadata: InstanceMetadata,
    content: DictationContent | Rejection,
    sender: Sender,
    path: Path | None = None,
) -> tuple[int, bool]:
    """Record a received dictation for the pipeline to match. Return its ID, and whether it is a duplicate."""
    if row := db.execute("SELECT id, content FROM dictations WHERE digest = ?", (metadata.digest,)).fetchone():
        _handle_duplicate(db, row, content, sender)
        return row["id"], True
    cursor = db.execute(
        """INSERT INTO dictations (digest, path, received_at, sop_instance_uid, study_instance_uid, patient_id,
                                   accession_number, identifiers, content, is_final, match_pending, status, reason)
           VALUES (:digest, :path, :received_at, :sop_instance_uid, :study_instance_uid, :patient_id,
                   :accession_number, :identifiers, :content, :is_final, :match_pending, :status, :reason)""",
        {
            **metadata.to_columns(),
            **_build_content_columns(content),
            "path": os.fsencode(path) if path else None,
            "received_at": time.time(),
        },
    )
    detail = content.reason if isinstance(content, Rejection) else None
    audit_log.record_event(db, AuditEventType.RECEIVED, dictation_id=cursor.lastrowid, actor=sender, detail=detail)
    return cursor.lastrowid or 0, False


def _handle_duplicate(db: Connection, row: Row, content: DictationContent | Rejection, sender: Sender) -> None:
    set_active(db, row["id"], is_active=True)
    if row["content"] is None and isinstance(content, DictationContent):
        # A transient error or an older cxrd failed to parse it the first time.
        db.execute(
            """UPDATE dictations SET content = :content, is_final = :is_final, match_pending = :match_pending,
                                     status = :status, reason = :reason WHERE id = :id""",
            {**_build_content_columns(content), "id": row["id"]},
        )
    elif isinstance(content, DictationContent):
        _update_whole_text(db, row["id"], content)
    audit_log.record_event(db, AuditEventType.RECEIVED_AGAIN, dictation_id=row["id"], actor=sender)
    retry_if_failed(db, row["id"])


def _update_whole_text(db: Connection, dictation_id: int, content: DictationContent) -> None:
    """Format 2 stored only the findings, and the digest of a message or a table row does not cover the impression."""
    query = """UPDATE dictations SET content = json_set(content, :path, :text)
               WHERE id = :id AND json_extract(content, :path) != :text RETURNING study_id"""
    for path, text in (("$.final_text", content.final_text), ("$.preliminary_text", content.preliminary_text)):
        for row in db.execute(query, {"id": dictation_id, "path": path, "text": text}).fetchall():
            study_state.invalidate_reports(db, row["study_id"])


def _build_content_columns(content: DictationContent | Rejection) -> dict[str, object]:
    if isinstance(content, Rejection):
        return {
            "content": None,
            "is_final": False,
            "match_pending": False,
            "status": content.status.name,
            "reason": content.reason,
        }
    return {
        "content": content.to_json(),
        "is_final": content.is_final,
        "match_pending": True,
        "status": DictationStatus.NEW.name,
        "reason": DictationStatus.NEW.format_reason(),
    }


def set_active(db: Connection, dictation_id: int, *, is_active: bool) -> None:
    db.execute(f"{_SET_ACTIVE} AND id = :id", {"is_active": is_active, "id": dictation_id})


def mark_all_inactive(db: Connection) -> None:
    db.execute(_SET_ACTIVE, {"is_active": False})


def deactivate_dictation(db: Connection, dictation_id: int) -> None:
    """Exclude a dictation from matching until it is received again."""
    set_active(db, dictation_id, is_active=False)
    _update_status(db, dictation_id, DictationStatus.INACTIVE)


def list_failed_ids(db: Connection, study_ids: Container[int] | None) -> list[int]:
    """List the failed dictations of `study_ids` or, if that is None, of all studies."""
    rows = db.execute("SELECT id, study_id FROM dictations WHERE status = 'FAILED'")
    return [row["id"] for row in rows if study_ids is None or row["study_id"] in study_ids]


def retry_if_failed(db: Connection, dictation_id: int) -> None:
    query = "SELECT study_id FROM dictations WHERE id = ? AND status IN ('FAILED', 'DISMISSED')"
    if row := db.execute(query, (dictation_id,)).fetchone():
        study_state.invalidate_reports(db, row["study_id"])
        _update_status(db, dictation_id, DictationStatus.MATCHED)


def dismiss_failed(db: Connection, dictation_id: int) -> None:
    """Stop retrying a failed dictation. It stays its study's latest version, so that no older one replaces it."""
    _update_status(db, dictation_id, DictationStatus.DISMISSED)


def has_pending_matches(db: Connection) -> bool:
    return db.execute("SELECT 1 FROM dictations WHERE match_pending").fetchone() is not None


def pop_pending_matches(db: Connection) -> list[PendingMatch]:
    """Return and unmark the dictations that need matching. The caller matches them in the same transaction."""
    query = "SELECT id, identifiers, is_active, study_id FROM dictations WHERE match_pending ORDER BY id"
    rows = db.execute(query).fetchall()
    db.executemany("UPDATE dictations SET match_pending = 0 WHERE id = ?", [(row["id"],) for row in rows])
    return [
        PendingMatch(
            id=row["id"],
            identifiers=PatientStudyIdentifiers.from_json(row["identifiers"]),
            is_active=bool(row["is_active"]),
            study_id=row["study_id"],
        )
        for row in rows
    ]


def assign_study(db: Connection, dictation: PendingMatch, study_id: int | None) -> None:
    """Move a dictation to `study_id`, and make the pipeline evaluate its old and new studies again."""
    db.execute("UPDATE dictations SET study_id = ? WHERE id = ?", (study_id, dictation.id))
    study_state.hold_delivery(db, dictation.study_id)  # a queued draft may rest on it
    study_state.invalidate_reports(db, study_id)


def mark_impression_copied(db: Connection, dictation: Dictation) -> None:
    query = "UPDATE dictations SET content = json_set(content, '$.copied_impression', ?) WHERE id = ?"
    db.execute(query, (dictation.content.authored_impression, dictation.id))


def record_status(db: Connection, dictation_id: int, status: DictationStatus, detail: str | None = None) -> bool:
    """Set a dictation's status and record an audit event. Return False if `status` and `detail` are unchanged."""
    detail = (detail or "").rstrip() or None
    query = "SELECT 1 FROM dictations WHERE id = ? AND status = ? AND status_detail IS ?"
    if db.execute(query, (dictation_id, status.name, detail)).fetchone():
        return False
    _update_status(db, dictation_id, status, detail)
    audit_log.record_event(db, AuditEventType.MATCHED, dictation_id=dictation_id, detail=status.format_reason(detail))
    return True


def _update_status(db: Connection, dictation_id: int, status: DictationStatus, detail: str | None = None) -> None:
    query = "UPDATE dictations SET status = ?, status_detail = ?, reason = ? WHERE id = ?"
    db.execute(query, (status.name, detail, status.format_reason(detail), dictation_id))


def list_for_study(db: Connection, study_id: int) -> list[Dictation]:
    return [
        Dictation(
            id=row["id"],
            sop_instance_uid=row["sop_instance_uid"],
            identifiers=PatientStudyIdentifiers.from_json(row["identifiers"]),
            content=DictationContent.from_json(row["content"]),
            is_dismissed=row["status"] == DictationStatus.DISMISSED.name,
        )
        for row in db.execute("SELECT * FROM dictations WHERE study_id = ? ORDER BY id", (study_id,))
    ]


def is_reassigned(db: Connection, dictation_id: int | None, study_id: int) -> bool:
    """Return whether an active dictation is now unmatched, or matched to a study other than `study_id`."""
    query = "SELECT 1 FROM dictations WHERE id = ? AND is_active AND study_id IS NOT ?"
    return db.execute(query, (dictation_id, study_id)).fetchone() is not None


def get_statuses(db: Connection) -> dict[int, tuple[DictationStatus, str]]:
    """Map the ID of each active dictation to its status and reason."""
    rows = db.execute("SELECT id, status, reason FROM dictations WHERE is_active")
    return {row["id"]: (DictationStatus[row["status"]], row["reason"]) for row in rows}
