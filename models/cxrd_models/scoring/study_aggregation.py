"""Combining the analyses of a study's films into one result."""

from collections.abc import Sequence
from dataclasses import replace

from cxrd_models.results import Analysis, Sentence


def get_severity_key(analysis: Analysis) -> tuple[bool, float]:
    """Return a sort key whose maximum is the study's deciding film.

    A positive outranks a higher score, because a film without an age may have a different threshold.
    """
    return analysis.primary_score.present, analysis.primary_score.value


def combine_analyses(deciding: Analysis, others: Sequence[Analysis]) -> Analysis:
    """Add to `deciding` each secondary finding that is positive only in `others`, so it is not reported absent."""
    added_scores = {
        finding: score
        for analysis in others
        for finding, score in analysis.secondary_scores.items()
        if score and score.present and finding not in deciding.positive_findings
    }
    if not added_scores:
        return deciding
    sentence_by_evidence = {sentence.evidence: sentence for analysis in others for sentence in analysis.draft.sentences}
    added_sentences = (
        Sentence("On another film of the study:", "rule"),
        *(sentence_by_evidence[(finding,)] for finding in added_scores),
    )
    draft = replace(
        deciding.draft,
        impression=" ".join([deciding.draft.impression, *(sentence.text for sentence in added_sentences)]),
        sentences=deciding.draft.sentences + added_sentences,
    )
    scores = {finding: added_scores.get(finding, score) for finding, score in deciding.scores.items()}
    return replace(deciding, scores=scores, draft=draft, findings_from_other_films=tuple(added_scores))
