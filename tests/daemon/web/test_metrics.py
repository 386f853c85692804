"""The metrics of turnaround, senders, held dictations and agreement."""

import time
from types import SimpleNamespace

import pytest

from cxrd.web import sender_metrics
from cxrd.web.dependencies import Services
from cxrd.web.metrics import MetricsCollector
from tests.support.dictations import make_text_sr
from tests.support.in_process_service import make_scored_film

LAST_ARRIVAL = "cxrd_sender_last_arrival_timestamp_seconds"


def create_collector(service):
    draft_queue = SimpleNamespace(startup_error=None)
    return MetricsCollector(Services(service.config, service.database, lambda: None, draft_queue, None))


def get_samples(collector, name):
    """Return the samples of the metric `name`, by their label values."""
    samples = [sample for family in collector.registry.collect() for sample in family.samples]
    return {tuple(sample.labels.values()): sample.value for sample in samples if sample.name == name}


def shift_events(service, offset_s):
    with service.database.transaction() as db:
        db.execute("UPDATE audit_events SET occurred_at = occurred_at + ?", (offset_s,))


def test_turnaround_runs_from_arrival_to_first_report_and_first_delivery(service):
    service.start(destinations=[{"reports": ["tid1500", "tid2000"]}])
    collector, film = create_collector(service), make_scored_film()
    service.store_objects(film)
    shift_events(service, -1000)
    service.run_until_idle()
    shift_events(service, -5000)
    service.deliver_reports()
    service.receive_objects(make_text_sr("Small left pleural effusion.", film))
    assert len(service.deliver_reports()) == 2

    assert get_samples(collector, "cxrd_turnaround_seconds_count") == {("live",): 1, ("backlog",): 0}
    assert get_samples(collector, "cxrd_turnaround_seconds_sum")["live",] == pytest.approx(1000, abs=300)
    assert get_samples(collector, "cxrd_delivery_turnaround_seconds_count")["live", "pacs"] == 1
    delivery_sum_s = get_samples(collector, "cxrd_delivery_turnaround_seconds_sum")["live", "pacs"]
    assert delivery_sum_s == pytest.approx(6000, abs=300)


def test_last_arrival_survives_restart_and_follows_new_films(service):
    service.receive_objects(make_scored_film(1), sender="ROOM1")
    service.receive_objects(make_scored_film(2), sender="ROOM2")
    shift_events(service, -5000)
    collector, now = create_collector(service), time.time()
    earlier = pytest.approx(now - 5000, abs=300)
    assert get_samples(collector, LAST_ARRIVAL) == {("ROOM1",): earlier, ("ROOM2",): earlier}

    service.receive_objects(make_scored_film(3), sender="ROOM2")

    assert get_samples(collector, LAST_ARRIVAL) == {("ROOM1",): earlier, ("ROOM2",): pytest.approx(now, abs=300)}


def test_senders_past_limit_share_one_label(service, monkeypatch):
    monkeypatch.setattr(sender_metrics, "MAX_SENDER_LABELS", 1)
    collector = create_collector(service)
    for study in (1, 2, 3):
        film = make_scored_film(study)
        service.receive_objects(film, make_text_sr("The lungs are clear.", film, final=True), sender=f"ROOM{study}")
        timestamps = get_samples(collector, LAST_ARRIVAL)

    assert set(timestamps) == {("ROOM1",), ("(other)",)}
    assert {labels: count for labels, count in get_samples(collector, "cxrd_agreement_studies").items() if count} == {
        ("Pneumonia", "ROOM1", "both_negative"): 1,
        ("Pneumonia", "(other)", "both_negative"): 2,
    }


def test_held_dictations_are_counted_by_reason_until_matched(service):
    def get_held_counts():
        return {reason: count for (reason,), count in get_samples(collector, "cxrd_held_dictations").items() if count}

    collector, late_film = create_collector(service), make_scored_film(2)
    conflicting_report = make_text_sr("Clear.", make_scored_film(1), PatientID="PHANTOM0099")
    service.receive_objects(make_scored_film(1), conflicting_report, make_text_sr("Clear.", late_film))
    assert get_held_counts() == {"identifier_conflict": 1, "no_study": 1}

    service.receive_objects(late_film)

    assert get_held_counts() == {"identifier_conflict": 1}
