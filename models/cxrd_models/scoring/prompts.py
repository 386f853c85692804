"""The twelve prompt types of *Beyond the Prompt*, as heads built from a bundle's prompt embeddings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cxrd_models.errors import SetupError
from cxrd_models.results import Population
from cxrd_models.scoring.encoders import TextEncoder
from cxrd_models.scoring.heads import NEIGHBOUR_COUNT, FloatArray, Head, KnnHead, LinearHead
from cxrd_models.scoring.observations import NO_FINDING, OBSERVATIONS, PNEUMONIA
from cxrd_models.table_reader import read_table

REPORT_PROMPTS_FILENAME = "report_prompts.jsonl"
PROMPT_EMBEDDINGS_FILENAME = "prompt_vectors.npz"
_REPORT_PROMPT_TYPES = ("findings", "impression", "findings+impression", "report")
_MAX_REPORTS = 2000
_TEXT_BATCH_SIZE = 16

# The report prompts describe adults. On children they lower the paper's MCC from 0.27 to 0.15.
ZERO_SHOT_PROMPT_TYPES = {Population.ADULT: "combined", Population.CHILD: "templates"}


class _ReportPrompt(NamedTuple):
    origin: str
    label: bool
    findings: str
    impression: str
    full_text: str

    def get_text(self, prompt_type: str) -> str:
        return {
            "findings": self.findings,
            "impression": self.impression,
            "findings+impression": f"{self.findings} {self.impression}",
            "report": self.full_text,
        }[prompt_type]

    def to_json(self) -> str:
        record = {
            "origin": self.origin,
            "pneumonia": int(self.label),
            "findings": self.findings,
            "impression": self.impression,
            "report": self.full_text,
        }
        return json.dumps(record)


def write_prompts(scorer_directory: Path, templates: Sequence[str], report_prompts: Path) -> None:
    """Write the labelled reports of the table `report_prompts`, and the embeddings of those and of `templates`."""
    reports = _read_report_prompts(report_prompts)
    (scorer_directory / REPORT_PROMPTS_FILENAME).write_text("".join(report.to_json() + "\n" for report in reports))
    encoder = TextEncoder(scorer_directory)

    def embed_in_batches(texts: list[str]) -> FloatArray:
        starts = range(0, len(texts), _TEXT_BATCH_SIZE)
        return np.concatenate([encoder.embed_texts(texts[start : start + _TEXT_BATCH_SIZE]) for start in starts])

    np.savez(
        scorer_directory / PROMPT_EMBEDDINGS_FILENAME,
        templates=[embed_in_batches([template.format(name) for template in templates]) for name in OBSERVATIONS],
        reports=[
            embed_in_batches([report.get_text(prompt_type) for report in reports])
            for prompt_type in _REPORT_PROMPT_TYPES
        ],
        labels=[report.label for report in reports],
    )


def _read_report_prompts(path: Path) -> list[_ReportPrompt]:
    rows = read_table(path, ("pneumonia", "findings", "impression"))
    labels = [row.get_boolean("pneumonia") for row in rows]
    positive_count, negative_count = labels.count(True), labels.count(False)
    if min(positive_count, negative_count) < NEIGHBOUR_COUNT or len(rows) > _MAX_REPORTS:
        raise SetupError(
            f"{path} has {positive_count} reports with pneumonia and {negative_count} without. "
            f"Provide at least {NEIGHBOUR_COUNT} of each, and at most {_MAX_REPORTS} in total."
        )
    reports = []
    for row, label in zip(rows, labels, strict=True):
        findings, impression = row.get_text("findings"), row.get_text("impression")
        full_text = row.cells.get("report") or f"Findings: {findings} Impression: {impression}"
        reports.append(_ReportPrompt(row.cells.get("origin", "site"), label, findings, impression, full_text))
    return reports


class PromptHeads:
    """`by_prompt_type` holds the twelve heads for pneumonia. `by_observation` holds one for each other observation."""

    def __init__(self, scorer_directory: Path, logit_scale: float) -> None:
        with np.load(scorer_directory / PROMPT_EMBEDDINGS_FILENAME) as arrays:
            templates_by_observation = dict(zip(OBSERVATIONS, arrays["templates"], strict=True))
            report_embeddings = arrays["reports"]  # indexed by prompt type, report and dimension
            labels = arrays["labels"]

        def build_ensemble(negatives: Sequence[FloatArray], positives: Sequence[FloatArray]) -> LinearHead:
            return LinearHead.from_prompt_embeddings(np.vstack(negatives), np.vstack(positives), logit_scale)

        normal_templates = templates_by_observation[NO_FINDING]
        pneumonia_templates = templates_by_observation[PNEUMONIA]
        negative_reports, positive_reports = list(report_embeddings[:, ~labels]), list(report_embeddings[:, labels])
        heads: dict[str, Head] = {}
        for number, (negative, positive) in enumerate(zip(normal_templates, pneumonia_templates, strict=True), 1):
            heads[f"template {number}"] = build_ensemble([negative], [positive])
        for prompt_type, embeddings in zip(_REPORT_PROMPT_TYPES, report_embeddings, strict=True):
            heads[prompt_type] = KnnHead(embeddings, labels)
        heads["templates"] = build_ensemble([normal_templates], [pneumonia_templates])
        heads["reports"] = build_ensemble(negative_reports, positive_reports)
        heads["combined"] = build_ensemble(
            [normal_templates, *negative_reports], [pneumonia_templates, *positive_reports]
        )
        self.by_prompt_type = heads

        abnormal_templates = [templates for name, templates in templates_by_observation.items() if name != NO_FINDING]
        self.by_observation = {
            name: build_ensemble(abnormal_templates if name == NO_FINDING else [normal_templates], [templates])
            for name, templates in templates_by_observation.items()
            if name != PNEUMONIA
        }

    @property
    def by_name(self) -> dict[str, Head]:
        """The primary finding's heads that need no training, by their names in `PopulationClassifier.head`."""
        return self.by_prompt_type

    def get_zero_shot_name(self, population: Population) -> str:
        return ZERO_SHOT_PROMPT_TYPES[population]

    def get_zero_shot_head(self, population: Population) -> Head:
        return self.by_prompt_type[ZERO_SHOT_PROMPT_TYPES[population]]
