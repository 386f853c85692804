import pytest

from tests.support.console_client import ConsoleClient


@pytest.fixture
def console(service):
    return ConsoleClient(service.config, service.database)


@pytest.fixture
def browser_errors():
    """A page's console messages, exceptions and dialogs. A test must remove those that it expects."""
    errors = []
    yield errors
    assert errors == []
