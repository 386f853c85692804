"""Requests an association with a destination or an archive, and diagnoses why a request failed."""

import ssl
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.pdu import A_ASSOCIATE_RJ
from pynetdicom.presentation import PresentationContext, build_context

from cxrd.config import DicomEndpoint
from cxrd.delivery.transport import DestinationUnavailableError, describe_connection_error
from cxrd.net.pynetdicom_patches import DulAdapter, create_application_entity, disable_scp_reactor, get_connection
from cxrd.net.sockets import configure_socket
from cxrd.net.tls import SocketCapture, TlsSocket, explain_tls_error

_TRANSFER_SYNTAXES = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)
# Keyed by the source and reason of an A-ASSOCIATE-RJ (PS3.8 9.3.4).
_REJECTION_MESSAGES = {
    (1, 3): "Calling AE title not recognised; register {calling_ae_title} and this machine's address there",
    (1, 7): "Called AE title not recognised; correct `ae_title`",
    (3, 1): "Temporary congestion; if this persists, check its load",
    (3, 2): "Local limit exceeded; if this persists, raise its association limit",
}
_DEFAULT_REJECTION_MESSAGE = (
    "source {source}, reason {reason}; check `ae_title`, and that {calling_ae_title} is registered there"
)


@contextmanager
def open_association(
    calling_ae_title: str,
    destination: DicomEndpoint,
    tls_context: ssl.SSLContext | None,
    sop_classes: Collection[str],
) -> Iterator[Association]:
    """Yield an association that proposes `sop_classes`, and release it on exit. Raises DestinationUnavailableError.

    If the peer accepts none of `sop_classes`, the yielded association has already ended.
    """
    # One presentation context per transfer syntax. Given both in one context, a PACS could choose Implicit VR.
    contexts = [build_context(sop_class, syntax) for sop_class in sorted(sop_classes) for syntax in _TRANSFER_SYNTAXES]
    with closing(AssociationRequestor(calling_ae_title, destination, tls_context)) as requestor:
        association = requestor.request_association(contexts)
        try:
            yield association
        finally:
            association.release()


def format_endpoint(destination: DicomEndpoint) -> str:
    return f"{destination.ae_title} at {destination.host}:{destination.port}"


class AssociationRequestor:
    """Makes one association request, and records the causes of failure that pynetdicom only logs."""

    def __init__(
        self,
        calling_ae_title: str,
        destination: DicomEndpoint,
        tls_context: ssl.SSLContext | None,
        create_adapter: Callable[[Association], DulAdapter] = DulAdapter,
    ) -> None:
        self._create_adapter = create_adapter
        self._calling_ae_title = calling_ae_title
        self._destination = destination
        self._endpoint = format_endpoint(destination)
        self._socket_capture = SocketCapture(tls_context)
        self._dul_adapter: DulAdapter | None = None
        self._connected_at = 0.0
        self._rejection: A_ASSOCIATE_RJ | None = None

    def request_association(self, contexts: list[PresentationContext], **options: Any) -> Association:
        """Raises DestinationUnavailableError. `options` go to pynetdicom's `associate`."""
        destination = self._destination
        try:
            association = create_application_entity(self._calling_ae_title, destination.timeout_s).associate(
                destination.host,
                destination.port,
                contexts,
                destination.ae_title,
                tls_args=(cast(ssl.SSLContext, self._socket_capture), destination.server_name),
                evt_handlers=[(evt.EVT_CONN_OPEN, self._on_connect), (evt.EVT_PDU_RECV, self._on_pdu)],
                **options,
            )
        except (OSError, UnicodeError) as error:
            raise DestinationUnavailableError(self._describe_connect_error(error)) from None
        if not association.is_established and not association.rejected_contexts:
            raise DestinationUnavailableError(self._describe_failure())
        return association

    def close(self) -> None:
        if self._dul_adapter:
            self._dul_adapter.close()
        if self._socket_capture.connection:  # pynetdicom does not close a socket that the peer has reset
            self._socket_capture.connection.close()

    def _on_connect(self, event: evt.Event) -> None:
        configure_socket(get_connection(event.assoc), self._destination.timeout_s)
        self._dul_adapter = self._create_adapter(event.assoc)
        self._connected_at = time.monotonic()
        disable_scp_reactor(event.assoc)

    def _on_pdu(self, event: evt.Event) -> None:
        """Record a rejection. `is_rejected` misses one that arrives before pynetdicom has checked the connection."""
        if isinstance(event.pdu, A_ASSOCIATE_RJ):
            self._rejection = event.pdu

    def _describe_failure(self) -> str:
        connection, timeout_s = self._socket_capture.connection, self._destination.timeout_s
        if self._rejection:
            return f"{self._endpoint} rejected the association: {self._describe_rejection(self._rejection)}"
        if connection and connection.connect_error:
            return self._describe_connect_error(connection.connect_error)
        if isinstance(connection, TlsSocket):
            cause = connection.handshake_error or self._describe_post_handshake_failure()
            return f"TLS with {self._endpoint} failed: {cause}"
        if time.monotonic() - self._connected_at >= timeout_s:
            return (
                f"{self._endpoint} does not answer: it accepted the connection but sent nothing for {timeout_s:g} s; "
                "check that `port` is its DICOM port and that it is responsive, or raise `timeout_s`"
            )
        return (
            f"{self._endpoint} does not answer: it accepted the connection and then closed it; "
            "check that `port` is its DICOM port, that it allows this machine's address, and whether it needs TLS"
        )

    def _describe_rejection(self, rejection: A_ASSOCIATE_RJ) -> str:
        source, reason = cast(tuple[int, int], (rejection.source, rejection.reason_diagnostic))
        template = _REJECTION_MESSAGES.get((source, reason), _DEFAULT_REJECTION_MESSAGE)
        return template.format(calling_ae_title=self._calling_ae_title, source=source, reason=reason)

    def _describe_post_handshake_failure(self) -> str:
        """In TLS 1.3 the server verifies the client's certificate after the handshake, and its alert can be lost."""
        if self._dul_adapter and isinstance(self._dul_adapter.read_error, ssl.SSLError):
            return explain_tls_error(self._dul_adapter.read_error)
        return "it sent no response after the handshake; check that it trusts cxrd's certificate"

    def _describe_connect_error(self, error: OSError | UnicodeError) -> str:
        return f"{self._endpoint} does not answer: {describe_connection_error(error, self._destination.timeout_s)}"
