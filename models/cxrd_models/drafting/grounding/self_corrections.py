"""Apply the corrections that a radiologist dictates within the text: "left, sorry, right"."""

import re
from collections.abc import Sequence
from dataclasses import replace

from cxrd_models.drafting.grounding.clauses import Statement, is_dependent
from cxrd_models.drafting.grounding.grammar import Category, get_classes
from cxrd_models.drafting.grounding.tokens import Token, collect_terms, has_class, load_data_file, tokenise_text
from cxrd_models.errors import FindingsDeclinedError

CUES = {
    name: re.compile(pattern.replace("\n", ""), re.IGNORECASE)
    for name, pattern in load_data_file("corrections.toml").items()
}
_MARKERS = re.compile(
    rf"(?i)[\s,;:(-]*(?:(?:\bno,? )?(?:{CUES['deletion'].pattern}|{CUES['replacement'].pattern})[\s,;:-]*)+"
)
_KIND_BY_CLASS = {
    **dict.fromkeys(("side", "bilateral"), "side"),
    **dict.fromkeys(("level", "lobe", "sided_lobe"), "level"),
    **dict.fromkeys(("mild", "moderate", "large"), "size"),
    **dict.fromkeys(("stable", "change"), "comparison"),
    **dict.fromkeys(("old", "acute"), "age"),
    "measure": "measure",
    "number": "number",
    "ordinal": "number",
    "cardinal": "number",
}
_MAX_MARKER_COUNT = 5  # in one statement
_MAX_DELETED_TOKENS = 14  # Without punctuation, a longer text may be several sentences.


def apply_self_corrections(statements: Sequence[Statement]) -> list[Statement]:
    """Return `statements` as corrected. Raise FindingsDeclinedError if the extent of a correction is uncertain."""
    corrected: list[Statement] = []
    is_repair = False  # whether the previous statement ended with a marker
    for statement in statements:
        text = f"sorry, {statement.text}" if is_repair else statement.text
        is_repair = is_retraction = False
        is_addendum_start = not corrected or corrected[-1].addendum_number != statement.addendum_number
        if len(_MARKERS.findall(text)) > _MAX_MARKER_COUNT:
            raise _make_uncertain_error()
        while not statement.addendum_number and (marker := _MARKERS.search(text)):
            before, repair = text[: marker.start()], text[marker.end() :]
            if not before and not is_addendum_start and corrected:
                before = corrected.pop().text
                # The repair may be meant for any earlier sentence about its finding.
                topics = collect_terms(tokenise_text(repair), get_classes("topic"))
                if any(topics & earlier.affirmed_topics for earlier in corrected):
                    raise _make_uncertain_error()
            is_deletion = bool(CUES["deletion"].search(marker[0]))
            if not repair and not is_deletion:
                text, is_repair = before, True
            else:
                text = _apply_repair(before, repair, is_deletion) if before else repair
                is_retraction |= bool(Statement(before).affirmed_topics - Statement(text).affirmed_topics)
        if text:
            corrected.append(
                statement if text == statement.text else replace(statement, text=text, is_correction=is_retraction)
            )
    return corrected


def _apply_repair(before: str, repair: str, is_deletion: bool) -> str:
    """Return the text `before` a marker, as the text `repair` after it corrects it."""
    tokens, repair_tokens = tokenise_text(before), tokenise_text(repair)
    if repair_tokens:
        # The speaker goes back a few words and continues from there: "in the left, sorry, right lower lobe".
        for start in range(len(tokens)):
            # In "away from, sorry, toward" the preposition has two words.
            splits_preposition = tokens[start].word_class == "to" and has_class(tokens[start - 1 : start], "unknown")
            if _is_parallel(tokens[start:], repair_tokens) and not splits_preposition:
                return before[: tokens[start].start] + repair
        other_terms = collect_terms(token for token in repair_tokens if token.word_class not in _KIND_BY_CLASS)
        substituted = substitute_attributes(before, repair_tokens, repair)
        if substituted and other_terms <= collect_terms(tokens):
            return substituted
        if repair_tokens[0].word_class in get_classes("non_initial") and not has_class(repair_tokens, "there"):
            return _replace_phrase(before, repair)
    topics = collect_terms(tokens, get_classes("topic"))
    is_one_clause = len(tokens) <= _MAX_DELETED_TOKENS and sum(
        token.word_class in ("be", "there", "no") for token in tokens[2:]
    ) <= (not has_class(tokens[:2], "there", "no"))
    is_restated = bool(topics) and topics <= collect_terms(repair_tokens)
    is_normal = Statement(before).has_only(Category.NORMAL)
    is_complete = not repair_tokens or not is_dependent(repair_tokens) or Statement(repair).has_only(Category.NORMAL)
    if is_one_clause and is_complete and (is_deletion or is_restated or is_normal):
        return repair
    raise _make_uncertain_error()


def _replace_phrase(before: str, repair: str) -> str:
    """Return `before` with `repair` from the word that starts `repair`: "tip in the atrium, sorry, in the SVC"."""
    first_word = repair.split()[0]
    head, *tails = re.split(rf"(?i)\b{re.escape(first_word)}\b", before)
    if len(tails) != 1 or has_class(tokenise_text(tails[0]), *get_classes("abnormal", "any_device", "verb", "comma")):
        raise _make_uncertain_error()
    return head + repair


def _make_uncertain_error() -> FindingsDeclinedError:
    return FindingsDeclinedError(
        "The findings correct themselves, and it is uncertain which words the correction replaces."
    )


def _is_parallel(tokens: Sequence[Token], repair_tokens: Sequence[Token]) -> bool:
    """Return whether `repair_tokens` start with the words of `tokens`, except for the value of an attribute."""
    return len(tokens) <= len(repair_tokens) and all(
        (token.word_class, token.terms) == (other.word_class, other.terms)
        or (
            _KIND_BY_CLASS.get(token.word_class, token.word_class)
            == _KIND_BY_CLASS.get(other.word_class, other.word_class)
            and token.word_class in (*_KIND_BY_CLASS, "to")
        )
        for token, other in zip(tokens, repair_tokens, strict=False)
    )


def group_attributes(tokens: Sequence[Token]) -> dict[str, list[Token]]:
    """Return the sides, levels, sizes and other attributes among `tokens`, by kind."""
    tokens_by_kind: dict[str, list[Token]] = {}
    for token in tokens:
        if kind := _KIND_BY_CLASS.get(token.word_class):
            tokens_by_kind.setdefault(kind, []).append(token)
    return tokens_by_kind


def substitute_attributes(text: str, new_tokens: Sequence[Token], new_text: str) -> str | None:
    """Return `text` with the attributes of `new_tokens` in place of its own, or None if they do not pair one to one."""
    old_by_kind = group_attributes(tokenise_text(text))
    pairs = []
    for kind, tokens in group_attributes(new_tokens).items():
        old_tokens = old_by_kind.get(kind, [])
        if collect_terms(tokens) <= collect_terms(old_tokens) and (
            kind != "side" or len(collect_terms(old_tokens)) == 1
        ):
            continue
        if (
            len(old_tokens) != 1
            or len({token.terms for token in tokens}) != 1
            or has_class([*tokens, *old_tokens], "sided_lobe")
        ):
            return None
        pairs.append((old_tokens[0], tokens[0]))
    for old, new in sorted(pairs, key=lambda pair: -pair[0].start):
        text = text[: old.start] + new_text[new.start : new.end].lower() + text[old.end :]
    return text if pairs else None
