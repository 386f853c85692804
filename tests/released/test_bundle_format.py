"""A bundle that an earlier release wrote still loads, and gives the results that the release recorded.

Each `bundle_N` directory is the output of `make_bundle.py` for format N. Its models have seeded random weights.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cxrd_models.analysis import Analyzer

pytestmark = pytest.mark.slow

FIXTURE_DIRECTORIES = sorted(Path(__file__).parent.glob("bundle_[0-9]*"))
SCORE_TOLERANCE = 1e-3  # calibration multiplies fp32 rounding, which differs between processors


@pytest.fixture(params=FIXTURE_DIRECTORIES, ids=lambda path: path.name)
def fixture_directory(request):
    return request.param


@pytest.fixture
def expected(fixture_directory):
    return json.loads((fixture_directory / "expected.json").read_text())


def run_cxrd(working_directory, *arguments):
    command = [sys.executable, "-m", "cxrd", *map(str, arguments), "--bundle", "bundle"]
    return subprocess.run(command, cwd=working_directory, check=True, stdout=subprocess.PIPE, text=True).stdout


def assert_contains_recorded_values(actual, expected):
    """Compare JSON values recursively. `actual` may have keys that were added after `expected` was recorded."""
    if isinstance(expected, dict):
        for key, expected_value in expected.items():
            assert_contains_recorded_values(actual[key], expected_value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains_recorded_values(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=SCORE_TOLERANCE)
    else:
        assert actual == expected


def move_scope_to_notes(recorded):
    """Release 0.1 ended an image-only impression with the list of assessed findings, which is now a note."""
    if recorded["sentences"] and (scope := recorded["sentences"][-1]["text"]).startswith("Drafted from the image"):
        recorded["sentences"].pop()
        recorded["impression"] = recorded["impression"].removesuffix(f" {scope}")
        recorded["notes"].insert(0, scope)


def test_fixtures_include_format_1():
    assert FIXTURE_DIRECTORIES[0].name == "bundle_1"


def test_analyzer_loads_released_bundle_with_recorded_id(fixture_directory, expected):
    assert Analyzer(fixture_directory / "bundle").provenance.bundle_id == expected["bundle_id"]


def test_batch_gives_recorded_scores_and_drafts(fixture_directory, expected, tmp_path):
    run_cxrd(fixture_directory, "batch", "images", "--findings", "findings.csv", "--out", tmp_path)

    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert len(results) == len(expected["batch"])
    for recorded in expected["batch"].values():
        move_scope_to_notes(recorded)
    assert_contains_recorded_values({result["source"]: result for result in results}, expected["batch"])


def test_draft_gives_recorded_drafts(fixture_directory, expected):
    output = run_cxrd(fixture_directory, "draft", "reports.jsonl")

    assert_contains_recorded_values([json.loads(line) for line in output.splitlines()], expected["draft"])
