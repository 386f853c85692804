"""Split text into statements. It may be prose, hard-wrapped, one statement to a line, or a form with headings."""

import re
from dataclasses import replace

from cxrd_models.drafting.grounding.clauses import Statement, is_dependent
from cxrd_models.drafting.grounding.forms import normalise_form
from cxrd_models.drafting.grounding.grammar import get_classes, list_affirmed_tokens, matches_rule
from cxrd_models.drafting.grounding.lines import BULLET, is_heading, join_wrapped_lines, lower_initial, split_sentences
from cxrd_models.drafting.grounding.tokens import collect_terms, has_class, tokenise_text

_LABEL = re.compile(r"([^:;]{1,50}?)\s*:(?!\d)\s*(.*)", re.DOTALL)
_DASH_LABEL = re.compile(r"([^:;,]{1,40}?)\s+-+\s+(.*)", re.DOTALL)
_ADDENDUM_LABEL = re.compile(
    r"""(?ix)\W*(?:(?:\w+\s){0,2}(?:addendum|erratum|amendment)|(?:amended|corrected|revised)\sreport
    |(?:(?!preliminary|provisional)\w+\s){0,2}
     (?:amended|corrected|revised|supplementa\w+|update|attending|consultant|(?:over-?|re-?)read|review(?!\sarea)
       |(?:final|second|staff|senior)\s(?:read|report|opinion)\w*|(?:additional|further)\s(?:comment|note)
       |edit(?:ed)?|note\sadded|late\sentry|postscript|p\.?s)
     (?:\s[\w/]+){0,5}(?=:))[^\w"]*
    |(?=(?:on|upon|after)\s(?:\w+\s)?(?:re-?)?(?:review|look|reflection|thought))"""
)
# A field with one of these labels describes the previous field. The label is omitted for the first kind.
_IMPLIED_ATTRIBUTE = re.compile(
    r"(?i)side|laterality|size|severity|location|site|zones?|lobes?|degree|extent|status|type|age"
)
_NOT_APPLICABLE = re.compile(r"(?i)n/?a|not applicable|[-_\s]*")
_UNPAIRED_CLASSES = ("heart", "trachea", "mediastinum", "aorta", "cardiomegaly", "tracheal_tube", "enteric_tube")
# Headings that add nothing to a statement that names its finding, and findings that name their own organ.
_IMPLIED_HEADING_CLASSES = ("lung", "chest", "heading", "device", "generic", "and", "or", "comma", "qualifier")
_QUALIFYING_CLASSES = ("prior", "past", "resolved", "absent", "not", "unlikely", "concern", "history", "unknown")
_SELF_LOCATING_TERMS = {"effusion", "pneumothorax", "consolidation", "atelectasis", "pneumonia", "edema", "heart"}


def split_statements(text: str) -> list[Statement]:
    """Return the statements of `text`. Each is complete without the headings and fields around it."""
    lines = join_wrapped_lines(normalise_form(text))
    side_lines = [line for line in lines if is_heading(line.strip(f"{BULLET}:"))]
    parser = _LayoutParser(has_both_sides=len(collect_terms(tokenise_text(" ".join(side_lines)), ["side"])) == 2)
    for line in lines:
        parser.parse_line(line)
    parser.flush_heading()
    return parser.statements


class _LayoutParser:
    """Collect statements, and track the headings that apply. `has_both_sides` is whether each side has a heading."""

    def __init__(self, *, has_both_sides: bool) -> None:
        self.statements: list[Statement] = []
        self._has_both_sides = has_both_sides
        self._addendum_number = self._side_heading_count = 0
        # A heading on a line of its own applies to the lines below, and a label only to the rest of its line.
        self._side_heading = self._heading = self._label = ""
        self._follows_field = self._is_list_item = False
        self._has_list_items = False  # whether the current heading has a list, which ends its scope
        self._attribute_labels: set[str] = set()  # those of the last statement
        self._pending_heading = ""  # one that no statement has followed yet

    def parse_line(self, line: str) -> None:
        if not line and not self._pending_heading:
            self._heading = ""
            # The section of the first side lasts until the heading of the second.
            if not self._has_both_sides or self._side_heading_count > 1:
                self._side_heading = ""
        self._label = ""
        self._is_list_item = line.startswith(BULLET)
        self._has_list_items |= self._is_list_item
        line = line.removeprefix(BULLET)
        for sentence in split_sentences(line):
            addendum = _ADDENDUM_LABEL.match(sentence)
            if addendum and (addendum[0] or not self._addendum_number):
                self.flush_heading()
                self._addendum_number += bool(self.statements)
                self._side_heading = self._heading = self._label = ""
                sentence = _remove_byline(sentence[addendum.end() :])
            self._parse_sentence(sentence, is_whole_line=sentence == line)

    def flush_heading(self) -> None:
        """Make a statement of a heading that has no text, unless it names only anatomy."""
        heading = self._pending_heading
        if heading and (not is_heading(heading) or has_class(tokenise_text(heading), "level", "lobe", "sided_lobe")):
            self._append_statement(f"{self._pending_heading}: ___")
        self._pending_heading = ""

    def _parse_sentence(self, sentence: str, *, is_whole_line: bool) -> None:
        label, value = _split_label(sentence)
        previous = self.statements[-1] if self.statements and not self._pending_heading else Statement("")
        if is_whole_line and is_heading(sentence):
            # In "Pneumothorax / Left" the second line is no heading.
            lacks_place = previous.affirmed_topics and not has_class(previous.tokens, "side", "bilateral")
            is_place = (
                lacks_place and not self._has_both_sides and has_class(tokenise_text(sentence), *get_classes("place"))
            )
            label, value = ("location", sentence) if is_place else (sentence, "")
        follows_field, self._follows_field = self._follows_field, bool(label)
        # A repeated label, or a value that is another finding, starts the next record of a form.
        is_repeated = label in self._attribute_labels or has_class(
            tokenise_text(value), "critical", "finding", "opacity", "fracture", "atelectasis", "cardiomegaly"
        )
        is_field = label and (value or _IMPLIED_ATTRIBUTE.fullmatch(label))
        if (
            is_field
            and previous.text
            and not is_repeated
            and _is_attribute(label, previous, follows_field=follows_field)
        ):
            self._attribute_labels.add(label)
            self.statements[-1] = _append_attribute(previous, label, value)
        elif label and not value:
            self._start_heading(label)
        elif self._is_side_of_heading(label):
            self._append_statement(f"{label} {lower_initial(self._heading)}: {lower_initial(value)}")
        elif label and not (
            self._pending_heading and _is_attribute(label, Statement(self._pending_heading), follows_field=True)
        ):
            self.flush_heading()
            self._heading, self._label = "", label
            if _is_unpaired(label) or has_class(tokenise_text(label), "heading", "qualifier"):
                self._side_heading = ""
            needs_label = self._side_heading and is_heading(label)
            self._append_statement(f"{label}: {lower_initial(value)}" if needs_label else _join_label(label, value))
            self._attribute_labels.add(label)
        elif self._heading and (self._pending_heading or (self._is_list_item and not is_heading(self._heading))):
            is_implied = _IMPLIED_ATTRIBUTE.fullmatch(label)
            self._append_statement(_join_label(self._heading, value if is_implied else sentence))
        elif self._is_qualified_by_heading(sentence):
            self._append_statement(f"{self._label or self._heading}: {lower_initial(sentence)}")
        else:
            self._append_statement(_add_heading(self._label or self._heading, sentence))

    def _is_side_of_heading(self, label: str) -> bool:
        """Return whether `label` is only a side, below a heading that names a finding: "Effusion: / Left: small"."""
        return matches_rule(tokenise_text(label), "side") and bool(Statement(self._heading).affirmed_topics)

    def _is_qualified_by_heading(self, sentence: str) -> bool:
        """Return whether a heading such as "Resolved" or "Last week" may still apply to the finding in `sentence`."""
        tokens = tokenise_text(self._label or self._heading)
        if self._label:  # In "Comparison: 3 May. Left effusion." the label has only its own value.
            applies = has_class(tokens, "prior", "past", "resolved") and bool(self.statements[-1].affirmed_topics)
        else:
            is_qualifier = has_class(tokens, *_QUALIFYING_CLASSES) or matches_rule(tokens, "status_label")
            applies = is_qualifier and not self._has_list_items
        return applies and bool(Statement(sentence).affirmed_topics)

    def _start_heading(self, heading: str) -> None:
        self.flush_heading()
        tokens = tokenise_text(heading)
        if has_class(tokens, "side") and is_heading(heading):
            self._side_heading, self._heading = heading, ""
            self._side_heading_count += 1
        else:
            is_subheading = has_class(tokens, "lung", "paired", "lobe", "level") and not _is_unpaired(heading)
            self._side_heading, self._heading = self._side_heading if is_subheading else "", heading
        self._label, self._pending_heading, self._has_list_items = "", heading, False

    def _append_statement(self, text: str) -> None:
        if re.search(r"[^\W_]", text):
            self.statements.append(Statement(_add_heading(self._side_heading, text), self._addendum_number))
            self._pending_heading = ""
            self._attribute_labels = set()


def _remove_byline(text: str) -> str:
    """Remove what remains of an addendum's heading, such as "after second reading:"."""
    byline, colon, rest = re.sub(r"(?<=\d):(?=\d)", "\0", text).partition(":")
    has_content = has_class(tokenise_text(byline), *get_classes("subject_noun", "place", "advice", "no"))
    return text[len(text) - len(rest) :].strip() if colon and not has_content else text


def _split_label(sentence: str) -> tuple[str, str]:
    """Return the label and the value of a field. A heading has no value, and any other sentence has no label."""
    if match := _LABEL.fullmatch(sentence):
        if not has_class(tokenise_text(match[1]), "be", "was", "shows", "there", "advice") or not match[2]:
            return match[1], match[2]
    elif (match := _DASH_LABEL.fullmatch(sentence)) and (
        is_heading(match[1]) or _IMPLIED_ATTRIBUTE.fullmatch(match[1])
    ):
        return match[1], match[2]
    return "", sentence


def _is_attribute(label: str, previous: Statement, *, follows_field: bool) -> bool:
    """Return whether a field with `label`, such as "Side" or "Margin", describes the `previous` statement."""
    tokens = tokenise_text(label)
    if _IMPLIED_ATTRIBUTE.fullmatch(label) or matches_rule(tokens, "tip part?"):
        return True
    if matches_rule(tokens, "status_label") and matches_rule(previous.tokens[:2], "status_label colon"):
        return False  # "Improved: edema / Worse: nothing" has two sections.
    names_subject = has_class(
        tokens,
        *get_classes(
            "subject_noun",
            "side",
            "heading",
            "qualifier",
            "technique",
            "rotation",
            "advice",
            "generic",
            "told",
            "recipient",
            "midline",
            "level",
            "time",
        ),
    )
    return (
        not names_subject
        and len(tokens) < 4
        and bool(previous.affirmed_topics)
        and (follows_field or len(previous.tokens) < 6)
    )


def _append_attribute(statement: Statement, label: str, value: str) -> Statement:
    if _NOT_APPLICABLE.fullmatch(value):
        return statement
    value = lower_initial(value)
    if label.lower() in ("present", "seen") and value.lower() in ("yes", "y", "no", "n"):
        return replace(statement, text=f"{statement.text}: {'present' if value[0] in 'yY' else 'absent'}")
    is_implied = _IMPLIED_ATTRIBUTE.fullmatch(label) and not has_class(
        tokenise_text(value), "no", "none", "absent", "normal"
    )
    separator = ": " if has_class(tokenise_text(value)[:1], "yes", "no", "not", "none", "absent") else " "
    return replace(statement, text=f"{statement.text}, {value if is_implied else label.lower() + separator + value}")


def _join_label(label: str, value: str) -> str:
    """Return the field as one statement. The label is omitted if the value repeats or implies it."""
    label_tokens, tokens = tokenise_text(label), tokenise_text(value)
    label_terms = collect_terms(token for token in label_tokens if token.word_class not in _IMPLIED_HEADING_CLASSES)
    is_repeated = label_terms <= collect_terms(tokens) or (
        label_terms == {"pleura"} and bool(collect_terms(tokens) & _SELF_LOCATING_TERMS)
    )
    names_finding = (
        has_class(list_affirmed_tokens(tokens), *get_classes("topic"))
        and not is_dependent(tokens)
        and not has_class(tokens[:1], "no", "emphysema")
    )
    if is_repeated and ":" not in value and (names_finding or collect_terms(label_tokens) <= collect_terms(tokens)):
        return value
    return f"{label.capitalize() if label.isupper() and len(label) > 4 else label}: {lower_initial(value)}"


def _add_heading(heading: str, sentence: str) -> str:
    """Return `sentence` with the side or the organ of `heading`, unless it has its own."""
    if not heading or (
        _is_unpaired(sentence) and not has_class(tokenise_text(sentence), *get_classes("critical", "finding"))
    ):
        return sentence
    heading_tokens, tokens = tokenise_text(heading), tokenise_text(sentence)
    if sides := collect_terms(heading_tokens, ["side"]):
        # The side in "shift to the left" is not the sentence's own.
        own_text = re.sub(r"(?i)\b(?:to|towards?) the (?:left|right)\b", "", sentence)
        if has_class(tokenise_text(own_text), "side", "bilateral", "sided_lobe"):
            return sentence
        label = _LABEL.fullmatch(sentence)
        needs_organ = (
            len(sides) > 1 or has_class(heading_tokens, "level", "lobe") or (not label and is_dependent(tokens))
        )
        prefix = heading.capitalize() if needs_organ else sides.pop().capitalize()
        return f"{prefix}{' ' if label else ': '}{lower_initial(sentence)}"
    if has_class(heading_tokens, "no"):  # The list of a denial ends at a statement with a side or a size.
        return f"No {lower_initial(sentence)}" if matches_rule(tokens, "denied_item") else sentence
    is_located = (
        has_class(tokens, *get_classes("anatomy", "any_device", "advice", "no"))
        or collect_terms(tokens) & _SELF_LOCATING_TERMS
    )
    return sentence if is_located or is_dependent(tokens) or not is_heading(heading) else _join_label(heading, sentence)


def _is_unpaired(text: str) -> bool:
    return has_class(tokenise_text(text)[:2], *_UNPAIRED_CLASSES)
