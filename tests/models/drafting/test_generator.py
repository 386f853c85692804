"""These tests use a tiny T5 with seeded random weights, whose output is meaningless but deterministic."""

from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrd_models.drafting import generator as generator_module
from cxrd_models.drafting.generator import Generator, propose_tokens
from cxrd_models.errors import FilmFailedError

PROMPTS = ["Finding: small left effusion. Impression:", "clear " * 40, "x"]
FILLER_TOKEN = 5
ANSWER = [FILLER_TOKEN] * 12


@pytest.fixture(scope="module")
def shared_generator(tiny_bundle):
    return Generator(tiny_bundle / "drafter", "cpu", start_token=0, end_token=1, prompt_tokens=600)


@pytest.fixture
def generator(shared_generator):
    """The shared generator, reset. With `device` set to "cuda" it pads as on a GPU, but runs on the CPU."""
    shared_generator._bindings.clear()
    shared_generator.device = "cpu"
    return shared_generator


@pytest.mark.parametrize("prompt", PROMPTS)
def test_proposals_never_change_output_and_correct_ones_save_steps(generator, monkeypatch, prompt):
    run_decoder = Mock(wraps=generator._run_decoder)
    monkeypatch.setattr(generator, "_run_decoder", run_decoder)
    rng = np.random.default_rng(0)
    prompt_length = len(generator._tokenizer.encode(prompt)) - 1

    def generate_with(propose):
        run_decoder.reset_mock()
        monkeypatch.setattr(generator_module, "propose_tokens", propose)
        return generator.generate_tokens(prompt, 40)

    def propose_correct_tokens(sequence, count):
        return expected[len(sequence) - prompt_length :][:count]

    def propose_noisy_tokens(sequence, count):
        return [token if rng.random() < 0.7 else FILLER_TOKEN for token in propose_correct_tokens(sequence, count)]

    expected = generate_with(lambda *_: [])
    assert run_decoder.call_count == len(expected) == 40
    assert generate_with(propose_correct_tokens) == expected
    assert run_decoder.call_count == 5
    assert generate_with(propose_noisy_tokens) == expected
    assert generate_with(propose_tokens) == expected


def test_generate_tokens_selects_most_probable_token_at_each_position(generator):
    tokens = generator.generate_tokens(PROMPTS[0], 30)
    assert generator.compute_probabilities(PROMPTS[0], tokens).argmax(axis=1).tolist() == tokens


def test_cache_of_previous_prompt_does_not_affect_output(generator):
    expected = generator.compute_probabilities("left", ANSWER)
    assert not np.allclose(generator.compute_probabilities("rite", [9] * 12), expected)
    assert np.array_equal(generator.compute_probabilities("left", ANSWER), expected)


def test_gpu_padding_gives_same_probabilities_with_one_binding(generator):
    expected_by_prompt = {prompt: generator.compute_probabilities(prompt, ANSWER) for prompt in PROMPTS}
    assert len(generator._bindings) == 1

    generator._bindings.clear()
    generator.device = "cuda"
    for prompt in PROMPTS * 2:
        actual = generator.compute_probabilities(prompt, ANSWER)
        np.testing.assert_allclose(actual, expected_by_prompt[prompt], rtol=0, atol=0.01)
    assert len(generator._bindings) == 1


def test_warm_up_creates_every_gpu_binding_within_budget(generator):
    generator.device = "cuda"
    generator.warm_up(max_new_tokens=24)
    warmed_up_bindings = dict(generator._bindings)

    for length in (1, 254, 255, 598):
        generator.generate_tokens("x" * length, 24)

    assert generator._bindings == warmed_up_bindings
    assert len(warmed_up_bindings) == 3


def test_generate_tokens_recovers_after_nan_in_cache(generator):
    expected = generator.generate_tokens("left", 12)
    [(_, decoder)] = generator._bindings.values()
    decoder.set_inputs(values0=np.full((32, 32), np.nan, np.float32))

    with pytest.raises(FilmFailedError, match="no usable output"):
        generator.generate_tokens("left", 12)
    assert generator.generate_tokens("left", 12) == expected


@pytest.mark.parametrize(
    ("max_new_tokens", "expected"), [(5, ""), (20, "Left effusion."), (99, "Left effusion. No pneumonia.")]
)
def test_generate_text_drops_truncated_sentence_and_stops_at_end_token(
    generator, monkeypatch, max_new_tokens, expected
):
    scripted_tokens = generator._tokenizer.encode("Left effusion. No pneumonia.").ids + [FILLER_TOKEN] * 8

    def run_scripted_decoder(decoder, input_ids, position, output_name):
        return scripted_tokens[position : position + 8]

    def propose_scripted_tokens(sequence, count):
        return scripted_tokens[len(sequence) :][:count]

    monkeypatch.setattr(generator, "_run_decoder", run_scripted_decoder)
    monkeypatch.setattr(generator_module, "propose_tokens", propose_scripted_tokens)

    assert generator.generate_text("", max_new_tokens) == expected


@given(st.lists(st.integers(0, 2), max_size=20))
def test_propose_tokens_continues_first_longest_match(sequence):
    continuations = (
        sequence[end : end + 3]
        for length in (4, 3, 2, 1)
        for end in range(length, len(sequence))
        if sequence[end - length : end] == sequence[-length:]
    )
    assert propose_tokens(sequence, 3) == next(continuations, [])
