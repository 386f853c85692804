"""Read and write a bundle's corpus of example reports, and retrieve from it with BM25."""

import json
import logging
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.scoring.observations import OBSERVATIONS

CORPUS_FILE = "corpus.jsonl"
_INDEX_FILE = "corpus_index.npz"
# For a term in more than this fraction of the reports, adding a dense array is faster than scattering sparse scores.
_DENSE_TERM_FRACTION = 1 / 16


def read_corpus(path: Path) -> Iterator[CorpusExample]:
    with path.open("rb") as file:
        yield from map(_parse_example, file)


def parse_observations(observations: str) -> dict[str, float]:
    """Convert the names of the observations that are present, such as "Edema|Cardiomegaly", to an image description.

    An empty string means that nothing is known about the film, and gives an empty description.
    """
    if not observations:
        return {}
    present_names = {name.strip().lower() for name in observations.split("|")}
    return {name: float(name.lower() in present_names) for name in OBSERVATIONS}


def _parse_example(line: bytes) -> CorpusExample:
    row = json.loads(line)
    draft_input = DraftInput(
        row["findings"], parse_observations(row["observations"]), study_identifiers=frozenset(row.get("study", ()))
    )
    return CorpusExample(row["id"], row["origin"], draft_input, row["impression"])


def write_examples(path: Path, examples: Sequence[CorpusExample]) -> list[int]:
    """Write `examples` as JSON Lines. Return the byte offset of each line, followed by the file's size."""
    offsets = [0]
    with path.open("wb") as file:
        for example in examples:
            source = example.draft_input
            row = {
                "id": example.id,
                "origin": example.origin,
                "study": sorted(source.study_identifiers),
                "observations": "|".join(name for name, is_present in source.description_flags.items() if is_present),
                "findings": source.findings,
                "impression": example.impression,
            }
            offsets.append(offsets[-1] + file.write(json.dumps(row).encode() + b"\n"))
    return offsets


def write_corpus(directory: Path, examples: Sequence[CorpusExample]) -> None:
    """Write `examples` and their BM25 index, which for a large site would take too long to build at each start."""
    import bm25s  # slow to import, and retrieval does not need it

    logging.getLogger("bm25s").setLevel(logging.WARNING)  # bm25s sets its own logger to DEBUG
    offsets = write_examples(directory / CORPUS_FILE, examples)
    term_ids: dict[str, int] = {}
    documents = [
        [term_ids.setdefault(term, len(term_ids)) for term in example.draft_input.get_query_terms()]
        for example in examples
    ]
    index = bm25s.BM25(method="lucene", k1=1.5, b=0.75)  # Lucene's IDF is always positive
    index.index((documents, term_ids), create_empty_token=False, show_progress=False)
    np.savez(
        directory / _INDEX_FILE,
        terms=np.frombuffer(json.dumps(list(term_ids)).encode(), np.uint8),
        offsets=offsets,
        data=index.scores["data"],
        indices=index.scores["indices"],
        indptr=index.scores["indptr"],
    )


class Retriever:
    """Query the index that `write_corpus` wrote in `directory`.

    The index is a compressed sparse column matrix of BM25 scores, with a row for each example and a column for each
    term. Findings and image descriptions share no terms, so each retrieves only examples of its own kind.
    """

    def __init__(self, directory: Path) -> None:
        with (directory / CORPUS_FILE).open("rb") as file:
            self._corpus_bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with np.load(directory / _INDEX_FILE) as index:
            self._term_ids = {term: term_id for term_id, term in enumerate(json.loads(index["terms"].tobytes()))}
            self._line_offsets = index["offsets"]
            self._column_starts = index["indptr"]
            self._row_indices = index["indices"]
            self._term_scores = index["data"]
        self._dense_columns: dict[int, NDArray[np.float32]] = {}
        document_frequencies = np.diff(self._column_starts)
        for term_id in np.flatnonzero(document_frequencies > _DENSE_TERM_FRACTION * len(self)).tolist():
            row_indices, term_scores = self._get_sparse_column(term_id)
            self._dense_columns[term_id] = np.zeros(len(self), np.float32)
            self._dense_columns[term_id][row_indices] = term_scores

    def __len__(self) -> int:
        return len(self._line_offsets) - 1

    def find_nearest(self, query: DraftInput, count: int) -> list[CorpusExample]:
        """Return up to `count` examples that share a term with `query`, best first, with ties in corpus order.

        Examples from the query's own study are skipped.
        """
        scores = self._compute_scores(query.get_query_terms())
        examples: list[CorpusExample] = []
        while len(examples) < count:
            row_index = scores.argmax()
            if scores[row_index] <= 0:
                break
            scores[row_index] = 0
            start, end = self._line_offsets[row_index], self._line_offsets[row_index + 1]
            example = _parse_example(self._corpus_bytes[start:end])
            if query.study_identifiers.isdisjoint([example.id, *example.draft_input.study_identifiers]):
                examples.append(example)
        return examples

    def _compute_scores(self, terms: Sequence[str]) -> NDArray[np.float32]:
        """Return each example's BM25 score, as `bm25s.BM25.get_scores` would."""
        # Using bm25s here adds its import of SciPy, 0.3 s, to every start. At 200,000 reports it also takes 12 ms for a
        # typical query instead of 5 ms, and 0.55 s for the longest instead of 0.16 s.
        scores = np.zeros(len(self), np.float32)
        for term_id in (self._term_ids[term] for term in terms if term in self._term_ids):
            if term_id in self._dense_columns:
                scores += self._dense_columns[term_id]
            else:
                np.add.at(scores, *self._get_sparse_column(term_id))
        return scores

    def _get_sparse_column(self, term_id: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Return the row indices of the examples that have the term, and its score in each."""
        start, end = self._column_starts[term_id], self._column_starts[term_id + 1]
        return self._row_indices[start:end], self._term_scores[start:end]
