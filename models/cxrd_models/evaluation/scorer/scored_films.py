"""A bundle's scores for labelled films, exactly as the daemon would give them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cxrd_models.bundle.reader import SCORER, Bundle
from cxrd_models.datasets.cohort import Cohort, CohortSample, ExcludedImage, ProgressTracker, embed_cohort
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.datasets.labels import LabelledImage
from cxrd_models.evaluation.metrics import Outcomes
from cxrd_models.results import PRIMARY_FINDING, Population, Score
from cxrd_models.scoring.observations import SECONDARY_FINDINGS
from cxrd_models.scoring.scorer import Scorer


@dataclass(frozen=True)
class ScoredFilm:
    sample: CohortSample
    scores: Mapping[str, Score]  # of the findings that were assessed

    @property
    def image(self) -> LabelledImage:
        return self.sample.image

    def is_measurable(self, finding: str) -> bool:
        """Return whether the film has both a score and a certain label for `finding`."""
        return finding in self.scores and self.image.get_label(finding) in ("positive", "negative")


class BundleScorer:
    """A verified bundle's scorer and embedding cache."""

    def __init__(self, bundle: Bundle) -> None:
        bundle.verify_files()
        self.provenance = bundle.provenance
        self.scorer = Scorer(bundle.path / SCORER, bundle.manifest.scorer)
        self.cache = EmbeddingCache(bundle)

    def score_films(
        self, images: Sequence[LabelledImage], track: ProgressTracker
    ) -> tuple[list[ScoredFilm], list[ExcludedImage]]:
        """Score the films that the daemon would score, and list the others. Raise SetupError if none is scored."""
        cohort, excluded_images = embed_cohort(images, self.cache, self.scorer, self.scorer.settings.views, track)
        return list(map(self._score_sample, cohort.samples)), excluded_images

    def _score_sample(self, sample: CohortSample) -> ScoredFilm:
        scores = self.scorer.score_findings(sample.embedding, sample.population, sample.age)
        return ScoredFilm(sample, {finding: score for finding, score in scores.items() if score})


def select_population(films: Iterable[ScoredFilm], population: Population) -> list[ScoredFilm]:
    return [film for film in films if film.sample.population is population]


def build_cohort(films: Iterable[ScoredFilm]) -> Cohort:
    """Return the films whose label for the primary finding is certain."""
    return Cohort([film.sample for film in films if film.is_measurable(PRIMARY_FINDING)])


def list_assessed_findings(films: Sequence[ScoredFilm]) -> list[str]:
    """Return the findings that have a score on any of `films`, the primary one first."""
    return [name for name in (PRIMARY_FINDING, *SECONDARY_FINDINGS) if any(name in film.scores for film in films)]


def collect_outcomes(films: Iterable[ScoredFilm], finding: str) -> Outcomes:
    """Return the outcomes of the films that are measurable for `finding`."""
    measurable = [film for film in films if film.is_measurable(finding)]
    return Outcomes(
        np.array([film.sample.patient_hash for film in measurable], np.str_),
        np.array([film.image.get_label(finding) == "positive" for film in measurable], np.bool_),
        np.array([film.scores[finding].value for film in measurable]),
        np.array([film.scores[finding].present for film in measurable], np.bool_),
    )
