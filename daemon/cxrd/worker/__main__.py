"""The worker's entry point: `python -m cxrd.worker ROLE DESCRIPTOR`, started by `WorkerProcess`.

The first request on the pipe is (bundle directory, cache directory, log level), and its result is the bundle's
`Provenance`. Every later request is a job. Every response is (result or CxrdError, StageMetrics).
"""

import ctypes
import os
import resource
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from cxrd.system.logs import start_logging
from cxrd.system.process import freeze_gc_during_imports
from cxrd.worker.process import WorkerRole
from cxrd_models.errors import OUT_OF_MEMORY_REASON, BundleError, CxrdError, DeviceError, SetupError, is_out_of_memory
from cxrd_models.stage_metrics import StageMetrics

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Intake, delivery and interactive requests have priority over analysis.
_NICENESS_BY_ROLE = {WorkerRole.DRAFTS: 0, WorkerRole.PREVIEWS: 7, WorkerRole.ANALYSIS: 10}


def main() -> None:
    role, descriptor = WorkerRole(sys.argv[1]), int(sys.argv[2])
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a closed pipe would not end a worker that hangs in a decoder
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would contain patient data
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a terminal may suspend a background process group that logs
    os.nice(_NICENESS_BY_ROLE[role])
    with Connection(descriptor) as pipe, suppress(EOFError, ConnectionError):
        _serve_requests(role, pipe)


def _serve_requests(role: WorkerRole, pipe: Connection) -> None:
    start_logging()
    with freeze_gc_during_imports():
        if role is WorkerRole.ANALYSIS:
            # Import in parallel with the daemon's start-up. An error recurs below, where it is reported.
            with suppress(Exception):
                import_module("cxrd.worker.analysis_handler")
        bundle_directory, cache_directory, log_level = pipe.recv()
        start_logging(log_level)
        try:
            from cxrd.worker.handlers import call_handler, load_handler

            provenance, handler = load_handler(role, bundle_directory, cache_directory)
        except Exception as error:
            pipe.send((_convert_load_error(error, bundle_directory), StageMetrics()))
            return
    # Keep one film's memory mapped for the next, which would otherwise fault it in again page by page.
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    pipe.send((provenance, StageMetrics()))
    while True:
        job, metrics = pipe.recv(), StageMetrics()
        pipe.send((call_handler(handler, job, metrics), metrics))


def _convert_load_error(error: Exception, bundle_directory: Path) -> CxrdError:
    """Return the error for the daemon to raise. No film has been read yet, so its text holds no patient data."""
    if isinstance(error, CxrdError):
        return error
    if is_out_of_memory(error):
        return DeviceError(f"cannot load the bundle: {OUT_OF_MEMORY_REASON}")
    if isinstance(error, ImportError):
        return SetupError(f"{error}; install cxrd[cpu] or cxrd[gpu]")
    return BundleError(f"cannot load the bundle {bundle_directory}: {error!r}")


if __name__ == "__main__":
    main()
