"""Prepare the reports to evaluate on: their labels, their films' descriptions, and their overlap with the corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cxrd_models.datasets.reports import Report
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.drafting.prompt_builder import MAX_SECTION_CHARACTERS, is_within_length_limit
from cxrd_models.drafting.retrieval import read_corpus
from cxrd_models.errors import SetupError
from cxrd_models.evaluation.drafter import mesh
from cxrd_models.labelling.mentions import LabelledText, label_text


@dataclass(frozen=True)
class Sample:
    report: Report
    patient_key: str  # the unit of bootstrap resampling
    image_input: DraftInput | None  # the scores and description of its film
    labelled_findings: LabelledText
    labelled_reference: LabelledText  # the radiologist's impression
    mesh_findings: dict[str, set[str]] | None  # the sides of each finding that its MeSH terms code
    is_non_normal: bool
    is_unseen: bool  # its findings are not in the bundle's corpus word for word
    is_in_corpus: bool  # an identifier of its study is in that corpus


def drop_long_reports(reports: Sequence[Report]) -> list[Report]:
    """Drop the reports with a section over the length limit, because ROUGE-L takes quadratic time."""
    usable_reports = [report for report in reports if is_within_length_limit(report.findings, report.impression)]
    if not usable_reports:
        raise SetupError(
            f"Every report has a section over {MAX_SECTION_CHARACTERS:,} characters. Each must cover only one study."
        )
    return usable_reports


def build_samples(
    reports: Sequence[Report], image_inputs: Sequence[DraftInput | None], corpus_path: Path
) -> list[Sample]:
    corpus_findings, corpus_identifiers = set(), set()
    for example in read_corpus(corpus_path):
        corpus_findings.add(_normalise_text(example.draft_input.findings))
        corpus_identifiers |= {example.id, *example.draft_input.study_identifiers}
    samples = []
    for index, (report, image_input) in enumerate(zip(reports, image_inputs, strict=True)):
        findings, reference = label_text(report.findings), label_text(report.impression)
        mesh_terms = mesh.parse_terms(report.cells.get("mesh", ""))
        if mesh_terms:
            is_non_normal = mesh_terms != mesh.NORMAL_TERMS
        else:
            is_non_normal = bool(findings.affirmed_mentions or reference.affirmed_mentions)
        patient_id = report.cells.get("patient_id")
        samples.append(
            Sample(
                report=report,
                patient_key=f"report {index}" if patient_id is None else f"patient {patient_id}",
                image_input=image_input,
                labelled_findings=findings,
                labelled_reference=reference,
                mesh_findings=mesh.map_terms_to_findings(mesh_terms) if mesh_terms else None,
                is_non_normal=is_non_normal,
                is_unseen=_normalise_text(report.findings) not in corpus_findings,
                is_in_corpus=not report.study_identifiers.isdisjoint(corpus_identifiers),
            )
        )
    return samples


def _normalise_text(text: str) -> str:
    return " ".join(text.lower().split())
