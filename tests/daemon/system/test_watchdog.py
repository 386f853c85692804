"""What a real `cxrd serve` sends to a fake systemd while it starts, runs and hangs."""

import fcntl
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from cxrd.worker import client
from cxrd.worker.process import WorkerProcess
from cxrd_models.errors import DeviceError
from tests.support.dicom_peers import build_destination, find_free_port, open_association, send_instances
from tests.support.images import make_chest_film
from tests.support.processes import HANG_ATTRIBUTES, Daemon, has_exited, query_database, wait_until
from tests.support.systemd import FakeSystemd, read_unit_settings

pytestmark = pytest.mark.slow

PING, EXTEND = "WATCHDOG", "EXTEND_TIMEOUT_USEC"
MAIN_PROCESS_WRAPPER = ["sh", "-c", 'WATCHDOG_PID=$$ exec "$@"', "sh"]


@contextmanager
def pause_component(daemon_directory, component):
    """Make a component of the daemon hang: see tests/support/hangs."""
    with (daemon_directory / f"{component}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


@pytest.fixture
def systemd(cleanup):
    return cleanup.enter_context(closing(FakeSystemd()))


@pytest.fixture
def start_unit(start_daemon, systemd):
    """Return a function that starts `cxrd serve` with the variables that systemd would set."""

    def start_process(environment=None, faults="hangs", **options):
        environment = systemd.environment | (environment or {})
        return start_daemon(environment=environment, faults=faults, wrapper=MAIN_PROCESS_WRAPPER, **options)

    return start_process


@pytest.fixture(scope="module")
def shared_unit(tmp_path_factory, tiny_bundle):
    """A ready daemon and its FakeSystemd, for the tests that leave the daemon healthy."""
    with closing(FakeSystemd()) as systemd:
        options = {"environment": systemd.environment, "faults": "hangs", "wrapper": MAIN_PROCESS_WRAPPER}
        daemon = Daemon(tmp_path_factory.mktemp("unit"), tiny_bundle, **options)
        try:
            systemd.wait_for_field("READY")
            yield daemon, systemd
        finally:
            daemon.kill()


def test_only_daemon_process_reports_ready_pings_and_stopping(start_unit, systemd, tmp_path):
    daemon = start_unit({"CACHE_DIRECTORY": f"{tmp_path}/cache:/another"})
    assert f"listening on 127.0.0.1:{daemon.port}" in systemd.wait_for_field("READY")["STATUS"]
    with open_association(daemon.port) as association:
        assert association.send_c_echo().Status == 0
    systemd.assert_field_repeats(PING)
    assert [name for name in daemon.worker.environ() if name.startswith(("NOTIFY_", "WATCHDOG_"))] == []
    assert daemon.wait_for_log("building engines in (.*)") == [f"{tmp_path}/cache"]
    assert daemon.stop() == 0
    assert systemd.wait_for_field("STOPPING") == {"STOPPING": "1", "STATUS": "stopping"}
    assert systemd.sender_pids == {daemon.process.pid}


def test_start_is_extended_during_engine_build_but_not_during_hang(start_unit, systemd, tmp_path):
    (tmp_path / "slow-build").touch()
    with pause_component(tmp_path, "encoder"):
        daemon = start_unit()
        daemon.wait_for_log("encoder is blocked")
        systemd.assert_field_stops(EXTEND)
    assert daemon.wait_for_log("building engines in (.*)") == [f"{daemon.state_directory}/cache"]
    systemd.assert_field_repeats(EXTEND)
    assert {field for message in systemd.messages for field in message} == {"STATUS", EXTEND}
    (tmp_path / "slow-build").unlink()
    systemd.wait_for_field("READY")


def test_stop_signal_ends_start_while_drafting_worker_hangs(start_unit, systemd, tmp_path):
    with pause_component(tmp_path, "generator"):
        daemon = start_unit(http={"port": 0})
        daemon.wait_for_log("generator is blocked")
        daemon.wait_for_log("The image encoder runs")
        systemd.assert_field_stops(EXTEND)
        assert daemon.stop() == 0
    systemd.drain_messages()
    assert not any("READY" in message for message in systemd.messages)


def test_failed_start_never_reports_ready(start_unit, systemd, tiny_bundle, tmp_path):
    incomplete_bundle = tmp_path / "incomplete"
    incomplete_bundle.mkdir()
    (incomplete_bundle / "manifest.json").write_bytes((tiny_bundle / "manifest.json").read_bytes())
    assert start_unit(bundle=incomplete_bundle).wait() == 1
    assert {field for message in systemd.drain_messages() for field in message} == {"STATUS", EXTEND}


def test_pings_continue_during_pacs_outage_device_error_and_slow_film(start_unit, systemd, cleanup):
    silent_port = cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    destinations = [
        build_destination(find_free_port(), "down"),
        build_destination(silent_port, "silent", timeout_s=600),
    ]
    daemon = start_unit(faults="faults", destinations=destinations, film_timeout_s=600)
    ready_status = systemd.wait_for_field("READY")["STATUS"]

    daemon.device_fault_path.touch()
    send_instances(daemon.port, make_chest_film(1))
    assert systemd.wait_for_field("STATUS")["STATUS"] == "not analysing: the device is broken"
    systemd.assert_field_repeats(PING)
    daemon.device_fault_path.unlink()
    assert systemd.wait_for_field("STATUS")["STATUS"] == ready_status

    daemon.wait_for_log("destination down: .* trying again")
    send_instances(daemon.port, make_chest_film(2, **HANG_ATTRIBUTES))
    daemon.wait_for_log("the worker hangs")
    systemd.assert_field_repeats(PING)


@pytest.mark.parametrize("component", ["listener", "analysis", "database"])
def test_pings_stop_while_component_hangs_and_resume_afterwards(shared_unit, component):
    daemon, systemd = shared_unit
    systemd.drain_messages()
    systemd.wait_for_field(PING)
    with ThreadPoolExecutor() as modality, pause_component(daemon.state_directory.parent, component):
        statuses = modality.submit(send_instances, daemon.port, make_chest_film())
        daemon.wait_for_log(f"{component} is blocked")
        systemd.assert_field_stops(PING)
        if component == "listener":
            daemon.wait_for_log("ERROR the listener has stopped")
    assert statuses.result() == [0]
    systemd.wait_for_field(PING)


def test_pings_continue_while_replacement_worker_builds_but_not_while_it_hangs(shared_unit, cleanup):
    daemon, systemd = shared_unit
    daemon_directory = daemon.state_directory.parent
    (daemon_directory / "slow-build").touch()
    cleanup.callback((daemon_directory / "slow-build").unlink)
    with pause_component(daemon_directory, "encoder"):
        daemon.worker.kill()
        daemon.wait_for_log("encoder is blocked")
        systemd.assert_field_stops(PING)
    daemon.wait_for_log("building engines", 2)
    systemd.assert_field_repeats(PING)


def test_pings_stop_when_daemon_has_no_free_descriptor(shared_unit):
    daemon, systemd = shared_unit
    systemd.drain_messages()
    systemd.wait_for_field(PING)
    soft_limit, hard_limit = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, hard_limit))
    try:
        daemon.wait_for_log("cannot notify the service manager: Too many open files")
        systemd.assert_field_stops(PING)
    finally:
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def test_watchdog_signal_logs_stacks_without_patient_data_and_leaves_film_queued(start_unit):
    assignments = read_unit_settings("cxrd.service")["Environment"]
    variables = dict(assignment.split("=") for assignment in assignments if assignment.startswith("PYTHON"))
    daemon = start_unit(variables, faults="faults", film_timeout_s=600)
    film = make_chest_film(**HANG_ATTRIBUTES)
    send_instances(daemon.port, film)
    daemon.wait_for_log("the worker hangs")
    worker = daemon.worker
    resource.prlimit(daemon.process.pid, resource.RLIMIT_CORE, (0, 0))

    daemon.process.send_signal(signal.SIGABRT)
    assert daemon.wait() == -signal.SIGABRT
    wait_until(lambda: has_exited(worker))
    assert 'pipeline/runner.py", line' in daemon.log
    assert film.PatientID not in daemon.log
    assert query_database(daemon.state_directory, "SELECT status, crash_count FROM instances") == [("queued", 0)]


def test_worker_load_times_out_even_if_busy(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_LOAD_TIMEOUT_S", 0.001)
    with closing(WorkerProcess()) as process, pytest.raises(DeviceError, match=r"0\.001 s while loading"):
        client.WorkerClient(process, tiny_bundle, tmp_path, 600).start()
