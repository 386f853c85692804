"""How well a bundle's regions agree with a table's boxes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cxrd_models.datasets.cohort import ProgressTracker
from cxrd_models.datasets.labels import LabelledImage
from cxrd_models.errors import FilmDeclinedError, FilmFailedError
from cxrd_models.evaluation.metrics import Json
from cxrd_models.evaluation.scorer.scored_films import BundleScorer, ScoredFilm
from cxrd_models.films.geometry import Box, FilmGeometry
from cxrd_models.results import Population
from cxrd_models.scoring.localisation import is_centred_in_any, locate_boxes


class RegionMatch(NamedTuple):
    """How the first region of one finding on one film compares with the table's boxes."""

    is_centred_in_box: bool
    has_correct_side: bool
    has_wrong_side: bool
    area: float


RegionMatches = Mapping[str, Mapping[Path, RegionMatch]]  # by finding and film


def match_regions(images: Sequence[LabelledImage], bundle: BundleScorer, track: ProgressTracker) -> RegionMatches:
    """Locate each boxed finding that has validated regions.

    Call this before scoring: it caches each film's embedding, whereas patch features are too large to cache.
    """
    heads_by_population = {population: bundle.scorer.get_region_heads(population) for population in Population}
    located_findings = {finding for heads in heads_by_population.values() for finding in heads}
    boxed_images = [image for image in images if not located_findings.isdisjoint(image.boxes)]
    matches: dict[str, dict[Path, RegionMatch]] = {finding: {} for finding in sorted(located_findings)}
    for image in track(boxed_images, "Locating findings") if boxed_images else ():
        # Scoring reports a film that cannot be used.
        with suppress(FilmDeclinedError, FilmFailedError), bundle.cache.open_film(image.path) as film:
            heads = heads_by_population[Population.from_age(film.age if image.age is None else image.age)]
            patch_features, geometry = film.compute_patch_features()
            for finding in heads.keys() & image.boxes.keys():
                if boxes := locate_boxes(heads[finding], patch_features):
                    matches[finding][image.path] = _match_box(boxes[0], image.boxes[finding], geometry)
    return matches


def evaluate_regions(films: Sequence[ScoredFilm], matches: RegionMatches) -> Json:
    """Summarise the `matches` of the true positives among `films`, by finding."""
    results = {}
    for finding, matches_by_path in matches.items():
        true_positives = [
            matches_by_path[film.image.path]
            for film in films
            if film.image.path in matches_by_path and finding in film.scores and film.scores[finding].present
        ]
        if true_positives:
            hits, correct_sides, wrong_sides, areas = zip(*true_positives, strict=True)
            results[finding] = {
                "true_positives": len(true_positives),
                "centred_in_box": round(float(np.mean(hits)), 4),
                "correct_side": round(float(np.mean(correct_sides)), 4),
                "wrong_side": round(float(np.mean(wrong_sides)), 4),
                "median_area": round(float(np.median(areas)), 4),
            }
    return results


def _match_box(box: Box, stored_boxes: Sequence[Box], geometry: FilmGeometry) -> RegionMatch:
    """`box` is in fractions of the encoder's input, and `stored_boxes` in fractions of the stored image."""
    reference_boxes = list(map(geometry.map_to_picture, stored_boxes))
    reference_sides = set(map(geometry.get_side, reference_boxes))
    region = geometry.build_region(box)
    _, _, width, height = region.box
    return RegionMatch(
        is_centred_in_box=is_centred_in_any(box, reference_boxes),
        has_correct_side=region.side is not None and region.side in reference_sides,
        has_wrong_side=region.side is not None and not reference_sides & {region.side, None},
        area=width * height,
    )
