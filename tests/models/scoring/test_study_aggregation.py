from cxrd_models.results import Analysis, Draft, ModelIdentity, Provenance, Score, Sentence
from cxrd_models.scoring.study_aggregation import combine_analyses, get_severity_key

MODEL = ModelIdentity("model", "manufacturer", "0" * 64)


def make_analysis(pneumonia, edema, threshold=0.5):
    scores = {"Pneumonia": Score(pneumonia, threshold, True), "Edema": Score(edema, 0.5, True), "Fracture": None}
    sentences = tuple(
        Sentence(f"{finding}.", "rule", (finding,)) for finding, score in scores.items() if score and score.present
    )
    draft = Draft(" ".join(sentence.text for sentence in sentences), sentences)
    return Analysis(scores, draft, Provenance("1" * 64, "recipe", MODEL, MODEL))


def test_severity_key_ranks_positive_above_higher_negative_score():
    positive, negative = make_analysis(0.3, 0, threshold=0.2), make_analysis(0.4, 0)
    assert max([negative, positive], key=get_severity_key) is positive


def test_combine_analyses_adds_finding_positive_only_on_other_film():
    deciding, other = make_analysis(0.9, edema=0.1), make_analysis(0.6, edema=0.8)
    combined = combine_analyses(deciding, [other])
    assert combined.scores == {"Pneumonia": deciding.primary_score, "Edema": other.scores["Edema"], "Fracture": None}
    assert combined.draft.impression == "Pneumonia. On another film of the study: Edema."
    assert combined.findings_from_other_films == ("Edema",)


def test_combine_analyses_keeps_deciding_result_when_it_has_finding():
    deciding = make_analysis(0.9, edema=0.6)
    assert combine_analyses(deciding, [make_analysis(0.6, edema=0.8)]) == deciding
