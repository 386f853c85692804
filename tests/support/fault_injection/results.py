"""The observations that a scenario's run yields."""

import re
from collections import Counter
from dataclasses import dataclass, field
from hashlib import sha256
from io import BytesIO
from typing import NamedTuple

from pydicom.filereader import read_dataset

from tests.support.fault_injection.fresh_run import ExpectedResult
from tests.support.fault_injection.payloads import make_identifiers
from tests.support.fault_injection.scenario import ScenarioConfig
from tests.support.fault_injection.traffic import ScenarioInput

NO_SCORE = -1.0  # the score of a withdrawal or a "not analysed" report; lower than any real score
ORU = "ORU"
_DECISION_PATTERN = re.compile(rb"([A-Z][a-z ]+): (present|absent)\. Score ([\d.]+) is")
# The length of the Text Value that follows the concept "Impression". Parsing each content tree would take minutes.
_SR_IMPRESSION_PATTERN = re.compile(rb"SH\x06\x00121073.*?\x40\x00\x60\xa1UT\0\0(.{4})", re.DOTALL)
_REMARK_TEXTS = {
    "withdrawn": b"must be disregarded",
    "unanalysed frontal": b"frontal film of this study was not analysed",
    "failed dictation": b"They were set aside",
    "invalid draft": b"Disregard the previous draft",
    "final report": b"has a final report",
}


@dataclass(frozen=True)
class ReceivedReport:
    """An SR or an ORU as a destination received it. An ORU has no series and no evidence."""

    uid: str
    kind: str  # an SR's SOP Class UID, or ORU
    series_uid: str
    revision: int
    predecessor_uids: frozenset[str]
    identifiers: dict[str, str]
    evidence_uids: frozenset[str]
    impression: str
    score: float
    decisions: frozenset[tuple[str, bool]]
    findings: frozenset[str]  # every mention of a nodule
    remarks: frozenset[str]  # keys of _REMARK_TEXTS
    digest: str

    @property
    def study_uid(self):
        return self.identifiers["StudyInstanceUID"]

    @classmethod
    def from_sr(cls, encoded_report):
        dataset = read_dataset(BytesIO(encoded_report), is_implicit_VR=False, is_little_endian=True)
        impressions = [
            encoded_report[match.end() : match.end() + int.from_bytes(match[1], "little")].decode()
            for match in _SR_IMPRESSION_PATTERN.finditer(encoded_report)
        ]
        return cls(
            uid=dataset.SOPInstanceUID,
            kind=dataset.SOPClassUID,
            series_uid=dataset.SeriesInstanceUID,
            revision=int(dataset.InstanceNumber),
            predecessor_uids=_get_referenced_uids(dataset.get("PredecessorDocumentsSequence", [])),
            identifiers={keyword: str(dataset[keyword].value) for keyword in make_identifiers(0)},
            evidence_uids=_get_referenced_uids(dataset.get("CurrentRequestedProcedureEvidenceSequence", [])),
            impression=" ".join(" ".join(impressions).split()),
            **_search_text(encoded_report),
        )

    @classmethod
    def from_oru(cls, encoded_report):
        msh, pid, obr, *obx_segments = (line.split("|") for line in encoded_report.decode().rstrip("\r").split("\r"))
        values = {obx[3].partition("^")[0]: obx[5] for obx in obx_segments if obx[5] != '""'}
        return cls(
            uid=msh[9],
            kind=ORU,
            series_uid="",
            revision=int(values["REVISION"]),
            predecessor_uids=frozenset(filter(None, values.get("REPLACES", "").split("~"))),
            identifiers=dict(zip(make_identifiers(0), (values["STUDY"], pid[3], pid[5], pid[7], obr[18]), strict=True)),
            evidence_uids=frozenset(),
            impression=" ".join(values.get("IMPRESSION", "").replace("\\.br\\", " ").split()),
            **_search_text(encoded_report),
        )


@dataclass(frozen=True)
class ResourceSample:
    """The resource use of one idle process."""

    memory_mb: float
    thread_count: int
    open_file_count: int


class InstanceRow(NamedTuple):
    """A row of the database's `instances` table."""

    uid: str
    study_uid: str
    status: str
    reason: str | None


@dataclass(frozen=True)
class ScenarioResult:
    config: ScenarioConfig
    acknowledged_inputs: frozenset[ScenarioInput]
    expected_scores: list[float]  # by image index, computed outside the daemon
    expected_results: dict[str, ExpectedResult]  # by Study Instance UID
    healthy_pacs_reports: list[ReceivedReport]  # in order of arrival
    faulty_pacs_reports: list[ReceivedReport]
    ris_reports: list[ReceivedReport]
    instance_rows: list[InstanceRow]
    response_counts: Counter = field(default_factory=Counter)  # by (channel, response)
    rejected_report_uids: frozenset[str] = frozenset()  # to which the faulty PACS returned a failure status

    # The database's failed work, before the final `cxrd retry`.
    dead_lettered_report_uids: tuple[str, ...] = ()
    instance_failure_reasons: tuple[str, ...] = ()
    dictation_failure_reasons: tuple[str, ...] = ()

    # The final state.
    dictation_count: int = 0
    status_problems: tuple[str, ...] = ()  # from `cxrd status`
    unfinished_work_count: int = 0
    mismatched_spool_paths: tuple[str, ...] = ()  # on disk and not in the database, or the reverse
    orphan_command_lines: tuple[str, ...] = ()
    integrity_check_rows: tuple[str, ...] = ("ok",)

    unexplained_failures: tuple[str, ...] = ()
    log_lines: tuple[str, ...] = ()
    resource_samples: dict[str, list[ResourceSample]] = field(default_factory=dict)  # by process name
    # Keyed by fault type, by (fault type, the daemon's activity at that time), and by "starts".
    event_counts: Counter = field(default_factory=Counter)

    @property
    def retains_studies(self):
        return self.config.keep_days > 0

    @property
    def reports_by_destination(self):
        return {
            "the healthy PACS": self.healthy_pacs_reports,
            "the faulty PACS": self.faulty_pacs_reports,
            "the RIS": self.ris_reports,
        }

    @property
    def all_reports(self):
        return self.healthy_pacs_reports + self.faulty_pacs_reports + self.ris_reports

    def find_log_lines(self, pattern):
        return [line for line in self.log_lines if re.search(pattern, line)]


def _search_text(encoded_report):
    """Return the fields of ReceivedReport that every kind of report words alike."""
    decisions = _DECISION_PATTERN.findall(encoded_report)
    return {
        "score": next((float(score) for name, _, score in decisions if name.endswith(b"Pneumonia")), NO_SCORE),
        "decisions": frozenset((name.decode().lower(), decision == b"present") for name, decision, _ in decisions),
        "findings": frozenset(map(bytes.decode, re.findall(rb"\d+ mm nodule in the \w+ \w+ lobe", encoded_report))),
        "remarks": frozenset(remark for remark, text in _REMARK_TEXTS.items() if text in encoded_report),
        "digest": sha256(encoded_report).hexdigest(),
    }


def _get_referenced_uids(study_references):
    return frozenset(
        instance.ReferencedSOPInstanceUID
        for study in study_references
        for series in study.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    )
