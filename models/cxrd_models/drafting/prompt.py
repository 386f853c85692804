"""Format a prompt: MID-M's, or the compact one that an adapter is trained on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cxrd_models.bundle.manifest import PromptConfig
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.drafting.templates import MidMTemplates

# In the compact prompt, this precedes each sentence of the findings that a draft must state.
IMPORTANT_PREFIX = "* "

# T5's vocabulary lacks these.
_WORDS_BY_SIGN = {
    "<=": "less than or equal to",
    ">=": "greater than or equal to",
    "\N{LESS-THAN OR EQUAL TO}": "less than or equal to",
    "\N{GREATER-THAN OR EQUAL TO}": "greater than or equal to",
    "<": "less than",
    ">": "greater than",
    "\N{PLUS-MINUS SIGN}": "plus or minus",
    "+/-": "plus or minus",
    "~": "approximately",
    "\N{ALMOST EQUAL TO}": "approximately",
    "\N{MULTIPLICATION SIGN}": "x",
    "\N{UPWARDS ARROW}": "increased",
    "\N{DOWNWARDS ARROW}": "decreased",
    "{": "(",
    "}": ")",
}
_SIGN = re.compile("|".join(map(re.escape, _WORDS_BY_SIGN)))


@dataclass(frozen=True)
class FewShotExample:
    """`similarity`, from 0 to 1, compares the example's findings with the query's."""

    id: str
    draft_input: DraftInput
    impression: str
    similarity: float = 1


def spell_out_signs(text: str) -> str:
    """Replace the signs that T5's vocabulary lacks with words, and collapse white space."""
    return " ".join(_SIGN.sub(lambda sign: f" {_WORDS_BY_SIGN[sign[0]]} ", text).split())


def build_prompt(
    config: PromptConfig, templates: MidMTemplates, query: DraftInput, examples: Sequence[FewShotExample]
) -> str:
    if config.prompt == "compact":
        return _build_compact_prompt(config, query, examples)
    formatted_examples = [
        f"{_format_mid_m_input(config, templates, example.draft_input)} {example.impression}" for example in examples
    ]
    formatted_query = _format_mid_m_input(config, templates, query)
    return " ".join([templates.role, templates.task, *formatted_examples, formatted_query])


def _format_mid_m_input(config: PromptConfig, templates: MidMTemplates, draft_input: DraftInput) -> str:
    parts = []
    if config.image and draft_input.description:
        parts.append("Image description:")
        if config.description == "percentages":
            for name, probability in draft_input.description.items():
                parts.append(templates.percentage.format(name, 100 * probability))
        else:
            for name, is_present in draft_input.description_flags.items():
                parts.append((templates.present if is_present else templates.absent).format(name))
    if config.text and draft_input.findings:
        parts += ["Finding:", draft_input.findings]
    return " ".join([*parts, "Impression:"])


def _build_compact_prompt(config: PromptConfig, query: DraftInput, examples: Sequence[FewShotExample]) -> str:
    """Give only the similarity (0 to 9) and impression of each example, and only the observations that are present."""
    parts = [f"like {int(example.similarity * 9)}: {example.impression}" for example in examples]
    if config.image and query.description:
        present_names = [name.lower() for name, is_present in query.description_flags.items() if is_present]
        parts.append(f"image: {', '.join(present_names) or 'none'}.")
    if config.text and query.findings:
        parts.append(f"findings: {query.findings}")
    return " ".join([*parts, "impression:"])
