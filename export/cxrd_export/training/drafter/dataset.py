"""The drafter's training data: augmented prompts, with what the findings support of each impression as the target."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cxrd_export.training.drafter.targets import build_target
from cxrd_models.drafting.grounding.grammar import Category
from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.masking import mask_subwords
from cxrd_models.drafting.prompt import spell_out_signs
from cxrd_models.drafting.prompt_builder import PromptBuilder
from cxrd_models.drafting.reranking import compute_similarity
from cxrd_models.errors import FindingsDeclinedError

_MASKING_PROBABILITY = 0.1
_NO_DESCRIPTION_PROBABILITY = 0.5  # `cxrd draft` has no image, and so no description
_ZERO_SHOT_PROBABILITY = 0.15
_DISTRACTOR_PROBABILITY = 0.5
_MIN_TEMPLATE_SIMILARITY = 0.5  # a report this similar to one in the corpus follows the same template


@dataclass(frozen=True)
class TrainingSample:
    """Token IDs."""

    prompt: list[int]
    target: list[int]


def build_training_samples(
    prompt_builder: PromptBuilder, examples: Sequence[CorpusExample], rng: np.random.Generator
) -> list[TrainingSample]:
    """Return a randomly augmented sample for each example that can be drafted.

    The model is never trained on a finding, a name or a date that its prompt lacks.
    """
    tokenizer, config = prompt_builder.tokenizer, prompt_builder.config
    zero_shot_builder = prompt_builder.with_config(shots=0, candidates=0)
    distractors = _collect_distractors(prompt_builder, examples)
    samples = []
    for example in examples:
        draft_input = example.to_query()
        if draft_input.findings:
            draft_input = _augment_input(draft_input, prompt_builder, distractors, rng)
        builder = zero_shot_builder if rng.random() < _ZERO_SHOT_PROBABILITY else prompt_builder
        try:
            context = builder.build_context(draft_input)
        except FindingsDeclinedError:
            continue
        impression = example.impression
        if context.findings:
            impression = (
                build_target(impression, context.findings) or builder.ground_text("", "model", context).impression
            )
        prompt = tokenizer.encode(context.prompt).ids
        target = tokenizer.encode(spell_out_signs(impression)).ids
        if context.prompt and len(prompt) <= config.prompt_tokens:
            samples.append(TrainingSample(prompt, target[: config.max_new_tokens]))
    return samples


def _augment_input(
    draft_input: DraftInput, prompt_builder: PromptBuilder, distractors: list[str], rng: np.random.Generator
) -> DraftInput:
    """Randomly drop the description, insert distractor sentences, and mask subwords of the findings."""
    if rng.random() < _NO_DESCRIPTION_PROBABILITY:
        draft_input = replace(draft_input, description={})
    # A site's template identifies the author, and thus the impression's wording. Distractors would hide the template.
    if distractors and rng.random() < _DISTRACTOR_PROBABILITY and not _has_template(prompt_builder, draft_input):
        sentences = re.split(r"(?<=\.) (?=[A-Z])", draft_input.findings)
        for distractor in rng.choice(distractors, rng.integers(1, 4)):
            sentences.insert(rng.integers(len(sentences) + 1), distractor)
        draft_input = replace(draft_input, findings=" ".join(sentences))
    if rng.random() < _MASKING_PROBABILITY:
        masked_findings = mask_subwords(draft_input.findings, rng.uniform(0.1, 0.5), prompt_builder.tokenizer, rng)
        draft_input = replace(draft_input, findings=masked_findings)
    return draft_input


def _has_template(prompt_builder: PromptBuilder, draft_input: DraftInput) -> bool:
    return any(
        compute_similarity(draft_input.findings, neighbour.draft_input.findings) > _MIN_TEMPLATE_SIMILARITY
        for neighbour in prompt_builder.retriever.find_nearest(draft_input, 1)
    )


def _collect_distractors(prompt_builder: PromptBuilder, examples: Sequence[CorpusExample]) -> list[str]:
    """Return incidental sentences that their own report's impression omits. In other reports, they teach omission."""
    distractors = []
    for example in examples:
        try:
            context = prompt_builder.parse_input(example.to_query())
        except FindingsDeclinedError:
            continue
        findings = context.findings
        if not findings:
            continue
        draft = prompt_builder.ground_text(example.impression, "model", context)
        cited_texts = {text for sentence in draft.sentences for text in sentence.evidence}
        distractors += [
            f"{statement.text}."
            for statement in findings.statements
            if statement.text not in cited_texts and statement.has_only(Category.INCIDENTAL)
        ]
    return distractors
