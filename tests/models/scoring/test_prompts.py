import json

import numpy as np
import pytest

from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import SetupError
from cxrd_models.results import Population
from cxrd_models.scoring.encoders import TextEncoder
from cxrd_models.scoring.heads import apply_sigmoid, normalise_vectors
from cxrd_models.scoring.observations import OBSERVATIONS
from cxrd_models.scoring.prompts import PromptHeads, write_prompts

LOGIT_SCALE = 10
FILM_EMBEDDINGS = normalise_vectors(np.random.default_rng(0).normal(size=(30, 64)))
TEMPLATE_PREFIXES = ["", "chest ", "x-ray ", "x-ray chest ", "x-ray chest anteroposterior "]


@pytest.fixture(scope="module")
def scorer_directory(tiny_bundle):
    return tiny_bundle / "scorer"


@pytest.fixture(scope="module")
def reports(scorer_directory):
    return [json.loads(line) for line in (scorer_directory / "report_prompts.jsonl").read_text().splitlines()]


def test_shipped_reports_are_model_written_with_ten_per_class(reports):
    assert [report["pneumonia"] for report in reports] == [0] * 10 + [1] * 10
    assert {report["origin"] for report in reports} == {"model-written"}


def test_prompt_heads_match_twelve_prompt_types_of_paper(scorer_directory, reports):
    embed_texts = TextEncoder(scorer_directory).embed_texts
    negative_templates = [prefix + "No Finding" for prefix in TEMPLATE_PREFIXES]
    positive_templates = [prefix + "Pneumonia" for prefix in TEMPLATE_PREFIXES]
    texts_by_section = {
        "findings": [report["findings"] for report in reports],
        "impression": [report["impression"] for report in reports],
        "findings+impression": [f"{report['findings']} {report['impression']}" for report in reports],
        "report": [report["report"] for report in reports],
    }
    negative_reports = [text for texts in texts_by_section.values() for text in texts[:10]]
    positive_reports = [text for texts in texts_by_section.values() for text in texts[10:]]

    def compute_ensemble_scores(negative_texts, positive_texts):
        class_means = [embed_texts(texts).mean(axis=0) for texts in (negative_texts, positive_texts)]
        negative, positive = (np.exp(LOGIT_SCALE * FILM_EMBEDDINGS @ normalise_vectors(mean)) for mean in class_means)
        return positive / (negative + positive)

    def compute_knn_scores(texts):
        # Rounding keeps ties, since truncated texts can have equal embeddings.
        distances = np.linalg.norm(FILM_EMBEDDINGS[:, None] - embed_texts(texts), axis=2).round(6)
        is_positive_neighbour = distances.argsort(axis=1, kind="stable")[:, :5] >= 10
        return is_positive_neighbour.mean(axis=1).clip(0.02, 0.98)

    expected_scores = {
        **{
            f"template {index + 1}": compute_ensemble_scores([negative_templates[index]], [positive_templates[index]])
            for index in range(5)
        },
        **{section: compute_knn_scores(texts) for section, texts in texts_by_section.items()},
        "templates": compute_ensemble_scores(negative_templates, positive_templates),
        "reports": compute_ensemble_scores(negative_reports, positive_reports),
        "combined": compute_ensemble_scores(
            negative_templates + negative_reports, positive_templates + positive_reports
        ),
    }
    heads = PromptHeads(scorer_directory, LOGIT_SCALE).by_prompt_type
    assert list(heads) == list(expected_scores)
    for prompt_type, expected in expected_scores.items():
        actual = apply_sigmoid(heads[prompt_type].compute_logits(FILM_EMBEDDINGS))
        assert actual == pytest.approx(expected, abs=1e-4), prompt_type


def test_zero_shot_head_uses_report_prompts_only_for_adults(scorer_directory):
    heads = PromptHeads(scorer_directory, LOGIT_SCALE)
    assert heads.get_zero_shot_head(Population.ADULT) is heads.by_prompt_type["combined"]
    assert heads.get_zero_shot_head(Population.CHILD) is heads.by_prompt_type["templates"]


def test_every_observation_has_head(scorer_directory):
    heads = PromptHeads(scorer_directory, LOGIT_SCALE)
    assert len({"Pneumonia", *heads.by_observation}) == len(OBSERVATIONS) == 14


def test_write_prompts_rejects_too_few_reports(bundle_copy, tmp_path):
    table_path = tmp_path / "reports.csv"
    table_path.write_text("pneumonia,findings,impression\n" + "0,Clear.,Normal.\n" * 9 + "1,Opacity.,Yes.")
    with pytest.raises(SetupError, match="1 reports with pneumonia and 9 without"):
        write_prompts(bundle_copy / "scorer", Bundle(bundle_copy).manifest.scorer.templates, table_path)
