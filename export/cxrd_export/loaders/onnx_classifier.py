"""Load a classifier's ONNX file, and resolve its recipe against the graph."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray
from PIL import Image

from cxrd_export.recipe import ClassifierRecipe
from cxrd_models.bundle.manifest import ClassifierSignature
from cxrd_models.datasets.labels import get_observation
from cxrd_models.errors import ExportError
from cxrd_models.runtime.providers import LOG_SEVERITY_ERROR, PROVIDER_BY_DEVICE
from cxrd_models.scoring.classifier import are_probabilities, preprocess_image
from cxrd_models.scoring.observations import OBSERVATIONS, PNEUMONIA

log = logging.getLogger(__name__)

_CHANNEL_COUNTS = (1, 3)
_MIN_CONCLUSIVE_OUTPUT_COUNT = 20  # this many logits are practically never all between 0 and 1


class OnnxClassifier(NamedTuple):
    model: onnx.ModelProto  # has fixed shapes, and only the outputs that `signature` names
    signature: ClassifierSignature
    sample_outputs: NDArray[np.float32]  # of the source file, with a row for each sample image


def load_onnx_classifier(recipe: ClassifierRecipe, path: Path, images: list[NDArray[np.uint8]]) -> OnnxClassifier:
    """Load `path` and run it on `images`. Raise ExportError if the graph or its outputs contradict `recipe`."""
    try:
        model = onnx.load(path, format="protobuf")
        if recipe.feature_map_name and recipe.feature_map_name not in [value.name for value in model.graph.output]:
            model.graph.output.append(onnx.ValueInfoProto(name=recipe.feature_map_name))
        options = ort.SessionOptions()
        options.log_severity_level = LOG_SEVERITY_ERROR
        session = ort.InferenceSession(model.SerializeToString(), options, providers=[PROVIDER_BY_DEVICE["cpu"]])
    except Exception as error:  # protobuf, onnx and ONNX Runtime have no common base class
        raise ExportError(
            f"{path} cannot be loaded as an ONNX graph of at most 2 GB: {str(error)[:300]} "
            "Check the recipe's `source`, and its `feature_map_name` if it has one."
        ) from error

    signature = _resolve_signature(recipe, session)
    output_names = [name for name in (signature.output_name, signature.feature_map_name) if name]
    batches = [preprocess_image(image, signature) for image in images]
    try:
        results = [session.run(output_names, {signature.input_name: batch}) for batch in batches]
    except Exception as error:
        raise ExportError(
            f"{path} fails on an input of shape {list(batches[0].shape)}: {str(error)[:300]} "
            "Check the recipe's `input_size` and `channels`. The graph must accept a batch of one image."
        ) from error
    _validate_shapes(recipe, signature, results[0])
    sample_outputs = np.stack([outputs.ravel() for outputs, *_ in results])
    _validate_outputs(recipe, model, signature.output_name, sample_outputs)

    # A binding allocates its buffers from these shapes.
    (input_value,) = [value for value in model.graph.input if value.name == signature.input_name]
    input_value.CopyFrom(_describe_tensor(signature.input_name, batches[0]))
    del model.graph.output[:]
    model.graph.output.extend(map(_describe_tensor, output_names, results[0]))
    return OnnxClassifier(model, signature, sample_outputs)


def _describe_tensor(name: str, array: NDArray[np.float32]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)


def _resolve_signature(recipe: ClassifierRecipe, session: Any) -> ClassifierSignature:
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type != "tensor(float)":
        descriptions = "; ".join(f"{value.name}: {value.type} {value.shape}" for value in inputs)
        raise ExportError(
            f"A classifier needs one input, a float32 batch of images with four axes, not {descriptions}."
        )
    dimensions = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape[1:]]
    channels_last = dimensions[0] not in _CHANNEL_COUNTS and dimensions[2] in _CHANNEL_COUNTS
    channel_count = recipe.channels or dimensions[2 if channels_last else 0]
    height, width = recipe.input_shape or (dimensions[:2] if channels_last else dimensions[1:])
    if not (height and width and channel_count in _CHANNEL_COUNTS):
        raise ExportError(
            f"The classifier's input has shape {inputs[0].shape}. "
            "Set `input_size`, and `channels` (1 or 3), under [scorer]."
        )
    mean, std = recipe.compute_normalisation()
    if {len(mean), len(std)} - {1, channel_count}:
        raise ExportError(f"`mean` and `std` need one value, or one for each channel. The input has {channel_count}.")

    output_names = [value.name for value in session.get_outputs() if value.name != recipe.feature_map_name]
    output_name = recipe.output_name or (output_names[0] if len(output_names) == 1 else None)
    if output_name is None or output_name not in output_names:
        raise ExportError(f"Set `output_name` under [scorer] to one of the classifier's outputs: {output_names}.")
    return ClassifierSignature(
        input_name=inputs[0].name,
        input_size=(height, width),
        channels_last=channels_last,
        resampling=Image.Resampling[recipe.resampling.upper()],
        mean=np.broadcast_to(mean, channel_count).tolist(),
        std=np.broadcast_to(std, channel_count).tolist(),
        output_name=output_name,
        outputs=recipe.outputs,
        activation=recipe.activation,
        output_indices=_map_labels(recipe),
        feature_map_name=recipe.feature_map_name,
    )


def _map_labels(recipe: ClassifierRecipe) -> dict[str, list[int]]:
    """Return the indices of each observation's labels. `recipe.observations` overrides a label's usual meaning."""
    for label, name in recipe.observations.items():
        if label not in recipe.labels:
            raise ExportError(f"`observations` maps {label!r}, which is not in `labels`. Check its spelling.")
        if name and get_observation(name) is None:
            raise ExportError(f'`observations` maps {label!r} to {name!r}. Use "" or one of {", ".join(OBSERVATIONS)}.')
    indices_by_observation = defaultdict(list)
    unknown_labels = []
    for index, label in enumerate(recipe.labels):
        name = recipe.observations.get(label, label)
        if observation := get_observation(name):
            indices_by_observation[observation].append(index)
        elif name:
            unknown_labels.append(label)
    if unknown_labels:
        log.warning("These labels are not observations, and are ignored: %s", ", ".join(unknown_labels[:20]))
    if PNEUMONIA not in indices_by_observation:
        raise ExportError(
            f'No label means {PNEUMONIA}. Map one under [scorer], as in `observations = {{ LABEL = "{PNEUMONIA}" }}`.'
        )
    if recipe.activation == "softmax" and len(indices_by_observation[PNEUMONIA]) == len(recipe.labels):
        raise ExportError(f'With activation = "softmax", at least one label must not mean {PNEUMONIA}.')
    return dict(sorted(indices_by_observation.items()))


def _validate_shapes(recipe: ClassifierRecipe, signature: ClassifierSignature, results: list[Any]) -> None:
    if any(getattr(result, "dtype", None) != np.float32 for result in results):
        raise ExportError("The classifier's output and feature map must be float32 tensors. Check `output_name`.")
    if results[0].size != len(recipe.labels):
        raise ExportError(
            f"The output {signature.output_name} has shape {list(results[0].shape)}, and `labels` has "
            f'{len(recipe.labels)} names. List one for each value, in order, with "" for a value to ignore.'
        )
    if signature.feature_map_name:
        shape = results[1].shape
        grid_shape = shape[1:3] if signature.channels_last else shape[2:]
        if len(shape) != 4 or shape[0] != 1 or grid_shape[0] != grid_shape[1]:
            raise ExportError(
                f"The feature map {signature.feature_map_name} has shape {list(shape)}. "
                "It must be a square grid, with its axes in the input's order."
            )


def _validate_outputs(
    recipe: ClassifierRecipe, model: onnx.ModelProto, output_name: str, outputs: NDArray[np.float32]
) -> None:
    """Reject a wrong `outputs` or `activation`: a second sigmoid, for example, would make every film positive."""
    if not np.isfinite(outputs).all() or (outputs == outputs[0]).all():
        raise ExportError(
            "The classifier's outputs are not finite, or are the same for every sample image. "
            "Check the recipe's `range`, or its `mean` and `std`."
        )
    summary = f"its outputs on the sample images range from {outputs.min():.3g} to {outputs.max():.3g}"
    if recipe.outputs == "probabilities":
        if not are_probabilities(outputs, recipe.activation):
            raise ExportError(
                f"The classifier does not give {recipe.activation} probabilities: {summary}, and sum to "
                f"{outputs[0].sum():.3g} on the first. Correct `outputs` or `activation`."
            )
        return
    is_activated = any(
        output_name in node.output and node.op_type in ("Sigmoid", "Softmax") for node in model.graph.node
    )
    if is_activated or (outputs.size >= _MIN_CONCLUSIVE_OUTPUT_COUNT and are_probabilities(outputs, "sigmoid")):
        raise ExportError(f'The classifier does not give logits: {summary}. Set `outputs = "probabilities"`.')
