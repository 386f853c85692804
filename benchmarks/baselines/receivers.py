"""Orthanc and DCMTK's storescp. Both listen on every address, so start them inside `isolate_network`."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.targets import require
from tests.support.dicom_peers import find_free_port
from tests.support.processes import wait_until
from tests.support.requirements import require_program

MAX_PDU_BYTES = 131072  # DCMTK's limit
# Without this, DCMTK (also inside Orthanc) waits on Nagle's algorithm.
NO_DELAY_ENVIRONMENT = os.environ | {"TCP_NODELAY": "1"}


def start_orthanc(stack: ExitStack, storage_directory: Path) -> int:
    """Start Orthanc with its fastest settings that still fsync each file before responding. Returns its port."""
    port = find_free_port()
    settings = {
        "StorageDirectory": str(storage_directory),
        "IndexDirectory": str(storage_directory),
        "HttpServerEnabled": False,
        "DicomPort": port,
        "DicomCheckModalityHost": True,
        "DicomAlwaysAllowStore": False,
        "DicomModalities": {"sender": ["STORESCU", "127.0.0.1", 1]},
        "MaximumPduLength": MAX_PDU_BYTES,
        "SyncStorageArea": True,
        "StorageCompression": False,
        "StoreMD5ForAttachments": False,
    }
    storage_directory.mkdir()
    config_path = storage_directory / "orthanc.json"
    config_path.write_text(json.dumps(settings))
    _start_server(stack, [require_program("Orthanc"), f"--logdir={storage_directory}", str(config_path)], port)
    return port


def start_storescp(stack: ExitStack, output_directory: Path) -> int:
    """Start `storescp`, and return its port."""
    port = find_free_port()
    output_directory.mkdir()
    options = ["--quiet", "--bit-preserving", "--max-pdu", str(MAX_PDU_BYTES)]
    options += ["--output-directory", str(output_directory)]
    _start_server(stack, [require_program("storescp"), *options, str(port)], port)
    return port


def require_isolated_network(program_name: str) -> None:
    has_network_address = any(
        address.family != psutil.AF_LINK
        for interface, addresses in psutil.net_if_addrs().items()
        if interface != "lo"
        for address in addresses
    )
    require(
        not has_network_address,
        f"{program_name} would be open to the network. Run this part as root or under `unshare -rn`.",
    )


def _start_server(stack: ExitStack, command: list[str], port: int) -> None:
    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    require_isolated_network(Path(command[0]).name)
    process = stack.enter_context(subprocess.Popen(command, env=NO_DELAY_ENVIRONMENT))
    stack.callback(process.kill)
    wait_until(is_listening)
