"""Lossy copies under another patient, and films and SRs that are moved back."""

import os
import shutil
from itertools import count

import pytest

from cxrd.intake.directory.scanner import DirectoryScanner
from tests.daemon.pipeline.test_identity import OTHER_ID, OWN_ID, collect_patient_conclusions
from tests.support.corrections import OTHER_PATIENT, collect_reports, compress_lossily, copy_instance
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.in_process_service import make_scored_film
from tests.support.processes import query_database

FILM = make_chest_film(1, InstanceNumber=90)  # the decoder declines a tiny film
MOVED_FILM = copy_instance(FILM, **OTHER_PATIENT)
MOVED_BACK = [(OWN_ID, "positive"), (OTHER_ID, "withdrawn")]


class InputDirectory:
    """Each file is newer than the one written before it. `scan_files` ingests the files in name order."""

    def __init__(self, service, path):
        self.path = path
        self._service = service
        self._modification_times = count(1)

    def write_file(self, name, dataset):
        os.utime(save_dataset(dataset, self.path / name), (0, next(self._modification_times)))

    def scan_files(self):
        for entry in list(DirectoryScanner([str(self.path)]).scan_all()):
            self._service.ingestor.ingest_file(entry, self)
        self._service.ingestor.completion_tracker.close_session(self)
        self._service.run_until_idle()
        return sorted(collect_patient_conclusions(self._service))


@pytest.fixture
def directory(service, tmp_path):
    return InputDirectory(service, tmp_path / "in")


@pytest.fixture
def moved_directory(directory):
    """The file "b" has the film, and the file "c" has moved it to another patient."""
    for name, dataset in (("b", FILM), ("c", MOVED_FILM)):
        directory.write_file(name, dataset)
        conclusions = directory.scan_files()
    assert conclusions == [(OWN_ID, "withdrawn"), (OTHER_ID, "positive")]
    return directory


@pytest.mark.parametrize("name", ["a", "b", "c", "d"])
def test_identical_file_moves_film_back(moved_directory, name):
    moved_directory.write_file(name, FILM)

    assert moved_directory.scan_files() == MOVED_BACK


@pytest.mark.parametrize("change", ["mode", "rename", "copy"])
def test_files_that_were_not_sent_again_move_nothing(moved_directory, change):
    path = moved_directory.path
    if change == "mode":
        (path / "b").chmod(0o400)
    elif change == "rename":
        moved_directory.path = path.rename(path.with_name("renamed"))
    else:
        shutil.copy(path / "c", path / "d")
        shutil.copy(path / "b", path / "e")

    assert moved_directory.scan_files() == []


@pytest.mark.parametrize("names", ["ab", "ba", "abc", "acb", "bac", "bca", "cab", "cba"])
def test_newest_file_is_valid_among_those_found_together(directory, names):
    for name, dataset in zip(names, [FILM, MOVED_FILM, FILM], strict=False):
        directory.write_file(name, dataset)

    assert directory.scan_files() == [(OWN_ID if len(names) == 3 else OTHER_ID, "positive")]


@pytest.mark.parametrize("channel", ["network", "directory"])
def test_identical_sr_moves_findings_back(service, directory, channel):
    films = [make_scored_film(1), make_scored_film(2)]
    service.receive_objects(*films)
    sr = make_text_sr("Small left pleural effusion.", films[0])
    moved_sr = make_text_sr("Small left pleural effusion.", films[1], SOPInstanceUID=sr.SOPInstanceUID)

    for name, dataset in zip("abc", [sr, moved_sr, sr], strict=True):
        if channel == "network":
            service.receive_objects(dataset)
        else:
            directory.write_file(name, dataset)
            directory.scan_files()

    assert query_database(service.database.directory, "SELECT status FROM dictations") == [("USED",), ("EXCLUDED",)]


@pytest.mark.parametrize("has_new_uid", [False, True], ids=["same UID", "new UID"])
@pytest.mark.parametrize("is_first_lossy", [False, True], ids=["lossy second", "lossy first"])
def test_lossy_copy_moves_film_and_original_moves_it_back(service, has_new_uid, is_first_lossy):
    films = [FILM, MOVED_FILM]
    lossy_index = 0 if is_first_lossy else 1
    films[lossy_index] = compress_lossily(films[lossy_index], has_new_uid=has_new_uid)
    service.receive_objects(films[0])
    collect_reports(service)

    service.receive_objects(films[1])
    assert collect_patient_conclusions(service) == [(OWN_ID, "withdrawn"), (OTHER_ID, "positive")]

    service.receive_objects(films[0])
    assert sorted(collect_patient_conclusions(service)) == MOVED_BACK


def test_film_is_moved_back_before_lossy_copy_is_recognised(service):
    service.receive_objects(FILM, compress_lossily(MOVED_FILM), FILM)

    assert collect_patient_conclusions(service) == [(OWN_ID, "positive")]


def test_lossy_film_of_other_chest_under_reused_uid_withdraws_nothing(service):
    other_film = copy_instance(MOVED_FILM, PixelData=make_chest_pixels(2).tobytes())

    service.receive_objects(compress_lossily(FILM), compress_lossily(other_film))

    assert collect_patient_conclusions(service) == [(OWN_ID, "positive"), (OTHER_ID, "positive")]


@pytest.mark.parametrize(("attributes", "has_alert"), [({}, True), ({"StudyDate": "20200101"}, False)], ids=str)
def test_possible_copy_of_purged_film_raises_alert(service, attributes, has_alert):
    service.receive_objects(FILM)
    collect_reports(service)
    service.run_retention(31)

    service.receive_objects(compress_lossily(copy_instance(MOVED_FILM, **attributes)))

    assert collect_patient_conclusions(service) == [(OTHER_ID, "positive")]
    assert (service.get_summary().alert is not None) == has_alert
