"""The console's list of studies: its filters, its orders and its rows."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from enum import IntEnum, IntFlag
from sqlite3 import Connection
from typing import Literal, NamedTuple

from cxrd.storage.database import labels, report_comparisons, studies, study_images, worklist_keys
from cxrd.storage.database.image_conditions import IS_NOT_REMOVED
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.labels import Label
from cxrd.storage.queries.study_summary import StudySummary, get_study_summary, to_local_datetime
from cxrd_models.labelling import MinedLabel
from cxrd_models.results import PRIMARY_FINDING

SortKey = Literal["priority", "name", "date", "score", "received"]

# Each order's index, and all the columns of that index. No query then reads the table or sorts.
_INDEX_BY_SORT_KEY: dict[SortKey, tuple[str, tuple[str, ...]]] = {
    "priority": ("studies_worklist", ("worklist_rank", "study_date", "received_at")),
    "name": ("studies_by_name", ("name_key", "received_at", "worklist_rank")),
    "date": ("studies_by_date", ("study_date", "received_at", "worklist_rank")),
    "score": ("studies_by_score", ("primary_score", "received_at", "worklist_rank")),
    "received": ("studies_by_receipt", ("received_at", "worklist_rank", "name_key", "patient_id", "accession_number")),
}
_LABELLED_STUDY_IDS = f"""SELECT study_id FROM labels CROSS JOIN instances ON instances.id = instance_id
                          WHERE finding = :primary_finding AND labelled_at <= :unlabelled_at AND {IS_NOT_REMOVED}"""


class WorklistGroup(IntEnum):
    """The values of `studies.worklist_group`, by the primary finding.

    `OTHER` was not analysed either, but none of its instances failed or was sent as a frontal chest image.
    """

    POSITIVE = 0
    NOT_ANALYSED = 1
    IN_PROGRESS = 2
    NEGATIVE = 3
    OTHER = 4

    @property
    def is_scored(self) -> bool:
        return self in (WorklistGroup.POSITIVE, WorklistGroup.NEGATIVE)


class WorklistFlag(IntFlag):
    """The terms of `studies.worklist_rank`. Each outranks all those below it together."""

    CRITICAL = 256  # the latest report text has a critical finding
    STAT = 128
    POSITIVE = 64  # for any finding
    RESULT_MISSING = 32  # a frontal film has no score, although another may have one
    IN_PROGRESS = 16
    NEGATIVE = 8
    NO_RESULT_EXPECTED = 4
    WITHDRAWN = 2
    LABELLABLE = 1  # scored, and not purged


@dataclass(frozen=True)
class WorklistFilter:
    """Selects `study_ids` or, if that is None, the studies whose latest instance was received at or after `since`.

    If set, a study needs one of `flags`, and must have been without a label at the time `unlabelled_at`.
    """

    since: float = 0
    study_ids: Collection[int] | None = None
    flags: WorklistFlag | None = None
    unlabelled_at: float | None = None


class WorklistOrder(NamedTuple):
    key: SortKey = "priority"
    is_descending: bool = True


class ListPosition(NamedTuple):
    """A study's neighbours in a list, and its own number there, from 1."""

    number: int
    study_count: int
    previous_id: int | None
    next_id: int | None


@dataclass(frozen=True)
class WorklistRow:
    """One study in the worklist. `identifiers` and `patient_sex` are None once the study is purged.

    `unanalysed_frontal_reasons` are those of the frontal or failed instances that have no score. `positive_findings`
    are the positive secondary findings. `has_discrepancy` is true if the dictated findings and the scores disagree.
    `study_date` is None if the images give no valid one.
    """

    summary: StudySummary
    group: WorklistGroup
    flags: WorklistFlag
    identifiers: PatientStudyIdentifiers | None
    patient_sex: str | None
    received_at: datetime
    study_date: date | None
    is_stat: bool
    critical_findings: Mapping[str, MinedLabel]
    has_final_report: bool
    contradicted_findings: Mapping[str, bool]  # whether the final report is positive, where the result differs
    unanalysed_frontal_reasons: Sequence[str]
    positive_findings: Sequence[str]
    has_discrepancy: bool
    labels: Sequence[Label]

    @property
    def unscored_count(self) -> int:
        return len(self.unanalysed_frontal_reasons)

    @property
    def present_findings(self) -> list[str]:
        """Every positive finding, the primary one first."""
        return [*([PRIMARY_FINDING] if self.group is WorklistGroup.POSITIVE else []), *self.positive_findings]


def count_by_flags(db: Connection, worklist_filter: WorklistFilter) -> dict[WorklistFlag, int]:
    """Count the studies that have each combination of flags."""
    source, parameters = _build_source(worklist_filter, "priority")
    rows = db.execute(f"SELECT worklist_rank, count(*) FROM {source} GROUP BY worklist_rank", parameters)
    return {WorklistFlag(rank): study_count for rank, study_count in rows}


def list_rows(
    db: Connection, worklist_filter: WorklistFilter, order: WorklistOrder, offset: int, limit: int
) -> list[WorklistRow]:
    source, parameters = _build_source(worklist_filter, order.key)
    query = f"SELECT id FROM {source} ORDER BY {_build_ordering(order)} LIMIT {limit:d} OFFSET {offset:d}"
    return [get_row(db, row["id"]) for row in db.execute(query, parameters).fetchall()]


def find_position(
    db: Connection, worklist_filter: WorklistFilter, order: WorklistOrder, study_id: int
) -> ListPosition | None:
    """Find where a study is in the whole list, or would be if it still passed the filter."""
    source, parameters = _build_source(worklist_filter, order.key, included_id=study_id)
    # One array is several times as fast to fetch as 100,000 rows.
    query = f"SELECT json_group_array(id) FROM (SELECT id FROM {source} ORDER BY {_build_ordering(order)})"
    study_ids = json.loads(db.execute(query, parameters).fetchone()[0])
    if study_id not in study_ids:
        return None
    index = study_ids.index(study_id)
    previous_id, _, next_id = [None, *study_ids, None][index : index + 3]
    return ListPosition(index + 1, len(study_ids), previous_id, next_id)


def _build_source(
    worklist_filter: WorklistFilter, sort_key: SortKey, included_id: int | None = None
) -> tuple[str, dict[str, object]]:
    """Return the text of the FROM and WHERE clauses, and their parameters."""
    parameters = {**vars(worklist_filter), "included_id": included_id, "primary_finding": PRIMARY_FINDING}
    if worklist_filter.study_ids is None:
        index_name, _ = _INDEX_BY_SORT_KEY[sort_key]
        source, conditions = f"studies INDEXED BY {index_name} WHERE merged_into_id IS NULL", ["received_at >= :since"]
    else:
        parameters["study_ids"] = json.dumps(list(worklist_filter.study_ids))
        source, conditions = "studies NOT INDEXED WHERE id IN (SELECT value FROM json_each(:study_ids))", ["TRUE"]
    if worklist_filter.flags is not None:
        conditions.append(f"worklist_rank & {worklist_filter.flags:d}")
    if worklist_filter.unlabelled_at is not None:
        conditions.append(f"worklist_rank & {WorklistFlag.LABELLABLE:d} AND id NOT IN ({_LABELLED_STUDY_IDS})")
    return f"{source} AND ({' AND '.join(conditions)}{' OR +id = :included_id' if included_id else ''})", parameters


def _build_ordering(order: WorklistOrder) -> str:
    _, (first_column, *other_columns) = _INDEX_BY_SORT_KEY[order.key]
    direction = "DESC" if order.is_descending else "ASC"
    return ", ".join([f"{first_column} {direction} NULLS LAST", *(f"{name} {direction}" for name in other_columns)])


def get_row(db: Connection, study_id: int) -> WorklistRow:
    row = db.execute(
        """SELECT worklist_group, worklist_rank, received_at, study_date, is_stat, critical_findings,
                  coalesce(nullif(json_extract(demographics, '$.sex'), ''), patient_sex) AS patient_sex,
                  EXISTS (SELECT 1 FROM dictations WHERE study_id = :id AND status = 'FINAL') AS has_final_report,
                  json_array_length(draft, '$.disagreements') AS discrepancy_count
           FROM studies WHERE id = :id""",
        {"id": study_id},
    ).fetchone()
    identifiers = worklist_keys.find_current_identifiers(db, study_id)
    return WorklistRow(
        summary=get_study_summary(db, study_id),
        group=WorklistGroup(row["worklist_group"]),
        flags=WorklistFlag(row["worklist_rank"]),
        identifiers=identifiers,
        patient_sex=row["patient_sex"],
        received_at=to_local_datetime(row["received_at"]),
        # The column is only a sort key, in which the date of receipt stands in for an invalid date.
        study_date=studies.parse_study_date(identifiers.study_date if identifiers else row["study_date"]),
        is_stat=bool(row["is_stat"]),
        critical_findings=worklist_keys.load_critical_findings(row["critical_findings"]),
        has_final_report=bool(row["has_final_report"]),
        contradicted_findings=report_comparisons.get_contradicted_findings(db, study_id),
        unanalysed_frontal_reasons=study_images.list_unanalysed_frontal_reasons(db, study_id),
        positive_findings=studies.list_positive_secondary_findings(db, study_id),
        has_discrepancy=bool(row["discrepancy_count"]),
        labels=labels.list_for_study(db, study_id, finding=None),
    )
