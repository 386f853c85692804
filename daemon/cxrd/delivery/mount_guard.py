"""Detection of a missing mount, whose empty mount point would accept reports that nobody reads."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from cxrd.delivery.transport import DestinationUnavailableError
from cxrd_models.atomic_files import open_atomically

_FSTAB_PATH = Path("/etc/fstab")


class MountGuard:
    """Expects the mounts that /etc/fstab lists above `directory`, and the one that `directory` was last seen on.

    The latter is saved in `state_directory`, because a share is most often missing after a reboot.
    """

    def __init__(self, directory: Path, state_directory: Path) -> None:
        self._directory = directory
        digest = hashlib.sha256(os.fsencode(directory.absolute())).hexdigest()
        self._record_path = state_directory / f"mount-{digest[:16]}"

    def check_mounted(self) -> None:
        """Raise DestinationUnavailableError if an expected mount is missing."""
        directory = Path(os.path.realpath(self._directory))
        hint_by_mount_point = dict.fromkeys(_list_fstab_mount_points(), f"remove it from {_FSTAB_PATH}")
        if recorded_mount_point := self._read_record():
            hint_by_mount_point.setdefault(recorded_mount_point, f"delete {self._record_path}")
        for mount_point, hint in hint_by_mount_point.items():
            if directory.is_relative_to(mount_point) and not os.path.ismount(mount_point):
                raise DestinationUnavailableError(
                    f"nothing is mounted at {mount_point}; mount it and, under systemd, restart cxrd. "
                    f"If it is meant to be a local directory, {hint}"
                )

    def record_mount(self) -> None:
        """Save the directory's current mount point. Call `check_mounted` first."""
        directory = Path(os.path.realpath(self._directory))
        # `ismount` compares devices, so it ignores the bind mounts that systemd makes for `ReadWritePaths`.
        mount_point = next((path for path in (directory, *directory.parents[:-1]) if os.path.ismount(path)), None)
        if mount_point and mount_point != self._read_record():
            # A full disk must not stop delivery. The next call tries again.
            with suppress(OSError), open_atomically(self._record_path, mode=0o600) as file:
                file.write(os.fsencode(mount_point))

    def _read_record(self) -> Path | None:
        with suppress(OSError):
            return Path(os.fsdecode(self._record_path.read_bytes()))
        return None


def _list_fstab_mount_points() -> list[Path]:
    """List the mount points of fstab(5), except for bind mounts, which `ismount` cannot detect."""
    try:
        entries = [line.split() for line in _FSTAB_PATH.read_bytes().splitlines()]
    except OSError:
        return []
    return [
        Path(os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), fields[1])))
        for fields in entries
        if len(fields) > 2 and not fields[0].startswith(b"#") and not re.search(rb"\br?bind\b", b" ".join(fields[3:4]))
    ]
