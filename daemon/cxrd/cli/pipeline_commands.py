"""The commands that run films through the pipeline: `demo`, `serve` and `batch`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from cxrd.cli import export_commands
from cxrd.cli.options import BundleOption, ConfigOption
from cxrd.system.process import freeze_gc_during_imports
from cxrd.worker.process import WorkerProcess
from cxrd_models.errors import SetupError

_DEFAULT_RAY_CPUS = 2


def run_demo_command(
    film_paths: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILM]...", help="DICOM files to send instead of the sample.")
    ] = None,
    bundle_directory: Annotated[
        Path | None, typer.Option("--bundle", help="Use this bundle instead of building the starter.")
    ] = None,
    open_console: Annotated[bool, typer.Option("--open", help="Then open the console, and run until Ctrl-C.")] = False,
) -> None:
    """Send a film through the daemon to a small PACS on loopback, and print the reports."""
    from cxrd.demo.runner import check_prerequisites, run_demo
    from cxrd.demo.samples import create_console_samples

    check_prerequisites(film_paths or [], open_console=open_console)
    console_samples = []
    if not film_paths:
        film_paths = [export_commands.get_sample_film()]
        if open_console:
            console_samples = create_console_samples(film_paths[0])
    bundle_directory = bundle_directory or export_commands.get_cached_starter()
    run_demo(film_paths, bundle_directory, console_samples, open_console=open_console)


def run_serve_command(config_path: ConfigOption) -> None:
    """Receive films by C-STORE and from directories, and send their reports to each destination."""
    from cxrd.system.readiness import open_ready_pipe

    ready_pipe = open_ready_pipe()
    with closing(WorkerProcess()) as worker_process:  # starts first, so that both processes import in parallel
        with freeze_gc_during_imports():
            from cxrd.config import load_config
            from cxrd.service import run_service

        run_service(worker_process, load_config(config_path), ready_pipe)


def run_batch_command(
    # Strings, because results.jsonl repeats each path as it was typed and Path would normalise it.
    input_paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Files and directories. They are never modified.")
    ],
    bundle_directory: BundleOption,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for the results and the reports.")
    ],
    findings_path: Annotated[
        Path | None,
        typer.Option("--findings", metavar="TABLE", help="JSON Lines or CSV: accession_number, patient_id, findings."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep running and analyse new files as they appear.")] = False,
    film_timeout_s: Annotated[
        float, typer.Option("--film-timeout", metavar="SECONDS", min=1, max=86400, help="The timeout for one film.")
    ] = 120,
    ray_address: Annotated[
        str | None,
        typer.Option("--ray", metavar="ADDRESS", help="Distribute the work over the Ray cluster at this HOST:PORT."),
    ] = None,
    ray_cpus: Annotated[
        int | None,
        typer.Option(
            "--ray-cpus", metavar="N", min=1, help="With --ray: CPUs per actor.", show_default=str(_DEFAULT_RAY_CPUS)
        ),
    ] = None,
) -> None:
    """Analyse files and directory trees. A second run resumes where the first stopped."""
    if ray_cpus and ray_address is None:
        raise SetupError("--ray-cpus has no effect without --ray; a local run uses every core")
    with ExitStack() as stack:
        # A local worker starts first, so that both processes import in parallel.
        worker_process = stack.enter_context(closing(WorkerProcess())) if ray_address is None else None
        with freeze_gc_during_imports():
            from cxrd.batch.runner import BatchOptions, RayOptions, run_batch

        options = BatchOptions(input_paths, bundle_directory, output_directory, findings_path, watch, film_timeout_s)
        run_batch(options, worker_process or RayOptions(ray_address or "", ray_cpus or _DEFAULT_RAY_CPUS))
