"""The schema of a bundle's wording.toml. Field names are the file's keys, so they are part of the bundle format."""

import re
import tomllib
from pathlib import Path

from cxrd_models.bundle.manifest import StrictModel

TEMPLATES_FILE = "wording.toml"


class MidMTemplates(StrictModel):
    """The parts of MID-M's prompt."""

    role: str
    task: str
    present: str
    absent: str
    percentage: str


class FindingsTemplates(StrictModel):
    """The sentences that cxrd adds to, or shows beside, a draft from findings."""

    all_clear: str
    otherwise: str
    only_image: str
    only_findings: str
    masked: str
    illegible: str


class DecisionTemplates(StrictModel):
    """`patterns` match the sentences that a decision supports. `default` is used if the model writes none of them."""

    patterns: tuple[str, ...]
    default: str

    def is_allowed(self, sentence: str) -> bool:
        return any(re.fullmatch(pattern, sentence, re.IGNORECASE) for pattern in self.patterns)


class ImageTemplates(StrictModel):
    """The sentences of a draft from the image alone. `present` and `absent` state the primary finding."""

    finding: str
    scope: str
    present: DecisionTemplates
    absent: DecisionTemplates


class ObservationTerms(StrictModel):
    """An observation's name in a draft, and the lexicon terms with which findings report it."""

    name: str
    terms: frozenset[str]


class TextTemplates(StrictModel):
    mid_m: MidMTemplates
    findings: FindingsTemplates
    image: ImageTemplates
    observations: dict[str, ObservationTerms]

    @classmethod
    def load(cls, directory: Path) -> "TextTemplates":
        return cls.model_validate(tomllib.loads((directory / TEMPLATES_FILE).read_text("utf-8")))
