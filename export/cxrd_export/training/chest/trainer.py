"""Train the image tower: findings through the prompts, opacities from boxes, and the pixel filter from outliers."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, interpolate, pad

from cxrd_export.loaders.chest_network import IMAGE_SIZE
from cxrd_export.training.chest.augmentation import Augmenter
from cxrd_export.training.chest.dataset import TrainingFilms
from cxrd_export.training.chest.network import Prediction, TrainableNetwork
from cxrd_export.training.chest.outliers import make_outliers
from cxrd_export.training.chest.prompt_space import PromptSpace
from cxrd_export.training.loop import TrainingLoop
from cxrd_models.datasets.cohort import track_silently
from cxrd_models.scoring.observations import NO_FINDING, OBSERVATIONS, PNEUMONIA

_LEARNING_RATE = 7e-4
_FILMS_PER_BATCH = 32
_OUTLIERS_PER_BATCH = 3
_OUTLIER_COUNT = 4000
# The first steps use smaller images, which take less than half the time.
_REDUCED_IMAGE_SIZE = 128
_REDUCED_STEP_FRACTION = 0.6
_LOSS_WEIGHT_BY_OBSERVATION = {PNEUMONIA: 1.0, NO_FINDING: 0.4, "Cardiomegaly": 0.8, "Pleural Effusion": 0.6}
_OTHER_OBSERVATION_WEIGHT = 0.2
_MAP_WEIGHT = 6.0
_FILTER_WEIGHT = 0.15


class Trainer:
    """Holds the films on `device`, and trains a network on them."""

    def __init__(self, films: TrainingFilms, space: PromptSpace, device: torch.device) -> None:
        self._device, self._space = device, space
        self._augmenter = Augmenter(device)
        self._pixels, self._labels, self._label_weights, self._masks, self._sampling_weights = (
            torch.from_numpy(array).to(device)
            for array in (films.pixels, films.labels, films.label_weights, films.masks, films.sampling_weights)
        )
        weights = [_LOSS_WEIGHT_BY_OBSERVATION.get(name, _OTHER_OBSERVATION_WEIGHT) for name in OBSERVATIONS]
        self._loss_weights = torch.tensor(weights, device=device)
        outliers, reasons = make_outliers(films.pixels, _OUTLIER_COUNT)
        self._outliers = torch.from_numpy(outliers).to(device)
        self._outlier_classes = torch.tensor([space.outlier_reasons.index(reason) for reason in reasons], device=device)

    def train_network(self, step_count: int, work_directory: Path) -> TrainableNetwork:
        """Train a network, resuming from a checkpoint in `work_directory` if there is one."""
        torch.manual_seed(0)
        model = TrainableNetwork(self._space, self._device)
        tensors = model.state_dict(keep_vars=True)  # a checkpoint needs the batch norms' statistics too
        loop = TrainingLoop(tensors, [_LEARNING_RATE] * len(tensors), step_count, np.zeros(3), work_directory)
        for step in loop.iterate_steps(track_silently, lambda: str(loop.running_losses.round(3))):
            torch.manual_seed(step)
            image_size = _REDUCED_IMAGE_SIZE if step < _REDUCED_STEP_FRACTION * step_count else IMAGE_SIZE
            losses = self._compute_batch_losses(model, image_size)
            loop.update_parameters(losses.sum())
            loop.running_losses += 0.02 * (losses.numpy(force=True) - loop.running_losses)
        return model

    def _compute_batch_losses(self, model: TrainableNetwork, image_size: int) -> Tensor:
        """Return the losses of a random batch for the findings, the map and the filter."""
        indices = torch.multinomial(self._sampling_weights, _FILMS_PER_BATCH, replacement=True)
        outlier_indices = torch.randint(_OUTLIER_COUNT, (_OUTLIERS_PER_BATCH,), device=self._device)
        images = torch.cat([self._pixels[indices], self._outliers[outlier_indices]])[:, None] / 255
        images = interpolate(images, image_size, mode="bilinear", antialias=True)
        masks = pad(self._masks[indices, None], (0, 0, 0, 0, 0, 0, 0, _OUTLIERS_PER_BATCH), value=torch.nan)
        has_mask = ~masks[..., :1, :1].isnan()
        images, masks = self._augmenter.augment_batch(images, masks.nan_to_num())

        prediction: Prediction = model(images)
        finding_logits, outlier_logits = prediction.logits.tensor_split([len(OBSERVATIONS)], dim=1)
        finding_losses = binary_cross_entropy_with_logits(
            finding_logits[:_FILMS_PER_BATCH], self._labels[indices], self._label_weights[indices], reduction="none"
        )
        map_loss = binary_cross_entropy_with_logits(prediction.opacity_logits, masks, has_mask.float())
        # A softmax over the frontal chest, which is class 0 with a logit of 0, and the filter's classes.
        classes = pad(self._outlier_classes[outlier_indices] + 1, (_FILMS_PER_BATCH, 0))
        filter_losses = cross_entropy(pad(outlier_logits, (1, 0)), classes, reduction="none")
        filter_loss = filter_losses[:_FILMS_PER_BATCH].mean() + filter_losses[_FILMS_PER_BATCH:].mean()
        finding_loss = finding_losses.mean(dim=0) @ self._loss_weights
        return torch.stack([finding_loss, _MAP_WEIGHT * map_loss, _FILTER_WEIGHT * filter_loss])
