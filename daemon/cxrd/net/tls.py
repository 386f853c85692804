"""TLS contexts and sockets for the listeners and the transports. Only HTTP allows a client without a certificate."""

import logging
import socket
import ssl
from contextlib import suppress
from typing import Any, cast

from cxrd.config import DicomWebEndpoint, Hl7Config, HttpConfig, ListenerConfig, RemoteEndpoint
from cxrd.config.http import is_loopback
from cxrd.net.certificates import (
    RENEWAL_DAYS,
    SERVER_NAME_HINT,
    TlsFiles,
    format_verification_error,
    get_expiry_days_by_path,
    load_context,
)
from cxrd.system.logs import format_error
from cxrd_models.errors import SetupError

_log = logging.getLogger(__name__)

# By substring of OpenSSL's reason. The first match applies.
_HANDSHAKE_ERROR_MESSAGES = {
    ("DID_NOT_RETURN_A_CERTIFICATE",): "the peer sent no certificate; give it one that `trusted` covers",
    ("WRONG_VERSION_NUMBER", "HTTP_REQUEST"): "the peer does not speak TLS; enable TLS on the peer, or check the port",
    ("UNSUPPORTED_PROTOCOL", "PROTOCOL_VERSION"): "the peer offers neither TLS 1.2 nor 1.3; enable one on the peer",
    ("NO_SHARED_CIPHER",): "the peer offers no cipher suite of BCP 195; enable ECDHE with AES-GCM on the peer",
    ("HANDSHAKE_FAILURE",): (
        "the peer refused the handshake; it must allow ECDHE with AES-GCM, and trust cxrd's certificate"
    ),
    ("UNKNOWN_CA", "CERTIFICATE", "ACCESS_DENIED"): (
        "the peer refused cxrd's certificate; check that it is valid and that the peer trusts it"
    ),
}


class _ErrorRecordingSocket(socket.socket):
    """Stores the error of a failed `connect`, which pynetdicom only logs."""

    connect_error: OSError | None = None

    def connect(self, address: Any) -> None:
        try:
            super().connect(address)
        except OSError as error:
            self.connect_error = error
            raise


class TlsSocket(ssl.SSLSocket, _ErrorRecordingSocket):
    """Also stores the explanation of a failed handshake, and sends close_notify on shutdown."""

    handshake_error = ""

    def do_handshake(self, block: bool = False) -> None:
        try:
            super().do_handshake(block)
        except OSError as error:
            self.handshake_error = explain_tls_error(error)
            raise

    def read_available(self, size: int) -> bytes | None:
        """Read without blocking. Return None if only a partial record or a TLS message, such as a ticket, arrived."""
        timeout_s = self.gettimeout()
        self.setblocking(False)
        try:
            return self.recv(size)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return None
        finally:
            self.settimeout(timeout_s)

    def shutdown(self, how: int) -> None:
        """Send close_notify and shut down. Threads other than the reader and writer must use `shutdown_socket`."""
        with suppress(OSError, ValueError):
            self.setblocking(False)
            self.unwrap()
        super().shutdown(how)

    def get_peer_names(self) -> frozenset[str]:
        """Return the DNS names in the peer's certificate or, if it has none, its common names, in lower case."""
        certificate = cast(dict[str, Any], self.getpeercert())
        dns_names = [name for name_type, name in certificate.get("subjectAltName", ()) if name_type == "DNS"]
        common_names = [name for rdn in certificate["subject"] for name_type, name in rdn if name_type == "commonName"]
        return frozenset(map(str.lower, dns_names or common_names))


class SocketCapture:
    """Replaces the context in pynetdicom's `tls_args`, with or without TLS, to keep the socket after an error."""

    def __init__(self, context: ssl.SSLContext | None) -> None:
        self._context = context
        self.connection: _ErrorRecordingSocket | None = None

    def wrap_socket(self, plain_socket: socket.socket, **options: Any) -> socket.socket:
        if self._context:
            self.connection = cast(TlsSocket, self._context.wrap_socket(plain_socket, **options))
        else:
            self.connection = _ErrorRecordingSocket(fileno=plain_socket.detach())
        return self.connection


def create_server_context(listener: ListenerConfig | Hl7Config) -> ssl.SSLContext | None:
    """Return the context of a DICOM or HL7 listener, or None without TLS. Raises SetupError if a file is unusable."""
    protocol, table = ("HL7", "[hl7.tls]") if isinstance(listener, Hl7Config) else ("DICOM", "[listener.tls]")
    if listener.tls is None:
        _warn_if_unencrypted(f"the {protocol} listener", listener.host, table)
        return None
    context = _create_checked_context(listener.tls, table, server=True)
    context.num_tickets = 0
    return context


def create_http_context(http: HttpConfig) -> ssl.SSLContext | None:
    """Return the HTTP listener's context, or None without TLS, which the configuration allows only on loopback.

    Raises SetupError if a file is unusable.
    """
    return _create_checked_context(http.tls, "[http.tls]", server=True) if http.tls else None


def create_client_context(peer: RemoteEndpoint | DicomWebEndpoint, role: str = "destination") -> ssl.SSLContext | None:
    """Return the context for `peer`, or None without TLS. Raises SetupError if a file is unusable.

    `role` is "destination" or "archive", for messages.
    """
    endpoint = f"{role} {peer.name}"
    if peer.tls is None:
        _warn_if_unencrypted(endpoint, peer.host, f"[{role}s.tls]")
        return None
    context = _create_checked_context(peer.tls, endpoint, server=False)
    context.check_hostname = True
    try:
        context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname=peer.server_name)
    except (ValueError, TypeError, ssl.SSLError):
        raise SetupError(f"{endpoint}: {peer.server_name!r} is not a host name; correct `server_name`") from None
    return context


def explain_tls_error(error: OSError, *, hostname_hint: str = SERVER_NAME_HINT) -> str:
    """Return the cause of a failed handshake and a hint for the operator: `hostname_hint` for a wrong host name."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is refused {format_verification_error(error, hostname_hint)}"
    openssl_reason = getattr(error, "reason", None) or ""
    for substrings, message in _HANDSHAKE_ERROR_MESSAGES.items():
        if any(substring in openssl_reason for substring in substrings):
            return message
    if isinstance(error, ssl.SSLEOFError | ConnectionError | TimeoutError):
        return (
            "the peer did not finish the handshake; check that it uses TLS on this port, and trusts cxrd's certificate"
        )
    return format_error(error)


def _warn_if_unencrypted(endpoint: str, host: str, table: str) -> None:
    if not is_loopback(host):
        _log.warning("%s has no %s, so its traffic crosses the network unencrypted", endpoint, table)


def _create_checked_context(files: TlsFiles, endpoint: str, *, server: bool) -> ssl.SSLContext:
    """Check `files`, warn about certificates that expire soon, and return a context that creates TlsSockets."""
    try:
        for path, days in get_expiry_days_by_path(files, server=server).items():
            if days < RENEWAL_DAYS:
                _log.warning("%s: %s expires in %.0f days; renew it and restart cxrd", endpoint, path, days)
        context = load_context(files, files.trusted, server=server)
    except SetupError as error:
        raise SetupError(f"{endpoint}: {error}") from None
    context.sslsocket_class = TlsSocket
    return context
