"""The result types of an analysis. Field names are JSON keys in the database and in released outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

PRIMARY_FINDING = "Pneumonia"  # the only finding that is always assessed and reported
_MIN_ADULT_AGE_YEARS = 18


class Population(StrEnum):
    """A group of patients that has its own head and thresholds."""

    ADULT = "adult"
    CHILD = "child"

    @classmethod
    def from_age(cls, age: float | None) -> "Population":
        """Classify an age in years. An unknown age counts as adult, and the report says so."""
        return cls.CHILD if age is not None and age < _MIN_ADULT_AGE_YEARS else cls.ADULT


@dataclass(frozen=True)
class ModelIdentity:
    """One of a bundle's two models."""

    name: str
    manufacturer: str
    digest: str  # hexadecimal SHA-256 of its weights, prompts and settings


@dataclass(frozen=True)
class Provenance:
    """The bundle that produced a result."""

    bundle_id: str
    recipe: str
    scorer: ModelIdentity
    drafter: ModelIdentity
    caveat: str | None = None  # a sentence about the models that every report includes


Side = Literal["right", "left"]
Zone = Literal["upper", "middle", "lower"]


@dataclass(frozen=True)
class Region:
    """Where a finding is. `side` is the patient's, and is None if laterality is uncertain."""

    box: tuple[float, float, float, float]  # left, top, width and height, as fractions of the image as it is stored
    side: Side | None
    zone: Zone

    def to_released_json(self) -> dict[str, object]:
        return {"box": [float(fraction) for fraction in self.box], "side": self.side, "zone": self.zone}


@dataclass(frozen=True)
class Score:
    """One finding's score from 0 to 1, and its threshold. `value` is a probability only if `calibrated`."""

    value: float
    threshold: float
    calibrated: bool
    regions: tuple[Region, ...] = ()  # strongest first; empty if the finding is absent or has no validated localisation

    @property
    def present(self) -> bool:
        return self.value >= self.threshold

    def to_released_json(self) -> dict[str, object]:
        """Return the keys that results.jsonl and the HTTP API give each assessed finding."""
        return {
            "score": float(self.value),
            "present": bool(self.present),
            "threshold": float(self.threshold),
            "regions": [region.to_released_json() for region in self.regions],
        }


# The author of a sentence: Flan-T5, a retrieved report, this study's radiologist, or the bundle's templates.
SentenceOrigin = Literal["model", "example", "findings", "rule"]


@dataclass(frozen=True)
class Sentence:
    """One sentence of a draft."""

    text: str
    source: SentenceOrigin
    evidence: tuple[str, ...] = ()  # the supporting sentences of the findings text, or else the names of scores

    def to_released_json(self) -> dict[str, object]:
        """Return the sentence with the keys that `cxrd draft` and results.jsonl have released."""
        return {"text": self.text, "source": self.source, "evidence": self.evidence}


@dataclass(frozen=True)
class FindingsOrigin:
    """The sender of the findings text that a draft was made from."""

    application: str  # empty if the message names none
    is_dictated: bool  # whether the message names a person as the author


@dataclass(frozen=True)
class Draft:
    """A grounded impression. `disagreements` and `notes` are displayed with it."""

    impression: str
    sentences: tuple[Sentence, ...] = ()
    guard_changed: bool = False  # whether grounding changed the generated text
    examples: tuple[str, ...] = ()  # the IDs of the retrieved reports in its prompt
    from_findings: bool = False  # False if it is based on the image alone
    disagreements: tuple[str, ...] = ()  # between the findings text and the scores
    notes: tuple[str, ...] = ()
    findings_origin: FindingsOrigin | None = None  # None unless the findings came in a message or an SR


@dataclass(frozen=True)
class Analysis:
    """The result for one film.

    `scores` is keyed by CheXpert name, with `PRIMARY_FINDING` first. A finding that was not assessed maps to None.
    """

    scores: Mapping[str, Score | None]
    draft: Draft
    provenance: Provenance
    notes: tuple[str, ...] = ()  # as in `Film.notes`
    population: Population = Population.ADULT
    age_known: bool = False
    views: int = 1  # the number of augmentations embedded, including the original
    description: Mapping[str, float] = field(default_factory=dict)  # MID-M's 14 uncalibrated probabilities
    # These two are set only on a study's combined result.
    unanalysed_frontal_reasons: tuple[str, ...] = ()  # one for each frontal film that failed or was declined
    findings_from_other_films: tuple[str, ...] = ()  # their scores and regions are not of the deciding film

    @property
    def primary_score(self) -> Score:
        score = self.scores[PRIMARY_FINDING]
        assert score is not None
        return score

    @property
    def secondary_scores(self) -> dict[str, Score | None]:
        return {finding: score for finding, score in self.scores.items() if finding != PRIMARY_FINDING}

    @property
    def positive_findings(self) -> list[str]:
        """The findings whose score reaches their threshold, `PRIMARY_FINDING` included."""
        return [finding for finding, score in self.scores.items() if score and score.present]

    @property
    def positive_secondary_findings(self) -> list[str]:
        return [finding for finding in self.positive_findings if finding != PRIMARY_FINDING]

    @property
    def drawable_regions(self) -> dict[str, tuple[Region, ...]]:
        """The regions on the deciding film, for each positive finding that has any."""
        return {
            finding: score.regions
            for finding, score in self.scores.items()
            if score and score.present and score.regions and finding not in self.findings_from_other_films
        }


@dataclass(frozen=True)
class NotAnalysed:
    """The result for a study that has no scored film. `reason` says why its film was declined or failed."""

    reason: str
    provenance: Provenance


@dataclass(frozen=True)
class Withdrawal:
    """The retraction of a study's earlier result. Everyone who received that result is shown `reason`."""

    reason: str


StudyResult = Analysis | NotAnalysed | Withdrawal
