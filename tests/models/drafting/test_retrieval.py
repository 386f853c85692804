import numpy as np
import pytest
from rank_bm25 import BM25Okapi

from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.retrieval import Retriever, read_corpus, write_corpus
from cxrd_models.scoring.observations import OBSERVATIONS
from tests.support.drafting import CORPUS


def build_retriever(examples, directory):
    write_corpus(directory, examples)
    return Retriever(directory)


def find_ids(retriever, query, count):
    return [example.id for example in retriever.find_nearest(query, count)]


def test_shipped_corpus_is_marked_model_written_and_covers_every_observation():
    assert {example.origin for example in CORPUS} == {"model-written"}
    assert len({example.id for example in CORPUS}) == len(CORPUS)
    flags = [example.draft_input.description_flags for example in CORPUS]
    assert all(sum(is_present[name] for is_present in flags) >= 10 for name in OBSERVATIONS)


def test_corpus_round_trips(tmp_path):
    write_corpus(tmp_path, CORPUS)
    assert list(read_corpus(tmp_path / "corpus.jsonl")) == CORPUS


def test_find_nearest_matches_rank_bm25_with_same_idf(tmp_path):
    examples = CORPUS[::4]
    reference = BM25Okapi([example.draft_input.get_query_terms() for example in examples])
    for term in reference.idf:
        document_frequency = sum(term in document for document in reference.doc_freqs)
        reference.idf[term] = np.log1p((len(examples) - document_frequency + 0.5) / (document_frequency + 0.5))
    index_by_id = {example.id: index for index, example in enumerate(examples)}
    retriever = build_retriever(examples, tmp_path)

    for query in (example.draft_input for example in CORPUS[9::20]):
        reference_scores = reference.get_scores(query.get_query_terms())
        actual = [reference_scores[index_by_id[example_id]] for example_id in find_ids(retriever, query, 3)]
        assert actual == pytest.approx(sorted(reference_scores, reverse=True)[:3])


@pytest.fixture(scope="module")
def small_retriever(tmp_path_factory):
    examples = [
        CorpusExample(str(index), "site", DraftInput(findings, study_identifiers=frozenset({f"A{index}"})), "")
        for index, findings in enumerate(["left effusion", "clear lungs", "right effusion", "normal heart"])
    ]
    return build_retriever(examples, tmp_path_factory.mktemp("corpus"))


def test_find_nearest_matches_term_that_is_in_half_of_corpus(small_retriever):
    assert find_ids(small_retriever, DraftInput("Effusion."), 3) == ["0", "2"]


@pytest.mark.parametrize("findings", ["fracture", "..."])
def test_find_nearest_returns_nothing_without_shared_term(small_retriever, findings):
    assert small_retriever.find_nearest(DraftInput(findings), 2) == []


def test_find_nearest_skips_example_of_same_study(small_retriever):
    query = DraftInput("left effusion", study_identifiers=frozenset({"A0"}))
    assert find_ids(small_retriever, query, 1) == ["2"]
