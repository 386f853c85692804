"""Export a PyTorch module by tracing it, in fp32. This serves text towers, and image towers with no written graph."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor

from cxrd_models.runtime import get_weights_path


def write_traced_graph(
    module: torch.nn.Module,
    example_inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    path: Path,
    input_axes: Sequence[str] = ("batch",),
) -> None:
    """Write the graph to `path`. An output's first axis is `batch`, and `input_axes` names an input's free axes."""
    arguments = tuple(example_inputs.values())
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        traced_path = f"{temporary_directory}/{path.name}"  # given a Path object, torch cannot write over 2 GB
        torch.onnx.export(
            module,
            arguments,
            traced_path,
            dynamo=False,
            opset_version=18,
            input_names=list(example_inputs),
            output_names=output_names,
            dynamic_axes={name: dict(enumerate(input_axes)) for name in example_inputs}
            | {name: {0: "batch"} for name in output_names},
        )
        model = onnx.load(traced_path)

    # Tracing leaves some sizes symbolic, and a binding allocates its buffers from them.
    outputs = module(*(argument[:1] for argument in arguments))
    for value_info, tensor in zip(
        model.graph.output, [outputs] if isinstance(outputs, Tensor) else outputs, strict=True
    ):
        for dimension, size in zip(value_info.type.tensor_type.shape.dim[1:], tensor.shape[1:], strict=True):
            dimension.dim_value = size
    save_with_external_weights(model, path)


def save_with_external_weights(model: onnx.ModelProto, path: Path) -> None:
    weights_path = get_weights_path(path)
    weights_path.write_bytes(b"")  # onnx appends to this file, and would create it with mode 0600
    onnx.external_data_helper.convert_model_to_external_data(model, location=weights_path.name)
    onnx.save(model, path)
