import pytest

from tests.daemon.pipeline.harness import PipelineHarness
from tests.support.corrections import collect_conclusions
from tests.support.in_process_service import make_scored_film


@pytest.fixture
def harness(database, clock):
    return PipelineHarness(database, clock)


@pytest.fixture
def film(service):
    """A positive film whose report the PACS has."""
    film = make_scored_film(1, 90)
    service.receive_objects(film)
    assert collect_conclusions(service) == ["positive"]
    return film
