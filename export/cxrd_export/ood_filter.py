"""Build a scorer's pixel filter, which rejects out-of-distribution images, and validate it."""

import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from cxrd_export import DATA_DIRECTORY
from cxrd_export.samples import load_leg_image
from cxrd_export.synthetic_images import NON_RADIOGRAPH_GENERATORS, PixelArray
from cxrd_models.errors import ExportError, FilmDeclinedError
from cxrd_models.scoring.encoders import ImageEncoder, TextEncoder
from cxrd_models.scoring.heads import FloatArray, LinearHead, normalise_vectors
from cxrd_models.scoring.ood_filter import OOD_FILTER_FILENAME, OodFilter, make_thumbnail

_SYNTHETIC_IMAGES_PER_CLASS = 3

# A direction in embedding space that points away from frontal chest films, and the reason given for a rejection by it.
_RejectionRule = tuple[FloatArray, str]


def write_ood_filter(
    scorer_directory: Path,
    encoder: ImageEncoder,
    validation_chest: PixelArray,
    reference_embeddings: FloatArray,
    logit_scale: float,
    *,
    use_embedding: bool,
    is_trained: bool,
) -> None:
    """Write the filter, and raise ExportError if it misclassifies a sample. Polarity is tested in any case.

    `reference_embeddings` are of frontal chest images other than `validation_chest`. `is_trained` says whether the
    encoder was trained against the filter's prompts.
    """
    config = tomllib.loads((DATA_DIRECTORY / "gate.toml").read_text("utf-8"))
    chest_embedding = normalise_vectors(reference_embeddings.mean(axis=0))
    rng = np.random.default_rng(0)
    rules: list[_RejectionRule] = []
    if use_embedding:
        rules += _build_prompt_rules(TextEncoder(scorer_directory), config, logit_scale)
    if use_embedding and not is_trained:
        # A medical text encoder may not know these classes, so they are defined by example images.
        for reason, draw_image in NON_RADIOGRAPH_GENERATORS.items():
            images = [draw_image(rng) for _ in range(_SYNTHETIC_IMAGES_PER_CLASS)]
            rules.append(((_compute_mean_embedding(encoder, images) - chest_embedding) * logit_scale, reason))
    directions = np.array([direction for direction, _ in rules], np.float32)
    np.savez(
        scorer_directory / OOD_FILTER_FILENAME,
        directions=directions.reshape(len(rules), len(chest_embedding)),
        reasons=np.array([reason for _, reason in rules], np.str_),
        margin=config["trained_margin" if is_trained else "margin"],
        polarity=config["polarity"],
    )

    images_to_reject = {"an inverted chest film": 255 - validation_chest}
    if use_embedding:
        images_to_reject["a film of a leg"] = load_leg_image()
        images_to_reject |= {reason: draw_image(rng) for reason, draw_image in NON_RADIOGRAPH_GENERATORS.items()}
    _validate_filter(OodFilter(scorer_directory), encoder, validation_chest, images_to_reject)


def is_accepted(ood_filter: OodFilter, encoder: ImageEncoder, image: PixelArray) -> bool:
    try:
        ood_filter.check_image(make_thumbnail(image), encoder.embed_image(image))
    except FilmDeclinedError:
        return False
    return True


def _compute_mean_embedding(encoder: ImageEncoder, images: list[PixelArray]) -> FloatArray:
    return normalise_vectors(np.mean([encoder.embed_image(image) for image in images], axis=0))


def _build_prompt_rules(text_encoder: TextEncoder, config: dict[str, Any], logit_scale: float) -> list[_RejectionRule]:
    frontal_embeddings = text_encoder.embed_texts(config["frontal"])
    rules = []
    for reason, prompts_by_class in config["others"].items():
        for prompts in prompts_by_class:
            head = LinearHead.from_prompt_embeddings(frontal_embeddings, text_encoder.embed_texts(prompts), logit_scale)
            rules.append((head.weights, reason))
    return rules


def _validate_filter(
    ood_filter: OodFilter, encoder: ImageEncoder, chest_image: PixelArray, images_to_reject: dict[str, PixelArray]
) -> None:
    if not is_accepted(ood_filter, encoder, chest_image):
        raise _make_validation_error("rejects a frontal chest film")
    for description, image in images_to_reject.items():
        if is_accepted(ood_filter, encoder, image):
            raise _make_validation_error(f"accepts {description}")


def _make_validation_error(misclassification: str) -> ExportError:
    return ExportError(
        f"With these weights the pixel filter {misclassification}, so no bundle was written. "
        "For weights that cannot recognise radiographs, set `gate = false` under [scorer]."
    )
