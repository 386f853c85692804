"""Reads and validates the output of `cxrd batch`, and creates inputs for it."""

import csv
import json

from PIL import Image
from pydicom import dcmread

from cxrd.reports import report_text
from tests.support.dicom_peers import SR_SOP_CLASSES
from tests.support.images import make_chest_pixels

RESULT_KEYS = [
    "source",
    "status",
    "reason",
    "sop_instance_uid",
    "study_instance_uid",
    "pneumonia",
    "population",
    "observations",
    "impression",
    "from_findings",
    "sentences",
    "guard_changed",
    "disagreements",
    "notes",
    "reports",
    "logged_as",
    "accession_number",
    "patient_id",
    "study_date",
    "view",
    "file",
    "report_status",
    "report",
]
# The source of a sitecustomize module that aborts the worker on findings that contain "hernia".
CRASH_ON_FINDINGS = """
import os, sys
if "cxrd.worker" in sys.orig_argv:
    from cxrd_models.analysis import Analyzer
    original_draft = Analyzer.draft_from_findings

    def draft_or_abort(self, analysis, findings, *arguments):
        if "hernia" in findings:
            os.abort()
        return original_draft(self, analysis, findings, *arguments)

    Analyzer.draft_from_findings = draft_or_abort
"""
GERMAN_FINDINGS = "Kein Nachweis eines Ergusses. Das Herz ist nicht vergroessert und die Lunge ist frei."


def read_results(output_directory):
    """Return the lines of results.jsonl by source, after checking the invariants that hold at any time."""
    path = output_directory / "results.jsonl"
    results = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    for result in results:
        _check_result(result, output_directory)
    results_by_source = {result["source"]: result for result in results}
    assert len(results_by_source) == len(results)
    return results_by_source


def _check_result(result, output_directory):
    assert list(result) == RESULT_KEYS
    is_scored = result["status"] == "scored"
    assert bool(result["pneumonia"]) == is_scored
    assert bool(result["reason"]) != is_scored
    has_draft = is_scored and "final" not in str(result["notes"])
    assert bool(result["impression"]) == bool(result["sentences"]) == has_draft
    reports = [dcmread(output_directory / name) for name in result["reports"]]
    expected_sop_classes = SR_SOP_CLASSES if is_scored and result["sop_instance_uid"] else ()
    assert sorted(report.SOPClassUID for report in reports) == sorted(expected_sop_classes)
    assert all(report.StudyInstanceUID == result["study_instance_uid"] for report in reports)


def read_finished_results(output_directory, log):
    """Return the results of a finished run, after checking that results.csv and the summary in `log` agree."""
    results = read_results(output_directory)
    noun = "file" if len(results) == 1 else "files"
    assert f"{len(results):,} {noun} in" in log
    assert list(get_statuses(read_results_csv(output_directory)).values()) == list(get_statuses(results).values())
    return results


def read_comparable_results(output_directory):
    """Return the results with the Basic Text SR's text in place of the report paths, whose UIDs differ in each run."""
    return {
        source: result | {"reports": [report_text(dcmread(output_directory / name)) for name in result["reports"][1:]]}
        for source, result in read_results(output_directory).items()
    }


def read_results_csv(output_directory):
    """Return the rows of results.csv by source, or None if the file does not exist."""
    path = output_directory / "results.csv"
    if not path.exists():
        return None
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["source"]: row for row in csv.DictReader(file)}


def get_statuses(results):
    return {source: result["status"] for source, result in results.items()}


def save_image_file(path, seed=0):
    """Write a synthetic chest film in the format of the suffix of `path`, such as PNG."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((make_chest_pixels(seed) >> 4).astype("uint8")).save(path)
