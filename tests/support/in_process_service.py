"""The daemon's real intake, database, pipeline and retention in one thread, with a fake in place of the models."""

import time
from contextlib import closing
from dataclasses import replace
from io import BytesIO

from pydicom import dcmread

from cxrd.config import Config
from cxrd.intake.ingest import SpoolingIngestor
from cxrd.pipeline.routing import Router
from cxrd.pipeline.runner import Pipeline
from cxrd.pipeline.study_completion import StudyCompletionTracker
from cxrd.storage.database import audit_log, outbox
from cxrd.storage.database.audit_log import Actor, AuditEventType, Sender
from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.queries import study_summary
from cxrd.storage.retention import RetentionTask
from cxrd.storage.spool import Spool
from cxrd.system.loop import WakeupEvent
from cxrd.worker.analysis_handler import handle_job
from cxrd.worker.client import WorkerCrashError
from cxrd.worker.jobs import CorrectedAgeJob
from cxrd_models.errors import FilmDeclinedError, FilmFailedError
from cxrd_models.films import read_header
from cxrd_models.results import PRIMARY_FINDING, Draft, Population, Score
from tests.daemon.reports.cases import make_analysis
from tests.support.dicom_peers import build_destination
from tests.support.images import make_chest_film, make_chest_pixels

DAY_S = 86400
FAILING_ATTRIBUTES = {"StudyDescription": "FAILS"}
_PIXELS = make_chest_pixels(size=4)
_DESTINATION_DEFAULTS = {"reports": ["tid2000"], "not_analysed": "none"}


def make_scored_film(study=1, score=20, **attributes):
    """Build a tiny film of study number `study`, which FakeWorker scores as `score` percent. 50 is positive."""
    defaults = {"StudyInstanceUID": f"1.2.{study}", "InstanceNumber": score}
    return make_chest_film(study, pixels=_PIXELS, **defaults | attributes)


class FakeWorker:
    """Scores a film by its Instance Number, drafts by repeating the findings, and builds real reports.

    It declines every view but PA. Until `is_repaired` is set, it fails a film with FAILING_ATTRIBUTES and crashes on
    findings that contain "CRASHES".
    """

    def __init__(self):
        self.bundle_id = "first"
        self.is_repaired = False
        self.analysed_accession_numbers = []

    def start(self):
        return replace(make_analysis().provenance, bundle_id=self.bundle_id)

    def analyse_film(self, path):
        header = dcmread(path)
        self.analysed_accession_numbers.append(header.AccessionNumber)
        if header.get("ViewPosition") != "PA":
            raise FilmDeclinedError("not a frontal view")
        if header.get("StudyDescription") == "FAILS" and not self.is_repaired:
            raise FilmFailedError("it does not decode")
        scores = {PRIMARY_FINDING: Score(header.InstanceNumber / 100, 0.5, calibrated=False)}
        return replace(make_analysis(), scores=scores, provenance=self.start())

    def draft_impression(self, job):
        if "CRASHES" in job.findings and not self.is_repaired:
            raise WorkerCrashError("died (Killed)")
        return replace(job.analysis, draft=Draft(job.findings, from_findings=True))

    def run_job(self, job):
        if isinstance(job, CorrectedAgeJob):  # a child has a lower threshold
            analysis, population = self.analyse_film(job.film_path), Population.from_age(job.age)
            score = replace(analysis.primary_score, threshold=0.1 if population is Population.CHILD else 0.5)
            return replace(analysis, scores={PRIMARY_FINDING: score}, population=population)
        return handle_job(None, job)

    write_reports = run_job


class InProcessService:
    def __init__(self, database):
        self.database = database
        self.worker = FakeWorker()
        self.start()

    def start(self, destinations=({},), **settings):
        """Start, or restart, with these configuration keys. Each of `destinations` is a dict of keys."""
        self.config = Config(
            destinations=[build_destination(104, **_DESTINATION_DEFAULTS | keys) for keys in destinations],
            **{"bundle": "none", "state_dir": self.database.directory, "min_free_mb": 0} | settings,
        )
        completion_tracker = StudyCompletionTracker(5, WakeupEvent())
        self.spool = Spool(self.database.directory, min_free_mb=self.config.min_free_mb, max_object_mb=1)
        self.ingestor = SpoolingIngestor(
            self.database, completion_tracker, self.spool, self.config.max_queue, self.config.max_study_age_days
        )
        router = Router(self.config.destinations, self.config.shadow)
        self.pipeline = Pipeline(self.database, self.worker, completion_tracker, router)
        event_type = AuditEventType.STARTED_IN_SHADOW if self.config.shadow else AuditEventType.STARTED
        with self.database.transaction() as db:
            audit_log.record_event(db, event_type)

    def store_objects(self, *datasets, sender="ROOM1", high_priority=True):
        """Ingest `datasets` in one association, without running the pipeline."""
        for dataset in datasets:
            buffer = BytesIO()
            dataset.save_as(buffer, enforce_file_format=True)
            with closing(self.spool.create_partial_file()) as partial_file:
                partial_file.write(buffer.getvalue())
                path = partial_file.finish_writing()
                source = Sender(sender, "192.0.2.21", high_priority)
                self.ingestor.ingest_received_file(path, read_header(path), source, self)
        self.ingestor.completion_tracker.close_session(self)

    def run_until_idle(self):
        while self.pipeline.run_step() == 0:
            pass

    def receive_objects(self, *datasets, **sender_options):
        self.store_objects(*datasets, **sender_options)
        self.run_until_idle()

    def deliver_reports(self, name="pacs", state=DeliveryState.DELIVERED):
        """Move every report pending for destination `name` to `state`. Return each one's (study, revision)."""
        detail = "status 0000" if state is DeliveryState.DELIVERED else "no"
        attempts = []
        with self.database.transaction() as db:
            for high_priority in (True, False):
                while entries := outbox.list_pending(db, name, 1, high_priority=high_priority):
                    outbox.record_attempt(db, Actor(name), entries[0], state, detail)
                    report = dcmread(BytesIO(entries[0].report.data))
                    attempts.append((int(report.AccessionNumber.removeprefix("ACC")), report.InstanceNumber))
        return attempts

    def run_retention(self, days):
        """Run retention to completion, with its clock `days` ahead."""
        task = RetentionTask(self.database, self.spool, self.config.keep_days, lambda: time.time() + days * DAY_S)
        while task.run_step() < 1:
            pass

    def get_summary(self, study_id=1):
        with self.database.transaction() as db:
            return study_summary.get_study_summary(db, study_id)

    @property
    def spooled_patient_numbers(self):
        """The sorted numeric part of the patient ID of every spool file."""
        return sorted(int(dcmread(path).PatientID[-4:]) for path in self.database.directory.glob("spool/*.dcm"))
