"""Runs the pipeline's jobs in the worker process."""

from cxrd.worker.jobs import CorrectedAgeJob, DraftJob, PipelineJob, PixelDigestJob, ReportJob, WithdrawalJob
from cxrd.worker.pixel_digest_handler import compute_decoded_digests
from cxrd.worker.report_handler import write_reports, write_withdrawals
from cxrd_models.analysis import Analyzer


def handle_job(analyzer: Analyzer, job: PipelineJob) -> object:
    """Return the reports or the digests that the job asks for, or else an `Analysis`."""
    if isinstance(job, ReportJob):
        return write_reports(job)
    if isinstance(job, WithdrawalJob):
        return write_withdrawals(job)
    if isinstance(job, PixelDigestJob):
        return compute_decoded_digests(job.film_paths)
    if isinstance(job, DraftJob):
        return analyzer.draft_from_findings(job.analysis, job.findings, job.study_identifiers, job.report_impression)
    if isinstance(job, CorrectedAgeJob):
        return analyzer.analyse(job.film_path, job.age)
    return analyzer.analyse(job)
