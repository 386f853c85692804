"""Inference for the convolutional network that recognises an upright frontal chest on a thumbnail.

`cxrd_export.training.orientation` trains it. It runs in NumPy, so reading a film needs no ONNX Runtime session.
"""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cxrd_models.films.geometry import Landmarks, Orientation
from cxrd_models.films.pixel_arrays import list_sample_indices

WEIGHTS_FILENAME = "orientation.npz"
THUMBNAIL_SIDE = 48
CONVOLUTION_STRIDES = (4, 2)  # The layers after these are fully connected.
_SAMPLES_PER_PIXEL = 4  # along each axis of the thumbnail

_FloatArray = NDArray[np.float32]


class RotationEstimate(NamedTuple):
    """The network's outputs for an image after one rotation."""

    upright_logit: float  # that it is then an upright frontal chest, mirrored or not
    mirrored_logit: float  # that the patient's left is then on the image's left
    landmarks: Landmarks


def estimate_rotations(pixel_array: NDArray[np.uint8]) -> list[RotationEstimate]:
    """Return the estimates for 0 to 3 counterclockwise quarter turns of `pixel_array`.

    All eight orientations are evaluated, so rotating or flipping the image only permutes the outputs.
    """
    thumbnail = standardise_thumbnails(_make_thumbnail(pixel_array))
    orientations = [Orientation(turns, is_flipped) for is_flipped in (False, True) for turns in range(4)]
    thumbnails = np.stack([orientation.transform_array(thumbnail) for orientation in orientations])
    outputs = run_network(thumbnails, _load_layers())
    unflipped, flipped = outputs[:4], outputs[4:] * [1, -1, -1, 1, 1]
    return [
        RotationEstimate(upright, mirrored, Landmarks(*(0.5 + offset for offset in offsets)))
        for upright, mirrored, *offsets in ((unflipped + flipped) / 2).tolist()
    ]


def standardise_thumbnails(thumbnails: _FloatArray) -> _FloatArray:
    """Give each image in the last two axes a mean of 0 and a standard deviation of 1."""
    centred = thumbnails - thumbnails.mean((-2, -1), keepdims=True)
    return np.asarray(centred / (centred.std((-2, -1), keepdims=True) + 1e-6))


def run_network(thumbnails: _FloatArray, layers: list[tuple[_FloatArray, _FloatArray]]) -> _FloatArray:
    """Return, for each thumbnail, the two logits and the offset of each landmark from the centre.

    A layer is a kernel and a bias. A convolution's kernel has the axes input channel, row, column and output channel.
    """
    features = thumbnails[..., np.newaxis]
    for stride, (kernel, bias) in zip(CONVOLUTION_STRIDES, layers, strict=False):
        patches = sliding_window_view(features, kernel.shape[1:3], (1, 2))[:, ::stride, ::stride]
        # With channels last, the copy that `tensordot` makes of `patches` reads contiguous memory.
        features = np.maximum(np.tensordot(patches, kernel, ((4, 5, 3), (1, 2, 0))) + bias, 0)
    features = np.moveaxis(features, -1, 1).reshape(len(features), -1)
    *hidden_layers, (output_kernel, output_bias) = layers[len(CONVOLUTION_STRIDES) :]
    for kernel, bias in hidden_layers:
        features = np.maximum(features @ kernel + bias, 0)
    return features @ output_kernel + output_bias


def _make_thumbnail(pixel_array: NDArray[np.uint8]) -> _FloatArray:
    rows, columns = (list_sample_indices(size, THUMBNAIL_SIDE * _SAMPLES_PER_PIXEL) for size in pixel_array.shape)
    samples = pixel_array[rows].take(columns, axis=1).astype(np.float32)
    row_sums = samples.reshape(THUMBNAIL_SIDE, _SAMPLES_PER_PIXEL, -1).sum(axis=1)
    return np.asarray(row_sums.reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE, -1).sum(axis=2))


@cache
def _load_layers() -> list[tuple[_FloatArray, _FloatArray]]:
    with files(__package__).joinpath(WEIGHTS_FILENAME).open("rb") as file, np.load(file) as archive:
        arrays = [array.astype(np.float32, order="C") for array in archive.values()]
    return list(zip(arrays[::2], arrays[1::2], strict=True))
