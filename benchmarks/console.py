"""The console's pages, with the database of a day and of a busy year. Every study is positive and arrived today."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.operations import STUDY_COUNTS, populate_database
from benchmarks.timing import format_duration, measure_medians, print_table
from cxrd.config import Config
from cxrd.pipeline.routing import Router
from cxrd.storage.database import Database, open_database_exclusive
from tests.support.console_client import ConsoleClient
from tests.support.dicom_peers import build_destination

ROUND_COUNT = 5
_PATH_BY_PAGE = {
    "The worklist": "/",
    "Its last page": "/?period=all&page=999999",
    "Sorted by name, last page": "/?period=all&sort=name&page=999999",
    "Sorted by score, last page": "/?period=all&sort=score&only=positive&page=999999",
    "Unlabelled": "/?period=all&unlabelled=1",
    "A search, and its study": "/?q=acc50",
    "A search that matches all": "/?q=acc&sort=date",
    "A search that matches none": "/?q=no+such+name",
    "A study": "/console/studies/100",
    "Its Previous and Next": "/console/studies/100/position?period=all&sort=name",
    "Health": "/console/health",
}


def run() -> None:
    measure_at_each_size(_measure_pages)


def measure_at_each_size(measure_pages: Callable[[Config, Database], dict[str, float]]) -> dict[str, float]:
    """Print each page's duration for each of STUDY_COUNTS, and return the durations for the last."""
    columns = []
    for study_count in STUDY_COUNTS:
        with tempfile.TemporaryDirectory() as directory, open_database_exclusive(Path(directory)) as database:
            config = Config(bundle=Path("none"), state_dir=database.directory, destinations=[build_destination(104)])
            populate_database(database, Router(config.destinations), study_count)
            columns.append(measure_pages(config, database))
    rows = [[page, *(format_duration(column[page]) for column in columns)] for page in columns[0]]
    print_table(["Page", *(f"{study_count:,} studies" for study_count in STUDY_COUNTS)], rows)
    return columns[-1]


def _measure_pages(config: Config, database: Database) -> dict[str, float]:
    with ConsoleClient(config, database) as client:

        def fetch_page(path: str) -> None:
            client.get(path).raise_for_status()

        return measure_medians({page: partial(fetch_page, path) for page, path in _PATH_BY_PAGE.items()}, ROUND_COUNT)
