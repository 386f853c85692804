"""ONNX Runtime sessions that run on the requested device, and never fall back to another."""

from cxrd_models.errors import OUT_OF_MEMORY_REASON, DeviceError, SetupError, is_out_of_memory

try:
    from onnxruntime import __version__ as runtime_version
except ModuleNotFoundError:
    raise SetupError("ONNX Runtime is not installed. Install cxrd with its `cpu` or its `gpu` extra.") from None
except (ImportError, MemoryError) as error:
    if is_out_of_memory(error):
        raise DeviceError(f"Cannot load the models' libraries: {OUT_OF_MEMORY_REASON}.") from None
    raise

from cxrd_models.runtime.binding import IN_PLACE_SUFFIX, Binding
from cxrd_models.runtime.providers import get_weights_path, is_provider_installed
from cxrd_models.runtime.session import SATURATION_PROBE_FILE, Session

__all__ = [
    "IN_PLACE_SUFFIX",
    "SATURATION_PROBE_FILE",
    "Binding",
    "Session",
    "get_weights_path",
    "is_provider_installed",
    "runtime_version",
]
