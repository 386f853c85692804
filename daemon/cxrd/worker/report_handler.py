"""Builds a study's reports in the worker process."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydicom import Dataset

from cxrd.reports import Demographics, InstanceReference, Report, ReportKind, build_report, build_withdrawal
from cxrd.storage.database.studies import ORU_KIND, StoredReport
from cxrd.worker.jobs import ReportHistory, ReportJob, WithdrawalJob
from cxrd_models.dicom.attributes import get_string
from cxrd_models.errors import CxrdError, FilmFailedError
from cxrd_models.films import read_header, view_film
from cxrd_models.results import Analysis


def write_reports(job: ReportJob) -> list[StoredReport]:
    """Return one report for each of `job.kinds`, and any ORU withdrawal."""
    header = _read_dicom_header(job.film_path)
    other_headers = []
    for path in job.other_film_paths:
        with suppress(CxrdError, OSError):  # the result does not depend on the other films
            other_headers.append(_read_dicom_header(path))
    reports = _build_dicom_reports(job, header, other_headers)
    if ORU_KIND in job.kinds:
        reports.append(_build_oru_report(job, header, other_headers))
    return reports + (write_withdrawals(job.oru_withdrawal) if job.oru_withdrawal else [])


def write_withdrawals(job: WithdrawalJob) -> list[StoredReport]:
    reason, demographics = job.withdrawal.reason, _get_demographics(job.history)
    reports = []
    for kind in sorted(job.kinds):
        predecessor, *earlier_reports = _list_predecessors(job.history, kind)
        if kind == ORU_KIND:
            from cxrd.reports.oru import build_oru_withdrawal

            control_id, message = build_oru_withdrawal(
                reason,
                predecessor,
                revision=job.history.oru_revision,
                demographics=demographics,
                earlier_reports=earlier_reports,
            )
            reports.append(StoredReport(ORU_KIND, "", control_id, message, is_withdrawal=True))
        else:
            report = build_withdrawal(
                ReportKind(kind), reason, predecessor, demographics=demographics, earlier_reports=earlier_reports
            )
            reports.append(replace(_convert_report(report), is_withdrawal=True))
    return reports


def _build_dicom_reports(job: ReportJob, header: Dataset, other_headers: Sequence[Dataset]) -> list[StoredReport]:
    cited_dictations = [InstanceReference(*uids) for uids in job.cited_uids]
    needs_pixels = ReportKind.PICTURE in job.kinds and isinstance(job.analysis, Analysis)
    pixels = view_film(job.film_path) if needs_pixels else None
    reports = []
    for kind in ReportKind:
        if kind not in job.kinds:
            continue
        predecessors = _list_predecessors(job.history, kind)
        report = build_report(
            kind,
            result=job.analysis,
            film=header,
            others=other_headers,
            dictations=cited_dictations,
            pixels=pixels,
            predecessor=predecessors[0] if predecessors else None,
            demographics=_get_demographics(job.history, header),
            earlier_reports=predecessors[1:],
        )
        reports.append(_convert_report(report))
    return reports


def _build_oru_report(job: ReportJob, header: Dataset, other_headers: Sequence[Dataset]) -> StoredReport:
    """An ORU has no SOP class, and its message control ID is stored in place of a SOP Instance UID."""
    from cxrd.reports.oru import build_oru  # most sites have no HL7 destination

    predecessors = _list_predecessors(job.history, ORU_KIND)
    control_id, message = build_oru(
        job.analysis,
        header,
        predecessors[0] if predecessors else None,
        revision=job.history.oru_revision,
        others=other_headers,
        demographics=_get_demographics(job.history, header),
        earlier_reports=predecessors[1:],
    )
    return StoredReport(ORU_KIND, "", control_id, message)


def _convert_report(report: Report) -> StoredReport:
    return StoredReport(report.kind.value, str(report.sop_class_uid), str(report.sop_instance_uid), report.data)


def _list_predecessors(history: ReportHistory, kind: str) -> list[bytes]:
    return [report.data for report in history.predecessors if report.kind == kind]


def _get_demographics(history: ReportHistory, film: Dataset | None = None) -> Demographics | None:
    if history.patient_correction is None:
        return None
    identity, demographics = history.patient_correction.identity, history.patient_correction.demographics
    # A routine update repeats the name in the registration system's format, which corrects nothing.
    is_same_name = film is not None and _normalise_name(get_string(film, "PatientName")) == _normalise_name(
        demographics.name
    )
    return Demographics(
        patient_id=identity.patient_id if identity else None,
        issuer=identity.issuer if identity else None,
        name=None if is_same_name else demographics.name or None,
        birth_date=demographics.birth_date or None,
        sex=demographics.sex or None,
    )


def _normalise_name(name: str) -> str:
    """Return the family, given and middle names of the first component group, in lower case."""
    return "^".join(name.partition("=")[0].casefold().split("^")[:3]).rstrip("^")


def _read_dicom_header(path: Path) -> Dataset:
    header = read_header(path)
    if header is None:
        raise FilmFailedError("the file is no longer DICOM")
    return header
