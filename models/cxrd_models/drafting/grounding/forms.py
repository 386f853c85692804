"""Rewrite check boxes, tables and spoken punctuation as ordinary text."""

import re

from cxrd_models.drafting.grounding.check_boxes import CHECKED_MARK, resolve_check_boxes
from cxrd_models.drafting.grounding.grammar import get_classes, matches_rule
from cxrd_models.drafting.grounding.legends import apply_legend
from cxrd_models.drafting.grounding.tokens import has_class, tokenise_text

_CHARACTER_REPLACEMENTS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\t", "''\"\"-- ")
_DENIED_LIST = re.compile(
    r"(?im)^ *(?:pertinent negatives|negative for|not (?:seen|present)|(?:findings )?absent) *: *(?!no)(\w[\w ,]*)\.?$"
)
_SIDE_COLUMNS = re.compile(
    r"(?i)[\s|]*(?:(\w+)(?:,| {2,}))?(right|left|r|l) *(,|\||  ) *(?!\2\b)(right|left|r|l)[\s|]*"
)
_MARKDOWN_HEADING = re.compile(r" *(#+) +(\w.*?)[ #:]*")
_UNDERSCORE_FIELD = re.compile(r" *([A-Z][\w/-]*(?: [\w/-]+){0,3}?) *_{3,} *([^\W_].*)")
_TABLE_RULE = re.compile(r"[\s|:+=_-]*")
_UNINFORMATIVE_HEADER = re.compile(
    r"(?i)(findings?|results?|status|comments?|details?|description|observations?|present\??|value|notes?|side|"
    r"assessment|appearance|item|structure|region|area|organ|)"
)
# "Know" is a misrecognised "no", unless its sentence describes a finding, which may be "known".
_MISRECOGNISED_NO = (
    r"(?m)(?:^|(?<=\. )|(?<=\bis )|(?<=\bare ))know\s"
    r"(?!that\b|[^.\n]*\b(?:left|right|small|moderate|large|unchanged|stable|again|has|persists?)\b)"
)
_NOTATION_REPLACEMENTS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"(?:^|,? )(?-i:[Uu]m+|[Uu]h+|er|[Ee]rm)\b,?", ""),
        (r"[ ,]*(?:\bfull stop\b|(?<!operative)(?<!natal)(?<! this)(?<! time)(?<!month) period\b(?! of\b))\.?", "."),
        (r",? new sentence\b", "."),
        (r"(?<=[a-z]) stop(?= (?-i:[A-Z])|$)", "."),
        (_MISRECOGNISED_NO, "no "),
        (r" comma\b(?![ -]shaped)", ","),
        (r" semi-? ?colon\b", ";"),
        (r"(?m) question mark(?=\.|$)", "?"),
        (r"\b(lungs?|pleura|heart|mediastinum|bones|findings|lines|tubes|devices|tissues|addendum) colon\b", r"\1:"),
        (r"\b(abdomen|hila|diaphragm|other) colon (?=there|no\b|normal|clear|unremarkable)", r"\1: "),
        (r"\bopen (?:bracket|paren\w*) (.{1,80}?) close (?:bracket|paren\w*)", r"(\1)"),
        (r" *\b(?:(?:new|next) paragraph|next line|newline)\b\.? *", "\n"),
        (r"(?<=\.) new line\b(?! (?:tip|is|in|has|ends|terminates|projects)\b)\.? *", "\n"),
        (r"(?<!\ba)(?<!\bthe)(?<!\bno) new line (?=(?:\w+ ){0,2}\w+:)", "\n"),
        (r"\\\.br\\", "\n"),
        (r"\bx-xxxx\b", "x-ray"),
        (r"(?<=\w) ?\[Y\] (?=\w)", ": yes, "),
        (r"(?<=\w) ?\[Y\]", ": yes"),
        (r"(?<=\w) ?\[N\]", ": no"),
        (r"(?<=\w):? ?(?:\(-\)|-ve\b)", ": negative"),
        (r"(?m)(?<=\w) *_{3,} *(yes|no) *$(?=\n *(?-i:[A-Z][a-z]))", r": \1"),
        (r"(?m)^ *if (?:yes|present|so),? *(?=\w[\w ]*:)", ""),
        (r" *\(y(?:es)?/no?\)", ""),
        (r"(?m)(?:(?<=\w) (?:present|seen))?[:?] +Y(?:es)?\.? *$", ": yes"),
        (r"(?m)(?:(?<=\w) (?:present|seen))?[:?] +No?\.? *$", ": no"),
        (r"(?<=: )\[([a-z][^][]+)\]", r"\1"),
        (r"(?m)^([a-z /]{3,30}?) ?\.{3,} ?(?=\w)", r"\1: "),
        (r"\b(is|are|and|the|no|of|in|there's) \1\b", r"\1"),
        (r"(?m)^ *((?:previous|prior|earlier) (?:exam\w*|study|film|radiograph)) *$", r"\1:"),
        (r"(?m)^ *(?:today|(?:current|today's) (?:exam\w*|study|film|radiograph)) *$", "Chest:"),  # ends that scope
        (r"~~[^~\n]+~~", ""),
        (r"(?<!\[)\*{2,}(?![]*])", ""),
    )
]


def normalise_form(text: str) -> list[str]:
    """Return the lines of `text`, without the options that are not checked."""
    text = re.sub(r"(?<=[a-z])\t+(?=\w)", " | ", text) if len(re.findall(r"(?m)^[\w /]+\t", text)) > 1 else text
    text = text.replace("\u2014", " - ").translate(_CHARACTER_REPLACEMENTS)
    text = re.sub(r" {13,}", " " * 12, text)  # The time of several patterns grows with the square of a run of spaces.
    text = "\n".join(_delimit_underscore_fields(apply_legend(text.splitlines())))
    text = _DENIED_LIST.sub(lambda match: f"No {re.sub(r', (?:and |or )?| and ', ' or ', match[1])}", text)
    for pattern, replacement in _NOTATION_REPLACEMENTS:
        text = pattern.sub(replacement, text)
    if re.search(r"(?m)^ *\+", text):  # Beside "+", a leading "-" may mean "absent" and is no list marker.
        text = re.sub(r"(?m)^ *-", "[-]", text)
    return resolve_check_boxes(_flatten_tables(_insert_cell_delimiters(_mark_headings(text.splitlines()))))


def _delimit_underscore_fields(lines: list[str]) -> list[str]:
    """Rewrite "Label ___ value" as "Label: value" if most `lines` have that format. Otherwise `___` is a redaction."""
    fields = {
        line: f"{match[1]}: {match[2]}"
        for line in lines
        if (match := _UNDERSCORE_FIELD.fullmatch(line))
        and not line.rstrip().endswith(".")
        and not has_class(tokenise_text(match[1])[-1:], *get_classes("non_final", "no", "title", "prior"))
    }
    is_form = len(fields) > 1 and 2 * len(fields) >= sum(bool(line.strip()) for line in lines)
    return [fields.get(line, line) for line in lines] if is_form else lines


def _mark_headings(lines: list[str]) -> list[str]:
    """Append a colon to each Markdown heading, and to each line such as "Improved" that starts a section."""
    content_lines = [line for line in lines if line.strip()]
    status_lines = [line for line in content_lines if matches_rule(tokenise_text(line), "status_label")]
    # If the text ends with a status, each status may describe the line above it.
    has_sections = len(status_lines) > 1 and content_lines[0] in status_lines and content_lines[-1] not in status_lines
    delimited = []
    for line in lines:
        if heading := _MARKDOWN_HEADING.fullmatch(line):
            # A single "#" also marks an item of a problem list.
            is_label = len(heading[1]) > 1 or matches_rule(tokenise_text(heading[2]), "status_label")
            line = f"{heading[2]}:" if is_label and not re.search(r"[:.]", heading[2]) else line
        elif has_sections and line in status_lines:
            line = f"{line.strip()}:"
        delimited.append(line)
    return delimited


def _insert_cell_delimiters(lines: list[str]) -> list[str]:
    """Put `|` between the cells of a table whose column headers are the two sides."""
    delimited, separator = [], ""
    for line in lines:
        if header := _SIDE_COLUMNS.fullmatch(line):
            separator = "," if header[3] == "," else r":|\|| {2,}"
            line = f"{header[1] or 'Finding'} | {header[2]} | {header[4]}"
        elif separator:
            cells = [cell for cell in re.split(separator, line) if cell.strip()]
            line, separator = ("|".join(cells), separator) if len(cells) == 3 else (line, "")
        delimited.append(line)
    return delimited


def _flatten_tables(lines: list[str]) -> list[str]:
    """Rewrite each row of cells between `|` as "first cell: other cells", with the column headers that they need."""
    flattened = []
    headers: list[str] = []
    for line in lines:
        if "|" not in line:
            flattened.append(line)
            headers = headers if _TABLE_RULE.fullmatch(line) and line.strip() else []
            continue
        if _TABLE_RULE.fullmatch(line):
            continue
        label, *cells = (cell.strip() for cell in line.strip().strip("|").split("|"))
        if ":" in label.rstrip(":") or not cells:  # Fields on one line, and no table.
            flattened += [f"{cell.rstrip('.')}." for cell in (label, *cells) if cell]
        elif not headers and _is_header_row(label, cells):
            headers = cells
        else:
            flattened += _flatten_row(label.rstrip(":"), cells + [""] * (len(headers) - len(cells)), headers)
    return flattened


def _is_header_row(label: str, cells: list[str]) -> bool:
    is_side = [bool(re.fullmatch(r"(?i)(right|left|r|l)( \w+)?", cell)) for cell in cells]
    if len(cells) == 2 and all(is_side):
        return True
    has_finding = has_class(tokenise_text(" ".join(cells)), "critical", "finding", "opacity", "fracture")
    return not has_finding and (bool(_UNINFORMATIVE_HEADER.fullmatch(label)) or label.lower() == "device")


def _flatten_row(label: str, cells: list[str], headers: list[str]) -> list[str]:
    values, side_lines = [], []
    for cell, header in zip(cells, headers if len(headers) == len(cells) else [""] * len(cells), strict=True):
        if not cell.strip("- "):
            continue
        is_checked = re.fullmatch(rf"(?i){CHECKED_MARK}|y|yes", cell)
        if has_class(tokenise_text(header), "side"):
            side_lines.append(f"{header} {label.lower()}: {'yes' if is_checked else cell.rstrip('.')}.")
        elif is_checked and header:
            values.append(header.lower())
        elif re.fullmatch(r"(?i)no?", cell) and not _UNINFORMATIVE_HEADER.fullmatch(header):
            values.append(f"not {header.lower()}")
        else:
            values.append(cell if _UNINFORMATIVE_HEADER.fullmatch(header) else f"{header.lower()} {cell}")
    return side_lines + ([f"{label}: {', '.join(values).rstrip('.')}."] if values else [])
