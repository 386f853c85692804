"""Opening the database: its format, its permissions and its durability."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from cxrd.storage.database import open_database_exclusive
from cxrd.storage.database.migrations import SCHEMA_VERSION
from cxrd_models.errors import SetupError

SYNCHRONOUS_FULL = 2


def get_file_modes(directory):
    return {path.stat().st_mode & 0o777 for path in directory.glob("ledger*")}


def test_open_rejects_newer_format(tmp_path):
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as db:
        db.execute(f"PRAGMA user_version = {SCHEMA_VERSION + 1}")

    with pytest.raises(SetupError, match="upgrade cxrd"), open_database_exclusive(tmp_path):
        pass


def test_open_rejects_damaged_file_without_changing_it(tmp_path):
    content = b"not a database" * 100
    (tmp_path / "ledger.sqlite").write_bytes(content)

    with pytest.raises(SetupError, match="cannot open the database"), open_database_exclusive(tmp_path):
        pass

    assert (tmp_path / "ledger.sqlite").read_bytes() == content


def test_transaction_is_durable_by_default(database):
    with database.transaction(durable=False):
        pass

    with database.transaction() as db:
        assert db.execute("PRAGMA synchronous").fetchone()[0] == SYNCHRONOUS_FULL
        assert db.execute("PRAGMA journal_mode").fetchone()[0] == "wal"


def test_open_keeps_mode_of_non_empty_directory(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)

    with open_database_exclusive(tmp_path):
        assert tmp_path.stat().st_mode & 0o777 == 0o755
        assert get_file_modes(tmp_path) == {0o600}


def test_open_accepts_writable_directory_of_other_user(tmp_path, monkeypatch):
    def reject_chmod(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "chmod", reject_chmod)

    with open_database_exclusive(tmp_path):
        assert get_file_modes(tmp_path) == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can open another user's database")
def test_root_is_refused_database_of_other_user(tmp_path):
    (tmp_path / "ledger.sqlite").touch()
    os.chown(tmp_path / "ledger.sqlite", 54321, -1)

    with pytest.raises(SetupError, match="belongs to user 54321"), open_database_exclusive(tmp_path):
        pass

    assert [path.name for path in tmp_path.iterdir()] == ["ledger.sqlite"]
