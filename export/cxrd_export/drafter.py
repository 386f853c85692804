"""Export a T5 model: two graphs, a tokenizer, and the corpus, lexicon and templates that its prompts are built from."""

import logging
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cxrd_export import DATA_DIRECTORY
from cxrd_export.adapters import merge_adapter
from cxrd_export.download import FetchedFiles, fetch_files
from cxrd_export.graphs.t5 import write_t5_graphs
from cxrd_export.loaders.pretrained import T5_FILES, load_t5
from cxrd_export.precision import ExportTarget, list_candidate_precisions, select_precision
from cxrd_export.recipe import DrafterRecipe
from cxrd_models.bundle.manifest import DrafterSettings, Parity, Precision
from cxrd_models.drafting.generator import Generator
from cxrd_models.drafting.grounding.lexicon import LEXICON_FILE, Lexicon
from cxrd_models.drafting.prompt_builder import TOKENIZER_FILE, PromptBuilder
from cxrd_models.drafting.retrieval import CORPUS_FILE, read_corpus, write_corpus
from cxrd_models.drafting.self_test import record_known_answer
from cxrd_models.drafting.templates import TEMPLATES_FILE
from cxrd_models.errors import ExportError
from cxrd_models.results import PRIMARY_FINDING

log = logging.getLogger(__name__)

# Limits on the total variation distance from PyTorch's next-token distribution, at the worst position. Within 0.1,
# the greedy token can change only where PyTorch's two highest probabilities were within 0.2 of each other.
_MAX_TOTAL_VARIATION = 0.1
_MAX_FP32_TOTAL_VARIATION = 1e-3


@dataclass(frozen=True)
class _ParitySample:
    prompt: str
    prompt_tokens: list[int]
    impression_tokens: list[int]


def fetch_drafter(recipe: DrafterRecipe) -> FetchedFiles:
    return fetch_files(recipe.source, T5_FILES, recipe.sha256)


@torch.no_grad()
def export_drafter(
    recipe: DrafterRecipe, weights_directory: Path, target: ExportTarget, output_directory: Path
) -> DrafterSettings:
    """Write a bundle's `drafter` directory, and return its settings for the manifest."""
    write_prompt_resources(recipe, weights_directory, output_directory)
    samples = _build_parity_samples(PromptBuilder(output_directory, recipe.method))
    model = load_t5(weights_directory)
    start_token, end_token = model.config.decoder_start_token_id, model.config.eos_token_id
    if recipe.adapter:
        merge_adapter(model, recipe.adapter, output_directory, lambda: _compute_probabilities(model, samples[0]))

    def run_samples() -> list[NDArray[np.float32]]:
        return [_compute_probabilities(model, sample) for sample in samples]

    log.info("Exporting the drafter")
    expected_probabilities = run_samples()

    def measure_parity(precision: Precision) -> Parity:
        generator = Generator(
            output_directory, target.validation_device, start_token, end_token, recipe.method.prompt_tokens
        )
        distances = [
            abs(generator.compute_probabilities(sample.prompt, sample.impression_tokens) - expected).sum(axis=1) / 2
            for sample, expected in zip(samples, expected_probabilities, strict=True)
        ]
        is_exact = precision == "fp32" and generator.device == "cpu"
        return Parity(
            measure="total variation",
            value=float(np.concatenate(distances).max()),
            limit=_MAX_FP32_TOTAL_VARIATION if is_exact else _MAX_TOTAL_VARIATION,
            device=generator.device,
        )

    candidates = list_candidate_precisions(recipe, target.device, model, run_samples)
    write_graphs = partial(write_t5_graphs, model, output_directory, device=target.device)
    precision, parity = select_precision("drafter", output_directory, candidates, write_graphs, measure_parity)
    record_known_answer(output_directory, samples[0].prompt, samples[0].impression_tokens, expected_probabilities[0])
    return DrafterSettings(
        source=recipe.attribution,
        precision=precision,
        parity=parity,
        start_token=start_token,
        end_token=end_token,
        method=recipe.method,
    )


def write_prompt_resources(recipe: DrafterRecipe, weights_directory: Path, output_directory: Path) -> None:
    """Write the files that `PromptBuilder` reads: templates, lexicon, corpus and tokenizer."""
    shutil.copyfile(DATA_DIRECTORY / TEMPLATES_FILE, output_directory / TEMPLATES_FILE)
    shutil.copyfile(recipe.lexicon, output_directory / LEXICON_FILE)
    try:
        Lexicon(output_directory / LEXICON_FILE)
        write_corpus(output_directory, list(read_corpus(Path(recipe.corpus))))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ExportError(
            f"The recipe's `lexicon` or `corpus` does not have the format of a bundle's {LEXICON_FILE} or "
            f"{CORPUS_FILE}: {error!r}."
        ) from None
    tokenizer = Tokenizer.from_file(str(weights_directory / TOKENIZER_FILE))
    tokenizer.no_truncation()  # truncation would remove the end of the prompt, which is the query
    tokenizer.no_padding()
    tokenizer.save(str(output_directory / TOKENIZER_FILE), pretty=False)


def _build_parity_samples(prompt_builder: PromptBuilder) -> list[_ParitySample]:
    """Return four samples from the packaged corpus: with and without findings, each positive and negative."""
    example_by_category = {}
    for example in read_corpus(DATA_DIRECTORY / CORPUS_FILE):
        has_findings = bool(example.draft_input.findings)
        example_by_category[has_findings, example.draft_input.description_flags[PRIMARY_FINDING]] = example
    tokenizer = prompt_builder.tokenizer
    samples = []
    for category in sorted(example_by_category, reverse=True):
        example = example_by_category[category]
        prompt = prompt_builder.build_context(example.to_query()).prompt
        samples.append(_ParitySample(prompt, tokenizer.encode(prompt).ids, tokenizer.encode(example.impression).ids))
    return samples


def _compute_probabilities(model: Any, sample: _ParitySample) -> NDArray[np.float32]:
    """Return PyTorch's next-token distribution at each token of the sample's impression."""
    output = model(input_ids=torch.tensor([sample.prompt_tokens]), labels=torch.tensor([sample.impression_tokens]))
    logits: torch.Tensor = output.logits[0]
    return logits.softmax(dim=-1).numpy()
