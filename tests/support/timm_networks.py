"""Import the real timm in tests, and save tiny networks with seeded random weights in its published layout."""

import importlib.util
import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import transformers  # noqa: F401  (it must look for torchvision before that is on the path)
from safetensors.torch import save_file

from tests.support.requirements import skip_or_fail

TIMM_DIRECTORY = Path(sys.prefix) / "timm"  # `make test` installs timm and torchvision here
IMAGE_SIZE = 32


def require_timm():
    """Return timm: that of the `finetune` extra if it is installed, or else the one in TIMM_DIRECTORY."""
    if importlib.util.find_spec("timm"):
        return importlib.import_module("timm")
    if not TIMM_DIRECTORY.is_dir():
        skip_or_fail("timm is not installed")
    # Beside a CPU build of PyTorch, PyPI's torchvision cannot load its compiled operators. timm uses none of them, but
    # torchvision's import fails where it registers shape functions for two.
    with (
        patch.object(sys, "path", [*sys.path, str(TIMM_DIRECTORY)]),
        patch.object(torch.library, "register_fake", lambda name: lambda function: function),
    ):
        return importlib.import_module("timm")


def save_timm_network(directory, architecture, **model_args):
    """Save timm's `architecture`, built with `model_args`, for images of IMAGE_SIZE."""
    timm = require_timm()
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=10, **model_args)
    preprocessing = {"input_size": [3, IMAGE_SIZE, IMAGE_SIZE], "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]}
    config = {"architecture": architecture, "num_classes": 10, "model_args": model_args}
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config | {"pretrained_cfg": preprocessing | {"license": "mit"}}))
    save_file(network.state_dict(), directory / "model.safetensors")
    return directory


def save_tiny_densenet(directory):
    return save_timm_network(directory, "densenet121", growth_rate=8, block_config=[1, 1], drop_rate=0.1)
