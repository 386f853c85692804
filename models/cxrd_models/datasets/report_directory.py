"""Read the reports in a directory tree: text files and SRs, recognised by their content."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydicom import Dataset

from cxrd_models.dicom.attributes import get_string
from cxrd_models.errors import FilmDeclinedError, FilmFailedError
from cxrd_models.films import read_header
from cxrd_models.report_text.cues import has_term
from cxrd_models.report_text.headings import SectionType, split_at_headings
from cxrd_models.report_text.sections import ReportSections, merge_sections
from cxrd_models.report_text.sr_content_tree import MAX_CHARACTERS
from cxrd_models.report_text.sr_parser import is_sr, read_sr
from cxrd_models.report_text.versions import ReportVersion, select_latest_versions

_KEYWORD_BY_COLUMN = {
    "accession_number": "AccessionNumber",
    "study_instance_uid": "StudyInstanceUID",
    "patient_id": "PatientID",
    "issuer_of_patient_id": "IssuerOfPatientID",
}
# JSON, XML, RTF, PDF, HL7, or a table's header row.
_OTHER_FORMAT = re.compile(r"\s*(?:\{|\[\s*[{\"]|<[?!a-z]|%PDF|MSH\||[\w \"]*(?:[,;\t|][\w\"]+(?: [\w\"]+)?)+\r?\n)")
# It must have a digit from 1 to 9: "XXXX" and "0000" are anonymisers' placeholders.
_ACCESSION_NUMBER = re.compile(r"[ \t#]*(?=[\w-]*[1-9])([\w-]+)")
_UTF16_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")

_NOT_A_REPORT = "not a text report or SR"
_UNREADABLE = "unreadable or damaged"
_SUPERSEDED = "superseded or duplicate"


@dataclass(frozen=True)
class ReportFile:
    """`cells` holds the report's identifiers, under the column names that a table of reports would have."""

    relative_path: str
    sections: ReportSections
    cells: dict[str, str]


@dataclass(frozen=True)
class _SrFile:
    report: ReportFile
    version: ReportVersion


class _SkippedFileError(Exception):
    """The message is the reason for skipping the file."""


def read_report_directory(directory: Path, skipped_counts: Counter[str]) -> list[ReportFile]:
    """Return the reports under `directory`, sorted by path. Count every other file in `skipped_counts`, by reason."""
    standalone_reports: list[ReportFile] = []
    sr_files_by_study: dict[tuple[str, ...], list[_SrFile]] = defaultdict(list)
    for path in _walk_files(directory, skipped_counts):
        try:
            parsed = _read_file(path, path.relative_to(directory).as_posix())
        except _SkippedFileError as error:
            skipped_counts[str(error)] += 1
        except FilmDeclinedError:
            skipped_counts[_NOT_A_REPORT] += 1
        except (OSError, FilmFailedError):
            skipped_counts[_UNREADABLE] += 1
        else:
            if isinstance(parsed, ReportFile):
                standalone_reports.append(parsed)
            elif "study_instance_uid" in parsed.report.cells:
                study_key = tuple(parsed.report.cells.get(column, "") for column in _KEYWORD_BY_COLUMN)
                sr_files_by_study[study_key].append(parsed)
            else:
                standalone_reports.append(parsed.report)
    latest_reports = [_merge_latest_versions(sr_files, skipped_counts) for sr_files in sr_files_by_study.values()]
    distinct_reports = _remove_duplicates([*latest_reports, *standalone_reports], skipped_counts)
    return sorted(distinct_reports, key=lambda report: report.relative_path)


def _walk_files(directory: Path, skipped_counts: Counter[str]) -> Iterator[Path]:
    """Yield the files that are not hidden, in sorted order. Follow symbolic links, but enter no directory twice."""
    visited = set()
    walk = os.walk(directory, onerror=lambda _: skipped_counts.update([_UNREADABLE]), followlinks=True)
    for parent, subdirectories, filenames in walk:
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        hidden_names = [name for name in (*subdirectories, *filenames) if name.startswith(".")]
        skipped_counts["hidden"] += len(hidden_names)
        subdirectories[:] = sorted(set(subdirectories).difference(hidden_names))
        yield from (Path(parent, name) for name in sorted(set(filenames).difference(hidden_names)))


def _read_file(path: Path, relative_path: str) -> ReportFile | _SrFile:
    if not path.is_file():  # Opening a pipe would block.
        raise _SkippedFileError(_NOT_A_REPORT)
    with path.open("rb") as file:
        data = file.read(256)
        if b"\0" in data and not data.startswith(_UTF16_BYTE_ORDER_MARKS):
            return _parse_sr_file(read_header(path), relative_path)
        data += file.read(MAX_CHARACTERS)
    return _parse_text_file(data, relative_path)


def _parse_text_file(data: bytes, relative_path: str) -> ReportFile:
    if len(data) > MAX_CHARACTERS:
        raise _SkippedFileError(_NOT_A_REPORT)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _SkippedFileError("not UTF-8 text") from None
    if _OTHER_FORMAT.match(text[:500]):
        raise _SkippedFileError(_NOT_A_REPORT)
    sections = split_at_headings(text)
    if not any(
        section.section_type in (SectionType.FINDINGS, SectionType.IMPRESSION) or has_term(section.text)
        for section in sections
    ):
        raise _SkippedFileError(_NOT_A_REPORT)
    accession_text = next((section.text for section in sections if section.section_type is SectionType.ACCESSION), "")
    match = _ACCESSION_NUMBER.match(accession_text)
    return ReportFile(relative_path, merge_sections(sections), {"accession_number": match[1]} if match else {})


def _parse_sr_file(header: Dataset | None, relative_path: str) -> _SrFile:
    if header is None or not is_sr(header):
        raise _SkippedFileError(_NOT_A_REPORT)
    sr = read_sr(header)
    if sr.is_device_authored:
        raise _SkippedFileError("written by a device")
    cells = {column: value for column, keyword in _KEYWORD_BY_COLUMN.items() if (value := get_string(header, keyword))}
    version = ReportVersion(
        findings=sr.findings,
        written_at=sr.written_at,
        number=sr.instance_number,
        sop_instance_uid=get_string(header, "SOPInstanceUID"),
        predecessors=sr.predecessors,
        is_addendum=sr.is_addendum,
        is_final=sr.is_final,
    )
    return _SrFile(ReportFile(relative_path, ReportSections(sr.findings, sr.impression), cells), version)


def _merge_latest_versions(sr_files: list[_SrFile], skipped_counts: Counter[str]) -> ReportFile:
    """Merge one study's latest report with its addenda. The last impression among them is used."""
    selected = select_latest_versions(sr_files, lambda sr_file: sr_file.version, allow_fallback=True)
    if len(selected) < len(sr_files):
        skipped_counts[_SUPERSEDED] += len(sr_files) - len(selected)
    report, *addenda = (sr_file.report for sr_file in selected)
    findings, impression = report.sections.findings, report.sections.impression
    for addendum in addenda:
        findings = f"{findings}\n{addendum.sections.findings}".strip()
        impression = addendum.sections.impression or impression
    return replace(report, sections=ReportSections(findings, impression))


def _remove_duplicates(reports: list[ReportFile], skipped_counts: Counter[str]) -> list[ReportFile]:
    """Remove each report that has the accession number and text of an earlier one.

    Text files have no date, so only exact copies can be removed. Without an accession number, equal text may be
    the report of another normal film.
    """
    distinct: dict[tuple[str, ReportSections], ReportFile] = {}
    for report in reports:
        key = (report.cells.get("accession_number") or report.relative_path, report.sections)
        if key in distinct:
            skipped_counts[_SUPERSEDED] += 1
        else:
            distinct[key] = report
    return list(distinct.values())
