"""Who wrote a received report: cxrd, another device, a named person, or only a named application."""

from collections.abc import Iterator, Sequence

from cxrd.config import Hl7Config
from cxrd.hl7.message import Segment
from cxrd.hl7.tables import PRIVATE_CODING_SYSTEM
from cxrd.identifiers import is_absent, normalise_identifier
from cxrd.intake.dictation_origin import OWN_OUTPUT, build_origin, has_draft_notice
from cxrd.intake.hl7.obx_text import is_text_observation
from cxrd.intake.hl7.order import Order, OrderResultStatus
from cxrd.intake.hl7.tables import TABLES
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import Rejection
from cxrd_models.dicom.own_output import is_own_manufacturer
from cxrd_models.report_text.cues import split_words
from cxrd_models.report_text.sr_content_tree import SR_CODES
from cxrd_models.results import FindingsOrigin

_DEVICE_CODES = {code.partition(":")[2] for name in ("device", "algorithm") for code in SR_CODES["concepts"][name]}
_DEVICE_WORDS = frozenset(TABLES["device"]["words"])
_REPORTING_SYSTEMS = frozenset(TABLES["reporting_system"]["words"])
_REPORTING_SYSTEM_PREFIXES = tuple(TABLES["reporting_system"]["prefixes"])
_OWN_RESULT_STATUS = "R"  # OBR-25 of every ORU that cxrd sends
# Principal and Assistant Result Interpreter, and Transcriptionist; not the ordering provider or the technician.
_OBR_AUTHOR_FIELDS = (32, 33, 35)
# Primary Activity Provider, Originator, Assigned Document Authenticator, Transcriptionist and Authentication Person.
_TXA_AUTHOR_FIELDS = (5, 9, 10, 11, 22)


def get_origin(msh: Segment, orders: Sequence[Order]) -> FindingsOrigin:
    application = msh.get_value(3)
    author_fields = (author_field for order in orders for author_field in _iter_author_fields(order))
    return build_origin(application, is_dictated=any(_is_person(*field, application) for field in author_fields))


def check_authorship(msh: Segment, orders: Sequence[Order], config: Hl7Config) -> Rejection | None:
    """Return a Rejection if cxrd, another device or an application that is not allowed wrote `orders`.

    A final report or a cancellation that names a person is that person's, whatever software contributed to it.
    """
    application, is_dictated = msh.get_value(3), get_origin(msh, orders).is_dictated
    statuses = {order.get_result_status() for order in orders}
    is_signed = is_dictated and not statuses.isdisjoint((OrderResultStatus.FINAL, OrderResultStatus.CANCELLED))
    if not is_signed and (is_own_manufacturer(application) or _is_own_output(orders, is_dictated=is_dictated)):
        return OWN_OUTPUT
    if not config.is_application_allowed(application):
        reason = "its sending application is not in `applications`, so it gives no findings"
        return Rejection(DictationStatus.DEVICE_AUTHORED, reason)
    is_device_application = _has_device_word(application) and not (is_signed and config.applications)
    has_marker = any(_is_device_marker(segment) for order in orders for segment in order.detail_segments)
    has_unmarked_text = any(not is_software_output(obx) for order in orders for obx in order.text_segments)
    if is_device_application or (has_marker and not (is_signed and has_unmarked_text)):
        reason = "a device wrote this message, so it is not taken as findings"
        return Rejection(DictationStatus.DEVICE_AUTHORED, reason)
    return None


def is_attested(msh: Segment, orders: Sequence[Order], config: Hl7Config) -> bool:
    """Return whether more than their status shows that `orders` are a radiologist's. Software sends status F too."""
    application_words = split_words(msh.get_value(3))
    text = " ".join(obx.get_raw_field(5) for order in orders for obx in order.text_segments).casefold()
    return (
        bool(config.applications)
        or get_origin(msh, orders).is_dictated
        or any(word.startswith(_REPORTING_SYSTEM_PREFIXES) or word in _REPORTING_SYSTEMS for word in application_words)
        or any(phrase in text for phrase in TABLES["reporting_system"]["signatures"])
    )


def is_software_output(obx: Segment) -> bool:
    return _has_own_code(obx) or _is_device_marker(obx)


def _is_own_output(orders: Sequence[Order], *, is_dictated: bool) -> bool:
    """Return whether `orders` are a result of cxrd's that has come back, and not a report that quotes one.

    A system that forwards a result may replace its header and codes, so the notice identifies it too.
    """
    text_segments = [obx for order in orders for obx in order.text_segments]
    has_own_code = any(_has_own_code(obx) for order in orders for obx in order.obx_segments)
    if has_own_code and all(map(_has_own_code, text_segments)):
        return True
    # The raw text is searched, because an invalid escape sequence must not hide a report's status.
    text = " ".join(obx.get_raw_field(5).replace(obx.delimiters.repetition, " ") for obx in text_segments)
    if is_dictated or not (has_own_code or has_draft_notice(text.replace("\\.br\\", " "))):
        return False
    return not any(map(_has_status_of_another_system, orders))


def _has_status_of_another_system(order: Order) -> bool:
    status = order.get_result_status()
    is_own_withdrawal = order.obr.get_value(25) == _OWN_RESULT_STATUS
    return status is OrderResultStatus.FINAL or (status is OrderResultStatus.CANCELLED and not is_own_withdrawal)


def _has_own_code(obx: Segment) -> bool:
    return PRIVATE_CODING_SYSTEM in obx.get_raw_field(3)


def _has_device_word(text: str) -> bool:
    return not _DEVICE_WORDS.isdisjoint(split_words(text))


def _is_device_marker(segment: Segment) -> bool:
    """Return whether `segment` identifies a device other than cxrd as the author of the text."""
    if segment.name == "PRT":
        return bool(segment.get_value(10))  # Participation Device
    if segment.name != "OBX" or _has_own_code(segment):
        return False
    return (
        segment.get_value(3) in _DEVICE_CODES
        or _has_device_word(segment.get_raw_field(17))  # Observation Method
        # Equipment Instance Identifier. On a numeric observation, such as a dose, it does not denote an author.
        or (is_text_observation(segment) and bool(segment.get_value(18)))
    )


def _iter_author_fields(order: Order) -> Iterator[tuple[Segment, int]]:
    """Yield each segment and field number that can name an author of the order's text."""
    yield from ((order.obr, number) for number in _OBR_AUTHOR_FIELDS)
    yield from ((order.txa, number) for number in _TXA_AUTHOR_FIELDS)
    yield from ((obx, 16) for obx in order.text_segments)  # Responsible Observer
    for segment in order.detail_segments:
        if segment.name == "PRT" and segment.get_value(4) in TABLES["participation"]["authors"]:
            yield segment, 5


def _is_person(segment: Segment, field_number: int, application: str) -> bool:
    """Return whether the field has a person's ID or name, and not that of software.

    The family name is a subcomponent in data type NDL and a component in XCN, and senders confuse the two.
    """
    raw_value, delimiters = segment.get_raw_field(field_number), segment.delimiters
    if not raw_value:
        return False
    parts = raw_value.replace(delimiters.subcomponent, delimiters.component).split(delimiters.component)
    # A later part without letters is a time or an assigning authority.
    values = [value for value in (parts[0], *filter(split_words, parts[1:3])) if not is_absent(value)]
    is_application = normalise_identifier(application) in map(normalise_identifier, values)
    return bool(values) and not is_application and not _has_device_word(" ".join(values))
