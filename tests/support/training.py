"""Helpers for the tests of LoRA training."""

from safetensors.torch import load_file


class StepRecorder:
    """A progress tracker that records training steps, and raises KeyboardInterrupt once, before `interrupted_step`."""

    def __init__(self, interrupted_step):
        self.steps = []
        self._interrupted_step = interrupted_step

    def __call__(self, items, description):
        for item in items:
            if description == "Training":
                if item == self._interrupted_step:
                    self._interrupted_step = None
                    raise KeyboardInterrupt
                self.steps.append(item)
            yield item


def load_adapter_tensors(model_directory):
    return load_file(model_directory / "adapter" / "adapter_model.safetensors")


def compute_max_difference(first_tensors, second_tensors):
    return max((first_tensors[key] - second_tensors[key]).abs().max() for key in first_tensors)
