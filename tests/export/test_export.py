import json
import shutil
import sys
from contextlib import nullcontext
from functools import partial

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from cxrd.cli import main
from cxrd_export.export import export_bundle, export_recipe
from cxrd_export.recipe import read_recipe
from cxrd_models.bundle.reader import Bundle
from cxrd_models.bundle.writer import stage_bundle
from cxrd_models.errors import ExportError, SetupError
from tests.support.weights import write_recipe


@pytest.fixture
def weights_directory(tiny_weights, tmp_path):
    """A copy of the tiny weights that a test may modify."""
    for model_name in ("siglip", "t5"):
        shutil.copytree(tiny_weights / model_name, tmp_path / model_name)
    return tmp_path


@pytest.fixture
def recipe(weights_directory):
    return write_recipe(weights_directory / "tiny.toml", {"source": "./siglip"}, {"source": "./t5"})


def test_rebuilt_bundle_has_same_identity(tiny_bundle, tmp_path):
    rebuilt_bundle = export_bundle(str(tiny_bundle), tmp_path / "rebuilt")

    assert rebuilt_bundle.provenance == Bundle(tiny_bundle).provenance


def test_rebuild_rejects_changed_base_weights(tiny_bundle, weights_directory):
    with (weights_directory / "t5" / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\0\0\0\0")
    recipe_path = weights_directory / "rebuild.toml"
    recipe_path.write_text(f'extends = "{tiny_bundle}"\n[drafter]\nsource = "./t5"')

    with pytest.raises(ExportError, match=r"model\.safetensors .* does not match the recipe's `sha256`"):
        export_bundle(str(recipe_path), weights_directory / "rebuilt")


@pytest.mark.parametrize("model_name", ["siglip", "t5"])
def test_export_rejects_base_weights_with_missing_tensor(recipe, weights_directory, tiny_bundle, model_name):
    weights_path = weights_directory / model_name / "model.safetensors"
    tensors = load_file(weights_path)
    del tensors[max(key for key in tensors if "layer" in key)]
    save_file(tensors, weights_path, {"format": "pt"})
    scorer_source = Bundle(tiny_bundle) if model_name == "t5" else None

    with pytest.raises(ExportError, match="1 missing"):
        export_recipe(read_recipe(recipe), weights_directory / "bundle", "cpu", copy_scorer_from=scorer_source)


@pytest.mark.parametrize(
    ("corrupt_weights", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda directory: (directory / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda directory: (directory / "model.safetensors").unlink(), "cannot be loaded"),
        (lambda directory: (directory / "model.safetensors").write_text("version git-lfs"), "cannot be loaded"),
        (
            lambda directory: (directory / "config.json").write_text(json.dumps({"model_type": "clip"})),
            "model_type clip",
        ),
    ],
)
def test_export_error_names_cause_for_unusable_weights(recipe, weights_directory, corrupt_weights, message):
    corrupt_weights(weights_directory / "siglip")

    with pytest.raises(ExportError, match=message):
        export_bundle(recipe, weights_directory / "bundle")


@pytest.mark.slow
def test_export_command_suggests_local_copy_if_download_fails(tmp_path, monkeypatch):
    download_offline = partial(snapshot_download, local_files_only=True, cache_dir=tmp_path / "empty-cache")
    monkeypatch.setattr("cxrd_export.download.snapshot_download", download_offline)
    monkeypatch.setattr(
        "cxrd.system.progress.show_progress", nullcontext
    )  # it would reconfigure this process's logging
    monkeypatch.setattr(sys, "argv", ["cxrd", "export", "medimageinsight", "--out", str(tmp_path / "bundle")])

    # Given a string, Python prints it without a traceback and exits with status 1.
    with pytest.raises(SystemExit, match=r"^cxrd: lion-ai/MedImageInsights cannot be downloaded") as exit_info:
        main()

    assert "copy its files to a directory" in exit_info.value.code
    assert not (tmp_path / "bundle").exists()


def test_export_never_overwrites_existing_directory(recipe, weights_directory):
    with pytest.raises(SetupError, match="exists"):
        export_bundle(recipe, weights_directory / "t5")

    assert (weights_directory / "t5" / "config.json").exists()


def test_staging_removes_files_of_killed_export_and_allows_one_writer(tmp_path):
    output_directory = tmp_path / "output"
    stale_path = tmp_path / ".output.partial" / "bundle" / "stale"
    stale_path.parent.mkdir(parents=True)
    stale_path.touch()

    with stage_bundle(output_directory) as staging_directory:
        (staging_directory / "new").touch()
        with pytest.raises(SetupError, match="Another cxrd"), stage_bundle(output_directory):
            pass
        assert not output_directory.exists()

    assert sorted(tmp_path.rglob("*")) == [output_directory, output_directory / "new"]
