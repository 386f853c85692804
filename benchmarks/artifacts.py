"""An on-disk cache of the weights, bundles and converted baselines that the parts need."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import T5Config

from benchmarks.inputs import MAX_NEW_TOKENS
from benchmarks.targets import require
from cxrd_export.recipe import Recipe, read_recipe
from cxrd_models.atomic_files import write_atomically
from cxrd_models.bundle.reader import Bundle
from cxrd_models.types import Device
from tests.support.medimageinsight import save_full_size_weights
from tests.support.processes import format_toml
from tests.support.requirements import require_shared_path
from tests.support.weights import create_random_t5

# The sizes of Flan-T5 differ only in these settings, and share one tokenizer.
_XL_DIMENSIONS = {"d_model": 2048, "d_ff": 5120, "num_heads": 32, "num_layers": 24, "num_decoder_layers": 24}


@dataclass(frozen=True)
class ArtifactCache:
    """`model` is always `starter`, `siglip`, `medimageinsight`, or an untuned Flan-T5 such as `flan-t5-base`."""

    directory: Path
    device: Device
    random_xl: bool = False

    @property
    def torch_device(self) -> str:
        return "cpu" if self.device == "cpu" else "cuda"

    def format_title(self, model: str) -> str:
        return f"`{model}` (seeded random weights)" if self._has_random_weights(model) else f"`{model}`"

    def get_or_create(self, name: str, create: Callable[[Path], object]) -> Path:
        """Return the cached directory `name`. If it is missing, `create` must create it at the path that it receives.

        `create` may write scratch files beside that path. An interrupted run leaves no partial entry.
        """
        path = self.directory / name
        if not path.exists():
            print(f"Creating {path}, once", file=sys.stderr)
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                tempfile.TemporaryDirectory(dir=path.parent) as scratch_directory,
                write_atomically(path, temporary_path=Path(scratch_directory, path.name), durable=False) as new_path,
            ):
                create(new_path)
        return path

    def get_bundle(self, model: str) -> Bundle:
        name = f"{model}-random" if self._has_random_weights(model) else model
        return Bundle(self.get_or_create(f"bundles/{self.device}/{name}", partial(self.export_bundle, model)))

    def export_bundle(self, model: str, output_directory: Path) -> int:
        """Run `cxrd export`, and return its peak memory in bytes."""
        arguments = ["export", self._prepare_recipe(model), "--out", str(output_directory), "--device", self.device]
        process = subprocess.Popen([sys.executable, "-m", "cxrd", *arguments])
        _, wait_status, usage = os.wait4(process.pid, 0)
        require(not wait_status, f"The export of {model} failed.")
        return usage.ru_maxrss * 1024

    def get_recipe(self, model: str) -> Recipe:
        return read_recipe(self._prepare_recipe(model))

    def get_t5_directory(self, model: str) -> Path:
        if self._has_random_weights(model):
            return self.get_or_create(f"weights/{model}", self._save_random_xl)
        return Path(snapshot_download(f"google/{model}", allow_patterns=["*.json", "model*.safetensors"]))

    def _has_random_weights(self, model: str) -> bool:
        return model == "medimageinsight" or (model == "flan-t5-xl" and self.random_xl)

    def _save_random_xl(self, output_directory: Path) -> None:
        small_directory = self.get_t5_directory("flan-t5-small")
        create_random_t5(T5Config.from_pretrained(small_directory, **_XL_DIMENSIONS)).save_pretrained(output_directory)
        for path in small_directory.glob("*token*.json"):
            (output_directory / path.name).write_bytes(path.read_bytes())

    def _prepare_recipe(self, model: str) -> str:
        """Return the RECIPE argument of `cxrd export` for `model`, after writing the recipe file if it needs one."""
        if model in ("starter", "siglip"):
            return model
        # Among the Flan-T5 bundles, only XL's scorer is ever run, so the others get a tiny one.
        if model in ("medimageinsight", "flan-t5-xl"):
            scorer_source = self.get_or_create("weights/medimageinsight", save_full_size_weights)
        else:
            scorer_source = require_shared_path("data/medimageinsight-tiny")
        recipe: dict[str, Any] = {
            "extends": "medimageinsight",
            "scorer": {"source": scorer_source, "gate": False, "sha256": {}, "published_embeddings": {}},
        }
        if model != "medimageinsight":
            recipe["scorer"]["views"] = "single"
            recipe["drafter"] = {
                "source": self.get_t5_directory(model),
                "adapter": False,
                "method": {"max_new_tokens": MAX_NEW_TOKENS},
            }
        path = self.directory / "recipes" / f"{model}.toml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(format_toml(recipe))
        return str(path)
