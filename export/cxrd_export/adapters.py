"""Merge a PEFT LoRA adapter into a model."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file

from cxrd_export.download import fetch_files
from cxrd_export.loaders.keys import require_matching_keys
from cxrd_models.errors import ExportError

ADAPTER_DIRECTORY = "adapter"  # in a bundle's `scorer` or `drafter` directory; holds the unmerged adapter
_WEIGHTS_FILE = "adapter_model.safetensors"
_ADAPTER_FILES = ("adapter_config.json", _WEIGHTS_FILE)
_MERGE_TOLERANCE = 1e-3  # relative to the largest output


def merge_adapter(
    model: Any, adapter_source: str, model_directory: Path, compute_output: Callable[[], NDArray[np.float32]]
) -> None:
    """Merge the adapter into `model` in place, and copy its files to `ADAPTER_DIRECTORY` in `model_directory`.

    `compute_output` runs `model` on a fixed input. The adapter must change that output, and merging must preserve it.
    """
    source_directory = fetch_files(adapter_source, _ADAPTER_FILES, {}).directory
    base_output = compute_output()
    try:
        peft_model = _load_adapter(model, adapter_source, source_directory)
        unmerged_output = compute_output()
        peft_model.merge_and_unload(safe_merge=True)
    except (RuntimeError, TypeError, ValueError, SafetensorError) as error:
        raise ExportError(
            f"The adapter {adapter_source} cannot be loaded: {str(error)[:300]} "
            "Check that it was trained for this model."
        ) from error
    model.eval().requires_grad_(False)
    if np.array_equal(unmerged_output, base_output):
        raise ExportError(
            f"The adapter {adapter_source} does not change the model's output. Check that it was saved after training."
        )
    if not np.allclose(compute_output(), unmerged_output, atol=_MERGE_TOLERANCE * abs(unmerged_output).max()):
        raise ExportError(f"Merging {adapter_source} changes its output. Train it without adapting tied weights.")
    (model_directory / ADAPTER_DIRECTORY).mkdir()
    for filename in _ADAPTER_FILES:
        shutil.copyfile(source_directory / filename, model_directory / ADAPTER_DIRECTORY / filename)


def _load_adapter(model: Any, adapter_source: str, source_directory: Path) -> Any:
    config = PeftConfig.from_pretrained(str(source_directory))
    if not isinstance(config, LoraConfig):
        raise ExportError(f"The adapter {adapter_source} is {config.peft_type}. Only LoRA adapters can be merged.")
    config.task_type = None  # PEFT's task wrappers are needed only for training and generation
    peft_model = get_peft_model(model, config).eval()
    state_dict = load_file(source_directory / _WEIGHTS_FILE)
    # PEFT ignores unknown keys, so a mismatch would silently export the base model under the adapter's name.
    has_embedding_layers = any(".base_layer." in key for key in state_dict)
    expected_keys = get_peft_model_state_dict(peft_model, save_embedding_layers=has_embedding_layers).keys()
    require_matching_keys(
        f"The weights of the adapter {adapter_source}",
        missing_keys=expected_keys - state_dict.keys(),
        unexpected_keys=state_dict.keys() - expected_keys,
    )
    set_peft_model_state_dict(peft_model, state_dict)
    return peft_model
