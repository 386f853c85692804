import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrd_models.drafting.grounding.image_guard import ground_in_scores
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.drafting.retrieval import Retriever
from cxrd_models.results import PRIMARY_FINDING, Region, Score
from cxrd_models.scoring.observations import SECONDARY_FINDINGS
from tests.support.drafting import TEMPLATES

PRESENT_DEFAULT = TEMPLATES.image.present.default
ABSENT_DEFAULT = TEMPLATES.image.absent.default


def ground_text(text, is_present, secondary_scores=None):
    scores = {PRIMARY_FINDING: Score(float(is_present), threshold=0.5, calibrated=True)} | (secondary_scores or {})
    return ground_in_scores(text, scores, TEMPLATES)


@pytest.mark.parametrize("is_present", [True, False])
def test_image_guard_accepts_examples_retrieved_for_same_decision(tiny_bundle, is_present):
    query = DraftInput(description={PRIMARY_FINDING: float(is_present)})

    examples = Retriever(tiny_bundle / "drafter").find_nearest(query, 100)

    assert len(examples) >= 2
    assert not any(ground_text(example.impression, is_present).guard_changed for example in examples)
    assert all(ground_text(example.impression, not is_present).guard_changed for example in examples)


@pytest.mark.parametrize(
    ("generated", "is_present", "expected"),
    [
        ("Possible pneumonia. Left pleural effusion.", True, "Possible pneumonia."),
        ("Normal chest. no pneumonia detected.", False, "No pneumonia detected."),
        ("Possible pneumonia. Possible pneumonia.", True, "Possible pneumonia."),
        ("Possible right lower lobe pneumonia.", True, PRESENT_DEFAULT),
        ("Possible pneumonia, worse than before.", True, PRESENT_DEFAULT),
        ("No evidence of pneumonia.", True, PRESENT_DEFAULT),
        ("No evidence of pneumonia or effusion.", False, ABSENT_DEFAULT),
        ("Appearances suggest pneumonia.", False, ABSENT_DEFAULT),
        ("Appearances do not suggest", False, ABSENT_DEFAULT),
        ("", True, PRESENT_DEFAULT),
    ],
)
def test_image_guard_removes_sentences_that_score_does_not_support(generated, is_present, expected):
    draft = ground_text(generated, is_present)
    assert draft.impression == expected
    assert draft.guard_changed


UNSUPPORTED_WORDS = ["left", "effusion", "3 cm", "unchanged", "normal", "clear"]
WORDS = [*UNSUPPORTED_WORDS, "possible", "pneumonia", "pneumonia.", "no", "detected.", ".", "\n"]


@given(st.lists(st.sampled_from(WORDS)), st.booleans())
def test_image_guard_admits_no_side_size_comparison_or_other_finding(words, is_present):
    sentence = ground_text(" ".join(words), is_present).impression.lower()

    assert not any(word in sentence for word in UNSUPPORTED_WORDS)
    is_negated = bool({"no", "not"} & set(sentence.split()))
    assert is_negated != is_present


def test_image_guard_lists_assessed_findings_and_states_only_positive_ones():
    secondary_scores = {"Cardiomegaly": Score(0.1, 0.5, True), "Pleural Effusion": Score(0.9, 0.5, True)}

    draft = ground_text("No pneumonia detected. Pneumothorax.", False, secondary_scores)

    assert draft.impression == "No pneumonia detected. Possible pleural effusion."
    assert draft.notes == (
        "Drafted from the image alone. Assessed: pneumonia, cardiomegaly, pleural effusion. "
        "Other findings were not assessed and are not excluded.",
    )


@pytest.mark.parametrize(
    ("locations", "expected"),
    [
        ([("right", "lower"), ("right", "lower")], "right lower zone"),
        ([(None, "upper")], "upper zone"),
        ([("right", "lower"), ("left", "middle")], "right lower and left middle zones"),
    ],
)
def test_image_guard_states_location_only_from_regions(locations, expected):
    regions = tuple(Region((0, 0, 1, 1), side, zone) for side, zone in locations)
    scores = {PRIMARY_FINDING: Score(0.9, 0.5, True, regions)}

    draft = ground_in_scores("Possible pneumonia. Left apical pneumonia.", scores, TEMPLATES)

    assert draft.impression == f"Possible pneumonia in the {expected}."


def test_templates_define_every_finding():
    assert TEMPLATES.observations.keys() == {PRIMARY_FINDING, *SECONDARY_FINDINGS}
