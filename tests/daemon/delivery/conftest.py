from io import BytesIO
from pathlib import Path

import pytest

from cxrd.config import DicomDestination
from cxrd.delivery import OutboxDispatcher
from cxrd.reports import SR_KINDS, ReportKind
from cxrd.storage.database import instance_insertion, outbox, studies
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.instances import InstanceMetadata
from cxrd.storage.database.studies import Revision, RevisionInputs, StoredReport
from tests.daemon.reports.cases import make_analysis
from tests.support.dicom_peers import build_destination
from tests.support.images import make_chest_film
from tests.support.processes import query_database


class OutboxHarness:
    """The outbox of a destination named "pacs", with a fake clock."""

    def __init__(self, database, clock):
        self._database = database
        self._clock = clock

    def enqueue_revision(self, study_key="study", kinds=(ReportKind.MEASUREMENT,), high_priority=True):
        """Add a revision of a study with one report of each of `kinds`. Return their SOP Instance UIDs."""
        reports = [_make_report(kind) for kind in kinds]
        metadata, sender = InstanceMetadata(study_key, study_key), Sender("ROOM", high_priority=high_priority)
        with self._database.transaction() as db:
            instance = instance_insertion.insert_instance(db, metadata, Path(study_key), sender)
            revision_number = studies.get_latest_revision(db, instance.study_id).number + 1
            revision = Revision(revision_number, RevisionInputs(instance.instance_id))
            studies.add_revision(db, instance.study_id, revision, make_analysis(), reports)
            outbox.enqueue_reports(db, instance.study_id, {"pacs": [kind.value for kind in SR_KINDS]})
        return [report.sop_instance_uid for report in reports]

    def create_dispatcher(self, port, **settings):
        destination = DicomDestination(**build_destination(port, **settings))
        return OutboxDispatcher(self._database, destination, "CXRD", self._clock)

    def run_dispatcher(self, port, max_delay_count=10, **settings):
        """Run a new dispatcher until nothing is pending or it has waited `max_delay_count` times. Return the delays."""
        dispatcher, delays_s = self.create_dispatcher(port, **settings), []
        while len(delays_s) < max_delay_count and (delay_s := dispatcher.dispatch_due_reports()) is not None:
            if delay_s:
                delays_s.append(delay_s)
            self._clock.now += delay_s
        return delays_s

    def list_states(self):
        rows = query_database(self._database.directory, "SELECT state FROM outbox ORDER BY report_id")
        return [state for (state,) in rows]


def _make_report(kind):
    """Return a film of about 120 kB that is labelled as a report. The dispatcher does not read the content."""
    dataset, file = make_chest_film(SOPClassUID=kind.sop_class_uid), BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return StoredReport(kind.value, dataset.SOPClassUID, dataset.SOPInstanceUID, file.getvalue())


@pytest.fixture
def harness(database, clock):
    return OutboxHarness(database, clock)
