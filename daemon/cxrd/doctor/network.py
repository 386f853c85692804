"""Checks the DICOM, HL7 and HTTP listeners."""

import errno
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from importlib import import_module

from cxrd.config import Config, DicomDestination, Hl7Config, HttpConfig, ListenerConfig
from cxrd.delivery.dicom.verification_scu import send_echo
from cxrd.delivery.transport import DestinationUnavailableError
from cxrd.doctor.certificates import check_certificates
from cxrd.doctor.filesystem import is_daemon_running
from cxrd.system.checks import CheckResult, CheckStatus
from cxrd_models.errors import SetupError

_PROBE_TIMEOUT_S = 5
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# A running daemon's own port can give either error.
_HINT_BY_BIND_ERRNO: dict[int | None, str] = {
    errno.EADDRINUSE: "stop the program that `ss -ltnp` shows on that port, or change `port`",
    errno.EACCES: "choose a `port` of at least 1024, or grant CAP_NET_BIND_SERVICE",
}
_RESTART_HINT = "let it finish loading, or restart it"


def check_dicom_listener(config: Config) -> Iterator[CheckResult]:
    yield _check_port(config, config.listener, partial(_probe_dicom_listener, config.listener))


def check_dicom_listener_tls(config: Config) -> Iterator[CheckResult]:
    return check_certificates(config.listener.tls, config.listener.host, "[listener.tls]", server=True)


def check_hl7_listener(config: Config, hl7_config: Hl7Config) -> Iterator[CheckResult]:
    import_module("cxrd.intake.hl7.server")  # Raises SetupError if the `hl7` extra is missing.
    yield _check_port(config, hl7_config, _describe_hl7_listener)
    yield from check_certificates(hl7_config.tls, hl7_config.host, "[hl7.tls]", server=True)
    if not hl7_config.applications:
        detail = (
            "any application may send findings, final reports and patient merges; "
            "list the RIS, the dictation system and the ADT source in `applications`"
        )
        yield CheckResult(CheckStatus.WARNING, detail)


def check_http_listener(config: Config, http_config: HttpConfig) -> Iterator[CheckResult]:
    import_module("cxrd.web")  # Raises SetupError if the `http` extra is missing.
    yield from check_certificates(http_config.tls, http_config.host, "[http.tls]", server=True)
    yield _check_port(config, http_config, partial(_probe_http_listener, http_config))
    if not http_config.users:
        detail = "the console, study lookup and STOW-RS need a user; append the output of `cxrd user NAME` to the file"
        yield CheckResult(CheckStatus.WARNING, detail)


def _check_port(
    config: Config, listener: ListenerConfig | Hl7Config | HttpConfig, probe_listener: Callable[[str], CheckResult]
) -> CheckResult:
    """Check that the listener's address can be bound.

    If it cannot while a daemon is running, return the result of `probe_listener(address)`. Otherwise raise SetupError.
    """
    address = f"{listener.host}:{listener.port}"
    is_running = is_daemon_running(config)
    try:
        # With SO_REUSEADDR and no `listen`, this socket cannot block a daemon that starts during the check.
        with socket.socket(socket.AF_INET6 if ":" in listener.host else socket.AF_INET) as test_socket:
            test_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            test_socket.bind((listener.host, listener.port))
    except OSError as error:
        if is_running and error.errno in _HINT_BY_BIND_ERRNO:
            return probe_listener(address)
        hint = _HINT_BY_BIND_ERRNO.get(error.errno, "set `host` to an address of this machine")
        raise SetupError(f"cannot listen on {address}: {error.strerror}; {hint}") from None

    if listener.port == 0:
        return CheckResult(CheckStatus.WARNING, "port 0 selects a different port at each start; set a fixed `port`")
    if is_running:
        detail = f"a daemon is running, but not on {address}; restart it to use this configuration"
        return CheckResult(CheckStatus.WARNING, detail)
    if listener.is_loopback:
        return CheckResult(CheckStatus.OK, f"{address} is free, for senders on this machine only")
    return CheckResult(CheckStatus.OK, f"{address} is free")


def _probe_dicom_listener(listener: ListenerConfig, address: str) -> CheckResult:
    host = _LOOPBACK_BY_WILDCARD.get(listener.host, listener.host)
    if listener.tls or not listener.is_sender_allowed(host, listener.ae_title):
        # The daemon would reject the C-ECHO, and log it as an unauthorised connection.
        detail = f"a daemon is running and {address} is in use; no C-ECHO was sent, as only its senders may connect"
        return CheckResult(CheckStatus.OK, detail)
    own_endpoint = DicomDestination(
        name="listener", ae_title=listener.ae_title, host=host, port=listener.port, timeout_s=_PROBE_TIMEOUT_S
    )
    with suppress(DestinationUnavailableError):
        if send_echo(listener.ae_title, own_endpoint, None).status == 0:
            detail = f"the running daemon answers C-ECHO as {listener.ae_title} on {address}"
            return CheckResult(CheckStatus.OK, detail)
    detail = f"a daemon is running, but {address} does not answer C-ECHO; {_RESTART_HINT}"
    return CheckResult(CheckStatus.FAILED, detail)


def _describe_hl7_listener(address: str) -> CheckResult:
    """Report the listener without a probe, because HL7 has no message that is always harmless."""
    return CheckResult(CheckStatus.OK, f"a daemon is running and {address} is in use")


def _probe_http_listener(http_config: HttpConfig, address: str) -> CheckResult:
    if not http_config.is_anonymous_allowed or http_config.tls:
        detail = f"a daemon is running and {address} is in use; no request was sent, because it needs a user or TLS"
        return CheckResult(CheckStatus.OK, detail)
    connection = HTTPConnection(http_config.host, http_config.port, _PROBE_TIMEOUT_S)
    with suppress(OSError, HTTPException), closing(connection):
        connection.request("GET", "/healthz")
        status_code = connection.getresponse().status
        if status_code == 200:
            return CheckResult(CheckStatus.OK, f"the running daemon answers /healthz on {address}")
        if status_code == 503:
            return CheckResult(CheckStatus.FAILED, f"the running daemon is failing; /healthz on {address} says why")
    detail = f"a daemon is running, but {address} does not answer /healthz; {_RESTART_HINT}"
    return CheckResult(CheckStatus.FAILED, detail)
