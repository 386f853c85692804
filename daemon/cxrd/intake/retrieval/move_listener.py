"""Receives the C-STORE sub-operations of a C-MOVE or a C-GET. They never reach the daemon's spool or database."""

from typing import cast

from pynetdicom.association import Association
from pynetdicom.events import Event

from cxrd.config import AllowedSender, Config, DicomArchive, ListenerConfig
from cxrd.intake.dicom.dataset_sink import DatasetSink
from cxrd.intake.dicom.listener import StorageListener
from cxrd.intake.retrieval.archive import ObjectReceiver
from cxrd.intake.store_request import CANNOT_UNDERSTAND
from cxrd.net.pynetdicom_patches import get_dataset_file
from cxrd.storage.spool import PartialFile
from cxrd_models.errors import SetupError

OWN_LISTENER_HINT = "give the archive an [archives.listener] with another `ae_title` and `port`, and register it there"


class MoveListener(StorageListener):
    def __init__(self, config: ListenerConfig, table: str, receiver: ObjectReceiver) -> None:
        self._receiver = receiver
        super().__init__(config, table)

    def _create_partial_file(self) -> PartialFile:
        return self._receiver.create_partial_file()

    def _on_store(self, event: Event) -> int:
        return receive_store_request(event, self._receiver)

    def _close_session(self, association: Association) -> None:
        """Do nothing, because the C-MOVE response ends a transfer."""


def start_move_listener(
    config: Config, archive: DicomArchive, archive_address: str, receiver: ObjectReceiver
) -> MoveListener:
    """Start the archive's listener, or else one at the daemon's address. Raises SetupError if the daemon is running."""
    settings = archive.listener or config.listener
    if settings.senders and not archive.listener:  # the daemon's senders may be only modalities
        archive_sender = AllowedSender.model_validate({"address": archive_address})
        settings = settings.model_copy(update={"senders": (*settings.senders, archive_sender)})
    # If the queries are encrypted, so are the images.
    settings = settings.model_copy(update={"tls": settings.tls or archive.tls})
    if settings.port == 0:
        raise SetupError(f"C-MOVE needs a fixed `port` in [listener]; set one, or {OWN_LISTENER_HINT}")
    try:
        listener = MoveListener(settings, "[archives.listener]" if archive.listener else "[listener]", receiver)
    except SetupError as error:
        if archive.listener:
            raise
        raise SetupError(f"{error}. To use C-MOVE while the daemon is running, {OWN_LISTENER_HINT}") from None
    listener.start()
    return listener


def receive_store_request(event: Event, receiver: ObjectReceiver) -> int:
    sink = cast(DatasetSink | None, get_dataset_file(event))
    if sink is None:
        return CANNOT_UNDERSTAND
    try:
        return receiver.receive_object(sink.partial_file)
    finally:
        sink.close()
