"""The input to a draft, and the corpus examples that retrieval compares it with."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from cxrd_models.errors import FindingsDeclinedError
from cxrd_models.report_text.sections import split_sections
from cxrd_models.results import PRIMARY_FINDING, Analysis, Score

DESCRIPTION_THRESHOLD = 0.2  # from MID-M


@dataclass(frozen=True)
class DraftInput:
    """The data about one study. Without `findings`, the draft is based on `scores` alone.

    `description` has MID-M's probability for each observation. `scores` has, by finding, only the scores that may be
    reported. Retrieval skips corpus examples that have one of the `study_identifiers`.
    """

    findings: str = ""
    description: Mapping[str, float] = field(default_factory=dict)
    scores: Mapping[str, Score] = field(default_factory=dict)
    study_identifiers: frozenset[str] = frozenset()
    # The impression of a preliminary report. `from_report` never sets it, because evaluation uses it as the reference.
    report_impression: str = ""

    @classmethod
    def from_scores(cls, scores: Mapping[str, Score | None], description: Mapping[str, float]) -> "DraftInput":
        """Build the input for a draft from the image alone. Findings that were not assessed (None) are omitted."""
        return cls(description=description, scores={finding: score for finding, score in scores.items() if score})

    @classmethod
    def from_report(
        cls, text: str, study_identifiers: Collection[str] = (), analysis: Analysis | None = None
    ) -> "DraftInput":
        """Build the input from the findings section of `text`. Raise FindingsDeclinedError if it has none."""
        findings = split_sections(text).findings
        if not findings:
            raise FindingsDeclinedError("There are no findings to draft from. An impression alone is not used.")
        image_input = cls() if analysis is None else cls.from_scores(analysis.scores, analysis.description)
        return replace(image_input, findings=findings, study_identifiers=frozenset(study_identifiers))

    @property
    def description_flags(self) -> dict[str, bool]:
        """Whether each observation of `description` is described as present."""
        return {name: probability > DESCRIPTION_THRESHOLD for name, probability in self.description.items()}

    def get_query_terms(self) -> list[str]:
        """Return the terms for BM25: the words of the findings or, without findings, one term for each observation.

        The words of a description cannot be used, because all descriptions have nearly the same words.
        """
        if self.findings:
            return re.findall(r"[^\W_]+", self.findings.lower())
        return [f"{name}={is_present}" for name, is_present in self.description_flags.items()]


@dataclass(frozen=True)
class CorpusExample:
    """A report of the bundle's corpus. `origin` is its author, such as "site" or "model-written"."""

    id: str
    origin: str
    draft_input: DraftInput
    impression: str

    def to_query(self) -> DraftInput:
        """Return the example's input, changed so that it does not retrieve the example itself.

        An example without findings gets the primary score that its description implies.
        """
        source = self.draft_input
        scores = {}
        if not source.findings:
            scores[PRIMARY_FINDING] = Score(source.description[PRIMARY_FINDING], threshold=0.5, calibrated=False)
        return replace(source, scores=scores, study_identifiers=source.study_identifiers | {self.id})
