"""The parts of the benchmark, in the order in which they run."""

import logging
import warnings
from importlib import import_module
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.targets import Target
from cxrd_models.types import Device


class Part(NamedTuple):
    """A module of `benchmarks`, whose `run` function returns a list of `Target` or None.

    `arguments` selects what `run` receives: the `ArtifactCache` and `model`, the directory of the bundle of `model`,
    or nothing.
    """

    module: str
    model: str = "starter"
    arguments: Literal["artifacts", "bundle", "none"] = "artifacts"


CPU_PARTS = {
    "encoder-starter": Part("encoder"),
    "encoder-medimageinsight": Part("encoder", "medimageinsight"),
    "generator-small": Part("generator", "flan-t5-small"),
    "generator-base": Part("generator", "flan-t5-base"),
    "draft": Part("draft", "flan-t5-base"),
    "study-starter": Part("study"),
    "study-medimageinsight": Part("study", "medimageinsight"),
    "batch": Part("batch"),
    "receiving": Part("receiving", arguments="bundle"),
    "decoding": Part("decoding", arguments="none"),
    "commands": Part("commands", arguments="bundle"),
}
GPU_PARTS = {
    "encoder-medimageinsight": Part("encoder", "medimageinsight"),
    "views": Part("views", "medimageinsight"),
    "generator-xl": Part("generator", "flan-t5-xl"),
    "study-xl": Part("study", "flan-t5-xl"),
}
OPTIONAL_PARTS = {
    "accuracy": Part("accuracy", arguments="bundle"),
    "faults": Part("faults", "tiny"),
    "operations": Part("operations", arguments="none"),
    "console": Part("console", arguments="none"),
    "web": Part("web", arguments="bundle"),
    "hl7": Part("hl7", arguments="bundle"),
    "backfill": Part("backfill", arguments="bundle"),
    "export-starter": Part("exports"),
    "export-medimageinsight": Part("exports", "medimageinsight"),
    "export-large": Part("exports", "flan-t5-large"),
    "siglip": Part("encoder", "siglip"),
    "retrieve": Part("retrieve", arguments="none"),
    "migration": Part("migration", arguments="none"),
    "labeller": Part("labeller", arguments="none"),
    "agreement": Part("agreement", arguments="none"),
    "chain": Part("chain", arguments="bundle"),
}


def run_part(part: Part, work_directory: Path, device: Device, random_xl: bool) -> list[Target]:
    logging.disable(logging.WARNING)  # the baselines' converters log far more than the tables
    warnings.simplefilter("ignore")
    from benchmarks.artifacts import ArtifactCache  # slow to import, and not needed for --help

    work_directory.mkdir(parents=True, exist_ok=True)
    artifacts = ArtifactCache(work_directory, device, random_xl)
    module = import_module(f"benchmarks.{part.module}")
    if part.arguments == "artifacts":
        targets = module.run(artifacts, part.model)
    elif part.arguments == "bundle":
        targets = module.run(artifacts.get_bundle(part.model).path)
    else:
        targets = module.run()
    return targets or []
