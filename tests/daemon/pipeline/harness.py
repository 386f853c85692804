"""The real intake, database and pipeline, with a fake worker that builds no DICOM reports."""

from dataclasses import replace
from itertools import count

from pydicom import dcmread

from cxrd.config import DicomDestination
from cxrd.intake.directory.scanner import DirectoryScanner
from cxrd.intake.ingest import InPlaceIngestor
from cxrd.pipeline.routing import Router
from cxrd.pipeline.runner import Pipeline
from cxrd.pipeline.study_completion import StudyCompletionTracker
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.studies import StoredReport
from cxrd.system.loop import WakeupEvent
from cxrd.worker.jobs import WithdrawalJob
from cxrd_models.results import PRIMARY_FINDING, Analysis, Draft, ModelIdentity, Provenance, Score, Sentence
from tests.support.dicom_peers import build_destination
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset

STABILITY_TIMEOUT_S = 5
IMAGE_IMPRESSION = "From the film alone."
EFFUSION = "Small left pleural effusion."
NODULE = "There is a nodule in the right upper lobe."
OTHER_STUDY_UID = {"StudyInstanceUID": "1.2.99"}
PACS_ROUTER = Router([DicomDestination(**build_destination(104))])
_PIXELS = make_chest_pixels(size=4)


def make_film(score=20, **attributes):
    """Build a tiny film, which RecordingWorker scores as `score` percent."""
    return make_chest_film(pixels=_PIXELS, **{"StudyInstanceUID": "1.2.3", "InstanceNumber": score} | attributes)


def make_sr(findings=EFFUSION, **attributes):
    """Build a dictation for the study of `make_film`."""
    return make_text_sr(findings, make_film(), **attributes)


def make_provenance(bundle_id):
    model = ModelIdentity("model", "manufacturer", "00")
    return Provenance(bundle_id, "recipe", model, model)


def make_film_analysis(score, *, bundle_id="first", threshold=0.5, has_effusion=False):
    scores = {
        PRIMARY_FINDING: Score(score, threshold, calibrated=False),
        "Pleural Effusion": Score(1.0 if has_effusion else 0.0, 0.5, calibrated=True),
    }
    sentences = (Sentence("Possible effusion.", "rule", ("Pleural Effusion",)),) if has_effusion else ()
    return Analysis(scores, Draft(IMAGE_IMPRESSION, sentences), make_provenance(bundle_id))


class RecordingWorker:
    """Scores a film by its Instance Number, drafts by repeating the findings, and records its jobs.

    Each call pops and raises the last of `analysis_errors` or `draft_errors`, if there is one. Each of
    `during_report` is called once, during the next report job.
    """

    def __init__(self):
        self.bundle_id = "first"
        self.threshold = 0.5
        self.finds_effusion = False
        self.analysis_errors = []
        self.draft_errors = []
        self.during_report = []
        self.draft_jobs = []
        self.report_jobs = []

    def start(self):
        return make_provenance(self.bundle_id)

    def read_score(self, path):
        return dcmread(path).InstanceNumber / 100

    def analyse_film(self, path):
        if self.analysis_errors:
            raise self.analysis_errors.pop()
        return make_film_analysis(
            self.read_score(path), bundle_id=self.bundle_id, threshold=self.threshold, has_effusion=self.finds_effusion
        )

    def draft_impression(self, job):
        if self.draft_errors:
            raise self.draft_errors.pop()
        self.draft_jobs.append(job)
        return replace(job.analysis, draft=Draft(job.findings, from_findings=True))

    def run_job(self, job):
        """Run a PixelDigestJob, in which no image decodes."""
        return [""] * len(job.film_paths)

    def write_reports(self, job):
        """Return one empty report of each kind, whose UID is the job's index in `report_jobs`."""
        while self.during_report:
            self.during_report.pop()()
        self.report_jobs.append(job)
        uid = str(len(self.report_jobs) - 1)
        withdrawal_job = job if isinstance(job, WithdrawalJob) else job.oru_withdrawal
        withdrawn_kinds = withdrawal_job.kinds if withdrawal_job else frozenset()
        return [
            StoredReport(kind, "1.2", uid, b"", is_withdrawal=kind in withdrawn_kinds)
            for kind in sorted(job.kinds | withdrawn_kinds)
        ]


class PipelineHarness:
    def __init__(self, database, clock, router=PACS_ROUTER):
        self.database = database
        self.worker = RecordingWorker()
        self.completion_tracker = StudyCompletionTracker(STABILITY_TIMEOUT_S, WakeupEvent(), clock)
        self._ingestor = InPlaceIngestor(database, self.completion_tracker)
        self._file_numbers = count()
        self.set_router(router)

    def set_router(self, router):
        self.pipeline = Pipeline(self.database, self.worker, self.completion_tracker, router)

    def ingest_objects(self, *datasets, session="association"):
        """Save and ingest `datasets`, and leave `session` open."""
        for dataset in datasets:
            path = save_dataset(dataset, self.database.directory / "in" / str(next(self._file_numbers)))
            (entry,) = DirectoryScanner([str(path)]).scan_all()
            self._ingestor.ingest_file(entry, session, Sender("ROOM", high_priority=True))

    def close_session(self, session="association"):
        self.completion_tracker.close_session(session)

    def store_objects(self, *datasets):
        self.ingest_objects(*datasets)
        self.close_session()

    def run_until_idle(self):
        """Run the pipeline, and deliver its reports. Return the delay until more work is due, or None."""
        while (delay_s := self.pipeline.run_step()) == 0:
            pass
        with self.database.transaction(durable=False) as db:
            db.execute("UPDATE outbox SET state = 'delivered' WHERE state = 'pending'")
        return delay_s

    def receive_together(self, *datasets):
        self.store_objects(*datasets)
        self.run_until_idle()

    def receive_separately(self, *datasets):
        for dataset in datasets:
            self.receive_together(dataset)

    def select_column(self, sql):
        with self.database.transaction() as db:
            return [row[0] for row in db.execute(sql)]

    @property
    def committed_jobs(self):
        """The report job of each committed revision, in order."""
        uids = self.select_column("SELECT sop_instance_uid FROM reports WHERE kind = 'tid1500' ORDER BY id")
        return [self.worker.report_jobs[int(uid)] for uid in uids]

    @property
    def outbox_results(self):
        """The (score, bundle ID) of each revision in the outbox, in order."""
        query = "SELECT sop_instance_uid FROM outbox JOIN reports ON id = report_id WHERE kind = 'tid1500' ORDER BY id"
        analyses = [self.worker.report_jobs[int(uid)].analysis for uid in self.select_column(query)]
        return [(analysis.primary_score.value, analysis.provenance.bundle_id) for analysis in analyses]

    @property
    def impressions(self):
        return [job.analysis.draft.impression for job in self.committed_jobs]

    @property
    def latest_notes(self):
        return " ".join(self.committed_jobs[-1].analysis.draft.notes)

    @property
    def dictation_statuses(self):
        return self.select_column("SELECT status FROM dictations ORDER BY id")

    @property
    def dictation_reasons(self):
        return self.select_column("SELECT reason FROM dictations ORDER BY id")
