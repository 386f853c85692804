"""Recognising an impression that is cxrd's own draft, copied back without its notice."""

from sqlite3 import Connection

from cxrd.storage.database import dictations, report_history


def detect_copied_impression(db: Connection, dictation_id: int, study_id: int) -> None:
    """Mark the impression of a newly matched dictation if it equals the study's draft or an earlier copy.

    A draft that may quote a radiologist's impression is not compared, because a later version repeats that impression.
    """
    dictation_by_id = {dictation.id: dictation for dictation in dictations.list_for_study(db, study_id)}
    dictation = dictation_by_id.pop(dictation_id)
    words = dictation.content.authored_impression.casefold().split()
    if not words:
        return
    other_contents = [other.content for other in dictation_by_id.values()]
    draft_texts = [content.copied_impression for content in other_contents]
    reported = report_history.get_reported_result(db, study_id)
    if reported and reported.draft:
        has_only_findings = other_contents and not any(content.authored_impression for content in other_contents)
        if has_only_findings or not reported.draft.from_findings:
            draft_texts.append(reported.draft.impression)
    if any(words == text.casefold().split() for text in draft_texts):
        dictations.mark_impression_copied(db, dictation)
