"""`cxrd adapt drafter --method corpus`: write a copy of a bundle whose corpus is a site's reports."""

import logging
from collections.abc import Sequence
from pathlib import Path

from cxrd_models.bundle.reader import DRAFTER, Bundle
from cxrd_models.bundle.writer import copy_bundle_for_update
from cxrd_models.datasets.reports import Report
from cxrd_models.drafting.grounding.tokens import is_supported_language
from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.prompt_builder import MAX_SECTION_CHARACTERS, is_within_length_limit
from cxrd_models.drafting.retrieval import CORPUS_FILE, parse_observations, read_corpus, write_corpus
from cxrd_models.errors import SetupError

log = logging.getLogger(__name__)

_LANGUAGE_SAMPLE_SIZE = 200


def adapt_corpus(reports: Sequence[Report], bundle: Bundle, output_directory: Path) -> Bundle:
    """Write a copy of `bundle` to `output_directory`, with `reports` as its corpus."""
    with copy_bundle_for_update(bundle, output_directory, {}) as staging_directory:
        write_corpus(staging_directory / DRAFTER, build_site_corpus(reports, bundle))
    return Bundle(output_directory)


def build_site_corpus(reports: Sequence[Report], bundle: Bundle) -> list[CorpusExample]:
    """Return the bundle's image-only examples, which no dictated report can replace, and an example for each report.

    Raise SetupError if most of `reports` are not in English.
    """
    usable_reports = [report for report in reports if is_within_length_limit(report.findings, report.impression)]
    if skipped_count := len(reports) - len(usable_reports):
        log.warning("Skipped %d reports with a section over %d characters", skipped_count, MAX_SECTION_CHARACTERS)
    _check_language(usable_reports)
    examples = [
        example for example in read_corpus(bundle.path / DRAFTER / CORPUS_FILE) if not example.draft_input.findings
    ]
    for number, report in enumerate(usable_reports, 1):
        description = parse_observations(report.cells.get("observations", ""))
        draft_input = DraftInput(report.findings, description, study_identifiers=report.study_identifiers)
        origin = report.cells.get("origin", "site")
        # Results list examples by ID, so the site's own ID, which may be an accession number, is not used.
        examples.append(CorpusExample(f"site-{number}", origin, draft_input, report.impression))
    return examples


def _check_language(reports: Sequence[Report]) -> None:
    sample = reports[:: len(reports) // _LANGUAGE_SAMPLE_SIZE + 1]
    supported_count = sum(is_supported_language(report.findings) for report in sample)
    if supported_count <= len(sample) / 2:
        raise SetupError(
            "Most of these reports are not in English "
            f"({len(sample) - supported_count} of {len(sample)} sampled), so no draft could use them. "
            "Check that they are reports of chest films, and that the findings column holds findings."
        )
