"""Measure a draft's faithfulness to its findings: what it invents, contradicts and retains."""

from collections.abc import Collection, Iterator

from cxrd_models.labelling.mentions import LabelledText, Mention
from cxrd_models.labelling.rules import LABEL_RULES

# The findings that a draft must retain. Each has the labeller's `findings` that state it, and optional `causes`.
KEY_FINDINGS = LABEL_RULES["key"]


def list_inventions(draft: LabelledText, findings: LabelledText) -> list[str]:
    """Describe each finding, side and size that `draft` has and `findings` lack."""
    return list(dict.fromkeys(_iter_inventions(draft, findings)))


def list_contradictions(draft: LabelledText, findings: LabelledText) -> list[str]:
    """Describe each finding that `draft` denies though `findings` report it, or asserts though they are uncertain."""
    contradictions = []
    for claim in draft.mentions:
        sources = _find_sources(claim, findings)
        if claim.status == "present" and sources and all(source.status == "uncertain" for source in sources):
            contradictions.append(f"certain of {claim.finding}")
        if claim.status == "absent" and _is_false_negation(claim, findings):
            contradictions.append(f"denies {claim.finding}")
    return list(dict.fromkeys(contradictions))


def check_retention(draft: LabelledText, findings: LabelledText) -> dict[str, bool]:
    """Map each key finding that `findings` assert to whether `draft` has it."""
    is_retained = {}
    for name, rule in KEY_FINDINGS.items():
        passage_indices = {
            mention.passage_index
            for mention in findings.mentions
            if mention.status == "present" and mention.finding in rule["findings"]
        }
        if passage_indices:
            related_findings = {
                mention.finding for mention in findings.affirmed_mentions if mention.passage_index in passage_indices
            }
            is_retained[name] = _has_key_finding(draft, name, related_findings)
    return is_retained


def check_mesh_retention(draft: LabelledText, mesh_findings: Collection[str]) -> dict[str, bool]:
    """Map each key finding among `mesh_findings`, which people coded, to whether `draft` has it."""
    return {
        name: _has_key_finding(draft, name, mesh_findings)
        for name, rule in KEY_FINDINGS.items()
        if any(finding in mesh_findings for finding in rule["findings"])
    }


def extract_key_sentences(findings: LabelledText) -> str:
    """Return the sentences of `findings` that affirm a key finding."""
    key_findings = {finding for rule in KEY_FINDINGS.values() for finding in rule["findings"]}
    sentences = (mention.sentence for mention in findings.affirmed_mentions if mention.finding in key_findings)
    return " ".join(dict.fromkeys(sentences))


def _has_key_finding(draft: LabelledText, name: str, related_findings: Collection[str]) -> bool:
    """Return whether `draft` affirms the key finding `name`, or a cause of it that is among `related_findings`."""
    rule = KEY_FINDINGS[name]
    causes = [cause for cause in rule.get("causes", ()) if cause in related_findings]
    return not draft.affirmed_findings.isdisjoint([*rule["findings"], *causes])


def _find_sources(claim: Mention, findings: LabelledText) -> list[Mention]:
    """Return the affirmed mentions in `findings` of the claim's finding, or of one that implies it."""
    return [
        mention
        for mention in findings.affirmed_mentions
        if claim.finding in (mention.finding, *LABEL_RULES["findings"][mention.finding].get("implies", ()))
    ]


def _is_false_negation(claim: Mention, findings: LabelledText) -> bool:
    # A negation that is narrowed by more than a side ("no large effusion") is compatible with the finding.
    if any(qualifier.kind != "side" for qualifier in claim.qualifiers):
        return False
    sources = [
        mention
        for mention in findings.mentions
        if mention.finding == claim.finding and claim.qualifiers <= mention.possible_qualifiers
    ]
    is_negated_in_source = any(
        source.status == "absent" and source.qualifiers <= claim.qualifiers for source in sources
    )
    return not is_negated_in_source and any(source.status != "absent" for source in sources)


def _iter_inventions(draft: LabelledText, findings: LabelledText) -> Iterator[str]:
    for claim in draft.affirmed_mentions:
        sources = _find_sources(claim, findings)
        if not sources:
            yield claim.finding
            continue
        sides = {qualifier for qualifier in claim.qualifiers if qualifier.kind == "side"}
        # A size is supported only on its own side: of a small left and a large right effusion, the left is not large.
        same_side_sources = [source for source in sources if sides & source.possible_qualifiers] or sources
        for kind, candidates in (("side", sources), ("size", same_side_sources)):
            for qualifier in sorted(qualifier for qualifier in claim.qualifiers if qualifier.kind == kind):
                if not any(qualifier in source.possible_qualifiers for source in candidates):
                    yield f"{kind} of {claim.finding}: {qualifier.value}"
    # A measurement is checked even if the labeller does not know what was measured.
    attached_qualifiers = {qualifier for claim in draft.mentions for qualifier in claim.qualifiers}
    for qualifier in sorted(draft.qualifiers - attached_qualifiers - findings.qualifiers):
        if qualifier.value.endswith(" mm"):
            yield f"size: {qualifier.value}"
