"""Labels of a study's report text: the critical findings, which rank the worklist, and those of its final report.

The longest report takes seconds to label, and an open transaction blocks intake. So `precompute_labels` fills the
caches just before the transaction that stores the labels, which computes them only if the text has changed since.
"""

from collections.abc import Sequence
from functools import lru_cache
from sqlite3 import Connection

from cxrd.pipeline.final_report import select_current_text, select_final_report
from cxrd.storage.database import Database, dictations, study_state, worklist_keys
from cxrd.storage.database.dictations import Dictation
from cxrd_models.labelling import find_critical_findings, label_report

label_final_report = lru_cache(maxsize=1)(label_report)
_label_critical_findings = lru_cache(maxsize=1)(find_critical_findings)


def precompute_labels(database: Database, study_id: int) -> None:
    with database.transaction(durable=False) as db:
        study_dictations = _list_dictations(db, study_id)
    if report := select_final_report(study_dictations):
        label_final_report(report.text)
    if text := select_current_text(study_dictations):
        _label_critical_findings(text)


def refresh_critical_findings(db: Connection, study_id: int) -> None:
    text = select_current_text(_list_dictations(db, study_id))
    worklist_keys.record_critical_findings(db, study_id, _label_critical_findings(text) if text else {})


def _list_dictations(db: Connection, study_id: int) -> Sequence[Dictation]:
    return [] if study_state.get_flags(db, study_id).is_purged else dictations.list_for_study(db, study_id)
