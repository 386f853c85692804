"""Layers that the models share. Activations have the shape [batch, positions, channels]."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cxrd_export.graphs import quantisation
from cxrd_export.graphs.builder import Array, GraphBuilder
from cxrd_models.bundle.manifest import Precision
from cxrd_models.errors import ExportError

# By the name in a transformers configuration: the ONNX operator and its attributes.
_ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "gelu": ("Gelu", {}),
    "gelu_new": ("Gelu", {"approximate": "tanh"}),
    "gelu_pytorch_tanh": ("Gelu", {"approximate": "tanh"}),
    "relu": ("Relu", {}),
}


class LinearWeights(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None

    @classmethod
    def from_module(cls, module: Any) -> "LinearWeights":
        return cls(module.weight, module.bias)


class PixelValues(NamedTuple):
    """Normalised images, channels first. `channel_count` is 1 if red, green and blue would be equal."""

    value: str
    channel_count: int


class TowerOutputs(NamedTuple):
    """The names of an image tower's unnormalised embeddings and of its patch features."""

    features: str
    patch_features: str


class QuantisedInput(NamedTuple):
    value: str
    channel_count: int


class LayerBuilder:
    """Add layers to `graph` at one precision.

    In int8, `quantised_inputs` collects the activations that are quantised, in order. `activation_means` are their
    means from a calibration pass, in the same order, for bias correction.
    """

    def __init__(self, graph: GraphBuilder, precision: Precision, activation_means: Iterable[Array] = ()) -> None:
        self.graph = graph
        self.add_node = graph.add_node
        self.precision = precision
        self.dtype = np.float16 if precision == "fp16" else np.float32
        # TensorRT and OpenVINO support only standard operators, and fuse them themselves.
        self.uses_fused_operators = graph.device == "cuda"
        self.quantised_inputs: list[QuantisedInput] = []
        self._activation_means = iter(activation_means)
        self._fused_norm_outputs: dict[tuple[str, nn.Module], str] = {}

    def to_array(self, tensor: Tensor) -> Array:
        return tensor.detach().numpy().astype(self.dtype, copy=False)

    def cast_from_fp32(self, x: str) -> str:
        return self.graph.add_cast(x, self.dtype) if self.precision == "fp16" else x

    def cast_to_fp32(self, x: str) -> str:
        return self.graph.add_cast(x, np.float32) if self.precision == "fp16" else x

    def add_linear(self, x: str, linear: LinearWeights, *, rotated_head_size: int = 0) -> str:
        return self.add_linears(x, [linear], rotated_head_size=rotated_head_size)[0]

    def add_linears(self, x: str, linears: list[LinearWeights], *, rotated_head_size: int = 0) -> list[str]:
        """Apply several linear layers to `x`, which in int8 is quantised once for all of them.

        Pass `rotated_head_size` if `x` is an attention output that `fold_rotation` has already rotated.
        """
        if self.precision != "int8":
            return [self.add_float_linear(x, linear) for linear in linears]
        channel_count = linears[0].weight.shape[1]
        if not rotated_head_size:
            x = quantisation.add_rotation(self.graph, x, channel_count)
        self.quantised_inputs.append(QuantisedInput(x, channel_count))
        activations = quantisation.quantise_activations(self.graph, x, next(self._activation_means, None))
        outputs = []
        for linear in linears:
            weight = quantisation.rotate_array(self.to_array(linear.weight), rotated_head_size or channel_count)
            bias = None if linear.bias is None else self.to_array(linear.bias)
            outputs.append(quantisation.add_quantised_matmul(self.graph, activations, weight, bias))
        return outputs

    def add_float_linear(self, x: str, linear: LinearWeights) -> str:
        """Add a linear layer that is never quantised to int8."""
        product = self.add_node("MatMul", x, self.to_array(linear.weight).T)
        return product if linear.bias is None else self.add_node("Add", product, self.to_array(linear.bias))

    def fold_rotation(self, value_projection: LinearWeights, head_size: int) -> LinearWeights:
        """Fold int8's rotation of the attention output into `value_projection`, where it costs nothing at run time.

        This is exact because attention does not mix the channels of a head.
        """
        if self.precision != "int8":
            return value_projection
        weight, bias = value_projection
        weight = torch.from_numpy(quantisation.rotate_array(self.to_array(weight).T, head_size).T)
        if bias is not None:
            bias = torch.from_numpy(quantisation.rotate_array(self.to_array(bias), head_size))
        return LinearWeights(weight, bias)

    def add_norm(self, x: str, norm: Any, scale: Tensor | float = 1) -> str:
        if (x, norm) in self._fused_norm_outputs:
            return self._fused_norm_outputs[x, norm]
        gain = self.to_array(norm.weight * scale)
        if isinstance(norm, nn.LayerNorm):
            return self.add_node("LayerNormalization", x, gain, self.to_array(norm.bias * scale), epsilon=norm.eps)
        # T5's RMS norm. Its input is always fp32, and its output has the type of the gain.
        return self.add_node("SimplifiedLayerNormalization", x, gain, epsilon=norm.variance_epsilon)

    def add_fused_residual(self, residual: str, x: str, bias: Tensor, next_norm: nn.LayerNorm) -> str:
        """Return `residual + x + bias`. The same node computes its `next_norm`, which `add_norm` then reuses."""
        constants = [self.to_array(tensor) for tensor in (next_norm.weight, next_norm.bias, bias)]
        normalised, _, _, total = self.graph.add_multi_output_node(
            "SkipLayerNormalization", 4, x, residual, *constants, epsilon=next_norm.eps
        )
        self._fused_norm_outputs[total, next_norm] = normalised
        return total

    def add_smoothed_norm(self, x: str, norm: Any, linears: list[LinearWeights]) -> tuple[str, list[LinearWeights]]:
        """Return the output of `norm`, and the `linears` to apply to it.

        In int8, part of each channel's scale moves between the norm's gain and the weights of `linears`.
        """
        if self.precision != "int8":
            return self.add_norm(x, norm), linears
        scales = quantisation.compute_smoothing_scales(norm.weight, [linear.weight for linear in linears])
        return self.add_norm(x, norm, scales), [LinearWeights(weight / scales, bias) for weight, bias in linears]

    def add_norm_and_linears(self, x: str, norm: Any, linears: list[LinearWeights]) -> list[str]:
        return self.add_linears(*self.add_smoothed_norm(x, norm, linears))

    def add_activation(self, x: str, name: str) -> str:
        if name not in _ACTIVATIONS:
            raise ExportError(
                f"The model's activation function {name} is not supported. Supported: {', '.join(_ACTIVATIONS)}."
            )
        op_type, attributes = _ACTIVATIONS[name]
        return self.add_node(op_type, x, **attributes)

    def add_convolution(self, feature_maps: str, weight: Tensor, bias: Tensor | None, **attributes: Any) -> str:
        """Convolve channels-first `feature_maps`, and return [batch, positions, channels]."""
        constants = [self.to_array(tensor) for tensor in (weight, bias) if tensor is not None]
        convolved = self.add_node("Conv", feature_maps, *constants, **attributes)
        return self.add_node("Reshape", self.add_node("Transpose", convolved, perm=[0, 2, 3, 1]), [0, -1, len(weight)])

    def add_patch_embedding(self, pixels: PixelValues, conv: Any) -> str:
        weight = conv.weight.unflatten(1, (pixels.channel_count, -1)).sum(dim=2)
        padding = [0, 0] if conv.padding == "valid" else conv.padding
        return self.add_convolution(pixels.value, weight, conv.bias, strides=conv.stride, pads=[*padding, *padding])

    def split_heads(self, x: str, head_count: int, permutation: tuple[int, ...] = (0, 2, 1, 3)) -> str:
        """Reshape `x` to [batch, positions, heads, channels], and transpose it by `permutation`."""
        return self.add_node("Transpose", self.add_node("Reshape", x, [0, 0, head_count, -1]), perm=permutation)

    def merge_heads(self, x: str) -> str:
        return self.add_node("Reshape", self.add_node("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, -1])

    def add_attention_scores(self, left: str, right: str, scale: Array) -> str:
        """Return `scale * left @ right`."""
        # TensorRT may compute any product in fp16, whatever its type, so scaling first avoids an overflow.
        if self.graph.device == "tensorrt":
            return self.add_node("MatMul", self.add_node("Mul", left, scale), right)
        product = self.add_node("MatMul", left, right)
        return product if scale == 1 else self.add_node("Mul", product, scale)

    def add_attention(self, query: str, key: str, value: str, head_count: int, scale: float, bias: str = "") -> str:
        if self.uses_fused_operators:
            return self.add_fused_attention(query, key, value, head_count, scale, bias)
        query = self.split_heads(query, head_count)
        key = self.split_heads(key, head_count, (0, 2, 3, 1))
        scores = self.add_attention_scores(query, key, np.array(scale, self.dtype))
        if bias:
            scores = self.add_node("Add", scores, bias)
        probabilities = self.add_node("Softmax", scores)
        return self.merge_heads(self.add_node("MatMul", probabilities, self.split_heads(value, head_count)))

    def add_fused_attention(self, query: str, key: str, value: str, head_count: int, scale: float, bias: str) -> str:
        # An empty name omits an optional input: here the projection bias and the key padding mask.
        return self.add_node("MultiHeadAttention", query, key, value, "", "", bias, num_heads=head_count, scale=scale)
