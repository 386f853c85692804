"""MID-M's corruption of findings, used in training and evaluation."""

import re

import numpy as np
from tokenizers import Tokenizer


def mask_subwords(text: str, rate: float, tokenizer: Tokenizer, rng: np.random.Generator) -> str:
    """Mask each subword of `text` with probability `rate`. A run of masked subwords becomes one `_`."""
    characters = list(text)
    for start, end in tokenizer.encode(text, add_special_tokens=False).offsets:
        if rng.random() < rate:
            characters[start:end] = [character if character.isspace() else "_" for character in text[start:end]]
    return re.sub(r"_(?:\s*_)*", "_", "".join(characters))
