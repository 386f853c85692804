"""`cxrd cases` after shadow mode. The export of the console's labels is tested with the console."""

import csv

import pytest

from cxrd.formatting import write_csv
from cxrd.storage.database import labels
from cxrd.storage.database.audit_log import Actor
from cxrd_models.bundle.reader import Bundle
from cxrd_models.evaluation import metrics
from cxrd_models.evaluation.scorer import evaluation
from tests.support.dicom_peers import build_destination, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.in_process_cli import run_cxrd
from tests.support.in_process_service import make_scored_film

FILM_COUNT = 24


@pytest.fixture
def _skip_slow_evaluation_steps(monkeypatch):
    """Skip the plots, the cross-validation and most of the bootstrap, which have their own tests."""
    monkeypatch.setattr(evaluation, "has_enough_samples", lambda cohort: False)
    monkeypatch.setattr(evaluation, "render_plot", lambda *arguments: "")
    monkeypatch.setattr(metrics, "BOOTSTRAP_RESAMPLE_COUNT", 2)


@pytest.mark.usefixtures("_skip_slow_evaluation_steps")
def test_shadow_mode_sends_nothing_and_cases_feed_evaluate_and_adapt(start_daemon, pacs, cli, tmp_path, tiny_bundle):
    def run_scorer_command(command, *options):
        return run_cxrd(tmp_path, command, "scorer", table_path, "--bundle", tiny_bundle, *options)

    watched_film, *network_films = [make_chest_film(seed) for seed in range(FILM_COUNT)]
    save_dataset(watched_film, tmp_path / "in/film")
    watch = {"path": "in", "name": "CD", "settle_s": 0.1}
    daemon = start_daemon(destinations=[build_destination(pacs.port)], shadow=True, keep_days=0, watch=[watch])
    send_instances(daemon.port, *network_films, make_text_sr("=Dense consolidation.", network_films[0], final=True))
    daemon.wait_for_log("reported", count=FILM_COUNT)
    assert "Shadow mode: nothing is sent" in cli.run("status")

    assert cli.run("cases", "--out", "cases").startswith(f"{FILM_COUNT} films in cases/cases.csv")
    table_path = tmp_path / "cases/cases.csv"
    with table_path.open(encoding="utf-8-sig") as file:
        rows_by_accession = {row["accession_number"]: row for row in csv.DictReader(file)}
    assert rows_by_accession["ACC000000"]["sender"] == "CD"
    assert rows_by_accession["ACC000001"]["findings"] == "'=Dense consolidation."
    exported_paths = [table_path.parent, *table_path.parent.rglob("*")]
    assert [path for path in exported_paths if path.stat().st_mode & 0o077] == []
    assert "may hold labels" in cli.get_error("cases", "--out", "cases")

    evaluate_options = ["--out", "evaluation", "--view-films", "0"]
    result = run_scorer_command("evaluate", *evaluate_options)
    assert result.exit_code == 1
    assert "one class only" in result.error

    # Label the higher-scoring half positive. The AUROC is then 1 only if `evaluate` reproduces the daemon's scores.
    rows = sorted(rows_by_accession.values(), key=lambda row: float(row["score"]))
    for rank, row in enumerate(rows):
        row["pneumonia"] = int(rank >= FILM_COUNT // 2)
    write_csv(table_path, list(rows[0]), [list(row.values()) for row in rows])
    result = run_scorer_command("evaluate", *evaluate_options, "--by", "sender")
    assert result.exit_code == 0, result.error
    assert '"auroc": 1.0' in (tmp_path / "evaluation/evaluation.json").read_text()

    result = run_scorer_command("adapt", "--method", "threshold", "--out", "site")
    assert result.exit_code == 0, result.error
    assert Bundle(tmp_path / "site").manifest.private
    assert pacs.attempts == []


def test_cases_have_final_reports_and_only_readers_labels(service, cli, tmp_path):
    films = [make_scored_film(study) for study in (1, 2, 3)]
    reports = [make_text_sr("", film, impression="Pneumonia.", final=film is not films[2]) for film in films]
    service.receive_objects(*films, *reports)
    with service.database.transaction() as db:
        for finding, agrees in (("Pneumonia", True), ("Pleural Effusion", False)):
            labels.save_label(db, 2, "first", Actor("ann"), predicted_positive=False, agrees=agrees, finding=finding)

    assert "the final report of 2 films" in cli.run("cases", "--out", "cases")

    with (tmp_path / "cases/cases.csv").open(encoding="utf-8-sig", newline="") as file:
        columns = ("pneumonia", "pleural_effusion", "reader", "report_status", "report")
        assert [[row[column] for column in columns] for row in csv.DictReader(file)] == [
            ["", "", "", "final", "IMPRESSION:\nPneumonia."],
            ["0", "1", "ann", "final", "IMPRESSION:\nPneumonia."],
            ["", "", "", "", ""],
        ]
