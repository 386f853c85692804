"""Compute the metrics of one draft, and aggregate them over samples."""

import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

from cxrd_models.evaluation.drafter import faithfulness
from cxrd_models.evaluation.drafter.baselines import Declined, SystemOutput
from cxrd_models.evaluation.drafter.samples import Sample
from cxrd_models.evaluation.metrics import Json, compute_f1_by_label, compute_mean_with_interval, summarise_flags
from cxrd_models.labelling.mentions import label_text
from cxrd_models.results import Draft

_F1_LABELS = ("cardiomegaly", "edema", "consolidation", "atelectasis", "pleural effusion")  # MID-M's Table 5
_ROUGE_SCORER = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=False))
_SENTENCE_BOUNDARY = re.compile(r"(?:^|(?<=[.?!])\s+)(?:\d+[.)]\s+)?")  # with the number of a list item


@dataclass(frozen=True)
class SampleMetrics:
    """The metrics of one system's output for one sample. Each retention maps a key finding to whether it is stated."""

    sample: Sample
    output: SystemOutput
    impression: str
    rouge_l: float
    labels: set[str]
    inventions: list[str]
    contradictions: list[str]
    retention: dict[str, bool]
    mesh_retention: dict[str, bool]

    @property
    def omissions(self) -> list[str]:
        return _list_omissions(self.retention)

    @property
    def declined_reason(self) -> str | None:
        return self.output.reason if isinstance(self.output, Declined) else None

    @property
    def is_copy(self) -> bool:
        """Whether every sentence of the impression occurs word for word in the findings."""
        findings = f" {_join_words(self.sample.report.findings)} "
        sentences = [_join_words(sentence) for sentence in _SENTENCE_BOUNDARY.split(self.impression)]
        return all(f" {sentence} " in findings for sentence in sentences if sentence)

    def to_json(self) -> Json:
        draft = self.output if isinstance(self.output, Draft) else None
        return {
            "impression": None if self.declined_reason else self.impression,
            "reason": self.declined_reason,
            "rouge_l": round(self.rouge_l, 4),
            "invented": self.inventions,
            "contradicted": self.contradictions,
            "dropped": self.omissions,
            "dropped_by_mesh": _list_omissions(self.mesh_retention),
            "guard_changed": draft.guard_changed if draft else None,
            "sources": [sentence.source for sentence in draft.sentences] if draft else None,
        }


def evaluate_outputs(sample: Sample, output_by_system: Mapping[str, SystemOutput]) -> dict[str, SampleMetrics]:
    """Evaluate each system's output against the sample's unmasked findings and its reference impression."""
    return {system: _evaluate_output(sample, output) for system, output in output_by_system.items()}


def aggregate_metrics(results: Sequence[SampleMetrics]) -> Json:
    """Aggregate the `results` of one system, as an entry under `systems` in evaluation.json."""
    subsets = {
        "all": results,
        "non_normal": [result for result in results if result.sample.is_non_normal],
        "unseen": [result for result in results if result.sample.is_unseen],
    }
    label_pairs = [(result.sample.labelled_reference.affirmed_findings, result.labels) for result in results]
    drafts = [result.output for result in results if isinstance(result.output, Draft)]
    impressions = [result for result in results if not result.declined_reason]
    word_counts = [len(result.impression.split()) for result in impressions]
    count_by_origin = Counter(sentence.source for draft in drafts for sentence in draft.sentences)
    count_by_reason = Counter(result.declined_reason for result in results if result.declined_reason)
    return {
        "rouge_l": {name: _aggregate_rouge(subset) for name, subset in subsets.items()},
        "label_f1": compute_f1_by_label(label_pairs, _F1_LABELS),
        "invented": summarise_flags([bool(result.inventions) for result in results]),
        "contradicted": summarise_flags([bool(result.contradictions) for result in results]),
        "kept": _aggregate_retention([result.retention for result in results]),
        "kept_by_mesh": _aggregate_retention([result.mesh_retention for result in results]),
        "guard_changed": summarise_flags([draft.guard_changed for draft in drafts]),
        "copied": summarise_flags([result.is_copy for result in impressions]),
        "median_words": statistics.median(word_counts) if word_counts else None,
        "sentences": dict(count_by_origin.most_common()),
        "declined": dict(count_by_reason.most_common()),
    }


def compare_rouge(rows: Sequence[Mapping[str, SampleMetrics]], system: str, reference_system: str) -> Json:
    """Return the mean ROUGE-L of `system` minus that of `reference_system`, with intervals paired by sample."""
    pairs = [(row[system].sample, row[system].rouge_l - row[reference_system].rouge_l) for row in rows]
    subsets = {
        "all": pairs,
        "non_normal": [(sample, difference) for sample, difference in pairs if sample.is_non_normal],
        "with_film": [(sample, difference) for sample, difference in pairs if sample.image_input],
    }
    return {"reference": reference_system} | {
        name: compute_mean_with_interval([sample.patient_key for sample, _ in subset], [value for _, value in subset])
        for name, subset in subsets.items()
    }


def _join_words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))


def _evaluate_output(sample: Sample, output: SystemOutput) -> SampleMetrics:
    if isinstance(output, Declined):
        impression = ""  # Scored as an empty draft, so that declining never improves a system's ROUGE-L.
    elif isinstance(output, Draft):
        impression = output.impression
    else:
        impression = output
    labelled_draft = label_text(impression)
    return SampleMetrics(
        sample=sample,
        output=output,
        impression=impression,
        rouge_l=float(_ROUGE_SCORER.score(sample.report.impression, impression)["rougeL"].fmeasure),
        labels=labelled_draft.affirmed_findings,
        inventions=faithfulness.list_inventions(labelled_draft, sample.labelled_findings),
        contradictions=faithfulness.list_contradictions(labelled_draft, sample.labelled_findings),
        retention=faithfulness.check_retention(labelled_draft, sample.labelled_findings),
        mesh_retention=faithfulness.check_mesh_retention(labelled_draft, sample.mesh_findings or ()),
    )


def _list_omissions(retention: Mapping[str, bool]) -> list[str]:
    return [name for name, is_retained in retention.items() if not is_retained]


def _aggregate_rouge(results: Sequence[SampleMetrics]) -> Json:
    patient_keys = [result.sample.patient_key for result in results]
    return compute_mean_with_interval(patient_keys, [result.rouge_l for result in results])


def _aggregate_retention(retentions: Sequence[Mapping[str, bool]]) -> Json:
    overall = summarise_flags([is_retained for retention in retentions for is_retained in retention.values()])
    by_finding = {
        name: summarise_flags([retention[name] for retention in retentions if name in retention])
        for name in faithfulness.KEY_FINDINGS
    }
    return overall | {"findings": by_finding}
