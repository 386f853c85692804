import pytest

from cxrd_models.drafting.inputs import DraftInput
from tests.support.drafting import TEMPLATES


@pytest.fixture
def builder(tiny_drafter):
    return tiny_drafter.prompt_builder


def test_compact_prompt_omits_findings_of_other_patients(builder):
    context = builder.with_config(prompt="compact", candidates=8).build_context(DraftInput("Small left effusion."))

    other_sides = ("right", "bilateral")
    assert any(side in neighbour.example.impression for neighbour in context.neighbours for side in other_sides)
    assert not any(side in context.prompt for side in other_sides)


@pytest.mark.parametrize(("prompt_tokens", "example_count"), [(4096, 2), (1536, 1), (600, 0)])
def test_build_context_drops_whole_examples_to_meet_budget(builder, prompt_tokens, example_count):
    draft_input = DraftInput("Heart size is normal. There is a small left effusion.")

    context = builder.with_config(prompt_tokens=prompt_tokens).build_context(draft_input)

    # Apart from the examples, the label occurs in the task and at the end of the query.
    other_label_count = TEMPLATES.mid_m.task.count("Impression:") + 1
    assert len(context.example_ids) == example_count
    assert context.prompt.count("Impression:") - other_label_count == example_count
    assert "small left effusion. Impression:" in context.prompt


def test_build_context_has_no_prompt_for_findings_that_exceed_budget(builder):
    findings = f"There is {', '.join(f'a {size} mm nodule' for size in range(1000, 1120))}."

    context = builder.with_config(prompt="compact", prompt_tokens=600).build_context(DraftInput(findings))

    assert context.prompt == ""
    assert "1119 mm nodule" in builder.ground_text("", "model", context).impression
