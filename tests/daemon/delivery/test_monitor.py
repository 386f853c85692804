"""The connection check of an idle destination, and the health page that shows it."""

import os

import pytest

from cxrd.config import DirectoryDestination
from cxrd.delivery import OutboxDispatcher, monitor
from cxrd.delivery.monitor import DestinationMonitor, check_destinations
from cxrd.delivery.transport import Transport
from cxrd.storage.database import outbox
from cxrd.storage.database.audit_log import Actor
from tests.support.dicom_peers import build_destination, find_free_port
from tests.support.in_process_service import make_scored_film
from tests.support.processes import wait_until
from tests.support.web import HTTP_SETTINGS, create_daemon_client


@pytest.fixture
def port():
    return find_free_port()


@pytest.fixture
def destination_monitor(service, clock, port, monkeypatch):
    monkeypatch.setattr(monitor, "_RESULT_TIMEOUT_S", 0)
    destination = service.config.destinations[0].model_copy(update={"port": port})
    dispatcher = OutboxDispatcher(service.database, destination, "CXRD", clock)
    return DestinationMonitor(dispatcher, destination, service.config, clock)


def run_until_idle(destination_monitor):
    """Return the delay that the monitor asks for."""
    while not (delay_s := destination_monitor.run_step()):
        pass
    return delay_s


def test_idle_destination_is_checked_periodically_and_sooner_after_failure(
    destination_monitor, clock, start_pacs, port
):
    assert run_until_idle(destination_monitor) == 300
    clock.now += 300
    assert run_until_idle(destination_monitor) == 30
    assert "connection refused" in destination_monitor.get_error()

    pacs = start_pacs(port=port)
    clock.now += 30

    assert run_until_idle(destination_monitor) == 300
    assert destination_monitor.get_error() is None
    assert pacs.attempts == []


def test_requested_checks_are_rate_limited(destination_monitor, clock, monkeypatch):
    check_times = []
    monkeypatch.setattr(Transport, "check_availability", lambda *_: check_times.append(clock.now) or [])
    unanswered_names = []
    for clock.now in (1000, 1009, 1010):
        unanswered_names.append(check_destinations([destination_monitor]))
        run_until_idle(destination_monitor)

    assert check_times == [1000, 1010]
    assert unanswered_names == [["pacs"], [], ["pacs"]]


def test_idle_directory_is_checked_without_creating_file(service, clock, tmp_path):
    directory = tmp_path / "import"
    destination = DirectoryDestination(name="share", kind="folder", path=directory)
    dispatcher = OutboxDispatcher(service.database, destination, "CXRD", clock)
    directory_monitor = DestinationMonitor(dispatcher, destination, service.config, clock)
    clock.now += 300
    run_until_idle(directory_monitor)
    assert "create the directory" in directory_monitor.get_error()

    directory.mkdir()
    os.utime(directory, (0, 0))
    clock.now += 30
    run_until_idle(directory_monitor)

    assert directory_monitor.get_error() is None
    assert directory.stat().st_mtime == 0


def test_error_remains_after_undeliverable_reports_are_dismissed(destination_monitor, service):
    service.receive_objects(make_scored_film())
    run_until_idle(destination_monitor)
    with service.database.transaction() as db:
        (report,) = outbox.list_undelivered(db)
        outbox.dismiss_report(db, report, Actor("admin"))

    run_until_idle(destination_monitor)

    assert "connection refused" in destination_monitor.get_error()


def test_health_page_names_idle_destination_that_is_down(start_daemon, port):
    def get_answered_page():
        page = client.get("/console/health").text
        assert "Nothing needs attention" not in page
        return "has not answered" not in page and page

    daemon = start_daemon(destinations=[build_destination(port)], http=HTTP_SETTINGS)
    with create_daemon_client(daemon) as client:
        page = wait_until(get_answered_page)
        assert client.get("/healthz").json()["status"] == "degraded"

    assert "destination pacs" in page
    assert "connection refused" in page
