"""Planned worker jobs. A task pairs a `job` with the context that is needed to commit its outcome."""

from dataclasses import dataclass
from pathlib import Path

from cxrd.pipeline.state_machine import Revise, StudySnapshot
from cxrd.storage.database.instances import InstanceRecord
from cxrd.storage.database.studies import Revision
from cxrd.worker.jobs import CorrectedAgeJob, DraftJob, PixelDigestJob, ReportJob, WithdrawalJob


class _InstanceTask:
    @property
    def study_id(self) -> None:
        """None, because this task does not report on a study."""


@dataclass(frozen=True)
class AnalysisTask(_InstanceTask):
    """Score one queued instance."""

    instance: InstanceRecord
    bundle_id: str
    job: Path | CorrectedAgeJob

    @property
    def corrected_age(self) -> float | None:
        return self.job.age if isinstance(self.job, CorrectedAgeJob) else None


@dataclass(frozen=True)
class PixelDigestTask(_InstanceTask):
    """Hash the decoded pixels of a queued image and of others with its SOP Instance UID. An AnalysisTask follows."""

    instances: tuple[InstanceRecord, ...]
    job: PixelDigestJob


@dataclass(frozen=True)
class _StudyTask:
    snapshot: StudySnapshot

    @property
    def study_id(self) -> int:
        return self.snapshot.study_id


@dataclass(frozen=True)
class DraftTask(_StudyTask):
    """Draft an impression from dictated findings. A ReportTask normally follows."""

    action: Revise
    job: DraftJob


@dataclass(frozen=True)
class ReportTask(_StudyTask):
    """Build the reports of a revision that has the score of `instance`."""

    instance: InstanceRecord
    revision: Revision
    job: ReportJob


@dataclass(frozen=True)
class NotAnalysedTask(_StudyTask):
    """Build the reports of a revision that says why `instance` has no score."""

    instance: InstanceRecord
    revision: Revision
    job: ReportJob


@dataclass(frozen=True)
class WithdrawalTask(_StudyTask):
    """Build the reports of a revision that takes back the study's result."""

    revision: Revision
    job: WithdrawalJob


Task = AnalysisTask | PixelDigestTask | DraftTask | ReportTask | NotAnalysedTask | WithdrawalTask
