import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.reranking import Neighbour, _compute_lcs_length, select_draft
from cxrd_models.results import Draft

GENERATED = "No acute cardiopulmonary abnormality."
RETRIEVED = "No active disease."


@pytest.mark.parametrize(("similarity", "expected"), [(0.9, RETRIEVED), (0.1, GENERATED)])
def test_select_draft_prefers_retrieved_impression_only_when_similar(similarity, expected):
    example = CorpusExample("1", "site", DraftInput("Lungs clear."), RETRIEVED)

    draft = select_draft([Draft(GENERATED)], [Neighbour(example, similarity, Draft(RETRIEVED))])

    assert draft.impression == expected


@given(st.lists(st.sampled_from("abc"), max_size=70), st.lists(st.sampled_from("abc"), max_size=70))
def test_lcs_length_matches_dynamic_programming(first, second):
    lengths = np.zeros((len(first) + 1, len(second) + 1), int)
    for row, column in np.ndindex(len(first), len(second)):
        if first[row] == second[column]:
            lengths[row + 1, column + 1] = lengths[row, column] + 1
        else:
            lengths[row + 1, column + 1] = max(lengths[row, column + 1], lengths[row + 1, column])

    assert _compute_lcs_length(first, second) == lengths[-1, -1]
