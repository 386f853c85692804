"""A real Orthanc server that stores its data in a temporary directory."""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

from tests.support.dicom_peers import find_free_port
from tests.support.processes import wait_until
from tests.support.requirements import require_program

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


@contextmanager
def isolate_network():
    """Move this thread and its child processes to a loopback-only network namespace, if permitted.

    Orthanc always listens on all addresses.
    """
    if sys.platform != "linux":
        yield
        return
    libc = ctypes.CDLL(None)
    original_namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    is_isolated = libc.unshare(_CLONE_NEWNET) == 0
    try:
        is_root_in_ci = bool(os.environ.get("CI")) and os.geteuid() == 0
        assert is_isolated or not is_root_in_ci, "unshare(CLONE_NEWNET) failed for root in CI"
        if is_isolated:
            with socket.socket() as control_socket:
                fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        yield
    finally:
        if is_isolated:
            assert libc.setns(original_namespace, _CLONE_NEWNET) == 0
        os.close(original_namespace)


class Orthanc:
    """An Orthanc with the AE title PACS, which accepts only the AE title CXRD on loopback."""

    def __init__(self, storage_directory, **extra_settings):
        self.port, self.http_port = find_free_port(), find_free_port()
        settings = {
            "StorageDirectory": str(storage_directory),
            "IndexDirectory": str(storage_directory),
            "HttpPort": self.http_port,
            "RemoteAccessAllowed": False,
            "DicomAet": "PACS",
            "DicomPort": self.port,
            "DicomCheckCalledAet": True,
            "DicomCheckModalityHost": True,
            "DicomAlwaysAllowEcho": False,
            "DicomAlwaysAllowStore": False,
            "DicomModalities": {"cxrd": ["CXRD", "127.0.0.1", 1]},
        }
        storage_directory.mkdir()
        config_path = storage_directory / "orthanc.json"
        config_path.write_text(json.dumps(settings | extra_settings))
        self._process = subprocess.Popen([require_program("Orthanc"), f"--logdir={storage_directory}", config_path])

    def wait_until_ready(self):
        def is_ready():
            assert self._process.poll() is None, f"Orthanc exited with status {self._process.returncode}"
            with suppress(ConnectionError):
                return self.get_resource("/system") is not None

        wait_until(is_ready)

    def get_resource(self, path):
        """Return the body of a GET request to Orthanc's REST API."""
        with closing(HTTPConnection("127.0.0.1", self.http_port, timeout=30)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read()

    def close(self):
        self._process.kill()
        self._process.wait()
