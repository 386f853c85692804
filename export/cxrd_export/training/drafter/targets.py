"""The text that the drafter is trained to write for a report's findings."""

from cxrd_models.drafting.grounding.clauses import Statement
from cxrd_models.drafting.grounding.findings import ParsedFindings
from cxrd_models.drafting.grounding.grammar import get_classes, list_affirmed_tokens
from cxrd_models.drafting.grounding.layout import split_statements
from cxrd_models.drafting.grounding.quotation import format_sentence
from cxrd_models.drafting.grounding.text_guard import filter_supported_sentences, join_sentences
from cxrd_models.drafting.grounding.tokens import collect_terms


def build_target(impression: str, findings: ParsedFindings) -> str:
    """Return `impression` without any finding, name or date that `findings` lack. The result may be empty.

    The guard's own draft is not the target: it quotes most passages, so a model trained on it would learn to copy.
    """
    sentences = [_select_sentence(statement, findings) for statement in split_statements(impression)]
    return join_sentences(list(dict.fromkeys(filter(None, sentences))), impression)


def _select_sentence(statement: Statement, findings: ParsedFindings) -> str:
    """Return `statement` if it adds nothing to `findings`, or else the passage on the same subject, or else ""."""
    terms = collect_terms(statement.tokens)
    required_terms = collect_terms(token for passage in findings.passages for token in passage.tokens)
    if (terms and terms <= required_terms) or filter_supported_sentences(statement.text, findings):
        return format_sentence(statement.text)
    subjects = collect_terms(list_affirmed_tokens(statement.tokens), get_classes("subject_noun"))
    passages = [passage for passage in findings.passages if subjects & collect_terms(passage.tokens)]
    return max(passages, key=lambda passage: len(terms & collect_terms(passage.tokens))).text if passages else ""
