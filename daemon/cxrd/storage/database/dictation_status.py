"""The statuses of a dictation."""

from enum import Enum


class DictationStatus(Enum):
    """The database stores a member's name. Its value is the `reason` that logs, `status` and batch results show."""

    # Set by intake.
    NEW = "its study has not been looked for yet"
    DEVICE_AUTHORED = "a device wrote this SR, so it is not taken as findings"
    OWN_OUTPUT = "cxrd's own output"
    UNREADABLE = "not taken as findings:"

    # Not matched to a study.
    INACTIVE = "no longer an input"
    EXCLUDED = "no longer used: a rejection note names this SR, or it was sent again under another patient"
    NO_STUDY = "held: no film of its study has come"
    UNIDENTIFIED = "held: its patient ID or accession number is missing or a placeholder"
    # The detail of these two names the attributes that differ.
    IDENTIFIER_CONFLICT = "held: films that share one of its identifiers have another"
    DEMOGRAPHICS_CONFLICT = "held: its identifiers match a study that has another"
    AMBIGUOUS = "held: more than one study matches it"

    # Matched to a study.
    MATCHED = "it has joined its study"
    USED = "its study's impression is drafted from these findings"
    REJECTED = "these findings are declined, so its study's draft rests on the film alone."
    FAILED = "these findings gave no draft, so its study's draft rests on the film alone."
    DISMISSED = "not used: its findings gave no draft, and an operator gave up on them"
    NO_SCORED_INSTANCE = "not used: its study has no scored film"
    EMPTY = "not used: it holds no findings"
    SUPERSEDED = "not used: its study has a newer version"
    OUTRANKED = "not used: it names no author, and its study has a person's findings from another application"
    ORPHAN_ADDENDUM = "not used: an addendum to a report that has not come"
    RETRACTION = "it takes back its study's earlier reports"
    RETRACTED = "no longer used: its sender has cancelled it, or says that it was sent in error"
    FINAL = "a final report, which ends drafting for its study"
    SUPERSEDED_BY_FINAL = "no longer used: its study has a final report"

    def format_reason(self, detail: str | None = None) -> str:
        return f"{self.value} {detail or ''}".strip()


# These need an operator's attention. NO_STUDY does not, because a dictation often arrives before its images.
WARNING_STATUSES = frozenset(
    {
        DictationStatus.UNIDENTIFIED,
        DictationStatus.IDENTIFIER_CONFLICT,
        DictationStatus.DEMOGRAPHICS_CONFLICT,
        DictationStatus.AMBIGUOUS,
        DictationStatus.REJECTED,
        DictationStatus.FAILED,
    }
)
