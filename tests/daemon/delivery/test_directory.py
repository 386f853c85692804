"""The directory destination (`kind = "folder"`)."""

import errno
import os
import re
import stat
import struct
from functools import partial

import pytest
from pydicom import dcmread

from cxrd.config import Config, DirectoryDestination
from cxrd.delivery import OutboxDispatcher, mount_guard
from cxrd.delivery.registry import create_transport
from cxrd.delivery.transport import DeliveryAction, DestinationUnavailableError
from cxrd.doctor.check import run_check
from cxrd.doctor.destinations import check_destination
from cxrd.storage.database.studies import StoredReport
from tests.support.dicom_peers import send_instances
from tests.support.images import make_chest_film, save_dataset
from tests.support.processes import query_database

REPORT = StoredReport("tid2000", "1.2", "2.25.7", b"report")
REPORT_NAME, TEMPORARY_NAME = "2.25.7.dcm", ".2.25.7.dcm.part"
OTHER_ID = 54321  # a user or group ID that the test process does not have


def build_settings(path, **overrides):
    return {"name": "share", "kind": "folder", "path": path} | overrides


def deliver_report(directory):
    """Deliver REPORT, assert that it is the only file in `directory`, and return its stat result."""
    transport = create_transport(DirectoryDestination(**build_settings(directory)), "CXRD")
    assert [result.action for result in transport.send_reports([REPORT])] == [DeliveryAction.ACCEPT]
    assert read_files(directory) == {REPORT_NAME: REPORT.data}
    return (directory / REPORT_NAME).stat()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def run_doctor(directory, state_directory):
    config = Config(bundle="bundle", state_dir=state_directory, destinations=[build_settings(directory)])
    checks = run_check("share", partial(check_destination, config, config.destinations[0]))
    return "\n".join(f"{check.status}: {check.detail}" for check in checks)


def make_failing_function(error_number):
    def raise_os_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    return raise_os_error


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def other_group_directory(output_directory):
    if os.geteuid():
        pytest.skip("only root can chown a directory to another group")
    os.chown(output_directory, -1, OTHER_ID)
    output_directory.chmod(0o770)
    return output_directory


def test_file_is_synced_before_rename_and_directory_after(output_directory, monkeypatch):
    fsync_calls = []

    def record_fsync(descriptor):
        target = "directory" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file"
        fsync_calls.append((target, read_files(output_directory)))

    monkeypatch.setattr(os, "fsync", record_fsync)
    deliver_report(output_directory)
    assert fsync_calls == [("file", {TEMPORARY_NAME: REPORT.data}), ("directory", {REPORT_NAME: REPORT.data})]


def test_repeated_delivery_leaves_one_file_and_follows_no_symlink(output_directory, tmp_path):
    link_target = tmp_path / "target"
    link_target.write_bytes(b"unchanged")
    for name in (TEMPORARY_NAME, REPORT_NAME):
        (output_directory / name).symlink_to(link_target)
    deliver_report(output_directory)
    deliver_report(output_directory)
    assert link_target.read_bytes() == b"unchanged"


@pytest.mark.parametrize("umask", [0, 0o077])
@pytest.mark.parametrize(
    ("directory_mode", "expected_mode"), [(0o700, 0o600), (0o711, 0o600), (0o750, 0o640), (0o777, 0o640)]
)
def test_file_is_readable_at_most_by_group(output_directory, umask, directory_mode, expected_mode):
    output_directory.chmod(directory_mode)
    os.umask(umask)
    assert stat.S_IMODE(deliver_report(output_directory).st_mode) == expected_mode


def test_file_gets_group_of_directory_or_stays_private(other_group_directory, tmp_path, monkeypatch):
    def deliver_and_get_group_and_mode():
        file_stat = deliver_report(other_group_directory)
        return file_stat.st_gid, stat.S_IMODE(file_stat.st_mode)

    state_directory = tmp_path / "state"
    assert deliver_and_get_group_and_mode() == (OTHER_ID, 0o640)
    assert "chmod g+s" in run_doctor(other_group_directory, state_directory)

    monkeypatch.setattr(os, "fchown", make_failing_function(errno.EPERM))  # as under the systemd unit
    assert deliver_and_get_group_and_mode() == (os.getegid(), 0o600)
    assert re.search(r"warning: its group .* `chmod g\+s", run_doctor(other_group_directory, state_directory))

    other_group_directory.chmod(0o2770)
    assert deliver_and_get_group_and_mode() == (OTHER_ID, 0o640)
    assert "warning" not in run_doctor(other_group_directory, state_directory)


def test_default_acl_grants_named_user_but_not_others(other_group_directory, monkeypatch):
    encode_entry, no_id = struct.Struct("<HHI").pack, 0xFFFFFFFF  # tag, permissions, ID
    named_user_entry = encode_entry(0x02, 0o4, OTHER_ID)
    acl = [
        struct.pack("<I", 2),  # version
        encode_entry(0x01, 0o7, no_id),  # owner
        named_user_entry,
        encode_entry(0x04, 0o0, no_id),  # group
        encode_entry(0x10, 0o7, no_id),  # mask
        encode_entry(0x20, 0o4, no_id),  # others
    ]
    try:
        os.setxattr(other_group_directory, "system.posix_acl_default", b"".join(acl))
    except OSError:
        pytest.skip("the file system does not support ACLs")
    monkeypatch.setattr(os, "fchown", make_failing_function(errno.EPERM))

    assert stat.S_IMODE(deliver_report(other_group_directory).st_mode) == 0o640  # the group bits are the ACL's mask
    assert named_user_entry in os.getxattr(other_group_directory / REPORT_NAME, "system.posix_acl_access")


@pytest.mark.parametrize(("error_number", "hint"), [(errno.ENOSPC, "free some space"), (errno.EIO, "check its disk")])
def test_disk_error_is_unavailable_and_leaves_no_partial_file(output_directory, monkeypatch, error_number, hint):
    monkeypatch.setattr(os, "fsync", make_failing_function(error_number))
    with pytest.raises(DestinationUnavailableError, match=hint):
        deliver_report(output_directory)
    assert read_files(output_directory) == {}


def test_delivery_succeeds_if_directory_does_not_support_fsync(output_directory, monkeypatch):
    monkeypatch.setattr("cxrd_models.atomic_files.sync_path", make_failing_function(errno.EINVAL))
    assert deliver_report(output_directory).st_size == len(REPORT.data)


@pytest.mark.parametrize("path", ["state", "state/out", "out/../state/spool/partial", "bundle/out", "in"])
def test_config_rejects_directory_that_has_another_use(path):
    with pytest.raises(ValueError, match=r"destination share (needs a `path` outside|is a watched directory)"):
        Config(bundle="bundle", state_dir="state", watch=[{"path": "in/"}], destinations=[build_settings(path)])


def test_doctor_checks_write_access_and_leaves_no_file(output_directory, tmp_path):
    output = run_doctor(output_directory, tmp_path / "state")
    assert re.fullmatch(r"ok: .* is writable, with [\d,]+ MB free; .*", output)
    assert read_files(output_directory) == {}


def test_doctor_fails_for_missing_directory(tmp_path):
    output = run_doctor(tmp_path / "absent", tmp_path / "state")
    assert re.fullmatch("failed: .*No such file.* mount its share.*", output)


def test_doctor_fails_for_symlink_into_state_directory(output_directory, tmp_path):
    (tmp_path / "link").symlink_to(output_directory)
    assert re.search("failed: .* inside state_dir", run_doctor(tmp_path / "link", state_directory=output_directory))


@pytest.mark.slow
def test_serve_waits_for_missing_directory_and_does_not_ingest_delivered_reports(start_daemon, tmp_path):
    watched_directory = tmp_path / "share"
    watched_directory.mkdir()
    daemon = start_daemon(
        destinations=[build_settings("share/out", reports=["tid2000", "picture"], max_retry_s=0.05)],
        watch=[{"path": "share", "settle_s": 0.05, "rescan_s": 0.05}],
    )
    sent_film, watched_film = make_chest_film(1), make_chest_film(2)

    assert send_instances(daemon.port, sent_film) == [0]
    daemon.wait_for_log("cannot write in .*: No such file", count=2)
    (watched_directory / "out").mkdir()
    daemon.wait_for_log("delivered: written", count=2)
    save_dataset(watched_film, watched_directory / "z" / "film.dcm")
    daemon.wait_for_log("delivered: written", count=4)

    reports = [dcmread(path) for path in (watched_directory / "out").iterdir()]
    assert sorted((report.PatientID, report.Modality) for report in reports) == [
        (film.PatientID, modality) for film in (sent_film, watched_film) for modality in ("OT", "SR")
    ]
    assert query_database(daemon.state_directory, "SELECT count(*) FROM input_files") == [(1,)]


@pytest.fixture
def mount_points(monkeypatch, tmp_path):
    """The set of paths that count as mounted, with an empty fstab at `tmp_path / "fstab"`."""
    paths = set()
    monkeypatch.setattr(os.path, "ismount", paths.__contains__)
    monkeypatch.setattr(mount_guard, "_FSTAB_PATH", tmp_path / "fstab")
    return paths


@pytest.mark.parametrize("is_restarted", [False, True])
def test_report_stays_queued_while_mount_is_gone(
    harness, database, clock, output_directory, mount_points, is_restarted
):
    def start_dispatcher():
        destination = DirectoryDestination(**build_settings(output_directory, name="pacs"))
        return OutboxDispatcher(database, destination, "CXRD", clock)

    mount_points.add(output_directory)
    dispatcher = start_dispatcher()
    dispatcher.dispatch_due_reports()
    mount_points.clear()
    dispatcher = start_dispatcher() if is_restarted else dispatcher
    harness.enqueue_revision()

    dispatcher.dispatch_due_reports()
    assert (harness.list_states(), read_files(output_directory)) == (["pending"], {})
    assert f"nothing is mounted at {output_directory}" in dispatcher.last_error
    assert "failed: nothing is mounted" in run_doctor(output_directory, database.directory)

    mount_points.add(output_directory)
    clock.now += 1
    dispatcher.dispatch_due_reports()
    assert harness.list_states() == ["delivered"]


def test_mount_in_fstab_is_required_although_never_seen(tmp_path, mount_points):
    directory = tmp_path / "the share/reports"
    directory.mkdir(parents=True)
    entries = [f"# old {directory} nfs", f"/data {tmp_path} none bind", f"//nas/x {tmp_path}/the\\040share cifs nofail"]
    (tmp_path / "fstab").write_text("\n".join(entries))
    assert f"failed: nothing is mounted at {directory.parent};" in run_doctor(directory, tmp_path / "state")

    mount_points.add(directory.parent)
    assert "failed" not in run_doctor(directory, tmp_path / "state")
