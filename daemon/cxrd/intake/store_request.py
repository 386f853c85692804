"""Stores a received object and determines its status, for both C-STORE and STOW-RS."""

import logging
import sqlite3
from collections.abc import Callable, Hashable

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom.service_class import ServiceClass, StorageServiceClass
from pynetdicom.sop_class import uid_to_service_class

from cxrd.intake.ingest import SpoolingIngestor
from cxrd.intake.structure_limits import check_structure
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.spool import PartialFile
from cxrd.system.logs import format_error
from cxrd_models.errors import CxrdError, FilmFailedError
from cxrd_models.films import read_header

_log = logging.getLogger(__name__)

# PS3.4 B.2.3 and PS3.7 C.5
SUCCESS = 0x0000
NOT_AUTHORISED = 0x0124
OUT_OF_RESOURCES = 0xA700
DOES_NOT_MATCH_SOP_CLASS = 0xA900
CANNOT_UNDERSTAND = 0xC000

_STORAGE_UID_PREFIX = "1.2.840.10008.5.1.4.1.1."


class StoreRejectedError(CxrdError):
    """The object does not match its request, or the listener does not accept it. Retrying does not help."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def store_instance(
    ingestor: SpoolingIngestor,
    partial_file: PartialFile | None,
    sender: Sender,
    session: Hashable,
    check_header: Callable[[Dataset], None],
    digest: str | None = None,
) -> int:
    """Store the object in `partial_file` and return its status. SUCCESS means that it is durably on disk.

    `check_header` runs before the object is stored, and may raise StoreRejectedError.
    """
    try:
        if partial_file is None:
            raise FilmFailedError("the request has no data set")
        path = partial_file.finish_writing()
        check_structure(path)
        header = read_header(path)
        if header is not None:
            check_header(header)
        ingestor.ingest_received_file(path, header, sender, session, digest)
    except (OSError, MemoryError, sqlite3.Error) as error:
        _log.error("answered %04X to %s: %s", OUT_OF_RESOURCES, sender, format_error(error))
        return OUT_OF_RESOURCES
    except Exception as error:
        status = error.status if isinstance(error, StoreRejectedError) else CANNOT_UNDERSTAND
        _log.warning("answered %04X to %s: %s", status, sender, format_error(error))
        return status
    return SUCCESS


def check_sop_class(header: Dataset, requested_sop_class: str | None) -> None:
    """Raise StoreRejectedError if `header` has a SOP Class UID other than `requested_sop_class`."""
    if header.get("SOPClassUID") not in (None, "", requested_sop_class):
        raise StoreRejectedError(DOES_NOT_MATCH_SOP_CLASS, "the data set is not of the SOP class in the request")


def is_storage_class(sop_class: UID) -> bool:
    """Return whether `sop_class` is a storage class, or may be one because it is private.

    Retired and private classes are accepted because a PACS may abandon a study at the first object it cannot send.
    """
    service_class = uid_to_service_class(sop_class)
    if service_class is ServiceClass:  # unknown to pynetdicom
        return sop_class.is_valid and (sop_class.is_private or sop_class.startswith(_STORAGE_UID_PREFIX))
    return service_class is StorageServiceClass
