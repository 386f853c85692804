"""Real films and reports. They are all distinct, so that no implementation benefits from a cache."""

import csv
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset

from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.retrieval import parse_observations
from cxrd_models.scoring.observations import NO_FINDING, OBSERVATIONS
from tests.support.images import make_chest_film
from tests.support.requirements import require_shared_path

MAX_NEW_TOKENS = 24


def read_examples(split: str) -> list[CorpusExample]:
    """Return the Open-i reports of `split` that have distinct findings. MeSH terms replace a classifier's output."""
    example_by_findings: dict[str, CorpusExample] = {}
    for row in map(json.loads, require_shared_path(f"data/reports/{split}.jsonl").read_text().splitlines()):
        mesh_text = " ".join(row["mesh"]).lower()
        observations = [name for name in OBSERVATIONS if name.lower() in mesh_text]
        draft_input = DraftInput(row["findings"], parse_observations("|".join(observations) or NO_FINDING))
        example = CorpusExample(row["id"], "Open-i", draft_input, row["impression"])
        example_by_findings.setdefault(draft_input.findings, example)
    return list(example_by_findings.values())


def read_labelled_films() -> list[dict[str, str]]:
    with require_shared_path("data/films/val.csv").open() as file:
        return list(csv.DictReader(file))


def open_image(row: dict[str, str]) -> Image.Image:
    return Image.open(require_shared_path("data/films") / row["file"]).convert("L")


def load_pixel_arrays(count: int, width: int, height: int) -> list[NDArray[np.uint8]]:
    """Return adult chest images from ChestX-ray14, resized."""
    rows = [row for row in read_labelled_films() if row["source"] == "nih" and int(row["age"]) >= 18]
    return [np.asarray(open_image(row).resize((width, height), Image.Resampling.BICUBIC)) for row in rows[:count]]


def make_films(count: int, width: int, height: int) -> list[Dataset]:
    """Return uncompressed 12-bit films, one per study. The lowest four bits are noise."""
    noise = np.random.default_rng(0).integers(16, size=(height, width), dtype=np.uint16)
    return [
        make_chest_film(index, pixels=pixel_array * np.uint16(16) + noise)
        for index, pixel_array in enumerate(load_pixel_arrays(count, width, height))
    ]


@contextmanager
def create_disk_directory() -> Iterator[Path]:
    """Yield a temporary directory on a disk. /tmp may be a tmpfs, where fsync costs nothing."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        yield Path(name)
