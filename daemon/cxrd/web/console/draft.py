"""The draft editor, which drafts an impression from typed findings. Nothing that is typed is stored."""

from typing import Annotated

from fastapi import APIRouter, Form, Response

from cxrd.web.console.templating import PositiveInteger, render_template
from cxrd.web.dependencies import ServicesDependency
from cxrd_models.errors import CxrdError

router = APIRouter(prefix="/console/draft")


@router.get("")
def show_draft_page() -> Response:
    return render_template("draft.html")


@router.post("")
def draft_impression(
    services: ServicesDependency,
    findings: Annotated[str, Form()],
    study_id: Annotated[PositiveInteger | None, Form(alias="study")] = None,
) -> Response:
    """Return the HTML fragment that console.js shows beside the findings."""
    try:
        draft = services.draft_impression(findings, study_id).draft
    except CxrdError as error:
        return render_template("draft_result.html", draft=None, error_message=str(error))
    return render_template("draft_result.html", draft=draft)
