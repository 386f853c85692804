"""Planning and committing the analysis of one instance, and recording the failure of any job that reads its file."""

import logging
from collections.abc import Callable, Sequence

from cxrd.pipeline.tasks import AnalysisTask, PixelDigestTask
from cxrd.storage.database import Database, corrected_ages, instances, pixel_digests, study_images
from cxrd.storage.database.instances import InstanceRecord, InstanceStatus
from cxrd.system.files import is_unchanged
from cxrd.worker.client import MAX_CRASHES, WorkerCrashError
from cxrd.worker.jobs import CorrectedAgeJob, PixelDigestJob
from cxrd_models.errors import CxrdError, DeviceError, FilmDeclinedError, FilmFailedError
from cxrd_models.results import Analysis

_log = logging.getLogger(__name__)

_TOO_OLD_REASON = "its study is older than max_study_age_days"


class InstanceStep:
    """`on_instance` is called with the ID of each instance that is scored, skipped or failed."""

    def __init__(self, database: Database, on_instance: Callable[[int], None]) -> None:
        self._database = database
        self._on_instance = on_instance

    def plan_analysis(self, instance: InstanceRecord, bundle_id: str) -> AnalysisTask | PixelDigestTask | None:
        if not self.verify_file(instance, bundle_id):
            return None
        directory = self._database.directory
        with self._database.transaction() as db:
            images_to_decode = tuple(pixel_digests.list_images_to_decode(db, instance.id))
            is_too_old = study_images.is_too_old(db, instance.id)
            corrected_age = corrected_ages.get_corrected_age(db, instance.id)
        if images_to_decode:
            paths = tuple(directory / image.path for image in images_to_decode)
            return PixelDigestTask(images_to_decode, PixelDigestJob(paths))
        if is_too_old:
            self._record_no_result(instance, bundle_id, InstanceStatus.SKIPPED, _TOO_OLD_REASON)
            return None
        path = directory / instance.path
        return AnalysisTask(
            instance, bundle_id, path if corrected_age is None else CorrectedAgeJob(path, corrected_age)
        )

    def commit_pixel_digests(self, task: PixelDigestTask, outcome: Sequence[str] | CxrdError) -> None:
        """After a crash the images count as different. The analysis that follows finds out which one caused it."""
        if isinstance(outcome, WorkerCrashError):
            outcome = [""] * len(task.instances)
        elif isinstance(outcome, CxrdError):
            raise outcome
        digests = {
            instance.id: digest if is_file_unchanged(instance) else ""
            for instance, digest in zip(task.instances, outcome, strict=True)
        }
        with self._database.transaction(durable=False) as db:
            pixel_digests.record_decoded_digests(db, digests)

    def commit_analysis(self, task: AnalysisTask, outcome: Analysis | CxrdError, attempt_count: int) -> None:
        if isinstance(outcome, CxrdError):
            self.record_error(task.instance, task.bundle_id, outcome, attempt_count)
        elif self.verify_file(task.instance, task.bundle_id):
            with self._database.transaction(durable=False) as db:
                if corrected_ages.get_corrected_age(db, task.instance.id) != task.corrected_age:
                    return  # the birth date changed during the job, so the instance stays queued
                instances.record_analysis(db, task.instance.id, outcome)
            _log.info("film %d scored", task.instance.id)
            self._on_instance(task.instance.id)

    def verify_file(self, instance: InstanceRecord, bundle_id: str) -> bool:
        """Return True if the instance's file is unchanged, and otherwise fail the instance.

        Call this before and after a job. The result of a file that was replaced could be another patient's.
        """
        if is_file_unchanged(instance):
            return True
        reason = "the file changed or vanished during the run; run again"
        self._record_no_result(instance, bundle_id, InstanceStatus.FAILED, reason)
        return False

    def record_error(self, instance: InstanceRecord, bundle_id: str, error: CxrdError, attempt_count: int) -> None:
        """Skip, fail or requeue the instance. Re-raise an error that is not the instance's fault."""
        if isinstance(error, FilmDeclinedError):
            self._record_no_result(instance, bundle_id, InstanceStatus.SKIPPED, str(error))
        elif isinstance(error, FilmFailedError):
            self._record_no_result(instance, bundle_id, InstanceStatus.FAILED, str(error))
        elif isinstance(error, WorkerCrashError):
            self._record_crashes(instance, bundle_id, error, attempt_count)
        else:
            if isinstance(error, DeviceError):
                with self._database.transaction(durable=False) as db:
                    instances.move_to_queue_end(db, instance.id)
            raise error

    def _record_crashes(
        self, instance: InstanceRecord, bundle_id: str, error: WorkerCrashError, attempt_count: int
    ) -> None:
        for _ in range(attempt_count):
            with self._database.transaction(durable=False) as db:
                crash_count = instances.requeue_after_crash(db, instance.id, str(error))
            _log.warning("the worker %s on film %d", error, instance.id)
            if crash_count >= MAX_CRASHES:
                reason = f"set aside after {crash_count} tries: the worker {error}"
                self._record_no_result(instance, bundle_id, InstanceStatus.FAILED, reason)
                return

    def _record_no_result(self, instance: InstanceRecord, bundle_id: str, status: InstanceStatus, reason: str) -> None:
        with self._database.transaction(durable=False) as db:
            instances.record_no_result(db, instance.id, status, reason, bundle_id)
        level = logging.WARNING if status is InstanceStatus.FAILED else logging.INFO
        _log.log(level, "film %d %s: %s", instance.id, status, reason)
        self._on_instance(instance.id)


def is_file_unchanged(instance: InstanceRecord) -> bool:
    """Check a file that is read in place. A spool file has no fingerprint, and never changes."""
    return instance.stat_fingerprint is None or is_unchanged(instance.path, instance.stat_fingerprint)
