"""Select among candidate drafts by minimum Bayes risk: the one that agrees best with all of them wins.

Retrieved impressions contribute the site's style, and generated ones the content of the findings.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from cxrd_models.drafting.inputs import CorpusExample
from cxrd_models.results import Draft

_SIMILARITY_EXPONENT = 5  # a reference's weight is its similarity to this power
_GENERATED_SIMILARITY = 0.25  # a generated draft has the weight of a retrieved report with this similarity


@dataclass(frozen=True)
class Neighbour:
    """A retrieved example, its `similarity` (0 to 1), and its impression grounded in this study's findings."""

    example: CorpusExample
    similarity: float
    draft: Draft


class _Reference(NamedTuple):
    """An impression that the candidates are compared with."""

    words: list[str]
    similarity: float


def compute_similarity(first: str, second: str) -> float:
    """Return the Jaccard similarity of two texts' words and bigrams. Bigrams distinguish radiologists' templates."""
    first_ngrams, second_ngrams = _collect_ngrams(first), _collect_ngrams(second)
    return len(first_ngrams & second_ngrams) / max(len(first_ngrams | second_ngrams), 1)


def rank_neighbours(neighbours: Sequence[Neighbour]) -> list[Neighbour]:
    """Return the most similar neighbour for each distinct draft, in descending order of agreement."""
    neighbour_by_impression: dict[str, Neighbour] = {}
    for neighbour in sorted(neighbours, key=lambda neighbour: -neighbour.similarity):
        neighbour_by_impression.setdefault(neighbour.draft.impression, neighbour)
    references = _build_references(neighbours)
    return sorted(
        neighbour_by_impression.values(), key=lambda neighbour: -_compute_agreement(neighbour.draft, references)
    )


def select_draft(generated: Sequence[Draft], neighbours: Sequence[Neighbour]) -> Draft:
    """Return the generated or retrieved draft with the highest agreement, or the first of several.

    All `generated` drafts have the same weight, so the neighbours decide between them.
    """
    references = [_Reference(_split_words(draft.impression), _GENERATED_SIMILARITY) for draft in generated]
    references += _build_references(neighbours)
    candidates = [*generated, *(neighbour.draft for neighbour in neighbours)]
    return max(candidates, key=lambda draft: round(_compute_agreement(draft, references), 9))


def _collect_ngrams(text: str) -> set[str | tuple[str, str]]:
    words = re.findall(r"[^\W_]+|\.", text.lower())
    return {*words, *pairwise(words)}


def _build_references(neighbours: Sequence[Neighbour]) -> list[_Reference]:
    return [_Reference(_split_words(neighbour.example.impression), neighbour.similarity) for neighbour in neighbours]


def _compute_agreement(draft: Draft, references: Sequence[_Reference]) -> float:
    """Return the weighted sum, over `references`, of half the ROUGE-L F-score of `draft`."""
    words = _split_words(draft.impression)
    return sum(
        reference.similarity**_SIMILARITY_EXPONENT
        * _compute_lcs_length(words, reference.words)
        / max(len(words) + len(reference.words), 1)
        for reference in references
    )


def _split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _compute_lcs_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the longest common subsequence. The bits of one integer hold a row of the usual table."""
    position_mask_by_word: dict[str, int] = {}
    for index, word in enumerate(first):
        position_mask_by_word[word] = position_mask_by_word.get(word, 0) | (1 << index)
    row = all_bits = (1 << len(first)) - 1
    for word in second:
        matches = row & position_mask_by_word.get(word, 0)
        row = ((row + matches) | (row - matches)) & all_bits
    return len(first) - row.bit_count()
