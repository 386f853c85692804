import pytest

from cxrd_models.bundle.reader import Bundle
from cxrd_models.drafting.drafter import Drafter


@pytest.fixture(scope="session")
def tiny_drafter(tiny_bundle):
    """The drafter of the tiny bundle: random weights, and a tokenizer with one token for each character."""
    return Drafter.load(Bundle(tiny_bundle))
