"""Ground a draft that has no findings in the image scores."""

import re
from collections.abc import Mapping, Sequence

from cxrd_models.drafting.templates import TextTemplates
from cxrd_models.results import PRIMARY_FINDING, Draft, Region, Score, Sentence


def ground_in_scores(text: str, scores: Mapping[str, Score], templates: TextTemplates) -> Draft:
    """Return a draft that states the primary finding's decision and the other positive findings.

    A note lists what was assessed. A sentence of `text` is used only if it matches an allowlist pattern for that
    decision. A side, a size, another finding or "normal" matches none. A location comes only from a score's regions.
    """
    decision = templates.image.present if scores[PRIMARY_FINDING].present else templates.image.absent
    generated = re.split(r"(?<=\.)\s+", text.strip())
    # Every pattern states the same decision, so the first match is enough.
    accepted = next((sentence for sentence in generated if decision.is_allowed(sentence)), "")
    display_names = {finding: templates.observations[finding].name for finding in scores}

    def format_finding(finding: str) -> Sentence:
        name = display_names[finding] + _format_location(scores[finding].regions)
        return Sentence(templates.image.finding.format(name), "rule", (finding,))

    if scores[PRIMARY_FINDING].present and scores[PRIMARY_FINDING].regions:
        accepted, sentences = "", [format_finding(PRIMARY_FINDING)]
    elif accepted:
        sentences = [Sentence(accepted[0].upper() + accepted[1:], "model", (PRIMARY_FINDING,))]
    else:
        sentences = [Sentence(decision.default, "rule", (PRIMARY_FINDING,))]
    for finding, score in scores.items():
        if score.present and finding != PRIMARY_FINDING:
            sentences.append(format_finding(finding))
    scope = templates.image.scope.format(", ".join(display_names.values()))
    impression = " ".join(sentence.text for sentence in sentences)
    return Draft(impression, tuple(sentences), guard_changed=not accepted or generated != [accepted], notes=(scope,))


def _format_location(regions: Sequence[Region]) -> str:
    """Return a phrase such as " in the right lower zone" that names the zone of each of `regions`, or ""."""
    zones = list(dict.fromkeys(f"{region.side or ''} {region.zone}".strip() for region in regions))
    if len(zones) < 2:
        return f" in the {zones[0]} zone" if zones else ""
    return f" in the {', '.join(zones[:-1])} and {zones[-1]} zones"
