"""`cxrd draft` and `cxrd adapt drafter --method corpus`."""

import csv
import json

import pytest

from cxrd_models.bundle.reader import Bundle
from tests.support.drafting import ALL_CLEAR, make_site_reports
from tests.support.in_process_cli import run_cxrd


@pytest.fixture
def draft_reports(tmp_path):
    """Return a function that runs `cxrd draft` on JSON rows and parses its output."""

    def run_draft(bundle_directory, rows):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        result = run_cxrd(tmp_path, "draft", tmp_path / "in.jsonl", "--bundle", bundle_directory)
        assert result.exit_code == 0, result.error
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run_draft


@pytest.fixture
def adapted_bundle(tiny_bundle, tmp_path):
    """A bundle whose corpus comes from a CSV file with a title row, semicolons and multi-line cells."""
    rows = [
        [f"ACC{report.id}", f"FINDINGS:\n{report.findings}\n\nIMPRESSION:\n{report.impression}"]
        for report in make_site_reports(6)
    ]
    table_path, output_directory = tmp_path / "past.csv", tmp_path / "new"
    with table_path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Past reports"], ["Accession Number", "Report Text"], *rows])
    result = run_cxrd(
        tmp_path,
        "adapt",
        "drafter",
        table_path,
        "--method",
        "corpus",
        "--bundle",
        tiny_bundle,
        "--out",
        output_directory,
    )
    assert result.exit_code == 0, result.error
    return Bundle(output_directory)


def test_draft_prints_impression_or_reason_for_each_report(draft_reports, tiny_bundle):
    rows = [
        {"id": 7, "findings": "There is a left effusion.\nIMPRESSION: Pneumonia."},
        {"id": "007", "findings": "Kein Erguss."},
        {"id": "c", "findings": ""},
        {"id": "d", "findings": "Heart normal. Lungs clear."},
    ]
    drafts = draft_reports(tiny_bundle, rows)
    assert [(draft["id"], draft["impression"], bool(draft["reason"])) for draft in drafts] == [
        (7, "Left effusion.", False),
        ("007", None, True),
        ("c", None, True),
        ("d", ALL_CLEAR, False),
    ]
    assert drafts[0]["sentences"] == [
        {"text": "Left effusion.", "source": "findings", "evidence": ["There is a left effusion"]}
    ]


def test_adapt_corpus_writes_private_bundle_with_same_scorer(adapted_bundle, tiny_bundle):
    assert adapted_bundle.manifest.private
    assert not any(path.stat().st_mode & 0o077 for path in [adapted_bundle.path, *adapted_bundle.path.rglob("*")])
    assert adapted_bundle.provenance.scorer == Bundle(tiny_bundle).provenance.scorer


def test_draft_retrieves_site_reports_except_that_of_same_study(draft_reports, adapted_bundle):
    findings = make_site_reports(2)[1].findings
    rows = [{"findings": findings, "accession": accession_number} for accession_number in ("ACC99", "ACC1")]
    other_study_draft, same_study_draft = draft_reports(adapted_bundle.path, rows)
    assert other_study_draft["examples"][0] == "site-2"
    assert "site-2" not in same_study_draft["examples"]


def test_adapt_corpus_rejects_reports_in_another_language(tiny_bundle, tmp_path):
    (tmp_path / "past.csv").write_text("findings,impression\nKein Erguss.,Unauffällig.\n")
    result = run_cxrd(
        tmp_path, "adapt", "drafter", tmp_path / "past.csv", "--bundle", tiny_bundle, "--out", tmp_path / "new"
    )
    assert result.exit_code == 1
    assert "not in English" in result.error
    assert [path.name for path in tmp_path.iterdir()] == ["past.csv"]
