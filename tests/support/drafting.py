"""The shipped lexicon, templates and corpus, loaded without a bundle, and helpers that run the guard with them."""

from cxrd_export import DATA_DIRECTORY
from cxrd_models.datasets.reports import Report
from cxrd_models.drafting.grounding.findings import ParsedFindings
from cxrd_models.drafting.grounding.lexicon import Lexicon
from cxrd_models.drafting.grounding.text_guard import filter_supported_sentences, ground_in_findings
from cxrd_models.drafting.retrieval import read_corpus
from cxrd_models.drafting.templates import TextTemplates
from cxrd_models.report_text import split_sections

LEXICON = Lexicon(DATA_DIRECTORY / "lexicon.toml")
TEMPLATES = TextTemplates.load(DATA_DIRECTORY)
CORPUS = list(read_corpus(DATA_DIRECTORY / "corpus.jsonl"))
ALL_CLEAR = TEMPLATES.findings.all_clear


def ground_draft(findings, draft="", lexicon=LEXICON):
    parsed = ParsedFindings(split_sections(findings).findings, lexicon)
    return ground_in_findings(draft, "model", parsed, TEMPLATES.findings)


def is_supported(findings, sentence):
    return bool(filter_supported_sentences(sentence, ParsedFindings(findings, LEXICON)))


def make_site_reports(count):
    """Return `count` synthetic reports in a distinctive style. Those with an even ID are normal."""
    reports = []
    for number in range(count):
        if number % 2:
            findings, impression = f"A {number} mm nodule lies in the left lung.", f"1. Left {number} mm nodule."
        else:
            findings, impression = "The heart is not big and both lungs are clear.", "1. Negative for active disease."
        reports.append(Report(number, findings, impression, frozenset({f"ACC{number}"}), {}))
    return reports
