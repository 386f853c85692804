"""Film and report-text analysis. `Analyzer` is the entry point."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cxrd_models.analysis import Analyzer

__all__ = ["Analyzer"]

# ONNX Runtime's wheels send telemetry to Microsoft unless this is set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# The Manufacturer of every object that cxrd writes. `dicom.own_output` recognises such objects by it.
MANUFACTURER = "cxrd"


def __getattr__(name: str) -> "type[Analyzer]":
    """Import `Analyzer` on first use, because it loads ONNX Runtime, which most commands do not need."""
    if name != "Analyzer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cxrd_models.analysis import Analyzer

    return Analyzer
