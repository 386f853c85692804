"""Format the radiologist's words as a sentence of the draft."""

import re
from collections.abc import Sequence

from cxrd_models.drafting.grounding.grammar import get_classes
from cxrd_models.drafting.grounding.tokens import REDACTION_PATTERN, Token, has_class, tokenise_text

_ELLIPSIS = "[\N{HORIZONTAL ELLIPSIS}]"
_MISSING_WORD = rf"(?:-?(?>{REDACTION_PATTERN})-?|_++)"
_FUNCTION_WORD = r"(?:of|in|on|at|to|with|and|or|from|since|the|an?)"
_TERMS_WITH_ARTICLE = (("few",), ("little",), ("line",), ("number",), ("further",))
_ADVERBIAL_OPENERS = ("time", "to", "in", "prior", "with")
_LOCATION_OPENERS = ("in", "comma", "with", "to", "level", "over", "bilateral")
_MISSING_WORD_REPAIRS = [
    # A blank field is not a finding.
    (rf"(?<=: ){_MISSING_WORD}$", _ELLIPSIS),
    # A mask may have been "no" or a full stop, so the reader must see it.
    (r"(?<!_)_(?: _)*(?!_)", f" {_ELLIPSIS} "),
    # A missing hedge is replaced by the weakest one that fits.
    (rf"{_MISSING_WORD} (?=(?:represent|reflect|be|indicate)\b)", "may "),
    (rf"most {_MISSING_WORD}", "most likely"),
    (rf"{_MISSING_WORD} (?=represent|reflect|indicat|due|secondary|relate)", "possibly "),
    # The reader must see where a noun is missing: without it, "of the XXXX or the fissure" has another meaning.
    (rf"\b({_FUNCTION_WORD} )(?:{_MISSING_WORD} ?)+(?=$|[,;)]|\b{_FUNCTION_WORD}\b)", rf"\1{_ELLIPSIS} "),
    (rf"^(?:{_MISSING_WORD} )+(?=(?:is|are|has|have|and)\b)", f"{_ELLIPSIS} "),
    # Any other missing word is removed, with a number whose unit it may have been.
    (rf"(?:\b[\d.]+ )?{_MISSING_WORD}", " "),
    # Then the punctuation that it leaves behind is removed.
    (r"\( *\)", ""),
    (r"\s+([,;:.)])|(?<=\()\s+", r"\1"),
    (r"([,;:])[,;:]+", r"\1"),
]


def format_sentence(text: str) -> str:
    """Remove redactions and masks from `text`, balance its parentheses, capitalise it and end it with a full stop."""
    text = " ".join(text.split())
    if re.search(_MISSING_WORD, text, re.IGNORECASE):
        if not has_class(
            tokenise_text(text), *get_classes("topic", "incidental", "surgical", "unknown", "normal", "large")
        ):
            # The finding itself may be missing, so the reader must see the gap.
            text = re.sub(rf"{_MISSING_WORD}(?: {_MISSING_WORD})*", _ELLIPSIS, text, flags=re.IGNORECASE)
        for pattern, replacement in _MISSING_WORD_REPAIRS:
            text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    text = " ".join(text.split()).strip(",;: ")
    if text.count("(") > text.count(")"):
        text = f"{text})"
    elif text.count("(") < text.count(")"):
        text = f"({text}"
    if not text.endswith(("?", ".", '."')):
        text = f"{text}."
    return text[:1].upper() + text[1:]


def quote_tokens(text: str, tokens: Sequence[Token]) -> str:
    """Return the part of `text` that `tokens` span, without a leading "there is a" or a needless "is seen"."""
    classes = [token.word_class for token in tokens]
    start = 0
    if classes[0] == "there" and len(classes) > 1 and not text.endswith("?"):
        start = 1 + (
            classes[1] == "filler" and text[tokens[1].start : tokens[1].end].lower() == "also" and len(classes) > 2
        )
    elif classes[:2] == ["status_post", "prior"] and text[tokens[0].start : tokens[1].end].endswith("been interval"):
        start = 1
    determiner = text[tokens[start].start : tokens[start].end].lower()
    if determiner in ("a", "an", "the") and start + 1 < len(tokens) and text[tokens[start].end] == " ":
        following = tokens[start + 1]
        start += (
            following.word_class not in ("prior", "relation", "qualifier", "pronoun")
            and following.terms not in _TERMS_WITH_ARTICLE
        )
    if verb := _find_needless_verb(tokens[start:]):
        return format_sentence(text[tokens[start].start : verb[0].start].rstrip() + text[verb[-1].end : tokens[-1].end])
    return format_sentence(text[tokens[start].start : tokens[-1].end])


def _find_needless_verb(tokens: Sequence[Token]) -> Sequence[Token]:
    """Return the tokens of "is seen" or "lies" if the sentence is a noun phrase without them."""
    classes = [token.word_class for token in tokens]
    main_clause = classes[: classes.index("which")] if "which" in classes else classes
    verb_indices = [index for index, name in enumerate(main_clause) if name in (*get_classes("verb"), "shows", "there")]
    if len(verb_indices) != 1 or classes[index := verb_indices[0]] != "be" or has_class(tokens, "semicolon", "colon"):
        return ()
    subject, following = tokens[:index], classes[index + 1 : index + 3]
    if has_class(subject, "not", "no", "pronoun", "concern", "comma") or classes[0] in _ADVERBIAL_OPENERS:
        return ()
    if following[:1] == ["seen"] and following[1:] in ([], *([name] for name in _LOCATION_OPENERS)):
        has_subject = has_class(subject, *get_classes("topic")) or (following[1:] and classes[index - 1] == "unknown")
        return tokens[index : index + 2] if subject and has_subject else ()
    is_located = following == ["in", "the"] and has_class(subject[-1:], *get_classes("abnormal"))
    return tokens[index : index + 1] if is_located else ()
