"""Ground a draft in the findings. It gets every required passage, and of the drafted text only what they support."""

import functools
import re
from collections.abc import Sequence

from cxrd_models.drafting.grounding.clauses import Statement
from cxrd_models.drafting.grounding.findings import ParsedFindings
from cxrd_models.drafting.grounding.grammar import Category, get_classes, matches_rule
from cxrd_models.drafting.grounding.layout import split_statements
from cxrd_models.drafting.grounding.passages import Passage
from cxrd_models.drafting.grounding.quotation import format_sentence, quote_tokens
from cxrd_models.drafting.grounding.rewording import is_denied, is_rewordable, is_rewording, list_denials
from cxrd_models.drafting.grounding.tokens import collect_terms, has_class
from cxrd_models.drafting.templates import FindingsTemplates
from cxrd_models.results import Draft, Sentence, SentenceOrigin

_LIST_NUMBER = re.compile(r"\s*1[.)]\s")
_MAX_WORDS_BEFORE_OPTIONAL = 15  # A longer draft gets no sentence that it may omit, except an all-clear.
_TRAILING_ALL_CLEAR = re.compile(r"(?i),? (?:without|with no)(?= (?:evidence of |visible )?(?:acute|active) )")


@functools.lru_cache(maxsize=1024)  # A site's impressions recur.
def _split_drafted_text(text: str) -> list[Statement]:
    """Return the statements of `text`. "Emphysema without acute disease" becomes two, which are checked separately."""
    return split_statements(_TRAILING_ALL_CLEAR.sub(". No", text))


def filter_supported_sentences(text: str, findings: ParsedFindings) -> str:
    """Return the sentences of `text` that `findings` support, and restore nothing."""
    supported = [
        format_sentence(drafted.text)
        for drafted in _split_drafted_text(text)
        if _find_passage(drafted, findings)
        or _find_all_clear_evidence(drafted, findings)
        or _find_optional_evidence(drafted, findings)
    ]
    return join_sentences(list(dict.fromkeys(supported)), text)


def ground_in_findings(
    text: str,
    origin: SentenceOrigin,
    findings: ParsedFindings,
    templates: FindingsTemplates,
    *,
    add_all_clear: bool = False,
) -> Draft:
    """Return a draft of the required passages of `findings`, then the other supported sentences of `text`.

    `origin` is the author of `text`. An all-clear is added if the draft would state no finding or, with
    `add_all_clear`, if it has none, provided that `findings` support one.
    """
    drafted_statements = _split_drafted_text(text)
    required = {passage: Sentence(passage.text, "findings", (passage.statement.text,)) for passage in findings.passages}
    optional: list[Sentence] = []
    stated_terms = [collect_terms(passage.tokens) for passage in findings.passages]
    has_all_clear = False
    for drafted in drafted_statements:
        sentence_text = format_sentence(drafted.text)
        if passage := _find_passage(drafted, findings):
            required[passage] = Sentence(sentence_text, origin, (passage.statement.text,))
        elif evidence := _find_all_clear_evidence(drafted, findings):
            if not has_all_clear:
                optional.append(Sentence(_qualify_all_clear(sentence_text, findings, templates), origin, evidence))
            has_all_clear = True
        elif _is_short(findings) and (evidence := _find_optional_evidence(drafted, findings)):
            terms = collect_terms(drafted.tokens, get_classes("subject_noun"))
            if not any(terms <= other_terms for other_terms in stated_terms):
                optional.append(Sentence(sentence_text, origin, evidence))
                stated_terms.append(terms)
    calls_lungs_normal = any(re.search(r"(?i)\blungs\b", sentence.text) for sentence in optional)
    if not has_all_clear and (add_all_clear or not (findings.has_finding or calls_lungs_normal)):
        if evidence := _find_all_clear_evidence(_split_drafted_text(templates.all_clear)[0], findings):
            optional.append(Sentence(_qualify_all_clear(templates.all_clear, findings, templates), "rule", evidence))
        elif not findings.has_finding:
            optional = _quote_omitted_statements(findings)
    sentences = (*required.values(), *optional)
    texts = [sentence.text for sentence in sentences]
    is_changed = texts != [format_sentence(drafted.text) for drafted in drafted_statements]
    return Draft(join_sentences(texts, text), sentences, guard_changed=is_changed, from_findings=True)


def accepts_drafted_text(findings: ParsedFindings) -> bool:
    """Return False if the sentences of the draft of `findings` are the same whatever text is grounded in them."""
    return (
        findings.is_recognised
        or _is_short(findings)
        or any(is_rewordable(passage.tokens) for passage in findings.passages)
    )


def _is_short(findings: ParsedFindings) -> bool:
    return sum(len(passage.text.split()) for passage in findings.passages) <= _MAX_WORDS_BEFORE_OPTIONAL


def _find_passage(drafted: Statement, findings: ParsedFindings) -> Passage | None:
    """Return the required passage that `drafted` copies or rewords."""
    terms, text = collect_terms(drafted.tokens), format_sentence(drafted.text)
    for passage in findings.passages:
        if text == passage.text or (
            terms == collect_terms(passage.tokens)
            and is_rewording(drafted.text, drafted.tokens, passage.statement.text, passage.tokens)
        ):
            return passage
    return None


def _find_all_clear_evidence(drafted: Statement, findings: ParsedFindings) -> tuple[str, ...]:
    """If `drafted` is an all-clear that `findings` support, return the statements that do."""
    if not findings.is_recognised or not findings.covers_lungs:
        return ()
    terms = collect_terms(drafted.tokens)
    if matches_rule(drafted.tokens, "normal_study"):
        is_supported = not findings.has_incidental and findings.covers_heart
    else:
        is_lung_only = "lung" in terms and "heart" not in terms
        is_supported = matches_rule(drafted.tokens, "all_clear") and (is_lung_only or findings.covers_heart)
    evidence = findings.normal_statements if is_supported else []
    return tuple(dict.fromkeys(statement.text for statement in evidence))


def _find_optional_evidence(drafted: Statement, findings: ParsedFindings) -> tuple[str, ...]:
    """If `drafted` repeats clauses of `findings` that a draft may omit, return their statements."""
    tokens = drafted.tokens
    category = drafted.clauses[0].category
    terms = collect_terms(tokens)
    if (
        len(drafted.clauses) > 1
        or has_class(tokens, "redaction", "mask")
        or not has_class(tokens, *get_classes("subject_noun"))
    ):
        return ()
    sources = [(statement, clause) for statement, clause in findings.optional_clauses if clause.category is category]
    if category is not Category.NORMAL:
        return tuple(
            statement.text
            for statement, clause in sources
            if is_rewording(drafted.text, tokens, statement.text, clause.tokens)
        )[:1]
    stated_terms = collect_terms(token for passage in findings.passages for token in passage.tokens)
    if not has_class(tokens[:2], "no"):
        # Beside a finding, "the lungs are clear" could be misread as a denial of it.
        is_simple = not findings.has_finding and not has_class(tokens, "side", "comma", "and")
        return tuple(
            statement.text
            for statement, clause in sources
            if is_simple and terms <= collect_terms(clause.tokens) and matches_rule(clause.tokens, "plain_normal")
        )[:1]
    if has_class(tokens, "generic"):  # "No acute bony abnormality" is nearly an all-clear.
        is_allowed = findings.is_recognised and not matches_rule(tokens, "all_clear")
    else:
        is_allowed = collect_terms(tokens, get_classes("topic")).isdisjoint(stated_terms)
    if not is_allowed:
        return ()
    evidence = []
    for item in list_denials(tokens):
        # Beside a finding, only what the radiologist denied in so many words may be denied.
        source = next(
            (
                statement
                for statement, clause in sources
                if is_denied(item, list_denials(clause.tokens), is_literal=not findings.is_recognised)
            ),
            None,
        )
        if source is None:
            return ()
        evidence.append(source.text)
    return tuple(dict.fromkeys(evidence))


def _quote_omitted_statements(findings: ParsedFindings) -> list[Sentence]:
    """Quote what is not required. This is the draft of findings that report nothing, but support no all-clear."""
    required = {passage.statement for passage in findings.passages}
    omitted = [statement for statement in findings.statements if statement not in required]
    observations = [
        statement
        for statement in omitted
        if not statement.has_only(Category.TECHNICAL, Category.HISTORY, Category.ILLEGIBLE)
    ]
    return [
        Sentence(quote_tokens(statement.text, statement.tokens), "findings", (statement.text,))
        for statement in observations
    ]


def _qualify_all_clear(text: str, findings: ParsedFindings, templates: FindingsTemplates) -> str:
    """Return the all-clear `text`, which starts with "Otherwise" exactly if it follows a possibly recent finding."""
    text = re.sub(rf"(?i)^{re.escape(templates.otherwise)},? ", "", text)
    if findings.is_chronic:
        return format_sentence(text)
    if text.isupper():
        return f"{templates.otherwise.upper()} {text}"
    return f"{templates.otherwise} {text[0].lower()}{text[1:]}"


def join_sentences(texts: Sequence[str], original_text: str) -> str:
    """Join `texts`, as a numbered list if `original_text` is one."""
    if _LIST_NUMBER.match(original_text):
        return " ".join(f"{number}. {text}" for number, text in enumerate(texts, 1))
    return " ".join(texts)
