"""A thread-safe priority queue in front of a worker, for interactive requests."""

import heapq
import itertools
import logging
import threading
import time
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from cxrd.system.logs import format_error
from cxrd.system.loop import WakeupEvent, run_loop
from cxrd.worker.client import WorkerClient, WorkerCrashError, WorkerStoppedError
from cxrd_models.errors import CxrdError, DeviceError
from cxrd_models.results import Provenance

_log = logging.getLogger(__name__)

MAX_PENDING_JOBS = 16
_POLL_INTERVAL_S = 1  # also how often an idle worker is checked for having died


class QueueFullError(CxrdError):
    """`MAX_PENDING_JOBS` jobs are pending. The caller can retry."""


@dataclass(frozen=True, order=True)
class _PendingJob:
    """A heap entry. If `job` is None, `future` completes as soon as the worker has started."""

    priority_timestamp: float
    sequence_number: int
    job: object = field(compare=False, repr=False)
    future: Future[tuple[Any, Provenance]] = field(compare=False)


class WorkerRequestQueue:
    """Runs `worker` on a dedicated thread, because a worker process dies with the thread that started it.

    If `eager` is true, the process is kept running at all times. Otherwise the first job starts it.
    `startup_error` is the reason why the process cannot start, or None.
    """

    def __init__(self, name: str, worker: WorkerClient, *, eager: bool) -> None:
        self.startup_error: str | None = None
        self._name = name
        self._worker = worker
        self._is_eager = eager
        self._wakeup = WakeupEvent()
        self._lock = threading.Lock()
        self._sequence_numbers = itertools.count()
        self._pending_jobs: list[_PendingJob] = []
        self._thread = threading.Thread(target=self._run_thread, name=name, daemon=True)
        self._thread.start()

    def wait_until_ready(self, caller_wakeup: WakeupEvent) -> None:
        """Block until the worker has loaded the bundle.

        Raises the load error, or WorkerStoppedError if `caller_wakeup` is stopped first.
        """
        future = self._enqueue_job(None, priority_timestamp=0)
        while not wait([future], _POLL_INTERVAL_S).done:
            if caller_wakeup.is_stopped:
                raise WorkerStoppedError
        future.result()

    def submit_job(self, job: object, priority_delay_s: float = 0) -> tuple[Any, Provenance]:
        """Run `job`, and return its result with the provenance of the bundle that produced it.

        The job is ordered as if it had been submitted `priority_delay_s` seconds later.
        """
        if self.startup_error:
            raise DeviceError(self.startup_error)
        try:
            return self._enqueue_job(job, time.monotonic() + priority_delay_s).result()
        except WorkerCrashError as error:
            _log.warning("%s: the worker %s", self._name, error)
            raise DeviceError(f"the worker for {self._name} {error}, and is being restarted; try again") from None

    def close(self) -> None:
        self._wakeup.stop()
        self._worker.interrupt()
        self._thread.join()

    def _enqueue_job(self, job: object, priority_timestamp: float) -> Future[tuple[Any, Provenance]]:
        future: Future[tuple[Any, Provenance]] = Future()
        with self._lock:
            if len(self._pending_jobs) >= MAX_PENDING_JOBS or self._wakeup.is_stopped:
                raise QueueFullError(
                    f"the queue for {self._name} is full ({MAX_PENDING_JOBS} requests) or closed; try again in a moment"
                )
            pending = _PendingJob(priority_timestamp, next(self._sequence_numbers), job, future)
            heapq.heappush(self._pending_jobs, pending)
        self._wakeup.notify()
        return future

    def _run_thread(self) -> None:
        with closing(self._worker):
            run_loop(self._name, self._run_next_job, self._wakeup)
        self._fail_pending_jobs(DeviceError("cxrd is stopping; try again after it has restarted"))

    def _run_next_job(self) -> float | None:
        """Run at most one job, and return the seconds until the next call (a `Step`)."""
        if not (self._is_eager or self._pending_jobs or self.startup_error):
            return None
        provenance = self._start_worker()
        with self._lock:
            if not self._pending_jobs:
                return _POLL_INTERVAL_S
            pending = heapq.heappop(self._pending_jobs)
        try:
            result = None if pending.job is None else self._worker.run_job(pending.job)
            pending.future.set_result((result, provenance))
        except Exception as error:
            pending.future.set_exception(error)
        return 0

    def _start_worker(self) -> Provenance:
        try:
            provenance = self._worker.start()
        except Exception as error:
            self.startup_error = f"{self._name} cannot be made: {format_error(error)}"
            self._fail_pending_jobs(error if isinstance(error, CxrdError) else DeviceError(self.startup_error))
            raise
        self.startup_error = None
        return provenance

    def _fail_pending_jobs(self, error: CxrdError) -> None:
        with self._lock:
            pending_jobs, self._pending_jobs = self._pending_jobs, []
        for pending in pending_jobs:
            pending.future.set_exception(error)
