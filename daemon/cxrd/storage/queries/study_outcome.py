"""The one-word outcome of a study, and the reasons for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from sqlite3 import Connection, Row
from typing import Literal

from cxrd.storage.database import study_images
from cxrd.storage.database.audit_log import STUDY_AND_ABSORBED_IDS, AuditEventType
from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.database.studies import StudyWithdrawal
from cxrd.storage.database.study_state import StudyState

StudyOutcome = Literal[
    "in progress",
    "not analysed",
    "failed",
    "withheld",
    "sending",
    "parked",
    "dismissed",
    "delivered",
    "withdrawn",
    "too old",
]

# In order of precedence: the first state that any delivery has gives the study's outcome.
_OUTCOME_BY_STATE: dict[DeliveryState, StudyOutcome] = {
    DeliveryState.DEAD_LETTERED: "parked",
    DeliveryState.PENDING: "sending",
    DeliveryState.DELIVERED: "delivered",
    DeliveryState.DISMISSED: "dismissed",
}


@dataclass(frozen=True)
class DeliverySummary:
    """One report's delivery to one destination. `state` is a `DeliveryState.display_name`."""

    destination: str
    report_id: int
    report_kind: str
    state: str
    detail: str | None


def classify_outcome(
    db: Connection, study: Row, deliveries: Sequence[DeliverySummary]
) -> tuple[StudyOutcome, list[str]]:
    """Return the study's outcome and the reasons for it, if it needs any."""
    if study["state"] == StudyState.ANALYSIS_PENDING:
        return "in progress", ["a film waits for analysis"]
    if study["state"] == StudyState.REPORT_PENDING:
        return "in progress", ["its report is next"]
    instances = db.execute("SELECT * FROM instances WHERE study_id = ? ORDER BY id", (study["id"],)).fetchall()
    failures = _describe_failures(db, study, instances)
    undelivered = [
        _describe_delivery(delivery)
        for delivery in deliveries
        if delivery.state != DeliveryState.DELIVERED.display_name
    ]
    if study["is_positive"] is None:
        return _classify_unscored_outcome(db, study, instances, failures, undelivered)
    states = {delivery.state for delivery in deliveries}
    for state, outcome in _OUTCOME_BY_STATE.items():
        if state.display_name in states:
            return outcome, undelivered + failures
    query = f"""SELECT detail FROM audit_events WHERE study_id IN {STUDY_AND_ABSORBED_IDS} AND event_type = :event_type
                ORDER BY id DESC LIMIT 1"""
    events = db.execute(query, {"id": study["id"], "event_type": AuditEventType.WITHHELD})
    return "withheld", [event["detail"] for event in events] + failures


def _classify_unscored_outcome(
    db: Connection, study: Row, instances: Sequence[Row], failures: list[str], undelivered: list[str]
) -> tuple[StudyOutcome, list[str]]:
    if withdrawal := StudyWithdrawal.from_row(study):
        return "withdrawn", [withdrawal.reason, *failures, *undelivered]
    if failures:
        return "failed", failures + undelivered
    removed = study_images.find_last_removed_image(db, study["id"])
    if removed and not study_images.get_withdrawable_uids(db, study["id"]):  # before it had a report
        return "withdrawn", [removed.reason]
    outcome: StudyOutcome = "too old" if study["is_too_old"] else "not analysed"
    return outcome, [instance["reason"] for instance in instances] + undelivered


def _describe_failures(db: Connection, study: Row, instances: Iterable[Row]) -> list[str]:
    failures = [f"film {row['id']} failed: {row['reason']}" for row in instances if row["status"] == "failed"]
    query = "SELECT id, reason FROM dictations WHERE study_id = ? AND status = 'FAILED'"
    failures += [f"dictation {row['id']}: {row['reason']}" for row in db.execute(query, (study["id"],))]
    if failures and not study["revision"]:
        # Add the reason why no "not analysed" report could be built, if that was tried.
        query = """SELECT detail FROM audit_events WHERE study_id = ? AND event_type = ? AND instance_id IS NOT NULL
                   ORDER BY id DESC LIMIT 1"""
        failures += [row["detail"] for row in db.execute(query, (study["id"], AuditEventType.WITHHELD))]
    return failures


def _describe_delivery(delivery: DeliverySummary) -> str:
    description = f"{delivery.report_kind} for {delivery.destination} is {delivery.state}"
    return f"{description} ({delivery.detail})" if delivery.detail else description
