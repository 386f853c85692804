"""The long form of the fault injection test: the real daemon with a tiny bundle.

CXRD_FAULT_SEED sets the seed, and CXRD_FAULT_SCENARIO selects one of SCENARIOS by its key.
"""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks.artifacts import ArtifactCache
from benchmarks.targets import Target, make_limit_target, require
from benchmarks.timing import format_duration, print_table
from cxrd_export.export import export_bundle
from tests.support.fault_injection.invariants import INVARIANT_CHECKS, compute_memory_growth_mb, find_violations
from tests.support.fault_injection.results import ScenarioResult
from tests.support.fault_injection.runner import run_scenario
from tests.support.fault_injection.scenario import KILL_FAULTS, SEED, FaultType, ScenarioConfig
from tests.support.fault_injection.traffic import CORRECTION_KINDS, Channel, InputKind
from tests.support.weights import save_siglip, save_t5, write_recipe

SCENARIOS = {
    "kills": ScenarioConfig(
        study_count=2000, kill_count=200, crashing_image_count=4, correction_count=550, fault_repeat_count=10
    ),
    "no-kills": ScenarioConfig(
        study_count=2000, correction_count=550, fault_repeat_count=5, resource_sample_count=9, max_memory_growth_mb=5
    ),
    "no-retention": ScenarioConfig(study_count=120, kill_count=12, crashing_image_count=1, keep_days=0),
}
_MAX_LISTED_VIOLATIONS = 5  # per check and scenario


def run(artifacts: ArtifactCache, model: str) -> list[Target]:
    selected_name = os.environ.get("CXRD_FAULT_SCENARIO")
    require(selected_name in (None, *SCENARIOS), f"CXRD_FAULT_SCENARIO must be one of {', '.join(SCENARIOS)}")
    bundle_directory = artifacts.get_or_create(f"bundles/cpu/{model}", _export_tiny_bundle)
    results, columns = {}, []
    for name in [selected_name] if selected_name else SCENARIOS:
        with tempfile.TemporaryDirectory() as directory:
            started_at = time.monotonic()
            result = results[name] = run_scenario(Path(directory), bundle_directory, SEED, SCENARIOS[name])
            duration_s = time.monotonic() - started_at
        (artifacts.directory / f"faults-{name}.log").write_text("\n".join(result.log_lines))
        columns.append(_count_outcomes(result) | _count_faults(result) | {"Time": format_duration(duration_s)})
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print_table([f"Seed {SEED}", *results], rows)

    sampled_results = [result for result in results.values() if result.resource_samples]
    for result in sampled_results:
        _print_resource_samples(result)
    _check_invariants(results, artifacts.directory)
    return [
        make_limit_target(
            f"The {process_name}'s growth over the second half of a run",
            result.config.max_memory_growth_mb,
            compute_memory_growth_mb(samples),
            "MB",
        )
        for result in sampled_results
        for process_name, samples in result.resource_samples.items()
    ]


def _export_tiny_bundle(output_directory: Path) -> None:
    scratch_directory = output_directory.parent
    scorer = {"source": save_siglip(scratch_directory / "siglip")}
    drafter = {"source": save_t5(scratch_directory / "t5")}
    export_bundle(write_recipe(scratch_directory / "tiny.toml", scorer, drafter), output_directory)


def _count_outcomes(result: ScenarioResult) -> dict[str, object]:
    count_by_kind = Counter(item.kind for item in result.acknowledged_inputs)
    count_by_status = Counter(row.status for row in result.instance_rows)
    unique_reports = {report.uid: report for report in result.healthy_pacs_reports}.values()
    return {
        "Studies": result.config.study_count,
        "Acknowledged: frontal, lateral, crashing, SR and HL7 dictations": _join_counts(
            count_by_kind[kind] for kind in InputKind if kind not in CORRECTION_KINDS
        ),
        "Corrections": sum(count_by_kind[kind] for kind in CORRECTION_KINDS),
        "Successful C-STOREs, STOW-RS requests, HL7 messages": _join_counts(
            result.response_counts[key] for key in ((Channel.C_STORE, 0), (Channel.STOW_RS, 200), (Channel.MLLP, "AA"))
        ),
        "Films scored, skipped, failed": _join_counts(
            count_by_status[status] for status in ("scored", "skipped", "failed")
        ),
        "Dictations failed by three kills, and retried": len(result.find_log_lines("findings gave no draft")),
        "Reports": len(unique_reports),
        "Revisions among them": sum(report.revision > 1 for report in unique_reports),
        "Withdrawals among them": sum("withdrawn" in report.remarks for report in unique_reports),
        "ORUs": len({report.uid for report in result.ris_reports}),
        "Stored again at the healthy PACS, the faulty one, the RIS": _join_counts(
            len(reports) - len({report.uid for report in reports}) for reports in result.reports_by_destination.values()
        ),
        "Reports parked": len(result.find_log_lines(" parked until ")),
        "A700 for the queue, for the disk": _join_counts(
            len(result.find_log_lines(f"answered A700.*({cause})")) for cause in ("max_queue", "disk|space")
        ),
        "Attempts with no response": sum(result.response_counts[channel, None] for channel in Channel),
        "Database writes that failed on a full disk": len(result.find_log_lines("disk is full")),
    }


def _count_faults(result: ScenarioResult) -> dict[str, object]:
    counts = result.event_counts
    cells: dict[str, object] = {
        "Starts of the daemon": counts["starts"],
        "Kills": sum(counts[fault_type] for fault_type in KILL_FAULTS),
    }
    for fault_type in FaultType:
        if fault_type is not FaultType.SAMPLE_RESOURCES:
            label = fault_type if fault_type.startswith("cxrd") else fault_type[0].upper() + fault_type[1:]
            cells[label] = counts[fault_type]
    cells["Daemon killed while busy"] = counts[FaultType.KILL_DAEMON, "busy"]
    cells["Of those: receiving, analysing, delivering"] = _join_counts(
        counts[FaultType.KILL_DAEMON, activity] for activity in ("receiving", "analysing", "delivering")
    )
    cells["Worker killed while busy"] = counts[FaultType.KILL_WORKER, "busy"]
    return cells


def _join_counts(counts: Iterable[int]) -> str:
    return ", ".join(map(str, counts))


def _print_resource_samples(result: ScenarioResult) -> None:
    rows = []
    for process_name, samples in result.resource_samples.items():
        rows.append([f"The {process_name}'s megabytes", *(f"{sample.memory_mb:.4g}" for sample in samples)])
        rows.append([f"The {process_name}'s threads", *(str(sample.thread_count) for sample in samples)])
        rows.append([f"The {process_name}'s open files", *(str(sample.open_file_count) for sample in samples)])
    sample_count = result.config.resource_sample_count
    study_numbers = [result.config.study_count * number // sample_count for number in range(1, sample_count + 1)]
    print_table(["Idle, after study", *map(str, study_numbers)], rows)


def _check_invariants(results: Mapping[str, ScenarioResult], log_directory: Path) -> None:
    """Print each check's violation counts, and fail if there are any."""
    violations_by_scenario = [find_violations(result) for result in results.values()]
    rows = []
    for check in INVARIANT_CHECKS:
        label = check.__name__.removeprefix("check_").replace("_", " ").capitalize()
        rows.append([label, *(len(violations.get(check.__name__, ())) for violations in violations_by_scenario)])
    print_table(["Violations", *results], rows)
    messages = [
        f"{check_name}: {violation}"
        for violations_by_check in violations_by_scenario
        for check_name, violations in violations_by_check.items()
        for violation in violations[:_MAX_LISTED_VIOLATIONS]
    ]
    require(not messages, "\n".join([*messages, f"The daemon's logs are in {log_directory}."]))
