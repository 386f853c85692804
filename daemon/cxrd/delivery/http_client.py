"""The credentials and the connection errors of a DICOMweb client."""

import base64
import re
import ssl
import stat

from cxrd.config import DicomWebEndpoint
from cxrd.delivery.transport import DestinationUnavailableError
from cxrd.net.tls import explain_tls_error
from cxrd.system.logs import format_error


def read_authorization_header(endpoint: DicomWebEndpoint) -> dict[str, str]:
    """Read the password or token. Call it for each request, so that a token can be renewed without a restart."""
    user, path = endpoint.user, endpoint.password_file or endpoint.token_file
    if path is None:
        return {}
    try:
        secret, mode = path.read_bytes().rstrip(b"\r\n"), path.stat().st_mode
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}; give the daemon's user read permission"
        raise DestinationUnavailableError(message) from None
    if mode & stat.S_IRWXO:
        raise DestinationUnavailableError(f"{path} is accessible to all users; run `chmod o= {path}`")
    secret_name, secret_pattern = ("password", rb"(?!\xef\xbb\xbf)[^\r\n\0]+") if user else ("token", rb"[!-~]+")
    if not re.fullmatch(secret_pattern, secret):
        raise DestinationUnavailableError(
            f"{path} must contain only the {secret_name}, on one line, in UTF-8 without a byte order mark"
        )
    if user:
        return {"Authorization": f"Basic {base64.b64encode(user.encode() + b':' + secret).decode()}"}
    return {"Authorization": f"Bearer {secret.decode()}"}


def describe_http_error(endpoint: DicomWebEndpoint, error: BaseException) -> str:
    """Return the cause of a request that got no HTTP status, and the fix."""
    if isinstance(error, ssl.SSLError):
        cause = explain_tls_error(error, hostname_hint="use one of its host names in `url`")
        return f"TLS with {endpoint.url} failed: {cause}"
    if isinstance(error, TimeoutError):
        return f"{endpoint.url} gave no answer in {endpoint.timeout_s:g} s; check it, or raise `timeout_s`"
    cause = format_error(error) if getattr(error, "strerror", None) else "it sent no valid HTTP response"
    return f"cannot reach {endpoint.url}: {cause}; check `url`, and that the server is running"
