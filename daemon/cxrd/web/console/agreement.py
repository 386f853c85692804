"""The agreement page: results compared with final reports, by week and by sender, and the discrepancies."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from sqlite3 import Connection
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from cxrd.storage.database import labels
from cxrd.storage.database.labels import Label
from cxrd.storage.database.report_comparisons import ComparisonOutcome
from cxrd.storage.queries import agreement
from cxrd.storage.queries.agreement import AgreementFilter, Discrepancy
from cxrd.web.console.templating import PositiveInteger, render_not_found, render_template
from cxrd.web.dependencies import ServicesDependency
from cxrd_models.results import PRIMARY_FINDING

router = APIRouter(prefix="/console")

_PAGE_SIZE = 20
_WEEK_COUNT_BY_PERIOD = {"month": 4, "quarter": 13, "year": 52}

_Period = Literal["month", "quarter", "year", "all"]


@dataclass(frozen=True)
class _DiscrepancyPage:
    """Each of `rows` has the label that a reader gave the film in the console, if there is one."""

    rows: list[tuple[Discrepancy, Label | None]]
    number: int
    has_next: bool


@router.get("/agreement")
def show_agreement_page(
    services: ServicesDependency,
    finding: str = PRIMARY_FINDING,
    period: _Period = "quarter",
    sender: str | None = None,
    report_only_page: Annotated[PositiveInteger, Query(alias="report_only")] = 1,
    model_only_page: Annotated[PositiveInteger, Query(alias="model_only")] = 1,
) -> Response:
    first_week = _compute_first_week(period)
    agreement_filter = AgreementFilter(finding, first_week, sender)
    page_numbers = {ComparisonOutcome.REPORT_ONLY: report_only_page, ComparisonOutcome.MODEL_ONLY: model_only_page}
    with services.open_read_transaction() as db:
        findings = list(dict.fromkeys([PRIMARY_FINDING, *agreement.list_compared_findings(db)]))
        if finding not in findings:
            return render_not_found("No result for that finding has been compared with a final report.")
        total_counts = agreement.sum_counts(db, agreement_filter, "finding").get(finding)
        counts_by_week = agreement.sum_counts(db, agreement_filter, "week")
        counts_by_sender = agreement.sum_counts(db, AgreementFilter(finding, first_week), "sender")
        pages = {outcome: _load_page(db, agreement_filter, outcome, number) for outcome, number in page_numbers.items()}
    return render_template(
        "agreement.html",
        parameters={"finding": finding, "period": period, "sender": sender},
        findings=findings,
        total_counts=total_counts,
        counts_by_week=counts_by_week,
        counts_by_sender=counts_by_sender,
        pages=pages,
    )


def _compute_first_week(period: _Period) -> str:
    if period == "all":
        return ""
    today = datetime.now().astimezone().date()
    return (today - timedelta(days=today.weekday(), weeks=_WEEK_COUNT_BY_PERIOD[period] - 1)).isoformat()


def _load_page(
    db: Connection, agreement_filter: AgreementFilter, outcome: ComparisonOutcome, number: int
) -> _DiscrepancyPage:
    offset = (number - 1) * _PAGE_SIZE
    discrepancies = agreement.list_discrepancies(db, agreement_filter, outcome, offset, _PAGE_SIZE + 1)
    rows = []
    for discrepancy in discrepancies[:_PAGE_SIZE]:
        study_labels = labels.list_for_study(db, discrepancy.study_id, agreement_filter.finding)
        # One positive film makes the study positive.
        rows.append((discrepancy, max(study_labels, key=lambda label: label.is_positive, default=None)))
    return _DiscrepancyPage(rows, number, has_next=len(discrepancies) > _PAGE_SIZE)
