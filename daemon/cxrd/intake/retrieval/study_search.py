"""Lists every study of a date range or of an accession number, although the archive may cap its matches.

Many archives give no sign of their cap. The cap is at least the largest number of matches seen so far, so only a query
that returned that many is in doubt. Such a query is divided until each part returns fewer.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import get_args

from cxrd.intake.retrieval.archive import ArchiveClient, ArchiveUnavailableError, Attributes, Study, call_with_retries
from cxrd.intake.retrieval.journal import Failure, Journal
from cxrd.intake.retrieval.study_query import IdentifierKeyword, StudyQuery

_MAX_WINDOW_DAYS = 32
_WIDE_PROBE_DAYS = 366
_TARGET_MATCH_COUNT = 100  # the window of dates doubles below this, and halves above four times this

_Splitter = Callable[[StudyQuery, Sequence[Study]], list[StudyQuery]]


@dataclass(frozen=True)
class _Page:
    studies: Sequence[Study]
    failure: str | None


class StudySearch:
    """Records the studies that it finds, and whatever it could not list, in `journal`."""

    def __init__(self, client: ArchiveClient, journal: Journal) -> None:
        self._client = client
        self._journal = journal
        self._max_match_count = 0
        self._has_answered = False
        self._has_cap = False
        self._ignores_dates = False
        self._unresolved_queries: list[StudyQuery] = []

    def search_accession_number(self, accession_number: str) -> None:
        page = self._find_studies({"AccessionNumber": accession_number})
        studies = [study for study in page.studies if study.accession_number.casefold() == accession_number.casefold()]
        self._journal.add_studies(studies)
        if page.failure:
            self._journal.add_failure(Failure(f"the archive ended the query with {page.failure}", accession_number))
        elif not studies:
            reason = "the archive has no study with this accession number; check its prefix and leading zeros"
            self._journal.add_failure(Failure(reason, accession_number))

    def search_dates(self, first_date: date, last_date: date, track: Callable[[range], Iterable[int]]) -> None:
        """`track` shows the progress through a range."""
        windows: list[tuple[StudyQuery, int, str | None]] = []
        window_days, next_ordinal = 1, first_date.toordinal()
        for ordinal in track(range(next_ordinal, last_date.toordinal() + 1)):
            if ordinal == next_ordinal:
                next_ordinal = min(ordinal + window_days, last_date.toordinal() + 1)
                query = StudyQuery(date.fromordinal(ordinal), date.fromordinal(next_ordinal - 1))
                page = self._run_query(query, is_repeat=False)
                windows.append((query, len(page.studies), page.failure))
                if page.failure or len(page.studies) > 4 * _TARGET_MATCH_COUNT:
                    window_days = max(window_days // 2, 1)
                elif len(page.studies) < _TARGET_MATCH_COUNT:
                    window_days = min(window_days * 2, _MAX_WINDOW_DAYS)
        largest_query, match_count, _ = max(windows, key=lambda window: window[1])
        if not self._is_below_cap(match_count):
            self._probe_cap(largest_query, 1)
        doubtful_queries = [query for query, count, failure in windows if failure or not self._is_below_cap(count)]
        for index in track(range(len(doubtful_queries))):
            self._search_range(doubtful_queries[index])
        self._report_unresolved_queries()

    def _probe_cap(self, largest_query: StudyQuery, day_count: int) -> bool:
        """Widen `largest_query` by `day_count` each way. Return whether that has more matches than any earlier query.

        If it has only as many, and some have other dates, the archive has a cap.
        """
        match_count, query = self._max_match_count, largest_query.widen_dates(day_count)
        studies = self._find_studies(query.build_keys()).studies
        has_other_dates = not (self._ignores_dates or all(map(largest_query.is_match, studies)))
        self._has_cap |= len(studies) == match_count and has_other_dates
        return len(studies) > match_count

    def _search_range(self, query: StudyQuery) -> None:
        page = self._run_query(query)
        if self._is_complete(page):
            return
        if not all(map(query.is_match, page.studies)):  # the archive ignores Study Date
            self._unresolved_queries.append(query)
        elif query.first_date < query.last_date:
            for half in query.split_dates():
                self._search_range(half)
        elif not self._search_day(query, page):
            if not self._has_answered:
                raise ArchiveUnavailableError(f"the archive refuses every query, with {page.failure}; see its log")
            self._unresolved_queries.append(query)

    def _search_day(self, query: StudyQuery, page: _Page) -> bool:
        """Divide a day by time, and by identifier. Return whether either accounts for all of its studies."""

        def try_splitter(root_query: StudyQuery, split_query: _Splitter) -> bool:
            found_uids: set[str] = set()
            is_complete = self._search_parts(root_query, page, split_query, found_uids)
            return is_complete and found_uids.issuperset(study.uid for study in page.studies)

        is_complete = try_splitter(query, StudyQuery.split_times)
        if self._has_cap or not is_complete:  # a cap may also hide a study that has no time
            is_complete |= any(
                try_splitter(replace(query, keyword=keyword), StudyQuery.split_identifiers)
                for keyword in get_args(IdentifierKeyword)
            )
        return is_complete

    def _search_parts(self, query: StudyQuery, page: _Page, split_query: _Splitter, found_uids: set[str]) -> bool:
        """Divide `query` recursively, and add the matches to `found_uids`. Return whether no part stays in doubt."""
        parts = split_query(query, page.studies)
        is_complete = bool(parts)
        for part in parts:
            part_page = self._run_query(part)
            if not all(map(part.is_match, part_page.studies)):  # the archive ignores the key
                return False
            found_uids.update(study.uid for study in part_page.studies)
            if not (self._is_complete(part_page) or self._search_parts(part, part_page, split_query, found_uids)):
                if not part_page.studies:  # the archive refuses this kind of query, however narrow
                    return False
                is_complete = False
        return is_complete

    def _report_unresolved_queries(self) -> None:
        for query in self._unresolved_queries:
            if not self._has_cap and self._probe_cap(query, _WIDE_PROBE_DAYS):
                return
            dates = " to ".join(dict.fromkeys(map(str, (query.first_date, query.last_date))))
            reason = (
                f"studies may be missing: the archive {'caps' if self._has_cap else 'may cap'} its matches, and the "
                "query cannot be divided by date, time, patient ID or accession number; use --accessions"
            )
            self._journal.add_failure(Failure(reason, study_date=dates))

    def _run_query(self, query: StudyQuery, *, is_repeat: bool = True) -> _Page:
        """Run `query`, and record its matches. If `is_repeat`, an earlier query should already have found them all."""
        page = self._find_studies(query.build_keys())
        date_query = StudyQuery(query.first_date, query.last_date)
        new_count = self._journal.add_studies(filter(date_query.is_match, page.studies))
        self._ignores_dates |= not all(map(date_query.is_match, page.studies))
        self._has_cap |= bool(page.failure or (is_repeat and new_count))
        return page

    def _find_studies(self, keys: Attributes) -> _Page:
        result = call_with_retries(lambda: self._client.find_matches("STUDY", keys))
        self._max_match_count = max(self._max_match_count, len(result.matches))
        self._has_answered |= bool(result.matches) or not result.failure
        return _Page(list(map(Study.from_attributes, result.matches)), result.failure)

    def _is_complete(self, page: _Page) -> bool:
        return not page.failure and self._is_below_cap(len(page.studies))

    def _is_below_cap(self, match_count: int) -> bool:
        """No archive has a silent cap of 1, and a single match could not be divided."""
        return match_count < max(self._max_match_count, 2)
