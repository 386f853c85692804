"""Label the findings in a radiologist's report with rules."""

from cxrd_models.labelling.reports import LabelStatus, MinedLabel, find_critical_findings, label_report

__all__ = ["LabelStatus", "MinedLabel", "find_critical_findings", "label_report"]
