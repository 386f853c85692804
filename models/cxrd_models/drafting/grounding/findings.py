"""Parse a radiologist's findings, and select the passages that every draft must state."""

from collections.abc import Iterator
from itertools import pairwise

from cxrd_models.drafting.grounding.addenda import apply_addenda
from cxrd_models.drafting.grounding.clauses import FINDING_CATEGORIES, Clause, Statement, is_dependent
from cxrd_models.drafting.grounding.grammar import GRAMMAR, Category, get_classes, list_affirmed_tokens
from cxrd_models.drafting.grounding.layout import split_statements
from cxrd_models.drafting.grounding.lexicon import Lexicon
from cxrd_models.drafting.grounding.mask_repair import repair_masked_words
from cxrd_models.drafting.grounding.passages import (
    build_passages,
    has_current_finding,
    has_procedure_reference,
    is_past,
    needs_previous_side,
)
from cxrd_models.drafting.grounding.report_impression import select_added_statements
from cxrd_models.drafting.grounding.run_on_sentences import require_reliable_punctuation, split_run_on_sentences
from cxrd_models.drafting.grounding.self_corrections import apply_self_corrections
from cxrd_models.drafting.grounding.tokens import collect_terms, has_class

_LUNG_TERMS = {"lung", "chest", "consolidation", "infiltrate", "opacity", "airspace disease", "airspace", "pneumonia"}
_HEART_TERMS = {"heart", "chest", "mediastinum", "cardiothymic", "cardiothoracic ratio", "cardiovascular"}


class ParsedFindings:
    """The statements of one study's findings that no correction supersedes, and what a draft must do with them.

    - `passages`: what a draft must state, most urgent first.
    - `optional_clauses`: the recognised clauses that a draft may state, with their statements.
    - `illegible_statements`: those that a mask may have negated. They are left out, and forbid an all-clear.
    - `is_recognised`: whether the grammar consumed every clause.
    - `covers_lungs`, `covers_heart`: whether the findings describe these well enough for an all-clear.
    - `has_finding`: whether a passage reports a finding, as opposed to a device or a negation.
    - `is_chronic`: whether every such finding is long-standing.

    What `report_impression` adds to `text` counts as findings.
    Raise FindingsDeclinedError if a correction cannot be applied with certainty.
    """

    def __init__(self, text: str, lexicon: Lexicon, report_impression: str = "") -> None:
        self.text = repair_masked_words(text)
        self.lexicon = lexicon
        statements = _parse_statements(self.text)
        if report_impression:
            # Parsed separately, so that no side heading spans both. It goes first, so that addenda supersede it.
            impression_statements = _parse_statements(repair_masked_words(report_impression))
            statements = [*select_added_statements(impression_statements, statements), *statements]
        self.all_statements = statements = apply_addenda(statements)
        self.is_masked = any(has_class(statement.tokens, "mask") for statement in statements)
        self.illegible_statements = [statement for statement in statements if _is_illegible(statement)]
        self.statements = [statement for statement in statements if statement not in self.illegible_statements]
        special_classes = _list_special_classes(statements)
        self._clauses = [
            (statement, Clause(self._get_category(statement, clause, special_classes), clause.tokens))
            for statement in self.statements
            for clause in statement.clauses
        ]
        categories = {clause.category for _, clause in self._clauses}
        self.is_recognised = Category.UNRECOGNISED not in categories and not self.illegible_statements
        self.has_finding = not categories.isdisjoint(FINDING_CATEGORIES)
        self.is_chronic = all(
            has_class(tokens, *get_classes("chronic")) and not has_class(tokens, "atelectasis", "opacity", "drain")
            for _, (category, tokens) in self._clauses
            if category in FINDING_CATEGORIES
        )
        self.has_incidental = not categories <= {
            Category.NORMAL,
            Category.TECHNICAL,
            Category.HISTORY,
            Category.ILLEGIBLE,
        }

        required = self._select_required()
        clauses_by_statement: dict[Statement, list[Clause]] = {}
        for statement, clause in filter(required.__contains__, self._clauses):
            clauses_by_statement.setdefault(statement, []).append(clause)
        self.passages = build_passages(clauses_by_statement, next(iter(self.statements), None))
        # A finding in an addendum may contradict any earlier statement that something is normal.
        first_addendum_number = max((statement.addendum_number for statement, _ in required), default=0)
        self.optional_clauses = [
            (statement, clause)
            for statement, clause in self._clauses
            if (statement, clause) not in required
            and statement.addendum_number >= first_addendum_number
            and clause.category in (Category.NORMAL, Category.INCIDENTAL, Category.DEVICE, Category.CONTEXT)
        ]
        self.normal_statements = [
            statement for statement, clause in self._clauses if clause.category is Category.NORMAL
        ]
        self.covers_lungs = self._is_normal_on_both_sides()
        self.covers_heart = any(_HEART_TERMS & collect_terms(clause.tokens) for _, clause in self._clauses)

    def _get_category(self, statement: Statement, clause: Clause, special_classes: list[str]) -> Category:
        """Return the category of `clause`. It is a finding if it affirms a site's phrase or a special class."""
        category, tokens = clause
        is_denial = category is Category.NORMAL and has_class(tokens, "no", "not", "none", "absent")
        if is_denial or category in (Category.UNRECOGNISED, Category.HISTORY):
            return category
        entries = list(self.lexicon.find_entries(statement.text, tokens))
        if any(entry.is_acute for entry in entries):
            return Category.UNRECOGNISED
        is_special = category is not Category.NORMAL and has_class(tokens, *special_classes)
        return Category.MINOR if entries or is_special else category

    def _is_normal_on_both_sides(self) -> bool:
        """Return whether both lungs are called normal, and not merely unchanged or normal in part."""
        sides: set[str] = set()
        for _, (category, tokens) in self._clauses:
            terms = collect_terms(tokens)
            is_relative = has_class(tokens, "stable", "change") and not has_class(tokens, "normal")
            is_partial = has_class(tokens, "level", "lobe", "sided_lobe", "bone", "wall") and "lung" not in terms
            # "The lungs are hyperexpanded but clear"
            is_normal = category is Category.NORMAL or (category is not Category.UNRECOGNISED and "clear" in terms)
            if is_normal and terms & _LUNG_TERMS and not is_partial and not is_relative:
                sides |= collect_terms(tokens, ["side"]) or {"left", "right"}
        return len(sides) == 2

    def _select_required(self) -> set[tuple[Statement, Clause]]:
        required = {
            (statement, clause)
            for statement, clause in self._clauses
            if clause.category in FINDING_CATEGORIES or (statement.is_correction and statement.addendum_number)
        }
        if not required:
            return {(statement, clause) for statement, clause in self._clauses if clause.category is Category.DEVICE}
        if not self.is_recognised:
            # An addendum may contradict what the text before it calls normal.
            numbers = (item.addendum_number for item, clause in required if has_current_finding(clause.tokens))
            last_number = max(numbers, default=0)
            context = list(self._select_context(required))
            required.update(pair for pair in context if pair[0].addendum_number >= last_number)
        unrecognised = {statement for statement, clause in required if clause.category is Category.UNRECOGNISED}
        required.update(
            (statement, clause)
            for statement, clause in self._clauses
            if has_class(clause.tokens, "procedure")
            and any(has_procedure_reference(other, statement) for other in unrecognised)
        )
        # Backwards, because a statement that another depends on may depend on a third.
        for previous, statement in reversed(list(pairwise(self.statements))):
            required_statements = {other for other, _ in required}
            if statement in required_statements and _needs_previous(statement, previous):
                required.update(pair for pair in self._clauses if pair[0] is previous)
        return required

    def _select_context(self, required: set[tuple[Statement, Clause]]) -> Iterator[tuple[Statement, Clause]]:
        """Yield the recognised clauses without which the `required` ones could mislead."""
        findings = [clause.tokens for _, clause in required if clause.category is Category.UNRECOGNISED]
        affirmed = [token for tokens in findings for token in list_affirmed_tokens(tokens)]
        keys = collect_terms(affirmed) | {token.word_class for token in affirmed}
        pertinent_terms = {term for key in keys for term in GRAMMAR["pertinent_negatives"].get(key, "").split(", ")}
        study_terms = collect_terms(token for statement in self.statements for token in statement.tokens)
        if study_terms.intersection(GRAMMAR["pleural_procedures"]):
            pertinent_terms.add("pneumothorax")
        past_topics = collect_terms(
            (token for tokens in findings if is_past(tokens) for token in tokens), get_classes("abnormal")
        )
        has_abnormality = any(map(has_current_finding, findings))
        has_unnamed_device = any(
            has_class(tokens, "device", "tip", "lead") and not has_class(tokens, *get_classes("named_device"))
            for tokens in findings
        )
        # Without an abnormality, the draft needs a result: the lungs' state or else what the radiologist denied.
        state_terms = {"lung"} & study_terms or _LUNG_TERMS & study_terms
        earlier_topics: set[str] = set()
        is_previous_required = True
        for statement, clause in self._clauses:
            tokens, terms = clause.tokens, collect_terms(clause.tokens)
            if clause.category is Category.NORMAL:
                # An unqualified denial after the finding contradicts it, or says that it has resolved.
                is_contradiction = terms & earlier_topics and not has_class(tokens, "side", "qualifier", "change")
                has_changed = past_topics and terms & {"lung", "pleura"} and collect_terms(tokens, ["side"]) <= keys
                is_current_state = "otherwise" not in terms and (
                    has_changed
                    or (not has_abnormality and (terms & state_terms if state_terms else has_class(tokens, "no")))
                )
                is_pertinent = terms & pertinent_terms - keys or (statement.is_correction and has_class(tokens, "no"))
                is_required = bool(is_contradiction or is_current_state or is_pertinent or terms & past_topics)
            elif clause.category is Category.CONTEXT:
                is_required = is_previous_required or has_class(tokens, "low_volume", "rotation")
            else:
                is_required = has_unnamed_device and has_class(tokens, *get_classes("named_device"))
            if is_required:
                yield statement, clause
            is_previous_required = is_required or (statement, clause) in required
            if clause.category is Category.UNRECOGNISED:
                earlier_topics |= collect_terms(list_affirmed_tokens(tokens), ["critical", "finding", "fracture"])


def _parse_statements(text: str) -> list[Statement]:
    require_reliable_punctuation(text)
    return split_run_on_sentences(apply_self_corrections(split_statements(text)))


def _list_special_classes(statements: list[Statement]) -> list[str]:
    """Return the word classes that are not incidental in the population that `statements` describe."""
    terms = collect_terms(token for statement in statements for token in statement.tokens)
    return [
        word_class
        for population in GRAMMAR["special_populations"]
        if terms.intersection(population["terms"].split(", "))
        for word_class in population["classes"].split()
    ]


def _is_illegible(statement: Statement) -> bool:
    """Return whether a mask leaves it unknown if `statement` reports a finding. A denial seldom has a side or size."""
    if not has_class(statement.tokens, "mask") or not any(
        clause.category is Category.UNRECOGNISED for clause in statement.clauses
    ):
        return False
    is_affirmed = has_class(
        statement.tokens, "side", "level", "lobe", "sided_lobe", "mild", "moderate", "measure", "stable"
    )
    return not (is_affirmed and statement.affirmed_topics)


def _needs_previous(statement: Statement, previous: Statement) -> bool:
    """Return whether `statement` could be misread without `previous`, or `previous` may be its subject."""
    if statement.addendum_number != previous.addendum_number or previous.has_only(Category.TECHNICAL):
        return False
    if needs_previous_side(statement, previous):
        return True
    tokens = statement.tokens
    if not previous.has_only(Category.NORMAL):
        if previous.has_only(Category.HISTORY):
            return has_class(tokens[:3], "pronoun")
        names_unknown_part = [token.word_class for token in tokens[:2]] == ["the", "unknown"]
        return is_dependent(tokens) or has_class(tokens[:3], "relation") or names_unknown_part
    opens_predicate = tokens[0].word_class in get_classes("predicate_opener")
    return is_dependent(tokens) and opens_predicate and not has_class(tokens, "advice", "colon")
