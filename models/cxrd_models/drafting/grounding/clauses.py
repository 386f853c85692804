"""Divide a statement into classified clauses."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cxrd_models.drafting.grounding.grammar import Category, classify_clause, get_classes, list_affirmed_tokens
from cxrd_models.drafting.grounding.tokens import Token, collect_terms, has_class, tokenise_text

FINDING_CATEGORIES = (Category.UNRECOGNISED, Category.MINOR)

_CONJUNCTIONS = ("comma", "and", "but", "semicolon", "with")
_CLAUSE_OPENERS = ("no", "there", "the")
_CLAUSE_ENDINGS = ("normal", "critical", "finding", "chest")  # in text without punctuation
_MAX_BOUNDARY_COUNT = 24  # A sentence with more is not divided, because the time grows with the square.


class Clause(NamedTuple):
    category: Category
    tokens: tuple[Token, ...]


@dataclass(frozen=True, eq=False)
class Statement:
    """One sentence or form field, with the headings that it needs and without its full stop.

    `addendum_number` is 0 in the original report. A statement that `is_correction` is stated even if it is normal.
    """

    text: str
    addendum_number: int = 0
    is_correction: bool = False

    @functools.cached_property
    def tokens(self) -> tuple[Token, ...]:
        return tokenise_text(self.text)

    @functools.cached_property
    def clauses(self) -> list[Clause]:
        return _split_clauses(self.tokens)

    @functools.cached_property
    def affirmed_topics(self) -> set[str]:
        """The terms of the findings and devices that the statement does not deny."""
        return collect_terms(list_affirmed_tokens(self.tokens), get_classes("topic"))

    def has_only(self, *categories: Category) -> bool:
        return all(clause.category in categories for clause in self.clauses)


def is_dependent(tokens: Sequence[Token]) -> bool:
    """Return whether `tokens` need the text before them: they refer to it, or have no subject of their own."""
    subject_classes = set(get_classes("subject_noun")) - {"state", "enlarged", "tip"} | {"gastric_site", "normal_situs"}
    noun_index = next((index for index, token in enumerate(tokens) if token.word_class in subject_classes), None)
    if noun_index is None:
        return not (has_class(tokens, "level") and has_class(tokens, "colon"))
    return has_class(tokens[:noun_index], "pronoun", "possessive", "which", "except", "tip") or (
        tokens[0].word_class in ("be", "was", "link", "but", "with", "or", "state")
        and not has_class(tokens, *get_classes("topic"))
    )


def _split_clauses(tokens: tuple[Token, ...]) -> list[Clause]:
    """Return the fewest recognised clauses that consume `tokens`.

    If there are none, one clause is unrecognised: all of `tokens`, less the independent normal clauses at either end.
    """
    undivided = Clause(classify_clause(tokens), tokens)
    boundaries = _list_boundaries(tokens)
    if undivided.category not in FINDING_CATEGORIES or not 0 < len(boundaries) <= _MAX_BOUNDARY_COUNT:
        return [undivided]
    # "The bones are intact, with mild spondylosis" is a minor finding as a whole, and none when it is divided.
    if clauses := _parse_prefixes(tokens, boundaries, FINDING_CATEGORIES).get(len(tokens)):
        return clauses
    if undivided.category is Category.MINOR:
        return [undivided]
    prefixes = _parse_prefixes(tokens, boundaries)
    if len(tokens) in prefixes:
        return prefixes[len(tokens)]
    leading, start = [], 0
    for end, next_start in boundaries:
        if next_start in prefixes and _can_omit_leading(
            prefixes[next_start], tokens[end:next_start], tokens[next_start:]
        ):
            leading, start = prefixes[next_start], next_start
    for end, next_start in boundaries:
        suffix = tokens[next_start:]
        if end > start and _can_omit_trailing(tokens[start:end], tokens[end:next_start], suffix):
            trailing = _parse_prefixes(suffix, _list_boundaries(suffix)).get(len(suffix), [])
            if trailing and all(clause.category is Category.NORMAL for clause in trailing):
                return [*leading, Clause(Category.UNRECOGNISED, tokens[start:end]), *trailing]
    return [*leading, Clause(Category.UNRECOGNISED, tokens[start:])]


def _list_boundaries(tokens: Sequence[Token]) -> list[tuple[int, int]]:
    """Return the end index of a clause and the start index of the next, wherever a clause may end."""
    boundaries = []
    for index in range(1, len(tokens)):
        if tokens[index - 1].word_class in _CONJUNCTIONS:
            continue
        next_start = index
        while next_start < len(tokens) and tokens[next_start].word_class in _CONJUNCTIONS:
            next_start += 1
        is_run_on = (
            tokens[index].word_class in get_classes("anatomy") and tokens[index - 1].word_class in _CLAUSE_ENDINGS
        )
        is_opener = tokens[index].word_class in _CLAUSE_OPENERS and tokens[index - 1].word_class not in ("in", "of")
        if next_start > index or is_run_on or is_opener:
            boundaries.append((index, next_start))
    return boundaries


def _parse_prefixes(
    tokens: tuple[Token, ...], boundaries: list[tuple[int, int]], excluded: Sequence[Category] = ()
) -> dict[int, list[Clause]]:
    """Return, for each index that recognised clauses can reach, the fewest that do. None is `excluded`."""
    clauses_by_index: dict[int, list[Clause]] = {0: []}
    for end, next_start in [*boundaries, (len(tokens), len(tokens))]:
        options = []
        for start, clauses in clauses_by_index.items():
            clause = Clause(classify_clause(tokens[start:end]), tokens[start:end])
            if start < end and clause.category not in excluded and _can_append(clauses, clause):
                options.append([*clauses, clause])
        if options:
            clauses_by_index[next_start] = min(options, key=len)
    return clauses_by_index


def _can_append(clauses: list[Clause], clause: Clause) -> bool:
    if clause.category in (Category.UNRECOGNISED, Category.ILLEGIBLE):
        return False
    if not clauses or clause.category is Category.NORMAL:
        return True
    # In "No effusion, scarring" the scarring may be denied too, and in "History of asthma, scarring" it may be history.
    is_open_list = has_class(clauses[-1].tokens, "no", "history")
    return not is_open_list or clause.tokens[0].word_class in ("there", "the")


def _can_omit_leading(clauses: list[Clause], conjunctions: Sequence[Token], rest: Sequence[Token]) -> bool:
    # A side or a heading may apply to the rest.
    if not rest or any(
        clause.category not in (Category.NORMAL, Category.TECHNICAL)
        or has_class(clause.tokens, "colon", "side", "prior")
        for clause in clauses
    ):
        return False
    is_new_clause = rest[0].word_class == "there" or (rest[0].word_class == "the" and has_class(rest, "be", "shows"))
    return (is_new_clause or has_class(conjunctions, "semicolon")) and not is_dependent(rest)


def _can_omit_trailing(rest: Sequence[Token], conjunctions: Sequence[Token], suffix: Sequence[Token]) -> bool:
    if not suffix or has_class(conjunctions, "with") or suffix[0].terms == ("without",):
        return False
    if has_class(conjunctions, "semicolon"):
        return True
    if not conjunctions and rest[-1].word_class not in get_classes("subject_noun", "place"):
        return False
    if suffix[0].word_class in ("there", "no"):
        # In "Prior CT showed a nodule and no effusion" the denial is part of the first clause.
        return not has_class(rest, "prior", "past") or suffix[0].word_class == "there"
    # In "The nodule and the heart are unchanged" both share the verb.
    return (
        has_class(suffix, "be")
        and (not conjunctions or has_class(rest, "be", "there", "shows"))
        and not is_dependent(suffix)
    )
