import shutil
from contextlib import ExitStack, closing

import pytest

from cxrd.storage.database import open_database_exclusive
from cxrd_models.bundle.reader import Bundle
from cxrd_models.bundle.writer import write_manifest
from tests.support.dicom_peers import Pacs
from tests.support.images import make_chest_film, save_dataset
from tests.support.processes import Command, Daemon


class FakeClock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def database(tmp_path, cleanup):
    return cleanup.enter_context(open_database_exclusive(tmp_path / "state"))


@pytest.fixture
def start_pacs(cleanup):
    return lambda **options: cleanup.enter_context(closing(Pacs(**options)))


@pytest.fixture
def pacs(start_pacs):
    return start_pacs()


@pytest.fixture
def start_daemon(tmp_path, tiny_bundle, cleanup):
    """Return a function that starts `cxrd serve`. All calls in one test use the same state directory."""

    def start_process(bundle=tiny_bundle, **settings):
        daemon = Daemon(tmp_path, bundle, **settings)
        cleanup.callback(daemon.kill)
        return daemon

    return start_process


@pytest.fixture
def start_batch(tmp_path, tiny_bundle, cleanup):
    def start_process(*arguments, bundle=tiny_bundle, out="out", **options):
        command = Command(tmp_path, "batch", *arguments, "--bundle", bundle, "--out", out, **options)
        cleanup.callback(command.kill)
        return command

    return start_process


@pytest.fixture(scope="session")
def other_bundle(tiny_bundle, tmp_path_factory):
    """A copy of `tiny_bundle` with another bundle ID."""
    bundle_directory = shutil.copytree(tiny_bundle, tmp_path_factory.mktemp("other") / "bundle")
    write_manifest(bundle_directory, Bundle(bundle_directory).manifest.model_copy(update={"name": "other"}))
    return bundle_directory


@pytest.fixture(scope="session")
def scores_by_seed(tiny_bundle, tmp_path_factory):
    """The score of `make_chest_film(seed)` for three seeds, lowest first."""
    from cxrd_models.analysis import Analyzer

    analyzer, path = Analyzer(tiny_bundle), tmp_path_factory.mktemp("scores") / "film.dcm"
    scores = {
        seed: analyzer.analyse(save_dataset(make_chest_film(seed), path)).primary_score.value for seed in range(3)
    }
    assert len(set(scores.values())) == 3
    return dict(sorted(scores.items(), key=lambda item: item[1]))


@pytest.fixture
def study_films(scores_by_seed):
    """Three films of one study, lowest score first."""
    first_film = make_chest_film()
    identifiers = {keyword: first_film.get(keyword) for keyword in ("PatientID", "PatientName", "StudyInstanceUID")}
    return [make_chest_film(seed, AccessionNumber="ACC000000", **identifiers) for seed in scores_by_seed]


@pytest.fixture
def service(database):
    from tests.support.in_process_service import InProcessService

    return InProcessService(database)
