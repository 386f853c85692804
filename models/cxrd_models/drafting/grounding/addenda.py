"""Apply a report's addenda, which supersede the text before them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from cxrd_models.drafting.grounding.clauses import Statement
from cxrd_models.drafting.grounding.grammar import Category, get_classes, matches_rule
from cxrd_models.drafting.grounding.revisions import (
    has_class_in_any,
    has_cue,
    list_findings,
    list_targets,
    make_uncertain_error,
    remove_advice,
    remove_retracted,
    replace_statement,
    require_unambiguous_interpretations,
    revise_target,
)
from cxrd_models.drafting.grounding.self_corrections import CUES
from cxrd_models.drafting.grounding.tokens import collect_terms, has_class, tokenise_text
from cxrd_models.errors import FindingsDeclinedError

ADDENDUM_PREFIX = "Addendum: "


def apply_addenda(statements: Sequence[Statement]) -> list[Statement]:
    """Return `statements` without what their addenda supersede. Raise FindingsDeclinedError if that is uncertain."""
    original, *addenda = [list(block) for _, block in groupby(statements, lambda item: item.addendum_number)] or [[]]
    current = original
    for addendum in addenda:
        # What an earlier addendum removed cannot be restored if this one goes back on it.
        removed = [statement for statement in original if statement not in current]
        reopens_finding = any(list_targets(removed, statement) for statement in addendum)
        if reopens_finding or (removed and has_cue(addendum, "correction", "retraction", "agreement")):
            raise make_uncertain_error()
        current = _replace_report(addendum) if has_cue(addendum, "withdrawal") else _apply_addendum(current, addendum)
    return current


def _replace_report(addendum: list[Statement]) -> list[Statement]:
    """Return the statements with which `addendum` replaces the report that it withdraws."""
    withdrawals = [statement for statement in addendum if has_cue([statement], "withdrawal")]
    remaining = addendum[addendum.index(withdrawals[-1]) + 1 :]
    if has_class_in_any(withdrawals, "subject_noun", "prior") or not has_class_in_any(remaining, "subject_noun"):
        raise FindingsDeclinedError("An addendum withdraws the report, or says that it describes another study.")
    return remaining


def _apply_addendum(earlier: list[Statement], addendum: list[Statement]) -> list[Statement]:
    is_correction = has_cue(addendum, "correction")
    if any(statement.affirmed_topics for statement in addendum):
        earlier = [statement for statement in earlier if not _is_general_denial(statement)]
    current, added = list(earlier), []
    for statement in addendum:
        is_admission = has_cue([statement], "admission") and not has_class_in_any([statement], "subject_noun")
        if has_cue([statement], "header_correction") or (is_admission and current != earlier):
            continue
        if quoted := CUES["quoted_replacement"].search(statement.text):
            if quoted["old"] and (replaced := _replace_text(current, quoted["old"], quoted["new"])):
                current = replaced
                continue
            statement = replace(statement, text=quoted["new"])
        # "The lateral view is negative" has only technical words, but may retract a finding.
        is_background = statement.has_only(Category.TECHNICAL, Category.HISTORY) and not has_class(
            statement.tokens, "normal", "none"
        )
        if not is_background and not _is_remark(statement):
            current, remainder = revise_target(current, statement, is_correction)
            added += [remainder] if remainder else []
    revised = current
    current = remove_retracted(current, added)
    is_retraction = current != revised
    if current != earlier:
        current = remove_advice(current, earlier, added)
    elif has_cue(added, "cancellation") and list_findings(current):
        raise make_uncertain_error()
    untouched = [statement for statement in list_findings(current) if statement in earlier]
    if not is_retraction:
        require_unambiguous_interpretations(current, added)
    _require_no_conflict(untouched, added, addendum, is_applied=current != earlier)
    if is_correction and not added and current == earlier and not has_cue(addendum, "agreement"):
        raise make_uncertain_error()
    # The label tells the reader which text is later, and keeps the draft in the report's order.
    has_findings = any(not finding.has_only(Category.INCIDENTAL) for finding in list_findings(current))
    needs_label = bool(added) and has_findings and not is_retraction
    if needs_label:
        added[0] = replace(added[0], text=f"{ADDENDUM_PREFIX}{added[0].text}")
    return [
        *current,
        *(replace(item, is_correction=item.is_correction or is_retraction or needs_label) for item in added),
    ]


def _require_no_conflict(
    findings: list[Statement], added: list[Statement], addendum: list[Statement], *, is_applied: bool
) -> None:
    """Raise if `added` may contradict one of the earlier `findings` that it has left as they were."""
    if not findings:
        return
    # A finding without a known term may be what the addendum denies in other words.
    has_unknown_finding = any(
        not finding.affirmed_topics and finding.has_only(Category.UNRECOGNISED) for finding in findings
    )
    finding_terms = collect_terms(token for finding in findings for token in finding.tokens)
    finding_sides = finding_terms & {"left", "right"}
    organs = finding_terms | {"lung", "chest"}
    for statement in added:
        is_normal = has_class(statement.tokens, "normal")
        if is_normal and organs & collect_terms(statement.tokens, get_classes("anatomy")):
            raise make_uncertain_error()
        # "The rib deformity is old, not acute" corrects "rib fracture" in other words.
        is_contrast = has_class(statement.tokens, "not") and not has_cue([statement], "addition")
        if (
            is_contrast
            and not is_applied
            and finding_terms & collect_terms(statement.tokens, get_classes("subject_noun"))
        ):
            raise make_uncertain_error()
        # "The cavity is on the right" corrects "left cavitary lesion" in other words.
        sides = collect_terms(statement.tokens, ["side"])
        is_reference = has_class(statement.tokens[:1], "the") and statement.affirmed_topics
        if is_reference and sides and finding_sides and sides.isdisjoint(finding_sides) and not is_applied:
            raise make_uncertain_error()
        if has_unknown_finding and not is_applied and has_class(statement.tokens, "normal", "no", "not"):
            raise make_uncertain_error()
        if has_unknown_finding and is_normal:
            raise make_uncertain_error()
    refers_back = any(list_targets(findings, statement) for statement in added)
    is_confirmed = has_cue(addendum, "addition", "agreement") and not refers_back
    if not is_applied and (has_cue(addendum, "retraction") or (has_cue(addendum, "correction") and not is_confirmed)):
        raise make_uncertain_error()


def _is_general_denial(statement: Statement) -> bool:
    """Return whether `statement` is only "no acute findings" or a similar denial, after any label."""
    label, _, value = statement.text.rpartition(":")
    is_denial = matches_rule(tokenise_text(value), "there? no [acute idle anatomy unknown]* generic+ (be? seen)?")
    return is_denial and not has_class(tokenise_text(label), *get_classes("topic"))


def _is_remark(statement: Statement) -> bool:
    """Return whether `statement` only says that the report has an error, or that it stands."""
    content_classes = ("subject_noun", "place", "measure", "advice", "change", "normal", "fault")
    has_content = has_class_in_any([statement], *content_classes) or has_cue([statement], "retraction")
    return not has_content and has_cue([statement], "correction", "agreement")


def _replace_text(statements: list[Statement], old: str, new: str) -> list[Statement] | None:
    """Return `statements` with `new` in place of `old`, or None unless `old` occurs exactly once."""
    pattern = re.compile(rf"(?i)\b{re.escape(old)}\b")
    matching = [statement for statement in statements for _ in pattern.finditer(statement.text)]
    if len(matching) != 1:
        return None
    return replace_statement(statements, matching[0], pattern.sub(lambda _: new, matching[0].text))
