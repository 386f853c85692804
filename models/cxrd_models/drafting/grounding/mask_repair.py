"""Repair words that are partly masked."""

import functools
import re

from cxrd_models.drafting.grounding.tokens import iter_vocabulary, split_stems, stem_word

_MIN_UNMASKED_LETTERS = 4
_MASKED_WORD = re.compile(r"(?<![A-Za-z])[A-Za-z]{0,30}(?:_+[A-Za-z]{0,30}){1,4}")


def repair_masked_words(text: str) -> str:
    """Complete each word such as "pneum_rax" that matches one term, and drop the fragments of the others."""
    return _MASKED_WORD.sub(lambda match: _repair_word(match[0]), text) if "_" in text else text


@functools.cache
def _load_words() -> tuple[dict[str, tuple[str, ...]], set[str]]:
    """Return the terms of each one-word phrase of the vocabulary, and the stems of all its words."""
    terms_by_phrase = {phrase: terms for phrase, _, terms in iter_vocabulary()}
    stems = {stem for phrase in terms_by_phrase for stem in split_stems(phrase)}
    words = {phrase: terms for phrase, terms in terms_by_phrase.items() if phrase.isalpha()}
    return {f"{word}s": terms for word, terms in words.items() if terms} | words, stems


def _repair_word(masked_word: str) -> str:
    parts = masked_word.split("_")
    is_redaction = "___" in masked_word
    is_check_mark = masked_word.lower() == "_x_"
    if is_redaction or is_check_mark or all(not part or _is_complete_word(part) for part in parts):
        return masked_word
    terms_by_word, _ = _load_words()
    pattern = re.compile("[a-z]+".join(re.split("_+", masked_word.lower())))
    candidates = [word for word in terms_by_word if pattern.fullmatch(word)]
    if len("".join(parts)) < _MIN_UNMASKED_LETTERS or len({terms_by_word[word] for word in candidates}) != 1:
        return " _ ".join(part if _is_complete_word(part) else "" for part in parts)
    word = min(candidates, key=lambda candidate: (len(candidate), candidate))
    # A mask at either end stays, because it may also cover whole words.
    prefix = "" if parts[0] else "_ "
    suffix = "" if parts[-1] else " _"
    return f"{prefix}{word.title() if parts[0].istitle() else word}{suffix}"


def _is_complete_word(part: str) -> bool:
    return (len(part) > 1 and stem_word(part) in _load_words()[1]) or part.lower() == "xxxx"
