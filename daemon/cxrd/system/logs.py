"""Logging that holds no patient data."""

import logging
import sqlite3
import sys
import threading
import traceback
import warnings
from pathlib import Path

from cxrd_models.errors import OUT_OF_MEMORY_REASON, CxrdError

_log = logging.getLogger(__name__)

_TRACEBACK_FRAME_COUNT = 3


def start_logging(level: int = logging.INFO, handler: logging.Handler | None = None) -> None:
    """Send cxrd's log records to `handler`, or to standard error, and discard all others.

    The DICOM libraries quote attribute values and file names at every log level.
    """
    if handler is None:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger().handlers = [logging.NullHandler()]
    for package in ("cxrd", "cxrd_models"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.setLevel(level)
    warnings.simplefilter("ignore")
    logging.captureWarnings(True)  # a library may add a warning filter later
    # The default hooks print the exception's message, and `unraisablehook` also prints the object that raised it.
    sys.excepthook = lambda _, error, __: _log_uncaught_error("the main thread", error)
    sys.unraisablehook = lambda hook: _log_uncaught_error("a finaliser", hook.exc_value or hook.exc_type())
    threading.excepthook = lambda hook: _log_uncaught_error("a thread", hook.exc_value or hook.exc_type())


def format_error(error: BaseException) -> str:
    """Return a description of `error` that is safe to log.

    A library's exception message may quote a header or a file name, so it is replaced by the type and the location.
    """
    if isinstance(error, CxrdError | sqlite3.Error):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY_REASON
    frames = traceback.extract_tb(error.__traceback__)[-_TRACEBACK_FRAME_COUNT:]
    locations = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames)]
    return " in ".join([type(error).__name__, *locations])


def _log_uncaught_error(context: str, error: BaseException) -> None:
    _log.error("uncaught exception in %s: %s", context, format_error(error))
