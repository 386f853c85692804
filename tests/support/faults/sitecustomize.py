"""Injects faults into the worker process. Python imports this module when its directory is on PYTHONPATH."""

import ctypes
import gc
import os
import sys
from pathlib import Path

if {"cxrd.worker", "cxrd.doctor", "serve"}.intersection(sys.orig_argv):
    # Only the `export` extra installs these, and pydicom would spend a tenth of the start-up importing them.
    sys.modules.update(requests=None, tqdm=None)
    gc.disable()  # The daemon and the worker enable it after their imports, and doctor is short-lived.

if {"cxrd.worker", "analysis"}.issubset(sys.orig_argv):
    from cxrd_models.analysis import Analyzer
    from cxrd_models.errors import DeviceError

    original_analyse = Analyzer.analyse

    def analyse_with_faults(self, path):
        with path.open("rb") as file:
            header_bytes = file.read(4096)
        if b"WORKER-CRASHES" in header_bytes:
            ctypes.string_at(0)  # segmentation fault
        if b"WORKER-HANGS" in header_bytes:
            print("the worker hangs", file=sys.stderr, flush=True)
            ctypes.PyDLL(None).pause()  # holds the GIL, as a native decoder may
        if Path(os.environ["DEVICE_IS_BROKEN"]).exists():
            raise DeviceError("the device is broken")
        return original_analyse(self, path)

    Analyzer.analyse = analyse_with_faults
