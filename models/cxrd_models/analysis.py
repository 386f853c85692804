"""The analysis path that every entry point uses: decode, filter, embed, score and draft."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from cxrd_models.bundle.reader import SCORER, Bundle
from cxrd_models.drafting.drafter import Drafter
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.film_input import FilmInput, read_film_input
from cxrd_models.films import Film
from cxrd_models.results import Analysis, Draft, Population, Score
from cxrd_models.scoring import self_test
from cxrd_models.scoring.heads import FloatArray
from cxrd_models.scoring.ood_filter import make_thumbnail
from cxrd_models.scoring.scorer import Scorer
from cxrd_models.stage_metrics import StageMetrics

# Only `adapt` and `export` read these files, so loading does not spend time on hashing them.
_UNUSED_FILE_PREFIXES = (f"{SCORER}/text_encoder.", f"{SCORER}/image_tower.", f"{SCORER}/adapter/")


class RawScore(NamedTuple):
    """A score from 0 to 1. Unless it `is_validated`, it is not a probability and has no fitted threshold."""

    value: float
    is_validated: bool


@dataclass(frozen=True, eq=False)
class RawOutput:
    """What the scorer computes for one film. `scores` has every finding that the bundle can score."""

    embedding: FloatArray
    scores: Mapping[str, RawScore]


class _ScoredFilm(NamedTuple):
    film: Film
    population: Population
    embedding: FloatArray
    augmentation_count: int
    scores: dict[str, Score | None]
    description: dict[str, float]


class Analyzer:
    """A loaded, verified and self-tested bundle.

    TensorRT caches its engines under `cache_dir`. Each call records its measurements in `stage_metrics`.
    """

    def __init__(self, bundle_directory: str | os.PathLike[str], *, cache_dir: Path | None = None) -> None:
        bundle_directory = Path(bundle_directory)
        bundle = Bundle(bundle_directory)
        bundle.verify_files(SCORER, unhashed_prefixes=_UNUSED_FILE_PREFIXES)
        self.provenance = bundle.provenance
        self._encoder = self_test.load_encoder(bundle_directory / SCORER, bundle.manifest, cache_dir)
        self._scorer = Scorer(bundle_directory / SCORER, bundle.manifest.scorer)
        self.drafter = Drafter.load(bundle)
        self.stage_metrics = StageMetrics()

    def analyse(self, film: FilmInput, corrected_age: float | None = None) -> Analysis:
        """Score `film` and draft an impression from the scores. `corrected_age`, in years, replaces the film's.

        Raises FilmDeclinedError or FilmFailedError for the film, and DeviceError if the execution provider fails.
        """
        scored = self._score_film(film, corrected_age)
        with self.stage_metrics.measure_stage("draft"):
            draft = self.drafter.draft_impression(DraftInput.from_scores(scored.scores, scored.description))
        return Analysis(
            scored.scores,
            draft,
            self.provenance,
            scored.film.notes,
            population=scored.population,
            age_known=scored.film.age is not None,
            views=scored.augmentation_count,
            description=scored.description,
        )

    def compute_raw_output(self, film: FilmInput, corrected_age: float | None = None) -> RawOutput:
        """Return the embedding of `film` and all of its scores, without a draft. Raises as `analyse` does."""
        scored = self._score_film(film, corrected_age)
        raw_scores = {finding: RawScore(value, is_validated=False) for finding, value in scored.description.items()}
        raw_scores |= {name: RawScore(score.value, score.calibrated) for name, score in scored.scores.items() if score}
        return RawOutput(scored.embedding, raw_scores)

    def draft_from_text(self, findings: str) -> Draft:
        """Draft an impression from a report's text, without a film. Raises FindingsDeclinedError."""
        with self.stage_metrics.measure_stage("draft"):
            return self.drafter.draft_impression(DraftInput.from_report(findings))

    def draft_from_findings(
        self, analysis: Analysis, findings: str, study_identifiers: Collection[str] = (), report_impression: str = ""
    ) -> Analysis:
        """Return `analysis` with a new draft from a radiologist's `findings`. Raises FindingsDeclinedError.

        Retrieval skips any report that has one of `study_identifiers`. The draft also states what
        `report_impression`, the same report's impression, adds to `findings`.
        """
        with self.stage_metrics.measure_stage("draft"):
            draft_input = DraftInput.from_report(findings, study_identifiers, analysis)
            draft_input = replace(draft_input, report_impression=report_impression)
            return replace(analysis, draft=self.drafter.draft_impression(draft_input))

    def _score_film(self, source: FilmInput, corrected_age: float | None) -> _ScoredFilm:
        with self.stage_metrics.measure_stage("decode"):
            film = read_film_input(source)
        if corrected_age is not None:
            film = replace(film, age=corrected_age)
        population = Population.from_age(film.age)
        with self.stage_metrics.measure_stage("embed"):
            embedding, augmentation_count, patch_features = self._embed_film(film, population)
        with self.stage_metrics.measure_stage("score"):
            scores = self._scorer.score_findings(embedding, population, film.age)
            if patch_features is not None:
                scores = self._scorer.add_regions(scores, patch_features, population, film.geometry)
            description = self._scorer.predict_observations(embedding, population)
        return _ScoredFilm(film, population, embedding, augmentation_count, scores, description)

    def _embed_film(self, film: Film, population: Population) -> tuple[FloatArray, int, FloatArray | None]:
        """Return the pooled embedding, the number of augmentations, and the patch features if regions need them.

        Raises FilmDeclinedError or FilmFailedError.
        """
        thumbnail = make_thumbnail(film.picture)
        if self._scorer.get_region_heads(population):
            original_embedding, patch_features = self._encoder.embed_with_patches(film.picture)
        else:
            original_embedding, patch_features = self._encoder.embed_image(film.picture), None
        # These are recorded first, so that the metrics include films that the filter then rejects.
        excess, polarity = self._scorer.measure_image(thumbnail, original_embedding)
        self.stage_metrics.ood_excess, self.stage_metrics.polarity = excess, polarity
        embeddings = chain([original_embedding], self._encoder.embed_augmentations(film.picture, start_index=1))
        return *self._scorer.pool_embeddings(thumbnail, embeddings, population), patch_features
