"""Copies of the state directory fixtures, and a generator of large format 1 databases."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

_DIRECTORY = Path(__file__).parent
_REPORT_BYTES = 6000  # the size of a real SR
_RECENT_STUDY_COUNT = 10_000

# Format 1 statements that add one study, with one film and two reports, for each row of `numbers`.
_INSERT_STUDIES = f"""
    INSERT INTO studies (id, key, patient_id, accession_number, state, revision, film_id, bundle_id, observations,
                         score, threshold, draft)
    SELECT n, iif(is_retained, digest, NULL), 'P' || n, 'ACC' || n, 'settled', 1, n, bundle_id,
           iif(is_retained, '', NULL), n % 100 / 100.0, 0.9, iif(is_retained, json_extract(analysis, '$.draft'), NULL)
    FROM numbers, template;
    INSERT INTO films (id, digest, path, study_id, sop_instance_uid, study_instance_uid, patient_id, accession_number,
                       subject, status, bundle_id, analysis, frontal, queued_at, turn)
    SELECT n, digest, iif(is_retained, CAST('spool/' || digest || '.dcm' AS BLOB), NULL), n, uid, uid, 'P' || n,
           'ACC' || n, iif(is_retained, subject, NULL), 'scored', bundle_id, iif(is_retained, analysis, NULL), 1, at, at
    FROM numbers, template;
    INSERT INTO reports (study_id, revision, kind, film_id, sop_class_uid, sop_instance_uid, data)
    SELECT n, 1, kinds.value, n, '1.2.840.10008.5.1.4.1.1.88.33', uid, iif(is_retained, zeroblob({_REPORT_BYTES}), NULL)
    FROM numbers CROSS JOIN json_each('["tid1500", "tid2000"]') AS kinds;
    INSERT INTO outbox (destination, report_id, state, posted_at, live, detail, answered_at)
    SELECT 'pacs', id, iif(n % 5 = 0 AND kind = 'tid1500', 'parked', 'delivered'), at, 1, 'status 0000', at
    FROM numbers CROSS JOIN reports ON study_id = n;
    INSERT INTO events (at, event, study_id, film_id, party, address, bundle_id, detail)
    SELECT at, types.value, n, n, 'ROOM1', '192.0.2.21', bundle_id, 'pneumonia 0.327, below the threshold of 0.900'
    FROM numbers CROSS JOIN template
         CROSS JOIN json_each('["received", "scored", "reported", "delivered", "delivered", "removed"]') AS types
    WHERE types.value != 'removed' OR NOT is_retained;
"""


def copy_fixture(name, state_directory):
    return Path(shutil.copytree(_DIRECTORY / name, state_directory))


def create_format_1_state(state_directory, study_count):
    """Create a format 1 database with `study_count` delivered studies, modelled on the `1-batch` fixture.

    The latest 10,000 studies and every fifth one, which has a parked report, are retained. The rest are purged.
    """
    copy_fixture("1-batch", state_directory)
    with closing(sqlite3.connect(state_directory / "ledger.sqlite")) as db:
        db.executescript(
            f"""PRAGMA synchronous = OFF;
            BEGIN;
            CREATE TEMP TABLE template AS SELECT subject, analysis, bundle_id FROM films LIMIT 1;
            CREATE TEMP TABLE numbers AS
            WITH RECURSIVE series(n) AS (
                SELECT max(id) + 1 FROM studies UNION ALL SELECT n + 1 FROM series WHERE n < {study_count})
            SELECT n, printf('%064x', n) AS digest, printf('2.25.1%038d', n) AS uid, 1767225600 + 315 * n AS at,
                   n > {study_count - _RECENT_STUDY_COUNT} OR n % 5 = 0 AS is_retained
            FROM series;
            {_INSERT_STUDIES}
            COMMIT;"""
        )
    return state_directory
