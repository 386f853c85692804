"""Store the training images, and sample batches of them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cxrd_export.synthetic_images import PixelArray
from cxrd_models.datasets.cohort import Cohort, ProgressTracker
from cxrd_models.films import read_film
from cxrd_models.results import Population
from cxrd_models.scoring.heads import FloatArray

BATCH_SIZE = 16

_CLASS_COUNT = 3  # negative, positive, and other disease only
_MIN_LOSS_WEIGHT = 0.1
_RUNNING_LOSS_WEIGHT = 0.003  # of the latest film, in an exponential moving average


def build_label_matrix(cohort: Cohort, observations: Sequence[str], other_disease_label: float) -> NDArray[np.float32]:
    """Return a row for each film: its label for pneumonia, then for each of `observations`, with NaN where unknown."""
    rows = []
    for sample in cohort.samples:
        image = sample.image
        primary_label = other_disease_label if image.has_only_other_disease else image.pneumonia
        rows.append([primary_label, *(image.observations.get(name, np.nan) for name in observations)])
    return np.array(rows, np.float32)


class ImageCache:
    """A cohort's films, decoded once and reduced for a model of `input_size`, in a file to keep memory constant."""

    def __init__(self, work_directory: Path, cohort: Cohort, input_size: int, track_progress: ProgressTracker) -> None:
        self._path = path = work_directory / "pictures"
        self._size = size = input_size * 5 // 4  # augmentation crops to as little as 80%
        if not path.exists() or path.stat().st_size != len(cohort) * size * size:
            with path.open("wb") as file:
                for sample in track_progress(cohort.samples, "Resizing films"):
                    image = Image.fromarray(read_film(sample.image.path).picture)
                    file.write(image.resize((size, size), Image.Resampling.LANCZOS).tobytes())

    def __getitem__(self, index: int) -> PixelArray:
        byte_count = self._size**2
        return np.fromfile(self._path, np.uint8, byte_count, offset=index * byte_count).reshape(self._size, self._size)


class BatchSampler:
    """Oversample rare classes, and the population with the higher running loss."""

    def __init__(self, cohort: Cohort) -> None:
        self.population_indices = np.array([list(Population).index(sample.population) for sample in cohort.samples])
        has_other_disease = np.array([sample.image.has_only_other_disease for sample in cohort.samples])
        class_indices = cohort.labels + 2 * has_other_disease
        strata = self.population_indices * _CLASS_COUNT + class_indices
        self._weights = 1 / np.sqrt(np.bincount(strata)[strata])

    def sample_indices(self, count: int, population_losses: FloatArray, rng: np.random.Generator) -> NDArray[np.int64]:
        weights = self._weights * (population_losses[self.population_indices] + _MIN_LOSS_WEIGHT)
        return rng.choice(len(weights), count, p=weights / weights.sum())

    def update_losses(self, population_losses: FloatArray, indices: NDArray[np.int64], losses: Sequence[float]) -> None:
        """Add the `losses` of the films at `indices` to `population_losses`, in place."""
        for population_index, loss in zip(self.population_indices[indices], losses, strict=True):
            population_losses[population_index] += _RUNNING_LOSS_WEIGHT * (loss - population_losses[population_index])

    def format_losses(self, population_losses: FloatArray) -> str:
        return ", ".join(
            f"{population} {population_losses[index]:.3f}"
            for index, population in enumerate(Population)
            if index in self.population_indices
        )
