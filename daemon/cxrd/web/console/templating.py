"""The console's Jinja environment, its filters, and its static files."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse, HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import Field

from cxrd.admin.corrections import MAX_REASON_LENGTH
from cxrd.admin.status_text import format_audit_event
from cxrd.formatting import escape_unprintable, format_count
from cxrd.reports import wording
from cxrd.reports.score_format import FormattedScore
from cxrd.storage.queries.study_summary import FindingResult, to_local_datetime
from cxrd.storage.queries.worklist import WorklistFlag
from cxrd_models.results import PRIMARY_FINDING, Score

PositiveInteger = Annotated[int, Field(ge=1, le=2**48)]  # The upper limit keeps IDs and offsets within SQLite's range.

MAX_SEARCH_LENGTH = 500

router = APIRouter()

# Control characters, bidirectional overrides and isolates, and lone surrogates.
_UNSAFE_CHARACTERS = re.compile("[\0-\x08\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_PERSON_NAME_LENGTH = 200  # DICOM allows three component groups of 64 characters.
_STATIC_PATH_BY_NAME = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
_REPORT_KIND_NAMES = {
    "tid1500": "measurement report",
    "tid2000": "text report",
    "gsps": "outlines",
    "oru": "HL7 message",
}
_REPORT_KIND = re.compile(rf"\b({'|'.join(_REPORT_KIND_NAMES)})\b")
_SEX_NAMES = {"F": "Female", "M": "Male", "O": "Other", "U": "Unknown"}
# The defined terms of View Position (PS3.3 C.8.1.1) that a radiologist would not write, and other common spellings.
_VIEW_NAMES = {
    "LL": "Left lateral",
    "RL": "Right lateral",
    "LAT": "Lateral",
    "LATERAL": "Lateral",
    "LEFT LATERAL": "Left lateral",
    "RIGHT LATERAL": "Right lateral",
    "POSTERO-ANTERIOR": "PA",
    "ANTERO-POSTERIOR": "AP",
    "LLD": "Left lateral decubitus",
    "RLD": "Right lateral decubitus",
    "LLO": "Left lateral oblique",
    "RLO": "Right lateral oblique",
}


@router.get("/console/static/{name}")
def get_static_file(name: str) -> Response:
    path = _STATIC_PATH_BY_NAME.get(name)
    return FileResponse(path) if path else render_not_found("There is no such file.")


def render_template(template_name: str, status_code: int = 200, **context: object) -> HTMLResponse:
    return HTMLResponse(_environment.get_template(template_name).render(context), status_code)


def render_error(status_code: int, heading: str, message: str) -> HTMLResponse:
    return render_template("error.html", status_code, heading=heading, message=message)


def render_not_found(message: str) -> HTMLResponse:
    return render_error(404, "Not found", message)


def _finalise_value(value: object) -> object:
    """Render None as an empty string, and escape unsafe characters in any string that is not already markup."""
    if isinstance(value, str) and not hasattr(value, "__html__"):
        return _UNSAFE_CHARACTERS.sub(lambda match: escape_unprintable(match[0]), value)
    return "" if value is None else value


def _format_person_name(person_name: str) -> str:
    """Format each component group of a DICOM PN as "Family, Given Middle", and join the groups with slashes."""
    formatted_groups = []
    for group in person_name[:_MAX_PERSON_NAME_LENGTH].split("="):
        family_name, _, other_components = group.partition("^")
        other_names = " ".join(other_components.replace("^", " ").split())
        formatted_groups.append(", ".join(filter(None, [family_name, other_names])))
    return " / ".join(filter(None, formatted_groups))


def _format_time(timestamp: datetime | float | None) -> str:
    if not timestamp:
        return ""
    local_time = timestamp if isinstance(timestamp, datetime) else to_local_datetime(timestamp)
    return f"{local_time:%Y-%m-%d %H:%M}"


def _format_dicom_date(dicom_date: str) -> str:
    """Format a DICOM DA as YYYY-MM-DD. A malformed value is returned unchanged."""
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", dicom_date)


def _format_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def _name_report_kinds(text: str | None) -> str:
    """Replace each report kind in `text`, which an operator knows from the configuration, by a reader's name for it."""
    return _REPORT_KIND.sub(lambda match: _REPORT_KIND_NAMES[match[0]], text or "")


def _format_score(score: Score | FindingResult) -> FormattedScore:
    if isinstance(score, FindingResult):
        score = Score(score.score, score.threshold, calibrated=False)
    return FormattedScore.from_score(score)


_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_finalise_value,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters |= {
    "format_audit_event": format_audit_event,
    "format_count": format_count,
    "format_dicom_date": _format_dicom_date,
    "format_integer": "{:,}".format,
    "format_percentage": "{:.2%}".format,
    "format_person_name": _format_person_name,
    "format_score": _format_score,
    "format_sentence": _format_sentence,
    "format_sex": lambda code: _SEX_NAMES.get(code, code),
    "format_time": _format_time,
    "format_view": lambda code: _VIEW_NAMES.get(code, code),
    "name_report_kinds": _name_report_kinds,
}
_environment.globals |= {
    "MAX_REASON_LENGTH": MAX_REASON_LENGTH,
    "MAX_SEARCH_LENGTH": MAX_SEARCH_LENGTH,
    "PRIMARY_FINDING": PRIMARY_FINDING,
    "WorklistFlag": WorklistFlag,
    "wording": wording,
}
