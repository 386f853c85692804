"""MID-M's prompt: the descriptions, findings and impressions of the two nearest Open-i reports, then the query."""

from itertools import islice

import bm25s
import numpy as np
from rank_bm25 import BM25Okapi
from tokenizers import Tokenizer

from benchmarks.inputs import read_examples
from cxrd_export import DATA_DIRECTORY
from cxrd_models.bundle.manifest import PromptConfig
from cxrd_models.drafting.inputs import CorpusExample, DraftInput
from cxrd_models.drafting.prompt import FewShotExample, build_prompt
from cxrd_models.drafting.templates import TextTemplates

_SHOT_COUNT = 2
_TYPICAL_TOKEN_COUNTS = range(815, 916)


class BaselinePromptBuilder:
    """Retrieves with bm25s, the fastest library, or with rank_bm25 as the paper does if `as_published` is true."""

    def __init__(self, *, as_published: bool = False) -> None:
        self._corpus = read_examples("train")
        self._templates = TextTemplates.load(DATA_DIRECTORY).mid_m
        documents = [example.draft_input.get_query_terms() for example in self._corpus]
        if as_published:
            self._index = BM25Okapi(documents)
        else:
            self._index = bm25s.BM25()
            self._index.index(documents, show_progress=False)

    def build_prompt(self, draft_input: DraftInput) -> str:
        scores = self._index.get_scores(draft_input.get_query_terms())
        nearest_examples = [self._corpus[index] for index in np.argsort(-scores)[:_SHOT_COUNT]]
        shots = [FewShotExample(example.id, example.draft_input, example.impression) for example in nearest_examples]
        return build_prompt(PromptConfig(), self._templates, draft_input, shots)

    def select_typical_examples(self, count: int, tokenizer: Tokenizer) -> list[CorpusExample]:
        """Return `count` reports from outside the corpus whose prompts have about 865 tokens."""

        def has_typical_length(example: CorpusExample) -> bool:
            return len(tokenizer.encode(self.build_prompt(example.draft_input))) in _TYPICAL_TOKEN_COUNTS

        return list(islice(filter(has_typical_length, read_examples("val")), count))
