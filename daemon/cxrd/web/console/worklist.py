"""The worklist page, which also shows search results, and a study's position in such a list."""

import math
import time
from dataclasses import replace
from sqlite3 import Connection
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, ConfigDict, Field

from cxrd.storage.database import component_errors, labels
from cxrd.storage.queries import study_search, study_summary, worklist
from cxrd.storage.queries.study_search import SearchResult
from cxrd.storage.queries.study_summary import AuditEvent, StudyFilter
from cxrd.storage.queries.worklist import SortKey, WorklistFilter, WorklistFlag, WorklistOrder
from cxrd.web.console.templating import MAX_SEARCH_LENGTH, PositiveInteger, render_error, render_template
from cxrd.web.dependencies import Services, ServicesDependency

router = APIRouter()

PAGE_SIZE = 50
_UNLINKED_PARAMETERS = {"q", "page", "labels_until"}
_DAY_S = 86400
_DAYS_BY_PERIOD = {"day": 1, "week": 7, "month": 30, "all": math.inf}
# The keys are the released values of the URL parameter `only`. A study can be in several tabs.
_FLAGS_BY_TAB = {
    "urgent": WorklistFlag.CRITICAL | WorklistFlag.STAT,
    "positive": WorklistFlag.POSITIVE,
    "not_analysed": WorklistFlag.RESULT_MISSING | WorklistFlag.NO_RESULT_EXPECTED,
    "in_progress": WorklistFlag.IN_PROGRESS,
    "negative": WorklistFlag.NEGATIVE,
    "other": WorklistFlag.NO_RESULT_EXPECTED | WorklistFlag.WITHDRAWN,
}


class WorklistQuery(BaseModel):
    """The URL parameters of a list.

    `q` is a search, which ignores `period`. The console's links have its token, `search`.
    `labels_until` makes `unlabelled` ignore later labels, so that a list stays the same while a reader goes through it.
    """

    model_config = ConfigDict(frozen=True, str_strip_whitespace=True)

    period: Literal["day", "week", "month", "all"] = "day"
    only: Literal["", "urgent", "positive", "not_analysed", "in_progress", "negative", "other"] = ""
    q: str = Field(default="", max_length=MAX_SEARCH_LENGTH)
    search: str = ""
    unlabelled: bool = False
    labels_until: float = math.inf
    sort: SortKey = "priority"
    reverse: bool = False
    page: PositiveInteger = 1

    @property
    def order(self) -> WorklistOrder:
        """Names begin at A, and every other key at its highest value."""
        return WorklistOrder(self.sort, is_descending=(self.sort == "name") == self.reverse)

    def build_filter(self, search_result: SearchResult | None) -> WorklistFilter:
        return WorklistFilter(
            since=time.time() - _DAYS_BY_PERIOD[self.period] * _DAY_S,
            study_ids=search_result.study_ids if search_result else None,
            flags=_FLAGS_BY_TAB.get(self.only),
            unlabelled_at=self.labels_until if self.unlabelled else None,
        )


@router.post("/console/search")
def start_search(
    services: ServicesDependency, text: Annotated[str, Form(alias="q", max_length=MAX_SEARCH_LENGTH)] = ""
) -> Response:
    return RedirectResponse(f"/?search={services.search_tokens.issue_token(text.strip())}", 303)


@router.get("/")
def show_worklist_page(services: ServicesDependency, query: Annotated[WorklistQuery, Query()]) -> Response:
    """Render one page of studies. A search redirects to a study if only that one has the text as its identifier."""
    resolved_query = _resolve_search(services, query)
    if resolved_query is None:
        return render_error(404, "Search expired", "This search has expired. Type it again.")
    query = resolved_query
    with services.open_read_transaction() as db:
        search_result = study_search.search_studies(db, query.q) if query.q else None
        dictation_events = _search_unmatched_dictations(db, query.q) if query.q else []
        if search_result and len(search_result.exact_ids) == 1 and not dictation_events:
            return RedirectResponse(f"/console/studies/{min(search_result.exact_ids)}", 303)

        worklist_filter = query.build_filter(search_result)
        count_by_tab = _count_by_tab(db, worklist_filter)
        row_count = count_by_tab[query.only]
        page_count = max(1, math.ceil(row_count / PAGE_SIZE))
        page = min(query.page, page_count)
        offset = (page - 1) * PAGE_SIZE
        rows = worklist.list_rows(db, worklist_filter, query.order, offset, PAGE_SIZE)
        labels_until = labels.get_latest_time(db) if query.unlabelled else None
        failing_components = list(component_errors.get_errors(db))
        alerted_study_ids = study_summary.list_alerted_study_ids(db)

    return render_template(
        "worklist.html",
        query=query,
        parameters={"period": query.period} | query.model_dump(exclude_defaults=True, exclude=_UNLINKED_PARAMETERS),
        labels_until=labels_until,
        page=page,
        page_count=page_count,
        offset=offset,
        row_count=row_count,
        count_by_tab=count_by_tab,
        rows=rows,
        truncated_match_count=study_search.MAX_PARTIAL_MATCHES if search_result and search_result.is_truncated else 0,
        unmatched_dictation_events=dictation_events,
        failing_components=failing_components,
        alerted_study_ids=alerted_study_ids,
    )


@router.get("/console/studies/{study_id}/position")
def find_list_position(
    services: ServicesDependency, study_id: PositiveInteger, query: Annotated[WorklistQuery, Query()]
) -> dict[str, int | None]:
    """Return the fields of the study's ListPosition in the list `query`, or nothing if it is not in that list."""
    resolved_query = _resolve_search(services, query)
    if resolved_query is None:
        return {}
    query = resolved_query
    with services.open_read_transaction() as db:
        worklist_filter = query.build_filter(study_search.search_studies(db, query.q) if query.q else None)
        position = worklist.find_position(db, worklist_filter, query.order, study_id)
    return position._asdict() if position else {}


def _resolve_search(services: Services, query: WorklistQuery) -> WorklistQuery | None:
    """Set both `q` and `search` from either. Return None if the token has expired."""
    text = services.search_tokens.find_text(query.search) if query.search else query.q
    if text is None:
        return None
    return query.model_copy(update={"q": text, "search": text and services.search_tokens.issue_token(text)})


def _count_by_tab(db: Connection, worklist_filter: WorklistFilter) -> dict[str, int]:
    """Count the studies of each tab. The key "" is the tab that has all of them."""
    count_by_flags = worklist.count_by_flags(db, replace(worklist_filter, flags=None))
    return {"": sum(count_by_flags.values())} | {
        tab: sum(study_count for flags, study_count in count_by_flags.items() if flags & tab_flags)
        for tab, tab_flags in _FLAGS_BY_TAB.items()
    }


def _search_unmatched_dictations(db: Connection, accession_number: str) -> list[AuditEvent]:
    """Return the audit events of the latest unmatched dictations that have `accession_number`."""
    dictation_ids = study_summary.find_unmatched_dictation_ids(db, StudyFilter(accession_number=accession_number))
    return [
        event
        for dictation_id in dictation_ids[-PAGE_SIZE:]
        for event in study_summary.list_dictation_events(db, dictation_id)
    ]
