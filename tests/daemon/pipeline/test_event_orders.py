"""Seeded property tests of the pipeline and the database over orders of events.

Each seed draws a set of films and dictations, and delivers it in a random order, interleaved with duplicates, pipeline
steps, worker crashes, restarts and arrivals during a report job.
"""

import random
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from cxrd.storage.database import dictations, instance_insertion, open_database_exclusive
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.dictations import DictationContent
from cxrd.storage.database.instances import InstanceMetadata, PatientStudyIdentifiers
from cxrd.worker.client import MAX_CRASHES, WorkerCrashError
from cxrd_models.errors import DeviceError
from tests.daemon.pipeline.harness import PACS_ROUTER, PipelineHarness

# Each query must return no row, at any time between two events.
INVARIANT_VIOLATIONS = {
    "a study is analysis_pending exactly while it has a queued instance": """
        SELECT id FROM studies WHERE (state = 'analysis_pending') != EXISTS (
            SELECT 1 FROM instances WHERE study_id = studies.id AND status = 'queued')""",
    "a queued instance has the priority of its study": """
        SELECT instances.id FROM instances JOIN studies ON studies.id = study_id
        WHERE status = 'queued' AND instances.high_priority != studies.high_priority""",
    "revisions are numbered without gaps": """
        SELECT id FROM studies
        WHERE revision != (SELECT count(DISTINCT revision) FROM reports WHERE study_id = studies.id)""",
    "the study's decision is that of its primary finding": """
        SELECT id FROM studies WHERE is_positive IS NOT (
            SELECT is_positive FROM study_findings WHERE study_id = studies.id AND position = 0)""",
    "every report is in the outbox": "SELECT id FROM reports WHERE id NOT IN (SELECT report_id FROM outbox)",
}


@dataclass(frozen=True)
class InputObject:
    """A film whose file name is its score, or a dictation."""

    metadata: InstanceMetadata
    score: float | None = None
    content: DictationContent | None = None


def generate_inputs(rng):
    """Draw films of up to three studies, two of which share an accession number, and dictations for them."""

    def make_identifiers(study_uid):
        accession_number = "A2" if study_uid == "1.3" else "A1"
        return PatientStudyIdentifiers("P71", accession_number, study_instance_uid=study_uid, study_key=study_uid)

    inputs = []
    for index, percent in enumerate(rng.sample(range(100), rng.randint(1, 5))):
        study_uid = rng.choice(["1.1", "1.1", "1.2", "1.3"])
        metadata = InstanceMetadata(f"film-{index}", study_uid, f"2.{index}", study_uid, make_identifiers(study_uid))
        inputs.append(InputObject(metadata, score=percent / 100))
    for index in range(rng.randint(0, 4)):
        study_uid = rng.choice(["1.1", "1.3", "1.9"])
        metadata = InstanceMetadata(f"sr-{index}", None, f"3.{index}", study_uid, make_identifiers(study_uid))
        version_type = rng.choice(["report", "report", "report", "addendum", "retraction"])
        content = DictationContent(
            f"Text {index}.",
            is_final=False,
            written_at=index,
            is_addendum=version_type == "addendum",
            is_retraction=version_type == "retraction",
        )
        inputs.append(InputObject(metadata, content=content))
    return inputs


def create_harness(database, clock):
    harness = PipelineHarness(database, clock)
    harness.worker.read_score = lambda path: float(path.name)
    return harness


def insert_input(harness, input_object, high_priority=False):
    sender = Sender("ROOM", high_priority=high_priority)
    with harness.database.transaction(durable=False) as db:
        if input_object.content:
            dictations.insert_dictation(db, input_object.metadata, input_object.content, sender)
        else:
            instance_insertion.insert_instance(db, input_object.metadata, Path(str(input_object.score)), sender)


def get_end_state(harness):
    """Return each study's latest decision and impression, and each dictation's status."""
    results = {}
    study_keys = harness.select_column(
        "SELECT study_key FROM reports JOIN studies ON studies.id = study_id WHERE kind = 'tid1500' ORDER BY reports.id"
    )
    for study_key, job in zip(study_keys, harness.committed_jobs, strict=True):
        results[study_key] = (job.analysis.primary_score.present, job.analysis.draft.impression)
    return results, harness.select_column("SELECT status FROM dictations ORDER BY digest")


def run_random_schedule(harness, inputs, rng):
    remaining = rng.sample(inputs, len(inputs))
    received, crash_budget = [], MAX_CRASHES - 1
    while remaining:
        event = rng.choice(["arrival", "arrival", "late arrival", "duplicate", "step", "step", "idle", "error"])
        if event == "arrival":
            received.append(remaining.pop())
            insert_input(harness, received[-1], high_priority=rng.random() < 0.5)
        elif event == "late arrival":
            harness.worker.during_report.append(partial(insert_input, harness, remaining.pop()))
        elif event == "duplicate" and received:
            insert_input(harness, rng.choice(received), high_priority=rng.random() < 0.5)
        elif event == "error" and crash_budget:
            crash_budget -= 1
            errors = rng.choice([harness.worker.analysis_errors, harness.worker.draft_errors])
            errors.append(rng.choice([WorkerCrashError("died"), DeviceError("gone")]))
        elif event in ("step", "idle"):
            harness.set_router(PACS_ROUTER)  # a restart: the new pipeline has only the database's state
            with suppress(DeviceError):
                (harness.pipeline.run_step if event == "step" else harness.run_until_idle)()
        for description, query in INVARIANT_VIOLATIONS.items():
            assert harness.select_column(query) == [], description
    harness.worker.analysis_errors.clear()
    while harness.worker.during_report:
        harness.worker.during_report.pop()()
    harness.run_until_idle()


@pytest.mark.parametrize("seed", range(60))
def test_end_state_equals_that_of_single_run_for_any_event_order(tmp_path, database, clock, seed):
    rng = random.Random(seed)
    inputs = generate_inputs(rng)
    with open_database_exclusive(tmp_path / "reference") as reference_database:
        reference = create_harness(reference_database, clock)
        for input_object in inputs:
            insert_input(reference, input_object)
        reference.run_until_idle()
        expected = get_end_state(reference)
    harness = create_harness(database, clock)

    run_random_schedule(harness, inputs, rng)

    assert get_end_state(harness) == expected
    assert harness.select_column("SELECT DISTINCT state FROM studies") == ["up_to_date"]

    revision_count = len(harness.committed_jobs)
    for input_object in inputs:
        insert_input(harness, input_object, high_priority=True)
    harness.run_until_idle()
    assert len(harness.committed_jobs) == revision_count  # duplicates make no revision
