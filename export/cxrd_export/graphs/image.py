"""The image encoder's graph: grayscale images with values from 0 to 255 in, embeddings and patch features out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cxrd_export.graphs.builder import Array, write_graph
from cxrd_export.graphs.layers import LayerBuilder, PixelValues, TowerOutputs
from cxrd_models.bundle.manifest import Precision
from cxrd_models.runtime import Session
from cxrd_models.runtime.providers import get_fp16_marker_path
from cxrd_models.scoring.encoders import resize_to_batch
from cxrd_models.types import Device


@dataclass(frozen=True)
class ImageGraphSpec:
    """A model family's image tower and its preprocessing."""

    add_image_tower: Callable[[LayerBuilder, PixelValues], TowerOutputs] | None  # None if the tower is traced
    embedding_size: int
    patch_shape: tuple[int, int]  # positions and channels
    image_size: int
    resampling: int  # a PIL.Image.Resampling
    mean: Sequence[float]  # of each channel, for values from 0 to 1
    std: Sequence[float]


def write_image_graph(
    spec: ImageGraphSpec,
    calibration_images: Sequence[NDArray[np.uint8]],
    path: Path,
    precision: Precision,
    device: Device,
) -> None:
    """Write the graph to `path`. In int8, biases correct the mean weight rounding error on `calibration_images`."""
    activation_means = _measure_activation_means(spec, calibration_images, path) if precision == "int8" else []
    with write_graph(path, device) as graph:
        _add_image_encoder(LayerBuilder(graph, precision, activation_means), spec)
    if device == "tensorrt" and precision == "fp16":
        get_fp16_marker_path(path).touch()
    else:
        get_fp16_marker_path(path).unlink(missing_ok=True)


def _add_image_encoder(layers: LayerBuilder, spec: ImageGraphSpec) -> None:
    graph, add_node = layers.graph, layers.add_node
    has_equal_channels = len(set(zip(spec.mean, spec.std, strict=True))) == 1
    channel_count = 1 if has_equal_channels else 3
    mean = np.array(spec.mean[:channel_count], np.float32).reshape(-1, 1, 1)
    std = np.array(spec.std[:channel_count], np.float32).reshape(-1, 1, 1)

    images = graph.add_input("pictures", np.float32, ["batch", spec.image_size, spec.image_size])
    images = add_node("Unsqueeze", images, [1])
    normalised = layers.cast_from_fp32(add_node("Div", add_node("Sub", images, 255 * mean), 255 * std))
    assert spec.add_image_tower
    outputs = spec.add_image_tower(layers, PixelValues(normalised, channel_count))
    features = add_node("Reshape", layers.cast_to_fp32(outputs.features), [-1, spec.embedding_size])
    embeddings = add_node("Div", features, add_node("ReduceL2", features, [1]))
    graph.add_output("embeddings", embeddings, np.float32, ["batch", spec.embedding_size])
    patch_features = layers.cast_to_fp32(outputs.patch_features)
    graph.add_output("patch_features", patch_features, np.float32, ["batch", *spec.patch_shape])


def _measure_activation_means(spec: ImageGraphSpec, images: Sequence[NDArray[np.uint8]], path: Path) -> list[Array]:
    """Return the mean of each quantised activation over `images`, using a temporary graph at `path`."""
    output_names = []
    with write_graph(path, "cpu") as graph:
        layers = LayerBuilder(graph, "int8")
        _add_image_encoder(layers, spec)
        for index, (value, channel_count) in enumerate(layers.quantised_inputs):
            output_names.append(f"mean{index}")
            mean = graph.add_node("ReduceMean", value, [0, 1], keepdims=0)
            graph.add_output(output_names[-1], mean, np.float32, [channel_count])
    binding = Session(path, "cpu", batch=1).create_binding()
    means_by_image = [
        binding.run(*output_names, pictures=resize_to_batch(image, spec.image_size, spec.resampling))
        for image in images
    ]
    return [np.mean(means, axis=0) for means in zip(*means_by_image, strict=True)]
