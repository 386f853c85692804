"""Lists the files under a set of paths, without opening them."""

import errno
import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cxrd.system.files import FILE_SET_SUFFIX, get_stat_fingerprint, is_unchanged
from cxrd_models.errors import FilmDeclinedError

RETRIEVAL_STATE_NAME = ".cxrd-retrieve"  # holds the journal and the partial files of `cxrd retrieve`

_TEMPORARY_PREFIXES = (".", "~")
_TEMPORARY_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", "~")


@dataclass(frozen=True)
class FileEntry:
    """A file, or a directory that cannot be listed.

    `input_path` starts with the root as the user wrote it. `resolved_path` is the same by whichever path its directory
    was reached. `stat_fingerprint` changes whenever the file must be ingested again.
    """

    input_path: str
    resolved_path: Path
    stat_fingerprint: str
    found_at: float = field(default_factory=time.time, compare=False)

    @property
    def is_in_file_set(self) -> bool:
        """Whether the file is under a directory that has a DICOMDIR."""
        return self.stat_fingerprint.endswith(FILE_SET_SUFFIX)

    def check_readable(self) -> None:
        """Raise FilmDeclinedError for a special file, and OSError if the file cannot be opened."""
        mode = self.resolved_path.stat().st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # opening a FIFO would block
            raise FilmDeclinedError("not a regular file")
        self.resolved_path.open("rb").close()

    def check_unchanged(self) -> None:
        """Raise OSError(ESTALE) if the file has changed since it was scanned."""
        if not is_unchanged(self.resolved_path, self.stat_fingerprint):
            raise OSError(errno.ESTALE, "it changed while it was being read")


class DirectoryScanner:
    """Scans `roots` recursively, except for the `excluded` paths, which hold cxrd's own output.

    An excluded path that contains a root is scanned, because the user requested it.
    """

    def __init__(self, roots: Sequence[str], excluded: Iterable[Path] = (), *, skip_temporary: bool = False) -> None:
        self.roots = roots
        self._skip_temporary = skip_temporary
        root_ancestors = {ancestor for root in map(_resolve_links, roots) for ancestor in (root, *root.parents)}
        self._excluded = set(map(_resolve_links, excluded)) - root_ancestors
        self._file_set_directories: set[Path] = set()

    def scan_all(self) -> Iterator[FileEntry]:
        return self._scan_paths([root for root in self.roots if os.path.lexists(root)])

    def scan_changed_path(self, input_path: str) -> Iterator[FileEntry]:
        """Yield the files affected by a change at `input_path`. A DICOMDIR affects its whole directory."""
        if not os.path.lexists(input_path) or self._is_temporary_path(input_path):
            return iter(())
        return self._scan_paths([os.path.dirname(input_path) if _is_dicomdir(input_path) else input_path])  # noqa: PTH120

    def make_entry(self, input_path: str, resolved_path: Path) -> FileEntry:
        """Return an entry with the file's current fingerprint."""
        fingerprint = get_stat_fingerprint(resolved_path)
        if self._file_set_directories and not self._file_set_directories.isdisjoint(resolved_path.parents):
            fingerprint += FILE_SET_SUFFIX
        return FileEntry(input_path, resolved_path, fingerprint)

    def _scan_paths(self, input_paths: Sequence[str]) -> Iterator[FileEntry]:
        """Yield the files under `input_paths`, depth first and in name order."""
        pending = deque((path, _resolve_links(Path(path).parent) / Path(path).name) for path in input_paths)
        self._file_set_directories.update(resolved.parent for path, resolved in pending if _is_dicomdir(path))
        # Symbolic links are followed last, so that a file that is also reachable directly gets its direct path.
        pending_links: deque[tuple[str, Path]] = deque()
        visited: set[Path] = set()
        while pending or pending_links:
            input_path, resolved_path = (pending or pending_links).popleft()
            target = _resolve_links(resolved_path)
            is_directory = os.path.isdir(target)  # noqa: PTH112 (Path.is_dir raises when access is denied)
            if is_directory:
                resolved_path = target
            if resolved_path in visited or not self._excluded.isdisjoint((target, *target.parents)):
                continue
            visited.add(resolved_path)
            children = _try_list_directory(input_path) if is_directory else None
            if children is None:
                yield self.make_entry(input_path, resolved_path)
                continue
            if any(_is_dicomdir(child.name) for child in children):
                self._file_set_directories.add(resolved_path)
            for child in reversed(children):
                if child.name != RETRIEVAL_STATE_NAME and not (self._skip_temporary and _is_temporary_name(child.name)):
                    queue = pending_links if child.is_symlink() else pending
                    queue.appendleft((child.path, resolved_path / child.name))

    def _is_temporary_path(self, input_path: str) -> bool:
        """Return whether `input_path` has a temporary name below every root that contains it."""
        path = Path(input_path)
        relative_paths = [path.relative_to(root) for root in self.roots if path.is_relative_to(root)]
        return self._skip_temporary and all(any(map(_is_temporary_name, path.parts)) for path in relative_paths)


def _resolve_links(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a symbolic link loop


def _try_list_directory(directory: str) -> list[os.DirEntry[str]] | None:
    try:
        with os.scandir(directory) as children:
            return sorted(children, key=lambda child: child.name)
    except OSError:
        return None


def _is_dicomdir(path: str) -> bool:
    return path.rpartition("/")[2].upper() == "DICOMDIR"


def _is_temporary_name(name: str) -> bool:
    return name.startswith(_TEMPORARY_PREFIXES) or name.lower().endswith(_TEMPORARY_SUFFIXES)
