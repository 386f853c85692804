"""Comparing a study's result with its final report."""

from sqlite3 import Connection

from cxrd.pipeline.final_report import find_final_report
from cxrd.pipeline.report_labels import label_final_report
from cxrd.storage.database import report_comparisons, study_state
from cxrd.storage.database.report_comparisons import Comparison, ComparisonOutcome
from cxrd_models.labelling import LabelStatus


def compare_with_final_report(db: Connection, study_id: int) -> None:
    """Replace the study's comparisons, in the transaction that makes it up to date.

    Every change of its result or of its dictations ends in such a transaction, whatever the order of arrival.
    """
    if study_state.get_flags(db, study_id).is_purged:  # its report is erased, and its counts stay
        return
    decisions = report_comparisons.get_decisions(db, study_id)
    comparisons = []
    if decisions and (report := find_final_report(db, study_id)):
        comparisons = [
            Comparison(finding, _classify_outcome(decisions[finding], label.status), label.sentence, report.is_verified)
            for finding, label in label_final_report(report.text).items()
            if finding in decisions
        ]
    report_comparisons.replace_comparisons(db, study_id, comparisons)


def _classify_outcome(is_result_positive: bool, report_status: LabelStatus) -> ComparisonOutcome:
    if report_status == "uncertain":
        return ComparisonOutcome.UNCERTAIN
    if report_status == "positive":
        return ComparisonOutcome.BOTH_POSITIVE if is_result_positive else ComparisonOutcome.REPORT_ONLY
    return ComparisonOutcome.MODEL_ONLY if is_result_positive else ComparisonOutcome.BOTH_NEGATIVE
