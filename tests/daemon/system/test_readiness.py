import os

import pytest

from cxrd.system.readiness import (
    READY_FD_VARIABLE,
    ListenerAddresses,
    open_ready_pipe,
    read_addresses,
    write_addresses,
)
from cxrd_models.errors import SetupError


@pytest.fixture
def parent_pipe(monkeypatch):
    """The read end of a pipe whose write end is in `CXRD_READY_FD`."""
    read_descriptor, write_descriptor = os.pipe()
    monkeypatch.setenv(READY_FD_VARIABLE, str(write_descriptor))
    with os.fdopen(read_descriptor, "rb") as pipe:
        yield pipe


def test_parent_receives_addresses_and_children_do_not_inherit_variable(parent_pipe):
    addresses = ListenerAddresses("::1:11112", http="127.0.0.1:8080")
    write_addresses(open_ready_pipe(), addresses)
    assert read_addresses(parent_pipe) == addresses
    assert parent_pipe.read() == b""
    assert addresses.dicom_port == 11112
    assert READY_FD_VARIABLE not in os.environ


def test_read_addresses_returns_none_when_pipe_closes_first(parent_pipe):
    open_ready_pipe().close()
    assert read_addresses(parent_pipe) is None


def test_open_ready_pipe_returns_none_without_variable(monkeypatch):
    monkeypatch.delenv(READY_FD_VARIABLE, raising=False)
    assert open_ready_pipe() is None


@pytest.mark.parametrize("value", ["three", "-1", "999999"])
def test_open_ready_pipe_rejects_invalid_descriptor(monkeypatch, value):
    monkeypatch.setenv(READY_FD_VARIABLE, value)
    with pytest.raises(SetupError, match=f"CXRD_READY_FD={value} is not an open file descriptor"):
        open_ready_pipe()
