"""Sends each film to the daemon, and prints the reports that the PACS received."""

import os
import sys
import textwrap
import webbrowser
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from pydicom import Dataset, dcmread

from cxrd.demo.environment import CONSOLE_USER_NAME, DemoEnvironment, SendResult, start_environment
from cxrd.reports import report_text
from cxrd.system.logs import start_logging
from cxrd.system.loop import register_stop_handlers
from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import CxrdError, FilmDeclinedError, FilmFailedError, SetupError
from cxrd_models.films import check_complete, read_header

_LINE_WIDTH = 110
_CONTINUATION_INDENT = 6


def check_prerequisites(film_paths: Sequence[Path], *, open_console: bool) -> None:
    """Raise SetupError for a missing file or extra. Call this before building a bundle, which takes minutes."""
    if open_console:
        import_module("cxrd.web")  # raises if the `http` extra is missing
    for path in film_paths:
        if not path.is_file():
            raise SetupError(f"{path} is not a file. Pass DICOM files, or use `cxrd batch` for a directory.")


def run_demo(
    film_paths: Sequence[Path], bundle_directory: Path, console_samples: Sequence[Dataset], *, open_console: bool
) -> None:
    """Send `film_paths` and print their reports. `console_samples` are sent afterwards, and nothing is printed."""
    bundle = Bundle(bundle_directory)
    start_logging()
    register_stop_handlers(lambda: sys.exit("cxrd: stopped"))  # unwinds the stack, which stops the daemon
    with start_environment(bundle.path, with_console=open_console) as environment:
        print(f"The daemon was ready in {environment.startup_s:.1f} s, with the bundle {bundle.path}")
        for path in film_paths:
            print(f"\n{path.name} ({path.stat().st_size / 1e6:.1f} MB)")
            try:
                result = environment.send_instance(_read_for_c_store(path))
            except (FilmDeclinedError, FilmFailedError) as error:
                result = SendResult(no_report_reason=f"not sent: {error}")
            _print_result(result)
        for dataset in console_samples:
            environment.send_instance(dataset)
        if environment.console_url:
            _serve_console(environment, environment.console_url)


def _serve_console(environment: DemoEnvironment, url: str) -> None:
    """Open `url` in a browser, and block until Ctrl-C."""
    register_stop_handlers(sys.exit)
    # The password stays out of the URL, because every local account can read the browser's command line.
    print(f"\nThe console is at {url}\nLog in as {CONSOLE_USER_NAME}, with the password {environment.console_password}")
    print("Ctrl-C ends the demo, and deletes all that it has stored.", flush=True)
    # Without a display, `webbrowser` would start a text browser in this terminal.
    if any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")):
        webbrowser.open(url)
    exit_status = environment.daemon.wait()
    if exit_status:
        raise CxrdError(f"the daemon exited with status {exit_status}; its log is above")


def _read_for_c_store(path: Path) -> Dataset:
    """Read a DICOM file. Raises FilmDeclinedError or FilmFailedError if C-STORE cannot send it."""
    header = read_header(path)
    if header is None:
        raise FilmDeclinedError("C-STORE cannot send a PNG or JPEG; use `cxrd batch` for it")
    if not (header.get("SOPClassUID") and header.get("SOPInstanceUID") and header.file_meta.get("TransferSyntaxUID")):
        raise FilmFailedError("C-STORE needs its SOP Class UID, SOP Instance UID and transfer syntax")
    check_complete(path)
    dataset = dcmread(path, force=True)
    dataset.file_meta = header.file_meta  # a file without a Part 10 header has none of its own
    return dataset


def _print_result(result: SendResult) -> None:
    if not result.reports:
        print(f"No report: {result.no_report_reason}")
        return
    for report in result.reports:
        sop_class_name = report.SOPClassUID.name.removesuffix(" Storage")
        print(f"\nThe PACS received a {sop_class_name}, {report.VerificationFlag} and {report.PreliminaryFlag}:")
        for line in report_text(report).splitlines():
            indent = " " * (len(line) - len(line.lstrip()) + _CONTINUATION_INDENT)
            print(textwrap.fill(line, _LINE_WIDTH, initial_indent="  ", subsequent_indent=indent))
    print(
        f"\nThe film was stored {result.acknowledged_s:.2f} s after its first byte, "
        f"and the PACS had both reports after {result.reported_s:.2f} s."
    )
