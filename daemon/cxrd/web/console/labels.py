"""The route of the study page's label forms."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response
from fastapi.responses import RedirectResponse

from cxrd.reports.codes import FINDING_CODES
from cxrd.storage.database import labels
from cxrd.web.console.templating import PositiveInteger, render_not_found
from cxrd.web.dependencies import ActorDependency, ServicesDependency
from cxrd_models.results import PRIMARY_FINDING

router = APIRouter(prefix="/console/studies")


@router.post("/{study_id}/films/{instance_id}/label")
def update_label(
    services: ServicesDependency,
    reader: ActorDependency,
    study_id: PositiveInteger,
    instance_id: PositiveInteger,
    verdict: Annotated[Literal["agree", "disagree", "withdraw"], Form()],
    bundle_id: Annotated[str, Form(alias="bundle")],
    predicted_positive: Annotated[bool, Form(alias="called")],
    finding: Annotated[str, Form()] = PRIMARY_FINDING,
    labelled_at: Annotated[float | None, Form()] = None,
) -> Response:
    """Save or withdraw the reader's label of the instance for `finding`.

    `bundle_id` and `predicted_positive` identify the prediction that the reader saw, and `labelled_at` the label. The
    instance may have been scored or labelled again since then.
    """
    if finding not in FINDING_CODES:
        return render_not_found("The label was not saved, because there is no such finding.")
    agrees = verdict == "agree"
    with services.database.transaction() as db:
        if verdict == "withdraw":
            labels.delete_label(db, instance_id, reader, finding, labelled_at)
        elif not labels.save_label(
            db, instance_id, bundle_id, reader, predicted_positive=predicted_positive, agrees=agrees, finding=finding
        ):
            return render_not_found("The label was not saved, because that bundle did not score this film.")
    return RedirectResponse(f"/console/studies/{study_id}?film={instance_id}", 303)
