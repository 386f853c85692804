"""Paging past an archive's cap on matches."""

from contextlib import closing
from datetime import date

import pytest

from cxrd.intake.retrieval.archive import RETURN_KEYWORDS, ArchiveUnavailableError, FindResult
from cxrd.intake.retrieval.journal import Journal
from cxrd.intake.retrieval.study_search import StudySearch
from tests.support.archives import is_key_match

CAP = 10
CAP_STYLES = ["silent", "status", "refusal"]


class CappedClient:
    """Over `cap` matches, it returns the first ones silently or with a failure status, or refuses the query."""

    def __init__(self, studies, style="silent", cap=CAP, ignored_keywords=()):
        self.studies, self.style, self.cap, self.ignored_keywords = studies, style, cap, ignored_keywords
        self.query_count = 0

    def find_matches(self, level, keys):
        self.query_count += 1
        matches = self.studies
        for keyword in keys.keys() - self.ignored_keywords:
            matches = [study for study in matches if is_key_match(keyword, keys[keyword], study[keyword])]
        if len(matches) <= self.cap:
            return FindResult(matches)
        failure = None if self.style == "silent" else "status A700"
        return FindResult([] if self.style == "refusal" else matches[: self.cap], failure)


def make_studies(count, **templates):
    """Each of `templates` is a value, or a function of the study's number."""
    defaults = {
        "StudyInstanceUID": "1.2.{}".format,
        "AccessionNumber": "ACC{:06}".format,
        "PatientID": "P{:05}".format,
        "StudyDate": "20240515",
        "StudyTime": "070809",
    }
    return [
        dict.fromkeys(RETURN_KEYWORDS["STUDY"], "")
        | {keyword: value(number) if callable(value) else value for keyword, value in (defaults | templates).items()}
        for number in range(count)
    ]


def format_spread_date(number):
    return f"202405{number % 31 + 1:02}"


def format_spread_time(number):
    return f"{number * 7 % 24:02}{number % 60:02}00.5"


@pytest.fixture
def journal(tmp_path):
    with closing(Journal(tmp_path / "journal", "main")) as journal:
        yield journal


@pytest.fixture
def search_may(journal):
    """Return a function that searches May 2024, and returns the number of studies and the dates of the failures."""

    def run_search(client):
        StudySearch(client, journal).search_dates(date(2024, 5, 1), date(2024, 5, 31), iter)
        failed_dates = [failure.study_date for failure in journal.iter_failures() if not failure.study_instance_uid]
        return journal.count_studies(), failed_dates

    return run_search


@pytest.mark.parametrize("style", CAP_STYLES)
@pytest.mark.parametrize(
    "templates",
    [
        pytest.param({"StudyDate": format_spread_date}, id="many days"),
        pytest.param({"StudyTime": format_spread_time}, id="one day"),
        pytest.param({}, id="one second"),
        pytest.param({"StudyTime": ""}, id="no times"),
        pytest.param(
            {"StudyTime": lambda number: format_spread_time(number) * (number < 40)}, id="hidden without time"
        ),
        pytest.param({"PatientID": "ANONYMOUS"}, id="one patient"),
        pytest.param({"PatientID": str, "AccessionNumber": ""}, id="one ID is the suffix of others"),
    ],
)
def test_search_finds_every_study_past_cap(search_may, style, templates):
    assert search_may(CappedClient(make_studies(45, **templates), style)) == (45, [])


@pytest.mark.parametrize("count", [0, 1, CAP - 1, CAP, CAP + 1])
def test_search_is_exact_around_silent_cap(search_may, count):
    assert search_may(CappedClient(make_studies(count))) == (count, [])


@pytest.mark.parametrize("style", CAP_STYLES)
@pytest.mark.parametrize("ignored_keywords", [{"StudyTime"}, {"PatientID", "AccessionNumber"}])
def test_search_uses_whichever_key_archive_supports(search_may, style, ignored_keywords):
    client = CappedClient(make_studies(45, StudyTime=format_spread_time), style, ignored_keywords=ignored_keywords)
    assert search_may(client) == (45, [])


@pytest.mark.parametrize("style", CAP_STYLES)
def test_day_that_cannot_be_divided_is_a_failure(search_may, style):
    studies = make_studies(45, StudyDate=lambda number: "20240515" if number else "20240114")
    client = CappedClient(studies, style, ignored_keywords={"StudyTime", "PatientID", "AccessionNumber"})
    assert search_may(client)[1] == ["2024-05-15"]
    assert client.query_count < 60


def test_undividable_day_without_evidence_of_cap_is_a_failure(search_may):
    client = CappedClient(make_studies(CAP + 1, PatientID="P", AccessionNumber=""))
    assert search_may(client) == (CAP, ["2024-05-15"])


def test_undividable_day_is_accepted_if_wider_query_has_more_matches(search_may):
    studies = make_studies(
        4, PatientID="P", AccessionNumber="", StudyDate=lambda number: f"20240{5 if number else 1}15"
    )
    assert search_may(CappedClient(studies)) == (3, [])


def test_archive_without_cap_gets_few_queries(search_may):
    client = CappedClient(make_studies(620, StudyDate=format_spread_date), cap=10_000)
    assert search_may(client) == (620, [])
    assert client.query_count <= 8


def test_dates_are_checked_if_archive_ignores_them(search_may):
    studies = make_studies(4, StudyDate=["20240430", "20240501", "2024.05.31", "20240601"].__getitem__)
    study_count, failed_dates = search_may(CappedClient(studies, ignored_keywords={"StudyDate"}))
    assert study_count == 2
    assert failed_dates  # every query has the same matches, so a cap cannot be ruled out


def test_archive_that_refuses_every_query_ends_search(search_may):
    client = CappedClient([], "refusal", cap=-1)
    with pytest.raises(ArchiveUnavailableError, match="refuses every query, with status A700"):
        search_may(client)
    assert client.query_count < 100


def test_accession_number_is_checked_if_archive_ignores_it(journal):
    StudySearch(CappedClient(make_studies(3), ignored_keywords={"AccessionNumber"}), journal).search_accession_number(
        "acc000001"
    )
    assert [study.uid for study in journal.iter_studies()] == ["1.2.1"]
