"""The job handler of each `WorkerRole`. Imports are local, so that a process loads only what its role needs."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from cxrd.system.logs import format_error
from cxrd.worker.client import WorkerCrashError
from cxrd.worker.jobs import FindingsJob, PipelineJob, ReportJob
from cxrd.worker.process import WorkerRole
from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import CxrdError
from cxrd_models.results import Draft, Provenance
from cxrd_models.stage_metrics import StageMetrics

JobHandler = Callable[[Any, StageMetrics], object]

_BLAS_MATRIX_SIDE = 256


def load_handler(role: WorkerRole, bundle_directory: Path, cache_directory: Path) -> tuple[Provenance, JobHandler]:
    """Load the models that `role` needs."""
    if role is not WorkerRole.PREVIEWS:
        _allocate_blas_buffer()
    if role is WorkerRole.ANALYSIS:
        return _load_analysis_handler(bundle_directory, cache_directory)
    bundle = Bundle(bundle_directory)
    if role is WorkerRole.DRAFTS:
        return bundle.provenance, _load_draft_handler(bundle)
    from cxrd.worker.film_rendering import render_film

    return bundle.provenance, render_film


def call_handler(handler: JobHandler, job: object, metrics: StageMetrics) -> object:
    """Return the job's result, or the CxrdError for the daemon to raise."""
    try:
        return handler(job, metrics)
    except CxrdError as error:
        return error
    except Exception as error:
        return WorkerCrashError(f"failed with {format_error(error)}")


def _allocate_blas_buffer() -> None:
    """OpenBLAS allocates at its first large product. If that fails, it retries for seconds and ends the process.

    In a job, that would count as a crash of each film in turn, with a reason that does not name the cause.
    """
    import numpy as np

    matrix = np.ones((_BLAS_MATRIX_SIDE, _BLAS_MATRIX_SIDE), np.float32)
    np.matmul(matrix, matrix)


def _load_analysis_handler(bundle_directory: Path, cache_directory: Path) -> tuple[Provenance, JobHandler]:
    from cxrd.worker.analysis_handler import handle_job
    from cxrd_models.analysis import Analyzer

    analyzer = Analyzer(bundle_directory, cache_dir=cache_directory)

    def handle_pipeline_job(job: PipelineJob, metrics: StageMetrics) -> object:
        analyzer.stage_metrics = metrics
        with metrics.measure_stage("report") if isinstance(job, ReportJob) else nullcontext():
            return handle_job(analyzer, job)

    return analyzer.provenance, handle_pipeline_job


def _load_draft_handler(bundle: Bundle) -> JobHandler:
    from cxrd_models.drafting.drafter import Drafter
    from cxrd_models.drafting.inputs import DraftInput

    drafter = Drafter.load(bundle)

    def handle_findings_job(job: FindingsJob, metrics: StageMetrics) -> Draft:
        with metrics.measure_stage("interactive_draft"):
            return drafter.draft_impression(DraftInput.from_report(job.findings, job.study_identifiers, job.analysis))

    return handle_findings_job
