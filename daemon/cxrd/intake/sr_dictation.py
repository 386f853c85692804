"""Converts a received SR to the dictation content that the database stores."""

from dataclasses import replace

from pydicom import Dataset
from pydicom.uid import RE_VALID_UID

from cxrd.intake.dictation_origin import OWN_OUTPUT, build_origin, has_draft_notice
from cxrd.intake.whole_text import format_whole_text
from cxrd.reports import report_text
from cxrd.storage.database.dictation_status import DictationStatus
from cxrd.storage.database.dictations import DictationContent, Rejection
from cxrd.system.logs import format_error
from cxrd_models.dicom.attributes import get_code_string, get_string
from cxrd_models.dicom.own_output import is_own_output
from cxrd_models.report_text import ReportSections, read_sr
from cxrd_models.report_text.sr_parser import ParsedSr

_MAX_UID_LENGTH = 64


def parse_dictation(header: Dataset) -> DictationContent | Rejection:
    """Return the content of the SR `header`, or the reason why it gives no findings.

    It never raises, so that an unreadable SR is stored with its reason, as an unreadable film is.
    """
    is_verified = get_code_string(header, "VerificationFlag") == "VERIFIED"
    if is_own_output(header) and not is_verified:
        return OWN_OUTPUT
    try:
        dictation = read_sr(header)
        if dictation.is_device_authored:
            if is_verified and dictation.names_person and has_draft_notice(report_text(header)):
                # A person has signed cxrd's draft. That ends drafting, but its text is still a device's.
                return replace(_build_content(header, dictation), findings="", final_text="")
            if is_own_output(header):
                return OWN_OUTPUT
            return Rejection(DictationStatus.DEVICE_AUTHORED, DictationStatus.DEVICE_AUTHORED.value)
        if has_draft_notice(dictation.findings) and not dictation.is_final:  # a system has copied cxrd's report
            return OWN_OUTPUT
        return _build_content(header, dictation)
    except Exception as error:
        return Rejection(DictationStatus.UNREADABLE, f"{DictationStatus.UNREADABLE.value} {format_error(error)}")


def _build_content(header: Dataset, dictation: ParsedSr) -> DictationContent:
    application = " ".join(get_string(header, keyword) for keyword in ("Manufacturer", "ManufacturerModelName"))
    whole_text, is_complete = _get_whole_text(header, dictation), dictation.is_final or _is_complete(header)
    return DictationContent(
        findings=dictation.findings,
        is_final=dictation.is_final,
        written_at=dictation.written_at,
        sequence_number=dictation.instance_number,
        is_addendum=dictation.is_addendum,
        predecessor_uids=dictation.predecessors,
        reference_uids=_get_reference_uids(header),
        origin=build_origin(application, is_dictated=dictation.names_person),
        final_text=whole_text if is_complete else "",
        preliminary_text="" if is_complete else whole_text,
    )


def _is_complete(header: Dataset) -> bool:
    """Many archives hold signed reports as COMPLETE and UNVERIFIED, because their converter names no verifier."""
    return (
        get_code_string(header, "CompletionFlag") == "COMPLETE"
        and get_code_string(header, "PreliminaryFlag") != "PRELIMINARY"
    )


def _get_whole_text(header: Dataset, dictation: ParsedSr) -> str:
    if has_draft_notice(report_text(header)):
        return ""
    return format_whole_text(
        ReportSections(dictation.findings, dictation.impression), is_addendum=dictation.is_addendum
    )


def _get_reference_uids(header: Dataset) -> tuple[str, str, str, str] | None:
    """Return the UIDs by which a report references the SR, or None if one is invalid. The reference is optional."""
    uids = (
        get_string(header, "StudyInstanceUID"),
        get_string(header, "SeriesInstanceUID"),
        get_string(header, "SOPClassUID"),
        get_string(header, "SOPInstanceUID"),
    )
    are_valid = all(len(uid) <= _MAX_UID_LENGTH and RE_VALID_UID.fullmatch(uid) for uid in uids)
    return uids if are_valid else None
