"""The format of a line of results.jsonl. Its keys are released, so each is written explicitly."""

import json
from collections.abc import Sequence
from dataclasses import replace

from cxrd.pipeline.dictation_step import FINAL_REPORT_DRAFT
from cxrd.pipeline.final_report import FinalReport
from cxrd.storage.database.input_files import InputFileResult
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.studies import parse_study_date
from cxrd_models.results import Draft, Score

_COMPANION_NOTE = "This image is derived from another, so its score does not count towards its study's reports."


def format_result_line(result: InputFileResult, report_paths: Sequence[str], final_report: FinalReport | None) -> bytes:
    """Return the JSON line of an input file. `report_paths` are its study's reports, from the output directory."""
    analysis = result.analysis
    draft = _select_draft(result)
    secondary_scores = None
    if analysis:
        secondary_scores = {finding: _serialise_score(score) for finding, score in analysis.secondary_scores.items()}
    fields = {
        "source": result.input_path,
        "status": result.status,
        "reason": result.reason,
        "sop_instance_uid": result.sop_instance_uid,
        "study_instance_uid": result.study_instance_uid,
        "pneumonia": _serialise_score(analysis.primary_score) if analysis else None,
        "population": analysis.population if analysis else None,
        "observations": secondary_scores,
        "impression": draft.impression or None,
        "from_findings": draft.from_findings,
        "sentences": [sentence.to_released_json() for sentence in draft.sentences],
        "guard_changed": draft.guard_changed,
        "disagreements": draft.disagreements,
        "notes": (*draft.notes, _COMPANION_NOTE) if analysis and result.is_companion else draft.notes,
        "reports": report_paths if analysis else [],
        "logged_as": result.logged_as,
        **_get_header_fields(result),
        **_get_label_fields(result, final_report),
    }
    return f"{json.dumps(fields)}\n".encode()


def _get_header_fields(result: InputFileResult) -> dict[str, str | None]:
    identifiers = result.identifiers or PatientStudyIdentifiers("", "")
    study_date = parse_study_date(identifiers.study_date)
    return {
        "accession_number": identifiers.accession_number or None,
        "patient_id": identifiers.patient_id or None,
        "study_date": study_date.isoformat() if study_date else None,
        "view": result.view_position,
    }


def _get_label_fields(result: InputFileResult, final_report: FinalReport | None) -> dict[str, str | None]:
    """Return what `evaluate` and `adapt` read. They skip a row without `file`, such as that of a derived image."""
    is_usable = result.analysis is not None and not result.is_companion
    report = final_report if is_usable else None
    return {
        "file": result.instance_path if is_usable else None,
        "report_status": report.status if report else None,
        "report": report.text if report else None,
    }


def _serialise_score(score: Score | None) -> dict[str, object] | None:
    return score.to_released_json() if score else None


def _select_draft(result: InputFileResult) -> Draft:
    """Return the film's own draft, unless its study has a final report or a draft from dictated findings."""
    if result.analysis is None:
        return Draft("")
    if result.has_final_report:
        return FINAL_REPORT_DRAFT
    if result.study_draft is None:
        return result.analysis.draft
    if result.study_draft.from_findings:
        return result.study_draft
    return replace(result.analysis.draft, notes=result.study_draft.notes)
