"""The orders of an ORU or MDM, and the interpretation of their status fields."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from cxrd.hl7.message import EMPTY_SEGMENT, Segment, find_segment
from cxrd.identifiers import WORD_LISTS, normalise_identifier
from cxrd.intake.hl7.obx_text import has_only_findings, is_text_observation
from cxrd.intake.hl7.tables import TABLES

_RESULT_STATUSES = TABLES["result_status"]
_OBSERVATION_STATUSES = TABLES["observation_status"]
_DOCUMENT_CODES = TABLES["document"]


class OrderResultStatus(Enum):
    PENDING = auto()
    PRELIMINARY = auto()
    FINAL = auto()
    CANCELLED = auto()
    UNKNOWN = auto()


@dataclass(frozen=True, repr=False)
class Order:
    """An OBR segment, the ORC that precedes it, and the segments that hold its result.

    In an MDM, `txa` and `trigger_event` describe the document, and the ORC and OBR are optional.
    """

    orc: Segment = EMPTY_SEGMENT
    obr: Segment = EMPTY_SEGMENT
    detail_segments: list[Segment] = field(default_factory=list)
    txa: Segment = EMPTY_SEGMENT
    trigger_event: str = ""

    @property
    def obx_segments(self) -> list[Segment]:
        return [segment for segment in self.detail_segments if segment.name == "OBX"]

    @property
    def text_segments(self) -> list[Segment]:
        return list(filter(is_text_observation, self.obx_segments))

    @property
    def is_addendum_document(self) -> bool:
        return normalise_identifier(self.trigger_event) in _DOCUMENT_CODES["addendum_events"]

    @property
    def is_imaging_document(self) -> bool:
        return _get_code(self.txa, 2) in _DOCUMENT_CODES["imaging_types"]

    @property
    def is_laboratory_order(self) -> bool:
        return _get_code(self.obr, 24) in TABLES["service_sections"]["laboratory"]

    def list_reported_observations(self) -> list[Segment]:
        """Return the OBX segments that are neither pending nor deleted."""
        ignored_statuses = (*_OBSERVATION_STATUSES["pending"], *_OBSERVATION_STATUSES["deleted"])
        return [obx for obx in self.obx_segments if _get_code(obx, 11) not in ignored_statuses]

    def get_result_status(self) -> OrderResultStatus:
        """Classify the order. OBR-25 and TXA-17 outrank OBX-11, because many senders put F in every OBX-11."""
        result_status, completion_status = _get_code(self.obr, 25), _get_code(self.txa, 17)
        observation_statuses = {_get_code(obx, 11) for obx in self.obx_segments}
        if self._is_cancelled(result_status, observation_statuses):
            return OrderResultStatus.CANCELLED
        if _get_code(self.txa, 19) in _DOCUMENT_CODES["obsolete"]:  # its replacement comes in another message
            return OrderResultStatus.PENDING
        if completion_status in _DOCUMENT_CODES["signed"] or {result_status, completion_status} & WORD_LISTS["final"]:
            return OrderResultStatus.FINAL
        if completion_status in _DOCUMENT_CODES["unsigned"]:
            return OrderResultStatus.PRELIMINARY
        status = result_status or completion_status
        if not status and self._is_signed(observation_statuses):
            return OrderResultStatus.FINAL
        if status in WORD_LISTS["preliminary"] or status in _RESULT_STATUSES["preliminary"]:
            return OrderResultStatus.PRELIMINARY
        return OrderResultStatus.PENDING if status in _RESULT_STATUSES["pending"] else OrderResultStatus.UNKNOWN

    def _is_cancelled(self, result_status: str, observation_statuses: set[str]) -> bool:
        return (
            result_status in _RESULT_STATUSES["cancelled"]
            or any(_get_code(self.orc, number) in TABLES["order_control"]["cancelled"] for number in (1, 5))
            or normalise_identifier(self.trigger_event) in _DOCUMENT_CODES["cancel_events"]
            or _get_code(self.txa, 19) in _DOCUMENT_CODES["cancelled"]
            or not observation_statuses.isdisjoint(_OBSERVATION_STATUSES["wrong_patient"])
            or (bool(observation_statuses) and observation_statuses.issubset(_OBSERVATION_STATUSES["deleted"]))
        )

    def _is_signed(self, observation_statuses: set[str]) -> bool:
        """Infer from TXA-22 (Authentication Person) and OBX-11 whether the report is final.

        An F on findings that have no impression means that the findings are complete, not that the report is.
        """
        if _get_code(self.txa, 22) or not observation_statuses.isdisjoint(_OBSERVATION_STATUSES["signed"]):
            return True
        has_final_observation = not observation_statuses.isdisjoint(_OBSERVATION_STATUSES["final"])
        return has_final_observation and not has_only_findings(self.obx_segments)


class OrderResult(NamedTuple):
    """`pid` and `order` identify a study, and `result` has its status and text. They differ in a combined report."""

    pid: Segment
    order: Order
    result: Order


def list_order_results(segments: Sequence[Segment]) -> list[OrderResult]:
    """Return the orders of an ORU or MDM, each with the result that applies to it."""
    if segments[0].get_value(9) == "MDM":
        return list(_split_document(segments))
    order_results: list[OrderResult] = []
    combined_result: OrderResult | None = None
    # HL7 table 0119: CN replaces RE in all but the last ORC of a combined report, whose result follows the last OBR.
    for pid, order in reversed(list(_split_orders(segments))):
        own_result = OrderResult(pid, order, order)
        is_combined = _get_code(order.orc, 1) in TABLES["order_control"]["combined"]
        if is_combined and combined_result and combined_result.pid is pid:
            order_results.append(combined_result._replace(order=order))
            if order.text_segments:
                order_results.append(own_result)
        else:
            order_results.append(own_result)
            combined_result = own_result
    return order_results[::-1]


def _split_orders(segments: Sequence[Segment]) -> Iterator[tuple[Segment, Order]]:
    """Yield each order at its OBR, with its PID. Its detail segments are appended as the iteration continues."""
    pid = orc = EMPTY_SEGMENT
    order: Order | None = None
    for segment in segments:
        if segment.name == "OBR":
            order = Order(orc, segment)
            yield pid, order
            orc = EMPTY_SEGMENT
        elif segment.name in ("PID", "ORC", "SPM"):
            pid = segment if segment.name == "PID" else pid
            orc = segment if segment.name == "ORC" else EMPTY_SEGMENT
            order = None  # an OBX before the next OBR describes the patient or a specimen
        elif order:
            order.detail_segments.append(segment)


def _split_document(segments: Sequence[Segment]) -> Iterator[OrderResult]:
    """Yield an MDM's orders. All of them share the document, whose text follows the TXA."""
    txa, pid = find_segment(segments, "TXA"), find_segment(segments, "PID")
    detail_segments = [segment for segment in segments if segment.name in ("OBX", "PRT")]
    orders = [order for _, order in _split_orders(segments)] or [Order(find_segment(segments, "ORC"))]
    for order in orders:
        document = replace(order, detail_segments=detail_segments, txa=txa, trigger_event=segments[0].get_value(9, 2))
        yield OrderResult(pid, document, document)


def _get_code(segment: Segment, field_number: int) -> str:
    return normalise_identifier(segment.get_value(field_number))
