"""The images of a study that have no score, or that no longer count."""

from dataclasses import dataclass
from datetime import datetime
from sqlite3 import Connection

from cxrd.storage.database import instances, studies, study_state
from cxrd.storage.database.image_conditions import IS_CANDIDATE, IS_COMPANION, IS_CURRENT
from cxrd.storage.database.instances import IS_IN_STUDY, Exclusion, InstanceRecord


@dataclass(frozen=True)
class UnanalysedImage:
    instance: InstanceRecord
    reason: str
    is_frontal: bool


@dataclass(frozen=True)
class ExcludedImage:
    """An image that was rejected, withdrawn or moved."""

    exclusion: Exclusion
    reason: str


def find_unanalysed_image(db: Connection, study_id: int) -> UnanalysedImage | None:
    """Find the image that a "not analysed" report would cite: the first frontal one, or else the first."""
    row = db.execute(
        f"""SELECT * FROM instances WHERE study_id = :id AND status IN ('skipped', 'failed') AND {IS_CANDIDATE}
            AND exclusion IS NULL AND is_frontal IS NOT NULL AND NOT (SELECT is_too_old FROM studies WHERE id = :id)
            ORDER BY is_frontal DESC, id LIMIT 1""",
        {"id": study_id},
    ).fetchone()
    return UnanalysedImage(InstanceRecord.from_row(row), row["reason"], bool(row["is_frontal"])) if row else None


def list_unanalysed_frontal_reasons(db: Connection, study_id: int) -> tuple[str, ...]:
    """List why each image that failed, or was sent as a frontal chest image, has no score.

    An image with a scored copy is omitted, and so are the images of a study that is too old.
    """
    rows = db.execute(
        f"""SELECT reason FROM instances
            WHERE study_id = :id AND (status = 'failed' AND is_frontal IS NOT NULL OR status = 'skipped' AND is_frontal)
              AND exclusion IS NULL AND (path IS NOT NULL OR identifiers IS NULL) AND NOT {IS_COMPANION}
              AND NOT (SELECT is_too_old FROM studies WHERE id = :id)
              AND NOT EXISTS (SELECT 1 FROM instances AS intact WHERE intact.study_id = :id AND intact.status = 'scored'
                              AND intact.sop_instance_uid = instances.sop_instance_uid)
            ORDER BY id""",
        {"id": study_id},
    )
    return tuple(row["reason"] for row in rows)


def find_excluded_source(db: Connection, study_id: int, instance_id: int | None) -> ExcludedImage | None:
    """Find the exclusion of `instance_id` or, if that is a companion, of the image that it was derived from."""
    row = db.execute(
        f"""SELECT exclusion, reason FROM instances AS removed
            WHERE study_id = :study_id AND exclusion != 'replaced' AND (id = :id OR EXISTS (
                SELECT 1 FROM instances WHERE id = :id AND {IS_COMPANION}
                                          AND derivation_level > removed.derivation_level))
            ORDER BY id = :id DESC LIMIT 1""",
        {"study_id": study_id, "id": instance_id},
    ).fetchone()
    return ExcludedImage(Exclusion(row["exclusion"]), row["reason"]) if row else None


def is_companion(db: Connection, instance_id: int | None) -> bool:
    return db.execute(f"SELECT 1 FROM instances WHERE id = ? AND {IS_COMPANION}", (instance_id,)).fetchone() is not None


def find_valid_copy_id(db: Connection, study_id: int, instance_id: int | None) -> int | None:
    """Return `instance_id` if its score still counts, or else the ID of the scored copy that has replaced it."""
    row = db.execute(
        f"""SELECT instances.id FROM instances AS cited CROSS JOIN instances
            WHERE cited.id = ? AND instances.study_id = ? AND instances.status = 'scored'
              AND instances.path IS NOT NULL AND {IS_CURRENT}
              AND (instances.id = cited.id OR instances.pixel_digest = cited.pixel_digest
                                              AND instances.sop_instance_uid = cited.sop_instance_uid)""",
        (instance_id, study_id),
    ).fetchone()
    return row["id"] if row else None


def find_last_removed_image(db: Connection, study_id: int) -> ExcludedImage | None:
    query = "SELECT exclusion, reason FROM instances WHERE study_id = ? AND exclusion != 'replaced' ORDER BY id DESC"
    row = db.execute(query, (study_id,)).fetchone()
    return ExcludedImage(Exclusion(row["exclusion"]), row["reason"]) if row else None


def get_withdrawable_uids(db: Connection, study_id: int) -> dict[str, str | None]:
    """Map the SOP Instance UID of each image that is still part of the study to its Study Instance UID."""
    query = """SELECT sop_instance_uid, study_instance_uid FROM instances WHERE study_id = ?
               AND is_frontal IS NOT NULL AND sop_instance_uid IS NOT NULL AND exclusion IS NULL"""
    return dict(db.execute(query, (study_id,)))


def apply_age_limit(
    db: Connection, instance_id: int, study_id: int, dicom_study_date: str, max_age_days: float | None
) -> None:
    """Decide from a received image whether its study is too old. One without a valid Study Date never is.

    A study that was accepted once stays accepted, for its corrections.
    """
    study_date = studies.parse_study_date(dicom_study_date)
    if (
        study_date
        and max_age_days is not None
        and (datetime.now().astimezone().date() - study_date).days > max_age_days
    ):
        db.execute(
            """UPDATE studies SET is_too_old = 1 WHERE id = :study_id AND revision = 0 AND NOT EXISTS (
                   SELECT 1 FROM instances WHERE study_id = :study_id AND is_frontal IS NOT NULL AND id != :id)""",
            {"study_id": study_id, "id": instance_id},
        )
    elif db.execute("UPDATE studies SET is_too_old = 0 WHERE id = ? AND is_too_old", (study_id,)).rowcount:
        query = f"SELECT id FROM instances WHERE study_id = ? AND is_frontal IS NOT NULL AND {IS_IN_STUDY}"
        for row in db.execute(query, (study_id,)).fetchall():
            instances.requeue_instance(db, row["id"])
    else:
        return
    study_state.refresh_result_expected(db, study_id)


def is_too_old(db: Connection, instance_id: int) -> bool:
    query = "SELECT 1 FROM instances JOIN studies ON studies.id = study_id WHERE instances.id = ? AND is_too_old"
    return db.execute(query, (instance_id,)).fetchone() is not None
