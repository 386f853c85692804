"""What the scorer's and the drafter's training share: the adapter, the device, the optimiser and checkpoints."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer

from cxrd_models.atomic_files import write_atomically
from cxrd_models.datasets.cohort import ProgressTracker

log = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_S = 30
# The learning rate rises linearly over the first fraction of the steps, and falls linearly over the last.
_WARM_UP_FRACTION = 0.04
_DECAY_FRACTION = 0.7
_MAX_GRADIENT_NORM = 1


def attach_adapter(model: Any, initial_adapter: str | None, rank: int, target_modules: str | list[str]) -> Any:
    """Return `model` with a trainable adapter: `initial_adapter`, or a new one if that is None."""
    torch.manual_seed(0)
    if initial_adapter:
        return PeftModel.from_pretrained(model, initial_adapter, is_trainable=True)
    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=target_modules))


def save_adapter(peft_model: Any, output_directory: Path) -> Path:
    config = peft_model.peft_config["default"]
    if isinstance(
        config.target_modules, set
    ):  # the order of a set varies between processes, and so would the bundle ID
        config.target_modules = sorted(config.target_modules)
    # These two attributes hold a local path, which a bundle must not disclose.
    config.base_model_name_or_path = None
    peft_model.get_base_model().name_or_path = ""
    peft_model.save_pretrained(output_directory, save_embedding_layers=False)
    return output_directory


def select_training_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def prepare_mixed_precision(model: torch.nn.Module, device: torch.device) -> Callable[[], torch.autocast]:
    """Move `model` to `device`, and return a factory for its autocast context: bfloat16 if the hardware has it."""
    if device.type == "cuda":
        use_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        use_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    for layer in model.to(device).modules():
        if use_bfloat16 and isinstance(layer, torch.nn.Linear) and not layer.weight.requires_grad:
            layer.to(torch.bfloat16)  # otherwise autocast converts the frozen weights at every step
        if isinstance(layer, LoraLayer):
            layer.cast_input_dtype_enabled = not use_bfloat16  # PEFT's cast to fp32, which autocast would undo
    return lambda: torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16)


class TrainingLoop:
    """Run `step_count` steps of AdamW, resuming from a checkpoint in `work_directory` if there is one.

    `learning_rates` has the peak rate of each of `parameters`. The caller updates `running_losses` in place, and they
    are saved with each checkpoint, as are `buffers`, the tensors that training changes without a gradient.
    """

    def __init__(
        self,
        parameters: Mapping[str, Any],
        learning_rates: Sequence[float],
        step_count: int,
        running_losses: NDArray[np.float64],
        work_directory: Path,
        buffers: Mapping[str, Any] | None = None,
    ) -> None:
        self.step = 0
        self.step_count = step_count
        self.running_losses = running_losses
        self._parameters = parameters
        self._saved_tensors = {**parameters, **(buffers or {})}
        parameters_by_rate = defaultdict(list)  # the optimiser updates a whole group with a few kernels
        for parameter, learning_rate in zip(parameters.values(), learning_rates, strict=True):
            parameters_by_rate[learning_rate].append(parameter)
        self._learning_rates = list(parameters_by_rate)
        parameter_groups = [{"params": group} for group in parameters_by_rate.values()]
        self._optimizer = torch.optim.AdamW(parameter_groups, weight_decay=0.05, betas=(0.9, 0.98))
        self._checkpoint_path = work_directory / "checkpoint.pt"
        if self._checkpoint_path.exists():
            self._load_checkpoint()

    def iterate_steps(self, track_progress: ProgressTracker, format_losses: Callable[[], str]) -> Iterator[int]:
        """Yield the index of each remaining step, saving a checkpoint periodically and after the last step."""
        last_checkpoint_time = time.monotonic()
        for step in track_progress(range(self.step, self.step_count), "Training"):
            self.step = step
            yield step
            if time.monotonic() - last_checkpoint_time > _CHECKPOINT_INTERVAL_S or step + 1 == self.step_count:
                self._save_checkpoint()
                last_checkpoint_time = time.monotonic()
                log.info("Checkpoint at step %d. Running loss: %s", step + 1, format_losses())

    def update_parameters(self, loss: torch.Tensor) -> None:
        self._optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self._parameters.values(), _MAX_GRADIENT_NORM, error_if_nonfinite=True)
        warm_up_factor = (self.step + 1) / (_WARM_UP_FRACTION * self.step_count)
        decay_factor = (self.step_count - self.step) / (_DECAY_FRACTION * self.step_count)
        for group, learning_rate in zip(self._optimizer.param_groups, self._learning_rates, strict=True):
            group["lr"] = learning_rate * min(warm_up_factor, 1, decay_factor)
        self._optimizer.step()

    def _load_checkpoint(self) -> None:
        checkpoint = torch.load(self._checkpoint_path, map_location="cpu", weights_only=True)
        for name, tensor in self._saved_tensors.items():
            tensor.data.copy_(checkpoint["weights"][name])
        self._optimizer.load_state_dict(checkpoint["optimizer"])
        self.step = checkpoint["step"]
        self.running_losses = np.array(checkpoint["losses"])

    def _save_checkpoint(self) -> None:
        checkpoint = {
            "step": self.step + 1,
            "losses": self.running_losses.tolist(),
            "weights": {name: tensor.detach() for name, tensor in self._saved_tensors.items()},
            "optimizer": self._optimizer.state_dict(),
        }
        temporary_path = self._checkpoint_path.with_suffix(".part")
        with write_atomically(self._checkpoint_path, temporary_path=temporary_path, durable=False):
            torch.save(checkpoint, temporary_path)
