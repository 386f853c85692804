"""Load a pretrained timm network, to be fine-tuned as a classifier. timm is an optional dependency."""

import importlib
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from cxrd_export.download import fetch_files
from cxrd_export.loaders.keys import require_matching_keys
from cxrd_models.errors import ExportError, SetupError

_WEIGHTS_FILENAME = "model.safetensors"


class TimmClassifier(nn.Module):
    """Map grayscale images of shape [batch, 1, size, size], from 0 to 1, to logits and the last feature map."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        config = network.pretrained_cfg
        self.network = network
        self.image_size: int = config["input_size"][-1]
        self.mean = nn.Buffer(torch.tensor(config["mean"]).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(config["std"]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.network.forward_features((images - self.mean) / self.std)
        logits = self.network.forward_head(features)
        if features.ndim == 3:  # a transformer's tokens
            patches = features[:, getattr(self.network, "num_prefix_tokens", 0) :].transpose(1, 2)
            side = math.isqrt(int(patches.shape[2]))
            return logits, patches.reshape(-1, int(patches.shape[1]), side, side)
        is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return logits, features.permute(0, 3, 1, 2) if is_channels_last else features


class TimmSource:
    """The files of `name`: a directory, a Hub repository, or a name in timm's registry such as `densenet121`."""

    def __init__(self, name: str) -> None:
        self._timm = import_timm()
        directory = Path(name).expanduser()
        if (name and directory.is_dir()) or name.startswith((".", "/", "~")):
            source, self.name = str(directory.resolve()), directory.resolve().name  # a name discloses no local path
        else:
            source = self.name = name if "/" in name else self._get_repository(name)
        self.files = fetch_files(source, ("config.json", _WEIGHTS_FILENAME), {})

    def load_classifier(self, output_count: int) -> TimmClassifier:
        """Return the pretrained network with a new last layer, which is the same on every call."""
        try:
            network = self._timm.create_model(f"local-dir:{self.files.directory}", exportable=True)
            # timm's own loader ignores missing and unexpected keys when it replaces the last layer.
            load_result = network.load_state_dict(load_file(self.files.directory / _WEIGHTS_FILENAME), strict=False)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
            raise ExportError(
                f"{self.name} cannot be loaded as a timm network: {type(error).__name__}: {str(error)[:300]} "
                "Correct `--network`."
            ) from error
        require_matching_keys(f"The weights of {self.name}", load_result.missing_keys, load_result.unexpected_keys)
        torch.manual_seed(0)
        network.reset_classifier(output_count)
        return TimmClassifier(network)

    def _get_repository(self, name: str) -> str:
        pretrained_names = self._timm.list_pretrained([name, f"{name}.*"]) if name else []
        config = self._timm.get_pretrained_cfg(name) if pretrained_names else None
        if config is None or not config.hf_hub_id:
            raise ExportError(
                f"timm has no pretrained network {name!r}. Give `--network` a name such as densenet121, "
                "a Hugging Face repository or a directory."
            )
        return str(config.hf_hub_id)


def import_timm() -> Any:
    try:
        return importlib.import_module("timm")
    except (ImportError, OSError, RuntimeError) as error:  # a torchvision for another PyTorch raises any of these
        raise SetupError(
            f"Fine-tuning needs timm, which cannot be imported: {error}. Install cxrd with its `finetune` extra, "
            f"and the build of torchvision that matches PyTorch {torch.__version__}."
        ) from error
