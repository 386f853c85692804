"""The time, peak memory and output size of an export, with the weights already downloaded."""

import tempfile
import time
from pathlib import Path

from benchmarks.artifacts import ArtifactCache
from benchmarks.timing import print_table
from cxrd_export.scorer import fetch_scorer
from cxrd_models.bundle.reader import Bundle


def run(artifacts: ArtifactCache, model: str) -> None:
    fetch_scorer(artifacts.get_recipe(model).scorer)
    with tempfile.TemporaryDirectory(dir=artifacts.directory) as directory:
        bundle_directory = Path(directory, "bundle")
        started_at = time.perf_counter()
        peak_memory_bytes = artifacts.export_bundle(model, bundle_directory)
        duration_s = time.perf_counter() - started_at
        manifest = Bundle(bundle_directory).manifest
        size_bytes = sum(path.stat().st_size for path in bundle_directory.rglob("*"))
    cells = {
        "Export": artifacts.format_title(model),
        "Time": f"{duration_s:.0f} s",
        "Peak memory": f"{peak_memory_bytes / 1e9:.1f} GB",
        "Bundle": f"{size_bytes / 1e9:.1f} GB",
        "Scorer": manifest.scorer.precision,
        "Drafter": manifest.drafter.precision,
    }
    print_table(list(cells), [list(cells.values())])
