"""The real `cxrd serve` in a child process, between a simulated modality and a simulated PACS."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pydicom import Dataset, uid
from pynetdicom import evt
from pynetdicom.presentation import build_context

from cxrd.config.http import generate_user
from cxrd.net.pynetdicom_patches import create_application_entity, get_connection
from cxrd.net.sockets import configure_socket
from cxrd.storage.queries.activity import Activity, get_activity
from cxrd.system.readiness import READY_FD_VARIABLE, ListenerAddresses, read_addresses
from cxrd_models.errors import CxrdError

_HOST = "127.0.0.1"
_TIMEOUT_S = 60
_POLL_INTERVAL_S = 0.02
_STATUS_SUCCESS = 0x0000
_CONFIG_TEMPLATE = """\
bundle = {bundle}
state_dir = "state"

[listener]
host = "{host}"
port = 0

[[destinations]]
name = "pacs"
ae_title = "PACS"
host = "{host}"
port = {pacs_port}
"""
_CONSOLE_CONFIG = f"""
[http]
host = "{_HOST}"
port = 0
allow_anonymous = true
"""
CONSOLE_USER_NAME = "demo"


@dataclass(frozen=True)
class SendResult:
    """An instance's reports, or the reason why it has none. Times are seconds from the start of its association."""

    acknowledged_s: float = 0
    reported_s: float = 0
    reports: tuple[Dataset, ...] = ()
    no_report_reason: str = ""


class DemoEnvironment:
    """Starts the PACS and the daemon in a temporary directory. `stack` stops them and deletes it.

    `startup_s` is the time that the daemon took to become ready. `console_url` is None unless `with_console` is true.
    """

    def __init__(self, stack: ExitStack, bundle_directory: Path, *, with_console: bool) -> None:
        self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cxrd-demo-")))
        self._received_reports: list[Dataset] = []
        self._last_report_timestamp = 0.0
        config_path = self._directory / "cxrd.toml"
        config_text = _format_config(bundle_directory, self._start_pacs(stack))
        console_user, self.console_password = generate_user(CONSOLE_USER_NAME)
        if with_console:
            config_text += _CONSOLE_CONFIG + console_user.format_table()
        config_path.write_text(config_text, "utf-8")
        started_at = time.perf_counter()
        self.daemon, self._addresses = _start_daemon(stack, config_path)
        self.startup_s = time.perf_counter() - started_at
        self.console_url = f"http://{self._addresses.http}/" if self._addresses.http else None

    def send_instance(self, dataset: Dataset) -> SendResult:
        """Send `dataset` in an association of its own, and wait until the daemon is idle."""
        self._received_reports.clear()
        activity_before = get_activity(self._directory / "state")
        started_at = time.perf_counter()
        if failure_reason := self._send_c_store(dataset):
            return SendResult(no_report_reason=failure_reason)
        acknowledged_s = time.perf_counter() - started_at
        activity_after = self._wait_until_idle()
        if not self._received_reports:
            return SendResult(no_report_reason=_describe_missing_report(activity_before, activity_after))
        return SendResult(acknowledged_s, self._last_report_timestamp - started_at, tuple(self._received_reports))

    def _start_pacs(self, stack: ExitStack) -> int:
        """Start a Storage SCP for the reports, and return its port."""
        pacs = create_application_entity("PACS", _TIMEOUT_S)
        for sop_class in (uid.ComprehensiveSRStorage, uid.BasicTextSRStorage):
            pacs.add_supported_context(sop_class)
        handlers = [(evt.EVT_C_STORE, self._handle_c_store)]
        server = cast(Any, pacs).start_server((_HOST, 0), block=False, evt_handlers=handlers)
        stack.callback(pacs.shutdown)
        return int(server.server_address[1])

    def _handle_c_store(self, event: evt.Event) -> int:
        self._last_report_timestamp = time.perf_counter()
        self._received_reports.append(event.dataset)
        return _STATUS_SUCCESS

    def _send_c_store(self, dataset: Dataset) -> str | None:
        """Return None if the daemon stored `dataset`, and otherwise the reason."""
        transfer_syntax = dataset.file_meta.TransferSyntaxUID
        association = create_application_entity("MODALITY", _TIMEOUT_S).associate(
            _HOST,
            self._addresses.dicom_port,
            [build_context(dataset.SOPClassUID, transfer_syntax)],
            "CXRD",
            evt_handlers=[(evt.EVT_CONN_OPEN, _configure_connection)],
        )
        if not association.is_established:
            return f"the daemon does not accept {dataset.SOPClassUID.name} in {transfer_syntax.name}"
        try:
            status = association.send_c_store(dataset).get("Status")
        except ValueError:
            return "the file is too damaged to send"
        finally:
            association.release()
        return None if status == _STATUS_SUCCESS else "the daemon did not store it; its log is above"

    def _wait_until_idle(self) -> Activity:
        while (activity := get_activity(self._directory / "state")).is_busy:
            if self.daemon.poll() is not None:
                raise CxrdError("the daemon exited before it had sent the reports; its log is above")
            time.sleep(_POLL_INTERVAL_S)
        return activity


@contextmanager
def start_environment(bundle_directory: Path, *, with_console: bool = False) -> Iterator[DemoEnvironment]:
    with ExitStack() as stack:
        yield DemoEnvironment(stack, bundle_directory, with_console=with_console)


def _format_config(bundle_directory: Path, pacs_port: int) -> str:
    quoted_path = json.dumps(str(bundle_directory.absolute()), ensure_ascii=False)  # a JSON string is a TOML string
    return _CONFIG_TEMPLATE.format(bundle=quoted_path, host=_HOST, pacs_port=pacs_port)


def _start_daemon(stack: ExitStack, config_path: Path) -> tuple[subprocess.Popen[bytes], ListenerAddresses]:
    """Start `cxrd serve` and wait until it is ready. Its warnings and errors go to this process's standard error."""
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as ready_pipe:
        try:
            daemon = subprocess.Popen(
                [sys.executable, "-P", "-m", "cxrd", "serve", "--config", str(config_path)],
                env=os.environ | {READY_FD_VARIABLE: str(write_descriptor), "CXRD_LOG_LEVEL": "WARNING"},
                pass_fds=[write_descriptor],
            )
        finally:
            os.close(write_descriptor)
        stack.callback(daemon.wait)
        stack.callback(daemon.terminate)
        addresses = read_addresses(ready_pipe)
    if addresses is None:
        daemon.wait()  # the pipe can close before the daemon has printed its error
        raise CxrdError("the daemon did not start; its log is above")
    return daemon, addresses


def _configure_connection(event: evt.Event) -> None:
    configure_socket(get_connection(event.assoc), _TIMEOUT_S)


def _describe_missing_report(before: Activity, after: Activity) -> str:
    if after.dictation_count > before.dictation_count:
        return f"an SR: {after.last_dictation_reason}"
    if after.instance_count == before.instance_count:
        return "the daemon has already received this film"
    return f"{after.last_instance_status}: {after.last_instance_reason or 'it does not change the result of its study'}"
