"""Small ONNX classifiers whose outputs can be computed by hand, and their recipes."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

IMAGE_SIZE = 32
LABELS = ["Effusion", "Hernia", "Pneumonia"]
# The rows and columns of the patches in `make_labelled_pixels`, and of a corner, at IMAGE_SIZE.
PATCHES = [np.s_[20:26, 19:26], np.s_[:4, :4], np.s_[8:17, 6:13]]
GAINS = np.array([-12, 5, 12])
BIASES = np.array([3, -4, -7])


def compute_expected_logits(intensities):
    """Return the logit of each of LABELS for a square image of IMAGE_SIZE with values from 0 to 1."""
    return GAINS * [intensities[patch].mean() for patch in PATCHES] + BIASES


def save_classifier(path, *, activation=None, shape=("batch", 1, IMAGE_SIZE, IMAGE_SIZE), **save_options):
    """Save a graph that gives `compute_expected_logits` of its input's mean over channels, then applies `activation`.

    Its inner value `cells` is a feature map of 8 x 8.
    """
    weights = np.zeros((len(LABELS), IMAGE_SIZE, IMAGE_SIZE), np.float32)
    for label_weights, patch, gain in zip(weights, PATCHES, GAINS, strict=True):
        label_weights[patch] = gain / label_weights[patch].size
    constants = {"weights": weights.reshape(len(LABELS), -1).T, "biases": BIASES.astype(np.float32)}
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["gray"], axes=[3 if shape[3] == 3 else 1]),
        helper.make_node(
            "AveragePool", ["gray"], ["cells"], kernel_shape=[4, 1 if shape[3] == 3 else 4], strides=[4, 4]
        ),
        helper.make_node("Flatten", ["gray"], ["row"]),
        helper.make_node("Gemm", ["row", "weights", "biases"], ["logits"]),
        helper.make_node(activation or "Identity", ["logits"], ["output"]),
    ]
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, [shape[0], len(LABELS)])],
        [numpy_helper.from_array(np.ascontiguousarray(array), name) for name, array in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), path, **save_options)
    return path


def write_classifier_recipe(path, extends, **keys):
    """Write a recipe for `classifier.onnx` beside `path`. A key that is None is omitted. Returns `path` as a str."""
    defaults = {"family": "classifier", "source": "classifier.onnx", "labels": LABELS}
    defaults |= {"outputs": "logits", "activation": "sigmoid", "range": [0, 1]}
    lines = [f"extends = {json.dumps(str(extends))}", "[scorer]"]
    for key, value in (defaults | keys).items():
        if isinstance(value, dict):
            lines += [f"{key}.{json.dumps(name)} = {json.dumps(item)}" for name, item in value.items()]
        elif value is not None:
            lines.append(f"{key} = {json.dumps(value)}")
    path.write_text("\n".join(lines))
    return str(path)
