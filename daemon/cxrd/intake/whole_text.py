"""The whole text of a report, in the layout that the labeller reads."""

from cxrd.intake.dictation_origin import has_draft_notice
from cxrd_models.report_text.sections import ReportSections, label_addendum


def format_whole_text(sections: ReportSections, *, is_addendum: bool = False) -> str:
    """Join the findings and the impression. Return "" if they quote cxrd's report, which must not label its film."""
    if is_addendum:
        parts = [label_addendum(text) for text in (sections.impression, sections.findings) if text]
    else:
        text_by_heading = {"FINDINGS": sections.findings, "IMPRESSION": sections.impression}
        parts = [f"{heading}:\n{text}" for heading, text in text_by_heading.items() if text]
    text = "\n".join(parts)
    return "" if has_draft_notice(text) else text
