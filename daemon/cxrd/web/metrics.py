"""Prometheus metrics. Their names and labels are released, and hold no patient data."""

import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from sqlite3 import Connection

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from cxrd.storage.database import audit_log, component_errors
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.queries import statistics, study_summary, traffic
from cxrd.storage.spool import get_free_mb
from cxrd.web.dependencies import Services
from cxrd.web.sender_metrics import SenderMetrics
from cxrd_models.results import PRIMARY_FINDING, Analysis
from cxrd_models.stage_metrics import StageMetrics

router = APIRouter()

_DURATION_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_TURNAROUND_BUCKETS_S = (0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 14400)
_SCORE_BUCKETS = (0.01, 0.02, *(step / 20 for step in range(1, 20)), 0.98, 0.99)
_OOD_EXCESS_BUCKETS = (-16, -12, -10, *(step / 2 for step in range(-16, 1)), 1, 2, 4, 8)
_POLARITY_BUCKETS = (-0.5, -0.25, *(step / 10 for step in range(10)))
# Any other event's label is its name in the audit trail, with underscores for spaces.
_SHORTENED_EVENT_LABELS = {AuditEventType.STARTED_IN_SHADOW: "started_in_shadow", AuditEventType.CRASHED: "crashed"}
_QUEUE_LABEL_BY_PRIORITY = {True: "live", False: "backlog"}
_HELD_REASON_LABELS = {
    DictationStatus.NO_STUDY: "no_study",
    DictationStatus.UNIDENTIFIED: "unidentified",
    DictationStatus.IDENTIFIER_CONFLICT: "identifier_conflict",
    DictationStatus.DEMOGRAPHICS_CONFLICT: "demographics_conflict",
    DictationStatus.AMBIGUOUS: "ambiguous",
    DictationStatus.UNREADABLE: "unreadable",
}


@router.get("/metrics", operation_id="metrics_metrics_get", response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """Return the metrics in Prometheus's text format. They hold no patient data."""
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class MetricsCollector(Collector):
    """Accumulates the workers' measurements, and reads all other metrics from the database at each scrape."""

    def __init__(self, services: Services) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._services = services
        self._lock = threading.Lock()
        self._event_counts = dict.fromkeys(AuditEventType, 0)
        with services.open_read_transaction() as db:
            self._last_counted_event_id = audit_log.get_latest_id(db)
        self._sender_metrics = SenderMetrics(self._last_counted_event_id)

        self._stage_durations = self._create_histogram(
            "cxrd_stage_seconds", "Duration of a worker's stage.", _DURATION_BUCKETS_S, ["stage"]
        )
        self._primary_scores = self._create_histogram(
            "cxrd_pneumonia_score", "Pneumonia scores of films.", _SCORE_BUCKETS, ["population"]
        )
        self._ood_excess = self._create_histogram(
            "cxrd_gate_excess", "Above 0, an image is rejected as not a frontal chest.", _OOD_EXCESS_BUCKETS
        )
        self._polarity = self._create_histogram(
            "cxrd_gate_polarity", "Below 0, an image is rejected as inverted.", _POLARITY_BUCKETS
        )
        self._results = Counter("cxrd_results", "Scored films.", ["population", "pneumonia"], registry=self.registry)
        self._finding_scores = self._create_histogram(
            "cxrd_finding_score", "Scores of each assessed finding.", _SCORE_BUCKETS, ["finding", "population"]
        )
        self._finding_results = Counter(
            "cxrd_finding_results", "Decisions on films.", ["finding", "population", "result"], registry=self.registry
        )
        self._turnaround = Histogram(
            "cxrd_turnaround_seconds",
            "From a film's arrival to its study's first report.",
            ["queue"],
            registry=None,  # `collect` updates it first
            buckets=_TURNAROUND_BUCKETS_S,
        )
        self._delivery_turnaround = Histogram(
            "cxrd_delivery_turnaround_seconds",
            "From a film's arrival to its study's first delivery.",
            ["queue", "destination"],
            registry=None,
            buckets=_TURNAROUND_BUCKETS_S,
        )
        for queue in _QUEUE_LABEL_BY_PRIORITY.values():  # without a series at 0, rate() misses the first study
            self._turnaround.labels(queue)
            for destination in services.config.destinations:
                self._delivery_turnaround.labels(queue, destination.name)
        self.registry.register(self)

    def record_response(self, response: object, stage_metrics: StageMetrics) -> None:
        """Record the measurements of one worker job. `response` is the job's result or its error."""
        for stage, duration_s in stage_metrics.seconds_by_stage.items():
            self._stage_durations.labels(stage).observe(duration_s)
        _observe_if_finite(self._ood_excess, stage_metrics.ood_excess)
        _observe_if_finite(self._polarity, stage_metrics.polarity)
        # A draft job also returns an Analysis, but has no `score` stage and must not count the film again.
        if isinstance(response, Analysis) and "score" in stage_metrics.seconds_by_stage:
            self._record_scores(response)

    def collect(self) -> list[Metric]:
        with self._lock, self._services.open_read_transaction() as db:
            self._record_new_events(db)
            return [
                self._collect_event_counts(),
                *self._turnaround.collect(),
                *self._delivery_turnaround.collect(),
                *self._sender_metrics.collect_metrics(db, self._last_counted_event_id),
                _collect_held_dictations(db),
                _collect_bundle_info(db),
                *_collect_queue_metrics(db),
                *self._collect_outbox_metrics(db),
                *self._collect_health_metrics(db),
            ]

    def _record_scores(self, analysis: Analysis) -> None:
        for finding, score in analysis.scores.items():
            if score is None:
                continue
            result = "positive" if score.present else "negative"
            self._finding_scores.labels(finding, analysis.population).observe(score.value)
            self._finding_results.labels(finding, analysis.population, result).inc()
            if finding == PRIMARY_FINDING:
                self._primary_scores.labels(analysis.population).observe(score.value)
                self._results.labels(analysis.population, result).inc()

    def _create_histogram(
        self, name: str, description: str, buckets: Sequence[float], label_names: Sequence[str] = ()
    ) -> Histogram:
        return Histogram(name, description, label_names, registry=self.registry, buckets=buckets)

    def _record_new_events(self, db: Connection) -> None:
        for destination, is_high_priority, duration_s in traffic.list_turnarounds(db, self._last_counted_event_id):
            queue = _QUEUE_LABEL_BY_PRIORITY[is_high_priority]
            if destination is None:
                self._turnaround.labels(queue).observe(duration_s)
            else:
                self._delivery_turnaround.labels(queue, destination).observe(duration_s)
        for event_name, count in audit_log.count_by_type(db, self._last_counted_event_id).items():
            self._event_counts[AuditEventType(event_name)] += count
        self._last_counted_event_id = audit_log.get_latest_id(db)

    def _collect_event_counts(self) -> Metric:
        family = CounterMetricFamily("cxrd_events", "Audit events since the daemon started.", labels=["event"])
        for event_type, count in self._event_counts.items():
            label = _SHORTENED_EVENT_LABELS.get(event_type, event_type.value.replace(" ", "_"))
            family.add_metric([label], count)
        return family

    def _collect_outbox_metrics(self, db: Connection) -> list[Metric]:
        labels = ["destination"]
        pending = GaugeMetricFamily("cxrd_outbox_reports", "Reports pending delivery.", labels=labels)
        age = GaugeMetricFamily("cxrd_outbox_age_seconds", "Age of the oldest pending report.", labels=labels)
        dead_lettered = GaugeMetricFamily("cxrd_outbox_parked_reports", "Reports that were refused.", labels=labels)
        delivered = GaugeMetricFamily("cxrd_outbox_delivered_reports", "All reports delivered.", labels=labels)
        for destination in self._services.config.destinations:
            outbox = statistics.get_outbox_statistics(db, destination.name)
            pending.add_metric([destination.name], outbox.pending_count)
            age.add_metric([destination.name], _compute_age_s(outbox.oldest_at))
            dead_lettered.add_metric([destination.name], sum(outbox.dead_lettered_counts.values()))
            delivered.add_metric([destination.name], outbox.delivered_count)
        return [pending, age, dead_lettered, delivered]

    def _collect_health_metrics(self, db: Connection) -> Iterator[Metric]:
        unrecorded_errors = (self._services.find_storage_error(), self._services.draft_queue.startup_error)
        failure_count = len(component_errors.get_errors(db)) + sum(map(bool, unrecorded_errors))
        yield GaugeMetricFamily("cxrd_faults", "Components of the daemon that are failing.", failure_count)
        free_bytes = get_free_mb(self._services.config.state_dir) * 1e6
        yield GaugeMetricFamily("cxrd_disk_free_bytes", "Free space on the disk of state_dir.", free_bytes)


def _collect_bundle_info(db: Connection) -> Metric:
    start_event = study_summary.find_last_start_event(db)
    values = {start_event.bundle_id: 1} if start_event and start_event.bundle_id else {}
    return _build_gauge("cxrd_bundle_info", "The bundle that was loaded at start-up.", "bundle_id", values)


def _collect_queue_metrics(db: Connection) -> Iterator[Metric]:
    queue = statistics.get_queue_statistics(db)
    counts = {"live": queue.high_priority_count, "backlog": queue.backlog_count}
    yield _build_gauge("cxrd_queue_films", "Films queued for analysis.", "queue", counts)
    yield GaugeMetricFamily("cxrd_queue_age_seconds", "Age of the oldest queued film.", _compute_age_s(queue.oldest_at))


def _collect_held_dictations(db: Connection) -> Metric:
    counts = {label: statistics.count_unmatched_dictations(db, status) for status, label in _HELD_REASON_LABELS.items()}
    return _build_gauge("cxrd_held_dictations", "Dictations that belong to no study.", "reason", counts)


def _build_gauge(name: str, description: str, label_name: str, value_by_label: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=[label_name])
    for label, value in value_by_label.items():
        family.add_metric([label], value)
    return family


def _observe_if_finite(histogram: Histogram, value: float | None) -> None:
    if value is not None and math.isfinite(value):
        histogram.observe(value)


def _compute_age_s(timestamp: datetime | None) -> float:
    return max(time.time() - timestamp.timestamp(), 0) if timestamp else 0
