"""Flan-T5 alone. All implementations get the same untuned model and prompts, and are compared on equal outputs."""

import statistics
from collections.abc import Callable
from operator import eq
from unittest.mock import patch

from benchmarks.artifacts import ArtifactCache
from benchmarks.baselines import PYTORCH_BF16, PYTORCH_COMPILED, PYTORCH_FP32
from benchmarks.baselines.generators import (
    CTRANSLATE2_INT8,
    get_generator_loaders,
    load_tokenizer,
    strip_special_tokens,
)
from benchmarks.baselines.prompts import BaselinePromptBuilder
from benchmarks.inputs import MAX_NEW_TOKENS
from benchmarks.targets import Target, make_speedup_target, require
from benchmarks.timing import Timings, format_duration, measure_on_inputs, print_table
from cxrd_models.bundle.reader import DRAFTER
from cxrd_models.drafting.self_test import load_generator

PROMPT_COUNT = 16


def run(artifacts: ArtifactCache, model: str) -> list[Target]:
    bundle = artifacts.get_bundle(model)
    prompt_builder = BaselinePromptBuilder()
    tokenizer = load_tokenizer(artifacts, model)
    generator = load_generator(bundle.path / DRAFTER, bundle.manifest)
    baselines = {name: loader() for name, loader in get_generator_loaders(artifacts, model).items()}
    examples = prompt_builder.select_typical_examples(PROMPT_COUNT + 1, tokenizer)
    prompts = [prompt_builder.build_prompt(example.draft_input) for example in examples]
    timed_prompts = prompts[1:]

    def generate_with_cxrd(prompt: str) -> list[int]:
        return strip_special_tokens(generator.generate_tokens(prompt, MAX_NEW_TOKENS))

    timings = measure_on_inputs({"cxrd": generate_with_cxrd, **baselines}, prompts)
    with patch.object(generator, "_run_decoder", wraps=generator._run_decoder) as run_decoder:
        token_count = sum(len(generator.generate_tokens(prompt, MAX_NEW_TOKENS)) for prompt in timed_prompts)

    reference_outputs = timings[PYTORCH_FP32].outputs
    match_counts = {name: sum(map(eq, timings[name].outputs, reference_outputs)) for name in timings}
    speedups = {name: _list_speedups(timings["cxrd"], timings[name], eq) for name in timings}
    # A baseline's time depends only on the output's length, and int8 leaves few outputs identical.
    same_length_speedups = {name: _list_speedups(timings["cxrd"], timings[name], _has_same_length) for name in timings}
    workload = f"{artifacts.format_title(model)} alone"
    mean_input_length = statistics.mean(len(tokenizer.encode(prompt)) for prompt in timed_prompts)
    mean_output_length = statistics.mean(map(len, reference_outputs))
    print_table(
        [
            f"{workload}, on average {mean_input_length:.0f} tokens in and {mean_output_length:.0f} out",
            f"Median of {PROMPT_COUNT}",
            f"Outputs equal to {PYTORCH_FP32}'s",
            "cxrd's speed-up on equal outputs",
            "On outputs of equal length",
        ],
        [
            [
                name,
                format_duration(timings[name].median_s),
                match_counts[name],
                _format_speedups(speedups[name]),
                _format_speedups(same_length_speedups[name]),
            ]
            for name in timings
        ],
    )
    print(f"\ncxrd generated {token_count} tokens in {run_decoder.call_count} decoder steps, with prompt lookup.")
    # Rounding changes some greedy outputs, but a wrong graph or setting changes all of them.
    require(match_counts["cxrd"] >= PROMPT_COUNT / 2, f"Too few of cxrd's outputs equal those of {PYTORCH_FP32}.")
    for name in timings:
        has_common_outputs = bool(match_counts[name] and speedups[name])
        require(has_common_outputs, f"{name} has no output in common with {PYTORCH_FP32}, or with cxrd.")
    min_speedups = {CTRANSLATE2_INT8: 1.5} if artifacts.device == "cpu" else {PYTORCH_BF16: 2, PYTORCH_COMPILED: 1}
    return [
        make_speedup_target(workload, name, min_speedup, statistics.median(speedups[name]))
        for name, min_speedup in min_speedups.items()
    ]


def _has_same_length(first: list[int], second: list[int]) -> bool:
    return len(first) == len(second)


def _list_speedups(cxrd: Timings, baseline: Timings, is_match: Callable[[list[int], list[int]], bool]) -> list[float]:
    """Return cxrd's speed-up on each prompt whose two outputs satisfy `is_match`."""
    return [
        baseline.durations_s[index] / cxrd.durations_s[index]
        for index in range(PROMPT_COUNT)
        if is_match(cxrd.outputs[index], baseline.outputs[index])
    ]


def _format_speedups(speedups: list[float]) -> str:
    return f"{statistics.median(speedups):.2f}x on {len(speedups)}" if speedups else "none"
