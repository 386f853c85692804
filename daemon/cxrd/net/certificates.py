"""Loads and checks the PEM files of a TLS configuration. The protocol settings follow BCP 195 (PS3.15 B.12)."""

import math
import ssl
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from cxrd.config import TlsConfig
from cxrd.config.dicomweb import DicomWebTlsConfig
from cxrd.config.http import HttpTlsConfig
from cxrd_models.errors import SetupError

TlsFiles = TlsConfig | HttpTlsConfig | DicomWebTlsConfig

RENEWAL_DAYS = 30  # an earlier expiry causes a warning
SERVER_NAME_HINT = "set `server_name` to a name in the certificate"

_SECONDS_PER_DAY = 86400
# For TLS 1.2: forward secrecy and authenticated encryption. Level 2 rejects RSA under 2048 bits, and SHA-1.
_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20:@SECLEVEL=2"
_MAX_HANDSHAKE_ROUND_TRIPS = 3

# By OpenSSL's X509_V_ERR code.
_VERIFICATION_HINTS = {
    (2, 18, 19, 20, 21): "add it or its issuer to `trusted`",
    (9, 10): "renew it, or set this machine's clock",
    (26,): "a listener's certificate must allow serverAuth, and a sender's clientAuth",
}
_HOSTNAME_MISMATCH_CODES = (62, 64)
_DEFAULT_HINT = "have a new certificate issued"


def load_context(files: TlsFiles, trusted: Path | None, *, server: bool) -> ssl.SSLContext:
    """Return a context with the certificate and key of `files`, which trusts only the certificates in `trusted`.

    The system's certificate authorities are not trusted. If `trusted` is None, the peer is not verified.
    """

    def reject_passphrase() -> NoReturn:  # OpenSSL would prompt on the terminal
        raise SetupError(f"the key {files.key} has a passphrase; write it without one, with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_COMPRESSION | ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.set_ciphers(_CIPHERS)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED if trusted else ssl.CERT_NONE
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a device or an intermediate can be trusted without its root
    try:
        if files.certificate:
            context.load_cert_chain(files.certificate, files.key, reject_passphrase)
    except ssl.SSLError as error:
        raise SetupError(_format_load_error(files, error.reason or "")) from None
    try:
        if trusted:
            context.load_verify_locations(trusted)
    except ssl.SSLError:
        raise SetupError(f"{trusted} is corrupt; copy it again") from None
    return context


def get_days_until_expiry(certificate: Any) -> float:
    """Return the remaining validity of `certificate`, a dictionary as `SSLSocket.getpeercert` returns it."""
    return (ssl.cert_time_to_seconds(certificate["notAfter"]) - time.time()) / _SECONDS_PER_DAY


def get_expiry_days_by_path(files: TlsFiles, *, server: bool) -> dict[Path, float]:
    """Return the days until `certificate` expires, and until the last certificate in `trusted` does.

    Raises SetupError if a file is unusable.
    """
    _check_files(files)
    context = load_context(files, files.trusted, server=server)
    days_by_path = {}
    if files.trusted:
        days_by_path[files.trusted] = _get_trusted_expiry_days(context)
        if days_by_path[files.trusted] < 0:
            raise SetupError(
                f"every certificate in {files.trusted} has expired; add a current one, or set this machine's clock"
            )
    if files.certificate:
        days_by_path[files.certificate] = get_days_until_expiry(_verify_in_memory(files, server=server))
    return days_by_path


def format_verification_error(error: ssl.SSLCertVerificationError, hostname_hint: str = SERVER_NAME_HINT) -> str:
    """Return OpenSSL's message in parentheses, followed by a hint: `hostname_hint` if the host name does not match."""
    hints = {**_VERIFICATION_HINTS, _HOSTNAME_MISMATCH_CODES: hostname_hint}
    hint = next((hint for codes, hint in hints.items() if error.verify_code in codes), _DEFAULT_HINT)
    return f"({error.verify_message.rstrip('.')}); {hint}"


def _get_trusted_expiry_days(context: ssl.SSLContext) -> float:
    """Return the days until the last trusted certificate expires, or infinity if that is unknown.

    `ssl` lists only CA certificates. An expired certificate is harmless while another is valid.
    """
    authorities = context.get_ca_certs()
    if not authorities or len(authorities) != context.cert_store_stats()["x509"]:
        return math.inf
    return max(map(get_days_until_expiry, authorities))


def _check_files(files: TlsFiles) -> None:
    """Raise SetupError if a file is unreadable or not PEM, or if every user has access to the key."""
    for config_key, path, pem_label in (
        ("certificate", files.certificate, "CERTIFICATE"),
        ("key", files.key, "PRIVATE KEY"),
        ("trusted", files.trusted, "CERTIFICATE"),
    ):
        if path is None:
            continue
        try:
            content = path.read_bytes()
        except OSError as error:
            raise SetupError(
                f"cannot read {path}: {error.strerror}; correct `{config_key}`, or let cxrd's user read the file"
            ) from None
        if f"{pem_label}-----".encode() not in content:
            raise SetupError(
                f"{path} contains no {pem_label.lower()} in PEM format; "
                f"correct `{config_key}`, or convert DER or PKCS #12 with openssl"
            )
    if files.key and files.key.stat().st_mode & stat.S_IRWXO:
        raise SetupError(f"the key {files.key} is accessible to every user; run `chmod o= {files.key}`")


def _format_load_error(files: TlsFiles, openssl_reason: str) -> str:
    if openssl_reason.endswith(("MISMATCH", "NO_CERTIFICATE_ASSIGNED")):
        return f"{files.key} is not the key of the first certificate in {files.certificate}; use a matching pair"
    if openssl_reason.endswith(("TOO_SMALL", "TOO_WEAK")):
        return f"{files.certificate} is too weak; have one issued with SHA-256, and P-256 or RSA of 2048 bits or more"
    return f"{files.certificate} or {files.key} is corrupt; copy both again"


def _verify_in_memory(files: TlsFiles, *, server: bool) -> Any:
    """Run a handshake with an in-memory peer that trusts `files.certificate`, and return the parsed certificate.

    Raises SetupError for any defect that would make a real peer reject the certificate.
    """
    outgoing, incoming = ssl.MemoryBIO(), ssl.MemoryBIO()
    local_context = load_context(files, None, server=server)
    peer_context = load_context(files, files.certificate, server=not server)
    local_endpoint = local_context.wrap_bio(incoming, outgoing, server_side=server)
    peer_endpoint = peer_context.wrap_bio(outgoing, incoming, server_side=not server)
    try:
        for _ in range(_MAX_HANDSHAKE_ROUND_TRIPS):
            for endpoint in (local_endpoint, peer_endpoint):
                with suppress(ssl.SSLWantReadError):
                    endpoint.do_handshake()
    except ssl.SSLCertVerificationError as error:
        raise SetupError(f"peers would refuse {files.certificate} {format_verification_error(error)}") from None
    except ssl.SSLError as error:
        raise SetupError(f"{files.certificate} is unusable for TLS ({error.reason}); {_DEFAULT_HINT}") from None
    return peer_endpoint.getpeercert()
