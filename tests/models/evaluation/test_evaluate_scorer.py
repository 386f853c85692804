import base64
import csv
import json
import re
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets.labels import read_labelled_images
from cxrd_models.errors import SetupError
from cxrd_models.evaluation import metrics
from cxrd_models.evaluation.scorer import evaluation
from cxrd_models.evaluation.scorer.evaluation import evaluate_bundle_scorer
from cxrd_models.evaluation.scorer.summary import format_summary
from tests.support.images import make_chest_film, save_dataset
from tests.support.labelled_images import write_labelled_images
from tests.support.scorer_bundles import adapt_bundle, load_analyzer_without_drafter, update_manifest


@pytest.fixture(scope="module")
def bundle(training_table, tiny_bundle, tmp_path_factory):
    """An adapted bundle in which pleural effusion is marked as validated, which random weights cannot achieve."""
    directory = adapt_bundle(training_table, "prompts", tiny_bundle, tmp_path_factory.mktemp("adapted") / "bundle")
    rules_path = directory / "scorer/fit/rules.json"
    content = json.loads(rules_path.read_text())
    content["rules"]["adult"]["observations"]["Pleural Effusion"]["auroc"] = 0.99
    rules_path.write_text(json.dumps(content))
    update_manifest(directory)
    return Bundle(directory)


@pytest.fixture(scope="module")
def output_directory(held_out_table, bundle, tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation")
    evaluate_bundle_scorer(held_out_table, bundle, directory, subgroup_columns=["Ward"], augmented_film_count=6)
    return directory


@pytest.fixture(scope="module")
def adult_result(output_directory):
    return json.loads((output_directory / "evaluation.json").read_text())["populations"]["adult"]


@pytest.fixture
def _skip_slow_steps(monkeypatch):
    """Skip the plots, the cross-validation and most of the bootstrap, for tests that check none of them."""
    monkeypatch.setattr(evaluation, "has_enough_samples", lambda _cohort: False)
    monkeypatch.setattr(evaluation, "render_plot", lambda *_: "")
    monkeypatch.setattr(metrics, "BOOTSTRAP_RESAMPLE_COUNT", 2)


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_metrics_match_analyzer_scores(adult_result, bundle, held_out_table):
    analyzer, images = load_analyzer_without_drafter(bundle.path), read_labelled_images(held_out_table)
    scores = [analyzer.analyse(image.path).primary_score for image in images]
    labels = [image.pneumonia for image in images]
    actual = adult_result["pneumonia"]
    assert actual["auroc"] == pytest.approx(roc_auc_score(labels, [score.value for score in scores]), abs=1e-4)
    assert actual["accuracy"] == pytest.approx(np.equal(labels, [score.present for score in scores]).mean(), abs=1e-4)
    lower_bound, upper_bound = actual["intervals"]["accuracy"]
    assert lower_bound < actual["accuracy"] < upper_bound < lower_bound + 0.45
    assert sum(score_bin["films"] for score_bin in adult_result["calibration"]["bins"]) == len(images)


@pytest.mark.parametrize(("finding", "prefix"), [("Pneumonia", ""), ("Pleural Effusion", "pleural_effusion_")])
def test_predictive_values_and_worst_misses_follow_from_film_table(output_directory, adult_result, finding, prefix):
    rows = read_rows(output_directory / "films.csv")
    actual = adult_result["observations"].get(finding, adult_result["pneumonia"])
    misses = json.loads((output_directory / "evaluation.json").read_text())["misses"][finding]
    page = (output_directory / "evaluation.html").read_text()

    for metric, is_present, label in (("ppv", "true", "positive"), ("npv", "false", "negative")):
        predicted_rows = [row for row in rows if row[f"{prefix}present"] == is_present]
        wrong_rows = [row for row in predicted_rows if row[f"{prefix}label"] != label]
        wrong_rows.sort(key=lambda row: float(row[f"{prefix}score"]), reverse=metric == "ppv")
        listed_misses = misses["false_positives" if metric == "ppv" else "false_negatives"]
        assert actual[metric] == pytest.approx(1 - len(wrong_rows) / len(predicted_rows), abs=1e-4)
        assert actual["intervals"][metric][0] <= actual[metric] <= actual["intervals"][metric][1]
        assert [miss["file"] for miss in listed_misses] == [row["file"] for row in wrong_rows[:6]]
        assert all(f'line {miss["line"]}" src="data:image/jpeg' in page for miss in listed_misses)
    assert finding != "Pneumonia" or any(misses.values())


@pytest.mark.usefixtures("_skip_slow_steps")
def test_mined_labels_are_marked_and_uncertain_films_are_scored_apart(bundle, tmp_path):
    write_labelled_images(tmp_path, range(2000, 2004))
    (tmp_path / "bad.png").write_text("not an image")
    (tmp_path / "films.csv").write_text(
        table_text := "file,patient_id,pneumonia,report\n2000.png,=1+1,,<i>Pneumonia</i> & <x>.\n"
        "2001.png,b,,Possible pneumonia.\nbad.png,c,,Clear lungs.\n2002.png,d,0,Pneumonia.\n2003.png,e,,"
    )

    result = evaluate_bundle_scorer(tmp_path / "films.csv", bundle, tmp_path)

    assert (tmp_path / "films.csv").read_text() == table_text
    rows = read_rows(tmp_path / "films.evaluated.csv")
    assert list(rows[0])[:5] == ["file", "patient_id", "label", "score", "present"]
    assert [(row["patient_id"], row["label"], row["label_source"], bool(row["score"])) for row in rows] == [
        ("'=1+1", "positive", "mined", True),
        ("b", "uncertain", "mined", True),
        ("c", "negative", "mined", False),
        ("d", "negative", "reader", True),
    ]
    assert (rows[1]["evidence"], rows[2]["not_scored"]) == ("Possible pneumonia.", "not a DICOM, PNG or JPEG file")
    assert [result["overall"][key] for key in ("positives", "negatives", "mined", "uncertain")] == [1, 1, 1, 1]
    assert result["films"]["unlabelled"] == 1
    assert "(1 mined from reports; 1 more are uncertain)" in format_summary(result)
    assert (tmp_path / "films.evaluated.csv").stat().st_mode & 0o077 == 0


@pytest.mark.usefixtures("_skip_slow_steps")
def test_groups_come_from_any_dicom_attribute_and_validated_finding_needs_no_labels(bundle, tmp_path):
    for seed in range(2):
        dataset = make_chest_film(
            seed, StationName=f"Room{seed}", ViewPosition=["PA", "AP"][seed], PatientID=f"P{seed}"
        )
        dataset.add_new(0x00091001, "LO", "Private")
        save_dataset(dataset, tmp_path / f"{seed}.dcm")
    (tmp_path / "labels.csv").write_text("file,pneumonia,view\n0.dcm,0,\n1.dcm,1,Supine")
    names = ["view", "Station Name", "BitsAllocated", "(0009,1001)"]

    result = evaluate_bundle_scorer(tmp_path / "labels.csv", bundle, tmp_path, names)["populations"]["adult"]

    groups = [list(subgroups["groups"]) for subgroups in result["subgroups"].values()]
    assert groups[2:] == [["pa", "supine"], ["room0", "room1"], ["16"], ["private"]]
    assert [(row["patient_id"], row["station_name"]) for row in read_rows(tmp_path / "films.csv")] == [
        ("P0", "Room0"),
        ("P1", "Room1"),
    ]
    effusion = result["observations"]["Pleural Effusion"]
    assert (effusion["validated"], effusion["positives"], effusion["auroc"]) == (True, 0, None)


@pytest.mark.usefixtures("_skip_slow_steps")
def test_baseline_comparison_lists_every_changed_decision(
    bundle, tiny_bundle, held_out_table, output_directory, tmp_path
):
    baseline_bundle = Bundle(tiny_bundle)
    result = evaluate_bundle_scorer(held_out_table, bundle, tmp_path, baseline_bundle=baseline_bundle)
    changes, page = read_rows(tmp_path / "changed_decisions.csv"), (tmp_path / "evaluation.html").read_text()
    baseline_result = evaluate_bundle_scorer(held_out_table, baseline_bundle, tmp_path)

    expected_effects = {
        row["file"]: "better" if (row["present"] == "true") == (row["label"] == "positive") else "worse"
        for row, baseline_row in zip(
            read_rows(output_directory / "films.csv"), read_rows(tmp_path / "films.csv"), strict=True
        )
        if row["present"] != baseline_row["present"]
    }
    assert expected_effects
    assert {row["file"]: row["effect"] for row in changes if row["finding"] == "Pneumonia"} == expected_effects
    new_decisions = {(row["baseline_decision"], row["decision"]) for row in changes if row["finding"] != "Pneumonia"}
    assert new_decisions == {("not assessed", "positive")}
    (paired,) = result["comparison"]["populations"]["adult"].values()
    expected_difference = result["overall"]["auroc"] - baseline_result["overall"]["auroc"]
    assert paired["difference"]["auroc"] == pytest.approx(expected_difference, abs=1e-4)
    assert f"AUROC {expected_difference:+.3f} (" in format_summary(result)
    assert "Against the baseline" in page
    assert not (tmp_path / "changed_decisions.csv").exists()


def test_paired_interval_resamples_same_patients_for_both_bundles(monkeypatch):
    monkeypatch.setattr(metrics, "BOOTSTRAP_RESAMPLE_COUNT", 200)
    rng = np.random.default_rng(0)
    labels = np.arange(100) % 2 == 0
    scores = labels + rng.normal(size=100)

    def compare_copies(copy_count, other_scores):
        arrays = [(np.arange(100).astype(str), labels, values, values > 0.5) for values in (scores, other_scores)]
        outcomes = [metrics.Outcomes(*(np.repeat(array, copy_count) for array in row)) for row in arrays]
        return metrics.compare_paired_metrics(*outcomes)["difference"]["intervals"]["auroc"]

    assert compare_copies(1, scores) == [0, 0]
    assert compare_copies(1, scores - 0.1 * labels)[0] > 0
    assert compare_copies(5, scores - 0.1 * labels) == compare_copies(1, scores - 0.1 * labels)


def test_result_compares_prompt_types_and_augmentation_modes(adult_result):
    assert len(adult_result["prompts"]) == len(adult_result["views"]["prompts"]) == 12
    assert list(adult_result["views"]["prompts"]["combined"]) == ["single", "all", "filtered"]
    assert adult_result["views"]["films"] == 6


def test_result_has_learning_curves(adult_result):
    first_point, *_, last_point = adult_result["methods"]
    assert first_point["labels"] == 6 < last_point["labels"]
    assert last_point["probe"]["mcc"] > last_point["zero-shot"]["mcc"] == first_point["zero-shot"]["mcc"]


def test_result_has_subgroup_gaps(adult_result):
    subgroups = adult_result["subgroups"]
    assert list(subgroups) == ["sex", "age", "ward"]
    assert list(subgroups["age"]["groups"]) == ["over 62", "up to 62"]
    by_sex = subgroups["sex"]
    expected_gap = abs(by_sex["groups"]["female"]["mcc"] - by_sex["groups"]["male"]["mcc"])
    assert by_sex["gaps"]["this bundle"]["mcc"] == pytest.approx(expected_gap, abs=1e-4)


def test_page_is_self_contained_and_escapes_table_text(output_directory):
    page = (output_directory / "evaluation.html").read_text()
    urls = re.findall(r'(?:src|href)="([^"]*)"', page)
    plots = [url for url in urls if not url.startswith("data:image/jpeg;base64,")]
    assert len(plots) == 5
    assert all(b"<svg" in base64.b64decode(url.removeprefix("data:image/svg+xml;base64,")) for url in plots)
    assert "ward: &lt;b&gt;$a" in page
    assert "<b>" not in page
    assert 'class="warning"' not in page


@pytest.mark.usefixtures("_skip_slow_steps")
def test_evaluation_warns_when_patients_overlap_training_set(bundle, tmp_path, caplog):
    result = evaluate_bundle_scorer(write_labelled_images(tmp_path, range(140, 180)), bundle, tmp_path / "output")
    warning = result["warnings"][0]
    assert "trained on 10 of these 20 patients" in warning
    assert warning in caplog.text
    assert warning in (tmp_path / "output" / "evaluation.html").read_text()


def test_evaluation_of_few_dicom_films_reads_age_and_sex_from_headers(bundle, tmp_path):
    for seed, attributes in enumerate([{}, {}, {"PatientAge": "002Y"}, {"ViewPosition": "LL"}]):
        save_dataset(make_chest_film(seed, **attributes), tmp_path / f"{seed}.dcm")
    (tmp_path / "films.csv").write_text("file,pneumonia\n0.dcm,0\n1.dcm,1\n2.dcm,1\n3.dcm,0")
    result = evaluate_bundle_scorer(tmp_path / "films.csv", bundle, tmp_path / "output", augmented_film_count=40)
    assert [film["line"] for film in result["films"]["left_out"]] == [5]
    assert list(result["populations"]["adult"]["subgroups"]["sex"]["groups"]) == ["female"]
    child_result = result["populations"]["child"]
    assert (child_result["pneumonia"]["positives"], child_result["pneumonia"]["auroc"]) == (1, None)
    assert child_result["methods"] == []


def test_evaluation_rejects_single_class_or_unknown_column(bundle, held_out_table, tmp_path):
    with pytest.raises(SetupError, match="one class only"):
        evaluate_bundle_scorer(write_labelled_images(tmp_path, [1, 3, 5]), bundle, tmp_path / "output")
    with pytest.raises(SetupError, match="no values in a column `race`"):
        evaluate_bundle_scorer(held_out_table, bundle, tmp_path / "output", subgroup_columns=["race"])


@pytest.mark.usefixtures("_skip_slow_steps")
def test_peak_memory_does_not_include_pixels_of_every_film(tiny_bundle, tmp_path):
    def measure_peak_bytes(film_count):
        directory = tmp_path / str(film_count)
        table_path = write_labelled_images(directory, range(film_count))
        for image in read_labelled_images(table_path):
            # The width differs between the runs, so that neither finds its films in the cache.
            Image.open(image.path).resize((512 + film_count, 512)).save(image.path, compress_level=1)
        tracemalloc.start()
        try:
            adapt_bundle(table_path, "knn", tiny_bundle, directory / "bundle")
            evaluate_bundle_scorer(table_path, Bundle(tiny_bundle), directory / "output")
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        return peak_bytes

    bytes_per_film = (measure_peak_bytes(120) - measure_peak_bytes(20)) / 100
    assert bytes_per_film < 512 * 512 / 20
