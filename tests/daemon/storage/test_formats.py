"""State that a release wrote is opened intact, and its pending work is completed."""

import json
import re
from pathlib import Path

import pytest

from cxrd.admin import actions
from cxrd.config import load_config
from cxrd.storage.database import connect_database, open_database_exclusive
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.database.migrations import SCHEMA_VERSION
from cxrd.storage.queries import study_detail, study_summary
from cxrd.storage.queries.study_summary import StudyFilter
from tests.daemon.formats.fixtures import copy_fixture
from tests.daemon.formats.make import make_analysable_film
from tests.daemon.reports.cases import IMPRESSION_CODE, find_content_items
from tests.support.dicom_peers import build_destination, send_instances
from tests.support.dictations import make_text_sr
from tests.support.in_process_service import make_scored_film
from tests.support.processes import Command, query_database

RELEASED_BUNDLE_FIXTURE = Path(__file__).parents[2] / "released/bundle_1"
ALL_FORMATS = [str(version) for version in range(1, SCHEMA_VERSION + 1)]


def tokenise_sql(sql):
    return re.findall(r"'[^']*'|\w+|[^\w\s\"]", re.sub(r"--.*", "", sql or ""))


def extract_expressions(sql):
    """Return the tokens of each CHECK constraint, generated column and WHERE clause, which no pragma shows."""
    tokens, expressions = tokenise_sql(sql), []
    for start, token in enumerate(tokens):
        if token == "WHERE":
            expressions.append(tokens[start:])
        elif token in ("CHECK", "AS"):
            end = start + 2
            while tokens[start:end].count("(") > tokens[start:end].count(")"):
                end += 1
            expressions.append(tokens[start:end])
    return expressions


def describe_structure(state_directory):
    """Describe every schema object, independently of the comments and layout of its SQL text."""
    structure = {}
    for object_type, name, table, sql in query_database(
        state_directory, "SELECT type, name, tbl_name, sql FROM sqlite_master"
    ):
        pragmas = ["table_xinfo", "foreign_key_list", "index_xinfo"]
        structure[name] = {
            "object": (object_type, table),
            "expressions": extract_expressions(sql),
            "is_unique": query_database(
                state_directory, f"SELECT \"unique\" FROM pragma_index_list('{table}') WHERE name = '{name}'"
            ),
            **{pragma: query_database(state_directory, f"PRAGMA {pragma}('{name}')") for pragma in pragmas},
        }
    return structure


@pytest.mark.parametrize("fixture_name", ALL_FORMATS)
def test_opened_fixture_has_structure_of_new_database(tmp_path, fixture_name):
    """If this fails, schema.sql has changed without a migration, or differs from the migrations' result."""
    state_directory = copy_fixture(fixture_name, tmp_path / "state")

    with open_database_exclusive(state_directory), open_database_exclusive(tmp_path / "new"):
        assert describe_structure(state_directory) == describe_structure(tmp_path / "new")


@pytest.mark.parametrize("fixture_name", ALL_FORMATS)
def test_opened_fixture_keeps_outcomes_and_history(tmp_path, fixture_name):
    with open_database_exclusive(copy_fixture(fixture_name, tmp_path / "state")) as database:
        with database.transaction() as db:
            details = [study_detail.get_study_detail(db, study_id) for study_id in range(1, 10)]

        assert [detail.worklist_row.summary.outcome for detail in details] == [
            "delivered",
            "delivered",
            "parked",
            "sending",
            "failed",
            "not analysed",
            "withheld",
            "in progress",
            "in progress",
        ]
        assert details[0].history[-1].event_type == "removed"
        assert details[0].worklist_row.summary.primary_result == study_summary.FindingResult(0.9, 0.5, True)
        assert details[1].draft.impression == "Small left pleural effusion."


def test_daemon_completes_pending_work_of_format_1(tmp_path, start_daemon, pacs):
    state_directory = copy_fixture("1", tmp_path / "state")
    query = "SELECT study_id, sop_instance_uid FROM reports WHERE kind = 'tid2000'"
    report_uids = dict(query_database(state_directory, query))
    new_version = make_text_sr("Moderate cardiomegaly.", make_scored_film(2), ContentTime="23")

    daemon = start_daemon(destinations=[build_destination(pacs.port, reports=["tid2000"])], keep_days=100_000)
    assert send_instances(daemon.port, make_analysable_film(10), new_version) == [0, 0]
    with connect_database(state_directory, write=True) as database, database.transaction() as db:
        config = load_config(tmp_path / "cxrd.toml")
        actions.retry_failed_work(db, config, StudyFilter(study_id=5), None, Actor("admin"))
        daemon_bundle_id = study_summary.find_last_start_event(db).bundle_id

    reports = {int(report.PatientID[-4:]): report for report in pacs.wait_for_reports(7)}
    assert sorted(reports) == [2, 3, 4, 5, 8, 9, 10]
    assert reports[3].SOPInstanceUID == report_uids[3]
    assert reports[4].SOPInstanceUID == report_uids[4]
    assert report_uids[2] in str(reports[2].PredecessorDocumentsSequence[0])
    assert "pneumothorax" in find_content_items(reports[10], IMPRESSION_CODE)[0].TextValue
    bundle_ids = dict(query_database(state_directory, "SELECT id, bundle_id FROM studies"))
    assert bundle_ids[8] == "first"
    assert bundle_ids[9] == daemon_bundle_id != "first"


@pytest.mark.slow
def test_batch_resumes_output_directory_of_format_1(tmp_path, cleanup):
    database_directory = copy_fixture("1-batch", tmp_path / "out/ledger")
    old_reports = query_database(database_directory, "SELECT sop_instance_uid, data FROM reports")
    options = ["--findings", "findings.csv", "--bundle", "bundle", "--out", tmp_path / "out"]

    batch = Command(RELEASED_BUNDLE_FIXTURE, "batch", "images", *options)
    cleanup.callback(batch.kill)

    assert batch.wait() == 0, batch.log
    results = [json.loads(line) for line in (tmp_path / "out/results.jsonl").read_text().splitlines()]
    assert [result["status"] for result in results] == ["scored"] * 5
    assert [Path(result["source"]).stem for result in results if result["from_findings"]] == ["adult_with_findings"]
    for event_type in ("scored", "reported"):
        query = f"SELECT count(*) FROM audit_events WHERE event_type = '{event_type}' GROUP BY instance_id"
        assert query_database(database_directory, query) == [(1,)] * 5
    assert len(old_reports) == 6
    for sop_instance_uid, data in old_reports:
        assert (tmp_path / f"out/reports/{sop_instance_uid}.dcm").read_bytes() == data
