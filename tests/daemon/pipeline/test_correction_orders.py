"""Seeded property tests of what each destination holds, over orders of inputs, corrections and deliveries.

At rest, the latest decisions and draft at each destination equal those of a fresh run on the surviving inputs.
"""

import os
import random
from contextlib import suppress
from functools import partial

import pytest

from cxrd.config import DicomDestination, Hl7Destination
from cxrd.pipeline.routing import Router
from cxrd.storage.database import open_database_exclusive, outbox
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.database.outbox import DeliveryState
from cxrd.worker.client import MAX_CRASHES, WorkerCrashError
from cxrd_models.errors import DeviceError, FilmFailedError
from cxrd_models.results import Analysis
from tests.daemon.pipeline.correction_scenarios import (
    FAILING_SCORE,
    Text,
    generate_inputs,
    list_surviving_inputs,
    shuffle_inputs,
)
from tests.daemon.pipeline.harness import PipelineHarness
from tests.daemon.pipeline.test_event_orders import INVARIANT_VIOLATIONS
from tests.support.dicom_peers import build_destination

SEED_COUNT = int(os.environ.get("CXRD_TEST_SEED_COUNT", "60"))
ROUTER = Router(
    [
        DicomDestination(**build_destination(104, "pacs", reports=["tid1500"])),
        DicomDestination(**build_destination(104, "positives", reports=["tid1500"], studies="positive")),
        Hl7Destination(name="ris", kind="hl7", host="127.0.0.1", port=2575),
    ]
)
DESTINATION_NAMES = [destination.name for destination in ROUTER.destinations]
SELECT_REPORT_CONTEXT = """
    SELECT is_withdrawal, exclusion, revision < (SELECT revision FROM studies WHERE id = reports.study_id) AS is_older,
           EXISTS (SELECT 1 FROM dictations WHERE study_id = reports.study_id AND status = 'FINAL') AS is_final
    FROM reports JOIN instances ON instances.id = instance_id WHERE reports.id = ?"""


class Site:
    """A pipeline, and the reports that each of its destinations has received, in order."""

    def __init__(self, database, clock):
        self.harness = PipelineHarness(database, clock, ROUTER)
        self.harness.worker.read_score = self._read_score
        self.received = {name: [] for name in DESTINATION_NAMES}

    def _read_score(self, path):
        if float(path.name) == FAILING_SCORE:
            raise FilmFailedError("damaged")
        return float(path.name)

    def insert_input(self, item, high_priority=False):
        with self.harness.database.transaction(durable=False) as db:
            item.insert_row(db, high_priority)

    def run_pipeline(self):
        while self.harness.pipeline.run_step() == 0:
            pass

    def deliver_reports(self, name, is_recorded=True):
        """Unless `is_recorded`, the destination gets the reports but the daemon is killed before it knows."""
        with self.harness.database.transaction(durable=False) as db:
            for high_priority in (True, False):
                for entry in outbox.list_pending(db, name, 99, high_priority=high_priority):
                    context = db.execute(SELECT_REPORT_CONTEXT, (entry.report_id,)).fetchone()
                    if not context["is_withdrawal"]:
                        assert context["exclusion"] in (None, "replaced"), "its film has been removed"
                        assert not (name == "ris" and context["is_final"]), "an unverified ORU follows a final report"
                    assert name == "ris" or not context["is_older"], "it has been superseded"
                    self.received[name].append((entry.report_id, entry.report, bool(context["is_withdrawal"])))
                    if is_recorded:
                        outbox.record_attempt(db, Actor(name), entry, DeliveryState.DELIVERED, "accepted")

    def drain_queues(self):
        self.harness.worker.analysis_errors.clear()
        while self.harness.worker.during_report:
            self.harness.worker.during_report.pop()()
        self.run_pipeline()
        for name in DESTINATION_NAMES:
            self.deliver_reports(name)

    def get_held_results(self, name):
        """Map (patient ID, Study Instance UID) to the destination's latest Analysis, unless that was taken back."""
        results = {}
        for report_id, report, is_withdrawal in self.received[name]:
            (subject,) = self.harness.select_column(
                f"""SELECT patient_id || ' ' || study_instance_uid FROM studies
                    WHERE id = (SELECT study_id FROM reports WHERE id = {report_id})"""
            )
            job = self.harness.worker.report_jobs[int(report.sop_instance_uid)]
            results[subject] = None if is_withdrawal else job.analysis
        return {subject: result for subject, result in results.items() if isinstance(result, Analysis)}


def run_random_schedule(site, inputs, rng):
    harness, remaining, received, crash_budget = site.harness, shuffle_inputs(inputs, rng), [], MAX_CRASHES - 1

    def insert_next_input(high_priority):
        if remaining:
            received.append(remaining.pop(0))
            site.insert_input(received[-1], high_priority)

    while remaining:
        event = rng.choice(["arrival", "arrival", "late", "duplicate", "step", "idle", "idle", "error", "send", "send"])
        if event == "arrival":
            insert_next_input(rng.random() < 0.5)
        elif event == "late":
            harness.worker.during_report.append(partial(insert_next_input, True))
        elif event == "duplicate" and received:
            site.insert_input(rng.choice(received), high_priority=rng.random() < 0.5)
        elif event == "error" and crash_budget:
            crash_budget -= 1
            errors = rng.choice([harness.worker.analysis_errors, harness.worker.draft_errors])
            errors.append(rng.choice([WorkerCrashError("died"), DeviceError("gone")]))
        elif event == "send":
            for name in rng.sample(DESTINATION_NAMES, 2):
                site.deliver_reports(name, is_recorded=rng.random() < 0.7)
        elif event in ("step", "idle"):
            harness.set_router(ROUTER)  # a restart
            with suppress(DeviceError):
                (harness.pipeline.run_step if event == "step" else site.run_pipeline)()
        for description, query in list(INVARIANT_VIOLATIONS.items())[:-1]:
            assert harness.select_column(query) == [], description
    site.drain_queues()


def summarise_results(results, final_subjects):
    """A draft that was delivered before a final report stays, so only the decisions of such a study are compared."""
    return {
        subject: (
            result.positive_findings,
            len(result.unanalysed_frontal_reasons),
            None if subject in final_subjects else result.draft.impression,
        )
        for subject, result in results.items()
    }


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_each_destination_holds_result_of_fresh_run_on_surviving_inputs(tmp_path, database, clock, seed):
    rng = random.Random(seed)
    inputs = generate_inputs(rng)
    surviving_inputs = list_surviving_inputs(inputs)
    final_subjects = {
        f"{text.patient_id} {text.study_uid}"
        for text in surviving_inputs
        if isinstance(text, Text) and text.content.is_final
    }
    with open_database_exclusive(tmp_path / "reference") as reference_database:
        reference = Site(reference_database, clock)
        for item in surviving_inputs:
            reference.insert_input(item)
        reference.drain_queues()
        expected = summarise_results(reference.get_held_results("pacs"), final_subjects)
    site = Site(database, clock)

    run_random_schedule(site, inputs, rng)

    held = {name: summarise_results(site.get_held_results(name), final_subjects) for name in DESTINATION_NAMES}
    assert held["pacs"] == expected
    # It keeps getting the revisions of a study that has turned negative.
    assert held["positives"] == {
        subject: result for subject, result in expected.items() if result[0] or subject in held["positives"]
    }
    for subject in {*expected, *held["ris"]} - final_subjects:
        assert held["ris"].get(subject) == expected.get(subject)
    assert site.harness.select_column("SELECT id FROM studies WHERE state != 'up_to_date' OR is_delivery_held") == []

    scored_revisions = "SELECT id || ' ' || revision FROM studies WHERE is_positive IS NOT NULL"
    revisions_before_duplicates = site.harness.select_column(scored_revisions)
    for item in inputs:
        site.insert_input(item)
    site.drain_queues()
    assert summarise_results(site.get_held_results("pacs"), final_subjects) == expected
    assert site.harness.select_column(scored_revisions) == revisions_before_duplicates
