"""Load a graph on a device."""

import itertools
from pathlib import Path

import numpy as np
import onnxruntime as ort

from cxrd_models.environment import get_core_count
from cxrd_models.errors import OUT_OF_MEMORY_REASON, DeviceError, is_out_of_memory
from cxrd_models.runtime import providers
from cxrd_models.runtime.binding import Binding
from cxrd_models.types import Device

SATURATION_PROBE_FILE = "saturation.onnx"  # exists in a directory if and only if its graphs are in int8


class Session:
    """One loaded graph. Raises DeviceError if it cannot run on `device`.

    `dimensions` fixes symbolic dimensions by name, so that a TensorRT engine is built once, before the first film.
    With `prefer_openvino`, an int8 graph is compiled by OpenVINO if this build and this processor support it. The
    compilation pays off only for a graph that is expensive to run.
    """

    def __init__(
        self,
        graph_path: Path,
        device: Device,
        *,
        prefer_openvino: bool = False,
        cache_dir: Path | None = None,
        **dimensions: int,
    ) -> None:
        self._device = device
        self._cuda_graph_ids = itertools.count(1)
        hint = (
            f"It needs {providers.REQUIREMENTS_BY_DEVICE[device]}. "
            "Or retarget the bundle: `cxrd export BUNDLE --out NEW --device cpu`."
        )
        if not providers.is_provider_installed(device):
            provider = providers.PROVIDER_BY_DEVICE[device]
            raise DeviceError(f"The bundle is for {device}, and this ONNX Runtime has no {provider}. {hint}")

        options = ort.SessionOptions()
        options.log_severity_level = providers.LOG_SEVERITY_ERROR
        options.use_deterministic_compute = True
        options.intra_op_num_threads = 1
        for name, size in dimensions.items():
            options.add_free_dimension_override_by_name(name, size)
        if device == "cpu":
            provider_list = _configure_cpu(graph_path, options, prefer_openvino, dimensions)
        else:
            provider_list = providers.configure_gpu(graph_path, device, dimensions, cache_dir)
        self.provider, _ = provider_list[0]
        try:
            self._session = ort.InferenceSession(graph_path, options, providers=provider_list, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            if is_out_of_memory(error):
                raise DeviceError(f"Cannot load {graph_path.name} on {device}: {OUT_OF_MEMORY_REASON}.") from error
            raise DeviceError(f"{self.provider} could not load {graph_path.name}: {error}. {hint}") from error
        if self._session.get_providers()[0] != self.provider:
            raise DeviceError(f"{self.provider} did not start, and cxrd does not fall back to another provider. {hint}")

    def create_binding(self, upstream: Binding | None = None, **dimensions: int) -> Binding:
        """Allocate buffers of the given `dimensions`. Outputs of `upstream` feed same-named inputs without a copy."""
        shared_buffers = upstream.output_buffers if upstream else {}
        return Binding(self._session, self._device, next(self._cuda_graph_ids), dimensions, shared_buffers)


def _configure_cpu(
    graph_path: Path, options: ort.SessionOptions, prefer_openvino: bool, dimensions: dict[str, int]
) -> providers.ProviderList:
    """Choose between the CPU and OpenVINO providers, and update `options` for the choice."""
    probe_path = graph_path.with_name(SATURATION_PROBE_FILE)
    is_int8 = probe_path.exists() and graph_path != probe_path
    if is_int8 and _is_int8_saturating(probe_path):
        # Without VNNI, x86 saturates sums with signed weights. Unsigned weights are correct, at half the speed.
        options.add_session_config_entry("session.x64quantprecision", "1")
    elif is_int8 and prefer_openvino and providers.OPENVINO_PROVIDER in ort.get_available_providers():
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # OpenVINO optimises the graph
        return providers.configure_openvino(has_static_shapes=bool(dimensions))
    options.intra_op_num_threads = get_core_count()
    # Each session has its own thread pool, which would otherwise spin while the next session runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # SkipLayerNormalization is several times slower than a separate Add and LayerNormalization.
    options.add_session_config_entry("optimization.disable_specified_optimizers", "SkipLayerNormFusion")
    return [(providers.PROVIDER_BY_DEVICE["cpu"], {})]


def _is_int8_saturating(probe_path: Path) -> bool:
    (product,) = Session(probe_path, "cpu").create_binding().run("ones")
    return not np.allclose(product, 1)
