"""Classify a clause with the closed grammar of grammar.toml."""

import functools
import re
from collections.abc import Sequence
from enum import StrEnum, auto

from cxrd_models.drafting.grounding.tokens import WORD_CLASSES, Token, has_class, load_data_file

GRAMMAR = load_data_file("grammar.toml")

# Each word class is one character, so that a pattern over classes is an ordinary regular expression.
_CHARACTER_BY_CLASS = {word_class: chr(0x21 + index) for index, word_class in enumerate(WORD_CLASSES)}
_SKIPPED_CLASSES = ("filler", "qualifier")
_MAX_CLAUSE_TOKENS = 40  # A longer clause is not recognised. This bounds the time of a match.


class Category(StrEnum):
    """The keys of `categories` in grammar.toml, and UNRECOGNISED for a clause that matches none."""

    NORMAL = auto()
    TECHNICAL = auto()
    HISTORY = auto()
    INCIDENTAL = auto()
    DEVICE = auto()
    CONTEXT = auto()
    MINOR = auto()
    ILLEGIBLE = auto()
    UNRECOGNISED = auto()


@functools.cache
def get_classes(*names: str) -> tuple[str, ...]:
    """Return the word classes of `names`, each of which is a word class or a key of `sets`."""
    return tuple(
        word_class
        for name in names
        for word_class in (get_classes(*GRAMMAR["sets"][name].split()) if name in GRAMMAR["sets"] else [name])
    )


def _translate_pattern(pattern: str) -> str:
    def translate_token(match: re.Match[str]) -> str:
        if match[0] == "(":
            return "(?:"
        if match[0] in GRAMMAR["rules"]:
            return f"(?:{_translate_pattern(GRAMMAR['rules'][match[0]])})"
        classes = get_classes(*match[0].strip("[]").split())
        return f"[{''.join(re.escape(_CHARACTER_BY_CLASS[name]) for name in classes)}]" if classes else ""

    return re.sub(r"\[.*?\]|\w+|\s+|\(", translate_token, pattern, flags=re.DOTALL)


@functools.cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(_translate_pattern(pattern))


def _encode_tokens(tokens: Sequence[Token]) -> str:
    classes = (token.word_class for token in tokens)
    encoded = "".join(_CHARACTER_BY_CLASS[word_class] for word_class in classes if word_class not in _SKIPPED_CLASSES)
    comma = _CHARACTER_BY_CLASS["comma"]  # A skipped word may leave its commas behind.
    return encoded.replace(comma * 2, comma).strip(comma)


def matches_rule(tokens: Sequence[Token], rule: str) -> bool:
    """Return whether the pattern `rule` consumes all of `tokens`."""
    return len(tokens) <= _MAX_CLAUSE_TOKENS and bool(_compile_pattern(rule).fullmatch(_encode_tokens(tokens)))


@functools.lru_cache(maxsize=1 << 14)
def _classify_encoded(encoded: str) -> Category:
    if len(encoded) <= _MAX_CLAUSE_TOKENS and _CHARACTER_BY_CLASS["unknown"] not in encoded:
        for category, pattern in GRAMMAR["categories"].items():
            if _compile_pattern(pattern).fullmatch(encoded):
                return Category(category)
    return Category.UNRECOGNISED


def classify_clause(tokens: Sequence[Token]) -> Category:
    """Return the category that consumes all of `tokens`, or all that follow a heading such as "Bones:"."""
    category = _classify_encoded(_encode_tokens(tokens))
    if category is Category.UNRECOGNISED and (value := strip_heading(tokens)) != tokens:
        is_own_statement = has_class(value, *get_classes("subject_noun", "generic"))
        # "Chest drain: no pneumothorax" also reports the drain.
        if is_own_statement and not has_class(tokens[: -len(value)], *get_classes("named_device")):
            return _classify_encoded(_encode_tokens(value))
    return category


def strip_heading(tokens: Sequence[Token]) -> Sequence[Token]:
    """Return `tokens` without a leading heading that names only anatomy or devices."""
    colon_index = next((index for index, token in enumerate(tokens) if token.word_class == "colon"), 0)
    is_heading = colon_index and matches_rule(tokens[:colon_index], "heading_label?")
    return tokens[colon_index + 1 :] if is_heading else tokens


def list_affirmed_tokens(tokens: Sequence[Token]) -> list[Token]:
    """Return the tokens that no negation covers. This is approximate, so it never decides that text is left out."""
    affirmed: list[Token] = []
    clause_start = 0
    is_negated = False
    last_or_index = max((index for index, token in enumerate(tokens) if token.word_class == "or"), default=-1)
    for index, token in enumerate(tokens):
        word_class = token.word_class
        is_list = word_class == "comma" and index < last_or_index
        if word_class in ("but", "semicolon", "there", "and", "with", "comma") and not (is_negated and is_list):
            clause_start, is_negated = len(affirmed), False
        elif word_class in ("absent", "none", "resolved", "unlikely") or (
            word_class == "no" and index == len(tokens) - 1
        ):
            if word_class == "unlikely" or not has_class(tokens[max(index - 2, 0) : index], "not", "unknown"):
                del affirmed[clause_start:]
        elif word_class in ("no", "not"):
            is_negated = not has_class(tokens[index + 1 : index + 3], "concern", "resolved")
        elif not is_negated:
            affirmed.append(token)
    return affirmed
