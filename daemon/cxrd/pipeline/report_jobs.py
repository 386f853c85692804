"""Assembling the worker jobs that build a revision's reports."""

from collections.abc import Sequence
from sqlite3 import Connection

from cxrd.pipeline.instance_step import is_file_unchanged
from cxrd.pipeline.routing import Router
from cxrd.pipeline.state_machine import TAKEN_BACK_REASON, StudySnapshot
from cxrd.storage.database import Database, outbox, report_history
from cxrd.storage.database.dictations import Dictation
from cxrd.storage.database.instances import InstanceRecord
from cxrd.storage.database.patient_identity import get_patient_correction
from cxrd.storage.database.studies import ORU_KIND, Revision, RoutedResult
from cxrd.worker.jobs import ReportHistory, ReportJob, WithdrawalJob
from cxrd_models.results import Analysis, NotAnalysed, Withdrawal

_MAX_REFERENCED_INSTANCES = 50  # in one report


class ReportJobBuilder:
    def __init__(self, database: Database, router: Router) -> None:
        self._database = database
        self._router = router

    def build_report_job(
        self,
        snapshot: StudySnapshot,
        revision: Revision,
        result: Analysis | NotAnalysed,
        routed_result: RoutedResult,
        ranked_instances: Sequence[InstanceRecord],
        cited_dictations: Sequence[Dictation] = (),
    ) -> ReportJob:
        """After a final report the job has no unverified ORU, and withdraws one that `revision` takes back."""
        study_id, directory = snapshot.study_id, self._database.directory
        deciding, *others = ranked_instances[:_MAX_REFERENCED_INSTANCES]
        others_by_uid = {other.sop_instance_uid: other for other in others if is_file_unchanged(other)}
        others_by_uid.pop(deciding.sop_instance_uid, None)
        oru_withdrawal = None
        with self._database.transaction() as db:
            history = _load_history(db, study_id)
            kinds = self._router.get_report_kinds(db, study_id, routed_result, is_correction=revision.is_correction)
            if snapshot.dictations.is_final:
                kinds -= {ORU_KIND}
                if revision.is_correction and outbox.may_hold_result(db, study_id, ORU_KIND, revision.number):
                    oru_withdrawal = WithdrawalJob(Withdrawal(TAKEN_BACK_REASON), frozenset({ORU_KIND}), history)
        reference_uids = (dictation.content.reference_uids for dictation in cited_dictations)
        return ReportJob(
            analysis=result,
            kinds=kinds,
            film_path=directory / deciding.path,
            other_film_paths=tuple(directory / other.path for other in others_by_uid.values()),
            history=history,
            cited_uids=tuple(uids for uids in reference_uids if uids),
            oru_withdrawal=oru_withdrawal,
        )

    def build_withdrawal_job(self, study_id: int, reason: str) -> WithdrawalJob:
        with self._database.transaction() as db:
            history = _load_history(db, study_id)
        return WithdrawalJob(Withdrawal(reason), frozenset(report.kind for report in history.predecessors), history)


def _load_history(db: Connection, study_id: int) -> ReportHistory:
    return ReportHistory(
        predecessors=tuple(report_history.list_predecessors(db, study_id)),
        oru_revision=report_history.count_reports(db, study_id, ORU_KIND) + 1,
        patient_correction=get_patient_correction(db, study_id),
    )
