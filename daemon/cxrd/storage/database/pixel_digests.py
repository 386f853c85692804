"""Recognising an image that was sent again under another patient, and in another transfer syntax.

Intake hashes Pixel Data as it is encoded. Where two patients' images share an `original_uid` and those digests differ,
a worker compares the decoded pixels. Images that prove to be copies, even lossy ones, get the same `pixel_digest`.
"""

from collections.abc import Mapping
from sqlite3 import Connection

from cxrd.storage.database import exclusions, study_state
from cxrd.storage.database.instances import InstanceRecord
from cxrd.storage.database.study_state import StudyAlert

_MAX_OTHER_IMAGES = 4  # in one job; a faulty modality may give every image the same UID


def list_images_to_decode(db: Connection, instance_id: int) -> list[InstanceRecord]:
    """List the queued image and the others to compare it with, or nothing if there is no such conflict."""
    image = db.execute("SELECT * FROM instances WHERE id = ?", (instance_id,)).fetchone()
    if image["decoded_digest"] is not None or image["pixel_digest"] is None:
        return []
    others = db.execute(
        """SELECT * FROM instances
           WHERE original_uid = :original_uid AND pixel_digest IS NOT :pixel_digest AND study_id != :study_id
             AND is_frontal IS NOT NULL AND path IS NOT NULL
           ORDER BY study_instance_uid IS NOT :study_instance_uid, status = 'queued', id DESC LIMIT :limit""",
        {**dict(image), "limit": _MAX_OTHER_IMAGES},
    ).fetchall()
    if not others:
        return []
    # Queued images are included, or this one could be reported before its later copy is recognised.
    return [InstanceRecord.from_row(row) for row in (image, *others)]


def record_decoded_digests(db: Connection, digest_by_instance_id: Mapping[int, str]) -> None:
    """Store the digests, and apply the exclusions that follow. An image that does not decode has an empty digest."""
    for instance_id, digest in digest_by_instance_id.items():
        db.execute("UPDATE instances SET decoded_digest = ? WHERE id = ?", (digest, instance_id))
        image = db.execute("SELECT * FROM instances WHERE id = ?", (instance_id,)).fetchone()
        if digest:
            db.execute(
                """UPDATE instances SET pixel_digest = coalesce(:pixel_digest, :decoded_digest)
                   WHERE original_uid = :original_uid AND (decoded_digest = :decoded_digest OR pixel_digest IN (
                       SELECT pixel_digest FROM instances
                       WHERE original_uid = :original_uid AND decoded_digest = :decoded_digest))""",
                dict(image),
            )
            exclusions.refresh_instance(db, instance_id)


def raise_alert_for_purged_original(db: Connection, instance_id: int) -> None:
    """Raise an alert if a new image may be a transcoded copy of another patient's, whose pixels retention has erased.

    A UID that several studies have, or one of another date, is taken to be reused.
    """
    rows = db.execute(
        """SELECT old.study_id, max(old_study.study_key IS NULL AND old.status = 'scored' AND old.exclusion IS NULL
                                    AND old_study.patient_id IS NOT new_study.patient_id
                                    AND old_study.study_date = new_study.study_date) AS is_possible_original
           FROM instances AS new CROSS JOIN studies AS new_study ON new_study.id = new.study_id
                CROSS JOIN instances AS old ON old.original_uid = new.original_uid AND old.study_id != new.study_id
                CROSS JOIN studies AS old_study ON old_study.id = old.study_id
           WHERE new.id = ? GROUP BY old.study_id LIMIT 2""",
        (instance_id,),
    ).fetchall()
    if len(rows) == 1 and rows[0]["is_possible_original"]:
        study_state.raise_alert(db, rows[0]["study_id"], StudyAlert.POSSIBLY_MOVED)
