"""A new kind of destination needs only one module in `cxrd.delivery.kinds`."""

import subprocess
import sys
from functools import partial
from importlib import import_module

import pytest

from cxrd.config import load_config
from cxrd.config.destinations import KINDS_PACKAGE, get_config_model, list_kinds
from cxrd.delivery import OutboxDispatcher, kinds
from cxrd.delivery.transport import Transport
from cxrd.doctor.check import run_check
from cxrd.doctor.destinations import check_destination
from cxrd_models.errors import SetupError

UID_LOG_MODULE = '''
"""`kind = "uid_log"`: appends the UID of each report to a file."""

from typing import Literal

from cxrd.config.base import DicomReportDestination, FilePath
from cxrd.delivery.transport import DeliveryAction, DeliveryResult, Transport
from cxrd.system.checks import CheckResult, CheckStatus


class UidLogDestination(DicomReportDestination):
    kind: Literal["uid_log"]
    path: FilePath

    @property
    def address(self):
        return str(self.path)


class UidLogTransport(Transport[UidLogDestination]):
    def send_reports(self, reports):
        for report in reports:
            with self._destination.path.open("a") as file:
                print(report.sop_instance_uid, file=file)
            yield DeliveryResult(DeliveryAction.ACCEPT, "appended")

    def check_connection(self, config):
        yield CheckResult(CheckStatus.OK, f"{self._destination.path.name} is the log of {self._own_ae_title}")


CONFIG_MODEL = UidLogDestination
TRANSPORT_CLASS = UidLogTransport
'''


@pytest.fixture
def load_destination(tmp_path, monkeypatch):
    """Add the kind "uid_log". Return a function that loads a configuration with one destination table."""
    module_directory = tmp_path / "kinds"
    module_directory.mkdir()
    (module_directory / "uid_log.py").write_text(UID_LOG_MODULE)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(module_directory)])

    def load_with_table(table):
        config_path = tmp_path / "cxrd.toml"
        config_path.write_text(f'bundle = "bundle"\nstate_dir = "state"\n[[destinations]]\nname = "pacs"\n{table}')
        return load_config(config_path)

    yield load_with_table
    sys.modules.pop(f"{KINDS_PACKAGE}.uid_log", None)
    vars(kinds).pop("uid_log", None)


def test_new_kind_is_configured_checked_and_delivered_to(load_destination, harness, database, tmp_path):
    config = load_destination('kind = "uid_log"\npath = "uids.txt"')
    (destination,) = config.destinations

    (check,) = run_check("pacs", partial(check_destination, config, destination))
    assert (check.status, check.detail) == ("ok", "uids.txt is the log of CXRD")

    report_uids = harness.enqueue_revision()
    OutboxDispatcher(database, destination, "CXRD").dispatch_due_reports()
    assert (tmp_path / "uids.txt").read_text().split() == report_uids
    assert harness.list_states() == ["delivered"]


def test_new_kind_validates_keys_and_is_listed_in_errors(load_destination):
    with pytest.raises(SetupError, match=r"destinations\.0\.port: unknown key"):
        load_destination('kind = "uid_log"\npath = "uids.txt"\nport = 1')
    with pytest.raises(SetupError, match="must be dicom, dicomweb, folder, hl7 or uid_log"):
        load_destination('kind = "other"')


@pytest.mark.parametrize("kind", list_kinds())
def test_each_kind_module_defines_model_and_transport(kind):
    module = import_module(f"{KINDS_PACKAGE}.{kind}")
    assert module.CONFIG_MODEL is get_config_model(kind)
    assert issubclass(module.TRANSPORT_CLASS, Transport)


@pytest.mark.slow
def test_only_module_of_configured_kind_is_imported():
    script = """
import sys
from cxrd.config import DirectoryDestination
from cxrd.delivery.registry import create_transport
create_transport(DirectoryDestination(name="share", kind="folder", path="out"), "CXRD")
print(*sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    module_names = set(output.split())
    assert {name for name in module_names if name.startswith(f"{KINDS_PACKAGE}.")} == {f"{KINDS_PACKAGE}.folder"}
    assert module_names.isdisjoint({"hl7", "pynetdicom"})
