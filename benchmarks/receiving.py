"""Receiving a 15 MB film while the worker is busy: cxrd against Orthanc and DCMTK's storescp.

cxrd's worker analyses a backlog throughout, so all three receivers run under the same load. Each time covers a whole
`storescu` process.
"""

import os
import statistics
import subprocess
from contextlib import ExitStack
from functools import partial
from operator import truediv
from pathlib import Path

from benchmarks.baselines.receivers import MAX_PDU_BYTES, NO_DELAY_ENVIRONMENT, start_orthanc, start_storescp
from benchmarks.inputs import create_disk_directory
from benchmarks.targets import Target, make_speedup_target, require
from benchmarks.timing import Timings, format_duration, measure_on_inputs, print_table
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.orthanc import isolate_network
from tests.support.processes import Daemon, query_database
from tests.support.requirements import require_program

ROUND_COUNT = 21
BACKLOG_SIZE = 600
PDU_SIZES_BYTES = (MAX_PDU_BYTES, 16384)  # many modalities use the second


def run(bundle_directory: Path) -> list[Target]:
    rows, targets = [], []
    for pdu_bytes in PDU_SIZES_BYTES:
        timings = _measure_receivers(bundle_directory.absolute(), pdu_bytes)
        # The median of per-film ratios, because a disk's speed can change during the run.
        speedup = statistics.median(map(truediv, timings["Orthanc"].durations_s, timings["cxrd"].durations_s))
        title = f"PDUs of {pdu_bytes >> 10} KB"
        rows.append([title, *(format_duration(timings[name].median_s) for name in timings), f"{speedup:.2f}x"])
        targets.append(make_speedup_target(f"Receiving a 15 MB film in {title}", "Orthanc", 1, speedup))
    print_table(["Receiving a 15 MB film from `storescu`", *timings, "cxrd's speed-up over Orthanc"], rows)
    return targets


def _measure_receivers(bundle_directory: Path, pdu_bytes: int) -> dict[str, Timings]:
    with ExitStack() as stack:
        stack.enter_context(isolate_network())
        directory = stack.enter_context(create_disk_directory())
        daemon = Daemon(directory, bundle_directory)
        stack.callback(daemon.kill)
        orthanc_port = start_orthanc(stack, directory / "orthanc")
        storescp_port = start_storescp(stack, directory / "storescp")
        ports = {"cxrd": daemon.port, "Orthanc": orthanc_port, "`storescp`, no fsync": storescp_port}
        film_paths = _write_films(directory / "films", (3000, 2500), ROUND_COUNT + 1)
        backlog_paths = _write_films(directory / "backlog", 256, BACKLOG_SIZE)
        os.sync()
        _run_storescu(daemon.port, pdu_bytes, *backlog_paths)
        senders = {name: partial(_run_storescu, port, pdu_bytes) for name, port in ports.items()}
        timings = measure_on_inputs(senders, film_paths)

        sql = f"SELECT 1 FROM instances WHERE status = 'queued' AND id <= {BACKLOG_SIZE}"
        has_backlog = bool(query_database(daemon.state_directory, sql))
        require(has_backlog, "The worker finished its backlog before the end. Increase BACKLOG_SIZE.")
        for storage_directory in (daemon.state_directory / "spool", directory / "orthanc", directory / "storescp"):
            stored_count = sum(path.stat().st_size > 15e6 for path in storage_directory.rglob("*"))
            require(stored_count == len(film_paths), f"{storage_directory.name} holds only {stored_count} films.")
        return timings


def _write_films(directory: Path, size: int | tuple[int, int], count: int) -> list[Path]:
    pixels = make_chest_pixels(size=size)
    return [save_dataset(make_chest_film(index, pixels=pixels), directory / str(index)) for index in range(count)]


def _run_storescu(port: int, pdu_bytes: int, *paths: Path) -> None:
    options = ["--required", "--call", "CXRD", "--max-send-pdu", str(pdu_bytes)]
    command = [require_program("storescu"), *options, "127.0.0.1", str(port), *paths]
    subprocess.run(command, env=NO_DELAY_ENVIRONMENT, check=True)
