"""Watches directories. Periodic rescans find every file; file system events only reduce the latency."""

import logging
import os
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from cxrd.config import WatchTimeouts
from cxrd.intake.directory.scanner import DirectoryScanner, FileEntry
from cxrd.intake.ingest import DIRECTORY_SENDER, InPlaceIngestor
from cxrd.intake.structure_limits import check_structure
from cxrd.storage.database.audit_log import Sender
from cxrd.system.logs import format_error
from cxrd.system.loop import Clock, WakeupEvent
from cxrd_models.errors import CxrdError, FilmIncompleteError
from cxrd_models.films import check_complete

_log = logging.getLogger(__name__)

_CAPACITY_POLL_INTERVAL_S = 0.5
# Open and close events are excluded, because cxrd's own reads cause them.
_EVENT_TYPES: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
]


@dataclass(frozen=True)
class _PendingFile:
    """A file that is checked again at `due_at`, and ingested if it has not changed."""

    entry: FileEntry
    due_at: float
    is_truncated: bool = False


class _EventQueue(events.FileSystemEventHandler):
    """Queues changed paths and does no other work, because an exception would end the observer's thread."""

    def __init__(self, wakeup: WakeupEvent) -> None:
        self._paths: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._wakeup = wakeup

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        self._paths.put(os.fsdecode(event.dest_path or event.src_path))
        self._wakeup.notify()

    def drain_paths(self) -> list[str]:
        """Remove and return the queued paths, in order and without duplicates."""
        return list(dict.fromkeys(self._paths.get() for _ in range(self._paths.qsize())))


class DirectoryWatcher:
    """Ingests each file that `scanner` finds, once it has stopped changing and is complete."""

    def __init__(
        self,
        scanner: DirectoryScanner,
        timeouts: WatchTimeouts,
        ingestor: InPlaceIngestor,
        wakeup: WakeupEvent,
        on_ingested: Callable[[FileEntry], None] = lambda entry: None,
        clock: Clock = time.monotonic,
        sender: Sender = DIRECTORY_SENDER,
    ) -> None:
        self._scanner = scanner
        self._timeouts = timeouts
        self._ingestor = ingestor
        self._wakeup = wakeup
        self._on_ingested = on_ingested
        self._clock = clock
        self._sender = sender
        self._event_queue = _EventQueue(wakeup)
        self._observer: BaseObserver | None = None
        self._inode_by_root: dict[str, int | None] = {}  # None for a root that is unavailable
        self._rescan_at = clock()
        self._pending: dict[Path, _PendingFile] = {}
        self._ingested_fingerprints: dict[Path, str] = {}
        # The paths that may have a database record. None until the records of missing files are first deleted.
        self._recorded_paths: set[Path] | None = None

    @property
    def error(self) -> str | None:
        """The error that `cxrd status` shows for this watcher, if any."""
        if None in self._inode_by_root.values():
            return "it is unavailable; check the path and its mount"
        return None

    def run_step(self) -> float:
        """Rescan if due, process events, and ingest the files that are ready. Return the seconds to the next step."""
        if self._clock() >= self._rescan_at:
            self._scan_roots()
        for input_path in self._event_queue.drain_paths():
            for entry in self._scanner.scan_changed_path(input_path):
                self._track_file(entry)
        now = self._clock()
        due_files = [pending for pending in self._pending.values() if pending.due_at <= now]
        for pending in due_files:
            if self._wakeup.is_stopped or not self._ingestor.has_capacity():
                return _CAPACITY_POLL_INTERVAL_S
            self._check_pending_file(pending)
        self._ingestor.unused_file_log.log_summary_if_due()
        if not self._pending:
            self._ingestor.completion_tracker.close_session(self)
        next_step_at = min([self._rescan_at, *(pending.due_at for pending in self._pending.values())])
        return next_step_at - self._clock()

    def close(self) -> None:
        self._ingestor.unused_file_log.log_summary()
        if self._observer is not None:
            self._observer.stop()
            self._observer = None

    def _scan_roots(self) -> None:
        self._refresh_observer()
        present_paths = set()
        for entry in self._scanner.scan_all():
            if self._wakeup.is_stopped:
                return
            present_paths.add(entry.resolved_path)
            self._track_file(entry)
        self._ingested_fingerprints = {
            path: fingerprint for path, fingerprint in self._ingested_fingerprints.items() if path in present_paths
        }
        # An empty directory may be an unmounted share, whose files must not count as new when it is mounted again.
        if present_paths and (self._recorded_paths is None or not self._recorded_paths <= present_paths):
            for root, inode in self._inode_by_root.items():
                if inode is not None:
                    self._ingestor.delete_missing_files(root, present_paths)
            self._recorded_paths = present_paths
        self._rescan_at = self._clock() + self._timeouts.rescan_s

    def _refresh_observer(self) -> None:
        """Restart the observer if it has died, or if a root has been created, removed or replaced."""
        inode_by_root = {root: _get_inode(root) for root in self._scanner.roots}
        threads = [self._observer, *self._observer.emitters] if self._observer else []
        if inode_by_root == self._inode_by_root and all(thread.is_alive() for thread in threads):
            return
        self.close()
        self._inode_by_root = inode_by_root
        self._observer = Observer()
        self._observer.start()
        for root, inode in inode_by_root.items():
            try:
                if inode is None:
                    _log.warning("the watched path %s is unavailable; retrying at each rescan", root)
                elif Path(root).is_dir():
                    self._observer.schedule(self._event_queue, root, recursive=True, event_filter=_EVENT_TYPES)
            except OSError as error:
                _log.warning("no events from %s (%s); relying on rescans", root, format_error(error))

    def _track_file(self, entry: FileEntry) -> None:
        """Start the `settle_s` delay for a new or changed file. A file that the database knows needs no delay."""
        path = entry.resolved_path
        pending = self._pending.get(path)
        if self._ingested_fingerprints.get(path) == entry.stat_fingerprint or (pending and pending.entry == entry):
            return
        if self._ingestor.is_known_file(entry):
            self._ingest_file(entry)
        else:
            self._pending[path] = _PendingFile(entry, self._clock() + self._timeouts.settle_s)

    def _check_pending_file(self, pending: _PendingFile) -> None:
        """Ingest the file unless it has changed or vanished. A truncated file first gets `incomplete_s` more."""
        path = pending.entry.resolved_path
        entry = self._scanner.make_entry(pending.entry.input_path, path)
        if not os.path.lexists(path):
            del self._pending[path]
        elif entry != pending.entry:
            self._track_file(entry)
        elif not pending.is_truncated and _is_truncated(entry):
            self._pending[path] = _PendingFile(entry, self._clock() + self._timeouts.incomplete_s, is_truncated=True)
        else:
            self._ingest_file(pending.entry)  # it has the time at which the file was found

    def _ingest_file(self, entry: FileEntry) -> None:
        # Removed first, so that an exception defers this file to the next rescan and blocks no other file.
        self._pending.pop(entry.resolved_path, None)
        if self._recorded_paths is not None:
            self._recorded_paths.add(entry.resolved_path)
        if self._ingestor.ingest_file(entry, self, self._sender):
            self._ingested_fingerprints[entry.resolved_path] = entry.stat_fingerprint
        self._on_ingested(entry)


def _get_inode(root: str) -> int | None:
    with suppress(OSError):
        return Path(root).stat().st_ino
    return None


def _is_truncated(entry: FileEntry) -> bool:
    try:
        entry.check_readable()
        check_structure(entry.resolved_path)
        check_complete(entry.resolved_path)
    except (CxrdError, OSError) as error:
        return isinstance(error, FilmIncompleteError)  # the ingestor records the reason for any other error
    return False
