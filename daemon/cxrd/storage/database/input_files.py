"""Files found in watched and batch directories, and the instance or dictation that each holds."""

import os
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection, Row

from cxrd.storage.database import dictations, instance_insertion, study_state
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.image_conditions import IS_COMPANION
from cxrd.storage.database.instances import InstanceStatus, PatientStudyIdentifiers
from cxrd.storage.database.stored_json import load_analysis, load_draft
from cxrd.storage.database.study_state import StudyState
from cxrd_models.results import Analysis, Draft


@dataclass(frozen=True)
class InputFileRecord:
    """A file as it was last read. Without a `stat_fingerprint` the read failed, and will be retried."""

    stat_fingerprint: str | None
    instance_id: int | None = None
    status: InstanceStatus | None = None
    reason: str | None = None
    dictation_id: int | None = None


@dataclass(frozen=True)
class InputFileResult:
    """The result for one file. It is incomplete while the file is queued or its study's reports are pending.

    `study_draft` is the draft of the study's latest revision.
    """

    resolved_path: bytes
    input_path: str
    instance_path: str | None  # the one that is read, among the files with this content
    logged_as: str | None
    is_complete: bool
    status: InstanceStatus
    reason: str | None
    sop_instance_uid: str | None
    study_instance_uid: str | None
    identifiers: PatientStudyIdentifiers | None
    view_position: str | None
    study_id: int | None
    analysis: Analysis | None
    study_draft: Draft | None
    has_final_report: bool
    is_companion: bool


def find_record(db: Connection, resolved_path: Path) -> InputFileRecord | None:
    row = db.execute("SELECT * FROM input_files WHERE resolved_path = ?", (os.fsencode(resolved_path),)).fetchone()
    if row is None:
        return None
    status = InstanceStatus(row["status"]) if row["status"] else None
    return InputFileRecord(row["stat_fingerprint"], row["instance_id"], status, row["reason"], row["dictation_id"])


def save_record(db: Connection, resolved_path: Path, input_path: str, record: InputFileRecord) -> None:
    db.execute(
        """REPLACE INTO input_files (resolved_path, input_path, stat_fingerprint, instance_id, status, reason,
                                     dictation_id)
           VALUES (:resolved_path, :input_path, :stat_fingerprint, :instance_id, :status, :reason, :dictation_id)""",
        {"resolved_path": os.fsencode(resolved_path), "input_path": os.fsencode(input_path), **vars(record)},
    )


def delete_missing(db: Connection, root: str, existing_paths: Container[bytes]) -> None:
    """Delete the records under `root` whose file is gone, because a file name may identify a patient."""
    prefix = _encode_prefix(root)
    rows = [row for row in _list_paths(db) if row["input_path"].startswith(prefix)]
    _delete_records(db, [row for row in rows if row["resolved_path"] not in existing_paths])


def delete_unwatched(db: Connection, roots: Iterable[str]) -> None:
    """Delete the records that are under none of `roots`."""
    prefixes = tuple(map(_encode_prefix, roots))
    _delete_records(db, [row for row in _list_paths(db) if not (row["input_path"] + b"/").startswith(prefixes)])


def _list_paths(db: Connection) -> list[Row]:
    return db.execute("SELECT resolved_path, input_path FROM input_files").fetchall()


def _encode_prefix(root: str) -> bytes:
    return os.fsencode(root).rstrip(b"/") + b"/"


def _delete_records(db: Connection, rows: Iterable[Row]) -> None:
    db.executemany("DELETE FROM input_files WHERE resolved_path = ?", [(row["resolved_path"],) for row in rows])


def refresh_instance_path(db: Connection, instance_id: int) -> None:
    """Point an instance that is read in place at the file that last held it. With no such file, detach it."""
    row = db.execute(
        """SELECT resolved_path, stat_fingerprint FROM input_files WHERE instance_id = ? AND input_path IS NOT NULL
           ORDER BY rowid DESC LIMIT 1""",
        (instance_id,),
    ).fetchone()
    if row:
        instance_insertion.set_path(db, instance_id, row["resolved_path"], row["stat_fingerprint"])
    else:
        instance_insertion.set_path(db, instance_id, None, None)


def refresh_dictation_activity(db: Connection, dictation_id: int) -> None:
    """Keep an SR that is read in place active only while an input file holds it."""
    query = "SELECT 1 FROM input_files WHERE dictation_id = ? AND input_path IS NOT NULL"
    dictations.set_active(db, dictation_id, is_active=db.execute(query, (dictation_id,)).fetchone() is not None)


def reset_inputs(db: Connection) -> None:
    """Start a batch run with no inputs. Results are kept for the files that the run finds again."""
    db.execute("UPDATE input_files SET input_path = NULL WHERE input_path IS NOT NULL")
    study_state.clear_instance_paths(db)
    dictations.mark_all_inactive(db)


def list_results_for_file(db: Connection, resolved_path: Path) -> list[InputFileResult]:
    return _list_results(db, "resolved_path = ?", os.fsencode(resolved_path))


def list_results_for_instance(db: Connection, instance_id: int) -> list[InputFileResult]:
    return _list_results(db, "instances.id = ?", instance_id)


def list_results_for_dictation(db: Connection, dictation_id: int) -> list[InputFileResult]:
    return _list_results(db, "dictations.id = ?", dictation_id)


def list_results_for_study(db: Connection, study_id: int) -> list[InputFileResult]:
    instance_results = _list_results(db, "instances.study_id = ? AND instances.path IS NOT NULL", study_id)
    return instance_results + _list_results(db, "dictations.study_id = ?", study_id)


def _list_results(db: Connection, condition: str, value: int | bytes) -> list[InputFileResult]:
    rows = db.execute(
        f"""SELECT resolved_path, input_path, input_files.instance_id, input_files.dictation_id, analysis,
                   dictations.status AS dictation_status, match_pending, state, draft, studies.id AS study_id,
                   coalesce(instances.status, input_files.status) AS status,
                   coalesce(instances.reason, dictations.reason, input_files.reason) AS reason,
                   coalesce(instances.sop_instance_uid, dictations.sop_instance_uid) AS sop_instance_uid,
                   coalesce(instances.study_instance_uid, dictations.study_instance_uid) AS study_instance_uid,
                   coalesce(instances.identifiers, dictations.identifiers) AS identifiers, view_position,
                   instances.path AS instance_path,
                   EXISTS (SELECT 1 FROM dictations AS sibling WHERE sibling.study_id = studies.id AND sibling.is_final)
                       AS has_final_report,
                   {IS_COMPANION} AS is_companion
            FROM input_files LEFT JOIN instances ON instances.id = input_files.instance_id
                 LEFT JOIN dictations ON dictations.id = input_files.dictation_id
                 LEFT JOIN studies ON studies.id = coalesce(instances.study_id, dictations.study_id)
            WHERE input_path IS NOT NULL AND {condition}""",
        (value,),
    )
    return [_build_result(row) for row in rows]


def _build_result(row: Row) -> InputFileResult:
    is_study_up_to_date = row["state"] in (None, StudyState.UP_TO_DATE)
    logged_as: str | None
    if row["dictation_id"]:
        logged_as = f"dictation {row['dictation_id']}"
        is_unreadable = row["dictation_status"] == DictationStatus.UNREADABLE.name
        status = InstanceStatus.FAILED if is_unreadable else InstanceStatus.SKIPPED
        is_complete = is_study_up_to_date and not row["match_pending"]
    else:
        logged_as = f"film {row['instance_id']}" if row["instance_id"] else None
        status = InstanceStatus(row["status"])
        is_complete = is_study_up_to_date if row["analysis"] else status is not InstanceStatus.QUEUED
    return InputFileResult(
        resolved_path=row["resolved_path"],
        input_path=os.fsdecode(row["input_path"]),
        instance_path=os.fsdecode(row["instance_path"]) if row["instance_path"] else None,
        logged_as=logged_as,
        is_complete=is_complete,
        status=status,
        reason=row["reason"],
        sop_instance_uid=row["sop_instance_uid"],
        study_instance_uid=row["study_instance_uid"],
        identifiers=PatientStudyIdentifiers.from_json(row["identifiers"]) if row["identifiers"] else None,
        view_position=row["view_position"],
        study_id=row["study_id"],
        analysis=load_analysis(row["analysis"]) if row["analysis"] else None,
        study_draft=load_draft(row["draft"]) if row["draft"] else None,
        has_final_report=bool(row["has_final_report"]),
        is_companion=bool(row["is_companion"]),
    )
