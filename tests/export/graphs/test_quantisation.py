import numpy as np
import pytest
import torch

from cxrd_export.graphs import quantisation
from cxrd_export.graphs.builder import write_graph
from cxrd_export.graphs.layers import LayerBuilder, LinearWeights
from cxrd_models.runtime import Session

pytestmark = pytest.mark.slow


def run_int8_linear(directory, x, weight, activation_means=()):
    """Return `x @ weight.T` in int8, for a batch `x` of one."""
    quantisation.write_saturation_probe(directory)
    with write_graph(directory / "linear.onnx", "cpu") as graph:
        linear = LinearWeights(torch.from_numpy(weight), torch.zeros(len(weight)))
        y = LayerBuilder(graph, "int8", activation_means).add_linear(graph.add_input("x", np.float32, x.shape), linear)
        graph.add_output("y", y, np.float32, [*x.shape[:2], len(weight)])
    (output,) = Session(directory / "linear.onnx", "cpu").create_binding().run("y", x=x)
    return output[0]


def test_int8_linear_tolerates_outlier_channel_and_outlier_position(tmp_path):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 8, 256), np.float32), rng.standard_normal((64, 256), np.float32)
    x[..., 3] *= 40
    weight[:, 3] /= 40
    output = run_int8_linear(tmp_path, x, weight)
    assert (output - x[0] @ weight.T).std() < 0.025 * output.std()

    x[0, 0] *= 1e4
    x[0, 1] = 0
    output_with_outlier = run_int8_linear(tmp_path, x, weight)
    assert np.array_equal(output_with_outlier[2:], output[2:])
    assert not output_with_outlier[1].any()


def test_bias_correction_removes_mean_weight_rounding_error(tmp_path):
    rng = np.random.default_rng(0)
    mean, weight = rng.standard_normal(256, np.float32), rng.standard_normal((64, 256), np.float32)
    x = mean + rng.standard_normal((1, 500, 256), np.float32)
    expected = x[0] @ weight.T

    uncorrected_error = run_int8_linear(tmp_path, x, weight) - expected
    corrected_error = run_int8_linear(tmp_path, x, weight, [quantisation.rotate_array(mean, 256)]) - expected

    assert corrected_error.mean(axis=0).std() < uncorrected_error.mean(axis=0).std() / 5
