"""Comparisons of studies' results with their final reports, and their weekly counts, which outlive retention."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from sqlite3 import Connection

from cxrd.storage.database.audit_log import STUDY_AND_ABSORBED_IDS


class ComparisonOutcome(StrEnum):
    """The values are stored, name the columns of `agreement_counts`, and are released as a metric's label."""

    BOTH_POSITIVE = "both_positive"
    BOTH_NEGATIVE = "both_negative"
    REPORT_ONLY = "report_only"
    MODEL_ONLY = "model_only"
    UNCERTAIN = "uncertain"


@dataclass(frozen=True)
class Comparison:
    """`evidence` is the report's sentence about `finding`, or empty if it does not mention it."""

    finding: str
    outcome: ComparisonOutcome
    evidence: str = field(repr=False)
    is_verified: bool


# Adds the comparisons of a study to the counts if :sign is 1, and subtracts them if it is -1.
_UPDATE_COUNTS = f"""
    INSERT INTO agreement_counts (finding, week, sender, {", ".join(ComparisonOutcome)})
    SELECT finding, week, sender, {", ".join(f":sign * (outcome = '{outcome}')" for outcome in ComparisonOutcome)}
    FROM report_comparisons WHERE study_id IN {STUDY_AND_ABSORBED_IDS}
    ON CONFLICT DO UPDATE
    SET {", ".join(f"{outcome} = {outcome} + excluded.{outcome}" for outcome in ComparisonOutcome)}"""


def get_decisions(db: Connection, study_id: int) -> dict[str, bool]:
    """Map each finding that the study's latest revision has assessed to whether it is positive."""
    rows = db.execute("SELECT finding, is_positive FROM study_findings WHERE study_id = ?", (study_id,))
    return {row["finding"]: bool(row["is_positive"]) for row in rows}


def get_contradicted_findings(db: Connection, study_id: int) -> dict[str, bool]:
    """Map each finding on which the final report contradicts the result to whether the report is positive."""
    query = "SELECT finding, outcome FROM report_comparisons WHERE study_id = ? AND outcome IN (?, ?)"
    rows = db.execute(query, (study_id, ComparisonOutcome.REPORT_ONLY, ComparisonOutcome.MODEL_ONLY))
    return {row["finding"]: row["outcome"] == ComparisonOutcome.REPORT_ONLY for row in rows}


def replace_comparisons(db: Connection, study_id: int, comparisons: Sequence[Comparison]) -> None:
    """Replace the comparisons of the study and of any that it has absorbed, and update the counts."""
    db.execute(_UPDATE_COUNTS, {"id": study_id, "sign": -1})
    db.execute(f"DELETE FROM report_comparisons WHERE study_id IN {STUDY_AND_ABSORBED_IDS}", {"id": study_id})
    if not comparisons:
        return
    # The film that decides the result gives the sender and the week, which starts on Monday in local time.
    receipt = db.execute(
        f"""SELECT coalesce(actor, '') AS sender,
                   date(occurred_at, 'unixepoch', 'localtime', '-6 days', 'weekday 1') AS week
            FROM audit_events WHERE study_id IN {STUDY_AND_ABSORBED_IDS} AND event_type = 'received'
              AND instance_id = (SELECT instance_id FROM studies WHERE id = :id)""",
        {"id": study_id},
    ).fetchone()
    db.executemany(
        """INSERT INTO report_comparisons (study_id, finding, week, sender, outcome, evidence, is_verified)
           VALUES (:id, :finding, :week, :sender, :outcome, :evidence, :is_verified)""",
        [{"id": study_id, **receipt, **vars(comparison)} for comparison in comparisons],
    )
    db.execute(_UPDATE_COUNTS, {"id": study_id, "sign": 1})
