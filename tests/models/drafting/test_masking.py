import numpy as np
import pytest

from cxrd_models.drafting.masking import mask_subwords


def test_mask_subwords_masks_requested_fraction(tiny_drafter):
    text, tokenizer = "abcdefghij" * 200, tiny_drafter.prompt_builder.tokenizer

    unmasked = mask_subwords(text, 0, tokenizer, np.random.default_rng(0))
    masked = mask_subwords(text, 0.3, tokenizer, np.random.default_rng(0))

    assert unmasked == text
    assert len(masked.replace("_", "")) == pytest.approx(0.7 * len(text), rel=0.05)
    assert "__" not in masked
