"""`cxrd batch` on 1024-pixel films, against SigLIP alone in PyTorch. The time of a one-film run is subtracted."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.artifacts import ArtifactCache
from benchmarks.baselines import PYTORCH_FP32
from benchmarks.baselines.encoders import get_encoder_loaders
from benchmarks.baselines.pipeline import BundleHeads
from benchmarks.inputs import load_pixel_arrays, make_films
from benchmarks.targets import Target, make_speedup_target, require
from benchmarks.timing import format_duration, measure_on_inputs, print_table
from tests.support.images import save_dataset

SIGLIP_SIZE = 224
ROUND_COUNT = 3
FILM_COUNT = 120
BASELINE_FILM_COUNT = 10  # the baseline runs only the first films


def run_batch_command(input_path: Path, bundle_directory: Path, output_directory: Path) -> list[dict[str, Any]]:
    """Run `cxrd batch`, and return the lines of results.jsonl."""
    arguments = [str(input_path), "--bundle", str(bundle_directory), "--out", str(output_directory)]
    result = subprocess.run([sys.executable, "-m", "cxrd", "batch", *arguments], stderr=subprocess.PIPE, text=True)
    require(not result.returncode, result.stderr)
    return [json.loads(line) for line in (output_directory / "results.jsonl").read_text().splitlines()]


def run(artifacts: ArtifactCache, model: str) -> list[Target]:
    bundle = artifacts.get_bundle(model)
    reference_encoder = get_encoder_loaders(artifacts, model)[PYTORCH_FP32]()
    films = make_films(FILM_COUNT, 1024, 1024)
    baseline_encoder = get_encoder_loaders(artifacts, "siglip")[PYTORCH_FP32]()
    baseline_inputs = np.stack(load_pixel_arrays(BASELINE_FILM_COUNT, SIGLIP_SIZE, SIGLIP_SIZE))[:, np.newaxis]
    with tempfile.TemporaryDirectory(dir=artifacts.directory) as name:
        directory = Path(name)
        paths = [save_dataset(film, directory / "in" / f"{index:03}") for index, film in enumerate(films)]
        implementations = {
            "one": lambda iteration: run_batch_command(paths[0], bundle.path, directory / f"one-{iteration}"),
            "all": lambda iteration: run_batch_command(directory / "in", bundle.path, directory / f"all-{iteration}"),
            PYTORCH_FP32: lambda _: list(map(baseline_encoder, baseline_inputs)),
        }
        timings = measure_on_inputs(implementations, range(ROUND_COUNT + 1))
        results = sorted(timings["all"].outputs[0], key=lambda result: result["source"])
        require(sum(bool(result["reports"]) for result in results) == FILM_COUNT, "A film has no reports.")
        scores = [result["pneumonia"]["score"] for result in results[:BASELINE_FILM_COUNT]]
        BundleHeads(bundle).check_scores(scores, paths[:BASELINE_FILM_COUNT], reference_encoder)

    cxrd_s = (timings["all"].median_s - timings["one"].median_s) / (FILM_COUNT - 1)
    baseline_s = timings[PYTORCH_FP32].median_s / BASELINE_FILM_COUNT
    workload = f"`cxrd batch` with {artifacts.format_title(model)}, reports included"
    baseline_name = f"{PYTORCH_FP32}'s SigLIP encoder alone"
    rows = [[workload, format_duration(cxrd_s)], [baseline_name, format_duration(baseline_s)]]
    print_table(["1024-pixel films", "Each"], rows)
    return [make_speedup_target(workload, baseline_name, 3, baseline_s / cxrd_s)]
