"""Run the systems that are compared: the bundle's drafter, its ablations, and simple baselines.

System names are keys of evaluation.json and drafts.jsonl.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from cxrd_models.drafting.drafter import Drafter
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.drafting.prompt_builder import PromptBuilder, PromptContext
from cxrd_models.errors import FindingsDeclinedError
from cxrd_models.evaluation.drafter.faithfulness import extract_key_sentences
from cxrd_models.evaluation.drafter.samples import Sample
from cxrd_models.results import Draft

BUNDLE_SYSTEM = "bundle"

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Declined:
    reason: str


# A string is text that has not been grounded.
SystemOutput = Draft | str | Declined


class _StubDrafter(Drafter):
    """A drafter that runs the daemon's steps, with `generate` in place of the model."""

    def __init__(self, prompt_builder: PromptBuilder, generate: Callable[[PromptContext], str]) -> None:
        self.prompt_builder = prompt_builder
        self._generate = generate

    def generate_text(self, context: PromptContext) -> str:
        return self._generate(context)


class Baselines:
    """Run each system on a sample. Where a method takes `findings`, they are the sample's own or a masked copy."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._builder = drafter.prompt_builder
        self._text_by_prompt: dict[str, str] = {}

    def run_all_systems(self, sample: Sample) -> dict[str, SystemOutput]:
        """Return the output of each system of the main comparison, by name."""
        findings, all_clear = sample.report.findings, self._builder.templates.findings.all_clear
        return {
            BUNDLE_SYSTEM: self.run_bundle(sample, findings),
            **self.run_model("model", sample, findings, {}),
            "retrieval_and_guard": _try_drafting(self._draft_without_model, sample, findings),
            "guard_alone": _try_drafting(self._ground_empty_text, sample, findings),
            "abnormal_sentences": extract_key_sentences(sample.labelled_findings) or all_clear,
            "nearest_report": _try_drafting(self._find_nearest_impression, sample, findings),
            "constant": all_clear,
            "radiologist": sample.report.impression,
        }

    def run_bundle(self, sample: Sample, findings: str) -> SystemOutput:
        """Return the draft that the daemon would make."""
        return _try_drafting(_StubDrafter(self._builder, self._generate_cached).draft_impression, sample, findings)

    def run_model(
        self, name: str, sample: Sample, findings: str, overrides: Mapping[str, Any]
    ) -> dict[str, SystemOutput]:
        """Return the model's text as `{name}_before_guard` and `{name}_after_guard`, with no retrieved competitor.

        `overrides` are applied to the bundle's prompt configuration.
        """
        builder = self._builder.with_config(candidates=0, **overrides)
        context = _try_drafting(builder.build_context, sample, findings)
        if isinstance(context, Declined):
            return {f"{name}_before_guard": context, f"{name}_after_guard": context}
        text = self._generate_cached(context)
        return {f"{name}_before_guard": text, f"{name}_after_guard": builder.ground_text(text, "model", context)}

    def list_variants(self, *, has_films: bool) -> dict[str, dict[str, Any]]:
        """Return, by name, the overrides for MID-M's Tables 4 and 6. Variants that would change nothing are omitted."""
        config = self._builder.config
        variants: dict[str, dict[str, Any]] = {"model": {}}
        if config.text:
            variants["without_text"] = {"text": False}
        if has_films and config.image:
            variants["without_image"] = {"image": False}
            if config.text:
                variants["without_text_and_image"] = {"text": False, "image": False}
        for shot_count in range(3):
            if shot_count != config.shots:
                variants[f"{shot_count}_shot"] = {"shots": shot_count}
        return variants

    def _ground_empty_text(self, draft_input: DraftInput) -> Draft:
        return self._builder.ground_text("", "model", self._builder.parse_input(draft_input))

    def _find_nearest_impression(self, draft_input: DraftInput) -> str:
        examples = self._builder.retriever.find_nearest(draft_input, 1)
        return examples[0].impression if examples else ""

    def _draft_without_model(self, draft_input: DraftInput) -> Draft:
        """Draft with the nearest report's impression in place of the model's text."""
        drafter = _StubDrafter(self._builder, lambda context: self._find_nearest_impression(context.draft_input))
        draft = drafter.draft_impression(draft_input)
        sentences = tuple(
            replace(sentence, source="example") if sentence.source == "model" else sentence
            for sentence in draft.sentences
        )
        return replace(draft, sentences=sentences)

    def _generate_cached(self, context: PromptContext) -> str:
        """Run the model once for each distinct prompt, because the systems share most of their prompts."""
        if context.prompt not in self._text_by_prompt:
            self._text_by_prompt[context.prompt] = self._drafter.generate_text(context)
        return self._text_by_prompt[context.prompt]


def _try_drafting(step: Callable[[DraftInput], _Result], sample: Sample, findings: str) -> _Result | Declined:
    try:
        draft_input = DraftInput.from_report(findings, sample.report.study_identifiers)
        if image_input := sample.image_input:
            draft_input = replace(draft_input, scores=image_input.scores, description=image_input.description)
        return step(draft_input)
    except FindingsDeclinedError as error:
        return Declined(str(error))
