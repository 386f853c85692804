"""Detects patient IDs and accession numbers that identify nobody, and loads the lists in words.toml."""

import re
import tomllib
from importlib.resources import files

WORD_LISTS = {
    name: frozenset(words)
    for name, words in tomllib.loads(files(__package__).joinpath("words.toml").read_text("utf-8")).items()
}
# IDs that an emergency room or an anonymiser assigns to many patients: empty, one repeated character, or a stock word.
_PLACEHOLDER = re.compile(r"(.)\1*|(anon|unk|none|null|noid|na$|temp|test|emerg|trauma|patient).*|0?123456?7?8?9?|")
_FILLER = re.compile(r"0*|x{2,}|9{4,}")


def normalise_identifier(value: str) -> str:
    """Return `value` case-folded, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", value.casefold())


def is_placeholder(patient_id: str) -> bool:
    """Return whether several patients may share `patient_id`, so that other attributes must also match."""
    return bool(_PLACEHOLDER.fullmatch(normalise_identifier(patient_id)))


def is_absent(identifier: str) -> bool:
    """Return whether `identifier` is empty or is a conventional substitute for a missing value."""
    normalised = normalise_identifier(identifier)
    return normalised in WORD_LISTS["absent"] or bool(_FILLER.fullmatch(normalised))
