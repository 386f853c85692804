"""Streams the parts of one STOW-RS request into the spool."""

import logging
import threading
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.uid import UID
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from starlette.exceptions import HTTPException

from cxrd.formatting import escape_unprintable
from cxrd.intake.ingest import SpoolingIngestor
from cxrd.intake.store_request import (
    CANNOT_UNDERSTAND,
    StoreRejectedError,
    check_sop_class,
    is_storage_class,
    store_instance,
)
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.spool import PartialFile
from cxrd_models.dicom.attributes import get_string
from cxrd_models.films import list_transfer_syntaxes

_log = logging.getLogger(__name__)

MAX_PARTS = 10_000
_MAX_BYTES_BETWEEN_PARTS = 1 << 20
_MAX_UID_LENGTH = 64

# Failure reasons of PS3.18 I.2.2. It defines none for a study mismatch, so that code is from "cannot understand".
_SOP_CLASS_NOT_SUPPORTED = 0x0122
_TRANSFER_SYNTAX_NOT_SUPPORTED = 0xC122
_STUDY_MISMATCH = 0xC409


@dataclass(frozen=True)
class SopReference:
    sop_class_uid: str
    sop_instance_uid: str


@dataclass(frozen=True)
class PartResult:
    """The DICOM status of one part. `instance` is None if the part's header could not be read."""

    status: int
    instance: SopReference | None = None


class MultipartReceiver:
    """Parses one request body incrementally, and stores each part when it ends.

    The receiver is the session of its instances, so their studies are not complete until it is closed.
    If `study_instance_uid` is not None, parts of any other study are rejected.
    """

    def __init__(
        self, ingestor: SpoolingIngestor, sender: Sender, boundary: bytes, study_instance_uid: str | None
    ) -> None:
        self.results: list[PartResult] = []
        self.is_complete = False  # True once the closing boundary has been parsed.
        self._ingestor = ingestor
        self._sender = sender
        self._study_instance_uid = study_instance_uid
        self._lock = threading.Lock()  # A cancelled request calls `close` while a thread is still in `parse_chunk`.
        self._partial_file: PartialFile | None = None
        self._current_instance: SopReference | None = None
        self._bytes_since_part_data = 0
        self._parser = MultipartParser(
            boundary,
            {
                "on_headers_finished": self._begin_part,
                "on_part_data": self._write_part_data,
                "on_part_end": self._finish_part,
                "on_end": self._mark_complete,
            },
        )

    def parse_chunk(self, chunk: bytes) -> bool:
        """Parse the next `chunk` of the body, and return False if it is malformed. Blocks on disk writes."""
        with self._lock:
            self._bytes_since_part_data += len(chunk)
            try:
                self._parser.write(chunk)
            except FormParserError:
                return False
            return self._bytes_since_part_data <= _MAX_BYTES_BETWEEN_PARTS

    def close(self) -> None:
        with self._lock:
            if self._partial_file:
                self._partial_file.close()
            self._ingestor.completion_tracker.close_session(self)

    def _begin_part(self) -> None:
        if len(self.results) >= MAX_PARTS:
            raise self._abort_request(f"it has more than {MAX_PARTS:,} parts; send the rest in another request")
        self._partial_file = self._ingestor.spool.create_partial_file()
        self._current_instance = None

    def _write_part_data(self, data: bytes, start: int, end: int) -> None:
        self._bytes_since_part_data = 0
        if self._partial_file:
            self._partial_file.write(data[start:end])
            try:
                self._partial_file.check_abort_limit()
            except OSError:
                raise self._abort_request("a part is larger than twice max_object_mb; omit that part") from None

    def _finish_part(self) -> None:
        status = store_instance(self._ingestor, self._partial_file, self._sender, self, self._validate_header)
        self.results.append(PartResult(status, self._current_instance))
        if self._partial_file:
            self._partial_file.close()

    def _mark_complete(self) -> None:
        self.is_complete = True

    def _validate_header(self, header: Dataset) -> None:
        """Apply the checks that association negotiation makes for C-STORE, using the File Meta Information."""
        file_meta = header.file_meta
        sop_class_uid = UID(get_string(file_meta, "MediaStorageSOPClassUID") or get_string(header, "SOPClassUID"))
        sop_instance_uid = get_string(header, "SOPInstanceUID") or get_string(file_meta, "MediaStorageSOPInstanceUID")
        if not (sop_class_uid and sop_instance_uid):
            raise StoreRejectedError(CANNOT_UNDERSTAND, "a part has no SOP Class UID or no SOP Instance UID")
        self._current_instance = SopReference(_sanitise_uid(sop_class_uid), _sanitise_uid(sop_instance_uid))

        if not is_storage_class(sop_class_uid):
            raise StoreRejectedError(_SOP_CLASS_NOT_SUPPORTED, "a part's SOP Class UID is not a storage SOP class")
        if file_meta.TransferSyntaxUID not in list_transfer_syntaxes():
            raise StoreRejectedError(_TRANSFER_SYNTAX_NOT_SUPPORTED, "a part's transfer syntax is not supported")
        check_sop_class(header, sop_class_uid)
        if self._study_instance_uid not in (None, get_string(header, "StudyInstanceUID")):
            raise StoreRejectedError(_STUDY_MISMATCH, "a part's Study Instance UID differs from the one in the URL")

    def _abort_request(self, reason: str) -> HTTPException:
        """Log `reason`, and return the exception that responds 413 and closes the connection."""
        _log.warning("aborted a STOW-RS request from %s: %s", self._sender, reason)
        return HTTPException(413, f"the request was aborted because {reason}", {"Connection": "close"})


def _sanitise_uid(uid: str) -> str:
    """Make a sender's UID safe to repeat in the response."""
    return escape_unprintable(uid[:_MAX_UID_LENGTH])
