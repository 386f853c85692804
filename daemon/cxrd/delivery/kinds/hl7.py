"""`kind = "hl7"`: delivery of an ORU^R01 over MLLP."""

import socket
import ssl
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress

from cxrd.config import Config, Hl7Destination
from cxrd.delivery.transport import (
    DeliveryAction,
    DeliveryResult,
    DestinationUnavailableError,
    Transport,
    describe_connection_error,
)
from cxrd.hl7.errors import MessageError
from cxrd.hl7.escaping import STANDARD_DELIMITERS
from cxrd.hl7.message import Segment, parse_header, parse_segments
from cxrd.hl7.mllp import MllpConnection
from cxrd.hl7.tables import get_codec
from cxrd.identifiers import is_absent
from cxrd.net.tls import create_client_context, explain_tls_error
from cxrd.storage.database.studies import StoredReport
from cxrd.system.checks import CheckResult, CheckStatus
from cxrd.system.logs import format_error

_MAX_ACK_BYTES = 1 << 20
# Error conditions of HL7 table 0357: the receiver's own errors are transient, and errors in the message are permanent.
_TRANSIENT_CONDITIONS = ("206", "207")
_PERMANENT_CONDITIONS = ("100", "101", "102", "103", "104", "200", "201", "202", "203", "204", "205")


class Hl7Transport(Transport[Hl7Destination]):
    """Opens a connection for each message, because many receivers close the connection after one."""

    def __init__(self, destination: Hl7Destination, own_ae_title: str) -> None:
        super().__init__(destination, own_ae_title)
        self._tls_context = create_client_context(destination)

    def send_reports(self, reports: Sequence[StoredReport]) -> Generator[DeliveryResult, None, None]:
        for report in reports:
            try:
                # An ORU's control ID is stored in place of a SOP Instance UID.
                result = self._send_message(self._encode_message(report.data), control_id=report.sop_instance_uid)
            except MessageError as error:
                result = DeliveryResult(DeliveryAction.DEAD_LETTER, f"not sent: {error}")
            yield result

    def check_connection(self, config: Config) -> Iterator[CheckResult]:
        """Connect and disconnect. HL7 has no message that is harmless to every receiver, so none is sent."""
        self._open_connection().close()
        tls_clause = " with TLS" if self._tls_context else ""
        detail = f"{self._destination.address} accepts a connection{tls_clause}; no message was sent"
        yield CheckResult(CheckStatus.OK, detail)

    def _open_connection(self) -> socket.socket:
        destination = self._destination
        try:
            connection = socket.create_connection((destination.host, destination.port), destination.timeout_s)
        except (OSError, UnicodeError) as error:
            cause = describe_connection_error(error, destination.timeout_s)
            raise DestinationUnavailableError(f"{destination.address} does not answer: {cause}") from None
        if self._tls_context is None:
            return connection
        try:
            return self._tls_context.wrap_socket(connection, server_hostname=destination.server_name)
        except OSError as error:
            raise self._make_tls_error(error) from None

    def _make_tls_error(self, error: OSError) -> DestinationUnavailableError:
        return DestinationUnavailableError(f"TLS with {self._destination.address} failed: {explain_tls_error(error)}")

    def _encode_message(self, stored_message: bytes) -> bytes:
        """Complete the MSH of a stored ORU, and encode it in the destination's character set. Raises MessageError."""
        destination = self._destination
        msh, pid, *_ = parse_segments(stored_message, parse_header(stored_message), "UNICODE UTF-8")
        if is_absent(pid.get_value(3)):  # the receiver would match by name, or merge all patients that have no ID
            raise MessageError("the film has no patient ID; correct it at the modality and send it again")
        body = stored_message.partition(b"\r")[2]
        try:
            body_text, character_set = body.decode(), destination.character_set
        except UnicodeDecodeError:  # the film's identity is in an undeclared character set, and keeps its bytes
            body_text, character_set = body.decode("latin-1"), None
        msh_fields = {
            3: _format_designator(destination.sending_application)
            or STANDARD_DELIMITERS.escape_text(self._own_ae_title),
            4: _format_designator(destination.sending_facility),
            5: _format_designator(destination.receiving_application),
            6: _format_designator(destination.receiving_facility),
            7: msh.get_raw_field(7),
            9: "ORU^R01" if destination.version == "2.3" else "ORU^R01^ORU_R01",
            10: msh.get_raw_field(10),
            11: destination.processing_id,
            12: destination.version,
            18: character_set if character_set and not body.isascii() else "",
        }
        message = STANDARD_DELIMITERS.format_segment("MSH", msh_fields) + body_text
        try:
            return message.encode(str(get_codec(character_set or "8859/1")))
        except UnicodeEncodeError:
            reason = f"the message cannot be encoded in {destination.character_set}; change `character_set`"
            raise MessageError(reason) from None

    def _send_message(self, message: bytes, control_id: str) -> DeliveryResult:
        """Send `message`, and wait up to `timeout_s` for the ACK that has `control_id`."""
        timeout_s, detail = self._destination.timeout_s, "no answer"
        with self._open_connection() as connection:
            try:
                mllp_connection = MllpConnection(connection, _MAX_ACK_BYTES, timeout_s)
                mllp_connection.send_message(message)
                deadline = time.monotonic() + timeout_s
                while frame := mllp_connection.receive_frame(deadline - time.monotonic()):
                    if result := parse_ack(frame.data, control_id):
                        return result
                    detail = "no answer to this message; check that its ACK has cxrd's MSH-10 in MSA-2"
            except TimeoutError:
                detail = "no answer"
            except ssl.SSLError as error:  # in TLS 1.3 the server verifies cxrd's certificate after the handshake
                raise self._make_tls_error(error) from None
            except OSError as error:
                detail = f"no answer: {format_error(error)}"
        return DeliveryResult(DeliveryAction.RETRY, detail)


def _format_designator(setting: str) -> str:
    """Escape a configured application or facility name, in which `^` separates components."""
    return STANDARD_DELIMITERS.join_components(*setting.split("^"))


def parse_ack(data: bytes, control_id: str) -> DeliveryResult | None:
    """Return the result if `data` acknowledges `control_id`. Only codes are read: text may contain patient data."""
    ascii_data = data.decode("ascii", "ignore").encode()
    with suppress(MessageError):
        segments = parse_segments(ascii_data, parse_header(ascii_data), "ASCII")
        for segment in segments:
            if segment.name == "MSA" and segment.get_value(2) == control_id:
                return _classify_ack(segment.get_value(1), _find_error_condition(segment, segments))
    return None


def _find_error_condition(msa: Segment, segments: Sequence[Segment]) -> str | None:
    """Return the first known error condition. Depending on the version, it is in ERR-3, ERR-1.4 or MSA-6."""
    candidates = []
    for segment in segments:
        if segment.name == "ERR":
            candidates += [segment.get_value(3), segment.get_value(1, 4)]
    candidates.append(msa.get_value(6))
    return next((code for code in candidates if code in _TRANSIENT_CONDITIONS + _PERMANENT_CONDITIONS), None)


def _classify_ack(ack_code: str, condition: str | None) -> DeliveryResult:
    """Map MSA-1 and the error condition to a result.

    Receivers use AE and AR for both transient and permanent errors. Without a condition, retries are therefore limited,
    so that one message cannot block the outbox.
    """
    if ack_code in ("AA", "CA"):
        return DeliveryResult(DeliveryAction.ACCEPT, ack_code)
    if ack_code == "CR" or condition in _PERMANENT_CONDITIONS:
        action = DeliveryAction.DEAD_LETTER
    elif ack_code in ("AR", "CE") and condition in _TRANSIENT_CONDITIONS:
        action = DeliveryAction.RETRY
    else:
        action = DeliveryAction.RETRY_LIMITED
    detail = ack_code if ack_code in ("AE", "AR", "CE", "CR") else "an unknown acknowledgement code"
    return DeliveryResult(action, f"{detail} with error {condition}" if condition else detail)


CONFIG_MODEL = Hl7Destination
TRANSPORT_CLASS = Hl7Transport
