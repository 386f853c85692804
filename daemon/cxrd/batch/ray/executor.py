"""Runs a batch on a Ray cluster. The database and the pipeline's decisions stay on the driver.

Work proceeds in rounds. The driver plans a task for each queued instance and each study with a pending report, the
cluster runs all their jobs, and the driver commits each outcome as it arrives. A commit can return a follow-up task,
such as the report after a draft, which runs in the next round.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from cxrd.batch.context import BatchContext
from cxrd.batch.ray.tasks import InputMismatchError, RemoteJob, is_readable_and_unchanged
from cxrd.intake.directory.scanner import FileEntry
from cxrd.intake.ingest import InPlaceIngestor, ParsedFile
from cxrd.pipeline.routing import Router
from cxrd.pipeline.steps import PipelineSteps
from cxrd.pipeline.tasks import AnalysisTask, NotAnalysedTask, PixelDigestTask, ReportTask, Task
from cxrd.storage.database import Database, instances, studies
from cxrd.storage.database.instances import InstanceRecord
from cxrd.system.files import is_unchanged
from cxrd.worker.client import MAX_CRASHES
from cxrd_models.results import Provenance

if TYPE_CHECKING:  # importing it loads Ray and sets Ray's environment variables
    from cxrd.batch.ray.cluster import ClusterClient

# Files, instances or studies per round. It bounds the driver's memory, but the actors reload the bundle in each round.
_ROUND_SIZE = 20_000


class RayExecutor:
    """An `Executor` that calls the pipeline's steps, and runs their jobs on `cluster`."""

    def __init__(self, cluster: "ClusterClient") -> None:
        self._cluster = cluster

    def start(self) -> Provenance:
        self._cluster.connect()
        return self._cluster.provenance

    def run(self, context: BatchContext) -> None:
        file_entries = context.list_input_files()
        context.ingest_files(file_entries, self._parse_files(file_entries, context.ingestor))
        steps = PipelineSteps(
            context.database,
            Router(),
            on_instance=context.results.update_instance,
            on_study=context.results.update_study,
            on_dictation=context.results.update_dictation,
        )
        follow_up_tasks: list[Task] = []
        while True:
            steps.match_dictations()
            study_ids, queued_instances = _list_due_work(context.database, follow_up_tasks)
            if not (study_ids or queued_instances or follow_up_tasks):
                return
            tasks = [*follow_up_tasks, *self._create_tasks(context, steps, study_ids, queued_instances)]
            follow_up_tasks = self._run_tasks(context, steps, tasks)

    def interrupt(self) -> None:
        """Does nothing, because every wait in `ClusterClient` ends when the run's wakeup event is stopped."""

    def close(self) -> None:
        self._cluster.close()

    def _parse_files(self, file_entries: Sequence[FileEntry], ingestor: InPlaceIngestor) -> Iterator[ParsedFile | None]:
        """Yield an item for each file, in order, so that instances get the same IDs as in a local run.

        The item is None for a file that is already known, or that the driver must parse itself.
        """
        for start in range(0, len(file_entries), _ROUND_SIZE):
            round_entries = file_entries[start : start + _ROUND_SIZE]
            known_entries = {entry for entry in round_entries if ingestor.is_known_file(entry)}
            outcomes = self._cluster.parse_files([entry for entry in round_entries if entry not in known_entries])
            for entry in round_entries:
                outcome = None if entry in known_entries else next(outcomes)
                if not isinstance(outcome, InputMismatchError):
                    yield outcome
                elif is_readable_and_unchanged(entry.resolved_path, entry.stat_fingerprint):
                    raise outcome  # the file is intact, so the node is at fault
                else:
                    yield None
            next(outcomes, None)  # runs the iterator to its end, which lets Ray Data finish

    def _create_tasks(
        self,
        context: BatchContext,
        steps: PipelineSteps,
        study_ids: Sequence[int],
        queued_instances: Sequence[InstanceRecord],
    ) -> list[Task]:
        provenance = self._cluster.provenance
        tasks = [
            steps.plan_study(study_id, provenance)
            for study_id in context.track_progress(study_ids, len(study_ids), "Planning")
        ]
        tasks += [
            steps.plan_instance(instance, provenance)
            for instance in context.track_progress(queued_instances, len(queued_instances), "Planning")
        ]
        return [task for task in tasks if task is not None]

    def _run_tasks(self, context: BatchContext, steps: PipelineSteps, tasks: Sequence[Task]) -> list[Task]:
        """Run the tasks' jobs on the cluster, commit their outcomes, and return the follow-up tasks."""
        remote_jobs = [_create_remote_job(task, context.database.directory) for task in tasks]
        description = "Analysing" if any(task.study_id is None for task in tasks) else "Reporting"
        follow_up_tasks = []
        for index, outcome in context.track_progress(self._cluster.run_jobs(remote_jobs), len(tasks), description):
            if isinstance(outcome, InputMismatchError):
                if _has_intact_inputs(remote_jobs[index]):
                    raise outcome  # the node is at fault
                continue  # an input has changed, which planning detects in the next round
            # The actor has already retried a job that crashed its worker.
            if follow_up_task := steps.commit_task(tasks[index], outcome, attempt_count=MAX_CRASHES):
                follow_up_tasks.append(follow_up_task)
        return follow_up_tasks


def _list_due_work(database: Database, active_tasks: Sequence[Task]) -> tuple[list[int], list[InstanceRecord]]:
    """Return the IDs of the studies that need a report and have no task in `active_tasks`, and the queued instances."""
    active_study_ids = {task.study_id for task in active_tasks}
    with database.transaction() as db:
        study_ids = (study.id for study in studies.iter_report_pending(db) if study.id not in active_study_ids)
        return list(islice(study_ids, _ROUND_SIZE)), list(instances.list_queued_instances(db, _ROUND_SIZE))


def _create_remote_job(task: Task, database_directory: Path) -> RemoteJob:
    """Pair the job with the fingerprint that each of its files had at ingestion.

    A current fingerprint would hide a file that was replaced after planning, which may be a whole round earlier.
    """
    input_instances: list[InstanceRecord] = []
    if isinstance(task, ReportTask):
        scored_instances = (scored.instance for scored in task.snapshot.scored_instances)
        job_paths = {task.job.film_path, *task.job.other_film_paths}
        input_instances = [instance for instance in scored_instances if database_directory / instance.path in job_paths]
    elif isinstance(task, PixelDigestTask):
        input_instances = list(task.instances[:1])  # the commit checks the others, whose change is not this one's fault
    elif isinstance(task, AnalysisTask | NotAnalysedTask):
        input_instances = [task.instance]
    fingerprint_by_path = {
        database_directory / instance.path: instance.stat_fingerprint
        for instance in input_instances
        if instance.stat_fingerprint is not None
    }
    return RemoteJob(task.job, fingerprint_by_path)


def _has_intact_inputs(remote_job: RemoteJob) -> bool:
    return all(is_unchanged(path, fingerprint) for path, fingerprint in remote_job.fingerprint_by_path.items())
