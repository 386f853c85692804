"""The steps around generation: parse the findings, retrieve examples, fit the prompt to the budget, and ground text.

Drafting, training and evaluation all use these steps.
"""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from cxrd_models.bundle.manifest import PromptConfig
from cxrd_models.drafting.grounding.findings import ParsedFindings
from cxrd_models.drafting.grounding.image_guard import ground_in_scores
from cxrd_models.drafting.grounding.lexicon import LEXICON_FILE, Lexicon
from cxrd_models.drafting.grounding.text_guard import filter_supported_sentences, ground_in_findings
from cxrd_models.drafting.grounding.tokens import is_supported_language
from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.prompt import IMPORTANT_PREFIX, FewShotExample, build_prompt, spell_out_signs
from cxrd_models.drafting.reranking import Neighbour, compute_similarity, rank_neighbours
from cxrd_models.drafting.retrieval import Retriever
from cxrd_models.drafting.templates import TextTemplates
from cxrd_models.errors import FindingsDeclinedError
from cxrd_models.results import Draft, SentenceOrigin

TOKENIZER_FILE = "tokenizer.json"
MAX_SECTION_CHARACTERS = 10_000


def is_within_length_limit(*sections: str) -> bool:
    return all(len(section) <= MAX_SECTION_CHARACTERS for section in sections)


@dataclass(frozen=True)
class PromptContext:
    """The data needed to generate and ground one draft.

    `findings` is None for a draft from the image alone. `prompt` is empty if the findings are too long for the model.
    The drafts of `neighbours` compete with the generated text.
    """

    draft_input: DraftInput
    findings: ParsedFindings | None
    prompt: str = ""
    example_ids: tuple[str, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()


class PromptBuilder:
    """Build prompts and ground text with the data files in a bundle's drafter `directory`."""

    def __init__(self, directory: Path, config: PromptConfig) -> None:
        self.config = config
        self.lexicon = Lexicon(directory / LEXICON_FILE)
        self.templates = TextTemplates.load(directory)
        self.retriever = Retriever(directory)
        self.tokenizer = Tokenizer.from_file(str(directory / TOKENIZER_FILE))

    def with_config(self, **overrides: Any) -> "PromptBuilder":
        """Return a builder that shares this one's data, with `overrides` applied to its `config`."""
        builder = copy.copy(self)
        builder.config = PromptConfig.model_validate(self.config.model_dump() | overrides)
        return builder

    def parse_input(self, draft_input: DraftInput) -> PromptContext:
        """Return a context without a prompt, which is sufficient for `ground_text`.

        An input without findings needs a score for the primary finding. Raise FindingsDeclinedError if no draft could
        be checked against the findings.
        """
        text = draft_input.findings
        if not text and draft_input.scores:
            return PromptContext(draft_input, None)
        if not is_within_length_limit(text, draft_input.report_impression):
            raise FindingsDeclinedError(
                f"The findings are over {MAX_SECTION_CHARACTERS:,} characters. Give one study's alone."
            )
        if not is_supported_language(text):
            raise FindingsDeclinedError("The findings are not in English, so no draft could be checked.")
        findings = ParsedFindings(text, self.lexicon, draft_input.report_impression)
        if not findings.passages and not findings.optional_clauses:
            raise FindingsDeclinedError("The findings hold no legible statement to draft from.")
        return PromptContext(draft_input, findings)

    def build_context(self, draft_input: DraftInput) -> PromptContext:
        """Parse `draft_input`, retrieve examples and build the prompt. Raises as `parse_input` does."""
        context = self.parse_input(draft_input)
        findings, query = context.findings, draft_input
        is_compact = self.config.prompt == "compact"
        if is_compact and query.scores:  # This prompt describes only the findings that may be reported.
            decisions = {finding: float(score.present) for finding, score in query.scores.items()}
            query = replace(query, description=decisions)
        if findings is None:
            examples = [
                FewShotExample(example.id, example.draft_input, example.impression)
                for example in self.retriever.find_nearest(query, self.config.shots)
            ]
            return self._add_prompt(context, query, examples)
        query = replace(query, findings=findings.text)
        nearest = self.retriever.find_nearest(query, max(self.config.shots, self.config.candidates))
        neighbours = self._ground_examples(nearest, context)
        competitors = neighbours[: self.config.candidates]
        if findings.has_incidental:
            # Abnormal words dominate BM25, but the normal sentences identify the author, and so the wording.
            normal_text = " ".join(statement.text for statement in dict.fromkeys(findings.normal_statements))
            same_style = self.retriever.find_nearest(
                replace(query, findings=normal_text, description={}), self.config.candidates
            )
            competitors += self._ground_examples([example for example in same_style if example not in nearest], context)
        context = replace(context, neighbours=tuple(competitors))
        if is_compact:
            return self._add_prompt(context, query, _select_supported_examples(neighbours, findings))
        examples = [
            FewShotExample(neighbour.example.id, neighbour.example.draft_input, neighbour.example.impression)
            for neighbour in neighbours
        ]
        return self._add_prompt(context, query, examples)

    def ground_text(
        self, text: str, origin: SentenceOrigin, context: PromptContext, *, add_all_clear: bool = False
    ) -> Draft:
        """Ground `text` in the findings of `context` or, if it has none, in its scores."""
        if context.findings is None:
            return ground_in_scores(text, context.draft_input.scores, self.templates)
        return ground_in_findings(text, origin, context.findings, self.templates.findings, add_all_clear=add_all_clear)

    def _ground_examples(self, examples: list[CorpusExample], context: PromptContext) -> list[Neighbour]:
        return [
            Neighbour(
                example,
                compute_similarity(context.draft_input.findings, example.draft_input.findings),
                self.ground_text(example.impression, "example", context),
            )
            for example in examples
        ]

    def _add_prompt(self, context: PromptContext, query: DraftInput, examples: list[FewShotExample]) -> PromptContext:
        """Return `context` with a prompt that is within `config.prompt_tokens`.

        To meet the budget, examples are dropped. Findings that still exceed it get no prompt: the model would mostly
        copy them, which the guard does in far less time.
        """
        findings, examples = context.findings, examples[: self.config.shots]
        prefix = IMPORTANT_PREFIX if self.config.prompt == "compact" else ""

        def format_prompt(text: str) -> str:
            return spell_out_signs(
                build_prompt(self.config, self.templates.mid_m, replace(query, findings=text), examples)
            )

        def is_within_budget(text: str) -> bool:
            return len(self.tokenizer.encode(format_prompt(text))) <= self.config.prompt_tokens

        text = _format_findings(findings, prefix) if findings else ""
        while examples and not is_within_budget(text):
            examples.pop()
        if findings and not is_within_budget(text):
            return context
        return replace(context, prompt=format_prompt(text), example_ids=tuple(example.id for example in examples))


def _format_findings(findings: ParsedFindings, prefix: str) -> str:
    """Return the statements of `findings` as prose, with `prefix` before each that a draft must state."""
    required = {passage.statement for passage in findings.passages}
    return " ".join(
        f"{prefix if statement in required else ''}{statement.text}." for statement in findings.all_statements
    )


def _select_supported_examples(neighbours: list[Neighbour], findings: ParsedFindings) -> list[FewShotExample]:
    """Reduce each impression to the sentences that `findings` support, so the model sees no other patient's finding."""
    examples = []
    for neighbour in rank_neighbours(neighbours):
        example = neighbour.example
        if impression := filter_supported_sentences(example.impression, findings):
            examples.append(FewShotExample(example.id, example.draft_input, impression, neighbour.similarity))
    return examples
