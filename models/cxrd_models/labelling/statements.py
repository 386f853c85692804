"""Find the findings in one sentence, and what the sentence says about each."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from cxrd_models.labelling.rules import CUE_RULES, LABEL_RULES, compile_patterns, get_cue_pattern, join_patterns

# `unasserted` is for history, a clinician's question or a hypothesis, which say nothing about this film.
StatementStatus = Literal["present", "uncertain", "absent", "unasserted"]
Span = tuple[int, int]

_PRECEDENCE: Sequence[StatementStatus] = ("absent", "unasserted", "uncertain", "present")
_FIELD_DELIMITER = re.compile(rf" ?(?:[-|=?:]|\.{{2,}}) ?(?={join_patterns(CUE_RULES['answers'])} ?(?:[,;|(]|$))")
_REPLACED_CHARACTERS = str.maketrans("\u2019\u2013\u2014", "'--", '*"\u201c\u201d')
_ALTERNATIVE_BEFORE = re.compile(r"(?:\bor |/ ?)(?:[\w-]+ ){0,2}$")
_ALTERNATIVE_AFTER = re.compile(r",? (?:and/)?or (?!so)| ?/")


class Statement(NamedTuple):
    """One occurrence of a finding. `span` locates `term` in the normalised sentence."""

    finding: str
    status: StatementStatus
    term: str
    span: Span


class _Cue(NamedTuple):
    """An entry of `cues` in cues.toml."""

    status: StatementStatus
    pattern: re.Pattern[str]
    is_after_finding: bool
    scope_ends: re.Pattern[str] | None
    findings: Sequence[str]
    covers_clause: bool


@cache
def _compile_cues() -> list[_Cue]:
    return [
        _Cue(
            rule["status"],
            compile_patterns(rule.get("after") or rule["before"]),
            "after" in rule,
            compile_patterns(rule["ends"]) if "ends" in rule else None,
            rule.get("findings", ()),
            rule.get("covers_clause", False),
        )
        for rule in CUE_RULES["cues"]
    ]


@cache
def _compile_finding(finding: str) -> re.Pattern[str]:
    """Compile the terms of `finding`. The pattern's only group matches if the term is uncertain in itself."""
    rule = LABEL_RULES["findings"][finding]
    return re.compile(f"({join_patterns(rule.get('hedged', ()))})|{join_patterns(rule['words'])}")


@cache
def _compile_locator(findings: tuple[str, ...]) -> re.Pattern[str]:
    """Compile a pattern that matches at the start of any term of `findings`, so that a sentence is scanned once."""
    rules = [LABEL_RULES["findings"][finding] for finding in findings]
    terms = [term for rule in rules for term in (*rule.get("hedged", ()), *rule["words"])]
    return re.compile(rf"\b(?=\w)(?={join_patterns(terms)})")


def normalise_sentence(sentence: str) -> str:
    """Return `sentence` in lower case, with a colon in each field, and without the phrases that are to be ignored."""
    if not sentence.isascii() or "*" in sentence or '"' in sentence:
        sentence = sentence.translate(_REPLACED_CHARACTERS)
    text = " ".join(sentence.lower().replace("can't", "cannot").replace("n't", " not").split()).rstrip(".")
    return " ".join(get_cue_pattern("ignored").sub(" ", _FIELD_DELIMITER.sub(": ", text)).split())


@lru_cache(maxsize=4096)  # Reports repeat the sentences of their templates.
def find_statements(sentence: str, findings: tuple[str, ...]) -> tuple[Statement, ...]:
    """Return a statement for each occurrence of one of `findings` in `sentence`."""
    if not _compile_locator(findings).search(" ".join(sentence.lower().replace("*", "").split())):
        return ()
    text = normalise_sentence(sentence)
    matches = list(_find_terms(text, findings))
    cue_spans = list(_find_cues(text))
    clause_ends = _find_offsets("clause_ends", text) if cue_spans else []
    statement_ends = [*clause_ends, *_find_offsets("statement_starts", text)] if cue_spans else []
    statements = []
    for finding, match in matches:
        if _is_field_name(text, finding, match, matches):
            continue
        statuses = {
            cue.status
            for cue, cue_span in cue_spans
            if (not cue.findings or finding in cue.findings)
            and _is_in_scope(text, match.span(), cue, cue_span, clause_ends if cue.covers_clause else statement_ends)
        }
        is_alternative = not statuses and _is_alternative(text, match.span())
        # In "no change in the effusion or edema", both are present.
        if match[1] or (is_alternative and not get_cue_pattern("deferrals").search(sentence.lower())):
            statuses.add("uncertain")
        status = min(statuses or _PRECEDENCE[-1:], key=_PRECEDENCE.index)
        statements.append(Statement(finding, status, match[0], match.span()))
    return tuple(statements)


def _find_offsets(cue_name: str, text: str) -> list[int]:
    return [match.start() for match in get_cue_pattern(cue_name).finditer(text)]


def _find_terms(text: str, findings: tuple[str, ...]) -> Iterator[tuple[str, re.Match[str]]]:
    previous_ends: dict[str, int] = {}
    patterns = _list_finding_patterns(findings)
    for location in _compile_locator(findings).finditer(text):
        start = location.start()
        for finding, pattern in patterns:
            if (match := pattern.match(text, start)) and start >= previous_ends.get(finding, 0):
                previous_ends[finding] = match.end()
                yield finding, match


@cache
def _list_finding_patterns(findings: tuple[str, ...]) -> list[tuple[str, re.Pattern[str]]]:
    return [(finding, _compile_finding(finding)) for finding in findings]


def _find_cues(text: str) -> Iterator[tuple[_Cue, Span]]:
    """Yield the cues in `text`, without overlaps: the "not" of "is not excluded" is no negation."""
    used_spans: list[Span] = []
    for cue in _compile_cues():
        for match in cue.pattern.finditer(text):
            start, end = match.span()
            if start == end or not any(used_start < end and start < used_end for used_start, used_end in used_spans):
                used_spans.append((start, end))
                yield cue, (start, end)


def _is_field_name(text: str, finding: str, match: re.Match[str], matches: Sequence[tuple[str, re.Match[str]]]) -> bool:
    """Return whether `match` only names a field whose value is empty or speaks for itself: "Effusion: no effusion"."""
    if not text.startswith(":", match.end()) and not get_cue_pattern("field_name_ends").match(text, match.end()):
        return False
    colon = text.index(":", match.end())
    value_findings = [other_finding for other_finding, other in matches if other.start() > colon]
    is_list = _is_alternative(text[:colon], match.span()) or " and " in text[:colon]
    return colon == len(text) - 1 or finding in value_findings or (is_list and bool(value_findings))


def _is_alternative(text: str, span: Span) -> bool:
    """Return whether the term at `span` is one of several possibilities: "atelectasis or pneumonia"."""
    start, end = span
    return bool(_ALTERNATIVE_AFTER.match(text, end) or _ALTERNATIVE_BEFORE.search(text, max(start - 40, 0), start))


def _is_in_scope(text: str, span: Span, cue: _Cue, cue_span: Span, boundaries: Sequence[int]) -> bool:
    (start, end), (cue_start, cue_end) = span, cue_span
    if cue.is_after_finding:
        if cue_start < end or any(end <= offset < cue_start for offset in boundaries):
            return False
        return not get_cue_pattern("other_subjects").search(text[end:cue_end])
    # A cue may be inside the term: "the heart is not enlarged".
    if cue_start >= end or any(cue_end <= offset < start for offset in boundaries):
        return False
    scope_end = cue.scope_ends and cue.scope_ends.search(text, cue_end)
    return not scope_end or scope_end.start() >= start
