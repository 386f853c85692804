"""`cxrd batch --ray` on two nodes of one CPU, against a local run. The driver's CPU time limits any cluster's speed."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from pydicom import Dataset

from benchmarks.inputs import make_films, read_examples
from benchmarks.targets import require
from benchmarks.timing import format_duration, print_table
from tests.support.batch import read_comparable_results
from tests.support.cluster import RayCluster
from tests.support.images import save_dataset

SMALL_FILM_COUNT = 4
LARGE_FILM_COUNT = 240
_DRIVER_SOURCE = """
import atexit, time
from cxrd.cli import main
atexit.register(lambda: print(time.thread_time(), time.process_time()))
main()
"""
_METRIC_NAMES = ("Elapsed", "CPU of the driver's main thread", "CPU of the whole driver")


def run(bundle_directory: Path) -> None:
    with tempfile.TemporaryDirectory() as name, closing(RayCluster()) as cluster:
        directory = Path(name)
        films = make_films(LARGE_FILM_COUNT, 1024, 1024)
        film_paths = [save_dataset(film, directory / "in" / f"{index:03}") for index, film in enumerate(films)]
        _write_findings_table(directory / "findings.csv", films[::2])
        cluster.add_node()
        cluster.add_node()

        def measure_batch(paths: list[Path], output_name: str, options: list[str]) -> list[float]:
            """Return the seconds of each of `_METRIC_NAMES`."""
            command = [sys.executable, "-c", _DRIVER_SOURCE, "batch", *map(str, paths), *options, "--out", output_name]
            command += ["--bundle", str(bundle_directory.absolute()), "--findings", "findings.csv"]
            started_at = time.perf_counter()
            result = subprocess.run(command, cwd=directory, env=os.environ | cluster.environment, capture_output=True)
            elapsed_s = time.perf_counter() - started_at
            require(not result.returncode, result.stderr.decode())
            *_, thread_time, process_time = result.stdout.split()
            return [elapsed_s, float(thread_time), float(process_time)]

        rows = []
        for mode, options in {"local": [], "on Ray": ["--ray", cluster.address, "--ray-cpus", "1"]}.items():
            small_run = measure_batch(film_paths[:SMALL_FILM_COUNT], f"small {mode}", options)
            large_run = measure_batch(film_paths, mode, options)
            for metric_name, small_s, large_s in zip(_METRIC_NAMES, small_run, large_run, strict=True):
                per_film_s = (large_s - small_s) / (len(film_paths) - SMALL_FILM_COUNT)
                rows.append([f"{metric_name}, {mode}", format_duration(small_s), format_duration(per_film_s)])
        require(
            read_comparable_results(directory / "local") == read_comparable_results(directory / "on Ray"),
            "Ray's results differ from the local ones.",
        )
    header = ["1024-pixel films, every second one with findings", f"{SMALL_FILM_COUNT} films", "Each further one"]
    print_table(header, rows)


def _write_findings_table(path: Path, films: list[Dataset]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["accession", "mrn", "findings"])
        for film, example in zip(films, read_examples("val"), strict=False):
            writer.writerow([film.AccessionNumber, film.PatientID, example.draft_input.findings])
