"""Split text into sentences, whatever its layout: wrapped prose, one statement to a line, or a form."""

import re
import textwrap
from collections.abc import Iterator

from cxrd_models.labelling.rules import CUE_RULES, join_patterns

_MIN_WRAP_WIDTH = 40
_MAX_SENTENCE_CHARACTERS = 1000  # bounds the work for each mention
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<![ (]\?)(?<!^\?)(?<!\.\.)(?i:(?<!\bvs\.)(?<!\bdr\.)(?<!\be\.g\.)(?<!\bi\.e\.)(?<!\bapprox\.))"
    r"(?:(?<!\?)|(?!\s*(?i:yes|no|none|y|n)\s*(?:[.,;]|$)))(?:\s+|(?<=\w\w.)(?=[A-Za-z]{2}))"
)
_UNFINISHED_LINE = re.compile(
    r"(?i)(?:[,/]|(?<![:|=-] )\bno|\b(?:not|or|nor|and|of|for|to|the|is|are|has|have|with|without|any|focal|pleural))$"
)
_CONTINUING_LINE = re.compile(r"(?i)(?:or|nor|and|is|are|has|have|cannot)\b")
_FIELD_OR_ITEM = re.compile(r"[-*•]|\d{1,2}[.)]|[\w /&,]{1,40}:")
_NEGATED_LIST = re.compile(
    rf"(?im)^[ \t]*{join_patterns(CUE_RULES['negative_headings'])}:[ \t]*\n((?:[ \t*•-]*+\w[^:\n]*+(?:\n|\Z))+)"
)
_CHECK_BOX = re.compile(r"([☐☑☒□■]|\[[ _xX✓✔*+-]?\]|\([ _xX✓✔+-]\))")
_FIRST_OPTION = re.compile(r"(?i)(?<=:)[^:]*$|\b(?:r|l|right|left|y|n|yes|no|present|absent|normal)$")
_SPOKEN_FULL_STOP = re.compile(r"(?i) (?:period|full stop)\b")
_UNCHECKED_BOX = re.compile(r"[☐□]|[\[(][ _-]?[])]")


def split_sentences(text: str) -> list[str]:
    """Return the sentences of `text`, without line breaks and without the unchecked options of a form."""
    if "." not in text:
        text = _SPOKEN_FULL_STOP.sub(".", text)
    if ":" in text:
        text = _NEGATED_LIST.sub(_negate_items, text)
    sentences = []
    for line in _unwrap_lines(text):
        for sentence in _SENTENCE_END.split(line):
            if _CHECK_BOX.search(sentence):
                sentence = _remove_unchecked_options(sentence)
            if len(sentence) > _MAX_SENTENCE_CHARACTERS:
                sentences += textwrap.wrap(sentence, _MAX_SENTENCE_CHARACTERS)
            elif sentence:
                sentences.append(sentence)
    return sentences


def _negate_items(negated_list: re.Match[str]) -> str:
    return "".join(f"No {item.strip(' -*•.')}.\n" for item in negated_list[1].splitlines())


def _unwrap_lines(text: str) -> Iterator[str]:
    has_full_stops = "." in text
    pending_lines: list[str] = []
    for line in text.splitlines():
        line = line.strip()
        is_option = _CHECK_BOX.search(line) is not None
        if pending_lines and (is_option or not _is_continued(pending_lines[-1], line, has_full_stops)):
            yield " ".join(pending_lines)
            pending_lines = []
        if is_option:
            yield line
        elif line:
            pending_lines.append(line)
    yield " ".join(pending_lines)


def _is_continued(line: str, next_line: str, has_full_stops: bool) -> bool:
    """Return whether the line break between `line` and `next_line` is inside a sentence."""
    if not next_line or line[-1] in ".!" or _FIELD_OR_ITEM.match(next_line):
        return False
    if line[-1] in ":?" or _UNFINISHED_LINE.search(line[-12:]) or _CONTINUING_LINE.match(next_line):
        return True
    if next_line[0].islower():
        return has_full_stops or not line[0].islower() or len(line) >= _MIN_WRAP_WIDTH
    return has_full_stops and len(line) >= _MIN_WRAP_WIDTH and next_line.isupper()


def _remove_unchecked_options(sentence: str) -> str:
    """Reduce "Effusion: [ ] yes [x] no" or "Effusion: yes [ ] no [x]" to "Effusion: no"."""
    parts = [part.strip() for part in _CHECK_BOX.split(sentence.rstrip("."))]
    texts, boxes = parts[::2], parts[1::2]
    if texts[-1]:
        label, options = texts[0], texts[1:]
    else:  # Each box follows its option.
        first_option = _FIRST_OPTION.search(texts[0])
        label = texts[0][: first_option.start()] if first_option else ""
        options = [texts[0].removeprefix(label).strip(), *texts[1:-1]]
    checked_options = [option for box, option in zip(boxes, options, strict=True) if not _UNCHECKED_BOX.fullmatch(box)]
    if not checked_options:
        return ""
    return ": ".join(filter(None, [label.rstrip(": "), "; ".join(checked_options)]))
