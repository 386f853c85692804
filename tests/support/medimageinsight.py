"""MedImageInsight at its published size, with seeded random weights."""

import csv
import json
import shutil

import torch
import yaml
from safetensors.torch import save_file

from cxrd_export.loaders.medimageinsight import CONFIG_FILE, FILES, MERGES_FILE, VOCABULARY_FILE, WEIGHTS_FILE
from tests.support.requirements import require_shared_path


def get_tiny_weights_directory():
    """Return the directory of a small model in the published layout, with reference outputs in `expected.json`."""
    return require_shared_path("data/medimageinsight-tiny")


def copy_tiny_weights(directory, image_size):
    """Write the small model to `directory` with another input size, which its weights do not depend on."""
    for filename in FILES:
        (directory / filename).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(get_tiny_weights_directory() / filename, directory / filename)
    config = yaml.safe_load((directory / CONFIG_FILE).read_text())
    config["IMAGE_ENCODER"]["IMAGE_SIZE"] = [image_size, image_size]
    (directory / CONFIG_FILE).write_text(yaml.safe_dump(config))
    return directory


def build_full_size_config():
    config = yaml.safe_load((get_tiny_weights_directory() / CONFIG_FILE).read_text())
    head_counts = [8, 16, 32, 64]
    config["IMAGE_ENCODER"]["SPEC"].update(
        DEPTHS=[1, 1, 9, 1], DIM_EMBED=[256, 512, 1024, 2048], NUM_HEADS=head_counts, NUM_GROUPS=head_counts
    )
    config["LANG_ENCODER"].update(WIDTH=1024, LAYERS=16, HEADS=16)
    config["UNICL_MODEL"]["DIM_PROJECTION"] = 1024
    return config


def read_published_shapes():
    with require_shared_path("reference/medimageinsight-keys.tsv").open() as file:
        return {row["key"]: json.loads(row["shape"]) for row in csv.DictReader(file, delimiter="\t")}


def save_full_size_weights(directory):
    torch.manual_seed(0)
    for filename in FILES:
        (directory / filename).parent.mkdir(parents=True, exist_ok=True)
    for filename in (MERGES_FILE, VOCABULARY_FILE):
        shutil.copyfile(get_tiny_weights_directory() / filename, directory / filename)
    (directory / CONFIG_FILE).write_text(yaml.safe_dump(build_full_size_config()))
    tensors = {}
    for key, shape in read_published_shapes().items():
        is_norm_gain = len(shape) == 1 and key.endswith(".weight")
        tensors[key] = torch.randn(shape) * 0.02 + (1 if is_norm_gain else 0)
    save_file(tensors | {"logit_scale": torch.tensor(4.5)}, directory / WEIGHTS_FILE)
    return directory
