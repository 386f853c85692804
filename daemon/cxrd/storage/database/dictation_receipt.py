"""Recording a received dictation, with the effects that cannot wait for the pipeline to match it."""

from dataclasses import replace
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from cxrd.storage.database import copy_order, dictations, exclusions, study_state
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import DictationContent, Rejection
from cxrd.storage.database.instances import InstanceMetadata
from cxrd.storage.database.study_matching import find_study

_RECENT_DICTATION_COUNT = 1000


class DictationReceipt(NamedTuple):
    """`study_id` is the study that the dictation will match, if there is one."""

    dictation_id: int
    study_id: int | None
    is_duplicate: bool


def receive_dictation(
    db: Connection,
    metadata: InstanceMetadata,
    content: DictationContent | Rejection,
    sender: Sender,
    path: Path | None = None,
) -> DictationReceipt:
    """Insert the dictation. A retraction, a final report or a moved SR at once holds the reports that it affects."""
    if isinstance(content, DictationContent) and content.is_unattested and _is_signed_elsewhere(db, content):
        content = replace(
            content, is_final=False, is_unattested=False, final_text="", preliminary_text=content.final_text
        )
    dictation_id, is_duplicate = dictations.insert_dictation(db, metadata, content, sender, path)
    if not isinstance(content, DictationContent) or metadata.identifiers is None:
        return DictationReceipt(dictation_id, None, is_duplicate)
    match = find_study(db, metadata.identifiers)
    study_id = None if isinstance(match, DictationStatus) else match
    study_state.update_priority(db, study_id, sender)
    if not is_duplicate and (content.is_retraction or content.is_final):
        study_state.hold_delivery(db, study_id)
    if not is_duplicate or copy_order.is_sent_back(db, copy_order.DICTATIONS, dictation_id, sender):
        copy_order.assign_arrival_order(db, copy_order.DICTATIONS, dictation_id, sender)
        exclusions.refresh_dictations(db, metadata.sop_instance_uid)
    return DictationReceipt(dictation_id, study_id, is_duplicate)


def _is_signed_elsewhere(db: Connection, content: DictationContent) -> bool:
    """Return whether the feed's signed final reports all come from other applications than that of `content`."""
    rows = db.execute(
        """SELECT DISTINCT json_extract(content, '$.origin.application') FROM dictations
           WHERE id > (SELECT max(id) FROM dictations) - ? AND is_final AND sop_instance_uid IS NULL
             AND json_extract(content, '$.origin.is_dictated')""",
        (_RECENT_DICTATION_COUNT,),
    )
    applications = {row[0] for row in rows}
    return bool(applications) and content.origin is not None and content.origin.application not in applications
