"""Report builders: an analysis and its film's header in; an SR, picture, presentation state or ORU out."""

from cxrd.reports import wording
from cxrd.reports.builder import SR_KINDS, Report, ReportKind, build_report, build_withdrawal
from cxrd.reports.score_format import FormattedScore
from cxrd.reports.source_attributes import Demographics, InstanceReference
from cxrd.reports.sr.plain_text import report_text

__all__ = [
    "SR_KINDS",
    "Demographics",
    "FormattedScore",
    "InstanceReference",
    "Report",
    "ReportKind",
    "build_report",
    "build_withdrawal",
    "report_text",
    "wording",
]
