"""Run a graph on preallocated buffers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from cxrd_models.errors import OUT_OF_MEMORY_REASON, DeviceError, is_out_of_memory
from cxrd_models.types import Device

IN_PLACE_SUFFIX = ":updated"  # the output NAME:updated shares the buffer of the input NAME

_DTYPE_BY_ONNX_TYPE = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


class Binding:
    """A session's input and output buffers, at fixed addresses. Not thread-safe.

    On CUDA the first run is captured as the CUDA graph `cuda_graph_id`, and later runs replay it. A replay accesses
    only the captured addresses, so inputs are copied in and results are copied out. An input that is named in
    `shared_buffers` uses that buffer.
    """

    def __init__(
        self,
        session: Any,
        device: Device,
        cuda_graph_id: int,
        dimensions: dict[str, int],
        shared_buffers: dict[str, Any],
    ) -> None:
        def allocate_buffer(node_arg: Any) -> Any:
            shape = [dimensions.get(dimension, dimension) for dimension in node_arg.shape]
            zeros = np.zeros(shape, _DTYPE_BY_ONNX_TYPE[node_arg.type])
            return ort.OrtValue.ortvalue_from_numpy(zeros, "cpu" if device == "cpu" else "cuda")

        self._session = session
        self._device = device
        self._run_options = ort.RunOptions()
        if device == "cuda":
            self._run_options.add_run_config_entry("gpu_graph_id", str(cuda_graph_id))
        with self._translate_errors():
            self._input_buffers = {
                node_arg.name: shared_buffers.get(node_arg.name) or allocate_buffer(node_arg)
                for node_arg in session.get_inputs()
            }
            self.output_buffers = {}
            for node_arg in session.get_outputs():
                in_place_buffer = self._input_buffers.get(node_arg.name.removesuffix(IN_PLACE_SUFFIX))
                self.output_buffers[node_arg.name] = in_place_buffer or allocate_buffer(node_arg)
            self._io_binding = session.io_binding()
            for name, buffer in self._input_buffers.items():
                self._io_binding.bind_ortvalue_input(name, buffer)
            for name, buffer in self.output_buffers.items():
                self._io_binding.bind_ortvalue_output(name, buffer)

    def set_inputs(self, **inputs: NDArray[Any]) -> None:
        with self._translate_errors():
            for name in inputs.keys() & self._input_buffers.keys():  # tracing removes a graph's unused inputs
                self._input_buffers[name].update_inplace(np.ascontiguousarray(inputs[name]))

    def run(self, *output_names: str, **inputs: NDArray[Any]) -> list[NDArray[Any]]:
        """Run the graph, and return copies of the named outputs. An omitted input keeps its previous value."""
        self.set_inputs(**inputs)
        with self._translate_errors():
            self._io_binding.synchronize_inputs()
            self._session.run_with_iobinding(self._io_binding, self._run_options)
            return [np.array(self.output_buffers[name].numpy()) for name in output_names]

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise DeviceError(f"Cannot run the model on {self._device}: {OUT_OF_MEMORY_REASON}.") from error
            provider = self._session.get_providers()[0]
            raise DeviceError(f"{provider} failed: {error}. Check the device and its free memory.") from error
