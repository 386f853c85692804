"""Open-i's reports with their MeSH terms, as the reference for mined labels."""

import json
import re
from collections import Counter
from typing import NamedTuple

from tests.support.requirements import require_shared_path

MESH_PATTERNS = {
    "Pneumonia": "pneumonia|consolidation|airspace disease",
    "Pleural Effusion": "pleural effusion",
    "Cardiomegaly": "cardiomegaly",
    "Pneumothorax": "pneumothorax",
}
_REPORT_TEMPLATE = (
    "EXAM: Chest, two views\nINDICATION: Cough. Rule out pneumonia or pneumothorax.\nCOMPARISON: None.\n"
    "FINDINGS: {findings}\nIMPRESSION: {impression}\nElectronically signed by A. Reader"
)


class CodedReport(NamedTuple):
    text: str
    mesh_terms: list[str]


def read_coded_reports(split):
    """Return the reports of `split`, each with an added history that names findings."""
    rows = map(json.loads, require_shared_path(f"data/reports/{split}.jsonl").read_text().splitlines())
    return [CodedReport(_REPORT_TEMPLATE.format_map(row), row["mesh"]) for row in rows]


def count_outcomes(reports, labels, finding):
    """Count each status of `finding` among the reports whose terms code it, and among the others."""
    coded, uncoded = Counter(), Counter()
    for report, report_labels in zip(reports, labels, strict=True):
        is_coded = any(re.match(MESH_PATTERNS[finding], term.lower()) for term in report.mesh_terms)
        (coded if is_coded else uncoded)[report_labels[finding].status if report_labels else "uncertain"] += 1
    return coded, uncoded
