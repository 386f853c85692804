"""Selecting the destinations and report kinds for a study."""

from collections.abc import Sequence
from dataclasses import dataclass
from sqlite3 import Connection

from cxrd.config import DestinationBase
from cxrd.storage.database import audit_log, outbox, report_history, studies
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.database.studies import ORU_KIND, RoutedResult, StudyResultKind

FINAL_REPORT_DETAIL = "it has a final report by now"

_MANDATORY_REPORT_KINDS = frozenset({"tid1500", "tid2000"})


@dataclass(frozen=True)
class Router:
    destinations: Sequence[DestinationBase] = ()
    shadow: bool = False

    @property
    def is_delivery_enabled(self) -> bool:
        """False in shadow mode, and equally if no destination is configured."""
        return bool(self.destinations) and not self.shadow

    def select_destinations(self, db: Connection, study_id: int, result: RoutedResult) -> list[DestinationBase]:
        if not self.is_delivery_enabled:
            return []
        sender_names = audit_log.get_sender_names(db, study_id)
        # The recipient of one revision gets every later one. Otherwise it would keep a positive that was corrected.
        recipients = outbox.get_recipients(db, study_id)
        return [
            destination
            for destination in self.destinations
            if destination.name in recipients or _is_routed(destination, result, sender_names)
        ]

    def get_report_kinds(
        self, db: Connection, study_id: int, result: RoutedResult, *, is_correction: bool = False
    ) -> frozenset[str]:
        """Return the report kinds to build: both SRs, and any other kind that a selected destination accepts."""
        return _MANDATORY_REPORT_KINDS.union(*self._select_kinds(db, study_id, result, is_correction).values())

    def is_report_kind_missing(self, db: Connection, study_id: int) -> bool:
        """Return whether a destination needs a report kind that was not built for the latest revision."""
        required_kinds = self.get_report_kinds(db, study_id, studies.get_routed_result(db, study_id))
        return bool(required_kinds - report_history.get_latest_report_kinds(db, study_id) - _MANDATORY_REPORT_KINDS)

    def enqueue_reports(self, db: Connection, study_id: int) -> None:
        """Queue the latest revision for its destinations, or record why it goes to none."""
        revision = studies.get_latest_revision(db, study_id)
        selected_kinds = self._select_kinds(
            db, study_id, studies.get_routed_result(db, study_id), revision.is_correction
        )
        built_kinds = report_history.get_latest_report_kinds(db, study_id)
        kinds_by_destination = {name: kinds for name, kinds in selected_kinds.items() if kinds & built_kinds}
        outbox.enqueue_reports(db, study_id, kinds_by_destination)
        studies.set_suppressed(db, study_id, suppressed=not self.is_delivery_enabled)
        if not kinds_by_destination:
            reason = "no destination takes this sender or this result" if self.is_delivery_enabled else "shadow mode"
            if not revision.withdrawal and any(ORU_KIND in kinds for kinds in selected_kinds.values()):
                reason = FINAL_REPORT_DETAIL  # nothing else omits the ORU
            audit_log.record_event(db, AuditEventType.WITHHELD, study_id=study_id, detail=reason)

    def _select_kinds(
        self, db: Connection, study_id: int, result: RoutedResult, is_correction: bool
    ) -> dict[str, frozenset[str]]:
        """Map each destination of a revision to the report kinds that it accepts.

        A correction is also queued for a recipient that shadow mode has paused or that is no longer configured.
        """
        destinations = self.select_destinations(db, study_id, result)
        selected_kinds = {destination.name: destination.report_kinds for destination in destinations}
        if is_correction:
            configured_kinds = {destination.name: destination.report_kinds for destination in self.destinations}
            for name, queued_kinds in outbox.get_queued_kinds(db, study_id).items():
                kinds = configured_kinds.get(name, frozenset(queued_kinds))
                # A withdrawal needs a predecessor of its kind, which a kind that was configured since may lack.
                is_reachable = result.kind is not StudyResultKind.WITHDRAWN or kinds & (
                    queued_kinds | _MANDATORY_REPORT_KINDS
                )
                selected_kinds[name] = kinds if is_reachable else frozenset(queued_kinds)
        return selected_kinds


def _is_routed(destination: DestinationBase, result: RoutedResult, sender_names: set[str]) -> bool:
    if destination.senders is not None and sender_names.isdisjoint(destination.senders):
        return False
    accepts_all_studies = destination.studies == "all"
    # A destination for positives gets "not analysed" reports only if it sets `not_analysed` explicitly.
    has_not_analysed_setting = accepts_all_studies or "not_analysed" in destination.model_fields_set
    not_analysed = destination.not_analysed if has_not_analysed_setting else "none"
    return {
        StudyResultKind.SCORED: accepts_all_studies or not destination.findings.isdisjoint(result.positive_findings),
        StudyResultKind.FRONTAL_NOT_ANALYSED: not_analysed != "none",
        StudyResultKind.OTHER_NOT_ANALYSED: not_analysed == "all",
        StudyResultKind.WITHDRAWN: False,
    }[result.kind]
