"""The SQLite file in which `cxrd retrieve` keeps its list of studies, so that memory does not grow with it."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import astuple, fields
from pathlib import Path
from typing import NamedTuple

from cxrd.intake.retrieval.archive import Study
from cxrd_models.errors import SetupError

_STUDY_COLUMNS = ", ".join(field.name for field in fields(Study))
_NOT_ATTEMPTED = "not attempted, because the run ended early"
_DROP_SEARCH_RESULTS = "DROP TABLE IF EXISTS found; DROP TABLE IF EXISTS failures;"
# Only `completed` outlasts a run. An exclusive lock keeps out a second run, and lets WAL work on a network share.
_SCHEMA = f"""
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS completed (archive, uid, fingerprint, size_bytes, PRIMARY KEY (archive, uid));
    {_DROP_SEARCH_RESULTS}
    CREATE TABLE found ({_STUDY_COLUMNS}, is_selected, failure DEFAULT '{_NOT_ATTEMPTED}', PRIMARY KEY (uid));
    CREATE INDEX found_by_accession ON found (accession_number);
    CREATE TABLE failures (reason, accession_number, study_date, study_instance_uid);
"""
_SELECTED_SIBLINGS = """SELECT 1 FROM found AS sibling WHERE sibling.is_selected
    AND sibling.accession_number = found.accession_number AND sibling.accession_number != ''"""


class Failure(NamedTuple):
    """A row of failures.csv."""

    reason: str
    accession_number: str = ""
    study_date: str = ""
    study_instance_uid: str = ""


class Completion(NamedTuple):
    """`fingerprint` changes when the archive's copy of a study does. `size_bytes` is the total of the files kept."""

    fingerprint: str
    size_bytes: int


class Journal:
    def __init__(self, path: Path, archive_name: str) -> None:
        """Raises SetupError if another run has the journal open."""
        self._archive_name = archive_name
        path.touch(mode=0o600)
        self._db = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            self._db.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise SetupError(f"another `cxrd retrieve` is using {path}; wait for it to end") from None
            raise

    def close(self) -> None:
        """Erase the search results, which identify patients whose studies were not requested."""
        with closing(self._db):
            self._db.executescript(_DROP_SEARCH_RESULTS)

    def add_studies(self, studies: Iterable[Study]) -> int:
        """Add the studies that this run has not found before, and return their number."""
        placeholders = ", ".join("?" * len(fields(Study)))
        with self._db:
            self._db.execute("BEGIN")
            statement = f"INSERT OR IGNORE INTO found ({_STUDY_COLUMNS}) VALUES ({placeholders})"
            return self._db.executemany(statement, map(astuple, studies)).rowcount

    def count_studies(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM found").fetchone()[0])

    def iter_studies(self) -> Iterator[Study]:
        return self._iter_studies("1")

    def iter_report_candidates(self) -> Iterator[Study]:
        """Yield the studies without a film whose accession number and patient ID are those of a study with one."""
        has_sibling = f"EXISTS ({_SELECTED_SIBLINGS} AND sibling.patient_id = found.patient_id)"
        return self._iter_studies(f"NOT is_selected AND {has_sibling}")

    def record_outcome(self, study: Study, *, is_selected: bool, failure: str | None) -> None:
        statement = "UPDATE found SET is_selected = ?, failure = ? WHERE uid = ?"
        self._db.execute(statement, (is_selected, failure, study.uid))

    def fail_unselected_accession_numbers(self, reason: str) -> None:
        statement = f"UPDATE found SET failure = ? WHERE failure IS NULL AND NOT EXISTS ({_SELECTED_SIBLINGS})"
        self._db.execute(statement, (reason,))

    def add_failure(self, failure: Failure) -> None:
        self._db.execute("INSERT INTO failures VALUES (?, ?, ?, ?)", failure)

    def iter_failures(self) -> Iterator[Failure]:
        query = """SELECT * FROM failures
                   UNION ALL SELECT failure, accession_number, date, uid FROM found WHERE failure IS NOT NULL"""
        return map(Failure._make, self._db.execute(query))

    def find_completion(self, study: Study) -> Completion | None:
        query = "SELECT fingerprint, size_bytes FROM completed WHERE archive = ? AND uid = ?"
        row = self._db.execute(query, (self._archive_name, study.uid)).fetchone()
        return Completion(*row) if row else None

    def record_completion(self, study: Study, completion: Completion) -> None:
        self._db.execute("REPLACE INTO completed VALUES (?, ?, ?, ?)", (self._archive_name, study.uid, *completion))

    def _iter_studies(self, condition: str) -> Iterator[Study]:
        """Read one row at a time, because the caller updates the table and an open cursor would hold back the WAL."""
        query = f"SELECT rowid, {_STUDY_COLUMNS} FROM found WHERE rowid > ? AND {condition} ORDER BY rowid LIMIT 1"
        row_id = 0
        while rows := self._db.execute(query, (row_id,)).fetchall():
            row_id, *values = rows[0]
            yield Study(*values)
