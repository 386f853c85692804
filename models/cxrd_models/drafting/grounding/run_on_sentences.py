"""Split dictation that has no punctuation into sentences. An ambiguous boundary is left unsplit."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from cxrd_models.drafting.grounding.clauses import Statement
from cxrd_models.drafting.grounding.grammar import Category, classify_clause, get_classes, matches_rule
from cxrd_models.drafting.grounding.tokens import Token, has_class
from cxrd_models.errors import FindingsDeclinedError

_MIN_TOKEN_COUNT = 10
_MAX_NORMAL_TOKEN_COUNT = 12
_MAX_OPENING_TOKEN_COUNT = 8
_MIN_OPENING_COUNT = 3  # An ordinary sentence may have fewer: "although adjacent ribs are sharp".
# After a denial, the next sentence needs its own predicate: "no effusion lung nodule or mass" is one list.
_OPENING = """there | no [denied_head denied_modifier] | advice | normal anatomy
| the? (side [lung paired] | bilateral [lung paired] | anatomy) part? (and anatomy part?)? [verb normal enlarged]"""
# "No pneumothorax large effusion" may be one list that lacks its "or", unless a location follows.
_OPENING_AFTER_DENIAL = """the | [large descriptor morphology nodular unknown]+ abnormal [in over the]* side
| [side measure cardinal mild moderate sided_lobe] [attribute_word unknown cardinal]* abnormal"""
# A sentence cannot end with one of these.
_INCOMPLETE_CLASSES = get_classes(
    "non_final", "no", "side", "bilateral", "level", "degree", "concern", "filler", "qualifier"
)
_STRAY_FULL_STOP = re.compile(r"\b(?:(?:is|are) no|the|of|and|or|with|is|are)\. +\w")


def require_reliable_punctuation(text: str) -> None:
    """Raise FindingsDeclinedError if `text` has full stops at pauses, which may separate a finding from its "no"."""
    if len(_STRAY_FULL_STOP.findall(text)) > 1:
        raise FindingsDeclinedError("The findings have full stops within sentences, so their meaning is uncertain.")


def split_run_on_sentences(statements: Sequence[Statement]) -> list[Statement]:
    """Return `statements`, with each normal clause within a run-on sentence as a statement of its own."""
    return [part for statement in statements for part in _split_statement(statement)]


def _split_statement(statement: Statement) -> list[Statement]:
    tokens = statement.tokens
    # Punctuation shows that the author marks boundaries. In a past tense, a normal clause may describe a prior study.
    if len(tokens) < _MIN_TOKEN_COUNT or has_class(tokens, "comma", "colon", "semicolon", "was", "past", "mask"):
        return [statement]
    if not any(clause.category is Category.UNRECOGNISED for clause in statement.clauses):
        return [statement]
    indices = sorted({0, *_find_boundaries(tokens), len(tokens)})
    return [
        replace(statement, text=statement.text[tokens[start].start : tokens[end - 1].end])
        for start, end in pairwise(indices)
    ]


def _find_boundaries(tokens: Sequence[Token]) -> Iterator[int]:
    """Yield the start and end index of each normal clause that is independent of the tokens on both sides."""
    openings = [index for index in range(1, len(tokens)) if _is_opening(tokens, index)]
    if len(openings) < _MIN_OPENING_COUNT:
        return
    previous_end = 0
    for start in [0, *openings]:
        # In "effusion left lung clear", the side may be the effusion's.
        takes_side = tokens[start].word_class == "side" and not has_class(tokens[previous_end:start], "side")
        if start < previous_end or (takes_side and start > previous_end):
            continue
        for end in [*openings, len(tokens)]:
            if 0 < end - start <= _MAX_NORMAL_TOKEN_COUNT and classify_clause(tokens[start:end]) is Category.NORMAL:
                yield from (start, end)
                previous_end = end
                break


def _is_opening(tokens: Sequence[Token], index: int) -> bool:
    """Return whether a sentence can end before `index`, and another start there."""
    if tokens[index - 1].word_class in _INCOMPLETE_CLASSES or tokens[index].word_class in ("filler", "qualifier"):
        return False
    following = tokens[index : index + _MAX_OPENING_TOKEN_COUNT]
    ends_denial = matches_rule(tokens[max(index - 2, 0) : index], "no denied_head") and not has_class(following, "or")
    rule = f"{_OPENING} | {_OPENING_AFTER_DENIAL}" if ends_denial else _OPENING
    return any(matches_rule(following[: length + 1], rule) for length in range(len(following)))
