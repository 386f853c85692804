"""Settings that come from the process's environment."""

import os
from pathlib import Path

THREAD_LIMIT_VARIABLE = "CXRD_THREADS"  # set for a worker that shares its machine with other workers


def get_core_count() -> int:
    """Return the number of threads that this process may run in parallel."""
    return int(os.environ.get(THREAD_LIMIT_VARIABLE) or len(os.sched_getaffinity(0)))


def get_cache_directory() -> Path:
    """Return cxrd's directory in the user's cache. All of its content can be recomputed."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "cxrd"
