"""The coded concepts in codes.toml, and those that are derived from findings.toml."""

import tomllib
from importlib.resources import files
from typing import Any, NamedTuple

from cxrd.reports.part10 import Attributes

_PRIVATE_SCHEME = "99CXRD"


class Code(NamedTuple):
    value: str
    scheme_designator: str
    meaning: str


class FindingCodes(NamedTuple):
    """`site`, `score` and `threshold` are keys of `CODES`.

    Each secondary finding has its own score and threshold concepts, so that no consumer reads them as pneumonia's.
    """

    prefix: str
    site: str
    score: str
    threshold: str

    @property
    def has_zones(self) -> bool:
        return self.site in ("lung", "pleura")


def load_table(filename: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(filename).read_text("utf-8"))


def _register_finding(finding: str, prefix: str, site: str) -> FindingCodes:
    if not prefix:
        return FindingCodes(prefix, site, "score", "threshold")
    for quantity in ("score", "threshold"):
        meaning = f"{finding.capitalize()} {quantity}"
        CODES[f"{finding} {quantity}"] = Code(f"{prefix}_{quantity.upper()}", _PRIVATE_SCHEME, meaning)
    return FindingCodes(prefix, site, f"{finding} score", f"{finding} threshold")


CODES = {key: Code(*parts) for key, parts in load_table("codes.toml").items()}
FINDING_CODES = {finding: _register_finding(finding, **row) for finding, row in load_table("findings.toml").items()}


def build_code_sequence(key: str) -> list[Attributes]:
    """Return a one-item code sequence for the concept `key` of `CODES`."""
    code = CODES[key]
    return [{"CodeValue": code.value, "CodingSchemeDesignator": code.scheme_designator, "CodeMeaning": code.meaning}]
