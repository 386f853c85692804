"""The commands that set up a site: `init`, `doctor` and `user`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cxrd.cli.options import BUNDLE_HELP, CONFIG_HELP
from cxrd_models.errors import SetupError


def create_config(
    config_path: Annotated[
        Path, typer.Option("--config", metavar="FILE", help="The file to write. It must not exist.")
    ] = Path("cxrd.toml"),
    bundle_directory: Annotated[Path | None, typer.Option("--bundle", metavar="BUNDLE", help=BUNDLE_HELP)] = None,
    state_directory: Annotated[
        Path | None, typer.Option("--state-dir", metavar="DIR", help="The directory for the database and the spool.")
    ] = None,
    senders: Annotated[
        list[str] | None,
        typer.Option("--sender", metavar="AE@ADDRESS", help="A modality that is allowed to send. Can be repeated."),
    ] = None,
    pacs: Annotated[
        str | None, typer.Option("--pacs", metavar="AE@HOST:PORT", help="The destination of the reports.")
    ] = None,
    shadow: Annotated[bool, typer.Option("--shadow", help="Analyse and record, but send nothing.")] = False,
    hl7_senders: Annotated[
        list[str] | None,
        typer.Option(
            "--hl7-sender",
            metavar="APPLICATION@ADDRESS",
            help="A system that sends reports or ADT by HL7, named as in its MSH-3. Can be repeated.",
        ),
    ] = None,
    no_http: Annotated[bool, typer.Option("--no-http", help="Leave HTTP and the console off.")] = False,
) -> None:
    """Write a short commented configuration."""
    from cxrd.init import write_initial_config

    write_initial_config(
        config_path,
        bundle=bundle_directory,
        state_dir=state_directory,
        senders=senders or [],
        hl7_senders=hl7_senders or [],
        pacs=pacs,
        shadow=shadow,
        with_http=not no_http,
    )


def check_installation(
    config_path: Annotated[
        Path, typer.Option("--config", metavar="FILE", envvar="CXRD_CONFIG", readable=False, help=CONFIG_HELP)
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    user_name: Annotated[
        str | None,
        typer.Option("--user", metavar="NAME", help="For root: the daemon's user, if it cannot be detected."),
    ] = None,
) -> None:
    """Check everything that the daemon needs, and print how to fix each failure. Safe while the daemon runs."""
    from cxrd.doctor import run_doctor

    if not run_doctor(config_path, user_name, as_json=as_json):
        raise typer.Exit(1)


def create_user(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name in the audit trail: up to 16 characters.")],
    permissions: Annotated[
        list[str] | None,
        typer.Option(
            "--may", metavar="RIGHT", help="draft, metrics, review or store. Can be repeated. The default is all."
        ),
    ] = None,
) -> None:
    """Generate a password for HTTP and the console, and print the lines to add to the configuration."""
    from pydantic import ValidationError

    from cxrd.config.http import generate_user

    try:
        user, password = generate_user(name, permissions) if permissions else generate_user(name)
    except ValidationError:
        raise SetupError(
            "NAME must have 1 to 16 ASCII characters and no colon or backslash, "
            "and --may must be draft, metrics, review or store"
        ) from None
    print(f"\n{user.format_table()}", end="")
    print(f"The password of {user.name}, which is not stored: {password}", file=sys.stderr)
