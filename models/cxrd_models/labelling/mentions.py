"""List the findings in a text with their sides and sizes, in the manner of the CheXpert labeller.

It shares no code or vocabulary with the guard, because it is used to evaluate the guard.
"""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from cxrd_models.labelling.rules import LABEL_RULES, compile_patterns, get_cue_pattern
from cxrd_models.labelling.sentences import split_sentences
from cxrd_models.labelling.statements import Span, find_statements, normalise_sentence

MentionStatus = Literal["present", "uncertain", "absent"]


class Qualifier(NamedTuple):
    """For example ("side", "left") or ("size", "12 mm")."""

    kind: str
    value: str


_ALL_FINDINGS = tuple(LABEL_RULES["findings"])
_MILLIMETRES_BY_UNIT = LABEL_RULES["millimetres"]
_NUMBER = r"\d{0,4}\.?\d{1,4}"
_MEASUREMENT = re.compile(
    rf"(?<![\d.])((?:{_NUMBER} ?(?:x|by|to|-) ?){{0,2}}{_NUMBER})[ -]?({'|'.join(_MILLIMETRES_BY_UNIT)})s?\b"
)


@dataclass(frozen=True)
class Mention:
    """One occurrence of a finding.

    `qualifiers` certainly belong to it. `possible_qualifiers` has those and the ones that may belong to it. A passage
    is a sentence with the sentences that continue it.
    """

    finding: str
    status: MentionStatus
    qualifiers: frozenset[Qualifier]
    possible_qualifiers: frozenset[Qualifier]
    sentence: str
    passage_index: int


@dataclass(frozen=True)
class LabelledText:
    mentions: tuple[Mention, ...]
    qualifiers: frozenset[Qualifier]  # all in the text, including those that belong to no mention

    @property
    def affirmed_mentions(self) -> list[Mention]:
        """The mentions that are present or uncertain."""
        return [mention for mention in self.mentions if mention.status != "absent"]

    @property
    def affirmed_findings(self) -> set[str]:
        return {mention.finding for mention in self.affirmed_mentions}


class _SentenceMention(NamedTuple):
    finding: str
    status: MentionStatus
    qualifiers: frozenset[Qualifier]
    ambiguous_qualifiers: frozenset[Qualifier]  # from a phrase between this mention and another


@dataclass(frozen=True)
class _LabelledSentence:
    text: str
    is_continuation: bool
    qualifiers: frozenset[Qualifier]
    mentions: tuple[_SentenceMention, ...]


def label_text(text: str) -> LabelledText:
    """Find each mention of a finding in `text`, with its status and qualifiers."""
    passages: list[list[_LabelledSentence]] = []
    for sentence in map(_label_sentence, split_sentences(text)):
        if not (passages and sentence.is_continuation):
            passages.append([])
        passages[-1].append(sentence)
    mentions = [mention for index, passage in enumerate(passages) for mention in _iter_mentions(passage, index)]
    qualifiers = (qualifier for passage in passages for sentence in passage for qualifier in sentence.qualifiers)
    return LabelledText(tuple(mentions), frozenset(qualifiers))


def _iter_mentions(passage: Sequence[_LabelledSentence], passage_index: int) -> Iterator[Mention]:
    passage_qualifiers = {qualifier for sentence in passage for qualifier in sentence.qualifiers}
    for sentence in passage:
        for mention in sentence.mentions:
            # In "left opacity, likely atelectasis", the atelectasis has no side of its own and may be on the left.
            specified_kinds = {qualifier.kind for qualifier in mention.qualifiers}
            inherited = {qualifier for qualifier in passage_qualifiers if qualifier.kind not in specified_kinds}
            possible = mention.qualifiers | mention.ambiguous_qualifiers | inherited
            yield Mention(mention.finding, mention.status, mention.qualifiers, possible, sentence.text, passage_index)


@lru_cache(maxsize=4096)  # Drafts repeat the sentences of their findings and of each other.
def _label_sentence(sentence: str) -> _LabelledSentence:
    text = normalise_sentence(sentence)
    statements = find_statements(sentence, _ALL_FINDINGS)
    qualifier_offsets = list(_find_qualifiers(text))
    separator_offsets = [match.start() for match in get_cue_pattern("separators").finditer(text)]
    certain, ambiguous = _attach_qualifiers(
        qualifier_offsets, [statement.span for statement in statements], separator_offsets
    )
    mentions = (
        _SentenceMention(
            finding,
            "uncertain" if status == "unasserted" else status,  # A draft may repeat it, but not assert it.
            frozenset(certain[span]),
            frozenset(ambiguous[span]),
        )
        for finding, status, _, span in statements
    )
    return _LabelledSentence(
        text=sentence,
        is_continuation=bool(get_cue_pattern("continuations").match(text)),
        qualifiers=frozenset(qualifier for qualifier, _ in qualifier_offsets),
        mentions=tuple(mentions),
    )


@cache
def _compile_qualifiers() -> list[tuple[Qualifier, re.Pattern[str]]]:
    return [
        (Qualifier(kind, value), compile_patterns(patterns))
        for kind, table in LABEL_RULES["qualifiers"].items()
        for values, patterns in table.items()
        for value in values.split(" and ")
    ]


def _find_qualifiers(text: str) -> Iterator[tuple[Qualifier, int]]:
    """Yield each qualifier in `text` with its offset. Measurements are converted to millimetres."""
    for qualifier, pattern in _compile_qualifiers():
        for match in pattern.finditer(text):
            yield qualifier, match.start()
    for match in _MEASUREMENT.finditer(text):
        numbers, unit = match.groups()
        for number in re.findall(_NUMBER, numbers):
            yield Qualifier("size", f"{float(number) * _MILLIMETRES_BY_UNIT[unit]:g} mm"), match.start()


def _attach_qualifiers(
    qualifier_offsets: Sequence[tuple[Qualifier, int]], spans: Sequence[Span], separator_offsets: Sequence[int]
) -> tuple[dict[Span, set[Qualifier]], dict[Span, set[Qualifier]]]:
    """Return the certain and the ambiguous qualifiers of the finding at each of `spans`.

    A qualifier belongs to the findings in its phrase. If that has none, it may belong to the nearest on either side.
    """
    spans_by_phrase = defaultdict(list)
    for start, end in spans:
        spans_by_phrase[bisect(separator_offsets, end - 1)].append((start, end))
    finding_phrases = sorted(spans_by_phrase)
    certain: dict[Span, set[Qualifier]] = defaultdict(set)
    ambiguous: dict[Span, set[Qualifier]] = defaultdict(set)
    for qualifier, offset in qualifier_offsets:
        phrase = bisect(separator_offsets, offset)
        next_index = bisect(finding_phrases, phrase)
        nearest = [phrase] if phrase in spans_by_phrase else finding_phrases[max(next_index - 1, 0) : next_index + 1]
        qualifiers_by_span = certain if len(nearest) == 1 else ambiguous
        for nearest_phrase in nearest:
            for span in spans_by_phrase[nearest_phrase]:
                qualifiers_by_span[span].add(qualifier)
    return certain, ambiguous
