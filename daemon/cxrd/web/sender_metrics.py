"""The metrics that have a `sender` label. Senders choose their own names, so the number of values is limited."""

from collections import Counter
from collections.abc import Iterator
from sqlite3 import Connection

from prometheus_client.core import GaugeMetricFamily, Metric

from cxrd.storage.queries import agreement, traffic

MAX_SENDER_LABELS = 50
OVERFLOW_LABEL = "(other)"
# The audit events from before the start in which arrivals are looked up: those of about 50,000 studies.
_STARTUP_EVENT_COUNT = 300_000


class SenderMetrics:
    """The first `MAX_SENDER_LABELS` senders keep their label until a restart, which prefers the most recent ones."""

    def __init__(self, latest_event_id: int) -> None:
        self._last_event_id = latest_event_id - _STARTUP_EVENT_COUNT
        self._labelled_senders: set[str] = set()
        self._last_arrival_by_label: dict[str, float] = {}

    def collect_metrics(self, db: Connection, latest_event_id: int) -> Iterator[Metric]:
        yield self._collect_last_receipt_times(db)
        self._last_event_id = latest_event_id
        yield self._collect_agreement(db)

    def _assign_label(self, sender: str) -> str:
        if len(self._labelled_senders) < MAX_SENDER_LABELS:
            self._labelled_senders.add(sender)
        return sender if sender in self._labelled_senders else OVERFLOW_LABEL

    def _collect_last_receipt_times(self, db: Connection) -> Metric:
        for sender, timestamp in traffic.get_last_receipt_times(db, self._last_event_id).items():
            label = self._assign_label(sender)
            self._last_arrival_by_label[label] = max(timestamp, self._last_arrival_by_label.get(label, 0))
        family = GaugeMetricFamily(
            "cxrd_sender_last_arrival_timestamp_seconds",
            "Unix time of the latest film or dictation.",
            labels=["sender"],
        )
        for label, timestamp in self._last_arrival_by_label.items():
            family.add_metric([label], timestamp)
        return family

    def _collect_agreement(self, db: Connection) -> Metric:
        count_by_labels: Counter[tuple[str, str, str]] = Counter()
        for (finding, sender), counts in agreement.sum_all_counts(db).items():
            for outcome, count in vars(counts).items():
                count_by_labels[finding, self._assign_label(sender), outcome] += count
        # A gauge, because an amendment or a withdrawal lowers a count.
        family = GaugeMetricFamily(
            "cxrd_agreement_studies",
            "Studies compared with their final report.",
            labels=["finding", "sender", "outcome"],
        )
        for labels, count in count_by_labels.items():
            family.add_metric(labels, count)
        return family
