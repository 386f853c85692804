"""`cxrd retrieve` against DCMTK's getscu, both by C-GET from Orthanc, and cxrd's peak memory.

Each time covers a whole process. cxrd also searches and checks each file, whereas getscu is given the studies' UIDs.
"""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from benchmarks.baselines.receivers import MAX_PDU_BYTES, require_isolated_network
from benchmarks.inputs import create_disk_directory
from benchmarks.targets import Target, make_limit_target, require
from benchmarks.timing import format_duration, measure_medians, print_table
from tests.support.archives import build_archive, upload_to_orthanc
from tests.support.images import make_chest_film, make_chest_pixels
from tests.support.orthanc import Orthanc, isolate_network
from tests.support.processes import format_toml
from tests.support.requirements import require_program

ROUND_COUNT = 3
STUDIES_PER_DAY = 20
MAX_TIME_RATIO = 1.2
MAX_MEMORY_GROWTH_PERCENT = 5
_UIDS_PER_REQUEST = 200  # Orthanc is slower for each study of a longer list
_FIRST_DATE = date(2024, 1, 1)
_CXRD_SOURCE = """
import atexit, pathlib, re
from cxrd.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
main()
"""


class Workload(NamedTuple):
    film_title: str
    film_size: int | tuple[int, int]
    study_counts: tuple[int, ...]


SMALL_FILMS = Workload("130 kB", 256, (200, 2000))
FULL_SIZE_FILMS = Workload("15 MB", (3000, 2500), (200,))


def run() -> list[Target]:
    os.environ["TCP_NODELAY"] = "1"  # otherwise DCMTK, also inside Orthanc, waits on Nagle's algorithm for each film
    rows, targets, peak_memories_mb = [], [], []
    for workload in (SMALL_FILMS, FULL_SIZE_FILMS):
        with isolate_network(), create_disk_directory() as directory, closing(_Archive(directory, workload)) as archive:
            for study_count in workload.study_counts:
                cxrd_s, getscu_s = archive.measure_clients(study_count)
                title = f"Retrieving {study_count:,} films of {workload.film_title}"
                ratio, peak_memory_mb = cxrd_s / getscu_s, archive.peak_memory_mb
                rows.append([title, format_duration(cxrd_s), format_duration(getscu_s), f"{peak_memory_mb:.0f} MB"])
                targets.append(make_limit_target(title, MAX_TIME_RATIO, ratio, "times getscu's time"))
                peak_memories_mb.append(peak_memory_mb)
    print_table(["From Orthanc by C-GET", "cxrd", "`getscu`", "cxrd's peak memory"], rows)
    title = "Growth of `retrieve`'s memory from {:,} to {:,} studies".format(*SMALL_FILMS.study_counts)
    growth_percent = 100 * (peak_memories_mb[1] / peak_memories_mb[0] - 1)
    return [*targets, make_limit_target(title, MAX_MEMORY_GROWTH_PERCENT, growth_percent, "%")]


class _Archive:
    """An Orthanc with one film in each study, and the two clients. `peak_memory_mb` is that of cxrd's last run."""

    def __init__(self, directory: Path, workload: Workload) -> None:
        require_isolated_network("Orthanc")
        self.peak_memory_mb = 0.0
        self._directory = directory
        self._workload = workload
        settings = {"MaximumPduLength": MAX_PDU_BYTES, "SyncStorageArea": False, "StoreMD5ForAttachments": False}
        self._orthanc = Orthanc(directory / "orthanc", **settings)
        self._uploaded_count = 0
        config = {"bundle": "none", "state_dir": "state", "archives": [build_archive(self._orthanc.port)]}
        (directory / "cxrd.toml").write_text(format_toml(config))

    def close(self) -> None:
        self._orthanc.close()

    def measure_clients(self, study_count: int) -> tuple[float, float]:
        """Return the median seconds of cxrd and of getscu, each into an empty directory."""
        self._upload_films(study_count)
        clients = {"cxrd": lambda: self._run_cxrd(study_count), "getscu": lambda: self._run_getscu(study_count)}
        durations_s = measure_medians(clients, ROUND_COUNT, prepare=self._clear_output)
        return durations_s["cxrd"], durations_s["getscu"]

    def _upload_films(self, study_count: int) -> None:
        self._orthanc.wait_until_ready()
        pixels = make_chest_pixels(size=self._workload.film_size)
        films = (
            make_chest_film(
                index,
                pixels=pixels,
                StudyInstanceUID=f"1.2.{index}",
                StudyDate=f"{_get_study_date(index):%Y%m%d}",
                StudyTime=f"{index % STUDIES_PER_DAY:02}3000",
                StudyDescription="XR CHEST",
            )
            for index in range(self._uploaded_count, study_count)
        )
        upload_to_orthanc(self._orthanc, films)
        self._uploaded_count = study_count

    def _clear_output(self) -> None:
        shutil.rmtree(self._directory / "out", ignore_errors=True)
        (self._directory / "out").mkdir()
        os.sync()

    def _run_cxrd(self, study_count: int) -> None:
        dates = ["--since", str(_FIRST_DATE), "--until", str(_get_study_date(study_count - 1))]
        options = ["--config", "cxrd.toml", "--archive", "main", "--out", "out", *dates]
        output = self._run_client([sys.executable, "-c", _CXRD_SOURCE, "retrieve", *options])
        self._require_file_count("*/*.dcm", study_count)
        self.peak_memory_mb = int(output) * 1024 / 1e6

    def _run_getscu(self, study_count: int) -> None:
        options = ["--study", "--bit-preserving", "--max-pdu", str(MAX_PDU_BYTES), "--output-directory", "out"]
        peer = ["--aetitle", "CXRD", "--call", "PACS", "127.0.0.1", str(self._orthanc.port)]
        for start in range(0, study_count, _UIDS_PER_REQUEST):
            uid_list = "\\".join(f"1.2.{index}" for index in range(study_count)[start : start + _UIDS_PER_REQUEST])
            keys = ["--key", "QueryRetrieveLevel=STUDY", "--key", f"StudyInstanceUID={uid_list}"]
            self._run_client([require_program("getscu"), *options, *keys, *peer])
        self._require_file_count("*", study_count)

    def _run_client(self, command: list[str]) -> str:
        completed = subprocess.run(command, cwd=self._directory, capture_output=True, text=True)
        require(completed.returncode == 0, f"{Path(command[0]).name} failed: {completed.stderr}")
        return completed.stdout

    def _require_file_count(self, pattern: str, expected_count: int) -> None:
        file_count = len(list((self._directory / "out").glob(pattern)))
        require(file_count == expected_count, f"A client wrote {file_count} of {expected_count} files.")


def _get_study_date(index: int) -> date:
    return _FIRST_DATE + timedelta(index // STUDIES_PER_DAY)
