"""The parameters that a bundle has fitted to labelled films: a head, calibrations and thresholds per population."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cxrd_models.bundle.manifest import ScorerSettings, StrictModel
from cxrd_models.bundle.reader import hash_file, hash_json
from cxrd_models.results import Population
from cxrd_models.scoring.heads import FloatArray, Head, KnnHead, LinearHead, apply_sigmoid
from cxrd_models.scoring.prompts import REPORT_PROMPTS_FILENAME
from cxrd_models.types import AugmentationMode

FIT_DIRECTORY = "fit"
_MIN_VALIDATED_AUROC = 0.80
_MIN_VALIDATED_HIT_RATE = 0.75
_MIN_SCHOOL_AGE_YEARS = 6
_CLASSIFIERS_FILENAME = "rules.json"
_REGION_HEADS_FILENAME = "regions.npz"
_SAMPLE_EMBEDDINGS_FILENAME = "samples.npy"
_PATIENT_HASHES_FILENAME = "patients.json"
_TRAINED_HEAD_NAMES = ("probe", "knn")


ChildAgeGroup = Literal["under 6", "6 to 17"]


def get_child_age_group(age: float) -> ChildAgeGroup:
    return "under 6" if age < _MIN_SCHOOL_AGE_YEARS else "6 to 17"


class Calibration(StrictModel):
    """Platt scaling of a head's logit, a threshold on the result, and how the head did on the calibration films.

    Field names are keys of rules.json.
    """

    slope: float = 1
    intercept: float = 0
    threshold: float = 0.5  # with the default slope and intercept, this selects the nearer class
    auroc: float = 0
    positives: int = 0
    negatives: int = 0

    def calibrate_logits(self, logits: FloatArray) -> FloatArray:
        return apply_sigmoid(self.slope * logits + self.intercept)

    @property
    def is_validated(self) -> bool:
        """Whether the AUROC exceeds the minimum by one standard error (Hanley and McNeil 1982).

        Without that margin, some of a dozen observations would pass by chance on a small sample.
        """
        auroc, positive_count, negative_count = self.auroc, max(self.positives, 1), max(self.negatives, 1)
        scaled_variance = (
            auroc * (1 - auroc)
            + (positive_count - 1) * (auroc / (2 - auroc) - auroc * auroc)
            + (negative_count - 1) * (2 * auroc * auroc / (1 + auroc) - auroc * auroc)
        )
        standard_error = math.sqrt(max(scaled_variance, 0) / (positive_count * negative_count))
        return auroc - standard_error >= _MIN_VALIDATED_AUROC

    @property
    def logit_threshold(self) -> float:
        """The head's logit that calibrates to `threshold`."""
        return (math.log(self.threshold / (1 - self.threshold)) - self.intercept) / self.slope


class RegionValidation(StrictModel):
    """How often a finding's first region was centred in a reader's box. Field names are keys of rules.json."""

    hit_rate: float  # cross-validated by patient
    fixed_point_hit_rate: float  # of the best point that is the same on every film
    films: int

    @property
    def is_validated(self) -> bool:
        """Whether the rate exceeds both the minimum and that of a fixed point by one standard error."""
        standard_error = math.sqrt(self.hit_rate * (1 - self.hit_rate) / self.films)
        return self.hit_rate - standard_error > max(_MIN_VALIDATED_HIT_RATE, self.fixed_point_hit_rate)


class PopulationClassifier(StrictModel):
    """How one population's findings are decided. Field names are keys of rules.json."""

    head: str  # of the primary finding: a prompt type, `classifier`, `probe` or `knn`
    views: AugmentationMode  # the mode with which it was fitted
    calibrated: bool = False  # True only if fitted on patients that the bundle was not trained on
    pneumonia: Calibration = Calibration()
    observations: dict[str, Calibration] = {}  # noqa: RUF012 (pydantic copies the default)
    regions: dict[str, RegionValidation] = {}  # noqa: RUF012
    # For children, the groups with enough films in the fit. Format 1 does not say, and the starter's were under 6.
    age_groups: tuple[ChildAgeGroup, ...] = ("under 6",)


@dataclass(frozen=True)
class FittedParameters:
    """The content of a bundle's `scorer/fit` directory."""

    basis_digest: str  # see `compute_basis_digest`
    sample_embeddings: FloatArray  # of export's sample films; a re-exported graph is compared with them
    classifiers: dict[Population, PopulationClassifier] = field(default_factory=dict)
    heads: dict[Population, Head] = field(default_factory=dict)  # only those trained on films
    # Hashes of patient IDs and files, by their use: `adapter`, `head POPULATION` or `threshold POPULATION`.
    patient_hashes: dict[str, set[str]] = field(default_factory=dict)
    region_heads: dict[tuple[Population, str], LinearHead] = field(default_factory=dict)  # by population and finding

    @classmethod
    def load(cls, fit_directory: Path) -> "FittedParameters":
        content = json.loads((fit_directory / _CLASSIFIERS_FILENAME).read_bytes())
        classifiers = {
            Population(population): PopulationClassifier.model_validate(fields)
            for population, fields in content["rules"].items()
        }
        heads = {
            population: _load_head(fit_directory / f"{population}.npz", classifier.head)
            for population, classifier in classifiers.items()
            if classifier.head in _TRAINED_HEAD_NAMES
        }
        joined_hashes = json.loads((fit_directory / _PATIENT_HASHES_FILENAME).read_bytes())
        patient_hashes = {use: set(hashes.split()) for use, hashes in joined_hashes.items()}
        sample_embeddings = np.load(fit_directory / _SAMPLE_EMBEDDINGS_FILENAME)
        region_heads = {
            (population, finding): _load_region_head(fit_directory / _REGION_HEADS_FILENAME, f"{population} {finding}")
            for population, classifier in classifiers.items()
            for finding in classifier.regions
        }
        return cls(content["basis"], sample_embeddings, classifiers, heads, patient_hashes, region_heads)

    def save(self, fit_directory: Path) -> None:
        fit_directory.mkdir(exist_ok=True)
        np.save(fit_directory / _SAMPLE_EMBEDDINGS_FILENAME, self.sample_embeddings)
        classifiers = {population: classifier.model_dump() for population, classifier in self.classifiers.items()}
        _write_json(fit_directory / _CLASSIFIERS_FILENAME, {"basis": self.basis_digest, "rules": classifiers})
        joined_hashes = {use: " ".join(sorted(hashes)) for use, hashes in self.patient_hashes.items()}
        _write_json(fit_directory / _PATIENT_HASHES_FILENAME, joined_hashes)
        for population, head in self.heads.items():
            _save_head(fit_directory / f"{population}.npz", head)
        if self.region_heads:
            arrays: dict[str, Any] = {
                f"{population} {finding}": np.append(head.weights, head.bias)
                for (population, finding), head in self.region_heads.items()
            }
            np.savez(fit_directory / _REGION_HEADS_FILENAME, **arrays)


def compute_basis_digest(scorer_directory: Path, settings: ScorerSettings) -> str:
    """Hash a scorer's weights, and its prompts or signature. Fitted parameters are valid for only one digest."""
    if settings.classifier:
        return hash_json([settings.weights_digest, settings.classifier.signature.model_dump()])
    prompts_digest = hash_file(scorer_directory / REPORT_PROMPTS_FILENAME)
    return hash_json([settings.weights_digest, settings.templates, prompts_digest])


def _load_head(path: Path, head_name: str) -> Head:
    with np.load(path) as arrays:
        if head_name == "probe":
            return LinearHead(arrays["weights"], float(arrays["bias"]))
        return KnnHead(arrays["vectors"], arrays["labels"])


def _load_region_head(path: Path, key: str) -> LinearHead:
    with np.load(path) as arrays:
        return LinearHead(arrays[key][:-1], float(arrays[key][-1]))


def _save_head(path: Path, head: Head) -> None:
    if isinstance(head, LinearHead):
        np.savez(path, weights=head.weights, bias=head.bias)
    else:
        np.savez(path, vectors=head.vectors, labels=head.labels)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
