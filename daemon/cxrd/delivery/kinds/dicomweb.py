"""`kind = "dicomweb"`: delivery by STOW-RS. It uses http.client, which follows no redirect and uses no proxy."""

import json
import secrets
import ssl
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cxrd.config import Config, DicomWebDestination
from cxrd.delivery.dicom.storage_scu import classify_status
from cxrd.delivery.http_client import describe_http_error, read_authorization_header
from cxrd.delivery.transport import DeliveryAction, DeliveryResult, DestinationUnavailableError, Transport
from cxrd.net.sockets import shutdown_socket
from cxrd.net.tls import create_client_context
from cxrd.storage.database.studies import StoredReport
from cxrd.system.checks import CheckResult, CheckStatus
from cxrd_models.errors import SetupError

_MAX_RESPONSE_BYTES = 1 << 20
# Tags of the Store Instances Response Module, as keys of DICOM JSON
_FAILED_SOP_SEQUENCE = "00081198"
_OTHER_FAILURES_SEQUENCE = "0008119A"
_REFERENCED_SOP_SEQUENCE = "00081199"
_REFERENCED_SOP_INSTANCE_UID = "00081155"
_FAILURE_REASON = "00081197"
# Failure reasons: Duplicate SOP Instance (PS3.7 C.5.8), and the codes of Azure's DICOM service
_ALREADY_STORED_REASONS = (0x0111, 45070)
_STORE_IN_PROGRESS_REASON = 45071
# HTTP statuses that indicate a configuration error, not a problem with the report
_HINT_BY_STATUSES = {
    range(300, 400): "cxrd follows no redirect, so set `url` to the final URL",
    (401, 403, 407): "check the credentials, and that they are authorised to store",
    (404, 405, 406, 501): "`url` must be the root of a DICOMweb service that supports STOW-RS with JSON responses",
}


class _Response(NamedTuple):
    status: int
    body: bytes


class _StoreOutcome(NamedTuple):
    """The values that a response lists. They are not validated, so they may have any JSON type."""

    stored_uids: list[object]
    failed_uids: list[object]
    failure_reasons: list[object]


class StowRsTransport(Transport[DicomWebDestination]):
    def __init__(self, destination: DicomWebDestination, own_ae_title: str) -> None:
        super().__init__(destination, own_ae_title)
        self._tls_context = create_client_context(destination)
        try:
            read_authorization_header(destination)
        except DestinationUnavailableError as error:
            raise SetupError(f"destination {destination.name}: {error}") from None

    def send_reports(self, reports: Sequence[StoredReport]) -> Generator[DeliveryResult, None, None]:
        with closing(self._create_connection()) as connection:
            for report in reports:
                yield _classify_response(self._post_instances(connection, [report.data]), report.sop_instance_uid)

    def check_connection(self, config: Config) -> Iterator[CheckResult]:
        """Send a STOW-RS request that has no instances."""
        with closing(self._create_connection()) as connection:
            status = self._post_instances(connection, []).status
        url, outcome = self._destination.url, f"answers an empty STOW-RS request with HTTP {status}"
        if status < 300 or status in (400, 409):  # servers differ on whether an empty request is valid
            yield CheckResult(CheckStatus.OK, f"{url} authorises cxrd, and {outcome}")
        else:
            yield CheckResult(CheckStatus.WARNING, f"{url} {outcome}; check its log")

    def _create_connection(self) -> HTTPConnection:
        authority, timeout_s = urlsplit(self._destination.url).netloc, self._destination.timeout_s
        if self._tls_context:
            return HTTPSConnection(authority, timeout=timeout_s, context=self._tls_context)
        return HTTPConnection(authority, timeout=timeout_s)

    def _post_instances(self, connection: HTTPConnection, instances: Sequence[bytes]) -> _Response:
        """Send one multipart request. Raises DestinationUnavailableError for an error that is not the report's."""
        url, boundary = self._destination.url, secrets.token_hex(16).encode()
        parts = [b"--%b\r\nContent-Type: application/dicom\r\n\r\n%b\r\n" % (boundary, data) for data in instances]
        headers = read_authorization_header(self._destination) | {
            "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary.decode()}',
            "Accept": "application/dicom+json",
        }
        try:
            response = self._send_request(connection, b"".join([*parts, b"--%b--\r\n" % boundary]), headers)
        except (OSError, HTTPException) as error:
            raise DestinationUnavailableError(describe_http_error(self._destination, error)) from None
        for statuses, hint in _HINT_BY_STATUSES.items():
            if response.status in statuses:
                raise DestinationUnavailableError(f"{url} answered HTTP {response.status}; {hint}")
        return response

    def _send_request(self, connection: HTTPConnection, body: bytes, headers: dict[str, str]) -> _Response:
        """POST `body` within `timeout_s` in total. A socket timeout restarts at each byte, so a timer enforces it."""
        if connection.sock is None:
            connection.connect()
        deadline = time.monotonic() + self._destination.timeout_s
        timer = threading.Timer(self._destination.timeout_s, shutdown_socket, [connection.sock])
        timer.daemon = True
        timer.start()
        try:
            # The server may respond and close the connection before it has read the whole request.
            with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                connection.request("POST", f"{urlsplit(self._destination.url).path}/studies", body, headers)
            with connection.getresponse() as response:
                response_body = response.read(_MAX_RESPONSE_BYTES)
                if not response.isclosed():  # unread data remains, so the connection cannot be reused
                    connection.close()
                return _Response(response.status, response_body)
        finally:
            timer.cancel()
            if time.monotonic() >= deadline:  # the timer's shutdown appears as an arbitrary error, or as end of data
                raise TimeoutError


def _classify_response(response: _Response, sop_instance_uid: str) -> DeliveryResult:
    """Accept only a response that lists `sop_instance_uid` as stored, now or earlier (PS3.18 10.5.3)."""
    status, detail = response.status, f"HTTP {response.status}"
    outcome = _parse_store_outcome(response.body)
    if outcome.failure_reasons:
        other_reasons = [reason for reason in outcome.failure_reasons if reason not in _ALREADY_STORED_REASONS]
        # The request has one instance, so an item without a UID refers to it.
        if not other_reasons and all(uid in (None, sop_instance_uid) for uid in outcome.failed_uids):
            return DeliveryResult(DeliveryAction.ACCEPT, f"{detail}, already stored")
        reason = (other_reasons or outcome.failure_reasons)[0]
        if not isinstance(reason, int) or not 0 < reason <= 0xFFFF:
            return DeliveryResult(DeliveryAction.RETRY_LIMITED, f"{detail}, failed with no reason")
        action = classify_status(reason).action
        if reason == _STORE_IN_PROGRESS_REASON:
            action = DeliveryAction.RETRY_LIMITED
        elif action is DeliveryAction.ACCEPT:  # a warning that is listed as a failure, or another instance's duplicate
            action = DeliveryAction.DEAD_LETTER
        return DeliveryResult(action, f"{detail}, failure {reason:04X}")
    if status in (200, 202) and sop_instance_uid in outcome.stored_uids:
        return DeliveryResult(DeliveryAction.ACCEPT, detail)
    if status < 300:
        detail += ", but the answer does not list the report as stored"
        return DeliveryResult(DeliveryAction.RETRY_LIMITED, detail)
    is_transient = status in (408, 429) or status >= 500
    return DeliveryResult(DeliveryAction.RETRY if is_transient else DeliveryAction.DEAD_LETTER, detail)


def _parse_store_outcome(body: bytes) -> _StoreOutcome:
    """Parse a DICOM JSON response. A body in any other format lists nothing."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        document = json.loads(body)
        dataset = document[0] if isinstance(document, list) else document
        return _StoreOutcome(
            stored_uids=_list_item_values(dataset, _REFERENCED_SOP_SEQUENCE, _REFERENCED_SOP_INSTANCE_UID),
            failed_uids=_list_item_values(dataset, _FAILED_SOP_SEQUENCE, _REFERENCED_SOP_INSTANCE_UID),
            failure_reasons=[
                *_list_item_values(dataset, _FAILED_SOP_SEQUENCE, _FAILURE_REASON),
                *_list_item_values(dataset, _OTHER_FAILURES_SEQUENCE, _FAILURE_REASON),
            ],
        )
    return _StoreOutcome([], [], [])


def _list_item_values(dataset: Any, sequence_tag: str, tag: str) -> list[object]:
    """Return the first value of `tag`, or None, for each item of a sequence."""
    items = dataset.get(sequence_tag, {}).get("Value", [])
    return [(item.get(tag, {}).get("Value") or [None])[0] for item in items]


CONFIG_MODEL = DicomWebDestination
TRANSPORT_CLASS = StowRsTransport
