"""`kind = "folder"`: delivery as files in a directory."""

import errno
import os
import shlex
import stat
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cxrd.config import Config, DirectoryDestination
from cxrd.delivery.mount_guard import MountGuard
from cxrd.delivery.transport import DeliveryAction, DeliveryResult, DestinationUnavailableError, Transport
from cxrd.storage.database.studies import StoredReport
from cxrd.storage.spool import get_free_mb
from cxrd.system.checks import CheckResult, CheckStatus
from cxrd.system.process import get_user_name
from cxrd_models.atomic_files import open_atomically

_MISSING_DIRECTORY_HINT = "create the directory or mount its share, or correct `path` (systemd hides /home and /tmp)"
_NO_SPACE_HINT = "free some space there"
_HINT_BY_ERRNO = {
    errno.ENOENT: _MISSING_DIRECTORY_HINT,
    errno.ENOTDIR: _MISSING_DIRECTORY_HINT,
    errno.ENOSPC: _NO_SPACE_HINT,
    errno.EDQUOT: _NO_SPACE_HINT,
    errno.EACCES: "give the daemon's user read and write permission on it",
    errno.EROFS: "mount it read-write and, under systemd, add it to `ReadWritePaths`",
}
_DEFAULT_HINT = "check its disk or its file server"


class DirectoryTransport(Transport[DirectoryDestination]):
    """The directory is never created: if its share were not mounted, reports would be written under the mount point."""

    _mount_guard: MountGuard | None = None

    def load_state(self, state_directory: Path) -> None:
        self._mount_guard = MountGuard(self._destination.path, state_directory)
        with suppress(DestinationUnavailableError):  # it recurs when a report is sent
            self._verify_mount()

    def send_reports(self, reports: Sequence[StoredReport]) -> Generator[DeliveryResult, None, None]:
        for report in reports:
            self._verify_mount()
            # cxrd generated the UID from digits and dots, so it is a safe file name.
            _write_file(self._destination.path / f"{report.sop_instance_uid}.dcm", report.data)
            self._verify_mount()  # the share may have been unmounted just before the write
            yield DeliveryResult(DeliveryAction.ACCEPT, "written")

    def check_connection(self, config: Config) -> Iterator[CheckResult]:
        """Write a hidden file as a report is written, check its permissions, and delete it."""
        directory = self._destination.path
        MountGuard(directory, config.state_dir).check_mounted()
        probe_path = directory / f".cxrd-doctor-{os.getpid()}"
        try:
            _write_file(probe_path, b"cxrd doctor")
            file_stat = probe_path.stat()
        finally:
            with suppress(OSError):
                probe_path.unlink()
        directory_stat = directory.stat()

        is_group_readable = bool(file_stat.st_mode & stat.S_IRGRP)
        readers = "its group or ACL" if is_group_readable else f"{get_user_name()} only"
        detail = f"{directory} is writable, with {get_free_mb(directory):,.0f} MB free; {readers} can read the reports"
        yield CheckResult(CheckStatus.OK, detail)

        # The systemd unit forbids chown, so the daemon can set another group only through the setgid bit.
        needs_chown = file_stat.st_gid != os.getegid() and not directory_stat.st_mode & stat.S_ISGID
        if file_stat.st_mode & stat.S_IROTH:
            yield CheckResult(CheckStatus.WARNING, "its files are world-readable; mount it with `file_mode=0640`")
        elif directory_stat.st_mode & stat.S_IRGRP and (needs_chown or not is_group_readable):
            detail = f"its group may not be able to read the reports; run `chmod g+s {shlex.quote(str(directory))}`"
            yield CheckResult(CheckStatus.WARNING, detail)
        if directory.resolve().is_relative_to(config.state_dir.resolve()):
            detail = f"{directory} resolves to a path inside state_dir, which only cxrd may use; choose another `path`"
            yield CheckResult(CheckStatus.FAILED, detail)

    def check_availability(self, config: Config) -> Iterator[CheckResult]:
        """Write nothing: a program that imports from the directory may also take a hidden file."""
        directory = self._destination.path
        MountGuard(directory, config.state_dir).check_mounted()
        with _translate_errors(directory):
            os.scandir(directory).close()
            volume = os.statvfs(directory)
            if not os.access(directory, os.W_OK | os.X_OK):
                code = errno.EROFS if volume.f_flag & os.ST_RDONLY else errno.EACCES
                raise OSError(code, os.strerror(code))
            if volume.f_blocks and not volume.f_bavail:  # some network file systems report no size
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        yield CheckResult(CheckStatus.OK, f"{directory} is writable")

    def _verify_mount(self) -> None:
        if self._mount_guard:
            self._mount_guard.check_mounted()
            self._mount_guard.record_mount()


def _write_file(path: Path, data: bytes) -> None:
    """Write `path` atomically and durably, through `.NAME.part`. Raises DestinationUnavailableError."""
    temporary_path = path.with_name(f".{path.name}.part")
    with _translate_errors(path.parent), open_atomically(path, temporary_path=temporary_path, mode=0o600) as file:
        _set_group_permissions(file.fileno(), path.parent.stat())
        file.write(data)


@contextmanager
def _translate_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = _HINT_BY_ERRNO.get(error.errno or 0, _DEFAULT_HINT)
        raise DestinationUnavailableError(f"cannot write in {directory}: {error.strerror}; {hint}") from None


def _set_group_permissions(descriptor: int, directory_stat: os.stat_result) -> None:
    """Make the file readable by the directory's group or default ACL, if they can read the directory."""
    if not directory_stat.st_mode & stat.S_IRGRP:
        return
    has_acl = _has_acl(descriptor)
    if not has_acl:
        with suppress(OSError):  # without the privilege, the directory's setgid bit has the same effect
            os.fchown(descriptor, -1, directory_stat.st_gid)
    if has_acl or os.fstat(descriptor).st_gid == directory_stat.st_gid:
        with suppress(OSError):  # on an SMB share, the mount options determine the mode
            os.fchmod(descriptor, 0o640)


def _has_acl(descriptor: int) -> bool:
    with suppress(OSError):
        return "system.posix_acl_access" in os.listxattr(descriptor)
    return False


CONFIG_MODEL = DirectoryDestination
TRANSPORT_CLASS = DirectoryTransport
