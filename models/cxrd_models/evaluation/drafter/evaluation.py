"""`cxrd evaluate drafter`: evaluate a bundle's drafts on a site's reports, and write the results as JSON and HTML."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from cxrd_models.bundle.reader import DRAFTER, Bundle
from cxrd_models.datasets.cohort import ProgressTracker, track_silently
from cxrd_models.datasets.reports import read_reports
from cxrd_models.drafting.drafter import Drafter
from cxrd_models.drafting.prompt_builder import MAX_SECTION_CHARACTERS
from cxrd_models.drafting.retrieval import CORPUS_FILE
from cxrd_models.errors import SetupError
from cxrd_models.evaluation.drafter import mesh
from cxrd_models.evaluation.drafter.baselines import BUNDLE_SYSTEM, Baselines
from cxrd_models.evaluation.drafter.experiments import Trial, aggregate_trials, run_trials, select_indices
from cxrd_models.evaluation.drafter.films import describe_films, resolve_film_paths
from cxrd_models.evaluation.drafter.sample_metrics import (
    SampleMetrics,
    aggregate_metrics,
    compare_rouge,
    evaluate_outputs,
)
from cxrd_models.evaluation.drafter.samples import Sample, build_samples, drop_long_reports
from cxrd_models.evaluation.metrics import Json
from cxrd_models.evaluation.output import format_number, format_percent, write_evaluation, write_private_file
from cxrd_models.labelling.mentions import label_text

log = logging.getLogger(__name__)

_DRAFTS_FILE = "drafts.jsonl"
_WORST_DRAFT_COUNT = 20


def run_evaluation(
    reports_path: Path,
    bundle: Bundle,
    output_directory: Path,
    sample_size: int = 0,
    track: ProgressTracker = track_silently,
) -> Json:
    """Evaluate `bundle`, write the results to `output_directory`, and return the content of evaluation.json.

    `sample_size` of the reports also go through MID-M's experiments: masking, ablations and shot counts.
    """
    if reports_path.resolve() == (output_directory / _DRAFTS_FILE).resolve():
        raise SetupError(f"The evaluation would overwrite {reports_path}. Choose another `--out`.")
    samples, unscored_films, warnings = _load_samples(reports_path, bundle, track)
    drafter = Drafter.load(bundle)
    for warning in warnings:
        log.warning(warning)
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    baselines = Baselines(drafter)
    rows = [evaluate_outputs(sample, baselines.run_all_systems(sample)) for sample in track(samples, "Drafting")]
    bundle_results = [row[BUNDLE_SYSTEM] for row in rows]
    if all(metrics.declined_reason for metrics in bundle_results):
        raise SetupError(f"The bundle declined every report. {bundle_results[0].declined_reason}")

    trial_indices = select_indices(len(samples), sample_size)
    variants = baselines.list_variants(has_films=any(samples[index].image_input for index in trial_indices))
    trials_by_index = {
        index: run_trials(samples[index], index, baselines, variants, drafter.prompt_builder.tokenizer)
        for index in track(trial_indices, "Masking and ablating")
    }
    all_trials = [trial for trials in trials_by_index.values() for trial in trials]

    result: Json = {
        "bundle": asdict(bundle.provenance) | {"method": drafter.prompt_builder.config.model_dump()},
        "reports": _count_samples(samples) | {"sample": len(trial_indices)},
        "warnings": warnings,
        "unscored_films": unscored_films,
        "systems": {system: _aggregate_system(rows, system) for system in rows[0]},
        "experiments": aggregate_trials(all_trials),
        "labeller": _measure_labeller_agreement(samples),
        **_select_drafts_for_review(bundle_results, all_trials),
    }
    write_private_file(output_directory / _DRAFTS_FILE, _format_draft_lines(rows, trials_by_index))
    write_evaluation(output_directory, "drafter/page.html", result)
    return result


def format_summary(result: Json) -> Iterator[str]:
    """Yield the lines that the command prints. They hold no report text."""
    format_row = "{:<20}{:>9}{:>12}{:>8}{:>10}{:>8}{:>8}".format
    yield format_row("system", "ROUGE-L", "non-normal", "unseen", "label F1", "invent", "kept")
    for system, metrics in result["systems"].items():
        yield format_row(
            system,
            *(format_number(subset["mean"], 3) for subset in metrics["rouge_l"].values()),
            format_number(metrics["label_f1"]["micro"]["f1"]),
            format_percent(metrics["invented"]["share"]),
            format_percent(metrics["kept"]["share"]),
        )
    bundle_metrics, report_counts = result["systems"][BUNDLE_SYSTEM], result["reports"]
    yield (
        f"Of {report_counts['all']} reports the bundle declined {sum(bundle_metrics['declined'].values())}, "
        f"and the guard changed {format_percent(bundle_metrics['guard_changed']['share'])} of its drafts."
    )
    if report_counts["sample"]:
        _unmasked, *masked = result["experiments"][BUNDLE_SYSTEM].items()
        fractions = ", ".join(f"{format_percent(metrics['share_of_unmasked'])} at {rate}" for rate, metrics in masked)
        yield f"With {report_counts['sample']} reports masked, it keeps of its ROUGE-L {fractions}."
    for rate, metrics in result["experiments"].get("without_image_after_guard", {}).items():
        difference = metrics["rouge_l_difference"]["with_film"]
        mean, (low, high) = difference["mean"], difference["interval"]
        yield f"Without the image, at masking rate {rate}: ROUGE-L {mean:+.3f} ({low:+.3f} to {high:+.3f})."


def _load_samples(
    reports_path: Path, bundle: Bundle, track: ProgressTracker
) -> tuple[list[Sample], list[Json], list[str]]:
    """Return the samples, the films that were not scored, and warnings."""
    warnings = []
    all_reports = read_reports(reports_path, with_impressions=True)
    reports = drop_long_reports(all_reports)
    if long_count := len(all_reports) - len(reports):
        warnings.append(f"Left out {long_count} reports with a section over {MAX_SECTION_CHARACTERS:,} characters.")
    film_paths = resolve_film_paths(reports, reports_path.parent, warnings)
    input_by_path, reason_by_path = describe_films([path for path in film_paths if path], bundle, track)
    for reason, count in Counter(reason_by_path.values()).items():
        warnings.append(f"{count} films were not scored, so their reports have text alone. {reason}")
    unscored_films = [
        {"id": report.id, "file": str(path), "reason": reason_by_path[path]}
        for report, path in zip(reports, film_paths, strict=True)
        if path in reason_by_path
    ]
    image_inputs = [input_by_path.get(path) if path else None for path in film_paths]
    samples = build_samples(reports, image_inputs, bundle.path / DRAFTER / CORPUS_FILE)
    if overlap_count := sum(sample.is_in_corpus for sample in samples):
        warnings.append(
            f"{overlap_count} of these {len(samples)} reports share an identifier with the bundle's corpus. Retrieval "
            "skips a study's own report, but a model trained on that corpus has seen it, so the metrics are optimistic."
        )
    return samples, unscored_films, warnings


def _aggregate_system(rows: Sequence[Mapping[str, SampleMetrics]], system: str) -> Json:
    difference = None if system == BUNDLE_SYSTEM else compare_rouge(rows, system, BUNDLE_SYSTEM)
    return aggregate_metrics([row[system] for row in rows]) | {"rouge_l_difference": difference}


def _count_samples(samples: Sequence[Sample]) -> Json:
    return {
        "all": len(samples),
        "non_normal": sum(sample.is_non_normal for sample in samples),
        "unseen": sum(sample.is_unseen for sample in samples),
        "with_mesh": sum(sample.mesh_findings is not None for sample in samples),
        "with_film": sum(sample.image_input is not None for sample in samples),
    }


def _measure_labeller_agreement(samples: Sequence[Sample]) -> Json | None:
    """Compare the labeller with the MeSH terms. Return None if no sample has any."""
    coded_reports = [
        (sample.mesh_findings, label_text(f"{sample.report.findings}.\n{sample.report.impression}"))
        for sample in samples
        if sample.mesh_findings is not None
    ]
    return mesh.measure_agreement(coded_reports) if coded_reports else None


def _serialise_report(sample: Sample) -> Json:
    return {"id": sample.report.id, "findings": sample.report.findings, "reference": sample.report.impression}


def _serialise_draft(metrics: SampleMetrics) -> Json:
    return _serialise_report(metrics.sample) | metrics.to_json()


def _serialise_systems(metrics_by_system: Mapping[str, SampleMetrics]) -> Json:
    return {system: metrics.to_json() for system, metrics in metrics_by_system.items()}


def _select_drafts_for_review(bundle_results: Sequence[SampleMetrics], trials: Sequence[Trial]) -> Json:
    """Select the bundle's unfaithful drafts, and those with the lowest ROUGE-L."""
    drafted = [metrics for metrics in bundle_results if not metrics.declined_reason]
    flagged = [metrics for metrics in drafted if metrics.inventions or metrics.contradictions or metrics.omissions]
    flagged.sort(key=lambda metrics: (not metrics.inventions, not metrics.contradictions))
    flagged_when_masked = []
    for trial in trials:
        metrics = trial.metrics_by_system[BUNDLE_SYSTEM]
        if trial.mask_rate and (metrics.inventions or metrics.contradictions):
            flagged_when_masked.append(_serialise_draft(metrics) | {"rate": trial.mask_rate, "masked": trial.findings})
    # Non-normal reports come first, because two correct wordings of "normal" may share no word.
    worst = sorted(drafted, key=lambda metrics: (not metrics.sample.is_non_normal, metrics.rouge_l))
    return {
        "flagged": [_serialise_draft(metrics) for metrics in flagged],
        "flagged_when_masked": flagged_when_masked,
        "worst": [_serialise_draft(metrics) for metrics in worst[:_WORST_DRAFT_COUNT]],
    }


def _format_draft_lines(
    rows: Sequence[Mapping[str, SampleMetrics]], trials_by_index: Mapping[int, Sequence[Trial]]
) -> Iterator[str]:
    """Yield the line of drafts.jsonl for each sample."""
    for index, row in enumerate(rows):
        sample = row[BUNDLE_SYSTEM].sample
        experiments = {
            str(trial.mask_rate): {"findings": trial.findings, "systems": _serialise_systems(trial.metrics_by_system)}
            for trial in trials_by_index.get(index, ())
        }
        record = _serialise_report(sample) | {
            "non_normal": sample.is_non_normal,
            "unseen": sample.is_unseen,
            "systems": _serialise_systems(row),
            "experiments": experiments,
        }
        yield json.dumps(record) + "\n"
