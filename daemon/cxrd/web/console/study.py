"""The study page and its revisions."""

from collections.abc import Sequence
from io import BytesIO
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydicom import dcmread

from cxrd.config import HttpConfig
from cxrd.pipeline.final_report import find_final_report
from cxrd.reports.sr.plain_text import list_report_sections
from cxrd.storage.database import labels
from cxrd.storage.database.audit_log import Actor, AuditEventType
from cxrd.storage.database.instances import InstanceStatus
from cxrd.storage.database.labels import Label
from cxrd.storage.queries import study_detail, worklist
from cxrd.storage.queries.patient_history import find_patient_history
from cxrd.storage.queries.study_detail import InstanceDetail, StudyDetail
from cxrd.storage.queries.study_summary import AuditEvent
from cxrd.web.console.templating import PositiveInteger, render_not_found, render_template
from cxrd.web.dependencies import ActorDependency, ServicesDependency

router = APIRouter(prefix="/console")

_MAX_SKIPPED_INSTANCE_TABS = 12  # A CT study has hundreds of instances.


@router.get("/studies/{study_id}")
def show_study_page(
    services: ServicesDependency,
    reader: ActorDependency,
    study_id: PositiveInteger,
    instance_id: Annotated[PositiveInteger | None, Query(alias="film")] = None,
) -> Response:
    """Render the study with the instance `instance_id` selected, or by default its most relevant instance."""
    with services.open_read_transaction() as db:
        detail = study_detail.get_study_detail(db, study_id)
        if detail is None:
            return render_not_found("There is no such study.")
        ranked_instances = sorted(detail.instances, key=_get_relevance_key, reverse=True)
        selected = next((instance for instance in ranked_instances if instance_id in (None, instance.id)), None)
        if selected is None:
            return render_not_found("This study has no such film.")
        film_labels = labels.list_for_instance(db, selected.id) if selected.labels else []
        final_report = find_final_report(db, detail.worklist_row.summary.study_id) if detail.dictations else None
        patient_history = find_patient_history(db, detail.worklist_row)

    skipped_instances = [instance for instance in ranked_instances if instance.status is InstanceStatus.SKIPPED]
    other_instances = [instance for instance in ranked_instances if instance.status is not InstanceStatus.SKIPPED]
    return render_template(
        "study.html",
        detail=detail,
        selected_instance=selected,
        tab_instances=other_instances + skipped_instances[:_MAX_SKIPPED_INSTANCE_TABS],
        film_labels=film_labels,
        own_label_by_finding=_select_own_labels(film_labels, reader),
        final_report=final_report,
        patient_history=patient_history,
        issue_search_token=services.search_tokens.issue_token,
        viewer_url=_build_viewer_url(services.config.http, detail),
        revision_events=_list_revision_events(detail),
        can_retry=_can_retry(detail),
    )


def _select_own_labels(film_labels: Sequence[Label], reader: Actor) -> dict[str, Label]:
    """Readers may share a user, so a label from the reader's own address goes before the user's latest."""
    user_labels = [label for label in reversed(film_labels) if label.is_by_user(reader)]
    return {label.finding: label for label in sorted(user_labels, key=lambda label: label.reader == str(reader))}


def _build_viewer_url(config: HttpConfig | None, detail: StudyDetail) -> str | None:
    if config is None:
        return None
    summary = detail.worklist_row.summary
    return config.format_viewer_url(
        study_instance_uid=detail.study_instance_uid,
        accession_number=summary.accession_number,
        patient_id=summary.patient_id,
    )


def _get_relevance_key(instance: InstanceDetail) -> tuple[bool, ...]:
    is_positive = instance.analysis is not None and instance.analysis.primary_score.present
    return (
        instance.is_deciding,
        instance.exclusion is None and not instance.is_companion and instance.status is not InstanceStatus.SKIPPED,
        is_positive,
        instance.status is InstanceStatus.SCORED,
        instance.status is not InstanceStatus.SKIPPED,
        instance.exclusion is not None,
    )


def _list_revision_events(detail: StudyDetail) -> list[AuditEvent]:
    """Return the audit event of each revision, by number. The revisions of an absorbed study come first."""
    events = [event for event in detail.history if event.event_type is AuditEventType.REPORTED]
    return sorted(events, key=lambda event: event.study_id == detail.worklist_row.summary.study_id)


def _can_retry(detail: StudyDetail) -> bool:
    if detail.worklist_row.summary.is_purged:
        return False
    return (
        any(instance.status is InstanceStatus.FAILED for instance in detail.instances)
        or any(dictation.is_failed for dictation in detail.dictations)
        or any(delivery.state in ("parked", "pending") for delivery in detail.deliveries)
    )


@router.get("/studies/{study_id}/revisions/{revision}")
def show_revision_page(services: ServicesDependency, study_id: PositiveInteger, revision: PositiveInteger) -> Response:
    with services.open_read_transaction() as db:
        report_bytes = study_detail.get_text_report(db, study_id, revision)
        if report_bytes is None:
            return render_not_found("There is no such revision, or retention has removed it.")
        row = worklist.get_row(db, study_id)
    sections = list_report_sections(dcmread(BytesIO(report_bytes)))
    return render_template("revision.html", row=row, revision=revision, sections=sections)
