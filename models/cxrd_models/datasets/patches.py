"""A labelled film's patch features, with its boxes in the same coordinates. They are too large to cache."""

from typing import NamedTuple

import numpy as np

from cxrd_models.datasets.cohort import CohortSample
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.films import read_film
from cxrd_models.films.geometry import Box, FilmGeometry
from cxrd_models.scoring.heads import FloatArray


class PatchSample(NamedTuple):
    features: FloatArray  # one row for each patch
    boxes: list[Box]  # as fractions of `Film.picture`
    geometry: FilmGeometry


def load_patch_sample(sample: CohortSample, finding: str, cache: EmbeddingCache) -> PatchSample:
    film = read_film(sample.image.path)
    _, patch_features = cache.encoder.embed_with_patches(film.picture)
    boxes = [film.geometry.map_to_picture(box) for box in sample.image.boxes.get(finding, [])]
    return PatchSample(patch_features.astype(np.float16), boxes, film.geometry)
