"""Reading a study's snapshot from the database."""

from dataclasses import replace
from sqlite3 import Connection

from cxrd.pipeline.dictation_selection import select_dictations
from cxrd.pipeline.routing import Router
from cxrd.pipeline.state_machine import StudySnapshot
from cxrd.storage.database import dictations, instances, outbox, report_history, studies, study_images, study_state
from cxrd.storage.database.studies import ORU_KIND, RoutedResult


def load_snapshot(db: Connection, router: Router, study_id: int, current_bundle_id: str) -> StudySnapshot:
    """Read the snapshot. A field that cannot affect the action keeps its default, which saves its queries."""
    flags = study_state.get_flags(db, study_id)
    snapshot = StudySnapshot(
        study_id=study_id,
        current_bundle_id=current_bundle_id,
        latest_revision=studies.get_latest_revision(db, study_id),
        scored_instances=tuple(instances.list_scored(db, study_id)),
        dictations=select_dictations([] if flags.is_purged else dictations.list_for_study(db, study_id)),
        unanalysed_frontal_reasons=study_images.list_unanalysed_frontal_reasons(db, study_id),
        is_delivery_requested=study_state.is_delivery_requested(db, study_id),
        is_replacement_due=flags.is_revision_required,
        is_identity_outdated=flags.is_identity_outdated,
        input_version=flags.input_version,
    )
    if snapshot.latest_revision.number:
        snapshot = _add_history(db, snapshot)
        if snapshot.dictations.is_final:
            snapshot = _add_effects_of_final_report(db, snapshot, flags.corrected_revision)
    needs_routing = snapshot.should_deliver or snapshot.is_identity_outdated
    return _add_routing(db, router, snapshot) if needs_routing and router.is_delivery_enabled else snapshot


def _add_history(db: Connection, snapshot: StudySnapshot) -> StudySnapshot:
    study_id, latest = snapshot.study_id, snapshot.latest_revision
    return replace(
        snapshot,
        reported_result=report_history.get_reported_result(db, study_id),
        cited_instance_id=study_images.find_valid_copy_id(db, study_id, latest.inputs.instance_id),
        cited_exclusion=study_images.find_excluded_source(db, study_id, latest.inputs.instance_id),
        cites_companion=study_images.is_companion(db, latest.inputs.instance_id),
        has_removed_image=study_images.find_last_removed_image(db, study_id) is not None,
        has_recipients=bool(outbox.get_recipients(db, study_id)),
        is_dictation_reassigned=dictations.is_reassigned(db, latest.dictation_id, study_id),
    )


def _add_effects_of_final_report(db: Connection, snapshot: StudySnapshot, corrected_revision: int) -> StudySnapshot:
    """No draft may follow a final report, but a destination must still get the scores and every correction."""
    study_id, reported = snapshot.study_id, snapshot.reported_result
    has_draft = bool(reported and reported.draft and reported.draft.impression)
    has_queued_draft = has_draft and bool(outbox.get_undelivered_kinds(db, study_id) - {ORU_KIND})
    return replace(
        snapshot,
        is_replacement_due=snapshot.is_replacement_due or has_queued_draft,
        is_oru_withdrawal_due=outbox.may_hold_result(db, study_id, ORU_KIND, before_revision=corrected_revision),
    )


def _add_routing(db: Connection, router: Router, snapshot: StudySnapshot) -> StudySnapshot:
    study_id = snapshot.study_id
    if snapshot.latest_revision.number:
        snapshot = replace(snapshot, is_report_kind_missing=router.is_report_kind_missing(db, study_id))
    image = None if snapshot.scored_instances else study_images.find_unanalysed_image(db, study_id)
    if image is None:
        return snapshot
    result = RoutedResult.from_unanalysed_image(is_frontal=image.is_frontal)
    has_destination = bool(router.select_destinations(db, study_id, result))
    return replace(snapshot, unanalysed_image=image, has_not_analysed_destination=has_destination)
