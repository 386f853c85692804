"""Select the statements that a report's own impression adds to its findings."""

from collections.abc import Sequence

from cxrd_models.drafting.grounding.clauses import Statement
from cxrd_models.drafting.grounding.grammar import Category
from cxrd_models.drafting.grounding.passages import is_continuation
from cxrd_models.drafting.grounding.quotation import quote_tokens
from cxrd_models.drafting.grounding.rewording import is_rewording
from cxrd_models.drafting.grounding.tokens import collect_terms


def select_added_statements(impression: Sequence[Statement], findings: Sequence[Statement]) -> list[Statement]:
    """Return the statements of `impression` that `findings` lack, or none if all of those are recognised as normal.

    A repeated statement is retained if the next retained one depends on it.
    """
    added: list[Statement] = []
    is_added = False  # refers to the following statement at the start of each iteration
    for statement in reversed(impression):
        is_antecedent = is_added and is_continuation(added[0], statement)
        is_added = is_antecedent or not any(_is_repetition(statement, source) for source in findings)
        if is_added:
            added.insert(0, statement)
    return [] if all(statement.has_only(Category.NORMAL) for statement in added) else added


def _is_repetition(statement: Statement, source: Statement) -> bool:
    if collect_terms(statement.tokens) != collect_terms(source.tokens):
        return False
    is_copy = quote_tokens(statement.text, statement.tokens) == quote_tokens(source.text, source.tokens)
    return is_copy or is_rewording(statement.text, statement.tokens, source.text, source.tokens)
