"""The options that several commands share.

Every option spells out its name, so that renaming a Python parameter cannot change the command line.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from cxrd_models.errors import SetupError
from cxrd_models.types import AugmentationMode

BUNDLE_HELP = "A directory written by `cxrd export`."
CONFIG_HELP = "The TOML configuration file."

BundleOption = Annotated[Path, typer.Option("--bundle", metavar="BUNDLE", help=BUNDLE_HELP)]
ConfigOption = Annotated[Path, typer.Option("--config", metavar="FILE", envvar="CXRD_CONFIG", help=CONFIG_HELP)]
NewBundleOption = Annotated[Path, typer.Option("--out", metavar="NEW", help="The bundle directory to write.")]
ViewsOption = Annotated[
    AugmentationMode | None,
    typer.Option("--views", help="Test-time augmentation: one view of each film, or an ensemble of up to 64."),
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"cxrd {version('cxrd')}")
        raise typer.Exit


def handle_global_options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    if sys.platform != "linux":
        raise SetupError("only Linux is supported; run cxrd in a Linux container or virtual machine")


def collect_method_options(
    flag: str, selected_methods: Sequence[str], accepted_methods: Sequence[str], **options: object
) -> dict[str, Any]:
    """Return the `options` that were provided. Raises SetupError if there are any, and no accepted method.

    Another method would ignore them, and the user would mistake its result for a trained one.
    """
    provided_options = {name: value for name, value in options.items() if value is not None}
    if provided_options and not set(selected_methods) & set(accepted_methods):
        option_name = next(iter(provided_options)).replace("_", "-")
        selection = f"with {flag} {selected_methods[0]}" if selected_methods else f"without {flag}"
        raise SetupError(
            f"--{option_name} has no effect {selection}; use {flag} {' or '.join(accepted_methods)}, or omit it"
        )
    return provided_options
