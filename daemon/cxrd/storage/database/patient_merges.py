"""Merging one patient ID into another: now for the stored studies, and later for whatever arrives under the old ID.

A feed may serve several hospitals, so a merge has no effect until it is confirmed to be about this site's patient: by
its authority, by the evidence of a film, or by a dictation. Its row is then `is_local`.
"""

from dataclasses import replace
from sqlite3 import Connection, Row

from cxrd.identifiers import is_absent, is_placeholder
from cxrd.storage.database import audit_log, exclusions, patient_updates, patients, study_grouping, study_state
from cxrd.storage.database.audit_log import Actor, AuditEventType
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.patient_evidence import PatientEvidence, is_about_patient, is_about_studies
from cxrd.storage.database.patient_identity import PatientIdentity


def merge_patient(
    db: Connection,
    old: PatientStudyIdentifiers,
    surviving: PatientStudyIdentifiers,
    actor: Actor,
    occurred_at: float,
    *,
    is_local: bool = False,
) -> int:
    """Store the merge. If it is confirmed, move the studies of `old` to `surviving`, and return their count.

    `occurred_at` is the sender's time, which tells a reversal from a merge that was delivered late.
    """
    source, target = PatientIdentity.from_identifiers(old), PatientIdentity.from_identifiers(surviving)
    if is_absent(source.patient_id) or is_absent(target.patient_id) or source.is_same_patient(target):
        return 0
    own_merge, target_merge = patients.find_merge(db, source), patients.find_merge(db, target)
    if own_merge and own_merge["occurred_at"] > occurred_at:
        return 0
    if target_merge:
        successor = patients.get_surviving_identity(target_merge)
        is_reversal = successor.is_same_patient(source)
        if is_reversal and occurred_at < target_merge["occurred_at"]:
            return 0
        if is_reversal or occurred_at > target_merge["occurred_at"]:  # the retired ID is in use again
            db.execute("DELETE FROM patient_merges WHERE id = ?", (target_merge["id"],))
        elif patients.is_merge_valid(target_merge, target):
            target = successor
    studies = patients.list_study_rows(db, source)
    is_repeated = own_merge is not None and patients.get_surviving_identity(own_merge).is_same_patient(target)
    if is_placeholder(source.patient_id):
        _record_placeholder_merge(db, source, target, occurred_at)
    elif not is_repeated:
        if own_merge:
            db.execute("DELETE FROM patient_merges WHERE id = ?", (own_merge["id"],))
        _insert_merge(db, source, target, occurred_at)
    if not studies and not is_repeated:
        detail = f"{_describe_merge(source, target)}, with no study to move"
        audit_log.record_event(db, AuditEventType.MERGED, actor=actor, detail=detail)
    message = replace(PatientEvidence.from_identifiers(surviving), identity=source)
    if not (is_local or is_about_studies(db, message, studies or patients.list_study_rows(db, target))):
        for study in studies:
            study_state.set_unconfirmed_change(db, study["id"], is_unconfirmed=True)
            patients.request_matching(db, study["id"])  # a held dictation may confirm it
        return 0
    if is_placeholder(source.patient_id):  # its demographics are placeholders too, and would contradict the update
        for study in studies:
            patients.correct_demographics(db, study["id"], message.versions[0], actor)
    _apply_merge(db, source, target, actor)
    _confirm_merges(db, replace(message, identity=target), actor)
    return len(studies)


def confirm_merges_by_instance(db: Connection, identifiers: PatientStudyIdentifiers, actor: Actor) -> None:
    """Apply the stored merges that a received instance shows to be about its patient."""
    _confirm_merges(db, PatientEvidence.from_identifiers(identifiers), actor)


def confirm_merges_by_dictation(db: Connection, dictation: PatientStudyIdentifiers, actor: Actor) -> None:
    """Apply a stored merge into the dictation's patient if the dictated study has the retired ID."""
    patient = PatientIdentity.from_identifiers(patients.resolve_identifiers(db, dictation))
    for source, target in _list_unconfirmed_merges(db, patient):
        studies = patients.list_study_rows(db, source) if target.is_same_patient(patient) else []
        if any(patient_updates.is_dictated_study(study, dictation) for study in studies):
            _apply_merge(db, source, target, actor)


def _confirm_merges(db: Connection, patient: PatientEvidence, actor: Actor) -> None:
    for source, target in _list_unconfirmed_merges(db, patient.identity):
        is_retired = source.is_same_patient(patient.identity)
        message = PatientEvidence(source, [update.demographics for update in patient_updates.list_updates(db, target)])
        studies = patients.list_study_rows(db, source)
        if is_about_studies(db, message, studies) if studies else is_about_patient(message, patient):
            _apply_merge(db, source, target, actor)
            _confirm_merges(db, replace(patient, identity=target) if is_retired else patient, actor)  # a chain
            return


def _list_unconfirmed_merges(db: Connection, patient: PatientIdentity) -> list[tuple[PatientIdentity, PatientIdentity]]:
    """List the retired and the surviving ID of each, if either may be that of `patient`."""
    query = "SELECT * FROM patient_merges WHERE (patient_id = :id OR surviving_id = :id) AND NOT is_local"
    rows = db.execute(query, {"id": patient.patient_id})
    merges = [(PatientIdentity.from_row(row), patients.get_surviving_identity(row)) for row in rows]
    return [
        (source, target)
        for source, target in merges
        if not is_placeholder(source.patient_id)
        and (source.is_same_patient(patient) or target.is_same_patient(patient))
    ]


def _apply_merge(db: Connection, source: PatientIdentity, target: PatientIdentity, actor: Actor) -> None:
    """Mark the merge as confirmed, and move the studies. Earlier merges into `source` now lead to `target`."""
    query = "UPDATE patient_merges SET is_local = 1 WHERE patient_id = ? AND patient_issuers IN (?, '{}')"
    db.execute(query, source.to_columns())
    if not is_placeholder(source.patient_id):
        for merge in db.execute("SELECT * FROM patient_merges WHERE surviving_id = ?", (source.patient_id,)).fetchall():
            if patients.get_surviving_identity(merge).is_same_patient(source):
                query = "UPDATE patient_merges SET surviving_id = ?, surviving_issuers = ? WHERE id = ?"
                db.execute(query, (*target.to_columns(), merge["id"]))
    studies = patients.list_study_rows(db, source)
    for study in studies:
        _move_study(db, study, target)
        detail = _describe_merge(source, target)
        audit_log.record_event(db, AuditEventType.MERGED, study_id=study["id"], actor=actor, detail=detail)
    for study in studies:
        study_grouping.combine_with_duplicates(db, study["id"])
    for study in patients.list_study_rows(db, target):
        exclusions.refresh_study(db, study["id"])
        patients.request_matching(db, study["id"])


def _describe_merge(source: PatientIdentity, target: PatientIdentity) -> str:
    return f"patient {source.patient_id} into {target.patient_id}"


def _record_placeholder_merge(
    db: Connection, source: PatientIdentity, target: PatientIdentity, occurred_at: float
) -> None:
    """Store the merge for the films that it cannot move. Findings of `target` then find them by accession number."""
    if source not in patients.list_merged_placeholders(db, target):
        _insert_merge(db, source, target, occurred_at)
    db.execute(
        """UPDATE dictations INDEXED BY dictations_unmatched SET match_pending = 1
           WHERE study_id IS NULL AND digest IS NOT NULL AND content IS NOT NULL AND patient_id = ?""",
        (target.patient_id,),
    )


def _insert_merge(db: Connection, source: PatientIdentity, target: PatientIdentity, occurred_at: float) -> None:
    db.execute(
        """INSERT INTO patient_merges (patient_id, patient_issuers, surviving_id, surviving_issuers, occurred_at)
           VALUES (?, ?, ?, ?, ?)""",
        (*source.to_columns(), *target.to_columns(), occurred_at),
    )


def _move_study(db: Connection, study: Row, target: PatientIdentity) -> None:
    identity = PatientIdentity(target.patient_id, target.replace_issuers(PatientIdentity.from_row(study).issuers))
    query = "UPDATE studies SET patient_id = ?, patient_issuers = ?, has_merged_patient = 1 WHERE id = ?"
    db.execute(query, (*identity.to_columns(), study["id"]))
    study_state.discard_running_tasks(db, study["id"])
    study_state.set_unconfirmed_change(db, study["id"], is_unconfirmed=False)
    patients.replace_queued_reports(db, study["id"])
    for table in ("instances", "dictations"):
        query = f"SELECT id, identifiers FROM {table} WHERE study_id = ? AND patient_id IS NOT NULL"
        for row_id, stored in db.execute(query, (study["id"],)).fetchall():
            identifiers = stored and target.apply_to(PatientStudyIdentifiers.from_json(stored)).to_json()
            query = f"UPDATE {table} SET patient_id = ?, identifiers = ? WHERE id = ?"
            db.execute(query, (target.patient_id, identifiers, row_id))
