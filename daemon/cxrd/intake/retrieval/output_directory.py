"""Writes retrieved objects to `DIR/STUDY_UID/SOP_UID.dcm`. A file gets that name only once it is whole."""

import errno
import filecmp
import itertools
import shutil
import threading
from pathlib import Path

from cxrd.config import Config
from cxrd.intake.directory.scanner import RETRIEVAL_STATE_NAME
from cxrd.intake.retrieval.archive import is_usable_uid
from cxrd.intake.retrieval.selection import ContentKind, classify_object
from cxrd.intake.store_request import CANNOT_UNDERSTAND, OUT_OF_RESOURCES, SUCCESS
from cxrd.intake.structure_limits import check_structure
from cxrd.storage.spool import FreeSpaceLevel, PartialFile
from cxrd.system.files import create_private_directory
from cxrd.system.logs import format_error
from cxrd_models.dicom.attributes import get_string
from cxrd_models.dicom.file_reader import DicomFile, open_film
from cxrd_models.errors import CxrdError, FilmFailedError, FilmIncompleteError, SetupError

_MB = 1_000_000


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_directory = path / RETRIEVAL_STATE_NAME
        self.partial_directory = self.state_directory / "partial"

    def create_state_directory(self) -> None:
        create_private_directory(self.path)
        self.state_directory.mkdir(mode=0o700, exist_ok=True)

    def delete_partial_files(self) -> None:
        """Delete what a killed run has left. Call it only while the journal is open, which excludes other runs."""
        shutil.rmtree(self.partial_directory, ignore_errors=True)


class StudyReceiver:
    """An ObjectReceiver that stages one study at a time. Its methods are thread-safe.

    `received_count` counts the objects of the current study, kept or not. `failure` says why one could not be kept.
    """

    def __init__(self, output: OutputDirectory, config: Config, connection_index: int) -> None:
        self.received_count = 0
        self.failure: str | None = None
        self._output = output
        self._staging_directory = output.partial_directory / str(connection_index)
        # The daemon may share the disk, and would remove studies early below this level.
        self._min_free_mb = config.min_free_mb * FreeSpaceLevel.EARLY_PURGE
        self._max_object_bytes = config.max_object_mb * _MB
        self._lock = threading.Lock()
        self._study_uid: str | None = None
        self._has_film = False
        self._disk_error: OSError | None = None

    def measure_study_size(self, study_uid: str) -> int:
        """Return the total bytes of the study's published files."""
        return sum(path.stat().st_size for path in (self._output.path / study_uid).glob("*.dcm"))

    def abandon_study(self) -> None:
        """Accept and publish nothing more of the current study."""
        with self._lock:
            self._study_uid = None

    def begin_study(self, study_uid: str) -> None:
        """Accept the objects of `study_uid`, which must satisfy `is_usable_uid`. Discard any that are staged."""
        with self._lock:
            if self._staging_directory.exists():
                shutil.rmtree(self._staging_directory)
            self._output.partial_directory.mkdir(mode=0o700, exist_ok=True)
            self._staging_directory.mkdir(mode=0o700)
            self._study_uid, self._has_film = study_uid, False
            self.received_count, self.failure = 0, None

    def commit_study(self, *, needs_film: bool) -> None:
        """Publish the staged files, unless `needs_film` and none is a film. Raises SetupError after a disk error.

        Nothing is fsynced: the archive has the originals, and the next run detects a short file by the study's size.
        """
        with self._lock:
            study_uid, self._study_uid = self._study_uid, None
            if self._disk_error:
                cause = format_error(self._disk_error)
                if self._disk_error.errno == errno.ENOSPC:
                    cause = f"its disk must keep {self._min_free_mb:,} MB free, three times min_free_mb"
                raise SetupError(f"cannot write to {self._output.path}: {cause}")
            if study_uid and (self._has_film or not needs_film):
                self._publish_staged_files(self._output.path / study_uid)

    def create_partial_file(self) -> PartialFile:
        return PartialFile(
            self._output.partial_directory, self._min_free_mb * _MB, self._max_object_bytes, durable=False
        )

    def receive_object(self, partial_file: PartialFile) -> int:
        with self._lock:
            try:
                return self._stage_object(partial_file.finish_writing())
            except OSError as error:
                self.failure = format_error(error)
                if error.errno != errno.EFBIG and self._study_uid:
                    self._disk_error = error
                return OUT_OF_RESOURCES
            except CxrdError as error:
                self.failure = f"an object is unusable: {error}"
                return CANNOT_UNDERSTAND

    def _publish_staged_files(self, study_directory: Path) -> None:
        staged_paths = list(self._staging_directory.iterdir())
        if study_directory.exists():
            for path in staged_paths:
                path.replace(study_directory / path.name)
        elif staged_paths:
            self._staging_directory.rename(study_directory)

    def _stage_object(self, path: Path) -> int:
        check_structure(path)
        with open_film(path) as file:
            if not isinstance(file, DicomFile):
                raise FilmFailedError("it is not a DICOM file")
            if get_string(file.header, "StudyInstanceUID") != self._study_uid:
                # It may be a new film for the daemon, whose port a C-MOVE can borrow. Its sender will try again.
                return OUT_OF_RESOURCES
            self.received_count += 1
            kind = classify_object(file.header)
            if kind is ContentKind.OTHER:
                return SUCCESS
            try:
                file.check_complete()
            except FilmIncompleteError:
                self.failure = "the archive sent a truncated image"
                return SUCCESS  # after a failure status, some archives abandon the rest of the study
            sop_instance_uid = get_string(file.header, "SOPInstanceUID")
        self._has_film |= kind is ContentKind.FILM
        path.replace(self._choose_staged_path(path, sop_instance_uid))
        return SUCCESS

    def _choose_staged_path(self, path: Path, sop_instance_uid: str) -> Path:
        """Return a path that is free or has the same content. Different objects can share a UID."""
        stem = sop_instance_uid if is_usable_uid(sop_instance_uid) else "unnamed"
        names = itertools.chain([stem], (f"{stem}+{number}" for number in itertools.count(1)))
        candidates = (self._staging_directory / f"{name}.dcm" for name in names)
        return next(other for other in candidates if not other.exists() or filecmp.cmp(path, other, shallow=False))
