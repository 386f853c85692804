"""Build one ONNX graph. Weights are streamed to an external file, so memory use does not grow with the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper, numpy_helper

from cxrd_models.runtime import get_weights_path
from cxrd_models.types import Device

Array = NDArray[Any]
Shape = Sequence[int | str]
NodeInput = str | Array | list[int]

_OPSET_VERSION = 20  # the GPU providers are slow to support newer opsets
_IR_VERSION = 9
_MICROSOFT_DOMAIN = "com.microsoft"
_MICROSOFT_OP_TYPES = {"BiasGelu", "MultiHeadAttention", "SkipLayerNormalization"}
_MAX_INLINE_BYTES = 1024  # shape inference reads only constants that are stored inside the graph
_ALIGNMENT_BYTES = 64


class GraphBuilder:
    """Append nodes to an ONNX graph for `device`.

    A value is identified by its name, a string. An array or a list of integers passed as an input becomes a constant.
    """

    def __init__(self, path: Path, device: Device, weights_file: BinaryIO) -> None:
        self.device = device
        self._graph = onnx.GraphProto(name=path.stem)
        self._weights_filename = get_weights_path(path).name
        self._weights_file = weights_file
        self._output_name_by_value: dict[str, str] = {}

    def add_input(self, name: str, dtype: DTypeLike, shape: Shape) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, _to_element_type(dtype), shape))
        return name

    def add_output(self, name: str, value: str, dtype: DTypeLike, shape: Shape) -> None:
        self._output_name_by_value[value] = name
        self._graph.output.append(helper.make_tensor_value_info(name, _to_element_type(dtype), shape))

    def add_node(self, op_type: str, *inputs: NodeInput, **attributes: Any) -> str:
        """Add a node with one output, and return the name of that output."""
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, output_count: int, *inputs: NodeInput, **attributes: Any
    ) -> list[str]:
        node_name = f"{op_type}{len(self._graph.node)}"
        input_names = [value if isinstance(value, str) else self._add_constant(np.asarray(value)) for value in inputs]
        output_names = [f"{node_name}:{index}" for index in range(output_count)]
        domain = _MICROSOFT_DOMAIN if op_type in _MICROSOFT_OP_TYPES else None
        node = helper.make_node(op_type, input_names, output_names, node_name, domain=domain, **attributes)
        self._graph.node.append(node)
        return output_names

    def add_cast(self, value: str, dtype: DTypeLike) -> str:
        return self.add_node("Cast", value, to=_to_element_type(dtype))

    def build_model(self) -> onnx.ModelProto:
        # Values are renamed to their output names, because an Identity node could cost a copy.
        for node in self._graph.node:
            for names in (node.input, node.output):
                names[:] = [self._output_name_by_value.get(name, name) for name in names]
        opsets = [helper.make_opsetid("", _OPSET_VERSION), helper.make_opsetid(_MICROSOFT_DOMAIN, 1)]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _add_constant(self, array: Array) -> str:
        name = f"constant{len(self._graph.initializer)}"
        if array.nbytes <= _MAX_INLINE_BYTES:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        padding_bytes = -self._weights_file.tell() % _ALIGNMENT_BYTES
        self._weights_file.write(bytes(padding_bytes))
        tensor = self._graph.initializer.add(
            name=name, dims=array.shape, data_type=_to_element_type(array.dtype), data_location=TensorProto.EXTERNAL
        )
        tensor.external_data.add(key="location", value=self._weights_filename)
        tensor.external_data.add(key="offset", value=str(self._weights_file.tell()))
        tensor.external_data.add(key="length", value=str(array.nbytes))
        self._weights_file.write(np.ascontiguousarray(array).data)
        return name


@contextmanager
def write_graph(path: Path, device: Device) -> Iterator[GraphBuilder]:
    """Yield a builder, then save its graph to `path`, with the weights in a file beside it."""
    with get_weights_path(path).open("wb") as weights_file:
        graph = GraphBuilder(path, device, weights_file)
        yield graph
    onnx.save(graph.build_model(), path)


def _to_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
