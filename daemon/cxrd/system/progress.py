"""Progress output on standard error, for interactive commands."""

import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import track

_PROGRESS_LINE_INTERVAL_S = 30


class ConsoleHandler(logging.Handler):
    """Prints each record as one unwrapped line, above any progress bar on `console`."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True, soft_wrap=True, highlight=False, markup=False)

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        self.console.print(f"{prefix}{record.getMessage()}")


@contextmanager
def show_progress() -> Iterator[Callable[[Sequence[Any], str], Iterable[Any]]]:
    """Print cxrd's log records, and yield a function that shows the progress of an iteration.

    Library logs and warnings are discarded, because they can quote DICOM headers.
    """
    handler = ConsoleHandler()
    console = handler.console
    logging.getLogger().handlers = [logging.NullHandler()]
    for package in ("cxrd_export", "cxrd_models"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers = [handler]
    with warnings.catch_warnings(action="ignore"):
        if console.is_terminal:
            yield partial(track, console=console, transient=True)
        else:
            yield partial(_track_with_lines, console)


def _track_with_lines(console: Console, items: Sequence[Any], description: str) -> Iterator[Any]:
    """Yield `items` and print the count periodically. In a log file, a progress bar would appear only at the end."""
    next_line_at = time.monotonic() + _PROGRESS_LINE_INTERVAL_S
    for completed_count, item in enumerate(items):
        if time.monotonic() > next_line_at:
            console.print(f"{description}: {completed_count} of {len(items)}")
            next_line_at = time.monotonic() + _PROGRESS_LINE_INTERVAL_S
        yield item
