"""Join wrapped lines, and split a line into sentences."""

import re
from collections.abc import Iterator

from cxrd_models.drafting.grounding.grammar import get_classes, matches_rule
from cxrd_models.drafting.grounding.tokens import has_class, tokenise_text
from cxrd_models.errors import FindingsDeclinedError

BULLET = "\N{BULLET}"  # starts a joined line that was a list item

_MIN_WRAP_WIDTH = 40  # A shorter line was ended by its author, not by wrapping.
_MIN_FIELD_WRAP_WIDTH = 30  # The same limit for the value of an upper-case field.
_LIST_MARKER = re.compile(
    r"^\s*(?:[-+*#]+\s+|[\u2022\u00b7]|-(?=[A-Za-z]{3})|[A-H] - |\(?(?:\d\d?|[a-hA-H]|[IVX]{1,4})[.)]\s+)"
)
_SENTENCE_BREAK = re.compile(
    r"""(?<!\bDr)(?<!\bdr)(?<!\bDR)(?<!\bvs)(?<!\bapprox)(?<!\be\.g)(?<!\bi\.e)(?<!\b[ap]\.m)(?<!\bProf)(?<!\bevid)(?<!\bDr\.\s[A-Z])
    (?:(?<![cm]m)[.!]+\s+|[.!]+\s+(?![a-z])|(?<=[a-z]{2})\.(?=[A-Z]))(?:\d\d?[.)]\s+(?=[A-Z]))?
    |(?<=[.!]")\s+(?=[A-Z])|(?<=\w\?)\s+(?=[A-Z])""",
    re.VERBOSE,
)
_UNFINISHED_SENTENCE = re.compile(r"\b(?:(?:is|are) no|the|of|and|or|with|without|is|are)$")
_ANSWER = re.compile(r"(?i)(?:\?|\s+[-=]|\.{3,})\s*(?=(?:yes|no?|y|none|nil|absent|present)\s*(?:$|[.,;(-]))")
_NON_FINAL_CLASSES = get_classes("non_final")
_NON_INITIAL_CLASSES = get_classes("non_initial")


def join_wrapped_lines(lines: list[str]) -> list[str]:
    """Return `lines` without list markers, and with each line that continues a sentence joined to the previous one."""
    uses_full_stops = any(line.rstrip().endswith(".") for line in lines)
    joined = [""]
    previous, follows_blank = "", False
    for raw_line in lines:
        line = _ANSWER.sub(": ", " ".join(_LIST_MARKER.sub("", raw_line).split()))
        if not re.search(r"[^\W_]", line):
            follows_blank = True
            continue
        is_new_item = bool(_LIST_MARKER.match(raw_line) or re.match(r"[^:.;]{1,45}:(?!\d)", line))
        if not is_new_item and _is_field_value(line, joined[-1]):
            joined[-1] += f": {line}"
            line = joined[-1]
        elif (
            previous
            and not is_new_item
            and _is_continued(previous, line, joined[-1], uses_full_stops and not follows_blank)
        ):
            is_hyphenated = bool(re.search(r"[a-z]-$", previous)) and has_class(
                tokenise_text(line)[:1], "unknown"
            ) | has_class(tokenise_text(previous)[-2:-1], "unknown")
            joined[-1] = joined[-1][:-1] + line if is_hyphenated else f"{joined[-1]} {line}"
        else:
            is_list_item = bool(_LIST_MARKER.match(raw_line))
            if is_list_item and not follows_blank and re.fullmatch(rf"[^{BULLET}:.]+", joined[-1]):
                joined[-1] += ":"  # The line above a list may change its meaning: "Pertinent negatives".
            joined += [""] * follows_blank + [BULLET * is_list_item + line]
        previous, follows_blank = line, False
    return joined


def _is_field_value(line: str, previous: str) -> bool:
    """Return whether `line` is only an answer, such as "Not required", to the label on the line `previous`."""
    is_label = (
        bool(re.fullmatch(r"[\w /]{1,30}", previous))
        and line[0].isupper()
        and not _UNFINISHED_SENTENCE.search(previous)
    )
    return is_label and matches_rule(tokenise_text(line), "[yes none absent no] | not [seen unknown advice]")


def _is_continued(previous: str, line: str, joined_line: str, uses_full_stops: bool) -> bool:
    """Return whether `line` continues the sentence at the end of the line `previous`, the last of `joined_line`."""
    if re.search(r"[.!?:]\"?$", previous):
        return False
    # A sentence that starts within a line and does not end there is wrapped prose, which has no headings.
    is_prose = uses_full_stops and ". " in joined_line and ":" not in joined_line
    if is_prose and (line.isupper() if previous.isupper() else not line[0].isupper()):
        return True
    if is_heading(line) and not (uses_full_stops and line[0].islower() and not joined_line.islower()):
        return False
    tokens, first = tokenise_text(previous), tokenise_text(line)[0]
    is_capitalised = line[0].isupper() and not line.split()[0].isupper()
    if tokens[-1].word_class == "no":
        # "No" may answer a field, which "negative for" and "without" cannot.
        is_answer = previous[tokens[-1].start :].lower() in ("no", "nil") and has_class(
            tokens[-2:-1], "colon", "comma", *get_classes("abnormal")
        )
        is_question = ":" in previous and not matches_rule(tokens, "[anatomy and]+ colon no")
        if not is_answer or (uses_full_stops and line[0].islower() and not is_question):
            return True
        return not is_capitalised and _is_wrapped_denial(previous, line)
    if not is_capitalised and _is_split_phrase(previous, line, joined_line):
        return True
    if is_capitalised and not uses_full_stops:  # "Pneumonia is likely / Left lung clear"
        return previous.endswith(",") or bool(_UNFINISHED_SENTENCE.search(previous))
    if tokens[-1].word_class in _NON_FINAL_CLASSES and not previous.endswith(")"):
        return True
    if (tokens[-1].word_class == "ordinal" and ":" not in previous[-8:]) or previous.endswith((" last", " since")):
        return True
    if is_capitalised or (is_heading(joined_line) and not (line[0].islower() and previous.startswith("The "))):
        return False
    if first.word_class in _NON_INITIAL_CLASSES:
        return True
    is_same_case = line[0].islower() or previous.isupper() or len(previous) >= _MIN_WRAP_WIDTH
    is_sentence_case = line[0].islower() and not joined_line.islower() and not has_class(tokens[-1:], "normal", "none")
    return (uses_full_stops and is_same_case) or is_sentence_case


def _is_wrapped_denial(previous: str, line: str) -> bool:
    """Return whether the "no" that ends `previous` negates `line`, although it could be the value of a field.

    Raise FindingsDeclinedError if both readings are plausible.
    """
    tokens, next_tokens = tokenise_text(previous), tokenise_text(line)
    is_organ_field = matches_rule(tokens, "heading_label colon no") and not has_class(tokens, *get_classes("topic"))
    if is_organ_field and matches_rule(next_tokens, "denied_items"):
        return True
    is_form_value = has_class(tokens[-2:-1], "colon") or has_class(next_tokens[-1:], "yes", "no")
    if (is_organ_field or not is_form_value) and has_class(next_tokens, *get_classes("abnormal")):
        raise FindingsDeclinedError('A line ends with "no", and it is uncertain whether that negates the next line.')
    return False


def _is_split_phrase(previous: str, line: str, joined_line: str) -> bool:
    """Return whether the line break after `previous` is within a term, a denial or an upper-case field's value."""
    tokens = tokenise_text(f"{previous} {line}")
    before = [token for token in tokens if token.start < len(previous)]
    if before[-1].end > len(previous) and has_class(before[-1:], *get_classes("abnormal")):
        return True
    if denial_indices := [index for index, token in enumerate(before) if token.word_class == "no"]:
        lacks_noun = matches_rule(before[denial_indices[-1] :], "no [denied_modifier place]+")
        return lacks_noun and matches_rule(tokens[len(before) : len(before) + 1], "[denied_head denied_modifier]")
    # A joined line must not extend the scope of a negation or a side.
    return (
        f"{joined_line} {line}".isupper()
        and ":" in joined_line
        and len(previous) >= _MIN_FIELD_WRAP_WIDTH
        and not has_class(tokenise_text(joined_line), "no", "not", "none", "absent", "normal", "resolved", "side")
    )


def split_sentences(line: str) -> Iterator[str]:
    line = re.sub(r"(?i)\.\s+(?=(?:yes|no|none|absent|present)\.?(?:$|(?<=\.)\s))", ": ", line)
    unfinished = ""
    for part in _SENTENCE_BREAK.split(line):
        sentence = f"{unfinished} {lower_initial(part) if unfinished else part}".strip(" .;,")
        # Speech recognition puts a full stop at a pause.
        unfinished = sentence if _UNFINISHED_SENTENCE.search(sentence) else ""
        if sentence and not unfinished:
            yield sentence
    if unfinished:
        yield unfinished


def is_heading(text: str) -> bool:
    """Return whether `text` names only a side, anatomy or a kind of device."""
    tokens = tokenise_text(text)
    return (matches_rule(tokens, "heading_label") or text.lower() == "central") and not has_class(
        tokens, *get_classes("named_device", "tip", "the")
    )


def lower_initial(text: str) -> str:
    return text[0].lower() + text[1:] if text[1:2].islower() or text[:2] == "A " else text
