"""Export a vision-language model: two graphs and a tokenizer, then its prompts, filter and fitted parameters."""

import logging
import shutil
import tomllib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cxrd_export import DATA_DIRECTORY
from cxrd_export.adapters import ADAPTER_DIRECTORY, merge_adapter
from cxrd_export.calibration_transfer import get_fitted_views, read_fitted_parameters, transfer_fitted_parameters
from cxrd_export.download import FetchedFiles, fetch_files
from cxrd_export.graphs.image import write_image_graph
from cxrd_export.graphs.traced import write_traced_graph
from cxrd_export.loaders import chest, medimageinsight, pretrained
from cxrd_export.loaders.towers import DualEncoder, ImageTower, TextTower, TraceableImageTower
from cxrd_export.ood_filter import write_ood_filter
from cxrd_export.precision import MAX_FP32_DIFFERENCE, ExportTarget, list_candidate_precisions, select_precision
from cxrd_export.recipe import ScorerFamilyName, ScorerRecipe
from cxrd_export.samples import load_chest_images, load_leg_image
from cxrd_export.synthetic_images import PixelArray, draw_chest_pair
from cxrd_models.bundle.manifest import Parity, Precision, ScorerSettings
from cxrd_models.bundle.reader import hash_directory, hash_file, hash_json
from cxrd_models.drafting.retrieval import CORPUS_FILE, read_corpus
from cxrd_models.errors import ExportError
from cxrd_models.results import PRIMARY_FINDING
from cxrd_models.scoring.encoders import (
    IMAGE_GRAPH_FILENAME,
    TEXT_GRAPH_FILENAME,
    TOKENIZER_FILENAME,
    ImageEncoder,
    TextEncoder,
    resize_to_batch,
)
from cxrd_models.scoring.prompts import write_prompts
from cxrd_models.scoring.self_test import record_known_embeddings
from cxrd_models.types import Device

log = logging.getLogger(__name__)

IMAGE_TOWER_FILENAME = "image_tower.safetensors"  # a bundle's copy, from which it can be exported again

_MAX_COSINE_DISTANCE = 1e-3
_MAX_PUBLISHED_DIFFERENCE = 1e-3
_PUBLISHED_COMPONENT_INDICES = [0, 1, 2, -3, -2, -1]
_LONG_TEXT_CHARACTERS = 20_000  # far beyond any text tower's context length; more would only slow tokenisation


class ScorerFamily(NamedTuple):
    file_patterns: Sequence[str]
    load_encoder: Callable[[ScorerRecipe, Path], DualEncoder]  # also takes the directory of the fetched files


def _load_chest_model(recipe: ScorerRecipe, text_directory: Path) -> DualEncoder:
    if recipe.image_tower is None:
        raise ExportError('A scorer with family = "chest" needs `image_tower`. Add it to the recipe.')
    return chest.load_chest_model(text_directory, Path(recipe.image_tower))


SCORER_FAMILIES: dict[ScorerFamilyName, ScorerFamily] = {
    "chest": ScorerFamily(chest.FILES, _load_chest_model),
    "medimageinsight": ScorerFamily(medimageinsight.FILES, lambda _, path: medimageinsight.load_medimageinsight(path)),
    "siglip": ScorerFamily(pretrained.SIGLIP_FILES, lambda _, path: pretrained.load_siglip(path)),
}


def fetch_scorer(recipe: ScorerRecipe) -> FetchedFiles:
    return fetch_files(recipe.source, SCORER_FAMILIES[recipe.family].file_patterns, recipe.sha256)


def load_scorer(recipe: ScorerRecipe, weights_directory: Path) -> DualEncoder:
    return SCORER_FAMILIES[recipe.family].load_encoder(recipe, weights_directory)


@torch.no_grad()
def export_scorer(
    recipe: ScorerRecipe,
    source_files: FetchedFiles,
    target: ExportTarget,
    output_directory: Path,
    training_patient_hashes: Collection[str],
) -> ScorerSettings:
    """Write a bundle's `scorer` directory, and return its settings for the manifest."""
    fitted_parameters = read_fitted_parameters(recipe.fit)
    encoder = load_scorer(recipe, source_files.directory)
    templates = tomllib.loads((DATA_DIRECTORY / "prompts.toml").read_text("utf-8"))["templates"]
    sample_texts, chest_images = _build_sample_texts(templates), load_chest_images()

    def embed_samples() -> NDArray[np.float32]:
        return np.concatenate([_embed_images(encoder, chest_images[:1]), _embed_texts(encoder, sample_texts[-1:])])

    _verify_published_embeddings(encoder, recipe)
    if recipe.image_tower:
        shutil.copyfile(recipe.image_tower, output_directory / IMAGE_TOWER_FILENAME)
    if recipe.adapter:
        merge_adapter(encoder.model, recipe.adapter, output_directory, embed_samples)

    log.info("Exporting the text encoder")
    text_parity = _export_text_encoder(encoder, sample_texts, output_directory)
    write_prompts(output_directory, templates, Path(recipe.report_prompts))

    log.info("Exporting the image encoder")
    precision, image_parity = _export_image_encoder(encoder, recipe, chest_images, target, output_directory)
    settings = ScorerSettings(
        source=recipe.attribution,
        precision=precision,
        image_parity=image_parity,
        text_parity=text_parity,
        image_size=encoder.image_size,
        resampling=encoder.resampling,
        logit_scale=encoder.model.logit_scale.exp().item(),
        weights_digest=_hash_weights(source_files, output_directory),
        templates=templates,
        views=recipe.views
        or get_fitted_views(fitted_parameters)
        or ("single" if target.device == "cpu" else "adaptive"),
    )

    log.info("Building and validating the pixel filter")
    onnx_encoder = ImageEncoder(output_directory, target.validation_device, encoder.image_size, encoder.resampling)
    chest_embeddings = np.stack([onnx_encoder.embed_image(image) for image in chest_images])
    write_ood_filter(
        output_directory,
        onnx_encoder,
        chest_images[0],
        chest_embeddings[1:],
        settings.logit_scale,
        use_embedding=recipe.gate,
        is_trained=encoder.is_trained_on_filter_prompts,
    )
    transfer_fitted_parameters(fitted_parameters, output_directory, settings, chest_embeddings, training_patient_hashes)
    return settings


def _build_sample_texts(templates: Sequence[str]) -> list[str]:
    """Return the prompts, then a text that fills every position: padding can hide a wrong attention mask."""
    long_text = " ".join(example.draft_input.findings for example in read_corpus(DATA_DIRECTORY / CORPUS_FILE))
    return [*(template.format(PRIMARY_FINDING) for template in templates), long_text[:_LONG_TEXT_CHARACTERS]]


def _embed_texts(encoder: DualEncoder, texts: Sequence[str]) -> NDArray[np.float32]:
    embeddings: torch.Tensor = TextTower(encoder)(*encoder.tokenize_texts(texts))
    return embeddings.numpy()


def _embed_images(encoder: DualEncoder, images: Sequence[PixelArray]) -> NDArray[np.float32]:
    tower = ImageTower(encoder)
    batches = [torch.from_numpy(resize_to_batch(image, encoder.image_size, encoder.resampling)) for image in images]
    return torch.cat([tower(batch) for batch in batches]).numpy()


def _verify_published_embeddings(encoder: DualEncoder, recipe: ScorerRecipe) -> None:
    for text, published_components in recipe.published_embeddings.items():
        (embedding,) = _embed_texts(encoder, [text])
        difference = abs(embedding[_PUBLISHED_COMPONENT_INDICES] - published_components).max()
        if not difference <= _MAX_PUBLISHED_DIFFERENCE:  # also true for NaN
            raise ExportError(
                f"The embedding of {text!r} by {recipe.source} differs from `published_embeddings` by "
                f"{difference:.2g} (limit {_MAX_PUBLISHED_DIFFERENCE:g}). If these are not meant to be the published "
                "weights, set `published_embeddings = {}` in your own recipe."
            )


def _export_text_encoder(encoder: DualEncoder, sample_texts: list[str], output_directory: Path) -> Parity:
    def write_graph(_: Precision) -> None:
        inputs = dict(zip(("input_ids", "attention_mask"), encoder.tokenize_texts(sample_texts[-2:]), strict=True))
        graph_path = output_directory / TEXT_GRAPH_FILENAME
        write_traced_graph(TextTower(encoder), inputs, ["embeddings"], graph_path, input_axes=("batch", "tokens"))

    def measure_parity(precision: Precision) -> Parity:
        onnx_encoder = TextEncoder(output_directory)
        # Two batches, so that neither has the size that was traced.
        actual = np.concatenate([onnx_encoder.embed_texts(batch) for batch in (sample_texts[:-1], sample_texts[-1:])])
        return _compare_embeddings(actual, _embed_texts(encoder, sample_texts), precision, "cpu")

    encoder.tokenizer.save(str(output_directory / TOKENIZER_FILENAME), pretty=False)
    _, parity = select_precision("text encoder", output_directory, ["fp32"], write_graph, measure_parity)
    return parity


def _export_image_encoder(
    encoder: DualEncoder,
    recipe: ScorerRecipe,
    chest_images: list[PixelArray],
    target: ExportTarget,
    output_directory: Path,
) -> tuple[Precision, Parity]:
    synthetic_images = draw_chest_pair()
    images = [*chest_images, *synthetic_images]
    expected = _embed_images(encoder, images)
    graph_path = output_directory / IMAGE_GRAPH_FILENAME

    def write_graph(precision: Precision) -> None:
        if encoder.add_image_tower:
            write_image_graph(encoder, [chest_images[1], load_leg_image()], graph_path, precision, target.device)
        else:
            inputs = {"pictures": torch.zeros(2, encoder.image_size, encoder.image_size)}
            write_traced_graph(TraceableImageTower(encoder), inputs, ["embeddings", "patch_features"], graph_path)

    def measure_parity(precision: Precision) -> Parity:
        onnx_encoder = ImageEncoder(output_directory, target.validation_device, encoder.image_size, encoder.resampling)
        actual = np.stack([onnx_encoder.embed_image(image) for image in images])
        return _compare_embeddings(actual, expected, precision, target.validation_device)

    candidates: list[Precision] = ["fp32"]
    if encoder.add_image_tower:
        candidates = list_candidate_precisions(
            recipe, target.device, encoder.model, lambda: _embed_images(encoder, chest_images[:1])
        )
    precision, parity = select_precision("image encoder", output_directory, candidates, write_graph, measure_parity)
    record_known_embeddings(output_directory, synthetic_images, expected[len(chest_images) :])
    return precision, parity


def _compare_embeddings(
    actual: NDArray[np.float32], expected: NDArray[np.float32], precision: Precision, device: Device
) -> Parity:
    # A wrong graph can still reach a cosine of 0.9999, so elements are compared where the arithmetic is exact enough.
    # A GPU is not: it multiplies fp32 values with fewer mantissa bits.
    if precision == "fp32" and device == "cpu":
        difference = abs(actual - expected).max()
        return Parity(measure="largest difference", value=float(difference), limit=MAX_FP32_DIFFERENCE, device=device)
    distance = abs(1 - (actual * expected).sum(axis=1)).max()
    return Parity(measure="cosine distance", value=float(distance), limit=_MAX_COSINE_DISTANCE, device=device)


def _hash_weights(source_files: FetchedFiles, scorer_directory: Path) -> str:
    """Return a digest of the base tensors and the adapter, which does not depend on device or precision."""
    tensor_digests = {
        filename: digest
        for filename, digest in source_files.sha256.items()
        if filename.endswith((".safetensors", ".pt"))
    }
    if (scorer_directory / IMAGE_TOWER_FILENAME).exists():
        tensor_digests[IMAGE_TOWER_FILENAME] = hash_file(scorer_directory / IMAGE_TOWER_FILENAME)
    return hash_json([tensor_digests, hash_directory(scorer_directory / ADAPTER_DIRECTORY)])
