import shutil
import sqlite3
import stat
from contextlib import closing

import pytest

from cxrd.admin import backup
from cxrd.admin.backup import create_state_backup
from cxrd.config import DicomDestination
from cxrd.delivery import OutboxDispatcher
from cxrd.storage.database import backups, open_database_exclusive
from cxrd_models.errors import SetupError
from tests.support.dicom_peers import build_destination
from tests.support.dictations import make_text_sr
from tests.support.in_process_cli import run_cxrd
from tests.support.in_process_service import InProcessService, make_scored_film
from tests.support.processes import format_toml


def assert_spool_matches_database(directory, expected_count):
    with closing(sqlite3.connect(directory / "ledger.sqlite")) as db:
        referenced_paths = backups.list_spool_paths(db)
    assert {path.relative_to(directory) for path in directory.glob("spool/*")} == referenced_paths
    assert len(referenced_paths) == expected_count


def test_restored_backup_delivers_what_was_queued(service, pacs, tmp_path):
    service.receive_objects(make_scored_film(1))
    assert service.deliver_reports() == [(1, 1)]
    service.receive_objects(make_scored_film(2))
    film = make_scored_film(3)
    service.store_objects(film, make_text_sr("Left effusion.", film))
    (tmp_path / "cxrd.toml").write_text(format_toml({"bundle": "none", "state_dir": "state", "min_free_mb": 0}))

    result = run_cxrd(tmp_path, "backup", "--out", "backups/monday", "--config", "cxrd.toml")

    assert result.stdout == "Backed up the database and 4 spool files to backups/monday.\n"
    shutil.rmtree(tmp_path / "state")
    with open_database_exclusive(shutil.copytree(tmp_path / "backups/monday", tmp_path / "restored")) as database:
        InProcessService(database).run_until_idle()
        dispatcher = OutboxDispatcher(database, DicomDestination(**build_destination(pacs.port)), "CXRD")
        dispatcher.dispatch_due_reports()
    assert [report.AccessionNumber for report in pacs.stored] == ["ACC000002", "ACC000003"]
    assert "Left effusion." in str(pacs.stored[1])


def test_backup_is_private_and_has_only_durable_state(service, tmp_path):
    service.receive_objects(make_scored_film(1))
    for name in ("clock-jumps.json", "mount-1", "ledger-format-1.backup", "spool/orphan.dcm"):
        (tmp_path / "state" / name).write_text("[]")
    (tmp_path / "backup").mkdir(mode=0o755)

    create_state_backup(service.config, tmp_path / "backup")

    paths = [tmp_path / "backup", *(tmp_path / "backup").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    names = sorted(path.name for path in (tmp_path / "backup").iterdir())
    assert names == ["clock-jumps.json", "ledger.sqlite", "mount-1", "spool"]
    assert_spool_matches_database(tmp_path / "backup", 1)


@pytest.mark.parametrize("busy_call_count", [1, 2, 3])
def test_backup_is_consistent_while_daemon_receives_and_purges(service, tmp_path, monkeypatch, busy_call_count):
    """After each of the first snapshots is taken, the daemon removes every study and receives a new one."""
    list_spool_paths, study_numbers = backups.list_spool_paths, list(range(2, 2 + busy_call_count))

    def list_paths_then_replace_studies(db):
        paths = list_spool_paths(db)
        if study_numbers:
            service.deliver_reports()
            service.run_retention(days=31)
            service.receive_objects(make_scored_film(study_numbers.pop()))
        return paths

    service.receive_objects(make_scored_film(1))
    monkeypatch.setattr(backups, "list_spool_paths", list_paths_then_replace_studies)
    monkeypatch.setattr(service.database, "truncate_wal", lambda: True)
    assert create_state_backup(service.config, tmp_path / "backup") == (1, 0)
    assert_spool_matches_database(tmp_path / "backup", 1)


def test_film_that_arrives_after_snapshot_is_in_neither_database_nor_spool(service, tmp_path, monkeypatch):
    def receive_then_copy(*arguments):
        service.receive_objects(make_scored_film(2))
        create_backup(*arguments)

    create_backup = backups.create_backup
    service.receive_objects(make_scored_film(1))
    monkeypatch.setattr(backups, "create_backup", receive_then_copy)
    create_state_backup(service.config, tmp_path / "backup")
    assert_spool_matches_database(tmp_path / "backup", 1)


def test_file_that_spool_has_lost_is_counted(service, tmp_path):
    service.receive_objects(make_scored_film(1), make_scored_film(2))
    next((tmp_path / "state").glob("spool/*.dcm")).unlink()
    assert create_state_backup(service.config, tmp_path / "backup") == (1, 1)


def test_failed_or_killed_backup_leaves_nothing(service, tmp_path, monkeypatch):
    def start_second_backup(*_):
        assert not (tmp_path / "backup").exists()
        create_state_backup(service.config, tmp_path / "backup")

    service.receive_objects(make_scored_film(1))
    (tmp_path / ".backup.partial" / "spool").mkdir(parents=True)
    monkeypatch.setattr(backup, "_check_integrity", start_second_backup)
    with pytest.raises(SetupError, match=r"another backup of .* is in progress"):
        create_state_backup(service.config, tmp_path / "backup")
    assert list(tmp_path.glob("*backup*")) == []


def test_unsafe_target_is_refused(service, tmp_path):
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier" / "ledger.sqlite").touch()
    service.start(watch=[{"path": tmp_path / "inbox"}], min_free_mb=10**9)
    for name, expected_message in {
        "earlier": "already exists",
        "state/backup": "which is state_dir",
        "inbox/backup": "which is a watched directory",
        "new": "the backup needs 3,000,000,000",
    }.items():
        with pytest.raises(SetupError, match=expected_message):
            create_state_backup(service.config, tmp_path / name)
