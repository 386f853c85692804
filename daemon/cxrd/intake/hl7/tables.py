"""The contents of tables.toml."""

import tomllib
from importlib.resources import files

TABLES: dict[str, dict[str, list[str]]] = tomllib.loads(files(__package__).joinpath("tables.toml").read_text("utf-8"))
