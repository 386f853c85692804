"""Quote the clauses that a draft must state, most urgent first."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cxrd_models.drafting.grounding.addenda import ADDENDUM_PREFIX
from cxrd_models.drafting.grounding.clauses import Clause, Statement, is_dependent
from cxrd_models.drafting.grounding.grammar import Category, get_classes, list_affirmed_tokens
from cxrd_models.drafting.grounding.quotation import quote_tokens
from cxrd_models.drafting.grounding.tokens import Token, has_class

_SIDE_REFERENCE = re.compile(r"(?i)\b(?:(?:that|this|same) side|ipsilateral)\b")
_SURGICAL_SITE = re.compile(
    r"(?i)\b(?:the|this|that) (?:(?:surgical|operative|resection|bronchial) )?"
    r"(?:space|cavity|stump|site|bed|wound|anastomosis|graft|staple line|remaining|solitary|operated)\b"
)


@dataclass(frozen=True, eq=False)
class Passage:
    """The part of a statement that a draft must state."""

    statement: Statement
    tokens: tuple[Token, ...]
    text: str


def build_passages(
    clauses_by_statement: Mapping[Statement, Sequence[Clause]], first: Statement | None
) -> list[Passage]:
    """Return a passage for each statement. One that depends on another stays after it.

    `first` is the first statement of the findings.
    """
    groups: list[list[Statement]] = []
    for statement in clauses_by_statement:
        if groups and is_continuation(statement, groups[-1][-1]):
            groups[-1].append(statement)
        else:
            groups.append([statement])
    is_chronological = any(statement.text.startswith(ADDENDUM_PREFIX) for statement in clauses_by_statement)
    if not is_chronological:
        groups.sort(
            key=lambda group: min(
                _rank_urgency(clause, is_first=statement is first)
                for statement in group
                for clause in clauses_by_statement[statement]
            )
        )
    passages: dict[Statement | str, Passage] = {}  # A repeated sentence is stated once.
    for statement in (statement for group in groups for statement in group):
        clauses = clauses_by_statement[statement]
        # A heading, or a side or subject in an omitted clause, may apply to what follows it.
        is_cut = not is_dependent(clauses[0].tokens) and not has_class(statement.clauses[0].tokens, "colon", "side")
        start, end = clauses[0].tokens[0].start if is_cut else 0, clauses[-1].tokens[-1].end
        tokens = tuple(token for token in statement.tokens if start <= token.start < end)
        text = quote_tokens(statement.text, tokens)
        passages[statement if is_dependent(tokens) else text] = Passage(statement, tokens, text)
    return list(passages.values())


def _rank_urgency(clause: Clause, *, is_first: bool) -> int:
    """Return 0 for a critical finding or a misplaced device, and a higher number for less urgent text."""
    category, tokens = clause
    if category is not Category.UNRECOGNISED:
        return 3 if category is Category.MINOR else 4
    affirmed = list_affirmed_tokens(tokens)
    if is_first and is_dependent(tokens) and has_class(tokens, "resolved", "change", "stable", "pronoun"):
        return -1  # After another statement, it would seem to describe that one.
    if has_class(affirmed, "critical") and not is_past(tokens):
        return 0
    if has_class(affirmed, *get_classes("any_device")):
        if has_class(affirmed, "fault", "lobe"):
            return 0
        is_in_position = has_class(affirmed, *get_classes("device_site")) and not has_class(affirmed, "to")
        is_line_in_heart = has_class(affirmed, "venous_line") and has_class(affirmed, "cardiac_site")
        return 2 if is_in_position and not is_line_in_heart else 1
    if has_class(affirmed, *get_classes("subject_noun")) or has_class(tokens, "landmark"):
        return 1
    if not has_class(affirmed, "unknown"):
        return 4
    return 2 if is_first else 1  # The first is often history.


def has_current_finding(tokens: Sequence[Token]) -> bool:
    """Return whether an unrecognised clause seems to report an abnormality of this film."""
    seems_normal = has_class(tokens, "normal") and not has_class(tokens, "except", "but", "with", "comma", "not")
    subject_classes = get_classes("topic" if seems_normal else "subject_noun")
    return has_class(list_affirmed_tokens(tokens), *subject_classes) and not is_past(tokens)


def is_past(tokens: Sequence[Token]) -> bool:
    return has_class(tokens, "past") or (
        has_class(tokens, "prior")
        and has_class(tokens, "was", "seen", "shows")
        and not has_class(tokens, "be", "there", "stable", "change")
    )


def needs_previous_side(statement: Statement, previous: Statement) -> bool:
    """Return whether `statement` may have the side of `previous`: "Left lobectomy. The space fills"."""
    return (
        has_class(previous.tokens, "side")
        and (has_class(previous.tokens, "procedure") or bool(_SIDE_REFERENCE.search(statement.text)))
        and not has_class(statement.tokens, "side", "bilateral")
        and statement.has_only(Category.UNRECOGNISED)
    )


def has_procedure_reference(statement: Statement, earlier: Statement) -> bool:
    """Return whether `statement` names a site, such as "the stump", that only the procedure in `earlier` identifies."""
    return has_class(earlier.tokens, "procedure") and bool(_SURGICAL_SITE.search(statement.text))


def is_continuation(statement: Statement, previous: Statement) -> bool:
    """Return whether `statement` must stay directly after `previous`."""
    return (
        is_dependent(statement.tokens)
        or has_class(statement.tokens, "relation", "pronoun", "advice", "qualifier")
        or statement.tokens[0].word_class in ("but", "tip")
        or (has_class(statement.tokens, "colon") and not statement.affirmed_topics)
        or is_past(previous.tokens)
        or needs_previous_side(statement, previous)
        or has_procedure_reference(statement, previous)
        or not statement.affirmed_topics.isdisjoint(previous.affirmed_topics)
    )
