"""`cxrd draft` as shipped, against MID-M's prompt on CTranslate2. The time of a one-report run is subtracted."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rouge_score.rouge_scorer import RougeScorer

from benchmarks.artifacts import ArtifactCache
from benchmarks.baselines.generators import CTRANSLATE2_INT8, get_generator_loaders, load_tokenizer
from benchmarks.baselines.prompts import BaselinePromptBuilder
from benchmarks.inputs import read_examples
from benchmarks.targets import Target, make_speedup_target, require
from benchmarks.timing import format_duration, measure_on_inputs, print_table
from cxrd_models.drafting.inputs import CorpusExample

ROUND_COUNT = 3
REPORT_COUNT = 150
BASELINE_REPORT_COUNT = 12  # the baseline runs only the first reports


def run(artifacts: ArtifactCache, model: str) -> list[Target]:
    bundle_directory = artifacts.get_bundle("starter").path
    prompt_builder = BaselinePromptBuilder()
    tokenizer = load_tokenizer(artifacts, model)
    generator = get_generator_loaders(artifacts, model)[CTRANSLATE2_INT8]()
    examples = read_examples("val")[:REPORT_COUNT]

    def draft_with_baseline(example: CorpusExample) -> str:
        return tokenizer.decode(generator(prompt_builder.build_prompt(example.draft_input)))

    baseline_name = f"MID-M's prompt on {CTRANSLATE2_INT8} {artifacts.format_title(model)}"
    implementations = {
        "one": lambda _: _run_draft_command(bundle_directory, examples[:1]),
        "all": lambda _: _run_draft_command(bundle_directory, examples),
        baseline_name: lambda _: list(map(draft_with_baseline, examples[:BASELINE_REPORT_COUNT])),
    }
    timings = measure_on_inputs(implementations, range(ROUND_COUNT + 1))

    cxrd_s = (timings["all"].median_s - timings["one"].median_s) / (REPORT_COUNT - 1)
    baseline_s = timings[baseline_name].median_s / BASELINE_REPORT_COUNT
    rows = [["`cxrd draft`", format_duration(cxrd_s)], [baseline_name, format_duration(baseline_s)]]
    print_table(["Drafting Open-i's reports", "Each"], rows)
    impressions_by_name = {"cxrd": timings["all"].outputs[0], baseline_name: timings[baseline_name].outputs[0]}
    require(sum(map(bool, impressions_by_name["cxrd"])) >= 0.95 * REPORT_COUNT, "cxrd declined too many reports.")
    # The two sides use different models and examples, so each is compared with the radiologists' impressions.
    for name, impressions in impressions_by_name.items():
        require(
            _compute_mean_rouge(impressions, examples) > _compute_mean_rouge(impressions, examples[1:]),
            f"The drafts of {name} match their own reports no better than other reports.",
        )
    return [make_speedup_target("`cxrd draft` as shipped", baseline_name, 5, baseline_s / cxrd_s)]


def _run_draft_command(bundle_directory: Path, examples: list[CorpusExample]) -> list[str]:
    """Return each example's impression, or "" if cxrd declined it."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for example in examples:
            print(json.dumps({"id": example.id, "findings": example.draft_input.findings}), file=file)
        file.flush()
        command = [sys.executable, "-m", "cxrd", "draft", file.name, "--bundle", str(bundle_directory)]
        output = subprocess.check_output(command)
    return [json.loads(line)["impression"] or "" for line in output.splitlines()]


def _compute_mean_rouge(impressions: list[str], examples: list[CorpusExample]) -> float:
    scorer = RougeScorer(["rougeL"])
    return statistics.mean(
        scorer.score(example.impression, impression)["rougeL"].fmeasure
        for impression, example in zip(impressions, examples, strict=False)
    )
