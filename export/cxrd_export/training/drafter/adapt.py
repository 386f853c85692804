"""`cxrd adapt drafter --method lora`: import the reports, train an adapter on them, and export the merged model."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from cxrd_export.drafter import fetch_drafter, write_prompt_resources
from cxrd_export.export import export_recipe
from cxrd_export.loaders.pretrained import load_t5
from cxrd_export.recipe import read_recipe
from cxrd_export.training.drafter.lora import train_adapter
from cxrd_models.adaptation.drafter import build_site_corpus
from cxrd_models.bundle.manifest import PromptConfig
from cxrd_models.bundle.reader import Bundle, hash_file, hash_json
from cxrd_models.bundle.writer import lock_work_directory
from cxrd_models.datasets.cohort import ProgressTracker, track_silently
from cxrd_models.datasets.reports import Report
from cxrd_models.drafting.prompt_builder import PromptBuilder
from cxrd_models.drafting.retrieval import CORPUS_FILE, write_examples
from cxrd_models.errors import SetupError

_LORA_PROMPT_CONFIG = PromptConfig(prompt="compact", candidates=8, prompt_tokens=384)
_MIN_REPORT_COUNT = 50


def adapt_with_lora(
    reports: Sequence[Report],
    bundle: Bundle,
    output_directory: Path,
    epochs: float,
    track_progress: ProgressTracker = track_silently,
) -> Bundle:
    """Write a private bundle whose drafter is trained on `reports`. Repeating an interrupted call resumes it."""
    recipe = read_recipe(str(bundle.path.absolute()))
    examples = build_site_corpus(reports, bundle)
    report_count = sum(bool(example.draft_input.findings) for example in examples)
    if report_count < _MIN_REPORT_COUNT:
        raise SetupError(
            f"LoRA needs at least {_MIN_REPORT_COUNT} reports, and there are {report_count}. Use `--method corpus`."
        )
    with lock_work_directory(output_directory, "training") as training_directory:
        weights_directory = fetch_drafter(recipe.drafter).directory
        corpus_path = training_directory / CORPUS_FILE
        write_examples(corpus_path, examples)
        drafter_recipe = recipe.drafter.model_copy(update={"corpus": str(corpus_path), "method": _LORA_PROMPT_CONFIG})
        # The directory is named by the job's inputs, so a different job never resumes from its checkpoint.
        job_directory = (
            training_directory / hash_json([bundle.provenance.bundle_id, epochs, hash_file(corpus_path)])[:16]
        )
        job_directory.mkdir(exist_ok=True)
        write_prompt_resources(drafter_recipe, weights_directory, job_directory)
        adapter_directory = train_adapter(
            load_t5(weights_directory),
            drafter_recipe.adapter,
            PromptBuilder(job_directory, _LORA_PROMPT_CONFIG),
            examples,
            epochs,
            job_directory,
            track_progress,
        )

        drafter_recipe = drafter_recipe.model_copy(update={"adapter": str(adapter_directory)})
        recipe = recipe.model_copy(update={"drafter": drafter_recipe, "private": True})
        adapted_bundle = export_recipe(recipe, output_directory, bundle.manifest.device, copy_scorer_from=bundle)
        shutil.rmtree(training_directory)
    return adapted_bundle
