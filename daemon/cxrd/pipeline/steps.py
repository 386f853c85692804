"""The pipeline as explicit steps: plan a task, run its job on any worker, and commit the outcome."""

from collections.abc import Callable
from typing import Any, assert_never

from cxrd.pipeline.dictation_step import DictationProcessor
from cxrd.pipeline.instance_step import InstanceStep
from cxrd.pipeline.routing import Router
from cxrd.pipeline.study_step import StudyStep
from cxrd.pipeline.tasks import (
    AnalysisTask,
    DraftTask,
    NotAnalysedTask,
    PixelDigestTask,
    ReportTask,
    Task,
    WithdrawalTask,
)
from cxrd.storage.database import Database
from cxrd.storage.database.instances import InstanceRecord
from cxrd_models.results import Provenance


class PipelineSteps:
    """Plans and commits tasks without calling a worker, so a local process and a Ray cluster share one code path.

    No transaction stays open between steps. Any number of tasks may be in flight, but at most one for each instance
    and each study. Each callback gets the ID of the instance, study or dictation whose processing has finished.
    """

    def __init__(
        self,
        database: Database,
        router: Router,
        *,
        on_instance: Callable[[int], None] = lambda instance_id: None,
        on_study: Callable[[int], None] = lambda study_id: None,
        on_dictation: Callable[[int], None] = lambda dictation_id: None,
    ) -> None:
        self._dictation_processor = DictationProcessor(database, on_dictation)
        self._instance_step = InstanceStep(database, on_instance)
        self._study_step = StudyStep(database, router, self._instance_step, self._dictation_processor, on_study)

    def match_dictations(self) -> set[int | None]:
        """Match the pending dictations, and return the studies that gained or lost one."""
        return self._dictation_processor.match_pending()

    def plan_instance(self, instance: InstanceRecord, provenance: Provenance) -> Task | None:
        """Return the next task for a queued instance, or None after skipping it or failing it without a worker."""
        return self._instance_step.plan_analysis(instance, provenance.bundle_id)

    def plan_study(self, study_id: int, provenance: Provenance) -> Task | None:
        """Return the first task for a study in `report_pending`, or None after an action that needs no worker."""
        return self._study_step.plan_study(study_id, provenance)

    def commit_task(self, task: Task, outcome: Any, *, attempt_count: int = 1) -> Task | None:
        """Record `outcome`, the result of `task.job` or its CxrdError, and return the study's next task, if any.

        None does not imply completion: after a crash the instance or study stays pending, and is planned again.
        `attempt_count` is the number of attempts that ended in a crash, or for a draft in a DeviceError. An error
        that is not the job's fault, such as any other DeviceError, is re-raised with the queue intact.
        """
        match task:
            case AnalysisTask():
                self._instance_step.commit_analysis(task, outcome, attempt_count)
            case PixelDigestTask():
                self._instance_step.commit_pixel_digests(task, outcome)
            case DraftTask():
                return self._study_step.commit_draft(task, outcome, attempt_count)
            case ReportTask():
                self._study_step.commit_report(task, outcome, attempt_count)
            case NotAnalysedTask():
                self._study_step.commit_not_analysed(task, outcome, attempt_count)
            case WithdrawalTask():
                self._study_step.commit_withdrawal(task, outcome, attempt_count)
            case _:
                assert_never(task)
        return None
