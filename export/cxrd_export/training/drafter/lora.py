"""The training loop for the drafter's LoRA adapter."""

import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from cxrd_export.training.drafter.dataset import TrainingSample, build_training_samples
from cxrd_export.training.loop import (
    TrainingLoop,
    attach_adapter,
    prepare_mixed_precision,
    save_adapter,
    select_training_device,
)
from cxrd_models.datasets.cohort import ProgressTracker
from cxrd_models.drafting.inputs import CorpusExample
from cxrd_models.drafting.prompt_builder import PromptBuilder

log = logging.getLogger(__name__)

_LORA_RANK = 16
_TARGET_MODULES = ["q", "k", "v", "o", "wi_0", "wi_1", "wo"]
_BATCH_SIZE = 16
_CPU_MICRO_BATCH_SIZE = 4  # on a CPU, padding costs more than a further forward pass does
_LEARNING_RATE = 1.5e-3
_BATCHES_PER_GROUP = 16  # a group's samples are sorted by length, to minimise padding
_IGNORE_INDEX = -100  # the label that transformers excludes from the loss
_RUNNING_LOSS_WEIGHT = 0.05  # of the latest step, in an exponential moving average


def train_adapter(
    model: Any,
    initial_adapter: str | None,
    prompt_builder: PromptBuilder,
    examples: Sequence[CorpusExample],
    epochs: float,
    work_directory: Path,
    track_progress: ProgressTracker,
) -> Path:
    """Train `initial_adapter`, or a new adapter, and return the directory under `work_directory` where it is saved."""
    # Evaluation mode disables dropout, which is slow on a CPU.
    peft_model = attach_adapter(model, initial_adapter, _LORA_RANK, _TARGET_MODULES).eval()
    device = select_training_device()
    autocast = prepare_mixed_precision(peft_model, device)
    parameters = {name: parameter for name, parameter in peft_model.named_parameters() if parameter.requires_grad}
    step_count = math.ceil(epochs * len(examples) / _BATCH_SIZE)
    loop = TrainingLoop(parameters, [_LEARNING_RATE] * len(parameters), step_count, np.ones(1), work_directory)
    log.info(
        "Training on %d reports for %d steps on %s, from step %d", len(examples), step_count, device.type, loop.step
    )

    # Random draws are seeded by epoch and by group, so that a resumed run gets the same batches.
    @functools.lru_cache(maxsize=2)
    def shuffle_indices(epoch: int) -> list[int]:
        return list(np.random.default_rng([0, epoch]).permutation(len(examples)))

    @functools.lru_cache(maxsize=1)
    def build_batches(group_index: int) -> list[list[TrainingSample]]:
        first_step = group_index * _BATCHES_PER_GROUP
        batch_count = min(_BATCHES_PER_GROUP, step_count - first_step)
        group_examples = []
        for position in range(first_step * _BATCH_SIZE, (first_step + batch_count) * _BATCH_SIZE):
            epoch, offset = divmod(position, len(examples))
            group_examples.append(examples[shuffle_indices(epoch)[offset]])
        rng = np.random.default_rng([1, group_index])
        return _split_by_length(build_training_samples(prompt_builder, group_examples, rng), batch_count, rng)

    for step in loop.iterate_steps(track_progress, lambda: f"{loop.running_losses[0]:.3f}"):
        group_index, batch_index = divmod(step, _BATCHES_PER_GROUP)
        batch = build_batches(group_index)[batch_index]
        if not batch:
            continue
        with autocast():
            loss = compute_loss(peft_model, batch, device)
        loop.update_parameters(loss)
        loop.running_losses[0] += _RUNNING_LOSS_WEIGHT * (loss.item() - loop.running_losses[0])
    return save_adapter(peft_model.half(), work_directory / "adapter")


def compute_loss(model: Any, batch: Sequence[TrainingSample], device: torch.device) -> torch.Tensor:
    """Return the mean cross-entropy of the target tokens of `batch`."""
    samples = sorted(batch, key=lambda sample: len(sample.prompt))
    micro_batch_size = _CPU_MICRO_BATCH_SIZE if device.type == "cpu" else len(samples)
    loss_sums = []
    for start in range(0, len(samples), micro_batch_size):
        micro_batch = samples[start : start + micro_batch_size]
        prompts = _pad_rows([sample.prompt for sample in micro_batch]).to(device)
        labels = _pad_rows([sample.target for sample in micro_batch]).to(device)
        output = model(input_ids=prompts.clamp(min=0), attention_mask=prompts >= 0, labels=labels, use_cache=False)
        loss_sums.append(output.loss.float() * sum(len(sample.target) for sample in micro_batch))
    return torch.stack(loss_sums).sum() / sum(len(sample.target) for sample in samples)


def _split_by_length(
    samples: list[TrainingSample], batch_count: int, rng: np.random.Generator
) -> list[list[TrainingSample]]:
    """Split `samples` into `batch_count` batches of approximately equal length, in random order."""
    samples = sorted(samples, key=lambda sample: len(sample.prompt) + 2 * len(sample.target) + rng.normal(0, 8))
    batch_indices = np.array_split(np.arange(len(samples)), batch_count)
    batches = [[samples[index] for index in indices] for indices in batch_indices]
    return [batches[index] for index in rng.permutation(batch_count)]


def _pad_rows(rows: Sequence[list[int]]) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=_IGNORE_INDEX)
