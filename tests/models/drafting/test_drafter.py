import copy

import pytest

from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.retrieval import Retriever, write_corpus
from cxrd_models.errors import FindingsDeclinedError
from cxrd_models.results import Score
from tests.support.drafting import ALL_CLEAR, TEMPLATES


def copy_with_config(drafter, **overrides):
    configured = copy.copy(drafter)
    configured.prompt_builder = drafter.prompt_builder.with_config(**overrides)
    return configured


def test_draft_impression_states_every_finding_that_exceeds_the_prompt(tiny_drafter):
    sizes = range(3, 30)
    findings = " ".join(f"There is a {size} mm nodule in the left lung." for size in sizes)
    drafter = copy_with_config(tiny_drafter, prompt="compact", prompt_tokens=200, max_new_tokens=2)

    impression = drafter.draft_impression(DraftInput(findings)).impression

    assert all(f" {size} mm nodule" in f" {impression}" for size in sizes)


def test_signs_are_spelled_out_in_prompt_and_preserved_in_draft(tiny_drafter):
    draft_input = DraftInput("Nodule <5 mm. Effusion ≥2 cm ± atelectasis.")

    prompt = tiny_drafter.prompt_builder.build_context(draft_input).prompt
    draft = tiny_drafter.draft_impression(draft_input)

    assert "Nodule less than 5 mm. Effusion greater than or equal to 2 cm plus or minus" in prompt
    assert draft.impression == draft_input.findings


@pytest.mark.parametrize(
    ("findings", "report_impression", "expected"),
    [
        ("Heart normal. Lungs are clear.", "Large right pneumothorax.", "Large right pneumothorax."),
        ("Heart normal. Lungs are clear.", "No acute cardiopulmonary process.", ALL_CLEAR),
        ("There is a left effusion.", "1. Left effusion.\n2. Pneumothorax.", "Pneumothorax. Left effusion."),
        ("Left effusion.", "Right effusion.", "Right effusion. Left effusion."),
        ("The heart is mildly enlarged. Left effusion.", "Left effusion.", "Left effusion. Heart is mildly enlarged."),
        ("Left effusion.\nAddendum: No pneumothorax.", "Pneumothorax.", "Left effusion. No pneumothorax."),
    ],
)
def test_draft_states_what_report_impression_adds(tiny_drafter, findings, report_impression, expected):
    assert (
        tiny_drafter.draft_impression(DraftInput(findings, report_impression=report_impression)).impression == expected
    )


def test_draft_impression_ignores_impression_in_report(tiny_drafter):
    report = "INDICATION: Rule out pneumonia.\nFINDINGS: Heart normal. Lungs are clear.\nIMPRESSION: Left effusion."
    assert tiny_drafter.draft_impression(DraftInput.from_report(report)).impression == ALL_CLEAR


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "no findings"),
        ("IMPRESSION: Normal.", "no findings"),
        ("Findings: See impression.", "no legible statement"),
        ("...", "no legible statement"),
        ("The _ is _. _ effusion _", "no legible statement"),
        ("Kein Erguss.", "English"),
        ("No effusion. " * 800, "10,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_draft_impression_declines_findings_that_cannot_be_checked(tiny_drafter, text, reason):
    with pytest.raises(FindingsDeclinedError, match=reason):
        tiny_drafter.draft_impression(DraftInput.from_report(text))


def test_draft_impression_reports_conflicting_score_only_as_disagreement(tiny_drafter):
    findings = "Heart size is normal. There is a small left effusion."

    draft = tiny_drafter.draft_impression(DraftInput(findings, scores={"Pneumonia": Score(0.9, 0.5, True)}))

    assert draft.impression == "Small left effusion."
    assert draft.disagreements == (TEMPLATES.findings.only_image.format("pneumonia"),)


@pytest.mark.parametrize("suffix", ["", f" {ALL_CLEAR}"])
def test_draft_impression_copies_all_clear_style_of_dissimilar_example(tiny_drafter, monkeypatch, suffix):
    drafter = copy_with_config(tiny_drafter, prompt="compact", candidates=8)
    example_input = DraftInput("Overinflated lungs, and nothing else. No effusion.")
    example = CorpusExample("1", "site", example_input, f"Emphysema.{suffix}")
    monkeypatch.setattr(drafter.prompt_builder.retriever, "find_nearest", lambda *_: [example])
    monkeypatch.setattr(drafter, "generate_text", lambda _: "Cardiomegaly.")

    draft = drafter.draft_impression(DraftInput("The heart is enlarged. The lungs are clear. No effusion."))

    assert draft.impression == f"Cardiomegaly.{suffix.replace('No', 'Otherwise no')}"


@pytest.mark.parametrize(("suffix", "call_count"), [("", 0), (" The heart is enlarged.", 1)])
def test_draft_impression_runs_model_only_if_it_can_change_draft(tiny_drafter, monkeypatch, suffix, call_count):
    findings = "A thin wire runs from the neck through the right atrium, and ends below the diaphragm near the liver."
    contexts = []
    monkeypatch.setattr(tiny_drafter, "generate_text", lambda context: contexts.append(context) or "")

    draft = tiny_drafter.draft_impression(DraftInput(findings + suffix))

    assert len(contexts) == call_count
    assert draft.impression.startswith("Thin wire runs")


def test_draft_impression_takes_all_clear_from_report_with_same_normal_sentences(tiny_drafter, monkeypatch, tmp_path):
    normal = "Lungs are clear. Normal heart size."
    incidental = "Mild degenerative spurring of the lumbar spine, with osteopenia and several flowing osteophytes."
    reports = [
        (normal, "No active disease."),
        (f"{incidental} Effusion.", "Effusion."),
    ]
    examples = [CorpusExample(text, "site", DraftInput(text), impression) for text, impression in reports]
    write_corpus(tmp_path, examples)
    drafter = copy_with_config(tiny_drafter, prompt="compact", candidates=1, shots=0)
    drafter.prompt_builder.retriever = Retriever(tmp_path)
    monkeypatch.setattr(drafter, "generate_text", lambda _: "")
    draft_input = DraftInput(f"{normal} {incidental}")

    assert drafter.prompt_builder.retriever.find_nearest(draft_input, 1)[0].impression == "Effusion."
    assert drafter.draft_impression(draft_input).impression == "No active disease."
