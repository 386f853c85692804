"""The agreement page and the metrics, when every study of a day and of a busy year has a final report."""

from collections.abc import Callable
from functools import partial
from typing import cast
from unittest.mock import Mock

from prometheus_client import generate_latest

from benchmarks.console import measure_at_each_size
from benchmarks.targets import Target, make_limit_target
from benchmarks.timing import measure_medians
from cxrd.config import Config
from cxrd.storage.database import Database
from cxrd.storage.database.report_comparisons import ComparisonOutcome
from cxrd.web.dependencies import Services
from cxrd.web.metrics import MetricsCollector
from cxrd.worker.request_queue import WorkerRequestQueue
from tests.support.console_client import ConsoleClient

ROUND_COUNT = 5
_QUERY_BY_PAGE = {
    "Agreement": "",
    "All weeks": "?period=all",
    "One sender": "?period=all&sender=ROOM7",
    "The oldest discrepancies": "?period=all&report_only=999999&model_only=999999",
}
# 20 senders, 52 weeks and 6 findings, with one comparison in five a discrepancy. Retention has purged no comparison.
_INSERT_COMPARISONS = """
    INSERT INTO report_comparisons (study_id, finding, week, sender, outcome, evidence, is_verified)
    SELECT studies.id, findings.value,
           date('now', 'localtime', '-6 days', 'weekday 1', (studies.id % 1039 % 52 * -7) || ' days'),
           'ROOM' || (studies.id % 1031 % 20),
           CASE studies.id % 10 WHEN 0 THEN 'report_only' WHEN 1 THEN 'model_only' ELSE 'both_negative' END,
           'There is a patchy opacity in the right lower lobe.', 1
    FROM studies, json_each('["Pneumonia", "Atelectasis", "Cardiomegaly", "Edema", "Pleural Effusion", "Pneumothorax"]')
        AS findings"""
_INSERT_COUNTS = f"""
    INSERT INTO agreement_counts (finding, sender, week, {", ".join(ComparisonOutcome)})
    SELECT finding, sender, week, {", ".join(f"sum(outcome = '{outcome}')" for outcome in ComparisonOutcome)}
    FROM report_comparisons GROUP BY 1, 2, 3"""


def run() -> list[Target]:
    durations_s = measure_at_each_size(_measure_pages)
    return [make_limit_target("Agreement and metrics, slowest", 100, 1000 * max(durations_s.values()), "ms")]


def _measure_pages(config: Config, database: Database) -> dict[str, float]:
    with database.transaction(durable=False) as db:
        db.execute(_INSERT_COMPARISONS)
        db.execute(_INSERT_COUNTS)
    request_queue = cast(WorkerRequestQueue, Mock(startup_error=None))
    collector = MetricsCollector(Services(config, database, lambda: None, request_queue, request_queue))
    with ConsoleClient(config, database) as client:

        def fetch_page(query: str) -> None:
            client.get(f"/console/agreement{query}").raise_for_status()

        functions: dict[str, Callable[[], object]] = {
            page: partial(fetch_page, query) for page, query in _QUERY_BY_PAGE.items()
        }
        functions["`/metrics`"] = partial(generate_latest, collector.registry)
        return measure_medians(functions, ROUND_COUNT)
