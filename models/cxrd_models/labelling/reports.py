"""Reduce the statements in a whole report to one label for each finding."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from cxrd_models.labelling.mentions import Qualifier, label_text
from cxrd_models.labelling.rules import CUE_RULES, LABEL_RULES, compile_patterns, get_cue_pattern
from cxrd_models.labelling.statements import StatementStatus, find_statements
from cxrd_models.labelling.versions import split_versions

LabelStatus = Literal["positive", "negative", "uncertain"]

_LABEL_BY_STATEMENT: Mapping[StatementStatus, LabelStatus] = {
    "present": "positive",
    "uncertain": "uncertain",
    "absent": "negative",
}
_PRECEDENCE: Sequence[LabelStatus] = ("positive", "uncertain", "negative")
_WEAKER_STATUS: Mapping[LabelStatus, LabelStatus] = {"positive": "uncertain", "uncertain": "negative"}
_FOREIGN_WORDS = frozenset(CUE_RULES["foreign_words"])
_MAX_COMPARED_CLAIMS = 50  # for one label in one section; bounds the pairwise comparison


@dataclass(frozen=True)
class MinedLabel:
    """`sentence` is the evidence, and is empty if the report does not mention the finding."""

    status: LabelStatus
    sentence: str = ""


class _LabelRule(NamedTuple):
    """An entry of `observations` or `critical` in labels.toml."""

    name: str
    is_sign: bool
    other_causes: re.Pattern[str]
    weak_terms: re.Pattern[str]
    normal_terms: re.Pattern[str]


class _Claim(NamedTuple):
    """What one statement means for one label."""

    status: LabelStatus
    sentence: str
    finding: str
    is_sign: bool


_ClaimsByLabel = dict[str, list[_Claim]]


def label_report(text: str) -> dict[str, MinedLabel]:
    """Return a label for each finding, by CheXpert name. There is none unless `text` describes a film in English."""
    return _label_table(text, "observations")


def find_critical_findings(text: str) -> dict[str, MinedLabel]:
    """Return the positive or uncertain findings in `text` that need urgent action, by display name."""
    labels = _label_table(text, "critical", default=MinedLabel("negative"))
    return {name: label for name, label in labels.items() if label.status != "negative"}


def _label_table(text: str, table: str, default: MinedLabel | None = None) -> dict[str, MinedLabel]:
    """Apply the rules of `table`. `default` is the label of an unmentioned finding; None derives it from `text`."""
    claims: _ClaimsByLabel = {}
    sentences: list[str] = []
    for findings, impression in split_versions(text):
        sentences += [*findings, *impression]
        version_claims = _collect_claims(findings, table)
        for name, conclusions in _collect_claims(impression, table).items():
            version_claims[name] = [*conclusions, *_weaken_denied(version_claims.get(name, ()), conclusions)]
        for name, corrections in version_claims.items():
            retained = (claim for claim in claims.get(name, ()) if not _is_covered(claim, corrections))
            claims[name] = _limit_claims([*corrections, *retained])
    body = "\n".join(sentences).lower()
    if not _FOREIGN_WORDS.isdisjoint(body.replace(".", " ").split()):
        return {}
    default = default or _get_default_label(sentences, body)
    if not (claims or default.sentence or get_cue_pattern("descriptions").search(body)):
        return {}
    return {name: _select_label(claims[name]) if name in claims else default for name in LABEL_RULES[table]}


def _get_default_label(sentences: Sequence[str], body: str) -> MinedLabel:
    """Return negative, or uncertain for a report such as "Tube advanced. Otherwise no change."."""
    if not get_cue_pattern("lung_descriptions").search(body):
        for sentence in sentences:
            if get_cue_pattern("deferrals").search(sentence.lower()):
                return MinedLabel("uncertain", sentence)
    return MinedLabel("negative")


def _select_label(claims: Sequence[_Claim]) -> MinedLabel:
    claim = min(claims, key=lambda claim: _PRECEDENCE.index(claim.status))
    return MinedLabel(claim.status, claim.sentence)


@cache
def _compile_rules(table: str) -> dict[str, list[_LabelRule]]:
    """Return the rules of `table` by the finding that they apply to."""
    rules_by_finding: dict[str, list[_LabelRule]] = {}
    for name, rule in LABEL_RULES[table].items():
        patterns = [compile_patterns(rule.get(key, ())) for key in ("other_causes", "weak_terms", "normal_terms")]
        for finding in (*rule["findings"], *rule.get("signs", ())):
            rules_by_finding.setdefault(finding, []).append(
                _LabelRule(name, finding not in rule["findings"], *patterns)
            )
    return rules_by_finding


def _collect_claims(sentences: Sequence[str], table: str) -> _ClaimsByLabel:
    rules_by_finding = _compile_rules(table)
    findings = tuple(rules_by_finding)
    claims: _ClaimsByLabel = {}
    for index, sentence in enumerate(sentences):
        if not (statements := find_statements(sentence, findings)):
            continue
        next_sentence = "".join(sentences[index + 1 : index + 2])
        is_denied = get_cue_pattern("pronoun_denials").match(next_sentence.lower())
        evidence = f"{sentence} {next_sentence}" if is_denied else sentence
        for finding, statement_status, term, _ in statements:
            if not (status := "negative" if is_denied else _LABEL_BY_STATEMENT.get(statement_status)):
                continue
            for rule in rules_by_finding[finding]:
                claim = _Claim(_apply_rule(rule, status, term, sentence), evidence, finding, rule.is_sign)
                claims.setdefault(rule.name, []).append(claim)
    return {name: _limit_claims(label_claims) for name, label_claims in claims.items()}


def _limit_claims(claims: list[_Claim]) -> list[_Claim]:
    return sorted(claims, key=lambda claim: _PRECEDENCE.index(claim.status))[:_MAX_COMPARED_CLAIMS]


def _apply_rule(rule: _LabelRule, status: LabelStatus, term: str, sentence: str) -> LabelStatus:
    if status == "negative" or rule.normal_terms.search(term):
        return "negative"
    is_weak = bool(rule.weak_terms.match(term))
    is_explained = rule.is_sign and status == "positive" and bool(rule.other_causes.search(sentence.lower()))
    if is_weak and is_explained:
        return "negative"
    return "uncertain" if is_weak or is_explained else status


def _weaken_denied(claims: Iterable[_Claim], conclusions: Sequence[_Claim]) -> Iterator[_Claim]:
    """Lower by one step each of the findings section's `claims` that the impression denies."""
    denials = [conclusion for conclusion in conclusions if conclusion.status == "negative"]
    for claim in claims:
        is_denied = claim.status != "negative" and _is_covered(claim, denials)
        yield claim._replace(status=_WEAKER_STATUS[claim.status]) if is_denied else claim


def _is_covered(claim: _Claim, later_claims: Iterable[_Claim]) -> bool:
    """Return whether one of `later_claims` is about all of `claim`. "No new effusion" is not about an old one."""
    for later in later_claims:
        if later.finding != claim.finding and (later.is_sign or not claim.is_sign):
            continue
        sides, limits = _get_qualifiers(claim)
        later_sides, later_limits = _get_qualifiers(later)
        if (not later_sides or sides <= later_sides) and (later.status != "negative" or later_limits <= limits):
            return True
    return False


def _get_qualifiers(claim: _Claim) -> tuple[set[Qualifier], set[Qualifier]]:
    """Return the sides of the claim's finding, and its other qualifiers."""
    mentions = label_text(claim.sentence).mentions
    qualifiers = {
        qualifier for mention in mentions if mention.finding == claim.finding for qualifier in mention.qualifiers
    }
    sides = {qualifier for qualifier in qualifiers if qualifier.kind == "side"}
    return sides, qualifiers - sides
