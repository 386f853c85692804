"""The acknowledgement of a received message (HL7 v2 2.9)."""

from cxrd.hl7.errors import ErrorCondition, MessageError
from cxrd.hl7.header_fields import format_current_time, generate_control_id
from cxrd.hl7.message import Segment, parse_header
from cxrd.hl7.tables import get_condition_text
from cxrd_models import MANUFACTURER

# Used to acknowledge a frame that has no valid MSH segment.
FALLBACK_HEADER = parse_header(b"MSH|^~\\&|||||||||P|2.5.1")
_MSA_3_MAX_LENGTH = 80


def select_ack_code(header: Segment, error: MessageError | None) -> str | None:
    """Return the code for MSA-1, or None if MSH-15 and MSH-16 request no acknowledgement.

    A message gets at most one acknowledgement, because a sender that reads only one would attribute a second to its
    next message.
    """
    requesting_values = ("AL", "ER" if error else "SU")  # table 0155: always, on error, on success
    if header.get_value(15) in requesting_values:  # the accept acknowledgement of enhanced mode
        if error is None:
            return "CA"
        is_internal = error.condition is ErrorCondition.APPLICATION_INTERNAL_ERROR
        return "CR" if error.condition.is_rejection and not is_internal else "CE"
    if header.get_value(16) in ("", *requesting_values):  # original mode, or the application acknowledgement
        if error is None:
            return "AA"
        return "AR" if error.condition.is_rejection or header is FALLBACK_HEADER else "AE"
    return None


def build_ack(header: Segment, ack_code: str, error: MessageError | None) -> bytes:
    """Build an ACK with the delimiters, version and character set of the received `header`."""
    delimiters, version = header.delimiters, header.get_value(12)
    message_structure = "ACK" if version > "2.3" else ""
    msh_fields = {
        2: header.get_raw_field(2),
        # The sending and receiving applications and facilities are swapped.
        3: header.get_raw_field(5) or MANUFACTURER,
        4: header.get_raw_field(6),
        5: header.get_raw_field(3),
        6: header.get_raw_field(4),
        7: delimiters.escape_text(format_current_time()),
        9: delimiters.join_components("ACK", header.get_value(9, 2), message_structure),
        10: generate_control_id(),
        11: header.get_raw_field(11),
        12: header.get_raw_field(12),
        18: header.get_raw_field(18),
    }
    msa_fields = {1: ack_code, 2: header.get_raw_field(10)}
    segments = {"MSH": msh_fields, "MSA": msa_fields}
    if error:
        condition = (str(error.condition.value), get_condition_text(error.condition), "HL70357")
        if version < "2.5":
            msa_fields[3] = delimiters.escape_text(str(error)[:_MSA_3_MAX_LENGTH])
            segments["ERR"] = {1: delimiters.component * 3 + delimiters.join_subcomponents(*condition)}
        else:
            segments["ERR"] = {3: delimiters.join_components(*condition), 4: "E", 8: delimiters.escape_text(str(error))}
    # `header` was decoded as Latin-1, so this restores the sender's bytes in the copied fields.
    return "".join(delimiters.format_segment(name, fields) for name, fields in segments.items()).encode("latin-1")
