"""Records films and dictations in the database, from any source."""

import errno
import os
import shutil
from collections.abc import Callable, Hashable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from pydicom import Dataset

from cxrd.intake.directory.scanner import FileEntry
from cxrd.intake.ingest_log import UnusedFileLog, log_dictation, log_instance
from cxrd.intake.instance_metadata import read_instance_metadata
from cxrd.intake.sr_dictation import parse_dictation
from cxrd.intake.structure_limits import check_structure
from cxrd.pipeline.study_completion import StudyCompletionTracker
from cxrd.storage.database import (
    Database,
    input_files,
    instance_insertion,
    instances,
    order_priorities,
    patient_merges,
    patient_updates,
    study_images,
)
from cxrd.storage.database.audit_log import Sender, SourceFile
from cxrd.storage.database.dictation_receipt import receive_dictation
from cxrd.storage.database.dictations import DictationContent, Rejection
from cxrd.storage.database.input_files import InputFileRecord
from cxrd.storage.database.instance_insertion import InsertResult
from cxrd.storage.database.instances import InstanceMetadata, InstanceStatus, PatientStudyIdentifiers
from cxrd.storage.spool import FreeSpaceLevel, Spool
from cxrd.system.logs import format_error
from cxrd_models.errors import FilmDeclinedError, FilmFailedError, FilmIncompleteError
from cxrd_models.films import read_header
from cxrd_models.report_text import is_sr

DIRECTORY_SENDER = Sender("a folder")  # the audit trail stores this name
# Queued low-priority instances. Further files stay in their directory, which leaves disk space for network senders.
_MAX_BACKLOG = 200

# What the database stores for a file. The second item is None unless the file is an SR.
ParsedFile = tuple[InstanceMetadata, DictationContent | Rejection | None]


def parse_file(entry: FileEntry) -> ParsedFile:
    """Read the metadata and any dictation from `entry`. It needs no database, so it can run on another machine."""
    header = _read_checked_header(entry)
    if header is None and entry.is_in_file_set:
        raise FilmDeclinedError("a PNG or JPEG in a tree with a DICOMDIR belongs to the export's viewer")
    metadata = read_instance_metadata(entry.resolved_path, header)
    entry.check_unchanged()  # otherwise the digest and the header could be from different patients' films
    return metadata, _parse_content(header)


class InPlaceIngestor:
    """Records files without copying them, for `cxrd batch`.

    A `session` argument identifies the association, request or directory in `completion_tracker`.
    """

    def __init__(self, database: Database, completion_tracker: StudyCompletionTracker) -> None:
        self.completion_tracker = completion_tracker
        self.unused_file_log = UnusedFileLog()
        self._database = database

    def has_capacity(self) -> bool:
        """Return whether files from a directory can be ingested now."""
        return True

    def delete_missing_files(self, root: str, present_paths: Iterable[Path]) -> None:
        """Do nothing, because a batch keeps the results of deleted files."""

    def is_known_file(self, entry: FileEntry) -> bool:
        """Return whether the file has been ingested and has not changed since."""
        with self._database.transaction() as db:
            record = input_files.find_record(db, entry.resolved_path)
        return record is not None and record.stat_fingerprint == entry.stat_fingerprint

    def ingest_file(
        self,
        entry: FileEntry,
        session: Hashable,
        sender: Sender = DIRECTORY_SENDER,
        parsed_file: ParsedFile | None = None,
    ) -> bool:
        """Record the file and queue its film. Return False if it could not be read and should be retried."""
        with self._database.transaction() as db:
            previous = input_files.find_record(db, entry.resolved_path)
        if previous is not None and previous.stat_fingerprint == entry.stat_fingerprint:
            record = previous
        else:
            sender = replace(sender, file=SourceFile(entry.resolved_path, entry.stat_fingerprint, entry.found_at))
            record = self._try_insert_file(entry, sender, session, parsed_file)
            if record.status and record != previous:
                self.unused_file_log.record_file(record.status, record.reason)
        with self._database.transaction(durable=False) as db:
            self._save_record(db, entry, record, previous)
        return record.stat_fingerprint is not None

    def _try_insert_file(
        self, entry: FileEntry, sender: Sender, session: Hashable, parsed_file: ParsedFile | None
    ) -> InputFileRecord:
        """Insert the file and return its record. After an error that may be transient, it has no fingerprint."""
        fingerprint = entry.stat_fingerprint
        try:
            return replace(self._insert_file(entry, sender, session, parsed_file), stat_fingerprint=fingerprint)
        except FilmDeclinedError as error:
            return InputFileRecord(fingerprint, status=InstanceStatus.SKIPPED, reason=str(error))
        except FilmIncompleteError as error:
            return InputFileRecord(fingerprint, status=InstanceStatus.FAILED, reason=str(error))
        except FilmFailedError as error:  # the cause may be the network share, and not the file
            return InputFileRecord(None, status=InstanceStatus.FAILED, reason=str(error))
        except (OSError, MemoryError) as error:
            reason = f"the file could not be taken: {format_error(error)}"
            return InputFileRecord(None, status=InstanceStatus.FAILED, reason=reason)

    def _insert_file(
        self, entry: FileEntry, sender: Sender, session: Hashable, parsed_file: ParsedFile | None
    ) -> InputFileRecord:
        parsed_file = parsed_file or parse_file(entry)
        return self._insert_parsed_file(parsed_file, entry.resolved_path, sender, session, entry.stat_fingerprint)

    def _save_record(
        self, db: Connection, entry: FileEntry, record: InputFileRecord, previous: InputFileRecord | None
    ) -> None:
        """Save `record`, and update the instances and dictations that the file holds now or held before."""
        input_files.save_record(db, entry.resolved_path, entry.input_path, record)
        if record.instance_id:
            input_files.refresh_instance_path(db, record.instance_id)
        if previous and previous.instance_id and previous.instance_id != record.instance_id:
            input_files.refresh_instance_path(db, previous.instance_id)
            # The instance may have failed because of this change, and another file may still hold it.
            instances.retry_if_failed(db, previous.instance_id)
        for affected in (record, previous):
            if affected and affected.dictation_id:
                input_files.refresh_dictation_activity(db, affected.dictation_id)

    def _insert_parsed_file(
        self,
        parsed_file: ParsedFile,
        path: Path,
        sender: Sender,
        session: Hashable,
        stat_fingerprint: str | None = None,
        commit_file: Callable[[], None] = lambda: None,
    ) -> InputFileRecord:
        """Insert an instance or a dictation. `commit_file` runs inside the transaction."""
        # A file that is read in place can be ingested again, but a sender that received 0000 will not resend.
        durable = stat_fingerprint is None
        metadata, content = parsed_file
        if content is not None:
            return self._insert_dictation(
                metadata, content, path, sender, session, durable=durable, commit_file=commit_file
            )
        with self._database.transaction(durable=durable) as db:
            self._check_queue_limit(db, sender)
            result = instance_insertion.insert_instance(db, metadata, path, sender, stat_fingerprint)
            if not result.is_purged:
                self._apply_age_limit(db, metadata, result)
                commit_file()
            # A corrected study waits too, because the session may go on to correct its other images.
            for study_id in {result.study_id, *result.corrected_study_ids}:
                self.completion_tracker.record_instance(session, study_id)
        log_instance(result, sender)
        return InputFileRecord(stat_fingerprint, result.instance_id)

    def _insert_dictation(
        self,
        metadata: InstanceMetadata,
        content: DictationContent | Rejection,
        path: Path | None,
        sender: Sender,
        session: Hashable,
        *,
        durable: bool,
        commit_file: Callable[[], None] = lambda: None,
    ) -> InputFileRecord:
        with self._database.transaction(durable=durable) as db:
            dictation_id, study_id, is_duplicate = receive_dictation(db, metadata, content, sender, path)
            commit_file()
            # This delays the study's report, because a newer version may follow in the same session.
            self.completion_tracker.record_instance(session, study_id)
        log_dictation(dictation_id, content, sender, is_duplicate=is_duplicate)
        return InputFileRecord(None, dictation_id=dictation_id)

    def _check_queue_limit(self, db: Connection, sender: Sender) -> None:
        """Do nothing, because a batch's queue is its input, which has no limit."""

    def _apply_age_limit(self, db: Connection, metadata: InstanceMetadata, result: InsertResult) -> None:
        """Do nothing, because a batch analyses whatever it is given."""


class SpoolingIngestor(InPlaceIngestor):
    """Copies every object into the spool, for `cxrd serve`, so that nothing depends on the original afterwards."""

    def __init__(
        self,
        database: Database,
        completion_tracker: StudyCompletionTracker,
        spool: Spool,
        max_queue: int,
        max_study_age_days: float | None = None,
    ) -> None:
        super().__init__(database, completion_tracker)
        self.spool = spool
        self._max_queue = max_queue
        self._max_study_age_days = max_study_age_days

    def ingest_received_file(
        self, path: Path, header: Dataset | None, sender: Sender, session: Hashable, digest: str | None = None
    ) -> InputFileRecord:
        """Store the finished PartialFile at `path`. On return, the file and its database row are durable."""
        if header is None:
            raise FilmDeclinedError("a PNG or JPEG has no patient identity to report on; use `cxrd batch` for it")
        metadata = read_instance_metadata(path, header, digest)
        return self._insert_parsed_file(
            (metadata, _parse_content(header)),
            self.spool.get_relative_path(metadata.digest),
            sender,
            session,
            commit_file=partial(self.spool.commit_file, path, metadata.digest),
        )

    def ingest_dictation(
        self, metadata: InstanceMetadata, content: DictationContent | Rejection, sender: Sender
    ) -> None:
        """Store a dictation that has no file. On return, it is durable."""
        session = object()
        self._insert_dictation(metadata, content, None, sender, session, durable=True)
        self.completion_tracker.close_session(session)

    def merge_patient(
        self,
        old: PatientStudyIdentifiers,
        surviving: PatientStudyIdentifiers,
        sender: Sender,
        occurred_at: float,
        *,
        is_local: bool = False,
    ) -> int:
        """Store a patient merge durably, and return the number of studies that it has moved."""
        with self._database.transaction() as db:
            study_count = patient_merges.merge_patient(db, old, surviving, sender, occurred_at, is_local=is_local)
        self.completion_tracker.notify_pipeline()
        return study_count

    def update_patient(
        self,
        patient: PatientStudyIdentifiers,
        sender: Sender,
        occurred_at: float,
        sex: str = "",
        *,
        is_local: bool = False,
    ) -> int:
        """Store the name and birth date in `patient` durably, and return the number of studies that have changed."""
        with self._database.transaction() as db:
            study_count = patient_updates.update_patient(db, patient, sex, sender, occurred_at, is_local=is_local)
        self.completion_tracker.notify_pipeline()
        return study_count

    def record_order_priority(self, priority: order_priorities.OrderPriority) -> None:
        with self._database.transaction() as db:
            order_priorities.record_priority(db, priority)

    def has_capacity(self) -> bool:
        with self._database.transaction() as db:
            backlog = instances.count_queued(db, high_priority=False)
            return backlog < _MAX_BACKLOG and self.spool.has_free_space(FreeSpaceLevel.WATCHED_DIRECTORIES)

    def delete_missing_files(self, root: str, present_paths: Iterable[Path]) -> None:
        """Delete the records of the files under `root` that are not in `present_paths`."""
        encoded_paths = set(map(os.fsencode, present_paths))
        with self._database.transaction(durable=False) as db:
            input_files.delete_missing(db, root, encoded_paths)

    def _check_queue_limit(self, db: Connection, sender: Sender) -> None:
        if sender.high_priority and instances.count_queued(db, high_priority=True) >= self._max_queue:
            raise OSError(errno.EBUSY, f"the analysis queue has reached max_queue={self._max_queue}")

    def _apply_age_limit(self, db: Connection, metadata: InstanceMetadata, result: InsertResult) -> None:
        if metadata.identifiers and result.study_id:
            study_date = metadata.identifiers.study_date
            study_images.apply_age_limit(db, result.instance_id, result.study_id, study_date, self._max_study_age_days)

    def _insert_file(
        self, entry: FileEntry, sender: Sender, session: Hashable, parsed_file: ParsedFile | None
    ) -> InputFileRecord:
        header = _read_checked_header(entry)
        with closing(self.spool.create_partial_file()) as partial_file, entry.resolved_path.open("rb") as original:
            partial_file.check_size_limit(entry.resolved_path.stat().st_size)
            shutil.copyfileobj(original, partial_file)
            copy_path = partial_file.finish_writing()
            entry.check_unchanged()
            return self.ingest_received_file(copy_path, header, sender, session)

    def _save_record(
        self, db: Connection, entry: FileEntry, record: InputFileRecord, previous: InputFileRecord | None
    ) -> None:
        input_files.save_record(db, entry.resolved_path, entry.input_path, record)


def _read_checked_header(entry: FileEntry) -> Dataset | None:
    entry.check_readable()
    check_structure(entry.resolved_path)
    return read_header(entry.resolved_path)


def _parse_content(header: Dataset | None) -> DictationContent | Rejection | None:
    return parse_dictation(header) if header is not None and is_sr(header) else None
