"""Makes components of `cxrd serve` hang. Python imports this module if its directory is on PYTHONPATH.

A component blocks while the file `<component>.lock` in the working directory is locked.
"""

import fcntl
import socketserver
import sys
from functools import partialmethod
from pathlib import Path


def wait_for_lock(component):
    with Path(f"{component}.lock").open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"{component} is blocked", file=sys.stderr, flush=True)
            fcntl.flock(lock_file, fcntl.LOCK_SH)


def inject_hang(owner, function_name, component):
    original_function = getattr(owner, function_name)

    def call_when_unlocked(*arguments, **options):
        wait_for_lock(component)
        return original_function(*arguments, **options)

    setattr(owner, function_name, call_when_unlocked)


if "cxrd.worker" in sys.orig_argv:
    from cxrd_models.scoring import self_test

    original_load_encoder = self_test.load_encoder

    def load_encoder(scorer_directory, manifest, cache_dir):
        print(f"building engines in {cache_dir}", file=sys.stderr, flush=True)
        while Path("slow-build").exists():  # uses CPU time, as an engine build does
            pass
        return original_load_encoder(scorer_directory, manifest, cache_dir)

    self_test.load_encoder = load_encoder
    inject_hang(self_test, "load_encoder", "encoder")
    if "drafts" in sys.orig_argv:
        from cxrd_models.drafting import self_test as drafting_self_test

        inject_hang(drafting_self_test, "load_generator", "generator")
elif "serve" in sys.orig_argv:
    from cxrd.pipeline.runner import Pipeline
    from cxrd.storage.database import instance_insertion

    inject_hang(Pipeline, "run_step", "analysis")
    inject_hang(instance_insertion, "insert_instance", "database")  # in an association's thread, inside its transaction
    inject_hang(socketserver.ThreadingMixIn, "process_request", "listener")  # in the accept loop
    # With the tests' short watchdog timeout, the default interval of 0.5 s would count as a stalled listener.
    socketserver.BaseServer.serve_forever = partialmethod(socketserver.BaseServer.serve_forever, poll_interval=0.1)
