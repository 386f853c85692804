"""RayExecutor's rounds, with a fake cluster that runs the actor's code in the test's process."""

from functools import partial

import pytest
from pydicom import dcmread

from cxrd.batch import runner
from cxrd.batch.ray import tasks
from cxrd.batch.ray.executor import RayExecutor
from cxrd.worker.jobs import DraftJob
from cxrd_models.bundle.reader import Bundle
from cxrd_models.environment import THREAD_LIMIT_VARIABLE
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset


class FakeCluster:
    """Calls `after_draft` once the driver has committed a draft, and so has planned its report job."""

    def __init__(self, bundle_directory, after_draft):
        self.provenance = Bundle(bundle_directory).provenance
        config = tasks.NodeConfig("", bundle_directory, self.provenance.bundle_id, cpus_per_actor=1, film_timeout_s=120)
        self._actor = tasks.AnalysisActor(config)
        self._after_draft = after_draft

    def connect(self):
        pass

    def close(self):
        pass

    def parse_files(self, file_entries):
        return (None for _ in file_entries)

    def run_jobs(self, remote_jobs):
        for index, remote_job in enumerate(remote_jobs):
            yield index, self._actor._run_remote_job(remote_job)
            if isinstance(remote_job.job, DraftJob):
                self._after_draft()


@pytest.mark.slow
def test_report_omits_film_that_is_replaced_between_rounds(batch, monkeypatch, tmp_path, tiny_bundle, study_films):
    low_film, _, high_film = study_films
    low_path = save_dataset(low_film, tmp_path / "in/low")
    save_dataset(high_film, tmp_path / "in/high")
    save_dataset(make_text_sr("Small left pleural effusion.", high_film), tmp_path / "in/sr")
    monkeypatch.setenv(THREAD_LIMIT_VARIABLE, "1")  # the actor sets it, and this restores it
    monkeypatch.setattr(tasks, "WorkerClient", runner.WorkerClient)
    other_patient_film = make_chest_film(7)
    cluster = FakeCluster(tiny_bundle, after_draft=partial(save_dataset, other_patient_film, low_path))
    monkeypatch.setattr(runner, "_create_executor", lambda *_: RayExecutor(cluster))

    result = batch.run("in")["in/high"]

    assert (result["status"], result["reason"]) == ("scored", None)
    report_text = str(dcmread(tmp_path / "out" / result["reports"][0]))
    assert high_film.SOPInstanceUID in report_text
    assert low_film.SOPInstanceUID not in report_text
    assert other_patient_film.SOPInstanceUID not in report_text
