"""`cxrd cases`: exports films with a CSV table that `evaluate` and `adapt` read."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from cxrd.formatting import write_csv
from cxrd.pipeline.dictation_selection import select_dictations
from cxrd.pipeline.final_report import select_final_report
from cxrd.storage.database import Database, dictations, instances, labels, studies
from cxrd.storage.database.audit_log import AuditEventType
from cxrd.storage.database.labels import Label, LabelledInstance
from cxrd.storage.queries import study_summary
from cxrd.storage.queries.study_summary import to_local_datetime
from cxrd_models.atomic_files import write_atomically
from cxrd_models.errors import SetupError
from cxrd_models.table_reader import normalise_column_name

CASES_FILE_NAME = "cases.csv"
LABELS_FILE_NAME = "labels.csv"
MISSING_FILE_NAME = "missing.csv"

# There is no `patient_id` column: a spreadsheet may round a long ID, and without the column `evaluate` reads the ID
# from the film.
_CASE_COLUMNS = (
    "file",
    "pneumonia",
    "labels",
    "accession_number",
    "film_patient_id",
    "received",
    "sender",
    "findings",
    "score",
    "threshold",
    "predicted",
    "predicted_observations",
    "impression",
    "bundle_id",
    "reader",
    "report_status",
    "report",
)
_LABEL_COLUMNS = (
    "file",
    "pneumonia",
    "accession_number",
    "film_patient_id",
    "study_instance_uid",
    "sop_instance_uid",
    "reader",
    "labelled",
    "predicted",
    "bundle_id",
)
_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"

_Row = Mapping[str, object]


def export_cases(database: Database, output_directory: Path, since: float) -> tuple[int, int]:
    """Export the scored films received from the timestamp `since` on. Return their count, and how many have a report.

    A finding's column holds only a reader's label. `evaluate` and `adapt` mine `report` where that is blank.
    The films are copied, so that retention cannot delete a file that the table names.
    """
    table_path = output_directory / CASES_FILE_NAME
    if table_path.exists():
        raise SetupError(f"{table_path} already exists and may hold labels; choose another directory for --out")
    with database.transaction() as db:
        study_ids = studies.list_retained_ids(db, since)
    _create_private_directory(output_directory)
    rows = [row for study_id in study_ids for row in _export_study(database, study_id, output_directory, since)]
    if not rows:
        raise SetupError("the database has no scored film from that period; check `cxrd status`, --since and keep_days")
    secondary_label_columns = sorted({column for row in rows for column in row}.difference(_CASE_COLUMNS))
    _write_rows(table_path, [*_CASE_COLUMNS, *secondary_label_columns], rows)
    return len(rows), sum(bool(row["report"]) for row in rows)


def _export_study(database: Database, study_id: int, output_directory: Path, since: float) -> Iterator[_Row]:
    """Copy each scored film of the study to `output_directory`, and yield its row."""
    with database.transaction() as db:
        scored_instances = instances.list_scored(db, study_id)
        summary = study_summary.get_study_summary(db, study_id)
        events = study_summary.list_study_events(db, study_id)
        impression = study_summary.get_impression(db, study_id)
        study_dictations = dictations.list_for_study(db, study_id)
        study_labels = labels.list_for_study(db, study_id, finding=None)
    final_report = select_final_report(study_dictations)
    findings_text = select_dictations(study_dictations).report_text
    received_events = {event.instance_id: event for event in events if event.event_type is AuditEventType.RECEIVED}

    for instance, analysis in scored_instances:
        received_event = received_events[instance.id]
        relative_path = f"films/{instance.id}.dcm"
        if received_event.occurred_at.timestamp() < since:
            continue
        if not _try_copy_file(database.directory / instance.path, output_directory / relative_path):
            continue
        score = analysis.primary_score
        yield {
            "file": relative_path,
            "accession_number": received_event.accession_number,
            "film_patient_id": summary.patient_id,
            "received": received_event.occurred_at.strftime(_TIME_FORMAT),
            "sender": received_event.actor,
            "findings": findings_text,
            "score": round(score.value, 4),
            "threshold": round(score.threshold, 4),
            "predicted": int(score.present),
            "predicted_observations": "|".join(analysis.positive_secondary_findings),
            "impression": impression,
            "bundle_id": analysis.provenance.bundle_id,
            "report_status": final_report.status if final_report else "",
            "report": final_report.text if final_report else "",
            **_build_label_cells([label for label in study_labels if label.instance_id == instance.id]),
        }


def _build_label_cells(instance_labels: Sequence[Label]) -> _Row:
    cells = {normalise_column_name(label.finding): int(label.is_positive) for label in instance_labels}
    return {**cells, "reader": "; ".join(sorted({label.reader for label in instance_labels}))}


def export_labels(database: Database, output_directory: Path, since: float) -> tuple[int, int]:
    """Update `output_directory` with the console's labels. Return the counts of labels with and without their film.

    Each copy is named by the film's digest, so a copy from an earlier export is still used after retention has
    deleted the original.
    """
    labels_path = output_directory / LABELS_FILE_NAME
    missing_path = output_directory / MISSING_FILE_NAME
    with database.transaction() as db:
        labelled_instances = labels.list_labelled_instances(db, since)
        exported_digests = [path.stem for path in output_directory.glob("films/*.dcm")]
        is_earlier_export = missing_path.exists() and labels.has_all_digests(db, exported_digests)
    if labels_path.exists() and not is_earlier_export:
        raise SetupError(
            f"{labels_path} was not exported from this database and may hold labels; choose another directory for --out"
        )
    if not labelled_instances and not is_earlier_export:
        raise SetupError("no film from that period has a label; readers add labels in the console")

    _create_private_directory(output_directory)
    instances_by_path = {f"films/{instance.label.digest}.dcm": instance for instance in labelled_instances}
    exported_rows: list[_Row] = []
    missing_rows: list[_Row] = []
    for relative_path, instance in instances_by_path.items():
        row = _build_label_row(relative_path, instance)
        if _ensure_film_copy(database, instance, output_directory / relative_path):
            exported_rows.append(row)
        else:
            missing_rows.append(row)
    _write_rows(missing_path, _LABEL_COLUMNS, missing_rows)
    _write_rows(labels_path, _LABEL_COLUMNS, exported_rows)

    with database.transaction() as db:
        labels.mark_exported(db, [instance.label for instance in labelled_instances])
    return len(exported_rows), len(missing_rows)


def _build_label_row(relative_path: str, instance: LabelledInstance) -> _Row:
    label = instance.label
    return {
        "file": relative_path,
        "pneumonia": int(label.is_positive),
        "accession_number": instance.accession_number,
        "film_patient_id": instance.patient_id,
        "study_instance_uid": instance.study_instance_uid,
        "sop_instance_uid": instance.sop_instance_uid,
        "reader": label.reader,
        "labelled": to_local_datetime(label.labelled_at).strftime(_TIME_FORMAT),
        "predicted": int(label.predicted_positive),
        "bundle_id": label.bundle_id,
    }


def _ensure_film_copy(database: Database, instance: LabelledInstance, copy_path: Path) -> bool:
    """Copy the film to `copy_path` unless that exists. Return False if there is neither a copy nor an original."""
    if copy_path.exists():
        return True
    return instance.path is not None and _try_copy_file(database.directory / os.fsdecode(instance.path), copy_path)


def _try_copy_file(source_path: Path, copy_path: Path) -> bool:
    """Return False if `source_path` does not exist, which happens when retention has just deleted it."""
    try:
        with write_atomically(copy_path, temporary_path=copy_path.with_suffix(".part"), durable=False) as partial_path:
            shutil.copyfile(source_path, partial_path)
    except FileNotFoundError:
        return False
    return True


def _create_private_directory(output_directory: Path) -> None:
    os.umask(0o077)  # The films and tables hold patient data.
    (output_directory / "films").mkdir(parents=True, exist_ok=True)


def _write_rows(path: Path, columns: Sequence[str], rows: Iterable[_Row]) -> None:
    write_csv(path, columns, ([row.get(column) for column in columns] for row in rows))
