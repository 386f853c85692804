"""Assembly of a DICOM report: the header, the content of its kind, and a read-back check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from io import BytesIO
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread
from pydicom.uid import (
    UID,
    BasicTextSRStorage,
    ComprehensiveSRStorage,
    GrayscaleSoftcopyPresentationStateStorage,
    SecondaryCaptureImageStorage,
)

from cxrd.reports import source_attributes
from cxrd.reports.character_sets import UTF_8, select_character_set
from cxrd.reports.content import ReportContent
from cxrd.reports.equipment import build_equipment_attributes
from cxrd.reports.part10 import Attributes, encode_file
from cxrd.reports.presentation_state.dataset import build_presentation_state
from cxrd.reports.references import Predecessors
from cxrd.reports.secondary_capture.dataset import build_secondary_capture
from cxrd.reports.source_attributes import Demographics, InstanceReference, get_exact_string
from cxrd.reports.sr.dataset import build_measurement_sr, build_text_sr
from cxrd.reports.timestamps import get_current_time
from cxrd.reports.uids import generate_uid
from cxrd_models.dicom.attributes import get_raw_bytes
from cxrd_models.errors import FilmFailedError
from cxrd_models.results import Analysis, NotAnalysed, Withdrawal


class ReportKind(StrEnum):
    MEASUREMENT = "tid1500"
    TEXT = "tid2000"
    PICTURE = "picture"
    PRESENTATION_STATE = "gsps"

    @property
    def sop_class_uid(self) -> UID:
        return _DEFINITIONS[self].sop_class_uid


class _KindDefinition(NamedTuple):
    sop_class_uid: UID
    build_attributes: Callable[[ReportContent], Attributes]


_DEFINITIONS = {
    ReportKind.MEASUREMENT: _KindDefinition(ComprehensiveSRStorage, build_measurement_sr),
    ReportKind.TEXT: _KindDefinition(BasicTextSRStorage, build_text_sr),
    ReportKind.PICTURE: _KindDefinition(SecondaryCaptureImageStorage, build_secondary_capture),
    ReportKind.PRESENTATION_STATE: _KindDefinition(GrayscaleSoftcopyPresentationStateStorage, build_presentation_state),
}
SR_KINDS = (ReportKind.MEASUREMENT, ReportKind.TEXT)


@dataclass(frozen=True)
class Report:
    """An encoded report. `data` is a complete Part 10 file in Explicit VR Little Endian."""

    kind: ReportKind
    sop_class_uid: str
    sop_instance_uid: str
    data: bytes = field(repr=False)


def build_report(
    kind: ReportKind,
    result: Analysis | NotAnalysed,
    film: Dataset,
    *,
    others: Sequence[Dataset] = (),
    dictations: Sequence[InstanceReference] = (),
    predecessor: bytes | None = None,
    pixels: NDArray[np.uint8] | None = None,
    demographics: Demographics | None = None,
    earlier_reports: Sequence[bytes] = (),
) -> Report:
    """Build a report of `result`, with a new SOP Instance UID on each call.

    Args:
        film: The header of the film that decided the study's result.
        others: The headers of the study's other scored films.
        dictations: The SRs that the draft was made from.
        predecessor: The `data` of the study's previous report of this `kind`.
        pixels: The array from `view_film`. Required for `ReportKind.PICTURE` of an `Analysis`.
        demographics: Corrections of the patient attributes of `film`.
        earlier_reports: Older reports to name as replaced too, for a destination that never received `predecessor`.

    Raises:
        FilmFailedError: The film's identity cannot be copied exactly, another film or `predecessor` belongs to a
            different study, or a score is outside [0, 1].
    """
    kind = ReportKind(kind)
    source_attributes.validate_identifier_encoding(film)
    films = source_attributes.list_evidence(film, others, demographics)
    replaced_reports = () if predecessor is None else (predecessor, *earlier_reports)
    predecessors = _read_predecessors(replaced_reports, kind, film, demographics)
    header = source_attributes.extract_header(film, demographics)
    content = ReportContent(result, film, header, predecessors, films, dictations, pixels)
    return _assemble_report(kind, content, source_attributes.find_name_source(header, film, others))


def build_withdrawal(
    kind: ReportKind,
    reason: str,
    predecessor: bytes,
    *,
    demographics: Demographics | None = None,
    earlier_reports: Sequence[bytes] = (),
) -> Report:
    """Build a report that withdraws `predecessor`, the `data` of the study's latest report of this `kind`.

    The identity is copied from `predecessor`, because the film may be deleted or belong to another patient by now.
    The other parameters and the errors are those of `build_report`.
    """
    kind, source = ReportKind(kind), _read_header(predecessor)
    predecessors = _read_predecessors((predecessor, *earlier_reports), kind, source, demographics)
    header = source_attributes.extract_header(source, demographics)
    return _assemble_report(kind, ReportContent(Withdrawal(reason), source, header, predecessors), source)


def _assemble_report(kind: ReportKind, content: ReportContent, name_source: Dataset) -> Report:
    # One offset applies to every time in a file, so the current time is given at the film's.
    now = get_current_time(str(content.header.get("TimezoneOffsetFromUTC", "")))
    date, time = f"{now:%Y%m%d}", f"{now:%H%M%S.%f}"
    time_prefix = "PresentationCreation" if kind is ReportKind.PRESENTATION_STATE else "Content"
    sop_instance_uid = generate_uid()
    attributes = {
        **content.header,
        **build_equipment_attributes(content.result),
        "SOPClassUID": kind.sop_class_uid,
        "SOPInstanceUID": sop_instance_uid,
        "SeriesInstanceUID": generate_uid(),
        "SeriesDate": date,
        "SeriesTime": time,
        "InstanceNumber": str(content.predecessors.next_revision),
        f"{time_prefix}Date": date,
        f"{time_prefix}Time": time,
        **_DEFINITIONS[kind].build_attributes(content),  # last, because a revision may override the series attributes
    }
    data = _encode_report(attributes, name_source)
    written_identity = source_attributes.extract_identity(_read_header(data))
    if any(value != content.header.get(keyword) for keyword, value in written_identity.items()):
        raise FilmFailedError("The film's identity cannot be written to a report unchanged. Correct it and resend.")
    return Report(kind, str(kind.sop_class_uid), sop_instance_uid, data)


def _encode_report(attributes: Attributes, source: Dataset) -> bytes:
    """Encode `attributes` so that the identity has the bytes that it has in `source`, if all text can be encoded."""
    character_set = select_character_set(source)
    raw_attributes = {}
    # Decoding replaces the bytes that are invalid in the declared character set, so the text cannot reproduce them.
    is_same_character_set = get_exact_string(source, "SpecificCharacterSet") == character_set.term
    if is_same_character_set and attributes["PatientName"] == get_exact_string(source, "PatientName"):
        raw_attributes["PatientName"] = get_raw_bytes(source, "PatientName") or attributes["PatientName"]
    try:
        return encode_file({**attributes, **raw_attributes}, character_set)
    except UnicodeEncodeError:
        return encode_file(attributes, UTF_8)


def _read_header(data: bytes) -> Dataset:
    return dcmread(BytesIO(data), stop_before_pixels=True)


def _read_predecessors(
    reports: Sequence[bytes], kind: ReportKind, source: Dataset, demographics: Demographics | None
) -> Predecessors:
    headers = tuple(map(_read_header, reports))
    for header in headers:
        is_same_kind = InstanceReference.from_dataset(header).sop_class_uid == kind.sop_class_uid
        if not is_same_kind or not source_attributes.is_same_study(source, header, demographics):
            raise FilmFailedError("The predecessor is of another patient, study or kind. Pass this study's own report.")
    return Predecessors(headers)
