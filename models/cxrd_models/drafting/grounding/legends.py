"""Replace the symbols of a form, such as "+" or "0", with the answers that they stand for."""

import re

from cxrd_models.drafting.grounding.grammar import get_classes
from cxrd_models.drafting.grounding.tokens import has_class, tokenise_text

_LEGEND_ENTRY = re.compile(
    r"""(?ix)(?<![^\s(,;/])[(\[]?([-+0-4a-z])[)\]]?\ *(?:[=:]\ *|means\ |(?<=[-+0-4)\]])\ )
    (present|yes|positive|absent|no|none|negative|not\ (?:seen|present)|mild|moderate|severe)\b(?!\ +\w{3})"""
)
_ANSWER_BY_WORD = {"present": "yes", "positive": "yes", "negative": "no", "not seen": "no", "not present": "no"}
# Without a legend, a symbol is understood only beside its opposite. Alone, it may be a list marker.
_OPPOSITE_SYMBOLS = [
    ("\u2713", "\u2717"),
    ("\u2714", "\u2718"),
    ("\u25cf", "\u25cb"),
    ("_X_", "___"),
    ("_x_", "___"),
    ("[Y]", "[N]"),
    ("[+]", "[-]"),
    ("+", "-"),
]


def apply_legend(lines: list[str]) -> list[str]:
    """Return `lines` with "label: answer" for each line that starts or ends with a symbol, and without the legend."""
    for index, line in enumerate(lines):
        answers = {symbol: _ANSWER_BY_WORD.get(word.lower(), word) for symbol, word in _LEGEND_ENTRY.findall(line)}
        remainder = tokenise_text(_LEGEND_ENTRY.sub("", line))
        if len(answers) > 1 and not has_class(remainder, *get_classes("topic", "number", "place")):
            rewritten = _replace_symbols([*lines[:index], *lines[index + 1 :]], answers)
            # A symbol in any other position still needs the legend.
            needs_legend = any(word.strip("()[],;.") in answers for word in " ".join(rewritten).split())
            return [line, *rewritten] if needs_legend else rewritten
    for present, absent in _OPPOSITE_SYMBOLS:
        # A leading "+" and "-" may be two levels of a list.
        marks = {word for line in lines for word in line.split()[-1:] + line.split()[: present != "+"]}
        if {present, absent} <= marks:
            return _replace_symbols(lines, {present: "yes", absent: "no"})
    return lines


def _replace_symbols(lines: list[str], answer_by_symbol: dict[str, str]) -> list[str]:
    symbol = rf"[(\[]?(?P<symbol>{'|'.join(map(re.escape, answer_by_symbol))})[)\]]?"
    patterns = (rf"(?P<label>[^:]*[^:\s])[: ]+{symbol}\.?", rf"{symbol} +(?P<label>[^:]+)")
    matches = [re.fullmatch(patterns[0], line.strip()) or re.fullmatch(patterns[1], line.strip()) for line in lines]
    return [
        f"{match['label'].rstrip('. ')}: {answer_by_symbol[match['symbol']]}" if match else line
        for line, match in zip(lines, matches, strict=True)
    ]
