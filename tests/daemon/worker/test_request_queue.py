"""The order and the limit of WorkerRequestQueue, with a fake worker."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cxrd.worker.request_queue import MAX_PENDING_JOBS, QueueFullError, WorkerRequestQueue
from cxrd_models.errors import DeviceError
from tests.support.processes import TIMEOUT_S, wait_until


class FakeWorker:
    """Returns each job as its own result, once `may_finish` is set."""

    def __init__(self):
        self.started_jobs = []
        self.may_finish = threading.Event()
        self.is_broken = False

    def start(self):
        if self.is_broken:
            raise DeviceError("the device is broken")

    def run_job(self, job):
        self.started_jobs.append(job)
        assert self.may_finish.wait(TIMEOUT_S)
        return job

    def close(self):
        self.may_finish.set()

    interrupt = close


def test_queue_runs_delayed_job_last_and_rejects_jobs_when_full():
    worker = FakeWorker()
    delay_s_by_job = {"long": 600} | {f"short {index}": 0 for index in range(MAX_PENDING_JOBS - 1)}
    queue = WorkerRequestQueue("drafts", worker, eager=False)
    with ThreadPoolExecutor(MAX_PENDING_JOBS + 1) as executor, closing(queue):
        executor.submit(queue.submit_job, "first")
        wait_until(lambda: worker.started_jobs)
        responses = executor.map(queue.submit_job, delay_s_by_job, delay_s_by_job.values())
        wait_until(lambda: len(queue._pending_jobs) == MAX_PENDING_JOBS)
        with pytest.raises(QueueFullError):
            queue.submit_job("one too many")

        worker.may_finish.set()
        assert [result for result, _ in responses] == list(delay_s_by_job)
    assert worker.started_jobs[0] == "first"
    assert worker.started_jobs[-1] == "long"


@pytest.mark.slow
def test_queue_reports_startup_error_until_worker_starts():
    worker = FakeWorker()
    worker.is_broken = True
    worker.may_finish.set()
    with closing(WorkerRequestQueue("drafts", worker, eager=False)) as queue:
        with pytest.raises(DeviceError, match="the device is broken"):
            queue.submit_job("job")
        assert queue.startup_error == "drafts cannot be made: the device is broken"

        worker.is_broken = False
        wait_until(lambda: queue.startup_error is None)
        result, _ = queue.submit_job("job")
        assert result == "job"
