"""The labeller's agreement with Open-i's MeSH terms, and its speed on those reports with a history and a footer."""

import time

from benchmarks.targets import Target
from benchmarks.timing import print_table
from cxrd_models.labelling import label_report
from tests.support.open_i import MESH_PATTERNS, count_outcomes, read_coded_reports

_MIN_RECALL = 0.9
_MIN_SPECIFICITY = 0.98
_MIN_REPORTS_PER_SECOND = 1000


def run() -> list[Target]:
    targets, rows = [], []
    report_count, elapsed_s = 0, 0.0
    for split in ("train", "val"):
        reports = read_coded_reports(split)
        start = time.perf_counter()
        labels = [label_report(report.text) for report in reports]
        elapsed_s += time.perf_counter() - start
        report_count += len(reports)
        for finding in MESH_PATTERNS:
            coded, uncoded = count_outcomes(reports, labels, finding)
            recall = 1 - coded["negative"] / coded.total() if coded else None
            specificity = 1 - uncoded["positive"] / uncoded.total()
            figures = [f"{specificity:.3f}", f"{uncoded['negative'] / uncoded.total():.3f}"]
            detected = f"{coded.total() - coded['negative']} of {coded.total()}"
            rows.append([finding, split, detected, coded["uncertain"], *figures])
            if split == "val" and recall is not None:
                goal = f"Recall {_MIN_RECALL}, specificity {_MIN_SPECIFICITY}"
                is_met = recall >= _MIN_RECALL and specificity >= _MIN_SPECIFICITY
                targets.append(Target(f"Labeller: {finding}", goal, f"{recall:.3f}, {specificity:.3f}", is_met))
    print_table(
        ["Finding", "Split", "Detected", "Of them uncertain", "Specificity", "With uncertain as positive"], rows
    )
    rate = report_count / elapsed_s
    goal = f"{_MIN_REPORTS_PER_SECOND:,} reports a second"
    return [*targets, Target("Labeller", goal, f"{rate:,.0f}", rate >= _MIN_REPORTS_PER_SECOND)]
