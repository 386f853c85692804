"""Every command, on a small and a large input. Each time covers a whole process, with its files in the page cache."""

import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from pydicom.uid import generate_uid
from typer.main import get_command

from benchmarks.inputs import create_disk_directory, make_films, read_examples
from benchmarks.targets import Target, make_limit_target, require
from benchmarks.timing import format_duration, measure_medians, print_table
from cxrd.cli import app
from cxrd.demo.environment import start_environment
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.drafting.retrieval import Retriever
from tests.support.images import save_dataset

ROUND_COUNT = 3
BATCH_SIZES = (10, 10_000)
FILM_SIDE_PIXELS = 256  # 10,000 films of 1024 pixels would fill 21 GB
CORPUS_SIZES = (200, 200_000)
QUERY_COUNT = 101
_CXRD_COMMAND = (sys.executable, "-m", "cxrd")


class BatchSample(NamedTuple):
    """The state of a running batch. Memory is resident set size."""

    line_count: int
    elapsed_s: float
    main_memory_bytes: int
    worker_memory_bytes: int


def run(bundle_directory: Path) -> list[Target]:
    slowest_help_s = _measure_help()
    for measure in (_measure_startup, _measure_batches, _measure_drafts):
        with create_disk_directory() as directory:
            measure(bundle_directory.absolute(), directory)
    return [make_limit_target("The slowest `--help`", 0.3, slowest_help_s, "s")]


def _measure_command(*arguments: str | Path) -> float:
    """Run `cxrd`, and return its duration in seconds."""
    started_at = time.perf_counter()
    result = subprocess.run([*_CXRD_COMMAND, *arguments], capture_output=True, text=True, check=False)
    require(not result.returncode, result.stderr)
    return time.perf_counter() - started_at


def _walk_commands(command: Any, *names: str) -> Iterator[tuple[str, ...]]:
    yield names
    for name, child in getattr(command, "commands", {}).items():
        yield from _walk_commands(child, *names, name)


def _measure_help() -> float:
    """Print the time of each command's `--help`, and return the slowest."""
    functions = {
        " ".join(["cxrd", *names]): partial(_measure_command, *names, "--help")
        for names in _walk_commands(get_command(app))
    }
    medians_s = measure_medians(functions, ROUND_COUNT)
    rows = [[f"`{name} --help`", format_duration(median_s)] for name, median_s in medians_s.items()]
    print_table(["Help", "Time"], rows)
    return max(medians_s.values())


def _measure_startup(bundle_directory: Path, directory: Path) -> None:
    film_path = save_dataset(make_films(1, 1024, 1024)[0], directory / "film")
    report_path = _write_json_lines(directory / "report", [{"findings": read_examples("val")[0].draft_input.findings}])

    def measure_serve() -> float:
        with start_environment(bundle_directory) as environment:
            return environment.startup_s

    def measure_batch() -> float:
        return _measure_command("batch", film_path, "--bundle", bundle_directory, "--out", directory / generate_uid())

    timers: dict[str, Callable[[], float]] = {
        "`cxrd serve`, until it is ready": measure_serve,
        "`cxrd batch` of one film": measure_batch,
        "`cxrd draft` of one report": partial(_measure_command, "draft", report_path, "--bundle", bundle_directory),
    }
    medians_s = {name: statistics.median(timer() for _ in range(ROUND_COUNT)) for name, timer in timers.items()}
    print_table(["Start-up", "Time"], [[name, format_duration(median_s)] for name, median_s in medians_s.items()])


def _measure_batches(bundle_directory: Path, directory: Path) -> None:
    films = make_films(50, FILM_SIDE_PIXELS, FILM_SIDE_PIXELS)
    rows = []
    for film_count in BATCH_SIZES:
        input_directory = directory / f"in{film_count}"
        for index, film in enumerate(islice(cycle(films), film_count)):
            film.SOPInstanceUID, film.StudyInstanceUID = generate_uid(), generate_uid()
            film.PatientID, film.AccessionNumber = f"P{index}", f"A{index}"
            save_dataset(film, input_directory / str(index))
        samples, total_s = _sample_batch(bundle_directory, input_directory, directory / f"out{film_count}")
        previous_sample = None
        for sample in _select_checkpoints(samples, film_count):
            rows.append([f"{film_count:,}", *_format_sample(sample, previous_sample)])
            previous_sample = sample
        rows.append([f"{film_count:,}", "All, and exit", format_duration(total_s), "", "", ""])
    header = ["Finished", "After", "Each since the row above", "Memory of `cxrd`", "Of its worker"]
    print_table([f"`cxrd batch`: films of {FILM_SIDE_PIXELS} pixels", *header], rows)


def _select_checkpoints(samples: list[BatchSample], film_count: int) -> list[BatchSample]:
    """Return the first and last sample and, for a large batch, the first sample after each quarter."""
    quarters = range(film_count // 4, film_count, film_count // 4) if film_count >= 1000 else ()
    quarter_samples = [next(sample for sample in samples if sample.line_count >= quarter) for quarter in quarters]
    return [samples[0], *quarter_samples, samples[-1]]


def _format_sample(sample: BatchSample, previous_sample: BatchSample | None) -> list[str]:
    time_per_film = ""
    if previous_sample:
        interval_s = sample.elapsed_s - previous_sample.elapsed_s
        time_per_film = format_duration(interval_s / (sample.line_count - previous_sample.line_count))
    return [
        f"{sample.line_count:,}",
        format_duration(sample.elapsed_s),
        time_per_film,
        f"{sample.main_memory_bytes / 1e6:.0f} MB",
        f"{sample.worker_memory_bytes / 1e6:.0f} MB",
    ]


def _sample_batch(
    bundle_directory: Path, input_directory: Path, output_directory: Path
) -> tuple[list[BatchSample], float]:
    """Run a batch, and take a sample whenever results.jsonl has grown. Returns the samples and the total seconds."""
    output_directory.mkdir()
    results_path = output_directory / "results.jsonl"
    results_path.touch()
    command = [*_CXRD_COMMAND, "batch", input_directory, "--bundle", bundle_directory, "--out", output_directory]
    samples, line_count = [], 0
    processes: list[psutil.Process] = []
    started_at = time.perf_counter()
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as batch, results_path.open("rb") as results_file:
        while batch.poll() is None:
            time.sleep(0.005 if line_count < min(BATCH_SIZES) else 0.2)
            new_line_count = results_file.read().count(b"\n")
            if not new_line_count:
                continue
            line_count += new_line_count
            with suppress(psutil.NoSuchProcess):
                processes = processes or [batch, *batch.children()]
                memory_bytes = [process.memory_info().rss for process in processes]
                if len(memory_bytes) == 2 and all(memory_bytes):  # both processes are still running
                    samples.append(BatchSample(line_count, time.perf_counter() - started_at, *memory_bytes))
    total_s = time.perf_counter() - started_at
    scored_count = sum(json.loads(line)["status"] == "scored" for line in results_path.read_text().splitlines())
    film_count = len(list(input_directory.iterdir()))
    require(not batch.returncode and scored_count > 0.9 * film_count, f"The batch scored only {scored_count} films.")
    return samples, total_s


def _measure_drafts(bundle_directory: Path, directory: Path) -> None:
    findings_texts = [example.draft_input.findings for example in read_examples("val")]
    queries = [{"findings": findings} for findings in findings_texts]
    single_path = _write_json_lines(directory / "single", queries[:1])
    multiple_path = _write_json_lines(directory / "multiple", queries[:QUERY_COUNT])
    long_path = _write_json_lines(directory / "long", [{"findings": " ".join(findings_texts)[:10_000]}])
    rows = []
    for corpus_size in CORPUS_SIZES:
        corpus_path = _write_json_lines(directory / "corpus", _generate_corpus(corpus_size))
        adapted_bundle = directory / str(corpus_size)
        adapt_s = _measure_command(
            "adapt", "drafter", corpus_path, "--bundle", bundle_directory, "--out", adapted_bundle
        )
        single_s, multiple_s, long_s = (
            _measure_command("draft", path, "--bundle", adapted_bundle)
            for path in (single_path, multiple_path, long_path)
        )
        per_report_s = (multiple_s - single_s) / (QUERY_COUNT - 1)
        retrieval_s = _measure_retrieval(adapted_bundle, findings_texts)
        rows.append([f"{corpus_size:,}", *map(format_duration, (adapt_s, single_s, per_report_s, long_s, retrieval_s))])
    header = ["`cxrd adapt drafter`", "`cxrd draft` of one", "Each further one", "One of 10,000 characters"]
    print_table(["Reports in the corpus", *header, "Retrieving 8"], rows)


def _measure_retrieval(bundle_directory: Path, findings_texts: list[str]) -> float:
    """Return the median seconds to retrieve 8 reports."""
    retriever = Retriever(bundle_directory / "drafter")
    durations_s = []
    for findings in findings_texts:
        started_at = time.perf_counter()
        retriever.find_nearest(DraftInput(findings), 8)
        durations_s.append(time.perf_counter() - started_at)
    return statistics.median(durations_s)


def _generate_corpus(size: int) -> Iterator[dict[str, object]]:
    """Yield synthetic reports, each the first half of one real report and the second half of another."""
    examples = read_examples("train")
    sentence_lists = [re.split(r"(?<=\.) ", example.draft_input.findings) for example in examples]
    index_pairs = np.random.default_rng(0).integers(len(examples), size=(size, 2))
    for report_id, (first_index, second_index) in enumerate(index_pairs):
        first, second = sentence_lists[first_index], sentence_lists[second_index]
        sentences = first[: len(first) // 2] + second[len(second) // 2 :]
        yield {"id": report_id, "findings": " ".join(sentences), "impression": examples[first_index].impression}


def _write_json_lines(path: Path, rows: Iterable[object]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
