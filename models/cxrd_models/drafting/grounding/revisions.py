"""Revise or remove the earlier statements that one statement of an addendum refers to."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from cxrd_models.drafting.grounding.clauses import Statement, is_dependent
from cxrd_models.drafting.grounding.grammar import GRAMMAR, Category, get_classes, list_affirmed_tokens
from cxrd_models.drafting.grounding.self_corrections import CUES, group_attributes, substitute_attributes
from cxrd_models.drafting.grounding.tokens import collect_terms, has_class, tokenise_text
from cxrd_models.errors import FindingsDeclinedError

_EQUIVALENT_TOPICS = [set(terms.split(", ")) for terms in GRAMMAR["equivalent_topics"]]
_NON_FINDING_CATEGORIES = (Category.NORMAL, Category.TECHNICAL, Category.HISTORY)


def revise_target(
    earlier: list[Statement], statement: Statement, is_correction: bool
) -> tuple[list[Statement], Statement | None]:
    """Return `earlier` as `statement` revises it, and `statement` unless they now say all that it says."""
    targets = list_targets(earlier, statement)
    if not targets or has_cue([statement], "addition", "retraction"):
        return earlier, statement
    target = targets[0]
    others = [other for other in earlier if other is not target]
    is_device = (
        len(targets) == 1 and not has_class_in_any(targets, "abnormal") and has_class_in_any([statement], "any_device")
    )
    if is_device and (
        target.has_only(Category.DEVICE) or has_class_in_any([statement], "device_site", "place", "fault")
    ):
        if not has_class_in_any([statement], "named_device"):
            name_end = next(
                (token.end for token in target.tokens if token.word_class in get_classes("any_device")), None
            )
            statement = replace(statement, text=f"{target.text[:name_end]}: {statement.text}")
        return others, replace(statement, is_correction=True)
    if substituted := _apply_attributes(earlier, statement, is_correction):
        return substituted, None if _is_absorbed(statement, substituted) else statement
    is_restated = len(targets) == 1 and collect_terms(target.tokens) <= collect_terms(
        list_affirmed_tokens(statement.tokens)
    )
    return others if is_restated else earlier, statement


def _apply_attributes(earlier: list[Statement], statement: Statement, is_correction: bool) -> list[Statement] | None:
    """Return `earlier` with the side, size or other attribute that `statement` corrects, or None if there is none."""
    text = CUES["contrast"].sub("", statement.text)
    tokens = list_affirmed_tokens(tokenise_text(CUES["emphasis"].sub("", text)))
    targets = list_targets(earlier, Statement(text))
    new_by_kind = group_attributes(tokens)
    new_tokens = [
        token
        for target in targets
        for kind, old_tokens in group_attributes(target.tokens).items()
        if not collect_terms(new_by_kind.get(kind, [])) <= collect_terms(old_tokens)
        for token in new_by_kind[kind]
    ]
    if not new_tokens:
        return None
    target = targets[0]
    substituted = substitute_attributes(target.text, new_tokens, text)
    # "The nodule measured 7 mm in 2021" corrects nothing. Without a cue, the sentence must be fully understood.
    is_plain = has_class(tokens[:3], "the") and not has_class(tokens, "was", "unknown")
    is_definite = (is_correction or text != statement.text or is_plain) and not has_class(
        tokens, "past", "prior", "time"
    )
    # Another finding on the corrected side may have the same error.
    old_sides = collect_terms(target.tokens, ["side"]) if has_class(new_tokens, "side") else set()
    shares_side = any(old_sides & collect_terms(item.tokens) for item in list_findings(earlier) if item is not target)
    # One side may be part of a bilateral finding, and a second correction may undo the first.
    is_ambiguous = has_class(new_tokens, "side") and (
        target.is_correction or (has_class(target.tokens, "bilateral") and text == statement.text)
    )
    if len(targets) > 1 or not substituted or not is_definite or shares_side or is_ambiguous:
        raise make_uncertain_error()
    remaining = [item for item in earlier if not (old_sides and item.has_only(Category.NORMAL))]
    return replace_statement(remaining, target, substituted)


def _is_absorbed(statement: Statement, current: Sequence[Statement]) -> bool:
    """Return whether the corrected statements in `current` say all that `statement` says about the film."""
    text = CUES["report_words"].sub("", CUES["correction"].sub("", CUES["contrast"].sub("", statement.text)))
    corrected_terms = collect_terms(token for other in current if other.is_correction for token in other.tokens)
    return collect_terms(tokenise_text(text)) - {"and", "was", "were"} <= corrected_terms


def remove_retracted(earlier: list[Statement], added: Sequence[Statement]) -> list[Statement]:
    """Return `earlier` without the findings that the statements of `added` deny or explain away."""
    mentioned = _expand_topics({topic for statement in added for topic in _collect_topics(statement)})
    retracted: set[Statement] = set()
    for statement in added:
        denied = _expand_topics(_collect_topics(statement) - statement.affirmed_topics) - statement.affirmed_topics
        if has_class(statement.tokens, "qualifier", "change", "relation"):  # "No other nodule" retracts none.
            denied = set()
        explanation = CUES["explanation"].search(statement.text)
        sides = collect_terms(statement.tokens, ["side"])
        for target in list_targets(earlier, statement):
            target_sides = collect_terms(target.tokens, ["side"])
            if (sides and target_sides and sides.isdisjoint(target_sides)) or not (
                explanation or denied & target.affirmed_topics
            ):
                continue
            is_doubted = explanation and CUES["doubt"].search(statement.text[: explanation.end()])
            is_one_of_two = sides and (has_class(target.tokens, "bilateral") or len(target_sides) > 1)
            if is_doubted or is_one_of_two or (mentioned and not target.affirmed_topics <= mentioned):
                raise make_uncertain_error()
            retracted.add(target)
    for previous, statement in pairwise(earlier):
        if previous in retracted and is_dependent(statement.tokens) and not has_class(statement.tokens, "advice"):
            retracted.add(statement)
    return [statement for statement in earlier if statement not in retracted]


def _is_advice(statement: Statement) -> bool:
    return has_class(statement.tokens, "advice") or statement.text.lower().startswith("suggest ")


def remove_advice(current: list[Statement], earlier: list[Statement], added: list[Statement]) -> list[Statement]:
    """Return `current` without the `earlier` advice, which was given for findings that have since changed."""
    advice = [item for item in current if item in earlier and _is_advice(item)]
    if advice and (not any(map(_is_advice, added)) or any(item.affirmed_topics for item in advice)):
        raise make_uncertain_error()
    return [statement for statement in current if statement not in advice]


def require_unambiguous_interpretations(earlier: list[Statement], added: list[Statement]) -> None:
    """Raise FindingsDeclinedError if `added` may revise the diagnosis or hedge of an `earlier` finding ambiguously.

    Otherwise the finding is quoted in full before the addendum. Truncating it could remove a valid diagnosis or hedge.
    """
    is_reopened = has_class_in_any(added, "link", "concern", "not", "no", "pronoun", "which", "abnormal")
    if not is_reopened or has_cue(added[:1], "addition"):
        return
    affirmed_topics = {topic for statement in added for topic in statement.affirmed_topics}
    for finding in list_findings(earlier):
        link = next((token for token in finding.tokens if token.word_class in ("link", "concern")), None)
        if not link or finding.addendum_number:
            continue
        description = Statement(re.sub(r"(?:[ ,]|\b(?:which|that|is|are)\b)*$", "", finding.text[: link.start]))
        if affirmed_topics & (finding.affirmed_topics - description.affirmed_topics):
            continue
        refers_back = any(finding in list_targets(earlier, item) for item in added) or len(list_findings(earlier)) == 1
        may_be_denied = not description.affirmed_topics and has_class_in_any(added, "no")
        if not refers_back or may_be_denied or is_dependent(description.tokens):
            raise make_uncertain_error()


def list_targets(earlier: Sequence[Statement], statement: Statement) -> list[Statement]:
    """Return the `earlier` statements that report a finding or device that `statement` names or refers to."""
    topics = _expand_topics(_collect_topics(statement))
    findings = [finding for finding in list_findings(earlier) if finding.affirmed_topics]
    if not topics:
        is_reference = is_dependent(statement.tokens) and not has_class(statement.tokens[:3], "advice")
        return findings if len(findings) == 1 and is_reference else []
    devices = [finding for finding in findings if has_class_in_any([finding], "any_device")]
    if (
        len(devices) == 1
        and has_class_in_any([statement], "device", "tip")
        and not has_class_in_any([statement], "named_device")
    ):
        return devices
    return [finding for finding in findings if finding.affirmed_topics & (topics - {"tip"})]


def list_findings(statements: Sequence[Statement]) -> list[Statement]:
    return [statement for statement in statements if not statement.has_only(*_NON_FINDING_CATEGORIES)]


def _expand_topics(topics: set[str]) -> set[str]:
    return topics.union(*(group for group in _EQUIVALENT_TOPICS if topics & group))


def _collect_topics(statement: Statement) -> set[str]:
    return collect_terms(statement.tokens, get_classes("topic"))


def replace_statement(statements: list[Statement], old: Statement, text: str) -> list[Statement]:
    return [replace(old, text=text, is_correction=True) if statement is old else statement for statement in statements]


def has_cue(statements: Sequence[Statement], *cues: str) -> bool:
    return any(CUES[cue].search(statement.text) for statement in statements for cue in cues)


def has_class_in_any(statements: Sequence[Statement], *names: str) -> bool:
    return any(has_class(statement.tokens, *get_classes(*names)) for statement in statements)


def make_uncertain_error() -> FindingsDeclinedError:
    return FindingsDeclinedError("An addendum changes the findings, and it is uncertain which of them still apply.")
