"""The two papers end to end: pydicom, one view, BM25, Flan-T5 and one highdicom SR, with no filter, guard or fsync."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from highdicom import sr
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid
from tokenizers import Tokenizer

from benchmarks.baselines import PYTORCH_FP32
from benchmarks.baselines.encoders import Encoder, resize_to_batch
from benchmarks.baselines.generators import Generator
from benchmarks.baselines.prompts import BaselinePromptBuilder
from benchmarks.targets import require
from cxrd_models.bundle.manifest import ScorerSettings
from cxrd_models.bundle.reader import SCORER, Bundle
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.films import read_film
from cxrd_models.results import Population
from cxrd_models.scoring.heads import FloatArray
from cxrd_models.scoring.scorer import Scorer

_MAX_MEAN_SCORE_DIFFERENCE = 0.02
_SCORE_CONCEPT = sr.CodedConcept("1", "99PEER", "Pneumonia score")


class BundleHeads:
    """Scores a baseline's embeddings with the bundle's class vectors, which costs a few dot products."""

    def __init__(self, bundle: Bundle) -> None:
        self.settings = bundle.manifest.scorer
        self._scorer = Scorer(bundle.path / SCORER, self.settings)

    def score_embedding(self, embedding: FloatArray) -> float:
        return self._scorer.score_primary_finding(embedding, Population.ADULT).value

    def predict_observations(self, embedding: FloatArray) -> dict[str, float]:
        return self._scorer.predict_observations(embedding, Population.ADULT)

    def check_scores(self, scores: Sequence[float], film_paths: Sequence[Path], reference_encoder: Encoder) -> None:
        """Fail unless cxrd's `scores` are close to the reference's, on films with cxrd's contrast normalisation."""
        expected_scores = []
        for path in film_paths:
            (embedding,) = reference_encoder(resize_to_batch(read_film(path).picture, self.settings))
            expected_scores.append(self.score_embedding(embedding))
        difference = abs(np.subtract(scores, expected_scores)).mean()
        require(
            difference <= _MAX_MEAN_SCORE_DIFFERENCE,
            f"cxrd's scores differ from those of {PYTORCH_FP32} by {difference:.3f} on average.",
        )


def preprocess_film(film: Dataset, settings: ScorerSettings) -> NDArray[np.uint8]:
    """Return a batch of one. Contrast is stretched after resizing, where it costs least."""
    pixel_array = (film.pixel_array >> (film.BitsStored - 8)).astype(np.uint8)
    batch = resize_to_batch(pixel_array, settings, reducing_gap=3)
    return np.interp(batch, np.percentile(batch, [0.75, 99.25]), [0, 255]).round().astype(np.uint8)


@dataclass(frozen=True)
class BaselinePipeline:
    encoder: Encoder
    heads: BundleHeads
    prompt_builder: BaselinePromptBuilder
    generator: Generator
    tokenizer: Tokenizer

    def create_report(self, film: Dataset, findings: str) -> Dataset:
        (embedding,) = self.encoder(preprocess_film(film, self.heads.settings))
        prompt = self.prompt_builder.build_prompt(DraftInput(findings, self.heads.predict_observations(embedding)))
        impression = self.tokenizer.decode(self.generator(prompt))
        score = self.heads.score_embedding(embedding)
        content = sr.ContainerContentItem(sr.CodedConcept("18748-4", "LN", "Diagnostic Imaging Report"))
        content.ContentSequence = [
            sr.NumContentItem(_SCORE_CONCEPT, score, codes.UCUM.NoUnits, relationship_type="CONTAINS"),
            sr.TextContentItem(codes.DCM.Impression, impression, "CONTAINS"),
        ]
        return sr.ComprehensiveSR([film], content, generate_uid(), 1, generate_uid(), 1, manufacturer="Baseline")
