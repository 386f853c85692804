"""Decide whether a drafted sentence says what a clause of the findings says."""

import re
from collections.abc import Sequence

from cxrd_models.drafting.grounding.grammar import get_classes, matches_rule
from cxrd_models.drafting.grounding.self_corrections import group_attributes
from cxrd_models.drafting.grounding.tokens import Token, collect_terms, has_class

# A denial of the key also denies these.
_NARROWER_TERMS = {
    "opacity": {"consolidation", "infiltrate", "airspace disease", "pneumonia"},
    "airspace disease": {"consolidation", "infiltrate", "pneumonia"},
    "infiltrate": {"consolidation", "pneumonia"},
    "consolidation": {"pneumonia"},
}
_UNRESTRICTIVE_TERMS = {"airspace", "lung", "alveolar", "pleura"}


def is_rewording(text: str, tokens: Sequence[Token], source_text: str, source_tokens: Sequence[Token]) -> bool:
    """Return whether `tokens` have exactly the content of `source_tokens`, as a well-formed phrase.

    Only a single finding with its attributes may be reordered. An interpretation after it must have the same words.
    """
    if source_text.endswith("-"):  # This may mean "absent".
        return False
    (phrase, rest), (source_phrase, source_rest) = _split_interpretation(tokens), _split_interpretation(source_tokens)
    if _list_content(text, rest) != _list_content(source_text, source_rest) or has_class(
        rest[-1:], "article", "the", "in", "of", "be"
    ):
        return False
    if sorted(_list_content(text, phrase)) != sorted(_list_content(source_text, source_phrase)):
        return False
    # With two sides or two sizes, the order decides which belongs to what.
    attributes = group_attributes(source_phrase)
    if any(len(values) > 1 for kind, values in attributes.items() if kind != "level"):
        return False
    return matches_rule(phrase, "reworded_phrase") and is_rewordable(source_tokens)


def is_rewordable(tokens: Sequence[Token]) -> bool:
    """Return whether `tokens` are one finding with its attributes, and at most an interpretation after it."""
    return matches_rule(_split_interpretation(tokens)[0], "source_phrase")


def _split_interpretation(tokens: Sequence[Token]) -> tuple[Sequence[Token], Sequence[Token]]:
    """Split `tokens` before a word such as "likely", and drop a comma or "which" between the parts."""
    index = next((index for index, token in enumerate(tokens) if token.word_class == "link"), len(tokens))
    end = index
    while end and tokens[end - 1].word_class in ("comma", "which", "be"):
        end -= 1
    return tokens[:end], tokens[index:]


def _list_content(text: str, tokens: Sequence[Token]) -> list[str]:
    """Return the terms of `tokens` in order. A finding in the plural differs from one in the singular."""
    terms = []
    for token in tokens:
        is_plural = token.word_class in get_classes("abnormal") and re.search(
            r"(?i)[^isu]s$", text[token.start : token.end]
        )
        terms += [*token.terms, *(["plural"] if is_plural else [])]
    return terms


def list_denials(tokens: Sequence[Token]) -> list[set[str]]:
    """Return the terms of each item that a normal clause denies. A location outside the list restricts every item."""
    start = next((index for index, token in enumerate(tokens) if token.word_class == "no"), len(tokens) - 1)
    if start == len(tokens) - 1:
        return (
            [collect_terms(tokens) - collect_terms(tokens, ["no", "none", "absent"])]
            if matches_rule(tokens, "denial") and not has_class(tokens, "and", "or")
            else []
        )
    end = next(
        (
            index
            for index in range(start, len(tokens))
            if tokens[index].word_class in ("in", "of", "over", "to", "to_suggest")
        ),
        len(tokens),
    )
    shared = collect_terms(
        [*tokens[:start], *tokens[end:]], get_classes("place", "anatomy", "prior", "technique", "narrative")
    )
    shared |= collect_terms(tokens, ["side", "change", "qualifier"]) - {"specifically", "grossly"}
    items: list[list[Token]] = [[]]
    for token in tokens[start + 1 : end]:
        if token.word_class not in ("comma", "or"):
            items[-1].append(token)
        elif has_class(items[-1], *get_classes("denied_head")):
            items.append([])
    ignored = collect_terms(tokens, ["idle", "evidence", "bilateral", "redaction"]) | {"specifically", "grossly"}
    return [(collect_terms(item) | shared) - ignored for item in items if item]


def is_denied(item: set[str], source_items: Sequence[set[str]], *, is_literal: bool) -> bool:
    """Return whether one of `source_items` denies all that `item` denies. If `is_literal`, it must name the finding."""
    for source in source_items:
        remainder = source - item - _UNRESTRICTIVE_TERMS
        is_broader = (
            not is_literal and len(remainder) == 1 and not item.isdisjoint(_NARROWER_TERMS.get(min(remainder), ()))
        )
        added = item - source - _UNRESTRICTIVE_TERMS - {"acute"}
        is_same = len(added) == 1 if is_broader else not remainder and not added
        # "No pleural disease" does not support "no disease".
        keeps_organ = source <= item or item.isdisjoint({"abnormality", "disease", "process", "finding"})
        if source - _UNRESTRICTIVE_TERMS and is_same and keeps_organ:
            return True
    return False
