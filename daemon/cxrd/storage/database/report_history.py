"""A study's stored reports and its latest result, which the next revision is compared with and must replace."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from sqlite3 import Connection

from cxrd.storage.database.stored_json import load_draft, load_regions
from cxrd.storage.database.studies import StoredReport
from cxrd_models.results import Analysis, Draft, Region

_LATEST_REVISION = "study_id = :id AND revision = (SELECT revision FROM studies WHERE id = :id)"


@dataclass(frozen=True)
class Conclusions:
    """What a scored report says, apart from its numbers and its draft.

    `locations_by_finding` has each positive finding. A location is a region's side and zone, because the box of one
    opacity differs between any two exposures.
    """

    locations_by_finding: Mapping[str, frozenset[tuple[str | None, str]]]
    unanalysed_frontal_count: int = 0

    @classmethod
    def from_regions(cls, regions_by_finding: Mapping[str, Collection[Region]], unanalysed_count: int) -> "Conclusions":
        locations = {
            finding: frozenset((region.side, region.zone) for region in regions)
            for finding, regions in regions_by_finding.items()
        }
        return cls(locations, unanalysed_count)

    @classmethod
    def from_analysis(cls, analysis: Analysis) -> "Conclusions":
        regions = {finding: score.regions for finding, score in analysis.scores.items() if score and score.present}
        return cls.from_regions(regions, len(analysis.unanalysed_frontal_reasons))


@dataclass(frozen=True)
class ReportedResult:
    """The latest revision's result. It has no `draft` once the study is purged."""

    conclusions: Conclusions
    draft: Draft | None


def get_reported_result(db: Connection, study_id: int) -> ReportedResult | None:
    """Return None if the latest revision has no score."""
    study = db.execute("SELECT * FROM studies WHERE id = ?", (study_id,)).fetchone()
    if study["is_positive"] is None:
        return None
    rows = db.execute("SELECT finding, regions FROM study_findings WHERE study_id = ? AND is_positive", (study_id,))
    regions = {row["finding"]: load_regions(row["regions"]) for row in rows}
    return ReportedResult(
        Conclusions.from_regions(regions, study["unanalysed_frontal_count"]),
        load_draft(study["draft"]) if study["draft"] else None,
    )


def list_latest_reports(db: Connection, study_id: int) -> list[StoredReport]:
    rows = db.execute(f"SELECT * FROM reports WHERE {_LATEST_REVISION} ORDER BY kind", {"id": study_id})
    return [StoredReport.from_row(row) for row in rows]


def get_latest_report_kinds(db: Connection, study_id: int) -> set[str]:
    return {row["kind"] for row in db.execute(f"SELECT kind FROM reports WHERE {_LATEST_REVISION}", {"id": study_id})}


def list_predecessors(db: Connection, study_id: int) -> list[StoredReport]:
    """List the reports that the next revision replaces, newest first. A purged one has its tombstone as `data`.

    They are the newest of each kind, and each that a destination may hold as its latest. After two studies were
    combined, neither's reports name the other's, so every report that was ever queued is listed.
    """
    rows = db.execute(
        """SELECT kind, sop_class_uid, sop_instance_uid, coalesce(data, tombstone) AS data FROM reports AS report
           WHERE study_id = :id AND (data IS NOT NULL OR tombstone IS NOT NULL) AND (
               revision = (SELECT max(revision) FROM reports WHERE study_id = :id AND kind = report.kind)
               OR EXISTS (SELECT 1 FROM outbox WHERE report_id = report.id AND (
                   (SELECT is_revision_required FROM studies WHERE id = :id) OR NOT EXISTS (
                       SELECT 1 FROM reports AS later CROSS JOIN outbox AS successor ON successor.report_id = later.id
                       WHERE later.study_id = :id AND later.kind = report.kind AND later.revision > report.revision
                         AND successor.destination = outbox.destination AND +successor.state = 'delivered'))))
           ORDER BY revision DESC""",
        {"id": study_id},
    )
    return [StoredReport.from_row(row) for row in rows]


def count_reports(db: Connection, study_id: int, kind: str) -> int:
    query = "SELECT count(*) FROM reports WHERE study_id = ? AND kind = ?"
    return int(db.execute(query, (study_id, kind)).fetchone()[0])
