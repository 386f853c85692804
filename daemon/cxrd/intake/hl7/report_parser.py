"""Conversion of an ORU^R01 or an MDM to dictations, one for each patient and accession number."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from cxrd.config import Hl7Config
from cxrd.hl7.errors import ErrorCondition, MessageError
from cxrd.hl7.message import EMPTY_SEGMENT, Segment, find_segment, list_timestamps
from cxrd.identifiers import is_absent
from cxrd.intake.dictation_origin import OWN_OUTPUT, has_draft_notice
from cxrd.intake.hl7.authorship import check_authorship, get_origin, is_attested, is_software_output
from cxrd.intake.hl7.obx_text import parse_findings, parse_note_findings, parse_whole_note_report, parse_whole_report
from cxrd.intake.hl7.order import Order, OrderResultStatus, list_order_results
from cxrd.intake.hl7.patient_identifiers import list_order_identifiers, parse_patient_identifiers
from cxrd.intake.whole_text import format_whole_text
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import DictationContent, Rejection
from cxrd.storage.database.instances import InstanceMetadata, PatientStudyIdentifiers

_T = TypeVar("_T")

_MAX_ORDER_COUNT = 200


class ParsedDictation(NamedTuple):
    metadata: InstanceMetadata
    content: DictationContent | Rejection


class _OrderGroup(NamedTuple):
    """The results in one message for one patient and accession number."""

    identifiers: PatientStudyIdentifiers
    orders: list[Order]


def parse_reports(
    segments: Sequence[Segment], config: Hl7Config, *, status_only: bool = False
) -> list[ParsedDictation]:
    """Return the message's dictations. Orders that have no result yet, or are not about imaging, give none.

    An error in one order gives a Rejection. An error in the message as a whole raises MessageError.
    With `status_only`, for a message whose text is incomplete, only final reports and retractions are returned.
    """
    _validate_structure(segments)
    msh = segments[0]
    dictations = []
    for group in _group_orders(segments, config):
        try:
            content = check_authorship(msh, group.orders, config) or _parse_content(msh, group, status_only)
        except MessageError as error:
            content = Rejection(DictationStatus.UNREADABLE, f"{DictationStatus.UNREADABLE.value} {error}")
        if isinstance(content, DictationContent) and content.is_final and (content.findings or content.final_text):
            content = replace(content, is_unattested=not is_attested(msh, group.orders, config))
        if content and not (status_only and isinstance(content, Rejection)):
            dictations.append(build_dictation(msh, group.identifiers, content, group.orders))
    return dictations


def build_dictation(
    msh: Segment, identifiers: PatientStudyIdentifiers, content: DictationContent | Rejection, orders: Sequence[Order]
) -> ParsedDictation:
    """Return `content` with the digest by which the database recognises a resent message.

    It covers the parsed content, so a message is processed again if a changed configuration parses it differently.
    MSH-7 is excluded, because a sender may update it on each attempt. MSH-10 alone is not unique, because some senders
    restart it from 1. Stored digests are compared with new ones, so the inputs must be stable across releases, and that
    includes the reason of a Rejection.
    """
    if isinstance(content, Rejection):
        content_key: object = content.reason
    else:
        content_key = (content.findings, content.is_final, content.is_retraction)
    inputs = [
        *(msh.get_raw_field(number) for number in (3, 4, 10)),
        identifiers.to_digest_input(),
        [order.obr.get_raw_field(22) for order in orders],
        content_key,
    ]
    digest = hashlib.sha256(ascii(inputs).encode()).hexdigest()
    return ParsedDictation(InstanceMetadata(digest, identifiers=identifiers), content)


def _validate_structure(segments: Sequence[Segment]) -> None:
    is_document = segments[0].get_value(9) == "MDM"
    order_count = sum(segment.name == "OBR" for segment in segments)
    if is_document and not order_count and find_segment(segments, "TXA") is EMPTY_SEGMENT:
        raise MessageError("the MDM has no TXA or OBR segment", ErrorCondition.SEGMENT_SEQUENCE_ERROR)
    if order_count > _MAX_ORDER_COUNT or not (order_count or is_document):
        raise MessageError(
            f"the message has {order_count} OBR segments; it must have 1 to {_MAX_ORDER_COUNT}",
            ErrorCondition.SEGMENT_SEQUENCE_ERROR,
        )


def _group_orders(segments: Sequence[Segment], config: Hl7Config) -> list[_OrderGroup]:
    groups: dict[bytes, _OrderGroup] = {}
    for pid, order, result in list_order_results(segments):
        for identifiers in list_order_identifiers(parse_patient_identifiers(pid, config), order, config):
            # Most documents of an MDM feed, such as discharge summaries, belong to no order.
            is_other_document = order.obr is EMPTY_SEGMENT and not (
                identifiers.accession_number or order.is_imaging_document
            )
            if order.is_laboratory_order or is_other_document:
                continue
            orders = groups.setdefault(identifiers.to_digest_input(), _OrderGroup(identifiers, [])).orders
            # The orders of a combined report share their text, and may also share their accession number.
            if not any(other.detail_segments is result.detail_segments for other in orders):
                orders.append(result)
    return list(groups.values())


def _parse_content(msh: Segment, group: _OrderGroup, status_only: bool) -> DictationContent | Rejection | None:
    """Return the dictation for `group`, or None if there is nothing to store. Raises MessageError."""
    statuses = [order.get_result_status() for order in group.orders]
    is_final = OrderResultStatus.FINAL in statuses
    if OrderResultStatus.UNKNOWN in statuses and not is_final:
        raise MessageError("OBR-25 is no result status of table 0123; have the sender map it to P, F, C or X")
    if all(status is OrderResultStatus.PENDING for status in statuses):
        return None
    if not group.identifiers.patient_id:
        raise MessageError("PID-3 gives no single patient ID; check `assigning_authority` and `identifier_type`")
    if is_absent(group.identifiers.accession_number):
        raise MessageError("it has no accession number; check OBR-18, OBR-3 and `accession_field`")

    reported_orders = [
        order
        for order, status in zip(group.orders, statuses, strict=True)
        if status in (OrderResultStatus.PRELIMINARY, OrderResultStatus.FINAL)
    ]
    message_datetime = msh.get_datetime(7)
    sent_at = message_datetime.timestamp() if message_datetime else time.time()
    content = DictationContent(
        findings="",
        is_final=is_final,
        written_at=max(list_timestamps(msh, [(order.obr, 22) for order in group.orders]), default=sent_at),
        sequence_number=int(sent_at),
        is_retraction=not reported_orders,
        origin=get_origin(msh, group.orders),
    )
    if status_only:
        return content if is_final or content.is_retraction else None
    if is_final:
        with suppress(MessageError):  # an error in the text must not keep drafting open
            content = _add_findings(content, reported_orders)
            return replace(content, final_text=_parse_whole_text(content, reported_orders))
        return content
    content = _add_findings(content, reported_orders)
    with suppress(MessageError):  # an error in the impression must not reject the findings
        content = replace(content, preliminary_text=_parse_whole_text(content, reported_orders))
    return OWN_OUTPUT if has_draft_notice(content.findings) else content


def _parse_whole_text(content: DictationContent, orders: Sequence[Order]) -> str:
    report = _parse_order_text(orders, parse_whole_report, parse_whole_note_report)
    return format_whole_text(report, is_addendum=content.is_addendum)


def _add_findings(content: DictationContent, orders: Sequence[Order]) -> DictationContent:
    findings = _parse_order_text(orders, parse_findings, parse_note_findings)
    is_addendum = findings.is_addendum or any(order.is_addendum_document for order in orders)
    return replace(content, findings=findings.text, is_addendum=is_addendum)


def _parse_order_text(
    orders: Sequence[Order], parse_obx: Callable[[Sequence[Segment]], _T], parse_nte: Callable[[Sequence[Segment]], _T]
) -> _T:
    if not any(order.text_segments for order in orders):
        return parse_nte([nte for order in orders for nte in order.detail_segments if nte.name == "NTE"])
    obx_segments = [obx for order in orders for obx in order.list_reported_observations()]
    return parse_obx([obx for obx in obx_segments if not is_software_output(obx)])
