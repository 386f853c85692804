"""The command line: maps each command name to its function.

The command modules import their dependencies inside the functions, which keeps `--help` and start-up fast. A
function's docstring is its command's help text.
"""

import sys

import typer

from cxrd.cli import (
    admin_commands,
    archive_commands,
    drafter_commands,
    export_commands,
    options,
    pipeline_commands,
    scorer_commands,
    setup_commands,
)
from cxrd_models.errors import OUT_OF_MEMORY_REASON, CxrdError

app = typer.Typer(
    help="Score chest X-rays for pneumonia and return draft Structured Reports. Not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, which hold patient data
)
app.callback()(options.handle_global_options)

app.command("demo")(pipeline_commands.run_demo_command)
app.command("export")(export_commands.export_recipe)
app.command("serve")(pipeline_commands.run_serve_command)
app.command("batch")(pipeline_commands.run_batch_command)
app.command("retrieve")(archive_commands.retrieve_studies)
app.command("draft")(drafter_commands.draft_impressions)

app.command("init")(setup_commands.create_config)
app.command("doctor")(setup_commands.check_installation)
app.command("user")(setup_commands.create_user)

app.command("status")(admin_commands.show_status)
app.command("retry")(admin_commands.retry_work)
app.command("dismiss")(admin_commands.dismiss_work)
app.command("withdraw")(admin_commands.withdraw_study)
app.command("audit")(admin_commands.print_audit_log)
app.command("cases")(admin_commands.export_case_table)
app.command("backup")(archive_commands.create_backup)

adapt_app = typer.Typer(help="Fit a bundle to your own labelled data, as a new bundle.", no_args_is_help=True)
adapt_app.command("drafter")(drafter_commands.adapt_drafter)
adapt_app.command("scorer")(scorer_commands.adapt_scorer)
app.add_typer(adapt_app, name="adapt")

evaluate_app = typer.Typer(help="Measure a bundle on your own labelled data.", no_args_is_help=True)
evaluate_app.command("scorer")(scorer_commands.evaluate_scorer)
evaluate_app.command("drafter")(drafter_commands.evaluate_drafter)
app.add_typer(evaluate_app, name="evaluate")


def main() -> None:
    """Run a command. An expected error is printed as one line, with exit status 1."""
    try:
        app(prog_name="cxrd")
    except (CxrdError, OSError) as error:
        sys.exit(f"cxrd: {error}")
    except MemoryError:
        sys.exit(f"cxrd: {OUT_OF_MEMORY_REASON}")
