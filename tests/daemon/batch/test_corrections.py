"""Rejection notes and moved films among a batch's inputs, with both executors."""

import shutil

import pytest
from pydicom import dcmread
from pydicom.uid import BasicTextSRStorage, RLELossless

from cxrd.batch import runner
from cxrd.batch.ray import tasks
from cxrd.batch.ray.executor import RayExecutor
from cxrd_models.environment import THREAD_LIMIT_VARIABLE
from tests.daemon.batch.test_ray_executor import FakeCluster
from tests.support.batch import get_statuses
from tests.support.corrections import (
    OTHER_PATIENT,
    classify_report,
    compress_lossily,
    copy_instance,
    make_rejection_note,
)
from tests.support.images import make_chest_film, save_dataset

pytestmark = pytest.mark.slow


@pytest.fixture(params=["local", "ray"])
def batch(request, batch, monkeypatch, tiny_bundle):
    if request.param == "ray":
        monkeypatch.setenv(THREAD_LIMIT_VARIABLE, "1")  # the actor sets it, and this restores it
        monkeypatch.setattr(tasks, "WorkerClient", runner.WorkerClient)
        cluster = FakeCluster(tiny_bundle, after_draft=lambda: None)
        monkeypatch.setattr(runner, "_create_executor", lambda *_: RayExecutor(cluster))
    return batch


def list_withdrawn_states(tmp_path, patient_id):
    """List, for each revision of the patient's study in the output directory, whether it is a withdrawal."""
    reports = [dcmread(path) for path in tmp_path.glob("out/reports/*.dcm")]
    texts = [report for report in reports if (report.SOPClassUID, report.PatientID) == (BasicTextSRStorage, patient_id)]
    return [classify_report(text) == "withdrawn" for text in sorted(texts, key=lambda text: text.InstanceNumber)]


def test_note_withdraws_film_while_it_is_among_inputs(batch, tmp_path):
    film = make_chest_film()
    save_dataset(film, tmp_path / "in/film")
    batch.run("in")
    note_path = save_dataset(make_rejection_note(film), tmp_path / "in/note")

    for _ in range(2):
        results = batch.run("in")
        assert get_statuses(results) == {"in/film": "skipped", "in/note": "skipped"}
        assert "rejected for patient safety" in results["in/film"]["reason"]
        assert list_withdrawn_states(tmp_path, film.PatientID) == [False, True]

    note_path.unlink()
    assert get_statuses(batch.run("in")) == {"in/film": "scored"}
    assert list_withdrawn_states(tmp_path, film.PatientID) == [False, True, False]


@pytest.mark.parametrize("is_lossy", [False, True], ids=["lossless", "lossy"])
def test_transcoded_copy_under_other_patient_withdraws_film(batch, tmp_path, is_lossy):
    film = make_chest_film()
    save_dataset(film, tmp_path / "in/second")
    batch.run("in")
    copy = copy_instance(film, **OTHER_PATIENT)
    if is_lossy:
        copy = compress_lossily(copy)
    else:
        copy.compress(RLELossless, generate_instance_uid=False)
    save_dataset(copy, tmp_path / "in/first")

    results = batch.run("in")

    assert get_statuses(results) == {"in/first": "scored", "in/second": "skipped"}
    assert list_withdrawn_states(tmp_path, film.PatientID) == [False, True]
    assert list_withdrawn_states(tmp_path, copy.PatientID) == [False]


def test_identical_file_moves_film_back_and_copied_inputs_do_not(batch, tmp_path):
    film = make_chest_film()
    for name, dataset in {"in/b": film, "in/c": copy_instance(film, **OTHER_PATIENT), "in/a": film}.items():
        save_dataset(dataset, tmp_path / name)
        results = batch.run("in")

    assert get_statuses(results) == {"in/a": "scored", "in/b": "scored", "in/c": "skipped"}
    shutil.copytree(tmp_path / "in", tmp_path / "copy", copy_function=shutil.copy)
    assert get_statuses(batch.run("copy")) == {"copy/a": "scored", "copy/b": "scored", "copy/c": "skipped"}
    assert list_withdrawn_states(tmp_path, film.PatientID) == [False, True, False]
    assert list_withdrawn_states(tmp_path, OTHER_PATIENT["PatientID"]) == [False, True]


def test_companion_is_scored_but_not_cited(batch, tmp_path, study_films):
    original, _, companion = study_films
    companion.ImageType = ["DERIVED", "SECONDARY"]
    save_dataset(original, tmp_path / "in/original")
    save_dataset(companion, tmp_path / "in/companion")

    result = batch.run("in")["in/companion"]

    assert "does not count" in result["notes"][-1]
    assert companion.SOPInstanceUID not in str(dcmread(tmp_path / "out" / result["reports"][0]))
