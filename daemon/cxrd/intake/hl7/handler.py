"""Validation, storage and acknowledgement of one received HL7 message."""

import errno
import logging
import re
import sqlite3
from collections.abc import Sequence
from contextlib import suppress

from cxrd.config import Hl7Config
from cxrd.hl7.ack import FALLBACK_HEADER, build_ack, select_ack_code
from cxrd.hl7.errors import ErrorCondition, MessageError
from cxrd.hl7.message import Segment, parse_header, parse_segments, select_codec
from cxrd.hl7.mllp import MllpFrame
from cxrd.intake.hl7.adt_parser import PATIENT_EVENTS, PatientChange, get_trigger_event, parse_adt
from cxrd.intake.hl7.order_priority import ORDER_MESSAGE_TYPES, list_order_priorities
from cxrd.intake.hl7.report_parser import ParsedDictation, parse_reports
from cxrd.intake.ingest import SpoolingIngestor
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.spool import FreeSpaceLevel
from cxrd.system.logs import format_error

_log = logging.getLogger(__name__)


class Hl7MessageHandler:
    def __init__(self, config: Hl7Config, ingestor: SpoolingIngestor) -> None:
        self._config = config
        self._ingestor = ingestor
        self._logged_message_types: set[str] = set()
        self._adt_facilities: set[str] = set()  # the first two values of MSH-4

    def handle_frame(self, frame: MllpFrame, sender: Sender) -> bytes | None:
        """Store the content of `frame` durably, then return the acknowledgement, or None if none is due."""
        header, message_error, log_level = FALLBACK_HEADER, None, logging.WARNING
        try:
            header = parse_header(frame.data)
            message_type = header.get_value(9)
            if message_type == "ACK":  # acknowledging an ACK could start an infinite exchange
                return None
            if message_type == "ADT" and len(self._adt_facilities) < 2:
                self._adt_facilities.add(header.get_raw_field(4))
            trigger_event = header.get_value(9, 2)
            if message_type == "MDM" or (message_type == "ORU" and trigger_event in ("R01", "")):
                self._store_reports(frame, header, sender)
            elif message_type == "ADT" and trigger_event in (*PATIENT_EVENTS, "") and self._has_processing_id(header):
                self._store_patient_changes(frame, header, sender)
            elif message_type in ORDER_MESSAGE_TYPES and self._has_processing_id(header):
                with suppress(MessageError):  # an order only ranks the worklist, so it must not block its sender
                    self._store_order_priorities(self._parse_frame(frame, header))
            else:
                # Other types are accepted and dropped, because most senders block their queue on a rejected message.
                self._log_ignored_type(message_type, sender)
        except MessageError as error:
            message_error = error
        except (OSError, sqlite3.Error) as error:
            reason = f"the message could not be stored; resend it later: {format_error(error)}"
            message_error, log_level = MessageError(reason, ErrorCondition.APPLICATION_INTERNAL_ERROR), logging.ERROR
        except Exception as error:
            reason = f"the message could not be parsed: {format_error(error)}"
            message_error, log_level = MessageError(reason), logging.ERROR

        ack_code = select_ack_code(header, message_error)
        if message_error:
            response = ack_code or "nothing, as MSH-15 and MSH-16 request,"
            _log.log(log_level, "answered %s to %s: %s", response, sender, message_error)
        return build_ack(header, ack_code, message_error) if ack_code else None

    def _store_reports(self, frame: MllpFrame, header: Segment, sender: Sender) -> None:
        """Store an ORU or MDM. If its text is unusable, a final or cancelled status is stored before the error."""
        self._validate_header(header)
        segments = self._parse_frame(frame, header)
        text_error = self._find_text_error(frame, segments)
        try:
            dictations = parse_reports(segments, self._config, status_only=text_error is not None)
        except MessageError as error:
            raise text_error or error from None
        self._store_items(dictations, sender)
        self._store_order_priorities(segments)
        if text_error:
            raise text_error
        if not dictations:
            _log.info("an %s from %s has no imaging result", header.get_value(9), sender)

    def _store_order_priorities(self, segments: Sequence[Segment]) -> None:
        for priority in list_order_priorities(segments, self._config):
            self._ingestor.record_order_priority(priority)

    def _store_patient_changes(self, frame: MllpFrame, header: Segment, sender: Sender) -> None:
        self._validate_header(header)
        if not frame.is_complete:
            raise self._make_size_error()
        segments = self._parse_frame(frame, header)
        if get_trigger_event(segments) in PATIENT_EVENTS:
            self._store_items(parse_adt(segments, self._config), sender)

    def _store_items(self, items: Sequence[ParsedDictation | PatientChange], sender: Sender) -> None:
        ingestor = self._ingestor
        if items and not ingestor.spool.has_free_space(FreeSpaceLevel.NETWORK_SENDERS):
            raise OSError(errno.ENOSPC, "the disk has less free space than min_free_mb")
        for item in items:
            if isinstance(item, ParsedDictation):
                ingestor.ingest_dictation(item.metadata, item.content, sender)
                continue
            is_local = self._has_local_id(item.prior or item.patient)
            if item.prior:
                ingestor.merge_patient(item.prior, item.patient, sender, item.occurred_at, is_local=is_local)
            ingestor.update_patient(item.patient, sender, item.occurred_at, sex=item.sex, is_local=is_local)

    def _has_local_id(self, patient: PatientStudyIdentifiers) -> bool:
        """An ID without an authority is that of its sending facility, which is this site unless there are several."""
        return self._config.assigning_authority is not None or not (patient.issuers or len(self._adt_facilities) > 1)

    def _parse_frame(self, frame: MllpFrame, header: Segment) -> list[Segment]:
        """Return the complete segments of `frame`."""
        segments = parse_segments(frame.data, header, self._config.character_set)
        return segments if frame.is_complete else segments[:-1] or segments

    def _has_processing_id(self, header: Segment) -> bool:
        return (header.get_value(11) or "P") == self._config.processing_id

    def _validate_header(self, header: Segment) -> None:
        if not self._has_processing_id(header):
            raise MessageError(
                f"MSH-11 is not {self._config.processing_id}; correct it, or `processing_id`",
                ErrorCondition.UNSUPPORTED_PROCESSING_ID,
            )
        if not header.get_value(12).startswith("2."):
            raise MessageError(
                "MSH-12 is not an HL7 v2 version; send 2.3 to 2.8", ErrorCondition.UNSUPPORTED_VERSION_ID
            )

    def _find_text_error(self, frame: MllpFrame, segments: Sequence[Segment]) -> MessageError | None:
        """Return why the message's text is incomplete or cannot be decoded, if that is so."""
        if not frame.is_complete:
            return self._make_size_error()
        if segments[0].get_value(14) or segments[-1].name == "DSC":
            return MessageError(
                "continued messages (MSH-14, DSC) are not supported; send the report in one message",
                ErrorCondition.SEGMENT_SEQUENCE_ERROR,
            )
        if select_codec(segments[0], self._config.character_set) is None:
            return MessageError(
                "MSH-18 names an unsupported character set; send UNICODE UTF-8", ErrorCondition.TABLE_VALUE_NOT_FOUND
            )
        return None

    def _make_size_error(self) -> MessageError:
        return MessageError(f"the message exceeds `max_message_mb`={self._config.max_message_mb}; omit its attachments")

    def _log_ignored_type(self, message_type: str, sender: Sender) -> None:
        """Log each ignored type once. A malformed MSH-9 is not logged, because it could hold patient data."""
        if not re.fullmatch(r"[A-Z]{3}", message_type):
            message_type = "unknown"
        if message_type not in self._logged_message_types:
            self._logged_message_types.add(message_type)
            _log.info(
                "%s sends %s messages that cxrd does not use; they are acknowledged and dropped", sender, message_type
            )
