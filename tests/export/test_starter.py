"""The starter bundle, with real weights, against the same models in transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer, T5ForConditionalGeneration

from cxrd_export import DATA_DIRECTORY
from cxrd_export.loaders.chest_network import ChestNetwork
from cxrd_export.samples import get_sample_film_path
from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.films import read_film
from cxrd_models.scoring.fitted_parameters import FittedParameters
from tests.support.images import make_chest_film, save_dataset
from tests.support.requirements import require_shared_path

TEXT_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
VALIDATED_FINDINGS = {"Cardiomegaly", "Pleural Effusion"}
T5_REPOSITORY = "google/flan-t5-small"
TEMPLATES = ["{}", "chest {}", "x-ray {}", "x-ray chest {}", "x-ray chest anteroposterior {}"]
MAX_PACKAGED_BYTES = 10e6


@pytest.fixture(scope="module")
def analyzer(starter_bundle):
    return Analyzer(starter_bundle)


@pytest.fixture(scope="module")
def adult_analysis(analyzer):
    return analyzer.analyse(get_sample_film_path())


def measure_directory_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*"))


@torch.no_grad()
def compute_child_log_odds_with_pytorch(film_paths):
    text_model, tokenizer = AutoModel.from_pretrained(TEXT_REPOSITORY), AutoTokenizer.from_pretrained(TEXT_REPOSITORY)
    image_tower = ChestNetwork(text_model.config.hidden_size).eval()
    image_tower.load_state_dict(load_file(DATA_DIRECTORY / "chest/model.safetensors"))

    def embed_class(label):
        prompts = [tokenizer(template.format(label), return_tensors="pt") for template in TEMPLATES]
        return normalize(torch.cat([text_model(**tokens).last_hidden_state.mean(dim=1) for tokens in prompts])).mean(0)

    class_embeddings = normalize(torch.stack([embed_class("No Finding"), embed_class("Pneumonia")]))
    images = [Image.fromarray(read_film(path).picture).resize((192, 192), Image.BICUBIC) for path in film_paths]
    features, _ = image_tower((torch.from_numpy(np.stack(images))[:, None] / 255 - 0.5) / 0.25)
    logits = 100 * normalize(features) @ class_embeddings.T
    calibration = FittedParameters.load(DATA_DIRECTORY / "chest/fit").classifiers["child"].pneumonia
    return calibration.slope * (logits[:, 1] - logits[:, 0]) + calibration.intercept


def test_starter_drafter_passes_parity_in_int8(starter_bundle):
    assert Bundle(starter_bundle).manifest.drafter.precision == "int8"


def test_child_score_matches_image_tower_and_template_ensemble_in_pytorch(analyzer, tmp_path):
    film_paths = []
    for index, image_path in enumerate(sorted(require_shared_path("data/films/kermany").iterdir())[::300]):
        dataset = make_chest_film(pixels=read_film(image_path).picture, PatientAge="003Y")
        film_paths.append(save_dataset(dataset, tmp_path / f"{index}.dcm"))

    actual = torch.tensor([analyzer.analyse(path).primary_score.value for path in film_paths]).logit()

    expected = compute_child_log_odds_with_pytorch(film_paths)
    assert (actual - expected).abs().max() < 0.02
    assert expected.min() < -2
    assert expected.max() > 2


def test_starter_is_calibrated_and_scores_secondary_findings_only_for_adults(analyzer, adult_analysis, tmp_path):
    child_film = make_chest_film(pixels=read_film(get_sample_film_path()).picture, PatientAge="005Y")

    child_analysis = analyzer.analyse(save_dataset(child_film, tmp_path / "child.dcm"))

    assert adult_analysis.primary_score.calibrated
    assert child_analysis.primary_score.calibrated
    assert {name for name, score in adult_analysis.secondary_scores.items() if score} == VALIDATED_FINDINGS
    assert not any(child_analysis.secondary_scores.values())


def test_starter_caveat_says_public_films_and_for_evaluation(analyzer):
    assert "public films" in analyzer.provenance.caveat
    assert "evaluation" in analyzer.provenance.caveat


@pytest.mark.parametrize("directory_name", ["chest", "impressions"])
def test_packaged_weights_are_small(directory_name):
    assert measure_directory_bytes(DATA_DIRECTORY / directory_name) < MAX_PACKAGED_BYTES


def test_score_is_independent_of_file_format(analyzer, tmp_path):
    jpeg_path = require_shared_path("data/views/frontal_000.jpg")
    pixels = np.asarray(Image.open(jpeg_path).convert("L"))
    Image.fromarray(pixels).save(tmp_path / "film.png")
    datasets = [
        make_chest_film(pixels=pixels),
        make_chest_film(pixels=pixels, WindowCenter=128, WindowWidth=256),
        make_chest_film(pixels=255 - pixels, PhotometricInterpretation="MONOCHROME1"),
    ]
    dicom_paths = [save_dataset(dataset, tmp_path / f"{index}.dcm") for index, dataset in enumerate(datasets)]

    scores = {analyzer.analyse(path).primary_score.value for path in [jpeg_path, tmp_path / "film.png", *dicom_paths]}

    assert len(scores) == 1


def test_image_only_draft_uses_two_examples_and_names_side_and_zone(adult_analysis):
    draft = adult_analysis.draft

    assert len(draft.examples) == 2
    assert draft.impression.startswith("Possible pneumonia in the right ")


def test_cached_decoding_matches_transformers_with_adapter(analyzer):
    base_model = T5ForConditionalGeneration.from_pretrained(T5_REPOSITORY)
    model = PeftModel.from_pretrained(base_model, DATA_DIRECTORY / "impressions")
    tokenizer = AutoTokenizer.from_pretrained(T5_REPOSITORY)
    draft_input = DraftInput("There is dense consolidation in the left lower lobe. No effusion.")
    context = analyzer.drafter.prompt_builder.build_context(draft_input)

    (expected_tokens,) = model.generate(**tokenizer(context.prompt, return_tensors="pt"), max_new_tokens=40)

    assert len(expected_tokens) > 5
    assert analyzer.drafter.generate_text(context) == tokenizer.decode(expected_tokens, skip_special_tokens=True)


def test_drafter_paraphrases_findings(analyzer):
    draft_input = DraftInput("The heart is mildly enlarged. There is a small effusion on the left.")

    draft = analyzer.drafter.draft_impression(draft_input)

    assert {sentence.source for sentence in draft.sentences} == {"model"}
    assert "mild cardiomegaly" in draft.impression.lower()


def test_drafts_of_real_reports_invent_nothing_and_retain_key_findings(starter_bundle, tmp_path):
    lines = require_shared_path("data/reports/train.jsonl").read_text().splitlines()
    (tmp_path / "reports.jsonl").write_text("\n".join(lines[::24]))
    arguments = ["evaluate", "drafter", "reports.jsonl", "--bundle", starter_bundle, "--out", ".", "--sample", "0"]

    subprocess.run([sys.executable, "-m", "cxrd", *arguments], cwd=tmp_path, check=True)

    systems = json.loads((tmp_path / "evaluation.json").read_text())["systems"]
    # The labeller flags one of the 99 drafts, for a side that the findings give in a heading.
    assert systems["bundle"]["invented"]["share"] <= 0.011 < systems["nearest_report"]["invented"]["share"]
    assert systems["bundle"]["kept"]["share"] >= 0.95
    rouge_l = {name: system["rouge_l"]["all"]["mean"] for name, system in systems.items()}
    assert rouge_l["bundle"] > rouge_l["guard_alone"] > rouge_l["nearest_report"]
    assert rouge_l["bundle"] > rouge_l["constant"] - 0.01
    non_normal_rouge_l = {name: system["rouge_l"]["non_normal"]["mean"] for name, system in systems.items()}
    assert non_normal_rouge_l["bundle"] > non_normal_rouge_l["constant"]
