"""The Storage SCU."""

import ssl
from collections.abc import Generator, Sequence
from contextlib import suppress
from io import BytesIO

from pydicom import dcmread
from pydicom.uid import UID
from pynetdicom import evt

from cxrd.config import DicomDestination
from cxrd.delivery.dicom.association import open_association
from cxrd.delivery.transport import DeliveryAction, DeliveryResult
from cxrd.storage.database.studies import StoredReport

# C-STORE statuses (PS3.4 B.2.3, PS3.7 C)
_SUCCESS = 0x0000
_PROCESSING_FAILURE = 0x0110
_DUPLICATE_SOP_INSTANCE = 0x0111
_RESOURCE_LIMITATION = 0x0213
_OUT_OF_RESOURCES = range(0xA700, 0xA800)
_WARNINGS = range(0xB000, 0xC000)
_CANNOT_UNDERSTAND = range(0xC000, 0xD000)


def classify_status(status: int | None) -> DeliveryResult:
    """Map a C-STORE status, or None for no response, to a result. The Error Comment may hold patient data."""
    if status is None:
        return DeliveryResult(DeliveryAction.RETRY, "no answer")
    if status in (_SUCCESS, _DUPLICATE_SOP_INSTANCE) or status in _WARNINGS:
        action = DeliveryAction.ACCEPT
    elif status in (_PROCESSING_FAILURE, _RESOURCE_LIMITATION) or status in _OUT_OF_RESOURCES:
        action = DeliveryAction.RETRY
    elif status in _CANNOT_UNDERSTAND:
        action = DeliveryAction.RETRY_LIMITED
    else:
        action = DeliveryAction.DEAD_LETTER
    return DeliveryResult(action, f"status {status:04X}")


def store_reports(
    calling_ae_title: str,
    destination: DicomDestination,
    tls_context: ssl.SSLContext | None,
    reports: Sequence[StoredReport],
) -> Generator[DeliveryResult, None, None]:
    """Send `reports` on one association, each when its result is requested. Closing the generator releases it."""
    sop_classes = {report.sop_class_uid for report in reports}
    with open_association(calling_ae_title, destination, tls_context, sop_classes) as association:
        accepted_sop_classes = {context.abstract_syntax for context in association.accepted_contexts}
        # send_c_store returns the next response of any message ID, which may be a duplicate for the previous report.
        status_by_message_id: dict[int, int | None] = {}
        association.bind(evt.EVT_DIMSE_RECV, _record_status, [status_by_message_id])
        for message_id, report in enumerate(reports, 1):
            if report.sop_class_uid not in accepted_sop_classes:
                yield DeliveryResult(DeliveryAction.DEAD_LETTER, f"it does not accept {UID(report.sop_class_uid).name}")
                continue
            with suppress(RuntimeError):  # the peer has ended the association
                association.send_c_store(dcmread(BytesIO(report.data)), msg_id=message_id)
            yield classify_status(status_by_message_id.get(message_id))


def _record_status(event: evt.Event, status_by_message_id: dict[int, int | None]) -> None:
    command_set = event.message.command_set
    status_by_message_id.setdefault(command_set.get("MessageIDBeingRespondedTo", 0), command_set.get("Status"))
