"""Matrix multiplication in int8.

A few channels of a transformer's activations are hundreds of times larger than the others, so a single scale would
round the others to zero. Activations and weights are therefore first rotated by the same Hadamard matrix, which
preserves their product and spreads each outlier over a block of channels. Each position is then quantised with its own
scale, so nothing is clipped and no position's result depends on another position.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cxrd_export.graphs.builder import Array, GraphBuilder, write_graph
from cxrd_models.runtime import SATURATION_PROBE_FILE

BLOCK_SIZE = 32
_INT8_MAX = 127
_MIN_SCALE = 1e-20  # avoids division by zero for a row of zeros


class QuantisedActivations(NamedTuple):
    values: str  # from -1 to 1, in int8 steps
    row_scales: str  # the divisor of each position
    mean: Array | None = None  # of the unquantised activations over the calibration images, if measured


@cache
def _get_hadamard_matrix(size: int) -> Array:
    matrix: Array = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    # Without random signs, the component that a block's channels share would concentrate in one channel.
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return np.asarray(signs * matrix / math.sqrt(size), np.float32)


def rotate_array(array: Array, channel_count: int) -> Array:
    """Rotate the last axis of `array`, in blocks whose size divides `channel_count`."""
    matrix = _get_hadamard_matrix(math.gcd(channel_count, BLOCK_SIZE))
    return np.asarray(array.reshape(-1, len(matrix)) @ matrix).reshape(array.shape)


def add_rotation(graph: GraphBuilder, x: str, channel_count: int) -> str:
    """Add the nodes that apply `rotate_array` to the activations `x`."""
    matrix = _get_hadamard_matrix(math.gcd(channel_count, BLOCK_SIZE))
    blocks = graph.add_node("Reshape", x, [0, 0, -1, len(matrix)])
    return graph.add_node("Reshape", graph.add_node("MatMul", blocks, matrix), [0, 0, -1])


def compute_smoothing_scales(norm_gain: Tensor, weights: list[Tensor]) -> Tensor:
    """Return per-channel scales by which to multiply `norm_gain` and divide the `weights` that follow the norm.

    Rotation spreads a channel's rounding error over its block, so neither gains nor weights should have outliers.
    """
    column_norms = torch.stack([weight.norm(dim=0) for weight in weights]).norm(dim=0)
    return _scale_by_median(column_norms).sqrt() / _scale_by_median(norm_gain.abs()).sqrt().sqrt()


def _scale_by_median(magnitudes: Tensor) -> Tensor:
    return (magnitudes / magnitudes.median()).nan_to_num(1).clamp(1e-3, 1e3)


def quantise_activations(graph: GraphBuilder, x: str, mean: Array | None = None) -> QuantisedActivations:
    row_maxima = graph.add_node("ReduceMax", graph.add_node("Abs", x), [2])
    row_scales = graph.add_node("Max", row_maxima, np.array(_MIN_SCALE, np.float32))
    step, zero_point = np.array(1 / _INT8_MAX, np.float32), np.array(_INT8_MAX + 1, np.uint8)
    quantised = graph.add_node("QuantizeLinear", graph.add_node("Div", x, row_scales), step, zero_point)
    return QuantisedActivations(graph.add_node("DequantizeLinear", quantised, step, zero_point), row_scales, mean)


def add_quantised_matmul(
    graph: GraphBuilder, activations: QuantisedActivations, weight: Array, bias: Array | None = None
) -> str:
    """Add `activations @ weight.T + bias`, with `weight` quantised per output channel.

    The CPU and OpenVINO providers both compile a product of dequantised values into an integer product.
    """
    steps = np.maximum(abs(weight).max(axis=1), _MIN_SCALE) / np.float32(_INT8_MAX)
    quantised_weight = np.rint(weight.T / steps)
    zero_points = np.zeros(len(steps), np.int8)
    dequantised = graph.add_node("DequantizeLinear", quantised_weight.astype(np.int8), steps, zero_points, axis=1)
    product = graph.add_node("Mul", graph.add_node("MatMul", activations.values, dequantised), activations.row_scales)
    if bias is None:
        return product
    # Bias correction: rounding the weights shifts every position equally, so pooling does not average the error out.
    mean = activations.mean
    mean_error = 0 if mean is None else mean @ quantised_weight * steps - weight @ mean
    return graph.add_node("Add", product, bias - mean_error)


def write_saturation_probe(directory: Path) -> None:
    """Write a graph whose int8 product is 1 unless the processor saturates it. It also marks `directory` as int8."""
    with write_graph(directory / SATURATION_PROBE_FILE, "cpu") as graph:
        x = graph.add_node("Add", graph.add_input("zero", np.float32, [1]), np.ones((1, 2, BLOCK_SIZE), np.float32))
        weight = np.full((2, BLOCK_SIZE), 1 / BLOCK_SIZE, np.float32)
        ones = add_quantised_matmul(graph, quantise_activations(graph, x), weight)
        graph.add_output("ones", ones, np.float32, [1, 2, 2])


def remove_saturation_probe(directory: Path) -> None:
    for path in directory.glob(f"{Path(SATURATION_PROBE_FILE).stem}.*"):
        path.unlink()
