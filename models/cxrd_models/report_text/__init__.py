"""Parse a radiologist's report, from plain text or a DICOM Structured Report, into findings and impression."""

from cxrd_models.report_text.sections import ReportSections, split_sections
from cxrd_models.report_text.sr_parser import is_sr, read_sr

__all__ = ["ReportSections", "is_sr", "read_sr", "split_sections"]
