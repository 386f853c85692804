"""The contract between cxrd.net.pynetdicom_patches and the installed version of pynetdicom.

A renamed member would otherwise fail silently, because assigning to an attribute that nothing reads raises no error.
"""

import ast
import inspect
import tempfile
from pathlib import Path

import pytest
from pydicom import filewriter
from pynetdicom import AE, _config, dimse_messages, fsm
from pynetdicom.association import Association
from pynetdicom.dimse_messages import DIMSEMessage
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dul import DULServiceProvider
from pynetdicom.presentation import PresentationContext
from pynetdicom.timer import Timer
from pynetdicom.transport import RequestHandler, ThreadedAssociationServer

import cxrd
from cxrd.net import pynetdicom_patches

PATCHES_PATH = Path(pynetdicom_patches.__file__)
# By name: the class and the parameters of each private method that is called or replaced.
PRIVATE_METHODS = {
    "_create_association": (RequestHandler, []),
    "_run_reactor": (Association, []),
    "_is_transport_event": (DULServiceProvider, []),
    "_read_pdu_data": (DULServiceProvider, []),
    "_decode_pdu": (DULServiceProvider, ["bytestream"]),
}
# By name: a function that creates the owner of each private attribute, and the type of its initial value.
PRIVATE_ATTRIBUTES = {
    "_servers": (AE, list),
    "_is_paused": (lambda: Association(AE(), "requestor"), bool),
    "_run_loop_delay": (lambda: Association(AE(), "requestor").dul, float),
    "_idle_timer": (lambda: Association(AE(), "requestor").dul, Timer),
    "_data_set_file": (DIMSEMessage, type(None)),
    "_dataset_file": (C_STORE, type(None)),
    "_as_scp": (PresentationContext, type(None)),
}
INTERNAL_NAMES = {*PRIVATE_METHODS, *PRIVATE_ATTRIBUTES, "dul", "dimse", "dimse_messages"}


def list_foreign_private_names(tree):
    """Return the private attributes that `tree` accesses on objects other than `self`."""
    return {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.startswith("__")
        and ast.unparse(node.value) != "self"
    }


def find_internal_uses(source):
    """Return the names of the pynetdicom internals that `source` uses."""
    tree = ast.parse(source)
    imported_names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] == "pynetdicom":
                    imported_names.update(parts)
    attribute_names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    uses = (imported_names | attribute_names) & INTERNAL_NAMES
    if imported_names:  # also any private member that is not in the contract yet
        uses |= {name for name in imported_names if name.startswith("_")} | list_foreign_private_names(tree)
    return uses


@pytest.mark.parametrize("name", PRIVATE_METHODS)
def test_private_method_has_expected_parameters(name):
    owner, expected_parameters = PRIVATE_METHODS[name]
    assert list(inspect.signature(getattr(owner, name)).parameters) == ["self", *expected_parameters]


@pytest.mark.parametrize("name", PRIVATE_ATTRIBUTES)
def test_private_attribute_has_expected_type(name):
    create_owner, expected_type = PRIVATE_ATTRIBUTES[name]
    assert isinstance(getattr(create_owner(), name), expected_type)


@pytest.mark.parametrize(
    ("function", "expression", "expected_count"),
    [
        (DULServiceProvider.run_reactor, "self._is_transport_event()", 1),
        (DULServiceProvider.run_reactor, "time.sleep(self._run_loop_delay)", 1),
        (DULServiceProvider.run_reactor, "self._idle_timer.restart()", 1),
        (DULServiceProvider._read_pdu_data, "self._decode_pdu(", 1),
        (DULServiceProvider._read_pdu_data, "self.socket.recv(", 2),  # ScpDulAdapter counts on a header and a body
        (Association.run_reactor, "self._run_reactor()", 2),
        (Association.send_c_store, "while not self._is_paused", 1),
        (Association.send_c_get, "self.dimse.send_msg(", 1),
        (fsm.DT_2, "dimse.receive_primitive(", 1),
        (Association._get_valid_context, "cx.as_scp", 1),
        (PresentationContext.as_scp.fget, "return self._as_scp", 1),
        (Association._bind_defaults, "_config.LOG_HANDLER_LEVEL", 1),
        (DIMSEMessage.decode_msg, "if _config.STORE_RECV_CHUNKED_DATASET", 1),
        (DIMSEMessage.decode_msg, "NamedTemporaryFile(", 1),
        (DIMSEMessage.decode_msg, "write_file_meta_info(", 1),
        (DIMSEMessage.decode_msg, "self._data_set_file.file.flush()", 1),
        (DIMSEMessage.message_to_primitive, "primitive._dataset_file = self._data_set_file", 1),
        (ThreadedAssociationServer.shutdown, "self.ae._servers.remove(", 1),
    ],
)
def test_pynetdicom_still_uses_patched_member(function, expression, expected_count):
    assert inspect.getsource(function).count(expression) == expected_count


def test_replaced_module_globals_have_expected_originals():
    assert dimse_messages.NamedTemporaryFile is tempfile.NamedTemporaryFile
    assert dimse_messages.write_file_meta_info is filewriter.write_file_meta_info
    assert _config.STORE_RECV_CHUNKED_DATASET is False
    assert _config.LOG_HANDLER_LEVEL in ("standard", "none")


def test_contract_covers_every_private_member_that_patches_use():
    assert list_foreign_private_names(ast.parse(PATCHES_PATH.read_text())) == {*PRIVATE_METHODS, *PRIVATE_ATTRIBUTES}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from pynetdicom import _config", {"_config"}),
        ("import pynetdicom.dimse_messages", {"dimse_messages"}),
        ("self._create_association().dul", {"_create_association", "dul"}),
        ("from pynetdicom import AE\nAE()._lock", {"_lock"}),
        ("from pynetdicom import AE\nself._config", set()),
    ],
)
def test_find_internal_uses_detects_imports_and_attributes(source, expected):
    assert find_internal_uses(source) == expected


@pytest.mark.slow
def test_no_other_module_uses_pynetdicom_internals():
    other_paths = set(Path(cxrd.__file__).parent.rglob("*.py")) - {PATCHES_PATH}
    uses_by_path = {path: find_internal_uses(path.read_text()) for path in other_paths}
    assert {path: uses for path, uses in uses_by_path.items() if uses} == {}
