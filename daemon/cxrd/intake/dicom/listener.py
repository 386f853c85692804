"""A Verification and Storage SCP, without the decision of what to do with an object."""

import logging
import re
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import cast

from pydicom.uid import UID
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_ASSOCIATE, SOPClassCommonExtendedNegotiation
from pynetdicom.presentation import PresentationContext, build_context
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from cxrd.config import ListenerConfig
from cxrd.intake.dicom.association import AssociationServer, ConnectionHandler, format_peer
from cxrd.intake.store_request import is_storage_class
from cxrd.net.connection_limiter import ConnectionLimiter
from cxrd.net.pynetdicom_patches import (
    create_application_entity,
    patch_dataset_files,
    shutdown_server,
)
from cxrd.net.sockets import make_listen_error, shutdown_socket
from cxrd.net.tls import create_server_context
from cxrd.storage.spool import PartialFile
from cxrd_models.films import list_transfer_syntaxes

_log = logging.getLogger(__name__)


class StorageListener(ABC):
    """Binds its port on construction, and accepts associations after `start`. `table` is the name of `config`."""

    def __init__(self, config: ListenerConfig, table: str = "[listener]") -> None:
        self._config = config
        self._transfer_syntaxes: list[str | UID] = list(list_transfer_syntaxes())
        self._thread: threading.Thread | None = None
        tls_context = create_server_context(config)
        patch_dataset_files()
        entity = create_application_entity(config.ae_title, config.idle_timeout_s)
        # pynetdicom would also count unauthorised peers, so ConnectionLimiter enforces the limit.
        entity.maximum_associations = sys.maxsize
        entity.maximum_pdu_size = config.max_pdu_bytes
        try:
            server = entity.make_server(
                (config.host, config.port),
                contexts=[build_context(Verification)],  # pynetdicom requires at least one
                evt_handlers=[
                    (evt.EVT_SOP_COMMON, _route_to_storage_service),
                    (evt.EVT_ACCEPTED, _log_refused_contexts),
                    (evt.EVT_C_STORE, self._on_store),
                ],
                server_class=AssociationServer,
                request_handler=ConnectionHandler,
            )
        except OSError as error:
            raise make_listen_error(config.host, config.port, table, error) from None
        self._server = cast(AssociationServer, server)
        self._server.config = config
        self._server.create_partial_file = self._create_partial_file
        self._server.close_session = self._close_session
        self._server.tls_context = tls_context
        self._server.select_contexts = self._select_contexts
        self._server.limiter = ConnectionLimiter(config.max_associations, config.request_timeout_s)

    @property
    def address(self) -> str:
        return f"{self._config.host}:{self._server.server_address[1]}"

    def start(self, on_iteration: Callable[[], None] = lambda: None) -> None:
        """Start the accept loop. It calls `on_iteration` after each connection, and at least twice a second."""
        self._server.on_iteration = on_iteration
        self._thread = threading.Thread(target=self._server.serve_forever, name="listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread is None:
            self._server.server_close()
        else:
            shutdown_socket(self._server.socket)  # wakes the accept loop before its poll interval ends
            shutdown_server(self._server)

    @abstractmethod
    def _create_partial_file(self) -> PartialFile:
        """Return the file for the next data set."""

    @abstractmethod
    def _on_store(self, event: Event) -> int:
        """Handle a C-STORE request whose data set has arrived, and return its status."""

    @abstractmethod
    def _close_session(self, association: Association) -> None:
        """Handle the end of `association`. It can be called twice for one association."""

    def _select_contexts(self, request: A_ASSOCIATE) -> list[PresentationContext]:
        """Return a context for each proposed SOP class that is Verification or a storage class."""
        proposed_classes = {context.abstract_syntax for context in request.presentation_context_definition_list}
        return [
            build_context(sop_class, self._transfer_syntaxes)
            for sop_class in proposed_classes
            if sop_class and (sop_class == Verification or is_storage_class(sop_class))
        ]


def _route_to_storage_service(event: Event) -> dict[UID, SOPClassCommonExtendedNegotiation]:
    """Assign every supported class to the storage service. pynetdicom would abort on a class that it does not know."""
    negotiations = {}
    for context in event.assoc.acceptor.supported_contexts:
        sop_class = context.abstract_syntax
        if sop_class and sop_class != Verification:
            negotiation = SOPClassCommonExtendedNegotiation()
            negotiation.sop_class_uid = sop_class
            negotiation.service_class_uid = UID(StorageServiceClass.uid)
            negotiations[sop_class] = negotiation
    return negotiations


def _log_refused_contexts(event: Event) -> None:
    """Log the SOP classes with no accepted context. Refusing one of a class's several contexts is routine."""
    accepted_classes = {context.abstract_syntax for context in event.assoc.accepted_contexts}
    proposed_by_id = {context.context_id: context for context in event.assoc.requestor.requested_contexts}
    descriptions = []
    for context in event.assoc.rejected_contexts:
        if context.abstract_syntax and context.abstract_syntax not in accepted_classes:
            syntaxes = " or ".join(map(_format_uid, proposed_by_id[context.context_id].transfer_syntax))
            descriptions.append(f"{_format_uid(context.abstract_syntax)} in {syntaxes}")
    if descriptions:
        _log.warning("refused from %s: %s", format_peer(event.assoc), "; ".join(descriptions))


def _format_uid(uid: UID) -> str:
    """Return a name for `uid` that is safe to log. A peer can send any text as a UID."""
    return uid.name if re.fullmatch(r"[0-9.]+", uid) else "a malformed UID"
