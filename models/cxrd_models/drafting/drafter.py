"""Run the steps of MID-M for one study."""

import functools
from dataclasses import replace

from cxrd_models.bundle.reader import DRAFTER, Bundle
from cxrd_models.drafting import self_test
from cxrd_models.drafting.generator import Generator
from cxrd_models.drafting.grounding.discrepancies import list_disagreements, list_masking_notes
from cxrd_models.drafting.grounding.text_guard import accepts_drafted_text
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.drafting.prompt_builder import PromptBuilder, PromptContext
from cxrd_models.drafting.reranking import select_draft
from cxrd_models.results import Draft


class Drafter:
    def __init__(self, prompt_builder: PromptBuilder, generator: Generator) -> None:
        self.prompt_builder = prompt_builder
        self._generator = generator
        # Films with the same description have the same prompt, and normal findings recur word for word.
        self._generate_cached = functools.lru_cache(maxsize=256)(generator.generate_text)

    @classmethod
    def load(cls, bundle: Bundle) -> "Drafter":
        """Load the drafter of `bundle`, verify its file digests and run its self-test."""
        bundle.verify_files(DRAFTER)
        directory = bundle.path / DRAFTER
        prompt_builder = PromptBuilder(directory, bundle.manifest.drafter.method)
        return cls(prompt_builder, self_test.load_generator(directory, bundle.manifest))

    def draft_impression(self, draft_input: DraftInput) -> Draft:
        """Return a grounded draft. Raise FindingsDeclinedError if no draft could be checked against the findings."""
        builder = self.prompt_builder
        context = builder.build_context(draft_input)
        needs_model = context.findings is None or accepts_drafted_text(context.findings)
        text = self.generate_text(context) if needs_model else ""
        generated = [builder.ground_text(text, "model", context)]
        if context.neighbours:  # The site's style decides whether a draft ends with an all-clear.
            generated.append(builder.ground_text(text, "model", context, add_all_clear=True))
        draft = replace(select_draft(generated, context.neighbours), examples=context.example_ids)
        if context.findings is None:
            return draft
        return replace(
            draft,
            disagreements=list_disagreements(context.findings, draft_input.scores, builder.templates),
            notes=list_masking_notes(context.findings, builder.templates),
        )

    def generate_text(self, context: PromptContext) -> str:
        """Return the model's raw output for the prompt of `context`. It must be grounded before it is shown."""
        max_new_tokens = self.prompt_builder.config.max_new_tokens
        return self._generate_cached(context.prompt, max_new_tokens) if context.prompt else ""
