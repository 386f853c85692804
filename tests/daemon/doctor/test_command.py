"""`cxrd doctor` as a whole: its output and exit code."""

import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from pynetdicom.sop_class import Verification

from tests.support.dicom_peers import SR_SOP_CLASSES, build_destination, find_free_port, send_instances
from tests.support.images import make_chest_film
from tests.support.in_process_cli import run_cxrd
from tests.support.processes import TIMEOUT_S, format_toml


def run_doctor(directory, *options):
    return run_cxrd(directory, "doctor", "--config", "cxrd.toml", *options)


def test_doctor_passes_beside_running_daemon_without_disturbing_it(start_daemon, start_pacs, tmp_path, capfd):
    pacs = start_pacs(sop_classes=[Verification, *SR_SOP_CLASSES])
    daemon = start_daemon(listener={"port": find_free_port()}, destinations=[build_destination(pacs.port)])
    port = daemon.port

    result = run_doctor(tmp_path)
    assert result.exit_code == 0, result.stdout
    assert capfd.readouterr().err == ""
    assert pacs.attempts == []
    passed_names = set(re.findall(r"(?m)^ok +(\w+)", result.stdout))
    expected_names = {"configuration", "bundle", "decoders", "state", "ledger", "listener", "destination", "provider"}
    assert passed_names >= expected_names
    assert "the running daemon answers C-ECHO" in result.stdout

    assert send_instances(port, make_chest_film()) == [0]
    pacs.wait_for_reports(2)
    assert not re.search("WARNING|ERROR", daemon.log)


@pytest.mark.slow
def test_doctor_reports_every_failure_and_checks_destinations_concurrently(tmp_path):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        first_port, second_port = (server.getsockname()[1] for server in servers)
        settings = {
            "bundle": "absent",
            "state_dir": "state",
            "listener": {"port": first_port},
            "watch": [{"path": "absent"}],
            "destinations": [
                build_destination(first_port, "a", timeout_s=600),
                build_destination(second_port, "b", timeout_s=600),
            ],
        }
        (tmp_path / "cxrd.toml").write_text(format_toml(settings))
        command = [sys.executable, "-m", "cxrd", "doctor", "--config", tmp_path / "cxrd.toml", "--json"]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))

        # Both destinations are contacted before either responds.
        connections = []
        for server in servers:
            server.settimeout(TIMEOUT_S)
            connection, _ = server.accept()
            connections.append(connection)
        for connection in connections:
            connection.close()
        report = json.load(process.stdout)

    failed_names = [check["name"] for check in report["checks"] if check["status"] == "failed"]
    assert failed_names == ["bundle", "watch FOLDER", "listener", "destination a", "destination b"]
    assert process.returncode == 1
    assert report["ok"] is False
    assert not (tmp_path / "state").exists()


@pytest.mark.slow
def test_doctor_escapes_invalid_configuration_and_still_checks_decoders(tmp_path):
    (tmp_path / "cxrd.toml").write_text('"[bold]a\\u001b[31m\\nok" = 1')
    result = run_doctor(tmp_path)
    assert result.exit_code == 1
    assert r"bundle: Field required; state_dir: Field required; [bold]a\x1b[31m\nok: unknown key" in result.stdout
    assert re.search("(?m)^ok +decoders", result.stdout)


def test_doctor_fails_for_unknown_user(tmp_path):
    result = run_doctor(tmp_path, "--user", "no such user")
    assert result.exit_code == 1
    assert "there is no user 'no such user'" in result.error
