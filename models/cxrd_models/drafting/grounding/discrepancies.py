"""Build the disagreements and notes that are shown beside a draft from findings, never in it."""

from collections.abc import Mapping

from cxrd_models.drafting.grounding.findings import ParsedFindings
from cxrd_models.drafting.grounding.grammar import GRAMMAR, Category, get_classes, list_affirmed_tokens
from cxrd_models.drafting.grounding.tokens import collect_terms
from cxrd_models.drafting.templates import TextTemplates
from cxrd_models.results import Score


def list_disagreements(
    findings: ParsedFindings, scores: Mapping[str, Score], templates: TextTemplates
) -> tuple[str, ...]:
    """Return a sentence for each of `scores` whose decision differs from what `findings` report."""
    affirmed_terms = _collect_affirmed_terms(findings) if scores else set()
    disagreements = []
    for finding, score in scores.items():
        observation = templates.observations[finding]
        is_reported = not observation.terms.isdisjoint(affirmed_terms)
        if score.present != is_reported:
            template = templates.findings.only_image if score.present else templates.findings.only_findings
            disagreements.append(template.format(observation.name))
    return tuple(disagreements)


def _collect_affirmed_terms(findings: ParsedFindings) -> set[str]:
    """Return what `findings` report, as the terms of `observations` in wording.toml."""
    affirmed_terms = set()
    for statement in findings.statements:
        for clause in statement.clauses:
            if clause.category in (Category.NORMAL, Category.HISTORY):
                continue
            tokens = list_affirmed_tokens(clause.tokens)
            terms = collect_terms(tokens) | {token.word_class for token in tokens if token.word_class != "finding"}
            affirmed_terms |= terms
            affirmed_terms.update(entry.term for entry in findings.lexicon.find_entries(statement.text, tokens))
            for term, alternatives in GRAMMAR["observation_terms"].items():
                if any(terms.issuperset(parts.split("+")) for parts in alternatives.split(", ")):
                    affirmed_terms.add(term)
    return affirmed_terms


def list_masking_notes(findings: ParsedFindings, templates: TextTemplates) -> tuple[str, ...]:
    """Return notes saying that `findings` have masked words, and which findings that leaves illegible."""
    if not findings.is_masked:
        return ()
    illegible_terms = dict.fromkeys(
        token.terms[0]
        for statement in findings.illegible_statements
        for token in statement.tokens
        if token.word_class in get_classes("critical", "finding", "opacity", "fracture", "lasting")
    )
    if not illegible_terms:
        return (templates.findings.masked,)
    return templates.findings.masked, templates.findings.illegible.format(", ".join(illegible_terms))
