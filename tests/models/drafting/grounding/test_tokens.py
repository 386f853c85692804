from collections import defaultdict

import pytest

from cxrd_models.drafting.grounding.tokens import (
    expand_alternatives,
    is_supported_language,
    iter_vocabulary,
    split_stems,
)
from tests.support.drafting import CORPUS


@pytest.mark.parametrize(
    "text",
    [
        "Kein Pneumothorax.",
        "Pas de pneumothorax.",
        "No hay derrame pleural ni neumotórax.",
        "Sem derrame pleural.",
        "Cardiomegalia. Velamento basale destro.",
        "The heart is normal in size and the lungs are clear. Kein Pneumothorax.",
        "両肺野に異常なし。",
        "Пневмоторакса нет.",
        "The heart is normal in size and the lungs are clear. 左侧气胸。",
    ],
)
def test_is_supported_language_rejects_other_languages(text):
    assert not is_supported_language(text)


@pytest.mark.slow
def test_is_supported_language_accepts_shipped_corpus():
    texts = [example.draft_input.findings for example in CORPUS if example.draft_input.findings]
    assert [text for text in texts if not is_supported_language(text)] == []


def test_expand_alternatives_expands_nested_groups():
    assert set(expand_alternatives("not (seen|visuali(z|s)ed)")) == {"not seen", "not visualized", "not visualised"}


def test_each_phrase_has_one_word_class():
    classes_by_stems = defaultdict(set)
    for phrase, word_class, _ in iter_vocabulary():
        classes_by_stems[split_stems(phrase)].add(word_class)

    assert {stems: classes for stems, classes in classes_by_stems.items() if len(classes) > 1} == {}
