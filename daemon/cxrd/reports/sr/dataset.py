"""The attributes of the SR Document IODs (PS3.3 A.35)."""

from cxrd.reports import source_attributes
from cxrd.reports.content import ReportContent
from cxrd.reports.part10 import Attributes
from cxrd.reports.references import build_hierarchical_references
from cxrd.reports.sr.templates import build_measurement_tree, build_text_tree
from cxrd.reports.wording import DRAFT


def build_measurement_sr(content: ReportContent) -> Attributes:
    return {**_build_document_attributes(content, "9001", "pneumonia score"), **build_measurement_tree(content)}


def build_text_sr(content: ReportContent) -> Attributes:
    return {**_build_document_attributes(content, "9002", "chest report"), **build_text_tree(content)}


def _build_document_attributes(content: ReportContent, series_number: str, description: str) -> Attributes:
    """`series_number` is high, so that a viewer lists the reports after the films."""
    references = {
        "CurrentRequestedProcedureEvidenceSequence": [*content.films, *content.dictations],
        "PredecessorDocumentsSequence": content.predecessors.references,
    }
    return {
        **source_attributes.extract_requests(content.source),
        **content.predecessors.get_series_attributes(),
        **{keyword: build_hierarchical_references(instances) for keyword, instances in references.items() if instances},
        "Modality": "SR",
        "SeriesNumber": series_number,
        "SeriesDescription": f"{DRAFT}: {description}",
        "ReferencedPerformedProcedureStepSequence": [],
        "PerformedProcedureCodeSequence": content.header.get("ProcedureCodeSequence", []),
        "CompletionFlag": "PARTIAL",
        "VerificationFlag": "UNVERIFIED",
        "PreliminaryFlag": "PRELIMINARY",
    }
