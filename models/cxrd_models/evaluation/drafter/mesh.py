"""Parse the MeSH terms that people assigned to Open-i's reports, and measure the labeller's agreement with them."""

import re
from collections.abc import Mapping, Sequence

from cxrd_models.evaluation.metrics import Json, compute_f1_by_label, summarise_flags
from cxrd_models.labelling.mentions import LabelledText
from cxrd_models.labelling.rules import LABEL_RULES

NORMAL_TERMS = ("normal",)
_TERM_PATTERNS = {
    finding: re.compile(rule["mesh"]) for finding, rule in LABEL_RULES["findings"].items() if "mesh" in rule
}
_SIDES_BY_QUALIFIER = {"left": {"left"}, "right": {"right"}, "bilateral": {"left", "right"}}


def parse_terms(cell: str) -> tuple[str, ...]:
    """Return the terms, in lower case, of a JSON list or of a list separated by `;` or `|`."""
    return tuple(filter(None, (term.strip(", ") for term in re.split(r"""[][;|"']""", cell.lower()))))


def map_terms_to_findings(terms: Sequence[str]) -> dict[str, set[str]]:
    """Return the sides of each of the labeller's findings that `terms` code."""
    sides_by_finding = {}
    for finding, pattern in _TERM_PATTERNS.items():
        if matching_terms := [term for term in terms if pattern.match(term)]:
            qualifiers = [qualifier for term in matching_terms for qualifier in term.split("/")]
            sides_by_finding[finding] = {
                side for qualifier in qualifiers for side in _SIDES_BY_QUALIFIER.get(qualifier, ())
            }
    return sides_by_finding


def measure_agreement(reports: Sequence[tuple[Mapping[str, set[str]], LabelledText]]) -> Json:
    """Compare each report's coded findings with the labels of its findings and impression, as the coders had both."""
    side_matches = []
    for sides_by_finding, labelled in reports:
        for finding, coded_sides in sides_by_finding.items():
            labelled_sides = {
                qualifier.value
                for mention in labelled.affirmed_mentions
                if mention.finding == finding
                for qualifier in mention.qualifiers
                if qualifier.value in _SIDES_BY_QUALIFIER
            }
            if coded_sides and labelled_sides:
                side_matches.append(labelled_sides == coded_sides)
    label_pairs = [(set(sides_by_finding), labelled.affirmed_findings) for sides_by_finding, labelled in reports]
    return {
        "reports": len(reports),
        **compute_f1_by_label(label_pairs, list(_TERM_PATTERNS)),
        "sides": summarise_flags(side_matches),
    }
