"""The wheel with the `cpu` extra alone, running a bundle that was made elsewhere."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.drafting import make_site_reports
from tests.support.images import make_chest_film, save_dataset
from tests.support.labelled_images import write_labelled_images

pytestmark = pytest.mark.bare


def test_commands_except_export_work_without_torch(tiny_bundle, tmp_path):
    venv = Path(os.environ["CXRD_BARE"])
    assert not any(venv.glob("lib/*/site-packages/torch"))

    def run_cxrd(*arguments):
        return subprocess.run([venv / "bin" / "cxrd", *arguments], cwd=tmp_path, capture_output=True, text=True)

    table = write_labelled_images(tmp_path / "films", range(40))
    rows = [f"{report.findings},{report.impression}" for report in make_site_reports(6)]
    (tmp_path / "reports.csv").write_text("\n".join(["findings,impression", *rows]))
    for command in (
        ["adapt", "scorer", table, "--bundle", tiny_bundle, "--out", "new"],
        ["evaluate", "scorer", table, "--bundle", "new", "--out", "page", "--view-films", "2"],
        ["adapt", "drafter", "reports.csv", "--bundle", "new", "--out", "site"],
        ["draft", "reports.csv", "--bundle", "site"],
        ["evaluate", "drafter", "reports.csv", "--bundle", "site", "--out", "drafts", "--sample", "1"],
        ["batch", save_dataset(make_chest_film(), tmp_path / "film.dcm"), "--bundle", "new", "--out", "results"],
        ["demo", tmp_path / "film.dcm", "--bundle", "new"],
    ):
        completed = run_cxrd(*command)
        assert completed.returncode == 0, completed.stderr
    assert "the PACS had both reports" in completed.stdout
    assert len(json.loads((tmp_path / "results" / "results.jsonl").read_text())["reports"]) == 2
    assert "`export` extra" in run_cxrd("export", "starter", "--out", "starter").stderr


def test_wheel_contains_console_templates_and_static_files():
    def list_assets(console):
        return {path.relative_to(console) for part in ("templates", "static") for path in (console / part).iterdir()}

    (installed,) = Path(os.environ["CXRD_BARE"]).glob("lib/*/site-packages/cxrd/web/console")
    assert list_assets(installed) == list_assets(Path(__file__).parents[1] / "daemon/cxrd/web/console")
