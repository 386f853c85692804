"""The current process: its user, and settings that shorten start-up."""

import gc
import os
import pwd
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def get_user_name() -> str:
    """Return the effective user's name, or the UID if it has no passwd entry."""
    with suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return str(os.geteuid())


@contextmanager
def freeze_gc_during_imports() -> Iterator[None]:
    """Suspend garbage collection in the block, then exclude all existing objects from later collections.

    Use it for objects that live as long as the process, which the collector would otherwise traverse repeatedly.
    """
    # numpy computes only small products here, and its threads would spin on the cores that the models need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # pydicom imports requests, if it is installed, only to download samples. That takes a fifth of its import time.
    is_requests_hidden = sys.modules.setdefault("requests", None) is None  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        if is_requests_hidden:
            sys.modules.pop("requests", None)
        gc.freeze()
        gc.enable()
