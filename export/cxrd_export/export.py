"""Build a bundle from a recipe."""

import logging
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cxrd_export.adapters import ADAPTER_DIRECTORY
from cxrd_export.classifier import copy_pixel_filter, export_classifier, export_pixel_filter, load_classifier
from cxrd_export.download import FetchedFiles
from cxrd_export.drafter import export_drafter, fetch_drafter
from cxrd_export.precision import ExportTarget
from cxrd_export.recipe import PIXEL_FILTER, ClassifierRecipe, Recipe, ScorerRecipe, read_recipe
from cxrd_export.scorer import IMAGE_TOWER_FILENAME, export_scorer, fetch_scorer
from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.manifest import Manifest, ScorerSettings
from cxrd_models.bundle.reader import DRAFTER, SCORER, Bundle, hash_directory
from cxrd_models.bundle.writer import stage_bundle, write_manifest
from cxrd_models.drafting.grounding.lexicon import LEXICON_FILE
from cxrd_models.drafting.retrieval import CORPUS_FILE
from cxrd_models.runtime import is_provider_installed
from cxrd_models.scoring.classifier import PIXEL_FILTER_DIRECTORY
from cxrd_models.scoring.encoders import IMAGE_GRAPH_FILENAME
from cxrd_models.scoring.fitted_parameters import FIT_DIRECTORY
from cxrd_models.scoring.prompts import REPORT_PROMPTS_FILENAME
from cxrd_models.types import AugmentationMode, Device

log = logging.getLogger(__name__)

_GROUP_AND_OTHER_PERMISSIONS = 0o077


def export_bundle(
    recipe_name: str, output_directory: Path, device: Device = "cpu", views: AugmentationMode | None = None
) -> Bundle:
    """Export `recipe_name`, which is a built-in recipe, a TOML file, or a bundle to rebuild.

    `output_directory` must not exist, and is created atomically. `views` overrides the recipe's augmentation mode.
    """
    recipe = read_recipe(recipe_name)
    if views:
        recipe = recipe.model_copy(update={"scorer": recipe.scorer.model_copy(update={"views": views})})
    return export_recipe(recipe, output_directory, device)


def export_recipe(
    recipe: Recipe,
    output_directory: Path,
    device: Device,
    *,
    copy_scorer_from: Bundle | None = None,
    copy_pixel_filter_from: Bundle | None = None,
    copy_drafter_from: Bundle | None = None,
    training_patient_hashes: Collection[str] = (),
) -> Bundle:
    """Export `recipe`. After one model is trained, the other is copied unchanged from the original bundle.

    `training_patient_hashes` identifies the patients on whom the scorer was trained.
    """
    target = _select_target(device)
    # The manifest's recipe records the outcome, so that a rebuilt bundle has the same identity.
    recipe = recipe.model_copy(update={"private": recipe.private or _has_private_inputs(recipe)})
    with stage_bundle(output_directory, private=recipe.private) as staging_directory:
        # Both models are fetched first, so that a failed download does not follow a long export.
        log.info("Fetching the weights")
        source_files = {}
        if copy_scorer_from is None and isinstance(recipe.scorer, ScorerRecipe):
            source_files[SCORER] = fetch_scorer(recipe.scorer)
        if copy_scorer_from is None and copy_pixel_filter_from is None and recipe.pixel_filter:
            source_files[PIXEL_FILTER] = fetch_scorer(recipe.pixel_filter)
        if copy_drafter_from is None:
            source_files[DRAFTER] = fetch_drafter(recipe.drafter)

        scorer_directory = staging_directory / SCORER
        if copy_scorer_from is None:
            scorer_directory.mkdir()
            scorer = _export_any_scorer(
                recipe, source_files, target, scorer_directory, copy_pixel_filter_from, training_patient_hashes
            )
        else:
            shutil.copytree(copy_scorer_from.path / SCORER, scorer_directory)
            scorer = copy_scorer_from.manifest.scorer

        drafter_directory = staging_directory / DRAFTER
        if copy_drafter_from is None:
            drafter_directory.mkdir()
            drafter = export_drafter(recipe.drafter, source_files[DRAFTER].directory, target, drafter_directory)
        else:
            shutil.copytree(copy_drafter_from.path / DRAFTER, drafter_directory)
            drafter = copy_drafter_from.manifest.drafter

        manifest = Manifest(
            name=recipe.name,
            caveat=recipe.caveat,
            private=recipe.private,
            device=device,
            scorer=scorer,
            drafter=drafter,
            recipe=_serialise_pinned_recipe(recipe, source_files),
            files=hash_directory(staging_directory),
        )
        write_manifest(staging_directory, manifest)
        if target.validation_device == device:
            Analyzer(staging_directory)  # loading runs the self-test
    return Bundle(output_directory)


def _export_any_scorer(
    recipe: Recipe,
    source_files: Mapping[str, FetchedFiles],
    target: ExportTarget,
    directory: Path,
    copy_pixel_filter_from: Bundle | None,
    training_patient_hashes: Collection[str],
) -> ScorerSettings:
    if isinstance(recipe.scorer, ScorerRecipe):
        return export_scorer(recipe.scorer, source_files[SCORER], target, directory, training_patient_hashes)
    assert recipe.pixel_filter
    classifier = load_classifier(recipe.scorer)  # first, so that an error in its keys does not follow a long export
    if not recipe.pixel_filter.gate:
        log.warning("The pixel filter has `gate = false`, so only headers identify laterals and other body parts.")
    if copy_pixel_filter_from:
        filter_settings = copy_pixel_filter(copy_pixel_filter_from, directory)
    else:
        filter_settings = export_pixel_filter(recipe.pixel_filter, source_files[PIXEL_FILTER], target, directory)
    return export_classifier(recipe.scorer, classifier, filter_settings, target, directory, training_patient_hashes)


def _select_target(device: Device) -> ExportTarget:
    validation_device = device if is_provider_installed(device) else "cpu"
    if validation_device != device:
        log.warning(
            "This ONNX Runtime has no %s provider, so the graphs are validated on the CPU. "
            "The bundle will not run on this machine; its self-test runs on the GPU when it is loaded.",
            device,
        )
    return ExportTarget(device, validation_device)


def _has_private_inputs(recipe: Recipe) -> bool:
    """Return whether an input is readable only by its owner, which marks it as derived from a site's patients."""
    filter_fit = recipe.pixel_filter.fit if recipe.pixel_filter else None
    inputs = (recipe.scorer.fit, filter_fit, recipe.drafter.adapter, recipe.drafter.corpus)
    paths = [Path(path) for path in inputs if path]
    return any(path.exists() and not path.stat().st_mode & _GROUP_AND_OTHER_PERMISSIONS for path in paths)


def _serialise_pinned_recipe(recipe: Recipe, source_files: Mapping[str, FetchedFiles]) -> dict[str, Any]:
    """Return the recipe for the manifest: base weights pinned by digest, other inputs by the bundle's own copies."""
    content = recipe.model_dump(mode="json", exclude={PIXEL_FILTER: {"fit", "report_prompts", "views"}})
    directory_by_table = {SCORER: SCORER, DRAFTER: DRAFTER}
    content[SCORER]["fit"] = f"./{SCORER}/{FIT_DIRECTORY}"
    if isinstance(recipe.scorer, ClassifierRecipe):
        directory_by_table[PIXEL_FILTER] = f"{SCORER}/{PIXEL_FILTER_DIRECTORY}"
        own_graph = f"./{SCORER}/{IMAGE_GRAPH_FILENAME}"
        content[SCORER] |= {"source": own_graph, "sha256": {}, "model_name": recipe.scorer.attribution.name}
    else:
        content[SCORER]["report_prompts"] = f"./{SCORER}/{REPORT_PROMPTS_FILENAME}"
        del content[PIXEL_FILTER]
    for table_name, directory in directory_by_table.items():
        table = content[table_name]
        if table_name in source_files:
            table["sha256"] = source_files[table_name].sha256
        for key, filename in (("adapter", ADAPTER_DIRECTORY), ("image_tower", IMAGE_TOWER_FILENAME)):
            if table.get(key):
                table[key] = f"./{directory}/{filename}"
    content[DRAFTER] |= {"corpus": f"./{DRAFTER}/{CORPUS_FILE}", "lexicon": f"./{DRAFTER}/{LEXICON_FILE}"}
    return content
