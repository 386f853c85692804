from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.results import Score


def test_from_scores_retains_assessed_findings_in_order():
    positive, negative = Score(0.9, 0.5, True), Score(0.1, 0.5, True)
    scores = {"Pneumonia": negative, "Edema": None, "Cardiomegaly": positive}

    draft_input = DraftInput.from_scores(scores, description={"Edema": 0.3})

    assert list(draft_input.scores.items()) == [("Pneumonia", negative), ("Cardiomegaly", positive)]
    assert draft_input.description == {"Edema": 0.3}
    assert draft_input.findings == ""
