"""Adaptation of a tiny model with random weights, on phantoms whose "pneumonia" it can learn."""

import numpy as np
import pytest

from cxrd_models.adaptation.calibration import OperatingPointTarget, fit_calibration
from cxrd_models.adaptation.classifiers import predict_out_of_fold, split_folds, train_linear_probe
from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle, hash_directory
from cxrd_models.datasets.cohort import embed_cohort, track_silently
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.datasets.labels import read_labelled_images
from cxrd_models.errors import SetupError
from cxrd_models.results import PRIMARY_FINDING, Population
from tests.support.images import make_chest_film
from tests.support.in_process_cli import run_cxrd
from tests.support.labelled_images import write_labelled_images
from tests.support.scorer_bundles import adapt_bundle, load_analyzer_without_drafter, load_scorer


def load_adult_classifier(bundle_directory):
    return load_scorer(bundle_directory).get_classifier(Population.ADULT)


def load_cohort(table_path, bundle_directory):
    images, cache = read_labelled_images(table_path), EmbeddingCache(Bundle(bundle_directory))
    cohort, _ = embed_cohort(images, cache, load_scorer(bundle_directory), "single", track_silently)
    return cohort


def predict_with_analyzer(bundle_directory, table_path):
    """Return the daemon's prediction for each film in the table, and the labels."""
    analyzer, images = load_analyzer_without_drafter(bundle_directory), read_labelled_images(table_path)
    predictions = [analyzer.analyse(image.path).primary_score.present for image in images]
    return np.array(predictions), np.array([image.pneumonia for image in images])


def write_minimal_table(path, images, labels):
    """Write a label table without patient IDs, ages or other observations."""
    rows = [f"{image.path},{int(label)}" for image, label in zip(images, labels, strict=True)]
    path.write_text("\n".join(["file,pneumonia", *rows]))
    return path


@pytest.fixture(scope="module")
def zero_shot_accuracy(tiny_bundle, held_out_table):
    predictions, labels = predict_with_analyzer(tiny_bundle, held_out_table)
    return (predictions == labels).mean()


@pytest.mark.parametrize("method", ["probe", "knn", "auto"])
def test_trained_head_classifies_held_out_films_in_new_private_bundle(
    training_table, held_out_table, tiny_bundle, zero_shot_accuracy, tmp_path, method
):
    original_digests = hash_directory(tiny_bundle)
    adapted_bundle = adapt_bundle(training_table, method, tiny_bundle, tmp_path / "new")
    predictions, labels = predict_with_analyzer(adapted_bundle, held_out_table)
    assert zero_shot_accuracy < 0.7
    assert (predictions == labels).mean() > 0.9
    assert hash_directory(tiny_bundle) == original_digests
    assert not any(path.stat().st_mode & 0o077 for path in [adapted_bundle, *adapted_bundle.rglob("*")])


def test_prompts_method_selects_type_with_best_auroc(training_table, tiny_bundle, tmp_path):
    selected = load_adult_classifier(adapt_bundle(training_table, "prompts", tiny_bundle, tmp_path / "prompts"))
    default = load_adult_classifier(adapt_bundle(training_table, "threshold", tiny_bundle, tmp_path / "threshold"))
    assert default.head == "combined" != selected.head
    assert selected.pneumonia.auroc > default.pneumonia.auroc


def test_threshold_method_reaches_target_sensitivity(probe_bundle, held_out_table, tmp_path):
    target = OperatingPointTarget(sensitivity=0.75)
    adapted_bundle = adapt_bundle(held_out_table, "threshold", probe_bundle, tmp_path / "new", target=target)
    predictions, labels = predict_with_analyzer(adapted_bundle, held_out_table)
    assert predictions[labels].mean() == 0.75


def test_auto_method_keeps_zero_shot_when_no_method_is_better(training_table, tiny_bundle, tmp_path):
    cohort = load_cohort(training_table, tiny_bundle)
    zero_shot_logits = load_scorer(tiny_bundle).get_head(Population.ADULT).compute_logits(cohort.embeddings)
    images = [sample.image for sample in cohort.samples]
    table_path = write_minimal_table(tmp_path / "films.csv", images, zero_shot_logits > np.median(zero_shot_logits))
    classifier = load_adult_classifier(adapt_bundle(table_path, "auto", tiny_bundle, tmp_path / "new"))
    assert (classifier.head, classifier.calibrated) == ("combined", True)


def test_folds_partition_films_and_share_no_patient(training_table, tiny_bundle):
    cohort = load_cohort(training_table, tiny_bundle)
    assert len(set(cohort.patients)) == len(cohort) / 2
    folds = split_folds(cohort)
    assert sorted(index for _, test_indices in folds for index in test_indices) == list(range(len(cohort)))
    for train_indices, test_indices in folds:
        assert set(cohort.patients[train_indices]).isdisjoint(cohort.patients[test_indices])


def test_each_population_has_separate_classifier(probe_bundle, write_file, tmp_path):
    child_film = write_file(make_chest_film(PatientAge="004Y"))
    unknown_age_film = write_file(make_chest_film(PatientAge=None, PatientBirthDate=None))
    analyzer = Analyzer(probe_bundle)
    child, adult = analyzer.analyse(child_film), analyzer.analyse(unknown_age_film)
    assert (child.population, child.age_known, child.primary_score.calibrated) == ("child", True, False)
    assert (adult.population, adult.age_known, adult.primary_score.calibrated) == ("adult", False, True)

    children_table = write_labelled_images(tmp_path, range(3000, 3040), age=lambda _seed: 3)
    analyzer = Analyzer(adapt_bundle(children_table, "knn", probe_bundle, tmp_path / "new"))
    child_score = analyzer.analyse(child_film).primary_score
    adult_score = analyzer.analyse(unknown_age_film).primary_score
    assert child_score.calibrated
    assert child_score.threshold != adult_score.threshold
    assert adult_score == adult.primary_score


def test_observation_without_image_signal_has_low_auroc(probe_bundle):
    assert load_adult_classifier(probe_bundle).observations["Lung Lesion"].auroc < 0.8


@pytest.mark.parametrize(
    ("auroc", "films_per_class", "expected_findings"),
    [(0.81, 1000, ["Pleural Effusion"]), (0.799, 10**6, []), (0.81, 50, [])],
)
def test_secondary_finding_is_scored_only_when_validated_for_population(
    probe_bundle, auroc, films_per_class, expected_findings
):
    scorer = load_scorer(probe_bundle)
    classifier = scorer.get_classifier(Population.ADULT)
    calibration = classifier.observations["Pleural Effusion"].model_copy(
        update={"auroc": auroc, "positives": films_per_class, "negatives": films_per_class}
    )
    observations = {"Pleural Effusion": calibration, "No Finding": calibration}
    scorer.fitted_parameters.classifiers[Population.ADULT] = classifier.model_copy(
        update={"observations": observations}
    )
    embedding = np.eye(64)[0]

    adult_scores = scorer.score_findings(embedding, Population.ADULT)
    assert len(adult_scores) == 13
    assert [finding for finding, score in adult_scores.items() if score] == [PRIMARY_FINDING, *expected_findings]
    child_scores = scorer.score_findings(embedding, Population.CHILD)
    assert [finding for finding, score in child_scores.items() if score] == [PRIMARY_FINDING]


def test_threshold_uses_out_of_fold_logits_for_training_films(probe_bundle, training_table, tmp_path):
    original = load_adult_classifier(probe_bundle)
    assert load_adult_classifier(adapt_bundle(training_table, "threshold", probe_bundle, tmp_path / "same")) == original

    # Without their patient IDs, the training films are recognised by their content.
    images = read_labelled_images(training_table)
    table_path = write_minimal_table(tmp_path / "films.csv", images, [image.pneumonia for image in images])
    refitted = load_adult_classifier(adapt_bundle(table_path, "threshold", probe_bundle, tmp_path / "new"))
    cohort = load_cohort(table_path, probe_bundle)
    logits, _ = predict_out_of_fold(cohort, train_linear_probe)
    assert refitted.pneumonia == fit_calibration(logits, cohort.labels, OperatingPointTarget())
    assert refitted.observations == original.observations != {}


def test_head_gets_no_threshold_when_no_better_than_chance(probe_bundle, held_out_table, tmp_path, caplog):
    images = read_labelled_images(held_out_table)
    inverted_table = write_minimal_table(tmp_path / "films.csv", images, [not image.pneumonia for image in images])
    classifier = load_adult_classifier(adapt_bundle(inverted_table, "threshold", probe_bundle, tmp_path / "new"))
    assert (classifier.calibrated, classifier.pneumonia.threshold) == (False, 0.5)
    for warning in ("no better than chance", "no longer calibrated", "64 films have no `patient_id`", "no `age`"):
        assert warning in caplog.text


def test_unreadable_film_is_excluded_with_warning(tiny_bundle, tmp_path, caplog):
    table_path = write_labelled_images(tmp_path, range(30))
    (tmp_path / "3.png").write_text("not an image")
    classifier = load_adult_classifier(adapt_bundle(table_path, "probe", tiny_bundle, tmp_path / "new"))
    assert (classifier.pneumonia.positives, classifier.pneumonia.negatives) == (14, 15)
    assert "Excluded 1 of 30 films, the first on line 5" in caplog.text


@pytest.mark.parametrize(
    ("seeds", "table_options", "message"),
    [
        (range(0, 60, 2), {}, "0 films with pneumonia and 30 without"),
        (range(18), {}, "9 films with pneumonia and 9 without"),
        (range(40), {"patient": lambda seed: seed % 4}, "from 5 or more patients"),
        (range(28), {"age": lambda seed: 3 if seed < 14 else 50}, "adult, 7 with pneumonia and 7 without; child, 7"),
    ],
)
def test_adaptation_fails_without_output_when_labels_are_too_few(tiny_bundle, tmp_path, seeds, table_options, message):
    table_path = write_labelled_images(tmp_path / "films", seeds, **table_options)
    with pytest.raises(SetupError, match=message):
        adapt_bundle(table_path, "probe", tiny_bundle, tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["films"]


def test_commands_log_to_stderr_and_print_metrics_to_stdout(
    training_table, held_out_table, tiny_bundle, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("cxrd_models.evaluation.metrics.BOOTSTRAP_RESAMPLE_COUNT", 20)

    options = ("--sensitivity", 0.95, "--bundle", tiny_bundle, "--out", "new")
    assert run_cxrd(tmp_path, "adapt", "scorer", training_table, *options) == (0, "", "")
    assert "cross-validated AUROC: zero-shot" in capsys.readouterr().err

    options = ("--view-films", 2, "--bundle", "new", "--out", "page")
    result = run_cxrd(tmp_path, "evaluate", "scorer", held_out_table, *options)
    assert result.stdout.startswith("adult: AUROC "), result.error
