"""Convert model weights into a bundle. The entry point is `cxrd_export.export.export_bundle`."""

from pathlib import Path

import cxrd_models  # noqa: F401  (disables ONNX Runtime's telemetry before this package imports it)

DATA_DIRECTORY = Path(__file__).parent / "data"
