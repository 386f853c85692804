"""The commands that administer a daemon through its database: `status`, `retry`, `dismiss`, `withdraw` and more."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from getpass import getuser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cxrd.cli.options import ConfigOption
from cxrd.formatting import format_count

if TYPE_CHECKING:
    from cxrd.config import Config
    from cxrd.storage.database import Database
    from cxrd.storage.database.audit_log import Actor

_AUDIT_PAGE_SIZE = 1000
_LABEL_CONSUMERS = "`cxrd evaluate scorer` or `cxrd adapt scorer`"

_AccessionArgument = Annotated[str | None, typer.Argument(metavar="[ACCESSION]", help="An accession number.")]
_PatientOption = Annotated[str | None, typer.Option("--patient", metavar="ID", help="A patient ID.")]
_StudyOption = Annotated[
    int | None, typer.Option("--study", metavar="NUMBER", min=1, max=2**62, help="A study's number in the log.")
]
_DestinationOption = Annotated[
    str | None, typer.Option("--destination", metavar="NAME", help="Only the reports for this destination.")
]
_SinceOption = Annotated[
    datetime | None, typer.Option("--since", metavar="DATE", help="Only from this date on, such as 2027-01-31.")
]


def show_status(
    config_path: ConfigOption,
    accession_number: _AccessionArgument = None,
    patient_id: _PatientOption = None,
    study_id: _StudyOption = None,
    only_problems: Annotated[
        bool, typer.Option("--troubled", help="List the studies that need attention instead of the recent ones.")
    ] = False,
    limit: Annotated[int, typer.Option("--limit", min=0, max=10**6, help="The number of studies to list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the queue, destinations and recent studies, or one study's history."""
    from cxrd.admin import json_schema, status, status_text
    from cxrd.storage.queries.study_summary import StudyFilter

    study_filter = StudyFilter(accession_number, patient_id, study_id)
    if study_filter:
        with _connect_to_state(config_path) as (config, database), database.transaction() as db:
            lookup_result = status.lookup_studies(db, config, study_filter)
        if as_json:
            _print_json(json_schema.convert_lookup_result(lookup_result), indent=2)
        else:
            status_text.print_lookup_result(lookup_result)
    else:
        with _connect_to_state(config_path) as (config, database), database.transaction() as db:
            service_status = status.get_status(db, config, limit, troubled=only_problems)
        if as_json:
            _print_json(json_schema.convert_status(service_status), indent=2)
        else:
            status_text.print_status(service_status, troubled=only_problems)


def retry_work(
    config_path: ConfigOption,
    accession_number: _AccessionArgument = None,
    patient_id: _PatientOption = None,
    study_id: _StudyOption = None,
    destination: _DestinationOption = None,
) -> None:
    """Resend parked reports, and retry failed films and dictations: all of them, or those of the selected studies."""
    from cxrd.admin import actions
    from cxrd.storage.database import is_in_use
    from cxrd.storage.queries.study_summary import StudyFilter

    study_filter = StudyFilter(accession_number, patient_id, study_id)
    with _connect_to_state(config_path, write=True) as (config, database), database.transaction() as db:
        affected = actions.retry_failed_work(db, config, study_filter, destination, _get_operator())
    if not (affected.report_count or affected.instance_count or affected.dictation_count):
        print("Nothing to try again: no such report is waiting or parked, and no such film or dictation has failed.")
        return
    retry_time = "now" if is_in_use(config.state_dir) else "when cxrd starts"
    shadow_note = " Shadow mode is on, so no report is sent yet." if config.shadow else ""
    print(
        f"{format_count(affected.report_count, 'report')}, {format_count(affected.instance_count, 'film')} "
        f"and {format_count(affected.dictation_count, 'dictation')} will be tried again {retry_time}.{shadow_note}"
    )


def dismiss_work(
    config_path: ConfigOption,
    accession_number: _AccessionArgument = None,
    patient_id: _PatientOption = None,
    study_id: _StudyOption = None,
    destination: _DestinationOption = None,
    only_failed: Annotated[bool, typer.Option("--failed", help="Only failed films and dictations.")] = False,
    only_suppressed: Annotated[
        bool, typer.Option("--withheld", help="Only the studies whose reports shadow mode withheld.")
    ] = False,
    only_unmatched: Annotated[bool, typer.Option("--held", help="Only dictations that could not be used.")] = False,
    only_alerts: Annotated[
        bool, typer.Option("--alerts", help="Only alerts, such as a film that was moved to another patient.")
    ] = False,
) -> None:
    """Dismiss undelivered reports, failed work or shadow cases, so that retention can remove them."""
    from cxrd.admin import actions
    from cxrd.storage.queries.study_summary import StudyFilter

    study_filter = StudyFilter(accession_number, patient_id, study_id)
    with _connect_to_state(config_path, write=True) as (config, database), database.transaction() as db:
        scope = actions.DismissScope(destination, only_failed, only_suppressed, only_unmatched, only_alerts)
        affected = actions.dismiss_work(db, config, study_filter, scope, _get_operator())
    print(
        f"Dismissed {format_count(affected.report_count, 'report')}, {format_count(affected.instance_count, 'film')}, "
        f"{format_count(affected.study_count, 'shadow case')} "
        f"and {format_count(affected.dictation_count, 'dictation')}."
    )
    if affected.alert_count:
        print(f"Marked {format_count(affected.alert_count, 'alert')} as seen.")


def withdraw_study(
    config_path: ConfigOption,
    reason: Annotated[
        str, typer.Option("--reason", metavar="TEXT", help="Every recipient sees it, so name no other patient.")
    ],
    accession_number: _AccessionArgument = None,
    patient_id: _PatientOption = None,
    study_id: _StudyOption = None,
) -> None:
    """Take back one study's result from every destination that has it. Its present films never count again."""
    from cxrd.admin.corrections import withdraw_matching_study
    from cxrd.storage.database import is_in_use
    from cxrd.storage.queries.study_summary import StudyFilter

    if accession_number is None and study_id is None:
        raise typer.BadParameter("give an accession number or --study")
    study_filter = StudyFilter(accession_number, patient_id, study_id)
    with _connect_to_state(config_path, write=True) as (config, database), database.transaction() as db:
        withdrawn_id = withdraw_matching_study(db, study_filter, reason, _get_operator())
    send_time = "now" if is_in_use(config.state_dir) else "when cxrd starts"
    if config.shadow:
        send_time = "when shadow mode ends"
    print(f"Study {withdrawn_id} is withdrawn. Each destination that has its report gets a withdrawal {send_time}.")


def print_audit_log(config_path: ConfigOption, since: _SinceOption = None) -> None:
    """Print the audit trail, one JSON line per event: each sender, the bundle used, and each delivery."""
    from cxrd.admin.json_schema import convert_audit_event
    from cxrd.storage.queries import study_summary

    since_timestamp = since.timestamp() if since else 0
    last_event_id = 0
    with _connect_to_state(config_path) as (_, database):
        while True:
            # One short transaction per page: an open reader would keep deleted text in the write-ahead log.
            with database.transaction() as db:
                events = study_summary.list_events(db, last_event_id, since_timestamp, _AUDIT_PAGE_SIZE)
            if not events:
                return
            for event in events:
                _print_json(convert_audit_event(event))
            last_event_id = events[-1].id


def export_case_table(
    config_path: ConfigOption,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for the table and the films.")
    ],
    since: _SinceOption = None,
    only_labelled: Annotated[
        bool, typer.Option("--labelled", help="Export the labels entered in the console.")
    ] = False,
) -> None:
    """Export the scored films and their results as a table to label, for `evaluate` and `adapt`."""
    since_timestamp = since.timestamp() if since else 0
    if only_labelled:
        _export_labelled_cases(config_path, output_directory, since_timestamp)
    else:
        _export_unlabelled_cases(config_path, output_directory, since_timestamp)


def _export_unlabelled_cases(config_path: Path, output_directory: Path, since_timestamp: float) -> None:
    from cxrd.admin.case_export import CASES_FILE_NAME, export_cases

    with _connect_to_state(config_path) as (_, database):
        film_count, reported_count = export_cases(database, output_directory, since_timestamp)
    print(f"{format_count(film_count, 'film')} in {output_directory / CASES_FILE_NAME}.")
    if reported_count:
        print(f"Labels can be mined from the final report of {format_count(reported_count, 'film')}.")
        print(f"Give the table to {_LABEL_CONSUMERS}. A reader's 1 or 0 in its `pneumonia` column outranks the report.")
    else:
        print(f"Fill in its `pneumonia` column with 1 or 0, then give it to {_LABEL_CONSUMERS}.")


def _export_labelled_cases(config_path: Path, output_directory: Path, since_timestamp: float) -> None:
    from cxrd.admin.case_export import LABELS_FILE_NAME, MISSING_FILE_NAME, export_labels

    with _connect_to_state(config_path, write=True) as (_, database):
        film_count, missing_count = export_labels(database, output_directory, since_timestamp)
    labels_path, missing_path = output_directory / LABELS_FILE_NAME, output_directory / MISSING_FILE_NAME
    print(f"{format_count(film_count, 'labelled film')} in {labels_path}, for {_LABEL_CONSUMERS}.")
    if missing_count:
        print(f"{missing_path} lists {format_count(missing_count, 'more label')}, whose films retention has removed.")
        print("To use them, fetch each film from the PACS, save it as its `file`, and run this again.")


@contextmanager
def _connect_to_state(config_path: Path, *, write: bool = False) -> Iterator[tuple["Config", "Database"]]:
    """Load the configuration and connect to the database in its `state_dir`. The daemon may be running."""
    from cxrd.config import load_config
    from cxrd.storage.database import connect_database

    config = load_config(config_path)
    with connect_database(config.state_dir, write=write) as database:
        yield config, database


def _get_operator() -> "Actor":
    """Return the user who runs the command, for the audit trail."""
    from cxrd.storage.database.audit_log import Actor

    with suppress(KeyError, OSError):  # a container's user may have no name
        return Actor(os.environ.get("SUDO_USER") or getuser())
    return Actor(f"user {os.getuid()}")


def _print_json(value: object, indent: int | None = None) -> None:
    from pydantic_core import to_json

    sys.stdout.buffer.write(to_json(value, indent=indent) + b"\n")
