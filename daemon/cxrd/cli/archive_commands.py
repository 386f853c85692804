"""The commands that copy patient data to a directory: `retrieve` and `backup`."""

from datetime import date, datetime
from pathlib import Path
from typing import Annotated

import typer

from cxrd.cli.options import ConfigOption
from cxrd.formatting import format_count
from cxrd.system.process import freeze_gc_during_imports

_DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d"]


def retrieve_studies(
    config_path: ConfigOption,
    archive_name: Annotated[str, typer.Option("--archive", metavar="NAME", help="An entry of [[archives]].")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="The directory for the DICOM files.")],
    since: Annotated[
        datetime | None,
        typer.Option("--since", metavar="DATE", formats=_DATE_FORMATS, help="The first study date, as 2027-01-31."),
    ] = None,
    until: Annotated[
        datetime | None,
        typer.Option("--until", metavar="DATE", formats=_DATE_FORMATS, help="The last study date; by default today."),
    ] = None,
    accessions_path: Annotated[
        Path | None,
        typer.Option("--accessions", metavar="FILE", help="Instead of dates: a list or table of accession numbers."),
    ] = None,
    studies_per_minute: Annotated[
        float | None, typer.Option("--rate", metavar="N", min=0.01, help="Fetch at most N studies a minute.")
    ] = None,
) -> None:
    """Fetch chest studies and their reports from an archive, for `batch`. A second run resumes."""
    if not (since or accessions_path) or (accessions_path and (since or until)):
        raise typer.BadParameter("give either --since, with an optional --until, or --accessions")
    with freeze_gc_during_imports():
        import logging
        import signal

        from cxrd.config import load_config
        from cxrd.intake.retrieval.accession_list import read_accession_numbers
        from cxrd.intake.retrieval.runner import DateRange, RetrievalOptions, run_retrieval
        from cxrd.system.logs import start_logging
        from cxrd.system.progress import ConsoleHandler, show_progress

    criteria: DateRange | list[str]
    if since:
        criteria = DateRange(since.date(), until.date() if until else date.today())  # noqa: DTZ011 (dates are local)
        if criteria.last_date < criteria.first_date:
            raise typer.BadParameter(f"--since {criteria.first_date} is after the last date, {criteria.last_date}")
    elif accessions_path:
        criteria = read_accession_numbers(accessions_path)
    config = load_config(config_path)
    start_logging(logging.INFO, ConsoleHandler())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with show_progress() as track:
        run_retrieval(config, RetrievalOptions(archive_name, criteria, output_directory, studies_per_minute), track)


def create_backup(
    config_path: ConfigOption,
    backup_directory: Annotated[Path, typer.Option("--out", metavar="PATH", help="The directory to create.")],
) -> None:
    """Copy the database and the spool to a new directory, which can serve as a state_dir. The daemon may be running."""
    from cxrd.admin.backup import create_state_backup
    from cxrd.config import load_config

    summary = create_state_backup(load_config(config_path), backup_directory)
    print(f"Backed up the database and {format_count(summary.file_count, 'spool file')} to {backup_directory}.")
    if summary.missing_count:
        print(f"Warning: the database refers to {format_count(summary.missing_count, 'file')} that the spool lacks.")
