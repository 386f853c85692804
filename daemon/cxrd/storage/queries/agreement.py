"""How often results agree with final reports, and the studies in which they do not."""

from dataclasses import dataclass
from sqlite3 import Connection, Row
from typing import Literal

from cxrd.storage.database.report_comparisons import ComparisonOutcome
from cxrd.storage.queries.study_summary import FindingResult

_SUMS = ", ".join(f"sum({outcome}) AS {outcome}" for outcome in ComparisonOutcome)
_HAS_STUDIES = f"sum({' + '.join(ComparisonOutcome)}) > 0"
_MATCHES_FILTER = "finding = :finding AND week >= :first_week AND sender = coalesce(:sender, sender)"


@dataclass(frozen=True)
class AgreementFilter:
    """`first_week` is a date in ISO 8601, or "" for all weeks. A `sender` of None matches every sender."""

    finding: str
    first_week: str = ""
    sender: str | None = None


@dataclass(frozen=True)
class AgreementCounts:
    """Numbers of studies, in fields that are named by ComparisonOutcome."""

    both_positive: int = 0
    both_negative: int = 0
    report_only: int = 0
    model_only: int = 0
    uncertain: int = 0

    @classmethod
    def from_row(cls, row: Row) -> "AgreementCounts":
        return cls(**{outcome: row[outcome] for outcome in ComparisonOutcome})

    @property
    def agreeing_count(self) -> int:
        return self.both_positive + self.both_negative

    @property
    def report_positive_count(self) -> int:
        return self.both_positive + self.report_only

    @property
    def report_negative_count(self) -> int:
        return self.both_negative + self.model_only

    @property
    def definite_count(self) -> int:
        return self.report_positive_count + self.report_negative_count


@dataclass(frozen=True)
class Discrepancy:
    """`evidence` is the report's sentence about the finding, or empty if it does not mention it.

    `result` is None for a secondary finding of a revision from database format 1, which has no score.
    """

    study_id: int
    accession_number: str | None
    received_at: float
    sender: str
    result: FindingResult | None
    evidence: str
    is_verified: bool

    @classmethod
    def from_row(cls, row: Row) -> "Discrepancy":
        has_score = row["score"] is not None
        return cls(
            study_id=row["study_id"],
            accession_number=row["accession_number"],
            received_at=row["received_at"],
            sender=row["sender"],
            result=FindingResult(row["score"], row["threshold"], bool(row["is_positive"])) if has_score else None,
            evidence=row["evidence"],
            is_verified=bool(row["is_verified"]),
        )


def sum_counts(
    db: Connection, agreement_filter: AgreementFilter, group_by: Literal["finding", "week", "sender"]
) -> dict[str, AgreementCounts]:
    """Sum the counts that match `agreement_filter` for each value of `group_by`, in ascending order."""
    query = f"""SELECT {group_by}, {_SUMS} FROM agreement_counts WHERE {_MATCHES_FILTER}
                GROUP BY 1 HAVING {_HAS_STUDIES} ORDER BY 1"""
    return {row[group_by]: AgreementCounts.from_row(row) for row in db.execute(query, vars(agreement_filter))}


def sum_all_counts(db: Connection) -> dict[tuple[str, str], AgreementCounts]:
    """Sum the counts of all weeks, by finding and sender."""
    rows = db.execute(f"SELECT finding, sender, {_SUMS} FROM agreement_counts GROUP BY finding, sender")
    return {(row["finding"], row["sender"]): AgreementCounts.from_row(row) for row in rows}


def list_compared_findings(db: Connection) -> list[str]:
    return [row["finding"] for row in db.execute("SELECT DISTINCT finding FROM agreement_counts ORDER BY finding")]


def list_discrepancies(
    db: Connection, agreement_filter: AgreementFilter, outcome: ComparisonOutcome, offset: int, limit: int
) -> list[Discrepancy]:
    """List the retained studies whose `outcome` is REPORT_ONLY or MODEL_ONLY, newest first."""
    rows = db.execute(
        f"""SELECT study_id, accession_number, received_at, sender, evidence, is_verified, score, threshold,
                   study_findings.is_positive
            FROM (SELECT study_id FROM report_comparisons INDEXED BY report_discrepancies
                  WHERE outcome IN ('report_only', 'model_only') AND outcome = :outcome AND {_MATCHES_FILTER}
                  ORDER BY week DESC, study_id DESC LIMIT :limit OFFSET :offset)
            CROSS JOIN report_comparisons USING (study_id) CROSS JOIN study_findings USING (study_id, finding)
            CROSS JOIN studies ON id = study_id
            WHERE finding = :finding ORDER BY week DESC, study_id DESC""",
        {**vars(agreement_filter), "outcome": outcome, "offset": offset, "limit": limit},
    )
    return [Discrepancy.from_row(row) for row in rows]
