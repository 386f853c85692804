"""Export an ONNX classifier as a scorer, with the pixel filter of a vision-language model."""

import glob
import logging
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from cxrd_export.calibration_transfer import get_fitted_views, read_fitted_parameters, transfer_fitted_parameters
from cxrd_export.download import FetchedFiles, fetch_files
from cxrd_export.graphs.traced import save_with_external_weights
from cxrd_export.loaders.onnx_classifier import OnnxClassifier, load_onnx_classifier
from cxrd_export.precision import ExportTarget, compare_classifier_outputs, select_precision
from cxrd_export.recipe import ClassifierRecipe, ScorerRecipe
from cxrd_export.samples import load_chest_images
from cxrd_export.scorer import export_scorer
from cxrd_export.synthetic_images import draw_chest_pair
from cxrd_models.bundle.manifest import ClassifierSettings, Parity, Precision, ScorerSettings
from cxrd_models.bundle.reader import SCORER, Bundle, hash_file, hash_json
from cxrd_models.errors import ExportError
from cxrd_models.runtime import get_weights_path
from cxrd_models.scoring.classifier import PIXEL_FILTER_DIRECTORY, ClassifierGraph, convert_to_logits
from cxrd_models.scoring.encoders import IMAGE_GRAPH_FILENAME, TEXT_GRAPH_FILENAME, TOKENIZER_FILENAME
from cxrd_models.scoring.fitted_parameters import FIT_DIRECTORY
from cxrd_models.scoring.prompts import PROMPT_EMBEDDINGS_FILENAME, REPORT_PROMPTS_FILENAME
from cxrd_models.scoring.self_test import record_known_embeddings

log = logging.getLogger(__name__)

_NAMES_UNUSED_BY_FILTER = (
    f"{Path(TEXT_GRAPH_FILENAME).stem}.*",
    TOKENIZER_FILENAME,
    PROMPT_EMBEDDINGS_FILENAME,
    REPORT_PROMPTS_FILENAME,
    FIT_DIRECTORY,
)


def load_classifier(recipe: ClassifierRecipe) -> OnnxClassifier:
    """Fetch and validate `recipe.source`, which is an absolute file, or `OWNER/REPOSITORY/FILE` on the Hub."""
    path = Path(recipe.source)
    directory = path.parent if path.is_absolute() else Path(*path.parts[:2])
    if path == directory or (path.is_absolute() and not path.is_file()):
        raise ExportError(
            f"There is no file {recipe.source}. A classifier's `source` is an ONNX file, "
            "or OWNER/REPOSITORY/FILE on Hugging Face."
        )
    filename = path.relative_to(directory).as_posix()
    files = fetch_files(str(directory), [glob.escape(name) for name in (filename, *recipe.sha256)], recipe.sha256)
    return load_onnx_classifier(recipe, files.directory / filename, [*load_chest_images(), *draw_chest_pair()])


def export_pixel_filter(
    recipe: ScorerRecipe, source_files: FetchedFiles, target: ExportTarget, scorer_directory: Path
) -> ScorerSettings:
    """Export the vision-language model `recipe`, and keep what its pixel filter needs."""
    default_prompts = ScorerRecipe.model_fields["report_prompts"].default
    recipe = recipe.model_copy(update={"fit": None, "report_prompts": default_prompts, "views": "single"})
    with tempfile.TemporaryDirectory(dir=scorer_directory) as temporary_directory:
        export_directory = Path(temporary_directory) / SCORER  # `temporary_directory` itself has mode 0700
        export_directory.mkdir()
        settings = export_scorer(recipe, source_files, target, export_directory, ())
        _copy_filter_files(export_directory, scorer_directory)
    return settings


def copy_pixel_filter(bundle: Bundle, scorer_directory: Path) -> ScorerSettings:
    settings = bundle.manifest.scorer
    if settings.classifier:
        _copy_filter_files(bundle.path / SCORER / PIXEL_FILTER_DIRECTORY, scorer_directory)
        return settings.classifier.pixel_filter
    _copy_filter_files(bundle.path / SCORER, scorer_directory)
    return settings.model_copy(update={"views": "single"})


def _copy_filter_files(source_directory: Path, scorer_directory: Path) -> None:
    ignore_names = shutil.ignore_patterns(*_NAMES_UNUSED_BY_FILTER)
    shutil.copytree(source_directory, scorer_directory / PIXEL_FILTER_DIRECTORY, ignore=ignore_names)


def export_classifier(
    recipe: ClassifierRecipe,
    classifier: OnnxClassifier,
    filter_settings: ScorerSettings,
    target: ExportTarget,
    output_directory: Path,
    training_patient_hashes: Collection[str],
) -> ScorerSettings:
    """Complete a bundle's `scorer` directory, which has the pixel filter, and return its settings for the manifest."""
    fitted_parameters = read_fitted_parameters(recipe.fit)
    signature, graph_path = classifier.signature, output_directory / IMAGE_GRAPH_FILENAME
    chest_images, synthetic_images = load_chest_images(), draw_chest_pair()

    def write_graph(_: Precision) -> None:
        save_with_external_weights(classifier.model, graph_path)

    def measure_parity(_: Precision) -> Parity:
        graph = ClassifierGraph(output_directory, target.validation_device, signature)
        actual = np.stack([graph.compute_outputs(image) for image in [*chest_images, *synthetic_images]])
        return compare_classifier_outputs(actual, classifier.sample_outputs, target.validation_device)

    log.info("Exporting the classifier")
    precision, parity = select_precision(
        "classifier", output_directory, ["fp32"], write_graph, measure_parity, reference_name="its source"
    )
    chest_outputs, synthetic_outputs = np.split(classifier.sample_outputs, [len(chest_images)])
    record_known_embeddings(output_directory, synthetic_images, synthetic_outputs)
    settings = ScorerSettings(
        source=recipe.attribution,
        precision=precision,
        image_parity=parity,
        image_size=max(signature.input_size),
        resampling=signature.resampling,
        weights_digest=hash_json([hash_file(graph_path), hash_file(get_weights_path(graph_path))]),
        views=recipe.views or get_fitted_views(fitted_parameters) or "single",
        classifier=ClassifierSettings(signature=signature, pixel_filter=filter_settings),
    )
    chest_logits = np.stack([convert_to_logits(outputs, signature) for outputs in chest_outputs])
    transfer_fitted_parameters(fitted_parameters, output_directory, settings, chest_logits, training_patient_hashes)
    return settings
