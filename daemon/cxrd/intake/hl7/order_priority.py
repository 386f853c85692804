"""The priorities of the orders in an order or result message."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from cxrd.config import Hl7Config
from cxrd.hl7.errors import MessageError
from cxrd.hl7.message import EMPTY_SEGMENT, Segment, find_segment
from cxrd.identifiers import WORD_LISTS, is_absent, normalise_identifier
from cxrd.intake.hl7.order import Order
from cxrd.intake.hl7.patient_identifiers import list_order_identifiers, parse_patient_identifiers
from cxrd.storage.database.order_priorities import OrderPriority

ORDER_MESSAGE_TYPES = ("ORM", "OMG", "OMI")
_MAX_ORDER_COUNT = 200
_NEW_ORDER_CODES = ("", "nw", "sn", "ch")  # ORC-1, from HL7 table 0119
# The field and component that give the priority, by segment.
_PRIORITY_POSITIONS = {"ORC": [(7, 6)], "OBR": [(5, 1), (27, 6)], "TQ1": [(9, 1)]}


def list_order_priorities(segments: Sequence[Segment], config: Hl7Config) -> list[OrderPriority]:
    """Return each order that is STAT, or is updated to another priority. The STAT ones are last, so that they prevail.

    A new order lowers nothing, because it may share its accession number, and a result may have a default priority.
    An order that cannot be read is omitted: it only affects the worklist.
    """
    is_order_message = segments[0].get_value(9) in ORDER_MESSAGE_TYPES
    priorities = []
    for pid, order_segments in islice(_split_orders(segments), _MAX_ORDER_COUNT):
        order = Order(find_segment(order_segments, "ORC"), find_segment(order_segments, "OBR"))
        with suppress(MessageError):
            codes = _collect_priority_codes(order_segments)
            is_stat = not codes.isdisjoint(WORD_LISTS["stat"])
            is_update = is_order_message and normalise_identifier(order.orc.get_value(1)) not in _NEW_ORDER_CODES
            if order.is_laboratory_order or not (is_stat or (codes and is_update)):
                continue
            patient = parse_patient_identifiers(pid, config)
            if accession_number := find_segment(order_segments, "IPC").get_value(1):
                orders = [replace(patient, accession_number=accession_number)]
            else:
                orders = list_order_identifiers(patient, order, config)
            priorities += [
                OrderPriority(identifiers, is_stat)
                for identifiers in orders
                if not (is_absent(identifiers.patient_id) or is_absent(identifiers.accession_number))
            ]
    return sorted(priorities, key=lambda priority: priority.is_stat)


def _split_orders(segments: Sequence[Segment]) -> Iterator[tuple[Segment, list[Segment]]]:
    """Yield each order's PID and segments. An order begins at its ORC or, if it has none, at its OBR."""
    pid, has_obr = EMPTY_SEGMENT, False
    order_segments: list[Segment] = []
    for segment in segments:
        if segment.name in ("PID", "ORC") or (segment.name == "OBR" and has_obr):
            if has_obr:
                yield pid, order_segments
            order_segments, has_obr = [], False
        pid = segment if segment.name == "PID" else pid
        has_obr |= segment.name == "OBR"
        order_segments.append(segment)
    if has_obr:
        yield pid, order_segments


def _collect_priority_codes(order_segments: Sequence[Segment]) -> set[str]:
    return {
        normalise_identifier(segment.get_value(*position))
        for segment in order_segments
        for position in _PRIORITY_POSITIONS.get(segment.name, ())
    } - {""}
