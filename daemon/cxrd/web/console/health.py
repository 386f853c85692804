"""The health page: the console's equivalent of `cxrd status --troubled` and `cxrd retry`."""

from typing import Annotated

from fastapi import APIRouter, Form, Query, Response
from fastapi.responses import RedirectResponse

from cxrd.admin.actions import AffectedCounts, retry_failed_work
from cxrd.admin.status import get_status
from cxrd.storage.queries.study_summary import StudyFilter
from cxrd.web.console.templating import PositiveInteger, render_not_found, render_template
from cxrd.web.dependencies import ActorDependency, ServicesDependency
from cxrd_models.errors import CxrdError

router = APIRouter(prefix="/console")

_MAX_TABLE_ROWS = 25


@router.get("/health")
def show_health_page(
    services: ServicesDependency,
    report_count: Annotated[int | None, Query(alias="reports")] = None,
    instance_count: Annotated[int, Query(alias="films")] = 0,
    dictation_count: Annotated[int, Query(alias="dictations")] = 0,
) -> Response:
    """Render the health page. The counts are set by the redirect after a retry, and give its result."""
    unanswered_destinations = services.check_destinations()  # first, because a failure becomes part of the status
    with services.open_read_transaction() as db:
        status = get_status(db, services.config, _MAX_TABLE_ROWS, troubled=True)
    retry_counts = None
    if report_count is not None:
        retry_counts = AffectedCounts(report_count, instance_count, dictation_count=dictation_count)
    return render_template(
        "health.html",
        status=status,
        unanswered_destinations=unanswered_destinations,
        max_rows=_MAX_TABLE_ROWS,
        retry_counts=retry_counts,
    )


@router.post("/retry")
def retry_work(
    services: ServicesDependency,
    actor: ActorDependency,
    destination: Annotated[str | None, Form()] = None,
    study_id: Annotated[PositiveInteger | None, Form(alias="study")] = None,
) -> Response:
    try:
        with services.database.transaction() as db:
            counts = retry_failed_work(db, services.config, StudyFilter(study_id=study_id), destination, actor)
    except CxrdError as error:
        return render_not_found(f"Nothing was retried: {error}.")
    services.notify_daemon()
    if study_id:
        return RedirectResponse(f"/console/studies/{study_id}", 303)
    query = f"reports={counts.report_count}&films={counts.instance_count}&dictations={counts.dictation_count}"
    return RedirectResponse(f"/console/health?{query}", 303)
