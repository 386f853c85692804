"""The daemon's side of a worker process: sends jobs, enforces timeouts and restarts the process."""

import logging
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from cxrd.storage.database.studies import StoredReport
from cxrd.worker.jobs import DraftJob, ReportJob, WithdrawalJob
from cxrd.worker.process import WorkerProcess, WorkerRole
from cxrd_models.errors import CxrdError, DeviceError
from cxrd_models.results import Analysis, Provenance
from cxrd_models.stage_metrics import StageMetrics

MAX_CRASHES = 3  # worker crashes after which an instance or a study's dictation is marked as failed
_LOAD_TIMEOUT_S = 7200  # a TensorRT engine build takes minutes, but a GPU driver that spins would never finish
_LOAD_STALL_TIMEOUT_S = 15  # a native library can deadlock when it fails to allocate a thread
_POLL_INTERVAL_S = 0.25


class WorkerCrashError(CxrdError):
    """The worker died, timed out or raised an unexpected exception during a job. Only this counts against a film.

    The message continues "the worker ...", and is stored as part of the instance's reason.
    """


class WorkerStoppedError(DeviceError):
    """The worker was stopped on request, which does not count against the job."""

    def __init__(self, message: str = "the worker was stopped") -> None:
        super().__init__(message)


class WorkerClient:
    """Runs one job at a time in a worker process. Use it from one long-lived thread.

    `process` is a process that is already starting, or the role of the one to start. `start` replaces it after a crash.
    `on_progress` is called repeatedly while a job is within `timeout_s`, or while loading the bundle uses CPU time.
    `on_response` receives each job's result or error, and its stage metrics.
    """

    def __init__(
        self,
        process: WorkerProcess | WorkerRole,
        bundle_directory: Path,
        cache_directory: Path,
        timeout_s: float,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.on_response: Callable[[object, StageMetrics], None] = lambda response, metrics: None
        self._load_request = (bundle_directory.absolute(), cache_directory, logging.getLogger("cxrd").level)
        self._timeout_s = timeout_s
        self._on_progress = on_progress
        self._role = process if isinstance(process, WorkerRole) else process.role
        self._process = None if isinstance(process, WorkerRole) else process
        self._provenance: Provenance | None = None  # set while the process has the bundle loaded
        self._is_interrupted = False

    def start(self) -> Provenance:
        """Ensure that a process is running with the bundle loaded and self-tested. Returns at once if one is."""
        if self._process and self._provenance:
            if self._process.popen.poll() is None:
                return self._provenance
            self.close()
        self._process = self._process or WorkerProcess(self._role)
        try:
            self._provenance = cast(Provenance, self._send_request(self._load_request, _LOAD_TIMEOUT_S))
            return self._provenance
        except WorkerCrashError as error:
            raise DeviceError(
                f"the worker {error} while loading the bundle; check that there is enough memory"
            ) from None
        finally:
            if not self._provenance:
                self.close()

    def run_job(self, job: object) -> Any:
        """Return the job's result, or raise the CxrdError that it ended with."""
        return self._send_request(job, self._timeout_s)

    def analyse_film(self, film_path: Path) -> Analysis:
        return cast(Analysis, self.run_job(film_path))

    def draft_impression(self, job: DraftJob) -> Analysis:
        return cast(Analysis, self.run_job(job))

    def write_reports(self, job: ReportJob | WithdrawalJob) -> list[StoredReport]:
        return cast(list[StoredReport], self.run_job(job))

    def interrupt(self) -> None:
        """End the current job and all later ones with WorkerStoppedError. Safe in a signal handler."""
        self._is_interrupted = True
        if process := self._process:
            process.popen.kill()

    def close(self) -> None:
        process = self._process
        self._process = self._provenance = None
        if process:
            process.close()

    def _send_request(self, request: object, timeout_s: float) -> Any:
        process = self._process
        if process is None or self._is_interrupted:
            raise WorkerStoppedError
        active_at = time.monotonic()
        deadline = active_at + timeout_s
        try:
            process.pipe.send(request)
            while not process.pipe.poll(min(_POLL_INTERVAL_S, timeout_s)):
                if time.monotonic() >= deadline:
                    self.close()
                    raise WorkerCrashError(f"gave no answer in {timeout_s:g} s")
                if self._provenance or process.has_used_cpu():
                    self._on_progress()
                    active_at = time.monotonic()
                elif time.monotonic() - active_at >= _LOAD_STALL_TIMEOUT_S and process.is_sleeping():
                    self.close()
                    raise WorkerCrashError(f"made no progress for {_LOAD_STALL_TIMEOUT_S:g} s")
            response, metrics = process.pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise self._make_exit_error(process.popen.returncode) from None
        self.on_response(response, metrics)
        if isinstance(response, DeviceError):
            self.close()  # after one CUDA error, every later inference in the process fails
        if isinstance(response, CxrdError):
            raise response
        return response

    def _make_exit_error(self, return_code: int) -> CxrdError:
        if self._is_interrupted or return_code == -signal.SIGTERM:  # systemd signals every process of a unit
            return WorkerStoppedError()
        cause = signal.strsignal(-return_code) if return_code < 0 else f"exit {return_code}"
        return WorkerCrashError(f"died ({cause})")
