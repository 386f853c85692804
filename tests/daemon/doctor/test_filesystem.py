"""The checks `state`, `disk`, `ledger` and `watch`."""

import os
import re
import shutil

import pytest

from cxrd.doctor import filesystem
from cxrd.doctor.filesystem import check_database, check_disk, check_state_directory, check_watched_directory
from cxrd.storage.database import DATABASE_FILENAME, open_database_exclusive
from tests.support.processes import query_database


@pytest.fixture
def state_directory(tmp_path):
    """A state directory whose database no daemon is using."""
    with open_database_exclusive(tmp_path / "state") as database:
        return database.directory


def test_state_checks_pass_and_create_nothing_before_first_start(get_check_output, tmp_path):
    assert get_check_output(check_state_directory) == f"ok: {tmp_path}/state will be created at the first start"
    assert get_check_output(check_database) == "ok: the database will be created at the first start"
    assert list(tmp_path.iterdir()) == []


def test_state_checks_pass_while_daemon_is_running(get_check_output, database):
    assert get_check_output(check_state_directory) == f"ok: {database.directory} is writable and private"
    assert get_check_output(check_database) == "ok: the database is readable, and a daemon is using it"


def test_state_check_fails_when_other_users_can_read_database(get_check_output, state_directory):
    (state_directory / DATABASE_FILENAME).chmod(0o644)
    state_directory.chmod(0o755)
    output = get_check_output(check_state_directory)
    assert re.match("failed: other users can read .*ledger.sqlite; run `chmod", output)


def test_state_check_fails_when_parent_is_a_file(get_check_output, state_directory):
    output = get_check_output(check_state_directory, state_dir=state_directory / "lock/x")
    assert re.match("failed: .*Not a directory; correct `state_dir`", output)


def test_database_check_fails_for_newer_format_or_corrupt_file(get_check_output, state_directory):
    assert get_check_output(check_database) == "ok: the database is readable, and no daemon is using it"
    query_database(state_directory, "PRAGMA user_version = 99")
    assert re.match("failed: .*format 99.*upgrade cxrd", get_check_output(check_database))
    (state_directory / DATABASE_FILENAME).write_bytes(b"no database" * 99)
    assert get_check_output(check_database).startswith("failed")


def test_database_check_warns_of_pending_migration_without_migrating(get_check_output, state_directory):
    query_database(state_directory, "PRAGMA user_version = 1")
    assert re.match("warning: .*format 1", get_check_output(check_database))
    assert query_database(state_directory, "PRAGMA user_version") == [(1,)]


def test_disk_check_compares_free_space_with_min_free_mb(get_check_output, tmp_path):
    free_mb = shutil.disk_usage(tmp_path).free // 1_000_000
    assert re.search(r"ok: [\d,]+ MB free", get_check_output(check_disk, min_free_mb=0))
    assert re.search("warning: .* removed early", get_check_output(check_disk, min_free_mb=free_mb // 2))
    assert re.search("failed: .* every film is refused; free", get_check_output(check_disk, min_free_mb=free_mb * 2))


def test_disk_check_warns_on_tmpfs(get_check_output):
    output = get_check_output(check_disk, state_dir="/dev/shm/cxrd/state")
    assert re.match("warning: /dev/shm is on tmpfs, so a reboot", output)


@pytest.mark.parametrize("filesystem_type", ["nfs4", "cifs"])
def test_disk_check_fails_on_network_filesystem(get_check_output, monkeypatch, filesystem_type):
    monkeypatch.setattr(filesystem, "_get_filesystem_type", lambda directory: filesystem_type)
    assert re.match(f"failed: .* is on {filesystem_type}.* a local disk", get_check_output(check_disk))


def test_watch_check_fails_when_directory_is_absent(get_check_output, tmp_path):
    output = get_check_output(check_watched_directory, watch=[{"path": tmp_path / "films"}])
    assert re.match("failed: .*No such file or directory; mount it", output)
    output = get_check_output(check_watched_directory, watch=[{"path": "/home/no such user/films"}])
    assert "`BindReadOnlyPaths`" in output


def test_watch_check_passes_without_blocking_on_fifo(get_check_output, tmp_path):
    (tmp_path / "films").mkdir()
    os.mkfifo(tmp_path / "films/pipe")
    assert get_check_output(check_watched_directory, watch=[{"path": tmp_path / "films"}]).startswith("ok")
