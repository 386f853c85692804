"""Labels, from the console's form through `cxrd cases --labelled` to `cxrd adapt scorer`."""

import csv
import shutil

import pytest
from pydicom import dcmread

from cxrd.admin.case_export import export_labels
from cxrd.admin.status import get_status
from cxrd.storage.database import instances, open_database_exclusive
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.queries import study_summary
from cxrd_models.analysis import Analyzer
from cxrd_models.errors import SetupError
from tests.support.console_client import ConsoleClient
from tests.support.images import make_chest_film, save_dataset
from tests.support.in_process_cli import run_cxrd
from tests.support.in_process_service import DAY_S, make_scored_film
from tests.support.labelled_images import make_labelled_pixels
from tests.support.processes import format_toml


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def export_labels_by_score(service, output_directory):
    """Export the labels, and return each film's (label, prediction), keyed by its score in percent."""
    export_labels(service.database, output_directory, since=0)
    return {
        dcmread(output_directory / row["file"]).InstanceNumber: (int(row["pneumonia"]), int(row["predicted"]))
        for row in read_csv(output_directory / "labels.csv")
    }


def list_export_warnings(service):
    """Return the count from each problem about unexported labels, as in "1 label"."""
    with service.database.transaction() as db:
        problems = get_status(db, service.config, limit=0).problems
    return [problem.partition(" from")[0] for problem in problems if "--labelled" in problem]


def test_label_can_be_changed_or_withdrawn_and_each_change_is_audited(service, console, tmp_path):
    output_directory = tmp_path / "labels"
    service.receive_objects(make_scored_film(1, score=90), make_scored_film(2, score=20))
    console.submit_label(1, "agree")
    console.submit_label(2, "agree")
    assert export_labels_by_score(service, output_directory) == {90: (1, 1), 20: (0, 0)}

    console.submit_label(2, "disagree")
    console.submit_label(1, "disagree")
    assert "ann at 192.0.2.7 read no pneumonia" in console.get_text("/console/studies/1")
    assert "reader: no pneumonia" in console.get_text("/")
    assert export_labels_by_score(service, output_directory) == {90: (0, 1), 20: (1, 0)}

    console.submit_label(1, "withdraw")
    assert export_labels_by_score(service, output_directory) == {20: (1, 0)}
    with service.database.transaction() as db:
        events = study_summary.list_study_events(db, 1)
    assert [(event.actor, event.detail) for event in events if event.event_type == "labelled"] == [
        ("ann", "pneumonia, which agrees with the positive call of bundle first"),
        ("ann", "no pneumonia, which disagrees with the positive call of bundle first"),
        ("ann", "its label is withdrawn"),
    ]


@pytest.mark.parametrize("second_reader", [Actor("bob", "192.0.2.7"), Actor("ann", "192.0.2.8")])
@pytest.mark.parametrize("is_first_withdrawn", [True, False])
def test_two_readers_see_both_labels_and_withdraw_only_their_own(
    service, console, tmp_path, second_reader, is_first_withdrawn
):
    service.receive_objects(make_scored_film(1, score=90))
    second_console = ConsoleClient(service.config, service.database, second_reader)
    submit_second_label = second_console.load_label_form(1)
    console.submit_label(1, "agree")
    submit_stale_form = console.load_label_form(1)

    assert "2 readers disagree" in submit_second_label("disagree").text
    page_text = console.get_text("/console/studies/1")
    assert f"{second_reader} read no pneumonia" in page_text
    assert "ann at 192.0.2.7 read pneumonia" in page_text
    assert export_labels_by_score(service, tmp_path / "labels") == {90: (0, 1)}

    submit_form = submit_stale_form if is_first_withdrawn else second_console.load_label_form(1)
    for _ in range(2):
        assert "2 readers" not in submit_form("withdraw").text
    assert export_labels_by_score(service, tmp_path / "labels") == {90: (0 if is_first_withdrawn else 1, 1)}


def test_reader_without_a_label_cannot_withdraw_that_of_another(service, console):
    service.receive_objects(make_scored_film(1, score=90))
    console.submit_label(1, "agree")
    other_console = ConsoleClient(service.config, service.database, Actor("an", "192.0.2.7"))

    assert "Withdraw label" not in other_console.get_text("/console/studies/1")
    other_console.submit_label(1, "withdraw")
    assert "reader: pneumonia" in console.get_text("/")


def test_label_applies_to_displayed_film_and_prediction_after_rescoring(service, console, tmp_path):
    service.receive_objects(make_scored_film(1, score=20))
    submit_stale_form = console.load_label_form(1)

    # A second film now decides the study, and another bundle scores the first as positive.
    service.receive_objects(make_scored_film(1, score=90))
    service.worker.bundle_id = "second"
    positive_analysis = service.worker.analyse_film(save_dataset(make_scored_film(1, score=70), tmp_path / "film.dcm"))
    service.worker.analyse_film = lambda path: positive_analysis
    with service.database.transaction() as db:
        instances.requeue_instance(db, 1)
    service.run_until_idle()

    assert submit_stale_form("agree", bundle="third").status_code == 404
    submit_stale_form("agree")
    assert export_labels_by_score(service, tmp_path / "labels") == {20: (0, 0)}
    page_text = console.get_text("/console/studies/1?film=1")
    assert "Pneumonia: present AI result on film 1" in page_text
    assert "when an earlier model said absent" in page_text


def test_retention_purges_labelled_films_and_status_warns_until_labels_are_exported(service, console, tmp_path):
    output_directory = tmp_path / "labels"
    second_film = make_scored_film(2, score=20)
    service.receive_objects(make_scored_film(1, score=90), second_film)
    service.deliver_reports()
    console.submit_label(1, "agree")
    assert list_export_warnings(service) == []

    with service.database.transaction() as db:
        db.execute("UPDATE studies SET last_event_at = last_event_at - ?", (24 * DAY_S,))
    assert list_export_warnings(service) == ["1 label"]
    assert export_labels_by_score(service, output_directory) == {90: (1, 1)}
    assert list_export_warnings(service) == []

    console.submit_label(2, "disagree")
    service.run_retention(days=7)
    assert service.spooled_patient_numbers == []
    assert list_export_warnings(service) == ["1 label"]
    assert "read pneumonia" in console.get_text("/console/studies/2")
    assert export_labels_by_score(service, output_directory) == {90: (1, 1)}
    assert list_export_warnings(service) == []

    (missing_row,) = read_csv(output_directory / "missing.csv")
    assert missing_row["sop_instance_uid"] == second_film.SOPInstanceUID
    save_dataset(second_film, output_directory / missing_row["file"])
    assert export_labels_by_score(service, output_directory) == {90: (1, 1), 20: (1, 0)}
    assert read_csv(output_directory / "missing.csv") == []


def test_export_refuses_to_overwrite_labels_from_another_source(service, console, tmp_path):
    output_directory = tmp_path / "labels"
    service.receive_objects(make_scored_film(1))
    with pytest.raises(SetupError, match="no film from that period has a label"):
        export_labels(service.database, output_directory, since=0)

    console.submit_label(1, "agree")
    export_labels(service.database, output_directory, since=0)
    shutil.copy(output_directory / "labels.csv", tmp_path)
    with pytest.raises(SetupError, match="may hold labels"):
        export_labels(service.database, tmp_path, since=0)
    with open_database_exclusive(tmp_path / "other") as database, pytest.raises(SetupError, match="may hold labels"):
        export_labels(database, output_directory, since=0)


def test_adapt_scorer_learns_from_exported_labels(service, console, tmp_path, tiny_bundle):
    # The predictions are independent of the truth, so only the labels separate the classes.
    for study in range(1, 25):
        has_pneumonia = study % 2
        predicted_positive = study // 2 % 2
        pixels = make_labelled_pixels(study, has_pneumonia)
        service.receive_objects(make_chest_film(study, pixels=pixels, InstanceNumber=90 if predicted_positive else 0))
        console.submit_label(study, "agree" if has_pneumonia == predicted_positive else "disagree")
    (tmp_path / "cxrd.toml").write_text(format_toml({"bundle": "b", "state_dir": "state"}))
    output = run_cxrd(tmp_path, "cases", "--labelled", "--out", "labels", "--config", "cxrd.toml").stdout
    assert output.startswith("24 labelled films in labels/labels.csv")
    assert [path for path in (tmp_path / "labels").rglob("*") if path.stat().st_mode & 0o077] == []
    adapt_options = ["--method", "probe", "--bundle", tiny_bundle, "--out", "site"]
    assert run_cxrd(tmp_path, "adapt", "scorer", "labels/labels.csv", *adapt_options).exit_code == 0

    analyzer = Analyzer(tmp_path / "site")
    for seed in range(100, 104):
        has_pneumonia = seed % 2
        path = save_dataset(make_chest_film(pixels=make_labelled_pixels(seed, has_pneumonia)), tmp_path / "unseen.dcm")
        assert analyzer.analyse(path).primary_score.present == bool(has_pneumonia)
