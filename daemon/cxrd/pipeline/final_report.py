"""Selecting the radiologist's final or current report among a study's dictations."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from sqlite3 import Connection

from cxrd.pipeline.dictation_selection import select_dictations
from cxrd.storage.database import dictations
from cxrd.storage.database.dictations import Dictation


@dataclass(frozen=True)
class FinalReport:
    """The latest version, followed by its addenda. Unless it `is_verified`, it is an SR that is only COMPLETE."""

    text: str = field(repr=False)
    is_verified: bool

    @property
    def status(self) -> str:
        """The value of `report_status` in exported tables."""
        return "final" if self.is_verified else "unverified"


def find_final_report(db: Connection, study_id: int) -> FinalReport | None:
    return select_final_report(dictations.list_for_study(db, study_id))


def select_final_report(study_dictations: Sequence[Dictation]) -> FinalReport | None:
    """Return the final report that is not retracted, if there is one. A verified report outranks an unverified one."""
    selection = select_dictations(study_dictations)
    candidates = [
        dictation for dictation in study_dictations if dictation.content.final_text and not selection.is_void(dictation)
    ]
    verified = [dictation for dictation in candidates if dictation.content.is_final]
    for versions, is_verified in ((verified, True), (candidates, False)):
        selection = select_dictations([_substitute_final_text(dictation) for dictation in versions])
        # An addendum alone would make every finding that it does not mention negative.
        if any(not dictation.content.is_addendum for dictation in selection.latest_versions):
            return FinalReport(selection.report_text, is_verified)
    return None


def select_current_text(study_dictations: Sequence[Dictation]) -> str:
    """Return the findings and the impression of the verified report or, failing that, of the latest version."""
    report = select_final_report(study_dictations)
    if report and report.is_verified:
        return report.text
    has_findings = bool(select_dictations(study_dictations).latest_versions)
    versions = []
    for dictation in study_dictations:
        content = dictation.content
        # A preliminary impression that is sent on its own adds to the findings before it.
        is_addendum = content.is_addendum or (has_findings and not (content.findings or content.final_text))
        whole_content = replace(content, findings=content.whole_text, is_addendum=is_addendum)
        versions.append(replace(dictation, content=whole_content))
    return select_dictations(versions).report_text


def _substitute_final_text(dictation: Dictation) -> Dictation:
    """Make `select_dictations` order whole reports, including those that have only an impression."""
    return replace(dictation, content=replace(dictation.content, findings=dictation.content.final_text, is_final=True))
