"""Running the pipeline's steps, one at a time in queue order, on a local worker."""

from collections.abc import Callable
from pathlib import Path
from sqlite3 import Connection

from cxrd.pipeline.routing import Router
from cxrd.pipeline.steps import PipelineSteps
from cxrd.pipeline.study_completion import StudyCompletionTracker
from cxrd.pipeline.tasks import AnalysisTask, DraftTask, PixelDigestTask, Task
from cxrd.storage.database import Database, instances, studies
from cxrd.storage.database.studies import StudyRecord
from cxrd.worker.client import WorkerClient
from cxrd_models.errors import CxrdError


class Pipeline:
    """The callbacks are those of PipelineSteps."""

    def __init__(
        self,
        database: Database,
        worker: WorkerClient,
        completion_tracker: StudyCompletionTracker,
        router: Router,
        *,
        on_instance: Callable[[int], None] = lambda instance_id: None,
        on_study: Callable[[int], None] = lambda study_id: None,
        on_dictation: Callable[[int], None] = lambda dictation_id: None,
    ) -> None:
        self._database = database
        self._worker = worker
        self._completion_tracker = completion_tracker
        self.steps = PipelineSteps(
            database, router, on_instance=on_instance, on_study=on_study, on_dictation=on_dictation
        )

    def run_step(self) -> float | None:
        """Report one study or analyse one instance. Raise DeviceError with the queue intact.

        Return the seconds until more work is due: 0 after doing work, or None if nothing is pending.
        """
        self.steps.match_dictations()  # first, because retention waits for it and the worker may not start
        provenance = self._worker.start()
        with self._database.transaction() as db:
            study, delay_s = self._find_complete_study(db)
            instance = instances.get_next_queued(db)
        if study and (instance is None or study.priority <= instance.priority):
            task = self.steps.plan_study(study.id, provenance)
        elif instance:
            task = self.steps.plan_instance(instance, provenance)
        else:
            return delay_s
        while task:
            outcome = self._run_job(task)
            task = self.steps.commit_task(task, outcome)
            if task and isinstance(outcome, CxrdError):
                self._worker.start()  # the error may have ended the worker process
        return 0

    def _find_complete_study(self, db: Connection) -> tuple[StudyRecord | None, float | None]:
        """Return the first pending study that is complete, or else None and the seconds until one will be."""
        delays_s = []
        for study in studies.iter_report_pending(db):
            remaining_s = self._completion_tracker.get_remaining_s(study.id)
            if not remaining_s:
                return study, None
            delays_s.append(remaining_s)
        return None, min(delays_s, default=None)

    def _run_job(self, task: Task) -> object:
        """Return the result of the task's job, or the CxrdError that it raised."""
        try:
            if isinstance(task.job, Path):
                return self._worker.analyse_film(task.job)
            if isinstance(task, AnalysisTask | PixelDigestTask):
                return self._worker.run_job(task.job)
            if isinstance(task, DraftTask):
                return self._worker.draft_impression(task.job)
            return self._worker.write_reports(task.job)
        except CxrdError as error:
            return error
