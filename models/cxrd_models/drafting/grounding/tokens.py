"""Tokenise text into the word classes and terms of vocabulary.toml."""

import functools
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

REDACTION_PATTERN = r"x{3,}(?:-a-x{3,})?|_{3,}|\[\*\*.{0,60}?\*\*\]"
_LEXEME = re.compile(
    rf"""(?P<redaction>{REDACTION_PATTERN})|(?P<mask>_+)
    |(?P<number>\d+(?:[.:/]\d+)*(?:st|nd|rd|th)?)
    |[^\W\d_]+(?:['.][^\W\d_]\b)?\d*
    |(?<!\w)-(?!\w)|(?<!\S)-|-(?!\S)|[^\s-]""",
    re.IGNORECASE | re.VERBOSE,
)
_PUNCTUATION = {"<comma>": ",", "<open>": "(", "<close>": ")", "<dash>": "-", "<colon>": ":", "<quote>": '"'}
_UNIT_BY_STEM = {"mm": "mm", "cm": "cm"} | {
    f"{prefix}{suffix}": f"{prefix[0]}m" for prefix in ("milli", "centi") for suffix in ("meter", "metre")
}
_OPERATION = re.compile(r"(?:ectomy|otomy|plasty|scopy)$")
_MIN_KNOWN_WORD_FRACTION = 0.2
_LAST_LATIN_CHARACTER = "\u024f"


class Token(NamedTuple):
    """A word or phrase, with its character offsets. A function word has no `terms`."""

    word_class: str
    terms: tuple[str, ...]
    start: int
    end: int


def load_data_file(filename: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(filename).read_text("utf-8"))


@functools.lru_cache(maxsize=1 << 16)
def stem_word(word: str) -> str:
    """Fold the case of `word` and remove its plural suffix."""
    word = word.casefold()
    return re.sub(r"(?<=ss)es$|(?<![isu'])s$", "", re.sub(r"ies$", "y", word)) if len(word) > 3 else word


def split_stems(text: str) -> tuple[str, ...]:
    return tuple(stem_word(match[0]) for match in _LEXEME.finditer(text))


def expand_alternatives(phrase: str) -> Iterator[str]:
    """Yield `phrase` once for each combination of its `(a|b|)` alternatives, which may be nested."""
    if group := re.search(r"\(([^()]*)\)", phrase):
        for alternative in group[1].split("|"):
            yield from expand_alternatives(phrase[: group.start()] + alternative + phrase[group.end() :])
    elif words := phrase.split():
        yield " ".join(_PUNCTUATION.get(word, word) for word in words)


def iter_vocabulary() -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Yield each phrase of vocabulary.toml with its word class and its terms."""
    for table in ("function", "content"):
        for word_class, entries in _DATA[table].items():
            for entry in entries.split(","):
                synonyms = [phrase for part in entry.split("=") for phrase in expand_alternatives(part)]
                for phrase in synonyms:
                    term = synonyms[0] if "=" in entry else phrase
                    yield phrase, word_class, tuple(term.split("+")) if table == "content" else ()


_DATA = load_data_file("vocabulary.toml")
_ENTRY_BY_STEMS = {split_stems(phrase): (word_class, terms) for phrase, word_class, terms in iter_vocabulary()}
_PREFIXES = {stems[:length] for stems in _ENTRY_BY_STEMS for length in range(1, len(stems) + 1)}
_FOREIGN_STEMS = frozenset(map(stem_word, _DATA["language"]["foreign"].split()))
WORD_CLASSES = (*_DATA["function"], *_DATA["content"], "unknown", "number", "measure", "name", "redaction", "mask")


@functools.lru_cache(maxsize=1024)
def tokenise_text(text: str) -> tuple[Token, ...]:
    """Return the tokens of `text`. At each word, the longest phrase of the vocabulary becomes one token."""
    words = list(_LEXEME.finditer(text))
    stems = tuple(stem_word(word[0]) for word in words)
    tokens: list[Token] = []
    index = 0
    while index < len(words):
        entry, end = None, index + 1
        for candidate_end in range(index + 1, len(words) + 1):
            if (prefix := stems[index:candidate_end]) not in _PREFIXES:
                break
            if prefix in _ENTRY_BY_STEMS:
                entry, end = _ENTRY_BY_STEMS[prefix], candidate_end
        word = words[index]
        follows_title = bool(tokens) and tokens[-1].word_class in ("title", "name")
        if follows_title and len(word[0]) == 1:  # an initial
            entry = None
        if entry is None and word.lastgroup == "number" and end < len(words) and stems[end] in _UNIT_BY_STEM:
            entry, end = ("measure", (f"{word[0]} {_UNIT_BY_STEM[stems[end]]}",)), end + 1
        elif entry is None:
            is_name = word[0].istitle() and follows_title
            unlisted_class = "name" if is_name else "procedure" if _OPERATION.search(stems[index]) else "unknown"
            entry = word.lastgroup or unlisted_class, (stems[index],)
        if not (
            word[0] == "." and tokens and tokens[-1].word_class in ("title", "name", "link", "filler", "recipient")
        ):
            tokens.append(Token(*entry, word.start(), words[end - 1].end()))
        index = end
    return tuple(tokens)


def collect_terms(tokens: Iterable[Token], word_classes: Iterable[str] = WORD_CLASSES) -> set[str]:
    """Return the terms of the `tokens` that are in one of `word_classes`."""
    return {term for token in tokens if token.word_class in word_classes for term in token.terms}


def has_class(tokens: Sequence[Token], *word_classes: str) -> bool:
    return any(token.word_class in word_classes for token in tokens)


def is_supported_language(text: str) -> bool:
    """Return whether all of `text` is in English."""
    words = [token for token in tokenise_text(text) if text[token.start].isalpha() and token.word_class != "redaction"]
    unknown_words = [token for token in words if token.word_class == "unknown"]
    for token in unknown_words:
        stem, preceding_text = token.terms[0], text[max(token.start - 5, 0) : token.start]
        is_proper_name = text[token.start].isupper() and re.search(r"\w ?$", preceding_text)
        is_other_script = len(stem) > 1 and min(stem) > _LAST_LATIN_CHARACTER
        if is_other_script or (stem in _FOREIGN_STEMS and not is_proper_name):
            return False
    return len(words) - len(unknown_words) >= _MIN_KNOWN_WORD_FRACTION * len(words)
