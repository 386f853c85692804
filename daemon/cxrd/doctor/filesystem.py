"""Checks the state directory, its disk, the database and the watched directories. No check leaves a file behind."""

import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile

from cxrd.config import Config, WatchConfig
from cxrd.intake.directory.scanner import DirectoryScanner, FileEntry
from cxrd.storage.database import DATABASE_FILENAME, MigrationPendingError, connect_database, is_in_use
from cxrd.storage.spool import PATIENT_DATA_NAMES, FreeSpaceLevel, get_free_mb
from cxrd.system.checks import CheckResult, CheckStatus
from cxrd.system.process import get_user_name
from cxrd_models.errors import CxrdError, SetupError

_MAX_SAMPLED_FILES = 1000  # A watched directory can hold millions.
_NETWORK_FILESYSTEMS = re.compile(r"nfs4?|cifs|smb3|9p|afs|ceph|lustre|vboxsf|fuse\.(sshfs|glusterfs|rclone|s3fs)")
_MEMORY_FILESYSTEMS = ("tmpfs", "ramfs")
_DIRECTORIES_HIDDEN_BY_SYSTEMD = ("/home", "/root", "/tmp", "/var/tmp")
_READ_ACCESS_HINT = "add the daemon's user to a group that has read access"


def is_daemon_running(config: Config) -> bool:
    with suppress(CxrdError, OSError):  # `check_state_directory` reports the cause.
        return is_in_use(config.state_dir)
    return False


def check_state_directory(config: Config) -> Iterator[CheckResult]:
    """Check that the state and cache directories are writable, and that no other user can read patient data."""
    state_directory = config.state_dir
    _require_writable(state_directory)
    _require_writable(config.cache_dir)
    if not state_directory.exists():
        yield CheckResult(CheckStatus.OK, f"{state_directory} will be created at the first start")
        return

    exposed_paths = _find_exposed_paths(state_directory)
    is_searchable_by_others = state_directory.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    if exposed_paths and is_searchable_by_others:
        detail = f"other users can read {exposed_paths[0]}; run `chmod -R go= {_quote_path(state_directory)}`"
        yield CheckResult(CheckStatus.FAILED, detail)
    else:
        yield CheckResult(CheckStatus.OK, f"{state_directory} is writable and private")


def _find_exposed_paths(state_directory: Path) -> list[Path]:
    """Return the paths of patient data that have group or other permissions.

    Raises SetupError for an entry that this user cannot read and write, or that is exposed and has another owner.
    """
    exposed_paths = []
    for name in (*PATIENT_DATA_NAMES, "spool/partial", "lock"):
        path = state_directory / name
        with suppress(FileNotFoundError):  # SQLite creates and deletes its WAL files while the check runs.
            path_stat = path.stat()
            is_exposed = name in PATIENT_DATA_NAMES and path_stat.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
            can_chmod = os.geteuid() in (0, path_stat.st_uid)
            if not os.access(path, os.R_OK | os.W_OK) or (is_exposed and not can_chmod):
                path.stat()  # `os.access` also returns False for a file that has just been deleted.
                raise SetupError(f"{path} is not owned by the daemon's user; run `{_format_chown(state_directory)}`")
            if is_exposed:
                exposed_paths.append(path)
    return exposed_paths


def _require_writable(directory: Path) -> None:
    """Raise SetupError unless `directory` is writable, or could be created."""
    existing_directory = _find_existing_ancestor(directory)
    try:
        TemporaryFile(dir=existing_directory).close()
    except PermissionError:
        user_name = get_user_name()
        if existing_directory == directory:
            command = _format_chown(directory)
        else:
            command = f"install -d -m 700 -o {user_name} {_quote_path(directory)}"
        raise SetupError(
            f"{user_name} cannot write in {existing_directory}; if the daemon runs as another user, check as root; "
            f"otherwise run `{command}`"
        ) from None
    except OSError as error:
        raise SetupError(
            f"cannot write in {existing_directory}: {error.strerror}; "
            "correct `state_dir` or, under systemd, `ReadWritePaths`"
        ) from None


def check_disk(config: Config) -> Iterator[CheckResult]:
    """Check that the state directory is on a local, persistent disk with enough free space."""
    directory = _find_existing_ancestor(config.state_dir)
    filesystem_type = _get_filesystem_type(directory)
    location = f"{directory} is on {filesystem_type}"
    if _NETWORK_FILESYSTEMS.fullmatch(filesystem_type):
        detail = f"{location}, where the database can be corrupted; move `state_dir` to a local disk"
        yield CheckResult(CheckStatus.FAILED, detail)
    elif filesystem_type in _MEMORY_FILESYSTEMS:
        yield CheckResult(CheckStatus.WARNING, f"{location}, so a reboot loses the queue; move `state_dir` to a disk")

    free_mb = get_free_mb(directory)
    free_space = f"{free_mb:,.0f} MB free on {filesystem_type}, and min_free_mb is {config.min_free_mb:,}"
    hint = "free some space, or lower `keep_days`"
    if free_mb <= FreeSpaceLevel.NETWORK_SENDERS * config.min_free_mb:
        yield CheckResult(CheckStatus.FAILED, f"{free_space}, so every film is refused; {hint}")
    elif free_mb < FreeSpaceLevel.EARLY_PURGE * config.min_free_mb:
        yield CheckResult(CheckStatus.WARNING, f"{free_space}, so delivered studies are removed early; {hint}")
    else:
        yield CheckResult(CheckStatus.OK, free_space)


def _get_filesystem_type(directory: Path) -> str:
    descriptor = os.open(directory, os.O_PATH)
    try:
        (mount_id,) = re.findall(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{descriptor}").read_text())
    finally:
        os.close(descriptor)
    match = re.search(rf"(?m)^{mount_id} .* - (\S+)", Path("/proc/self/mountinfo").read_text(errors="replace"))
    return match[1] if match else "an unknown file system"  # A chroot can hide the mount.


def check_database(config: Config) -> Iterator[CheckResult]:
    if not (config.state_dir / DATABASE_FILENAME).exists():
        yield CheckResult(CheckStatus.OK, "the database will be created at the first start")
        return
    try:
        with connect_database(config.state_dir):
            usage = "a daemon is using it" if is_daemon_running(config) else "no daemon is using it"
    except MigrationPendingError as error:  # Not a failure, because the daemon migrates when it starts.
        yield CheckResult(CheckStatus.WARNING, str(error))
    else:
        yield CheckResult(CheckStatus.OK, f"the database is readable, and {usage}")


def check_watched_directory(config: Config, watch: WatchConfig) -> Iterator[CheckResult]:
    """Check that the directory and a sample of its files are readable. File names are patient data: none is shown."""
    _require_readable(watch.path)
    scanner = DirectoryScanner([str(watch.path)], config.list_excluded_directories(watch), skip_temporary=True)
    entries = list(islice(scanner.scan_all(), _MAX_SAMPLED_FILES))
    if denied_count := sum(map(_is_permission_denied, entries)):
        detail = f"cannot read {denied_count} of the {len(entries)} entries tried in {watch.path}; {_READ_ACCESS_HINT}"
        yield CheckResult(CheckStatus.FAILED, detail)
    else:
        yield CheckResult(CheckStatus.OK, f"{watch.path} is readable (files tried: {len(entries)})")


def _require_readable(path: Path) -> None:
    try:
        if path.is_dir():
            os.scandir(path).close()
        path.stat()
    except OSError as error:
        hint = _READ_ACCESS_HINT if isinstance(error, PermissionError) else "mount it, or correct `path`"
        if any(map(path.is_relative_to, _DIRECTORIES_HIDDEN_BY_SYSTEMD)):
            hint += "; under systemd, expose it to the service with `BindReadOnlyPaths`"
        raise SetupError(f"cannot read {path}: {error.strerror}; {hint}") from None


def _is_permission_denied(entry: FileEntry) -> bool:
    try:
        entry.check_readable()
    except (CxrdError, OSError) as error:
        return isinstance(error, PermissionError)
    return False


def _find_existing_ancestor(directory: Path) -> Path:
    """Return `directory` if it exists, or else its nearest ancestor that does."""
    return next(filter(os.path.lexists, (directory, *directory.parents)))


def _format_chown(directory: Path) -> str:
    return f"chown -R {get_user_name()} {_quote_path(directory)}"


def _quote_path(path: Path) -> str:
    return shlex.quote(str(path))
