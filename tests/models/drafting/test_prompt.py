from cxrd_models.bundle.manifest import PromptConfig
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.drafting.prompt import FewShotExample, build_prompt
from tests.support.drafting import TEMPLATES

EXAMPLE = FewShotExample("1", DraftInput("Clear {lungs}.", {"Edema": 0.2, "Pneumonia": 0.0488}), "Normal.", 0.5)
QUERY = DraftInput("Opacity.", {"Pneumonia": 0.21})


def build_test_prompt(**config):
    return build_prompt(PromptConfig(**config), TEMPLATES.mid_m, QUERY, [EXAMPLE])


def test_mid_m_prompt_has_fields_in_order():
    assert build_test_prompt() == (
        f"You are an expert medical professional. {TEMPLATES.mid_m.task} Image description: It seems there is no Edema "
        "in the image. It seems there is no Pneumonia in the image. Finding: Clear {lungs}. Impression: Normal. "
        "Image description: It seems there is Pneumonia in the image. Finding: Opacity. Impression:"
    )


def test_mid_m_prompt_describes_image_with_percentages_when_configured():
    assert "There is Pneumonia in the image in 4.88 probability." in build_test_prompt(description="percentages")


def test_mid_m_prompt_omits_ablated_field_from_examples_and_query():
    without_image = build_test_prompt(image=False)
    without_both = build_test_prompt(text=False, image=False)

    assert without_image.endswith(". Finding: Clear {lungs}. Impression: Normal. Finding: Opacity. Impression:")
    assert "Finding:" not in build_test_prompt(text=False)
    assert without_both.endswith(f"{TEMPLATES.mid_m.task} Impression: Normal. Impression:")


def test_compact_prompt_has_similarity_impression_and_present_observations():
    assert build_test_prompt(prompt="compact") == "like 4: Normal. image: pneumonia. findings: Opacity. impression:"
