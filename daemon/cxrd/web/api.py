"""The JSON API: drafts, study lookup and health.

Field names, parameter names and operation IDs are released. The docstrings of routes and models appear in OpenAPI.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Path, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from cxrd.admin.json_schema import StudyLookupResponse, convert_lookup_result
from cxrd.admin.status import ServiceStatus, get_status, lookup_studies
from cxrd.config import Config
from cxrd.identifiers import is_absent
from cxrd.reports.wording import NOTICE
from cxrd.storage.database.component_errors import ANALYSIS_COMPONENT
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.study_matching import find_study
from cxrd.storage.queries.study_summary import StudyFilter
from cxrd.web.dependencies import NotFoundError, Services, ServicesDependency
from cxrd.web.security_middleware import make_credentials_error
from cxrd_models.errors import CxrdError
from cxrd_models.results import Provenance, Score, Sentence

router = APIRouter()

_OMIT_IDENTIFIERS_HINT = "or omit both to draft from the findings alone"

_HealthStatus = Literal["ok", "degraded", "failing"]


class DraftRequest(BaseModel):
    """If both identifiers are given, the findings are compared with that study's film."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    findings: str = Field(examples=["Right lower lobe consolidation. No pleural effusion."])
    accession_number: str | None = None
    patient_id: str | None = None


class StudyQuery(BaseModel):
    """An unknown parameter is rejected: ignoring a misspelt one would return the patient's other studies."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    accession_number: str | None = None
    patient_id: str | None = None


@dataclass(frozen=True)
class FilmResponse:
    """The result of the film that decides the study, and the bundle that scored it."""

    study: int
    pneumonia: Score
    present: bool
    bundle_id: str
    observations: Mapping[str, Mapping[str, object] | None]  # as in results.jsonl


@dataclass(frozen=True)
class DraftResponse:
    """Show `notice`, `disagreements` and `notes` with the impression. `film` is null if no film was used."""

    impression: str
    sentences: Sequence[Sentence]
    disagreements: Sequence[str]
    notes: Sequence[str]
    notice: str
    film: FilmResponse | None
    bundle: Provenance


@dataclass(frozen=True)
class HealthResponse:
    """`failing`: films are rejected or not analysed, or drafts fail. `degraded`: another problem needs an operator."""

    status: _HealthStatus
    problems: Sequence[str]
    queued: int
    shadow: bool
    bundle_id: str | None


@router.post("/v1/draft", operation_id="draft_v1_draft_post")
def draft_impression(request: DraftRequest, services: ServicesDependency, http_request: Request) -> DraftResponse:
    """Draft an impression from findings. Nothing is stored. A request with an identifier needs a user."""
    if services.config.http and http_request.auth is None and (request.patient_id or request.accession_number):
        raise make_credentials_error(services.config.http, http_request.user.address)
    study_id = _resolve_study_id(services, request)
    result = services.draft_impression(request.findings, study_id)
    film = None
    if study_id and result.analysis:
        score = result.analysis.primary_score
        film = FilmResponse(
            study=study_id,
            pneumonia=score,
            present=score.present,
            bundle_id=result.analysis.provenance.bundle_id,
            observations={
                finding: other_score.to_released_json() if other_score else None
                for finding, other_score in result.analysis.secondary_scores.items()
            },
        )
    caveat = result.provenance.caveat
    return DraftResponse(
        impression=result.draft.impression,
        sentences=result.draft.sentences,
        disagreements=result.draft.disagreements,
        notes=result.draft.notes,
        notice=f"{NOTICE} {caveat}" if caveat else NOTICE,
        film=film,
        bundle=result.provenance,
    )


@router.get("/v1/studies", operation_id="find_studies_v1_studies_get")
def find_studies(services: ServicesDependency, query: Annotated[StudyQuery, Query()]) -> StudyLookupResponse:
    """Return the outcome and history of each study that matches all the identifiers given."""
    study_filter = StudyFilter(query.accession_number, query.patient_id)
    if not study_filter:
        raise HTTPException(422, "specify accession_number, patient_id or both")
    return _build_lookup_response(services, study_filter)


@router.get("/v1/studies/{study}", operation_id="get_study_v1_studies__study__get")
def get_study(services: ServicesDependency, study: Annotated[int, Path(ge=0, lt=1 << 63)]) -> StudyLookupResponse:
    """Return the outcome and history of the study with this number."""
    return _build_lookup_response(services, StudyFilter(study_id=study))


@router.get(
    "/healthz", operation_id="health_healthz_get", responses={503: {"model": HealthResponse, "description": "Failing"}}
)
def get_health(services: ServicesDependency, response: Response) -> HealthResponse:
    """Return the daemon's health. The response holds no patient data."""
    with services.open_read_transaction() as db:
        status = get_status(db, services.config, limit=0)
    errors = list(filter(None, (services.find_storage_error(), services.draft_queue.startup_error)))
    problems = [*status.problems, *errors]

    health_status: _HealthStatus
    if errors or _is_analysis_blocked(services.config, status):
        health_status = "failing"
        response.status_code = 503
    else:
        health_status = "degraded" if problems else "ok"
    return HealthResponse(
        status=health_status,
        problems=problems,
        queued=status.queue.high_priority_count + status.queue.backlog_count,
        shadow=services.config.shadow,
        bundle_id=status.daemon.bundle_id,
    )


def _is_analysis_blocked(config: Config, status: ServiceStatus) -> bool:
    """Return whether new films are being rejected, or queued films are not being analysed."""
    return (
        status.queue.high_priority_count >= config.max_queue
        or status.free_mb <= config.min_free_mb
        or any(failure.component == ANALYSIS_COMPONENT for failure in status.component_failures)
    )


def _resolve_study_id(services: Services, request: DraftRequest) -> int | None:
    """Match the request's identifiers to a study, by the same rule as for a dictation.

    Returns None only if the request has no identifiers. A failed match raises, and never yields a findings-only draft.
    """
    patient_id = request.patient_id or ""
    accession_number = request.accession_number or ""
    if not patient_id and not accession_number:
        return None
    if is_absent(patient_id) or is_absent(accession_number):
        raise HTTPException(
            422, f"accession_number or patient_id is missing or a placeholder; specify both, {_OMIT_IDENTIFIERS_HINT}"
        )
    with services.open_read_transaction() as db:
        match = find_study(db, PatientStudyIdentifiers(patient_id, accession_number))
    if match is DictationStatus.AMBIGUOUS:
        raise HTTPException(
            409, f"several studies have both identifiers; correct them at the source, {_OMIT_IDENTIFIERS_HINT}"
        )
    if isinstance(match, DictationStatus):
        raise NotFoundError(
            f"no stored film has both identifiers; check them, wait for the film, {_OMIT_IDENTIFIERS_HINT}"
        )
    return match


def _build_lookup_response(services: Services, study_filter: StudyFilter) -> StudyLookupResponse:
    try:
        with services.open_read_transaction() as db:
            return convert_lookup_result(lookup_studies(db, services.config, study_filter))
    except CxrdError as error:
        raise NotFoundError(str(error)) from None
