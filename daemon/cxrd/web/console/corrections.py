"""The console's equivalents of `cxrd withdraw` and `cxrd dismiss --alerts`."""

from typing import Annotated

from fastapi import APIRouter, Form, Response
from fastapi.responses import RedirectResponse

from cxrd.admin.corrections import acknowledge_alert, withdraw_study
from cxrd.web.console.templating import PositiveInteger, render_error
from cxrd.web.dependencies import ActorDependency, ServicesDependency
from cxrd_models.errors import CxrdError

router = APIRouter(prefix="/console/studies")


@router.post("/{study_id}/withdraw")
def withdraw_result(
    services: ServicesDependency,
    actor: ActorDependency,
    study_id: PositiveInteger,
    reason: Annotated[str, Form()] = "",
) -> Response:
    try:
        with services.database.transaction() as db:
            withdraw_study(db, study_id, reason, actor)
    except CxrdError as error:
        return render_error(400, "Not withdrawn", f"Nothing was withdrawn: {error}.")
    services.notify_daemon()
    return RedirectResponse(f"/console/studies/{study_id}", 303)


@router.post("/{study_id}/seen")
def mark_alert_seen(services: ServicesDependency, actor: ActorDependency, study_id: PositiveInteger) -> Response:
    try:
        with services.database.transaction() as db:
            acknowledge_alert(db, study_id, actor)
    except CxrdError as error:
        return render_error(400, "Not marked as seen", f"Nothing was changed: {error}.")
    return RedirectResponse(f"/console/studies/{study_id}", 303)
