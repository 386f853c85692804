import errno
import os
import stat

import pytest

from cxrd_models.atomic_files import open_atomically, write_atomically


def write_by_path(path, data, **options):
    with write_atomically(path, **options) as temporary_path:
        temporary_path.write_bytes(data)


def write_by_file(path, data, **options):
    with open_atomically(path, **options) as file:
        file.write(data)


parametrize_writers = pytest.mark.parametrize("write_bytes", [write_by_path, write_by_file])


def test_target_keeps_old_content_until_block_ends(tmp_path):
    path = tmp_path / "target"
    path.write_bytes(b"old")
    with open_atomically(path, mode=0o600) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]


@parametrize_writers
def test_target_is_unchanged_and_temporary_file_removed_when_block_raises(tmp_path, write_bytes):
    path = tmp_path / "target"
    path.write_bytes(b"old")
    with pytest.raises(TypeError):
        write_bytes(path, "not bytes")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_directory_replaces_stale_temporary_directory(tmp_path):
    (tmp_path / "partial" / "stale").mkdir(parents=True)
    with write_atomically(tmp_path / "target", temporary_path=tmp_path / "partial") as directory:
        directory.mkdir()
        (directory / "file").touch()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "target", tmp_path / "target" / "file"]


@parametrize_writers
def test_symlink_at_temporary_path_is_not_followed(tmp_path, write_bytes):
    (tmp_path / "other").write_bytes(b"other")
    (tmp_path / "partial").symlink_to(tmp_path / "other")
    write_bytes(tmp_path / "target", b"new", temporary_path=tmp_path / "partial")
    assert (tmp_path / "other").read_bytes() == b"other"
    assert (tmp_path / "target").read_bytes() == b"new"


@parametrize_writers
@pytest.mark.parametrize(
    ("durable", "expected"), [(True, [("file", "before rename"), ("directory", "after rename")]), (False, [])]
)
def test_durable_write_syncs_file_before_rename_and_directory_after(
    tmp_path, monkeypatch, write_bytes, durable, expected
):
    path = tmp_path / "target"
    fsync_calls = []

    def record_fsync(descriptor):
        kind = "directory" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file"
        fsync_calls.append((kind, "after rename" if path.exists() else "before rename"))

    monkeypatch.setattr(os, "fsync", record_fsync)
    write_bytes(path, b"new", durable=durable)
    assert fsync_calls == expected


@parametrize_writers
def test_directory_fsync_error_is_ignored_only_if_einval(tmp_path, monkeypatch, write_bytes):
    def fail_directory_fsync(error_number):
        def sync_descriptor(descriptor):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                raise OSError(error_number, os.strerror(error_number))

        monkeypatch.setattr(os, "fsync", sync_descriptor)

    fail_directory_fsync(errno.EINVAL)
    write_bytes(tmp_path / "target", b"new")
    assert (tmp_path / "target").read_bytes() == b"new"
    fail_directory_fsync(errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        write_bytes(tmp_path / "target", b"newer")
