"""Migrating a database: its content, its backup, and interruptions."""

import fcntl
import os
import shutil
import signal
import sqlite3
import struct
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from cxrd.storage.database import MigrationPendingError, connect_database, open_database_exclusive
from cxrd.storage.database.migrations import SCHEMA_VERSION
from cxrd.storage.queries import study_detail, worklist
from cxrd_models.errors import SetupError
from cxrd_models.results import Draft, Population, Score, Sentence
from tests.daemon.formats.fixtures import copy_fixture, create_format_1_state
from tests.support.in_process_service import DAY_S, InProcessService
from tests.support.processes import query_database

BACKUP_NAME = "ledger-format-1.backup"
# Migrates argv[1], and sends itself SIGKILL at the first progress call at which the file argv[2] exceeds 1 MB.
KILL_SCRIPT = """
import os, pathlib, signal, sys
from cxrd.storage.database import open_database_exclusive

def kill_if_file_has_grown():
    if os.path.exists(sys.argv[2]) and os.path.getsize(sys.argv[2]) > 1e6:
        os.kill(os.getpid(), signal.SIGKILL)

with open_database_exclusive(pathlib.Path(sys.argv[1]), kill_if_file_has_grown):
    pass
"""


def dump_database(path):
    with closing(sqlite3.connect(path)) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        rows = {table: db.execute(f"SELECT * FROM {table}").fetchall() for table in tables}
        return db.execute("PRAGMA user_version").fetchone(), rows


def migrate_state(state_directory, **options):
    with open_database_exclusive(state_directory, **options):
        pass


@pytest.fixture
def state_directory(tmp_path):
    return copy_fixture("1-extended", tmp_path / "state")


@pytest.fixture
def migrated_database(state_directory, cleanup):
    return cleanup.enter_context(open_database_exclusive(state_directory))


def get_detail(database, study_id):
    with database.transaction() as db:
        return study_detail.get_study_detail(db, study_id)


@pytest.mark.parametrize(
    ("old_table", "new_table"), [("events", "audit_events"), ("reports", "reports"), ("outbox", "outbox")]
)
def test_migration_keeps_rows_unchanged(state_directory, old_table, new_table):
    expected = query_database(state_directory, f"SELECT * FROM {old_table}")

    migrate_state(state_directory)

    assert len(expected) > 5
    rows = query_database(state_directory, f"SELECT * FROM {new_table}")
    assert [row[: len(expected[0])] for row in rows] == expected  # a later format may append columns


def test_migration_converts_analysis_and_identifiers(migrated_database):
    detail = get_detail(migrated_database, 1)

    analysis = detail.instances[0].analysis
    assert list(analysis.scores.items()) == [
        ("Pneumonia", Score(0.9, 0.5, calibrated=False)),
        ("Pleural Effusion", Score(0.8, 0.4, calibrated=True)),
        ("Edema", None),
        ("Cardiomegaly", Score(0.7, 0.6, calibrated=True)),
        ("Fracture", Score(0.1, 0.6, calibrated=False)),
    ]
    assert analysis.draft == detail.draft
    assert detail.draft == Draft(
        "Possible effusion.",
        (Sentence("Possible effusion.", "rule", ("Pleural Effusion",)),),
        guard_changed=True,
        examples=("example-1",),
        disagreements=("They disagree.",),
        notes=("A draft note.",),
    )
    assert (analysis.population, analysis.age_known, analysis.views) == (Population.CHILD, True, 3)
    assert (analysis.notes, analysis.description) == (("A note.",), {"Edema": 0.25})
    row = detail.worklist_row
    assert (row.identifiers.patient_name, row.identifiers.issuers) == ("Müller^Ida", {"IssuerOfPatientID": "NORTH"})
    assert row.positive_findings == ("Pleural Effusion", "Cardiomegaly")
    assert row.group is worklist.WorklistGroup.POSITIVE


def test_migration_converts_dictations(migrated_database):
    statuses = query_database(migrated_database.directory, "SELECT status, status_detail FROM dictations ORDER BY id")

    assert statuses == [
        ("REJECTED", "They are not in English."),
        ("FAILED", "They were set aside after 3 tries: the worker died (Killed)."),
        ("DISMISSED", None),
        ("SUPERSEDED_BY_FINAL", None),
        ("FINAL", None),
        ("NO_SCORED_INSTANCE", None),
        ("ORPHAN_ADDENDUM", None),
        ("IDENTIFIER_CONFLICT", None),
        ("DEMOGRAPHICS_CONFLICT", None),
        ("DEVICE_AUTHORED", None),
        ("INACTIVE", None),
    ]
    final_content = get_detail(migrated_database, 5).dictations[1].content
    assert (final_content.findings, final_content.is_final) == ("Clear. Signed.", True)
    assert final_content.reference_uids[0] == "1.2.5"
    assert get_detail(migrated_database, 7).dictations[0].content.is_addendum


def test_migration_converts_labels(migrated_database):
    labels = [get_detail(migrated_database, study_id).instances[0].label for study_id in (1, 2)]

    assert [(label.finding, label.is_positive, label.reader, label.is_exported) for label in labels] == [
        ("Pneumonia", False, "ann at 192.0.2.5", False),
        ("Pneumonia", True, "bob", True),
    ]


def test_migration_replaces_invalid_study_date_with_date_of_receipt(migrated_database):
    row = get_detail(migrated_database, 2).worklist_row
    with migrated_database.transaction() as db:
        (sort_key,) = db.execute("SELECT study_date FROM studies WHERE id = 2").fetchone()

    assert (sort_key, row.study_date) == (row.received_at.date().isoformat(), None)


def test_migrated_studies_get_no_revision_or_event_when_evaluated_again(migrated_database):
    service = InProcessService(migrated_database)
    with migrated_database.transaction() as db:
        # Studies 3 and 4 have failed dictations, which each evaluation tries again.
        db.execute("UPDATE studies SET state = 'report_pending' WHERE id NOT IN (3, 4)")
    expected = query_database(migrated_database.directory, "SELECT * FROM audit_events")

    service.run_until_idle()

    assert query_database(migrated_database.directory, "SELECT DISTINCT state FROM studies") == [("up_to_date",)]
    assert query_database(migrated_database.directory, "SELECT * FROM audit_events") == expected


def test_migration_makes_private_backup_of_old_database(state_directory):
    expected = dump_database(state_directory / "ledger.sqlite")

    migrate_state(state_directory)

    assert (state_directory / BACKUP_NAME).stat().st_mode & 0o777 == 0o600
    assert dump_database(state_directory / BACKUP_NAME) == expected


def test_open_makes_no_backup_of_current_format(tmp_path):
    migrate_state(tmp_path)
    migrate_state(tmp_path)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["ledger.sqlite", "lock"]


def test_migration_is_refused_when_disk_cannot_hold_backup(state_directory, monkeypatch):
    expected = dump_database(state_directory / "ledger.sqlite")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300_000))

    with pytest.raises(SetupError, match=r"needs 0\.7 MB of free disk space, and 0\.3 MB is free"):
        migrate_state(state_directory)

    assert dump_database(state_directory / "ledger.sqlite") == expected
    assert list(state_directory.glob("*.backup*")) == []


def test_migration_is_rolled_back_when_stored_json_lacks_key(state_directory):
    with closing(sqlite3.connect(state_directory / "ledger.sqlite")) as db, db:
        db.execute("UPDATE dictations SET version = json_remove(version, '$.retracts') WHERE id = 5")
    expected = dump_database(state_directory / "ledger.sqlite")

    with pytest.raises(SetupError, match=r"cannot migrate .* it is intact and has format 1"):
        migrate_state(state_directory)

    assert dump_database(state_directory / "ledger.sqlite") == expected
    assert list(state_directory.glob("*.backup*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("growing_file", [f"{BACKUP_NAME}.partial", "ledger.sqlite-wal"], ids=["backup", "transaction"])
def test_migration_completes_after_kill(tmp_path, growing_file):
    state_directory = create_format_1_state(tmp_path / "state", 2000)
    uninterrupted_directory = shutil.copytree(state_directory, tmp_path / "uninterrupted")
    original = dump_database(state_directory / "ledger.sqlite")

    process = subprocess.run([sys.executable, "-c", KILL_SCRIPT, state_directory, state_directory / growing_file])

    assert process.returncode == -signal.SIGKILL
    assert dump_database(state_directory / "ledger.sqlite") == original

    migrate_state(state_directory)
    migrate_state(uninterrupted_directory)

    assert dump_database(state_directory / "ledger.sqlite") == dump_database(uninterrupted_directory / "ledger.sqlite")
    assert query_database(state_directory, "PRAGMA integrity_check") == [("ok",)]
    assert [path.name for path in state_directory.glob("*.backup*")] == [BACKUP_NAME]
    assert dump_database(state_directory / BACKUP_NAME) == original


@pytest.mark.slow
def test_migration_reports_progress_within_statements(tmp_path):
    call_counts = []
    for study_count in (100, 2000):
        calls = []
        state_directory = create_format_1_state(tmp_path / str(study_count), study_count)
        migrate_state(state_directory, on_progress=lambda calls=calls: calls.append(None))
        call_counts.append(len(calls))

    assert call_counts[1] > call_counts[0] + 50


@pytest.mark.parametrize("write", [False, True])
def test_connect_refuses_older_format_without_migrating(state_directory, write):
    expected_message = f"has format 1, older than this cxrd's {SCHEMA_VERSION}; start `cxrd serve`"

    with pytest.raises(MigrationPendingError, match=expected_message), connect_database(state_directory, write=write):
        pass

    assert query_database(state_directory, "PRAGMA user_version") == [(1,)]


def test_database_is_not_migrated_while_older_daemon_holds_lock(state_directory):
    with (state_directory / "lock").open("w") as lock_file:
        fcntl.fcntl(lock_file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))

        with pytest.raises(SetupError, match="another cxrd is using"):
            migrate_state(state_directory)
        with pytest.raises(MigrationPendingError, match="an older cxrd is running"), connect_database(state_directory):
            pass

    assert query_database(state_directory, "PRAGMA user_version") == [(1,)]


def test_open_deletes_backup_older_than_week(state_directory):
    migrate_state(state_directory)
    created_at = time.time() - 7.1 * DAY_S
    os.utime(state_directory / BACKUP_NAME, (created_at, created_at))

    migrate_state(state_directory)

    assert not (state_directory / BACKUP_NAME).exists()


def test_draft_that_was_queued_before_final_report_is_held_after_migration(state_directory):
    with closing(sqlite3.connect(state_directory / "ledger.sqlite")) as db, db:
        db.execute("UPDATE outbox SET state = 'pending'")

    migrate_state(state_directory)

    query = "SELECT id, state FROM studies WHERE is_delivery_held"
    assert query_database(state_directory, query) == [(5, "report_pending")]  # only study 5 has a final report
