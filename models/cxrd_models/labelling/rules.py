"""Load the labeller's rules, and compile their patterns on first use."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import Any


def _load_rules(filename: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(filename).read_text("utf-8"))


LABEL_RULES = _load_rules("labels.toml")
CUE_RULES = _load_rules("cues.toml")


def join_patterns(patterns: Iterable[str]) -> str:
    """Return a regular expression that matches any of `patterns`, and does not end inside a word."""
    alternatives = "|".join(patterns).replace("~", r"(?:[\w-]+ ){0,6}?") or "(?!)"
    # Capturing groups would make matching about twice as slow.
    return r"(?:{})(?:(?!\w)|(?<=\W))".format(re.sub(r"(?<!\\)\((?!\?)", "(?:", alternatives))


def compile_patterns(patterns: Iterable[str]) -> re.Pattern[str]:
    """Compile a list of patterns from a rules file into one that matches any of them as whole words."""
    return re.compile(rf"(?:(?<!\w)|(?=\W)){join_patterns(patterns)}")


@cache
def get_cue_pattern(name: str) -> re.Pattern[str]:
    """Return the compiled list `name` of cues.toml."""
    return compile_patterns(CUE_RULES[name])
