"""Select the lowest precision at which an exported graph still agrees with PyTorch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from cxrd_export.graphs import quantisation
from cxrd_export.graphs.t5 import FP32_MODULE_NAME
from cxrd_export.recipe import ModelRecipe
from cxrd_models.bundle.manifest import Parity, Precision
from cxrd_models.errors import ExportError
from cxrd_models.scoring.classifier import measure_relative_difference
from cxrd_models.scoring.heads import FloatArray
from cxrd_models.types import Device

log = logging.getLogger(__name__)

MAX_FP32_DIFFERENCE = 1e-4
_MAX_GPU_RELATIVE_DIFFERENCE = 5e-3  # a GPU multiplies fp32 values with fewer mantissa bits
# Leaves headroom for inputs whose activations are four times those of the samples.
_MAX_FP16_ACTIVATION = torch.finfo(torch.float16).max / 4
_MASKED_SCORE_THRESHOLD = torch.finfo(torch.float32).min / 2


@dataclass(frozen=True)
class ExportTarget:
    device: Device
    validation_device: Device  # the CPU if a bundle for a GPU is exported on a machine without one


def list_candidate_precisions(
    model_recipe: ModelRecipe, device: Device, model: nn.Module, run_samples: Callable[[], object]
) -> list[Precision]:
    """Return the precisions to try on `device`, lowest first. `run_samples` runs `model` on sample inputs."""
    if model_recipe.precision == "fp32":
        return ["fp32"]
    if device == "cpu":
        return ["int8", "fp32"]
    # The CPU provider computes fp16 graphs in fp32, so a parity check alone could miss an overflow.
    max_activation = _measure_max_activation(model, run_samples)
    if max_activation > _MAX_FP16_ACTIVATION:
        log.warning(
            "%s stays in fp32: its largest activation, %.0f, exceeds the limit of %.0f for fp16",
            model_recipe.source,
            max_activation,
            _MAX_FP16_ACTIVATION,
        )
        return ["fp32"]
    return ["fp16", "fp32"]


def select_precision(
    model_name: str,
    directory: Path,
    candidates: Sequence[Precision],
    write_graphs: Callable[[Precision], None],
    measure_parity: Callable[[Precision], Parity],
    reference_name: str = "PyTorch",
) -> tuple[Precision, Parity]:
    """Write the graphs to `directory` at each precision in turn, until their parity is within its limit."""
    for precision in candidates:
        if precision == "int8":
            quantisation.write_saturation_probe(directory)
        else:
            quantisation.remove_saturation_probe(directory)
        write_graphs(precision)
        parity = measure_parity(precision)
        summary = (
            f"{parity.measure} {parity.value:.2g} from {reference_name} on {parity.device}, limit {parity.limit:g}"
        )
        verdict = "passes" if parity.is_within_limit else "fails"
        log.info("The %s in %s %s the parity check: %s", model_name, precision, verdict, summary)
        if parity.is_within_limit:
            return precision, parity
    raise ExportError(
        f"The exported {model_name} fails the parity check ({summary}), so no bundle was written. "
        "Check the weights, and export with the library versions in constraints.txt."
    )


def compare_classifier_outputs(actual: FloatArray, expected: FloatArray, device: Device) -> Parity:
    """Logits have no fixed scale, so the difference is relative to the largest of them."""
    limit = MAX_FP32_DIFFERENCE if device == "cpu" else _MAX_GPU_RELATIVE_DIFFERENCE
    difference = measure_relative_difference(actual, expected)
    return Parity(measure="largest relative difference", value=difference, limit=limit, device=device)


def _measure_max_activation(model: nn.Module, run_samples: Callable[[], object]) -> float:
    """Return the largest magnitude among attention scores and the inputs and outputs of layers that would be in fp16.

    An image encoder's residual sums are covered as the inputs of its norms. T5's stay in fp32, and its norms are not
    `nn.LayerNorm`.
    """
    magnitudes = [0.0]

    def record_layer_values(_: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        magnitudes.append(max(inputs[0].abs().max().item(), output.abs().max().item()))

    class AttentionScoreRecorder(TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.ops.aten._softmax.default:
                scores = args[0]
                magnitudes.append(scores[scores > _MASKED_SCORE_THRESHOLD].abs().max().item())
            return func(*args, **kwargs or {})

    hooks = [
        layer.register_forward_hook(record_layer_values)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.LayerNorm) and FP32_MODULE_NAME not in name.split(".")
    ]
    with AttentionScoreRecorder():  # type: ignore[no-untyped-call]
        run_samples()
    for hook in hooks:
        hook.remove()
    return max(magnitudes)
