"""Fine-tune every weight of a timm network as a classifier, and trace it to ONNX."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import binary_cross_entropy_with_logits

from cxrd_export.graphs.traced import write_traced_graph
from cxrd_export.loaders.onnx_classifier import load_onnx_classifier
from cxrd_export.loaders.timm_network import TimmClassifier, TimmSource
from cxrd_export.precision import compare_classifier_outputs, select_precision
from cxrd_export.recipe import ClassifierRecipe
from cxrd_export.samples import load_chest_images
from cxrd_export.synthetic_images import PixelArray, draw_chest_pair
from cxrd_export.training.loop import TrainingLoop, prepare_mixed_precision, select_training_device
from cxrd_export.training.scorer.augmentation import augment_image
from cxrd_export.training.scorer.dataset import BATCH_SIZE, BatchSampler, ImageCache, build_label_matrix
from cxrd_models.adaptation.operating_points import MIN_FILMS_PER_CLASS
from cxrd_models.adaptation.scorer import TrainingOptions
from cxrd_models.bundle.manifest import Parity, Precision
from cxrd_models.datasets.cohort import Cohort, ProgressTracker
from cxrd_models.results import Population
from cxrd_models.scoring.encoders import resize_to_batch
from cxrd_models.scoring.observations import OBSERVATIONS, PNEUMONIA

log = logging.getLogger(__name__)

_LEARNING_RATE = 3e-4  # from *Beyond the Prompt*
_SECONDARY_FINDINGS_WEIGHT = 0.5


def select_labels(cohort: Cohort) -> list[str]:
    """Return pneumonia, then each observation with enough films of both classes. Another's output would be noise."""
    labels = [PNEUMONIA]
    for observation in OBSERVATIONS:
        _, is_present = cohort.select_labelled(observation)
        if min(is_present.sum(), (~is_present).sum()) >= MIN_FILMS_PER_CLASS:
            labels.append(observation)
    return labels


def train_classifier(
    source: TimmSource, cohort: Cohort, options: TrainingOptions, work_directory: Path, track_progress: ProgressTracker
) -> TimmClassifier:
    """Return a trained classifier of `select_labels(cohort)`. It resumes from a checkpoint in `work_directory`."""
    labels = select_labels(cohort)
    model = source.load_classifier(len(labels)).train()
    device = select_training_device()
    autocast = prepare_mixed_precision(model, device)
    targets = torch.from_numpy(build_label_matrix(cohort, labels[1:], options.other_disease_label)).to(device)
    image_cache = ImageCache(work_directory, cohort, model.image_size, track_progress)
    sampler = BatchSampler(cohort)

    parameters = dict(model.named_parameters())
    step_count = math.ceil(options.epochs * len(cohort) / BATCH_SIZE)
    loop = TrainingLoop(
        parameters,
        [_LEARNING_RATE] * len(parameters),
        step_count,
        np.ones(len(Population)),
        work_directory,
        buffers=dict(model.named_buffers()),  # batch normalisation's running statistics
    )
    log.info("Training on %d films for %d steps on %s, from step %d", len(cohort), step_count, device.type, loop.step)
    for step in loop.iterate_steps(track_progress, lambda: sampler.format_losses(loop.running_losses)):
        # Both are seeded by step, so that a resumed run gets the same batches and the same dropout.
        rng = np.random.default_rng(step)
        torch.manual_seed(step)
        indices = sampler.sample_indices(BATCH_SIZE, loop.running_losses, rng)
        batch = np.array([augment_image(image_cache[index], model.image_size, rng) for index in indices])
        with autocast():
            logits, _ = model(torch.tensor(batch, device=device).unsqueeze(1) / 255)
        batch_targets = targets[torch.tensor(indices)]
        losses = binary_cross_entropy_with_logits(logits.float(), batch_targets.nan_to_num(), reduction="none")
        losses = losses * ~batch_targets.isnan()
        secondary_losses = losses[:, 1:].sum(dim=1) / max(len(labels) - 1, 1)
        loop.update_parameters((losses[:, 0] + _SECONDARY_FINDINGS_WEIGHT * secondary_losses).mean())
        sampler.update_losses(loop.running_losses, indices, losses[:, 0].tolist())
    return model.eval().requires_grad_(False)


def compute_logits(model: TimmClassifier, images: Iterable[PixelArray]) -> NDArray[np.float32]:
    """Return a row of logits for each image, which is resized as in the exported bundle."""
    batches = (resize_to_batch(image, model.image_size, Image.Resampling.BICUBIC)[np.newaxis] / 255 for image in images)
    return torch.cat([model(torch.tensor(batch, device=model.mean.device))[0] for batch in batches]).cpu().numpy()


def trace_classifier(model: TimmClassifier, source: TimmSource, labels: list[str], path: Path) -> ClassifierRecipe:
    """Write the ONNX graph to `path` and return its recipe. Raise ExportError if it disagrees with PyTorch."""
    recipe = ClassifierRecipe(
        family="classifier",
        source=str(path.absolute()),
        model_name=f"{source.name}, fine-tuned",
        licence=model.network.pretrained_cfg.get("license") or ClassifierRecipe.model_fields["licence"].default,
        labels=labels,
        outputs="logits",
        activation="sigmoid",
        range=(0, 1),
        resampling="bicubic",
        feature_map_name="feature_map",
    )
    images = [*load_chest_images(), *draw_chest_pair()]
    expected = compute_logits(model.cpu(), images)

    def write_graph(_: Precision) -> None:
        inputs = {"images": torch.zeros(1, 1, model.image_size, model.image_size)}
        write_traced_graph(model, inputs, ["logits", "feature_map"], path)

    def measure_parity(_: Precision) -> Parity:
        return compare_classifier_outputs(load_onnx_classifier(recipe, path, images).sample_outputs, expected, "cpu")

    select_precision("traced network", path.parent, ["fp32"], write_graph, measure_parity)
    return recipe
