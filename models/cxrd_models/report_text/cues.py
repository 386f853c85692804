"""Classify a sentence of a report by the cue words of cues.toml."""

import re
import tomllib
from importlib.resources import files
from typing import Any

_WORD = re.compile(r"[^\W\d_]+")


def load_data_file(filename: str) -> dict[str, Any]:
    """Load a TOML file of this package."""
    return tomllib.loads(files(__package__).joinpath(filename).read_text("utf-8"))


def split_phrases(phrases: str) -> list[str]:
    """Split a comma-separated list from a data file."""
    return [phrase.strip() for phrase in phrases.split(",")]


def build_phrase_pattern(phrases: str) -> str:
    """Build a regular expression that matches the longest of the comma-separated `phrases`, up to a word boundary."""
    escaped = (re.escape(phrase) for phrase in sorted(split_phrases(phrases), key=len, reverse=True))
    return "(?:" + "|".join(escaped).replace(r"\*", r"\w*") + r")(?!\w)"


def split_words(text: str) -> list[str]:
    """Return the runs of letters in `text`, in lower case."""
    return _WORD.findall(text.lower())


CUES: dict[str, str] = load_data_file("cues.toml")


def _compile_cues(name: str) -> re.Pattern[str]:
    return re.compile(r"\b" + build_phrase_pattern(CUES[name]))


_ABNORMAL = _compile_cues("abnormal")
_ANATOMY = _compile_cues("anatomy")
_ASSERTION = _compile_cues("assertions")
_REQUEST = _compile_cues("requests")
_HEDGE = _compile_cues("hedges")
_BACKGROUND = _compile_cues("background")
_CHANGE = _compile_cues("changes")
_PAST_TENSE = _compile_cues("past")
_CAVEAT = _compile_cues("caveats")
_COMMUNICATION = _compile_cues("messages")
_TERM = re.compile(f"{_ABNORMAL.pattern}|{_ANATOMY.pattern}")
_EXAM_WORDS = frozenset(split_phrases(CUES["exam"]))
_ORGAN_WORDS = frozenset(split_phrases(CUES["organs"]))


def has_term(sentence: str) -> bool:
    """Return whether `sentence` names anatomy or an abnormality that a film can show."""
    return bool(_TERM.search(sentence.lower()))


def is_assertion(sentence: str) -> bool:
    """Return whether `sentence` is worded as a statement about the current film."""
    return bool(_ASSERTION.search(sentence.lower())) and has_term(sentence) and not is_question(sentence)


def is_observation(sentence: str) -> bool:
    """Return whether `sentence` is a finding, as opposed to a proper name such as "Heart Hospital"."""
    anatomy_text = sentence.lower() if sentence[1:].islower() else sentence
    return bool(_ABNORMAL.search(sentence.lower()) or _ANATOMY.search(anatomy_text)) or is_assertion(sentence)


def is_caveat(sentence: str) -> bool:
    """Return whether `sentence` gives advice, reports a deterioration, or says that the film is not diagnostic."""
    return bool(_CAVEAT.search(sentence.lower()))


def is_question(sentence: str) -> bool:
    """Return True for a clinician's question ("Rule out pneumonia"), but not for "Opacity, rule out pneumonia"."""
    if sentence.startswith("?") or sentence.endswith("?"):
        return True
    return _has_leading_cue(_REQUEST, sentence) and not _HEDGE.search(sentence.lower())


def is_history(sentence: str) -> bool:
    """Return whether `sentence` is clinical history or a clinician's question."""
    if is_question(sentence):
        return True
    if not _has_leading_cue(_BACKGROUND, sentence):
        return False
    return not any(cue.search(sentence.lower()) for cue in (_ASSERTION, _HEDGE, _CHANGE))


def is_prior_finding(sentence: str) -> bool:
    """Return whether `sentence` describes an earlier study: "CT showed a mass"."""
    return _has_leading_cue(_PAST_TENSE, sentence) and not is_assertion(sentence)


def is_communication_note(text: str) -> bool:
    """Return True for "Phoned to the ward", but not for "Pneumothorax, phoned to the ward"."""
    return bool(_COMMUNICATION.search(text.lower())) and not has_term(text)


def is_exam_name(sentence: str) -> bool:
    """Return whether every word of `sentence` is one that names an examination: "Chest, two views"."""
    return all(word[0] in _EXAM_WORDS for word in _WORD.finditer(sentence.lower()))


def count_non_exam_words(sentence: str) -> int:
    return sum(word not in _EXAM_WORDS for word in split_words(sentence))


def has_subheading(sentence: str) -> bool:
    """Return whether `sentence` starts with an organ label and a colon: "Lungs: clear"."""
    label, colon, _ = sentence.partition(":")
    if not colon:
        return False
    label_words = split_words(label)
    return bool(label_words) and _ORGAN_WORDS.issuperset(label_words)


def _has_leading_cue(cue: re.Pattern[str], sentence: str) -> bool:
    """Return whether `cue` occurs in `sentence` with no term before it."""
    lower_case = sentence.lower()
    match = cue.search(lower_case)
    return match is not None and not _TERM.search(lower_case, 0, match.start())
