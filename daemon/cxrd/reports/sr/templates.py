"""The content trees of the two SR kinds."""

from cxrd.reports import wording
from cxrd.reports.content import ReportContent
from cxrd.reports.geometry import ImageSize
from cxrd.reports.part10 import Attributes
from cxrd.reports.sr.content_items import (
    HAS_CONCEPT_MOD,
    HAS_OBS_CONTEXT,
    build_code_item,
    build_container,
    build_image_item,
    build_root,
    build_text_items,
    build_uid_item,
)
from cxrd.reports.sr.measurement_groups import build_finding_items, build_measurement_groups
from cxrd.reports.uids import derive_uid
from cxrd_models import MANUFACTURER
from cxrd_models.results import Analysis, StudyResult, Withdrawal


def build_measurement_tree(content: ReportContent) -> Attributes:
    """Build a TID 1500 Measurement Report."""
    result, measurements = content.result, []
    if isinstance(result, Analysis):
        groups = build_measurement_groups(result, content.films[0], ImageSize.from_dataset(content.source))
        measurements.append(build_container("measurements", *groups))
    evaluations = build_container(
        "evaluations",
        *_build_decision_items(result),
        *build_text_items("summary", *wording.warnings(result)),
        *build_text_items("conclusion", *wording.conclusions(result)),
        *_build_impression_items(result),
        *build_text_items("comment", *_list_remarks(result), *wording.method(result, len(content.films))),
    )
    return build_root(
        "measurement_report",
        *_build_context_items(result),
        build_code_item("procedure_reported", "imaging_procedure", HAS_CONCEPT_MOD),
        *measurements,
        evaluations,
        template_id="1500",
    )


def build_text_tree(content: ReportContent) -> Attributes:
    """Build a TID 2000 Basic Diagnostic Imaging Report."""
    result = content.result
    summary_items = build_text_items("summary", *wording.warnings(result), *_list_remarks(result))
    conclusion_items = build_text_items("conclusion", *wording.conclusions(result))
    method_items = build_text_items("procedure_description", *wording.method(result, len(content.films)))
    if isinstance(result, Analysis):
        items_by_heading = {
            "summary": summary_items,
            "findings": [*build_finding_items(result), *conclusion_items],
            "impressions": _build_impression_items(result),
            "procedure_descriptions": [*method_items, build_image_item("source", content.films[0])],
        }
    else:
        # There is no Findings section, because one without a Finding item denotes a negative study.
        items_by_heading = {"summary": [*conclusion_items, *summary_items], "procedure_descriptions": method_items}
    sections = [build_container(heading, *items) for heading, items in items_by_heading.items() if items]
    return build_root("imaging_report", *_build_context_items(result), *sections, template_id="2000")


def _build_decision_items(result: StudyResult) -> list[Attributes]:
    if not isinstance(result, Analysis):
        return [build_code_item("analyses", "withdrawn" if isinstance(result, Withdrawal) else "not_performed")]
    items = [
        build_code_item(finding, "present" if score.present else "absent")
        for finding, score in result.scores.items()
        if score
    ]
    if result.unanalysed_frontal_reasons:
        items.append(build_code_item("analyses", "partially_succeeded"))
    return items


def _build_impression_items(result: StudyResult) -> list[Attributes]:
    return build_text_items("impression", result.draft.impression) if isinstance(result, Analysis) else []


def _list_remarks(result: StudyResult) -> list[str]:
    return wording.remarks(result.draft) if isinstance(result, Analysis) else []


def _build_context_items(result: StudyResult) -> list[Attributes]:
    # No bundle takes part in a withdrawal.
    observer = ("software", MANUFACTURER) if isinstance(result, Withdrawal) else ("bundle", result.provenance.bundle_id)
    return [
        build_code_item("language", "english", HAS_CONCEPT_MOD),
        build_code_item("observer_type", "device", HAS_OBS_CONTEXT),
        build_uid_item("observer_uid", derive_uid(*observer)),
        *build_text_items("observer_name", MANUFACTURER, relationship=HAS_OBS_CONTEXT),
    ]
