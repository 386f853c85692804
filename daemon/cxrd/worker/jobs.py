"""The jobs that a worker accepts. A job that is a `Path` analyses or previews that film."""

from dataclasses import dataclass, field
from pathlib import Path

from cxrd.storage.database.patient_identity import PatientCorrection
from cxrd.storage.database.studies import StoredReport
from cxrd_models.results import Analysis, NotAnalysed, Withdrawal


@dataclass(frozen=True)
class CorrectedAgeJob:
    """Analyse a film whose patient's birth date was corrected. `age` is in years."""

    film_path: Path
    age: float = field(repr=False)


@dataclass(frozen=True)
class DraftJob:
    """Replace the draft in `analysis` with one from `findings`.

    Retrieval excludes the reports that have one of `study_identifiers`.
    """

    analysis: Analysis
    findings: str = field(repr=False)
    study_identifiers: frozenset[str] = field(repr=False)
    report_impression: str = field(default="", repr=False)


@dataclass(frozen=True)
class FindingsJob:
    """Draft an impression for an interactive request. `analysis` is the study's result, if there is one."""

    findings: str = field(repr=False)
    study_identifiers: frozenset[str] = field(repr=False)
    analysis: Analysis | None


@dataclass(frozen=True)
class PixelDigestJob:
    """Return a digest for each of `film_paths` that is equal for copies of one image."""

    film_paths: tuple[Path, ...]


@dataclass(frozen=True)
class FilmPixelsJob:
    """Return the `FilmPixels` of a film."""

    film_path: Path


@dataclass(frozen=True)
class FilmPixels:
    """A film's `WindowablePixels`, with the values as little-endian 16-bit integers in row order."""

    data: bytes = field(repr=False)
    columns: int
    rows: int
    black: float
    white: float
    pixel_aspect_ratio: float


@dataclass(frozen=True)
class ReportHistory:
    """What a revision's reports take from the study's past.

    `predecessors` are the reports to name as replaced, newest first. `oru_revision` is the revision number of the HL7
    ORU message.
    """

    predecessors: tuple[StoredReport, ...] = field(default=(), repr=False)
    oru_revision: int = 1
    patient_correction: PatientCorrection | None = None


@dataclass(frozen=True)
class WithdrawalJob:
    """Build a report for each of `kinds` that withdraws its predecessor. It reads no film."""

    withdrawal: Withdrawal
    kinds: frozenset[str]
    history: ReportHistory


@dataclass(frozen=True)
class ReportJob:
    """Build a study's reports, one for each of `kinds`, and those of `oru_withdrawal`.

    `film_path` is the film that decides the result, and `other_film_paths` are the study's other scored films.
    `cited_uids` identify the SRs that gave the findings.
    """

    analysis: Analysis | NotAnalysed
    kinds: frozenset[str]
    film_path: Path
    other_film_paths: tuple[Path, ...] = ()
    history: ReportHistory = ReportHistory()
    cited_uids: tuple[tuple[str, str, str, str], ...] = ()
    oru_withdrawal: WithdrawalJob | None = None


# The jobs of the ANALYSIS role.
PipelineJob = Path | CorrectedAgeJob | PixelDigestJob | DraftJob | ReportJob | WithdrawalJob
