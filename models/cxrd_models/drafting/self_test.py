"""The drafter's self-test: wherever its graphs are loaded, they must reproduce what PyTorch computed at export."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cxrd_models.bundle.manifest import Manifest
from cxrd_models.drafting.generator import Generator
from cxrd_models.scoring.self_test import KNOWN_ANSWERS_FILE, check_tolerance

_MAX_PROBABILITY_DIFFERENCE = 0.15  # wider than the limit at export, because other processors round differently


def record_known_answer(
    directory: Path, prompt: str, answer: Sequence[int], probabilities: NDArray[np.float32]
) -> None:
    """Save the probability of each token of `answer`. `probabilities` has the distribution at each position."""
    token_probabilities = probabilities[np.arange(len(answer)), answer]
    np.savez(directory / KNOWN_ANSWERS_FILE, prompt=prompt, answer=answer, probabilities=token_probabilities)


def load_generator(directory: Path, manifest: Manifest) -> Generator:
    """Load and warm up the generator in `directory`. Raise BundleError if it fails the self-test."""
    settings = manifest.drafter
    generator = Generator(
        directory, manifest.device, settings.start_token, settings.end_token, settings.method.prompt_tokens
    )
    with np.load(directory / KNOWN_ANSWERS_FILE) as expected:
        answer = expected["answer"].tolist()
        probabilities = generator.compute_probabilities(str(expected["prompt"]), answer)
        differences = abs(probabilities[np.arange(len(answer)), answer] - expected["probabilities"])
        check_tolerance("drafter", differences.max(), _MAX_PROBABILITY_DIFFERENCE)
    generator.warm_up(settings.method.max_new_tokens)
    return generator
