"""Rewrite a form's check boxes as text that has only the checked options."""

import re

from cxrd_models.drafting.grounding.clauses import is_dependent
from cxrd_models.drafting.grounding.grammar import Category, classify_clause, matches_rule
from cxrd_models.drafting.grounding.tokens import tokenise_text

CHECKED_MARK = r"[xX\u2713\u2714\u221a*\u2022\u25cf]"
_CHECK_BOX = re.compile(
    rf"(\[ ?{CHECKED_MARK} ?\]|\( ?{CHECKED_MARK} ?\)|[\u2611\u2612\u2705])"
    r"|\[[ _]{0,3}\]|\( {1,3}\)|[\u2610\u25a1]"
)
_UNCHECKED_LINE = re.compile(r"(?m)^ *(?:\[ ?\]|\( \)|\u2610) *(?!(?i:normal|none|no )\b)([\w /]+)$")
_NONE_OF_THE_ABOVE = re.compile(r"(?i)(?<=[]\u2611\u2612)]) *none of (?:the above|these)")
_SENTENCE_AFTER_OPTION = re.compile(r"(?<=\w\.)\s+(?=[A-Z])")
_NORMAL_CATEGORIES = (Category.NORMAL, Category.DEVICE)
_ANSWER = r"(?:yes|no|y|n|right|left|r|l|present|absent)\b"
_BOX = r"(?:[\[(][^\])]{0,3}[\])]|[\u2610-\u2612])"
_ANSWER_COLUMNS = re.compile(rf"(?i)(?:\s*{_ANSWER}){{2,}}\s*")
_TRAILING_LABEL = re.compile(
    rf"(?im)^ *((?:{_BOX} *{_ANSWER} +){{2,}}|(?:{_ANSWER} *{_BOX} +){{2,}})(?!{_ANSWER})(\w[\w ]*)$"
)


def resolve_check_boxes(lines: list[str]) -> list[str]:
    """Return `lines` without the options that are not checked."""
    text = _TRAILING_LABEL.sub(r"\2: \1", "\n".join(_label_columns(lines)))
    if unchecked := _UNCHECKED_LINE.findall(text):
        text = _NONE_OF_THE_ABOVE.sub(lambda _: f" No {' or '.join(unchecked).lower()}", text)
    resolved = [""]
    parent = ""  # the last line that was removed, until one is retained
    for line in text.splitlines():
        output_lines = _resolve_line(line)
        if not output_lines:
            parent = parent if parent and _count_indent(line) > _count_indent(parent) else line
            continue
        # The details below an unchecked option must not be taken for those of the checked one above it.
        if parent and _count_indent(line) > _count_indent(parent) and line.strip():
            resolved.append(f"{_CHECK_BOX.sub('', parent).strip()} (not marked)")
        is_answer = output_lines != [line] and matches_rule(
            tokenise_text(output_lines[0][:-1]), "[yes seen absent none no place degree large comma]+"
        )
        if is_answer and (label := resolved[-1].rstrip(" .")):
            resolved[-1] = f"{label}{'' if label.endswith(':') else ',' if ':' in label else ':'} {output_lines.pop(0)}"
        resolved += output_lines
        parent = ""
    return [*resolved, *_list_withheld_options(text.splitlines())]


def _count_indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _label_columns(lines: list[str]) -> list[str]:
    """Give each box of a row such as "Effusion [x] [ ]" the answer at the head of its column."""
    labelled: list[str] = []
    answers: list[str] = []
    for line, next_line in zip(lines, [*lines[1:], ""], strict=False):
        if _ANSWER_COLUMNS.fullmatch(line) and len(re.findall(_BOX, next_line)) == len(line.split()):
            answers = line.split()
        elif answers and (row := re.fullmatch(rf"(\w[\w /]*?):?((?: *{_BOX}){{{len(answers)}}})", line.strip())):
            options = zip(re.findall(_BOX, row[2]), answers, strict=True)
            labelled.append(f"{row[1]}: {' '.join(f'{box} {answer}' for box, answer in options)}")
        else:
            labelled.append(line)
    return labelled


def _list_withheld_options(lines: list[str]) -> list[str]:
    """Return a line for each option such as "Pleura normal" that is unchecked, unless a checked option explains it."""
    options = [
        (bool(mark), option.strip(), classify_clause(tokenise_text(option)) in _NORMAL_CATEGORIES)
        for line in lines
        if (parts := _CHECK_BOX.split(line))[1:]
        for mark, option in zip(parts[1::2], parts[2::2], strict=True)
        if len(parts) == 3 or mark
    ]
    if any(is_checked and not is_normal for is_checked, _, is_normal in options):
        return []
    return [f"{option}: not marked." for is_checked, option, is_normal in options if is_normal and not is_checked]


def _resolve_line(line: str) -> list[str]:
    """Return `line` with only its checked options. Each box precedes its option, unless a box ends the line."""
    prefix, *parts = _CHECK_BOX.split(line)
    if not parts:
        return [line]
    marks, options = parts[0::2], parts[1::2]
    other_sentences = []
    if not options[-1].strip(" .;,"):
        label, colon, first_option = (
            prefix.rpartition(":") if prefix.strip()[-1:] != ":" else ("", "", prefix[: prefix.rindex(":")])
        )
        # In "Effusion R [ ] L [x]", the text before the first option is the label of all.
        if not colon and len(options) > 1 and is_dependent(tokenise_text(options[0])):
            label, _, first_option = first_option.strip().rpartition(" ")
        prefix, options = label + colon, [first_option, *options[:-1]]
    checked = []
    for mark, option in zip(marks, options, strict=True):
        text, *sentences = _SENTENCE_AFTER_OPTION.split(option.strip(" ,;/|"), maxsplit=1)
        other_sentences += sentences
        if mark:
            checked.append(text.rstrip("."))
    *earlier_sentences, label = re.split(r"(?<=\.)\s+", prefix.lstrip(" -*\u2022"))
    label = label.strip(" :?-")
    if not checked:
        return [*earlier_sentences, *other_sentences]
    return [*earlier_sentences, f"{label}{': ' if label else ''}{', '.join(checked)}.", *other_sentences]
