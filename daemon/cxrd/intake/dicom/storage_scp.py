"""The daemon's Verification and Storage SCP."""

import logging
from functools import partial
from typing import cast

from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_ASSOCIATE

from cxrd.config import ListenerConfig
from cxrd.implementation import RETRIEVAL_MESSAGE_ID
from cxrd.intake.dicom.dataset_sink import DatasetSink
from cxrd.intake.dicom.listener import StorageListener
from cxrd.intake.ingest import SpoolingIngestor
from cxrd.intake.store_request import NOT_AUTHORISED, check_sop_class, store_instance
from cxrd.net.pynetdicom_patches import get_dataset_file
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.spool import PartialFile

_log = logging.getLogger(__name__)


class StorageScp(StorageListener):
    """Stores each object in the spool and the database."""

    def __init__(self, config: ListenerConfig, ingestor: SpoolingIngestor) -> None:
        self._ingestor = ingestor
        super().__init__(config)

    def _create_partial_file(self) -> PartialFile:
        return self._ingestor.spool.create_partial_file()

    def _close_session(self, association: Association) -> None:
        self._ingestor.completion_tracker.close_session(association)

    def _on_store(self, event: Event) -> int:
        request = cast(A_ASSOCIATE, event.assoc.requestor.primitive)
        sender = Sender(request.calling_ae_title, event.assoc.requestor.address, high_priority=True)
        store_request = cast(C_STORE, event.request)
        move_originator = store_request.MoveOriginatorApplicationEntityTitle, store_request.MoveOriginatorMessageID
        if move_originator == (self._config.ae_title, RETRIEVAL_MESSAGE_ID):
            _log.warning("answered %04X to %s: the object was requested by `cxrd retrieve`", NOT_AUTHORISED, sender)
            return NOT_AUTHORISED
        sink = cast(DatasetSink | None, get_dataset_file(event))
        partial_file, digest = (sink.partial_file, sink.digest) if sink else (None, None)
        check_header = partial(check_sop_class, requested_sop_class=event.request.AffectedSOPClassUID)
        return store_instance(self._ingestor, partial_file, sender, event.assoc, check_header, digest)
