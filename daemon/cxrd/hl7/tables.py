"""Lookups in the HL7 tables of tables.toml."""

import tomllib
from importlib.resources import files

from cxrd.hl7.errors import ErrorCondition
from cxrd.identifiers import normalise_identifier

PRIVATE_CODING_SYSTEM = "99CXRD"

_TABLES = tomllib.loads(files(__package__).joinpath("tables.toml").read_text("utf-8"))
_CODEC_BY_CHARACTER_SET: dict[str, str] = {
    normalise_identifier(name): codec for codec, names in _TABLES["character_sets"].items() for name in names
}


def get_codec(character_set: str) -> str | None:
    """Return the Python codec for a value of MSH-18, or None if it is not supported."""
    return _CODEC_BY_CHARACTER_SET.get(normalise_identifier(character_set))


def get_condition_text(condition: ErrorCondition) -> str:
    return str(_TABLES["error_conditions"][str(condition.value)])
