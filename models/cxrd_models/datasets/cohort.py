"""Labelled films with their embeddings."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cxrd_models.datasets.embedding_cache import EmbeddingCache, hash_patient_id
from cxrd_models.datasets.labels import LabelledImage
from cxrd_models.errors import FilmDeclinedError, FilmFailedError, SetupError
from cxrd_models.results import Population
from cxrd_models.scoring.heads import BoolArray, FloatArray
from cxrd_models.scoring.scorer import Scorer
from cxrd_models.types import AugmentationMode

_log = logging.getLogger(__name__)

# Takes a sequence and a description, and yields the sequence's items while it displays progress.
ProgressTracker = Callable[[Sequence[Any], str], Iterable[Any]]


def track_silently(items: Sequence[Any], _description: str) -> Iterable[Any]:
    """A ProgressTracker that displays nothing."""
    return items


@dataclass(frozen=True)
class CohortSample:
    image: LabelledImage
    digest: str  # of the file
    patient_hash: str
    age: float | None
    embedding: FloatArray
    augmentation_count: int

    @property
    def population(self) -> Population:
        return Population.from_age(self.age)

    @property
    def patient_hashes(self) -> set[str]:
        """The hashes by which a bundle recognises this patient, or this same file under another patient ID."""
        return {self.patient_hash, hash_patient_id(self.digest)}

    @property
    def has_patient_id(self) -> bool:
        return self.patient_hash != hash_patient_id(self.digest)


class ExcludedImage(NamedTuple):
    image: LabelledImage
    reason: str


@dataclass(frozen=True)
class Cohort:
    """A list of samples. `embeddings`, `labels` (of pneumonia) and `patients` have one row per sample."""

    samples: Sequence[CohortSample]

    def __len__(self) -> int:
        return len(self.samples)

    def filter_samples(self, predicate: Callable[[CohortSample], bool]) -> "Cohort":
        return Cohort([sample for sample in self.samples if predicate(sample)])

    def select_population(self, population: Population) -> "Cohort":
        return self.filter_samples(lambda sample: sample.population is population)

    def select_indices(self, indices: Iterable[int]) -> "Cohort":
        return Cohort([self.samples[index] for index in indices])

    def select_labelled(self, observation: str) -> tuple["Cohort", BoolArray]:
        """Return the samples that have a label for `observation`, and those labels."""
        cohort = self.filter_samples(lambda sample: observation in sample.image.observations)
        return cohort, np.array([sample.image.observations[observation] for sample in cohort.samples], np.bool_)

    @cached_property
    def embeddings(self) -> FloatArray:
        return np.array([sample.embedding for sample in self.samples])

    @cached_property
    def labels(self) -> BoolArray:
        return np.array([sample.image.pneumonia for sample in self.samples], np.bool_)

    @cached_property
    def patients(self) -> NDArray[np.str_]:
        return np.array([sample.patient_hash for sample in self.samples], np.str_)

    @property
    def patient_hashes(self) -> set[str]:
        return {patient_hash for sample in self.samples for patient_hash in sample.patient_hashes}

    def find_shared_patients(self, patient_hashes: set[str]) -> set[str]:
        """Return the members of `patients` whose ID, or one of whose files, is in `patient_hashes`."""
        return {sample.patient_hash for sample in self.samples if sample.patient_hashes & patient_hashes}


def embed_cohort(
    images: Sequence[LabelledImage],
    cache: EmbeddingCache,
    scorer: Scorer,
    mode: AugmentationMode,
    track: ProgressTracker,
) -> tuple[Cohort, list[ExcludedImage]]:
    """Embed the images that the daemon would score, and list the others. Raise SetupError if none can be scored."""
    samples, excluded_images = [], []
    for image in track(images, "Embedding films"):
        try:
            samples.append(_embed_sample(image, cache, scorer, mode))
        except (FilmDeclinedError, FilmFailedError) as error:
            excluded_images.append(ExcludedImage(image, str(error)))
    for reason, count in Counter(excluded.reason for excluded in excluded_images).most_common():
        line_number = next(excluded.image.row.line_number for excluded in excluded_images if excluded.reason == reason)
        _log.warning("Excluded %d of %d films, the first on line %d: %s", count, len(images), line_number, reason)
    if missing_age_count := sum(sample.age is None for sample in samples):
        _log.warning("%d films have no `age`, and count as adults", missing_age_count)
    if missing_id_count := sum(not sample.has_patient_id for sample in samples):
        _log.warning("%d films have no `patient_id`, and each counts as a separate patient", missing_id_count)
    if not samples:
        raise SetupError(f"None of the {len(images)} films can be scored. The warnings above give the reasons.")
    return Cohort(samples), excluded_images


def _embed_sample(image: LabelledImage, cache: EmbeddingCache, scorer: Scorer, mode: AugmentationMode) -> CohortSample:
    """Embed one image. The table's age and patient ID take precedence over the DICOM header's."""
    with cache.open_film(image.path) as film:
        age = film.age if image.age is None else image.age
        embedding, count = scorer.pool_embeddings(
            film.thumbnail, film.iter_embeddings(), Population.from_age(age), mode
        )
    patient_id = image.get_cell("patient_id")
    patient_hash = hash_patient_id(patient_id) if patient_id else film.patient_hash
    return CohortSample(image, film.digest, patient_hash, age, embedding, count)
