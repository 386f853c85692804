"""Load a bundle's lexicon.toml, with which a site adds to what a draft must state."""

import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cxrd_models.drafting.grounding.tokens import Token, expand_alternatives, split_stems

LEXICON_FILE = "lexicon.toml"


class LexiconEntry(NamedTuple):
    term: str
    is_acute: bool


class Lexicon:
    """The phrases of `terms.acute` and `terms.important`. Other tables are ignored, so no file can weaken the guard."""

    def __init__(self, path: Path) -> None:
        tables = tomllib.loads(path.read_text("utf-8"))["terms"]
        self._entry_by_stems = {
            split_stems(phrase): LexiconEntry(term, category == "acute")
            for category in ("important", "acute")
            for term, phrases in tables.get(category, {}).items()
            for alternatives in phrases.split(",")
            for phrase in expand_alternatives(alternatives.replace("(", " (").replace(")", ") "))
        }
        self._prefixes = {stems[:length] for stems in self._entry_by_stems for length in range(1, len(stems) + 1)}

    def find_entries(self, text: str, tokens: Sequence[Token]) -> Iterator[LexiconEntry]:
        """Yield the entry of each phrase in `text` that consists of whole `tokens`."""
        for index, first in enumerate(tokens if self._prefixes else ()):
            for last in tokens[index:]:
                if (stems := split_stems(text[first.start : last.end])) not in self._prefixes:
                    break
                if stems in self._entry_by_stems:
                    yield self._entry_by_stems[stems]
