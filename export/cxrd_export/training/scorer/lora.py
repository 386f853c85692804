"""The training loop for the image encoder's LoRA adapter."""

import logging
import math
import zlib
from pathlib import Path

import numpy as np
import torch

from cxrd_export.loaders.towers import DualEncoder, ImageTower
from cxrd_export.synthetic_images import PixelArray
from cxrd_export.training.loop import (
    TrainingLoop,
    attach_adapter,
    prepare_mixed_precision,
    save_adapter,
    select_training_device,
)
from cxrd_export.training.scorer.augmentation import augment_image, make_out_of_distribution_image
from cxrd_export.training.scorer.dataset import BATCH_SIZE, BatchSampler, ImageCache
from cxrd_export.training.scorer.loss import AdapterLoss
from cxrd_models.adaptation.scorer import TrainingOptions
from cxrd_models.datasets.cohort import Cohort, ProgressTracker
from cxrd_models.results import Population
from cxrd_models.scoring.scorer import Scorer

log = logging.getLogger(__name__)

_LORA_RANK = 8
# Out-of-distribution images that precede the films in each batch. Keeping their embeddings preserves the filter.
_OOD_IMAGE_COUNT = 2
# The drift penalty needs a second pass, through the base model, so it covers only those images and one film.
_DRIFT_IMAGE_COUNT = _OOD_IMAGE_COUNT + 1
_FIRST_LAYER_LEARNING_RATE = 4e-4  # early layers have the noisiest gradients
_LAST_LAYER_LEARNING_RATE = 1e-3


def train_adapter(
    encoder: DualEncoder,
    initial_adapter: str | None,
    scorer: Scorer,
    cohort: Cohort,
    options: TrainingOptions,
    work_directory: Path,
    track_progress: ProgressTracker,
) -> Path:
    """Train `initial_adapter`, or a new adapter, and return the directory under `work_directory` where it is saved."""
    peft_model = attach_adapter(encoder.model, initial_adapter, _LORA_RANK, encoder.lora_target_pattern)
    device = select_training_device()
    tower = ImageTower(encoder)
    autocast = prepare_mixed_precision(tower, device)
    criterion = AdapterLoss(scorer, cohort, options.other_disease_label).to(device)
    image_size = encoder.image_size
    image_cache = ImageCache(work_directory, cohort, image_size, track_progress)
    sampler = BatchSampler(cohort)

    named_parameters = [*peft_model.named_parameters(), *criterion.named_parameters()]
    parameters = {name: parameter for name, parameter in named_parameters if parameter.requires_grad}
    learning_rates = np.geomspace(_FIRST_LAYER_LEARNING_RATE, _LAST_LAYER_LEARNING_RATE, len(parameters)).tolist()
    step_count = math.ceil(options.epochs * len(cohort) / BATCH_SIZE)
    loop = TrainingLoop(parameters, learning_rates, step_count, np.ones(len(Population)), work_directory)
    population_losses = loop.running_losses
    # The seed depends on the initial weights, so that further training sees different augmentations.
    seed = zlib.crc32(scorer.fitted_parameters.basis_digest.encode())
    log.info("Training on %d films for %d steps on %s, from step %d", len(cohort), step_count, device.type, loop.step)

    def embed_images(images: list[PixelArray]) -> torch.Tensor:
        with autocast():
            embeddings = tower(torch.tensor(np.array(images), device=device).float())
        return torch.nn.functional.normalize(embeddings.float(), dim=-1)

    for step in loop.iterate_steps(track_progress, lambda: sampler.format_losses(population_losses)):
        rng = np.random.default_rng([seed, step])  # seeded by step, so that a resumed run gets the same batches
        indices = sampler.sample_indices(BATCH_SIZE, population_losses, rng)
        batch = [
            make_out_of_distribution_image(image_cache[index], image_size, rng) for index in indices[:_OOD_IMAGE_COUNT]
        ]
        batch += [augment_image(image_cache[index], image_size, rng) for index in indices]
        with torch.no_grad(), peft_model.disable_adapter():
            base_embeddings = embed_images(batch[:_DRIFT_IMAGE_COUNT])
        embeddings = embed_images(batch)

        population_indices = sampler.population_indices[indices]
        primary_losses, total_losses = criterion.compute_label_losses(
            embeddings[_OOD_IMAGE_COUNT:], torch.tensor(indices), torch.tensor(population_indices)
        )
        drift_penalties = criterion.compute_drift_penalties(embeddings[:_DRIFT_IMAGE_COUNT], base_embeddings)
        loop.update_parameters(total_losses.mean() + drift_penalties.mean())
        sampler.update_losses(population_losses, indices, primary_losses.tolist())
    return save_adapter(peft_model, work_directory / "adapter")
