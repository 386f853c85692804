"""HL7 in and out of a real daemon process, and the HL7 checks of `cxrd doctor`."""

import socket
import subprocess
import sys
from contextlib import closing
from functools import partial

import hl7
import pytest

from cxrd.config import Config
from cxrd.doctor.check import run_check
from cxrd.doctor.destinations import check_destination
from cxrd.doctor.network import check_hl7_listener
from tests.support.dicom_peers import find_free_port, send_instances
from tests.support.hl7 import (
    FakeRis,
    build_frame,
    build_obx,
    build_oru_message,
    connect_mllp,
    exchange_message,
    get_observation_fields,
)
from tests.support.images import make_chest_film
from tests.support.processes import query_database


def get_hl7_port(daemon):
    return int(daemon.wait_for_log(r"HL7 is served on \S+:(\d+)")[0])


@pytest.mark.slow
def test_acknowledged_findings_survive_kill_and_are_returned_as_draft(start_daemon, cleanup, tmp_path):
    ris = cleanup.enter_context(closing(FakeRis()))
    settings = {"hl7": {"port": 0}, "destinations": [ris.get_destination_settings()]}
    killed_daemon = start_daemon(**settings)
    with connect_mllp(get_hl7_port(killed_daemon)) as connection:
        ack = exchange_message(connection, build_oru_message(build_obx("Small left pleural effusion.")))
        assert ack["MSA.1"] == "AA"
        killed_daemon.kill()

    daemon = start_daemon(**settings)
    assert send_instances(daemon.port, make_chest_film(1)) == [0]
    (first_oru,) = ris.wait_for_messages(1)
    assert "left pleural effusion" in get_observation_fields(first_oru)["IMPRESSION"]

    # python-hl7's command-line client sends cxrd's own ORU back, and then new findings.
    new_findings = build_oru_message(build_obx("Large right~pneumothorax."))
    (tmp_path / "feed").write_bytes(build_frame(ris.raw_messages[0]) + build_frame(new_findings))
    command = [sys.executable, "-m", "hl7.client", "--file", "feed", "--port", str(get_hl7_port(daemon)), "127.0.0.1"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout.count(b"MSA|AA|") == 2
    revised_oru = ris.wait_for_messages(2)[1]
    revised_values = get_observation_fields(revised_oru)
    assert "right pneumothorax" in revised_values["IMPRESSION"]
    assert revised_oru["PID.3"] == "PHANTOM0001"
    assert (revised_values["REVISION"], revised_values["REPLACES"]) == ("2", first_oru["MSH.10"])

    daemon.wait_for_log(r"\(oru\) of study 1 delivered: AA", count=2)
    with connect_mllp(get_hl7_port(daemon)):  # an open connection must not delay the shutdown
        assert daemon.stop() == 0
    statuses = query_database(daemon.state_directory, "SELECT status FROM dictations ORDER BY id")
    assert statuses == [("SUPERSEDED",), ("OWN_OUTPUT",), ("USED",)]
    log = (killed_daemon.log + daemon.log).lower()
    assert [word for word in ("phantom", "acc0", "effusion", "pneumothorax", "error") if word in log] == []


@pytest.mark.slow
def test_serve_exits_with_name_of_extra_if_python_hl7_is_missing(start_daemon, tmp_path):
    shadowing_directory = tmp_path / "modules"
    shadowing_directory.mkdir()
    (shadowing_directory / f"{hl7.__name__}.py").write_text("raise ModuleNotFoundError")

    daemon = start_daemon(hl7={"port": 0}, faults=shadowing_directory)

    assert daemon.wait() == 1
    assert daemon.log.count("\n") == 1
    assert "its `hl7` extra" in daemon.log


def run_hl7_checks(state_directory, listener_settings, destination_port):
    """Return the lines of the listener's check, followed by those of the destination's."""
    destination = {"name": "ris", "kind": "hl7", "host": "127.0.0.1", "port": destination_port}
    config = Config(bundle="none", state_dir=state_directory, hl7=listener_settings, destinations=[destination])
    checks = [
        *run_check("hl7", partial(check_hl7_listener, config, config.hl7)),
        *run_check("ris", partial(check_destination, config, config.destinations[0])),
    ]
    return [f"{check.status}: {check.detail}" for check in checks]


def test_doctor_fails_for_port_in_use_and_refused_connection(tmp_path):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        port = bound_socket.getsockname()[1]
        listener_line, destination_line = run_hl7_checks(tmp_path, {"port": port}, port)
    assert listener_line.startswith("failed: cannot listen")
    assert destination_line.startswith("failed: ")
    assert "connection refused" in destination_line


def test_doctor_connects_without_sending_and_warns_if_applications_is_empty(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        listener_port, destination_port = find_free_port(), server.getsockname()[1]
        lines = run_hl7_checks(tmp_path, {"port": listener_port, "applications": ["RIS"]}, destination_port)
        assert [line.partition(":")[0] for line in lines] == ["ok", "ok"]
        with server.accept()[0] as connection:
            assert connection.recv(1) == b""

        lines = run_hl7_checks(tmp_path, {"port": listener_port}, destination_port)
        assert any(line.startswith("warning: ") and "`applications`" in line for line in lines)
