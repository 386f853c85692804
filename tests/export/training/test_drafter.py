"""LoRA training of a tiny drafter with random weights. test_starter.py tests a trained adapter on real weights."""

import json

import pytest
import torch
from numpy.random import default_rng
from transformers import T5Config, T5ForConditionalGeneration

from cxrd_export.export import export_bundle
from cxrd_export.training import loop
from cxrd_export.training.drafter import lora
from cxrd_export.training.drafter.adapt import adapt_with_lora
from cxrd_export.training.drafter.dataset import TrainingSample, build_training_samples
from cxrd_export.training.drafter.targets import build_target
from cxrd_models.bundle.manifest import PromptConfig
from cxrd_models.bundle.reader import Bundle
from cxrd_models.drafting.generator import Generator
from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.prompt_builder import PromptBuilder
from cxrd_models.errors import SetupError
from tests.support.drafting import make_site_reports
from tests.support.training import StepRecorder, compute_max_difference, load_adapter_tensors

REPORTS = make_site_reports(64)


@pytest.fixture(scope="module")
def trained_bundle(tiny_bundle, tmp_path_factory):
    return adapt_with_lora(REPORTS, Bundle(tiny_bundle), tmp_path_factory.mktemp("lora") / "trained", epochs=20)


@pytest.fixture(scope="module")
def prompt_builder(tiny_bundle):
    return PromptBuilder(tiny_bundle / "drafter", PromptConfig(prompt="compact"))


def test_training_raises_probability_of_site_impression(trained_bundle, tiny_bundle, prompt_builder):
    report = REPORTS[0]
    prompt = prompt_builder.with_config(shots=0).build_context(DraftInput(report.findings)).prompt
    tokens = prompt_builder.tokenizer.encode(report.impression).ids

    def compute_mean_probability(bundle_directory):
        generator = Generator(bundle_directory / "drafter", "cpu", start_token=0, end_token=1)
        return generator.compute_probabilities(prompt, tokens)[range(len(tokens)), tokens].mean()

    assert compute_mean_probability(trained_bundle.path) > 3 * compute_mean_probability(tiny_bundle)


def test_training_keeps_scorer_and_selects_compact_prompt(trained_bundle, tiny_bundle):
    assert trained_bundle.provenance.scorer == Bundle(tiny_bundle).provenance.scorer
    assert trained_bundle.manifest.drafter.method.prompt == "compact"


def test_training_leaves_no_work_directory_or_local_path(trained_bundle):
    adapter_config = json.loads((trained_bundle.path / "drafter/adapter/adapter_config.json").read_text())

    assert list(trained_bundle.path.parent.iterdir()) == [trained_bundle.path]
    assert not adapter_config["base_model_name_or_path"]


def test_adapter_config_lists_target_modules_in_reproducible_order(trained_bundle):
    config = json.loads((trained_bundle.path / "drafter/adapter/adapter_config.json").read_text())
    assert len(config["target_modules"]) > 3
    assert config["target_modules"] == sorted(config["target_modules"])


def test_trained_bundle_rebuilds_and_stays_private(trained_bundle, tmp_path):
    rebuilt_bundle = export_bundle(str(trained_bundle.path), tmp_path / "rebuilt")

    assert rebuilt_bundle.provenance.drafter == trained_bundle.provenance.drafter
    for bundle in (trained_bundle, rebuilt_bundle):
        assert bundle.manifest.private
        assert not any(path.stat().st_mode & 0o077 for path in [bundle.path, *bundle.path.rglob("*")])


def test_interrupted_training_resumes_to_same_adapter(trained_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_S", 0)
    recorder = StepRecorder(interrupted_step=3)

    with pytest.raises(KeyboardInterrupt):
        adapt_with_lora(REPORTS, trained_bundle, tmp_path / "resumed", 1, recorder)
    adapt_with_lora(REPORTS, trained_bundle, tmp_path / "resumed", 1, recorder)
    adapt_with_lora(REPORTS, trained_bundle, tmp_path / "uninterrupted", 1)

    assert recorder.steps == list(range(5))
    expected = load_adapter_tensors(tmp_path / "uninterrupted" / "drafter")
    assert compute_max_difference(expected, load_adapter_tensors(tmp_path / "resumed" / "drafter")) == 0
    initial_tensors = load_adapter_tensors(trained_bundle.path / "drafter")
    assert 0 < compute_max_difference(expected, initial_tensors) < 0.02  # training continued from the bundle's adapter


def test_training_targets_are_grounded_and_some_prompts_are_masked(prompt_builder):
    draft_input = DraftInput("Normal heart size. No pneumothorax. Mild blunting of the left costophrenic angle.")
    example = CorpusExample("1", "site", draft_input, "Left costophrenic blunting. Left effusion. Told Dr. Example.")

    samples = build_training_samples(prompt_builder, [example] * 40, default_rng(0))

    targets = {prompt_builder.tokenizer.decode(sample.target) for sample in samples}
    assert "Left costophrenic blunting." in targets
    assert not any("effusion" in target or "Example" in target for target in targets)
    masked_count = sum("_" in prompt_builder.tokenizer.decode(sample.prompt) for sample in samples)
    assert 0 < masked_count < 20


@pytest.mark.parametrize(
    ("impression", "expected"),
    [
        ("Small left effusion. No pneumothorax.", "Small left effusion. No pneumothorax."),
        ("1. Left effusion. 2. Pneumonia. 3. Cardiomegaly.", "1. Left effusion. 2. Cardiomegaly."),
        ("Large right effusion.", "Small effusion blunts the left costophrenic angle."),
        ("No acute cardiopulmonary abnormality. Told Dr. Example on 3/4/2020.", ""),
    ],
)
def test_target_keeps_summary_and_replaces_unsupported_sentences(prompt_builder, impression, expected):
    findings = "A small effusion blunts the left costophrenic angle. The heart is mildly enlarged. No pneumothorax."
    assert build_target(impression, prompt_builder.parse_input(DraftInput(findings)).findings) == expected


def test_micro_batches_do_not_change_loss(monkeypatch):
    config = T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model, device = T5ForConditionalGeneration(config).eval(), torch.device("cpu")
    batch = [TrainingSample(list(range(2, 12 - index)), list(range(20, 21 + index))) for index in range(6)]

    loss = lora.compute_loss(model, batch, device).item()

    monkeypatch.setattr(lora, "_CPU_MICRO_BATCH_SIZE", len(batch))
    assert lora.compute_loss(model, batch, device).item() == pytest.approx(loss, rel=1e-5)


def test_report_that_cannot_be_drafted_gives_no_sample(prompt_builder):
    examples = [
        CorpusExample(text, "site", DraftInput(text), "Normal.") for text in ("See impression.", "Kein Erguss.")
    ]

    assert build_training_samples(prompt_builder, examples, default_rng(0)) == []


def test_training_rejects_too_few_reports(tiny_bundle, tmp_path):
    with pytest.raises(SetupError, match="at least 50 reports, and there are 10"):
        adapt_with_lora(REPORTS[:10], Bundle(tiny_bundle), tmp_path / "trained", 1)

    assert not any(tmp_path.iterdir())
