"""The [[watch]] tables, and destinations of kind `folder`."""

import os
from pathlib import Path
from typing import Literal

from cxrd.config.base import AeTitle, ConfigModel, DicomReportDestination, FilePath, Seconds


class WatchTimeouts(ConfigModel):
    """The timing of a directory watcher."""

    settle_s: Seconds = 1
    rescan_s: Seconds = 30
    incomplete_s: Seconds = 600


class WatchConfig(WatchTimeouts):
    path: FilePath
    name: AeTitle = "FOLDER"


class DirectoryDestination(DicomReportDestination):
    kind: Literal["folder"]
    path: FilePath

    @property
    def address(self) -> str:
        return str(self.path)

    def is_inside(self, directory: Path) -> bool:
        """Return whether `path` is `directory` or is under it."""
        return _normalise_path(self.path).is_relative_to(_normalise_path(directory))

    def is_at(self, directory: Path) -> bool:
        return _normalise_path(self.path) == _normalise_path(directory)


def _normalise_path(path: Path) -> Path:
    """Normalise `path` lexically. Resolving it could block for ever on a share whose server is down."""
    return Path(os.path.normpath(path.absolute()))
