"""Greedy decoding of a T5 model, accelerated by prompt lookup decoding.

An impression mostly copies its prompt. So each decoder step also inputs the tokens that followed the same words in
the prompt, and accepts as many of them as the model itself would have chosen. A rejected proposal adds no step, and no
proposal changes the result.

The keyword names passed to a binding (`tokens`, `padding`, `places`, `chunks`...) are those of the exported graphs.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cxrd_models.drafting.prompt_builder import TOKENIZER_FILE
from cxrd_models.errors import FilmFailedError
from cxrd_models.runtime import Binding, Session, get_weights_path
from cxrd_models.types import Device

ENCODER_FILE = "encoder.onnx"
DECODER_FILE = "decoder.onnx"
CHUNK_TOKENS = 16  # the lengths of the padded prompt and of the cache are multiples of this
ATTENTION_MASK_VALUE = -30_000.0  # added to the attention score of a masked key; within the range of half precision

_STEP_TOKENS = 8  # the number of tokens that one decoder run takes
_MAX_NGRAM_TOKENS = 4  # the longest suffix that prompt lookup matches
_GPU_CHUNK_TOKENS = 256  # a GPU captures a CUDA graph for each padded prompt length, so there must be few lengths
# In bytes of weights times prompt tokens. Below this, compiling the encoder delays the start and gains no speed.
_MIN_OPENVINO_WORKLOAD = 40e9


def get_graph_device(device: Device) -> Device:
    """Return the device that runs the drafter's graphs.

    TensorRT is never used: it would build an engine for each length, and choose half precision where T5 overflows.
    """
    return "cuda" if device == "tensorrt" else device


class Generator:
    """Run the encoder and decoder in `directory`. `prompt_tokens` is the expected maximum; longer prompts also work."""

    def __init__(
        self, directory: Path, device: Device, start_token: int, end_token: int, prompt_tokens: int = 1
    ) -> None:
        self._tokenizer = Tokenizer.from_file(str(directory / TOKENIZER_FILE))
        self.device = get_graph_device(device)
        workload = get_weights_path(directory / ENCODER_FILE).stat().st_size * prompt_tokens
        self._encoder = Session(
            directory / ENCODER_FILE, self.device, prefer_openvino=workload > _MIN_OPENVINO_WORKLOAD
        )
        self._decoder = Session(directory / DECODER_FILE, self.device)
        self._start_token = start_token
        self._end_token = end_token
        self._prompt_tokens = prompt_tokens
        # The encoder and decoder bindings, by padded prompt length and cache length.
        self._bindings: dict[tuple[int, int], tuple[Binding, Binding]] = {}

    def warm_up(self, max_new_tokens: int) -> None:
        """On a GPU, run each padded prompt length once, so that no study waits for a slow first run."""
        if self.device == "cpu":
            return
        for length in range(1, self._prompt_tokens + 1, _GPU_CHUNK_TOKENS):
            decoder = self._run_encoder([self._end_token] * length, max_new_tokens)
            self._run_decoder(decoder, [self._start_token], 0, "best")

    def generate_text(self, prompt: str, max_new_tokens: int) -> str:
        """Return the model's output, without a last sentence that `max_new_tokens` truncates.

        A sign that the vocabulary lacks is decoded as `<unk>`, which no findings support.
        """
        tokens = self.generate_tokens(prompt, max_new_tokens)
        is_complete = tokens[-1] == self._end_token
        text = str(self._tokenizer.decode(tokens[:-1] if is_complete else tokens, skip_special_tokens=False))
        return text if is_complete else text[: text.rfind(". ") + 1]

    def generate_tokens(self, prompt: str, max_new_tokens: int) -> list[int]:
        """Return up to `max_new_tokens` tokens, including the end token if it was reached."""
        prompt_ids = self._tokenizer.encode(prompt).ids
        decoder = self._run_encoder(prompt_ids, max_new_tokens)
        tokens: list[int] = []
        while len(tokens) < max_new_tokens and tokens[-1:] != [self._end_token]:
            proposals = propose_tokens([*prompt_ids[:-1], *tokens], _STEP_TOKENS - 1)
            last_token = tokens[-1] if tokens else self._start_token
            predictions = self._run_decoder(decoder, [last_token, *proposals], len(tokens), "best")
            for prediction, proposal in zip(predictions, [*proposals, None], strict=False):
                tokens.append(int(prediction))
                if prediction != proposal or prediction == self._end_token:
                    break
        return tokens[:max_new_tokens]

    def compute_probabilities(self, prompt: str, answer: Sequence[int]) -> NDArray[np.float32]:
        """Return the next-token distribution at each position of `answer`, with teacher forcing."""
        decoder = self._run_encoder(self._tokenizer.encode(prompt).ids, len(answer))
        input_ids = [self._start_token, *answer[:-1]]
        step_logits = [
            self._run_decoder(decoder, input_ids[position : position + _STEP_TOKENS], position, "logits")
            for position in range(0, len(input_ids), _STEP_TOKENS)
        ]
        logits = np.concatenate(step_logits)[: len(answer)]
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def _run_encoder(self, prompt_ids: list[int], max_new_tokens: int) -> Binding:
        """Encode the prompt, and return a decoder binding that can generate `max_new_tokens` tokens from it."""
        prompt_length = _round_up(len(prompt_ids), CHUNK_TOKENS if self.device == "cpu" else _GPU_CHUNK_TOKENS)
        cache_length = _round_up(max_new_tokens + _STEP_TOKENS - 1, CHUNK_TOKENS)
        if (prompt_length, cache_length) not in self._bindings:
            if self.device == "cpu":
                self._bindings.clear()
            self._bindings[prompt_length, cache_length] = self._create_bindings(prompt_length, cache_length)
        encoder, decoder = self._bindings[prompt_length, cache_length]
        mask = np.where(np.arange(prompt_length) < len(prompt_ids), 0, ATTENTION_MASK_VALUE).astype(np.float32)
        encoder.run(tokens=_pad_tokens(prompt_ids, prompt_length), padding=mask.reshape(1, 1, 1, prompt_length))
        decoder.set_inputs(padding=np.tile(mask, (1, 1, _STEP_TOKENS, 1)))
        return decoder

    def _create_bindings(self, prompt_length: int, cache_length: int) -> tuple[Binding, Binding]:
        encoder = self._encoder.create_binding(prompt=prompt_length, chunks=prompt_length // CHUNK_TOKENS)
        encoder.set_inputs(
            places=np.arange(prompt_length)[:, np.newaxis], chunks=np.arange(0, prompt_length, CHUNK_TOKENS)
        )
        decoder = self._decoder.create_binding(
            encoder, prompt=prompt_length, step=_STEP_TOKENS, cache=cache_length, chunks=cache_length // CHUNK_TOKENS
        )
        decoder.set_inputs(chunks=np.arange(0, cache_length, CHUNK_TOKENS))
        return encoder, decoder

    def _run_decoder(
        self, decoder: Binding, input_ids: list[int], position: int, output_name: str
    ) -> NDArray[np.float32]:
        """Run one step on `input_ids`, which start at `position`. `output_name` is "best" (the argmax) or "logits".

        Cache entries at later positions, left by a rejected proposal or an earlier prompt, are masked until they are
        overwritten.
        """
        positions = np.arange(position, position + _STEP_TOKENS)[:, np.newaxis]
        output, total = decoder.run(output_name, "total", tokens=_pad_tokens(input_ids, _STEP_TOKENS), places=positions)
        if not np.isfinite(total).all():
            self._bindings.clear()  # The attention mask cannot cancel a NaN in the cache.
            raise FilmFailedError("The drafter gave no usable output. Export the bundle in fp32 if it recurs.")
        return output


def propose_tokens(sequence: list[int], count: int) -> list[int]:
    """Return up to `count` tokens that followed the first earlier occurrence of the longest suffix of `sequence`."""
    tokens = np.array(sequence)
    match_ends = np.flatnonzero(tokens[:-1] == tokens[-1:])
    for distance in range(1, min(_MAX_NGRAM_TOKENS, len(sequence))):
        is_longer_match = (match_ends >= distance) & (tokens[match_ends - distance] == sequence[-1 - distance])
        if not is_longer_match.any():
            break
        match_ends = match_ends[is_longer_match]
    if not len(match_ends):
        return []
    start = match_ends[0] + 1
    return sequence[start : start + count]


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def _pad_tokens(tokens: list[int], length: int) -> NDArray[np.int64]:
    """Return `tokens` as a batch of one, padded with zeros to `length`."""
    return np.array([tokens + [0] * (length - len(tokens))])
