"""An ONNX classifier as a bundle's scorer, through export, analysis, adaptation and evaluation."""

import shutil

import numpy as np
import pytest
from PIL import Image

from cxrd_export.export import export_bundle, export_recipe
from cxrd_export.recipe import read_recipe
from cxrd_export.training.scorer.adapt import adapt_with_lora
from cxrd_models.adaptation.scorer import AdaptationOptions
from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.errors import BundleError, ExportError, FilmDeclinedError, FilmFailedError, SetupError
from cxrd_models.evaluation.scorer.evaluation import evaluate_bundle_scorer
from cxrd_models.films import read_film
from cxrd_models.results import Population
from cxrd_models.scoring.classifier import ClassifierGraph
from cxrd_models.scoring.heads import apply_sigmoid
from cxrd_models.scoring.test_time_augmentation import make_augmenter
from tests.support.classifiers import IMAGE_SIZE, compute_expected_logits, save_classifier, write_classifier_recipe
from tests.support.labelled_images import write_labelled_images
from tests.support.scorer_bundles import adapt_bundle, load_analyzer_without_drafter, load_scorer, update_manifest


def export_classifier(directory, base_bundle, **keys):
    """Export the recipe with `keys`. The filter and the drafter are copied from `base_bundle`, which is faster."""
    recipe = read_recipe(write_classifier_recipe(directory / "site.toml", base_bundle, **keys))
    base = Bundle(base_bundle)
    return export_recipe(recipe, directory / "bundle", "cpu", copy_pixel_filter_from=base, copy_drafter_from=base).path


def compute_logits(pixels):
    resized = Image.fromarray(pixels).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    return compute_expected_logits(np.asarray(resized) / 255)


@pytest.fixture(scope="module")
def classifier_bundle(tiny_bundle, tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    source_path = save_classifier(directory / "classifier.onnx")
    bundle_directory = export_classifier(directory, tiny_bundle, feature_map_name="cells")
    source_path.unlink()  # the bundle must not depend on it
    return bundle_directory


@pytest.fixture
def bundle_copy(classifier_bundle, tmp_path):
    return shutil.copytree(classifier_bundle, tmp_path / "copy")


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    return write_labelled_images(tmp_path_factory.mktemp("images"), range(48), patient=lambda seed: seed)


@pytest.fixture(scope="module")
def adapted_bundle(classifier_bundle, table_path, tmp_path_factory):
    return adapt_bundle(table_path, "threshold", classifier_bundle, tmp_path_factory.mktemp("adapted") / "bundle")


def test_score_and_description_are_classifier_probabilities(classifier_bundle, table_path):
    film_path = table_path.with_name("1.png")

    analysis = Analyzer(classifier_bundle).analyse(film_path)

    effusion, _, pneumonia = apply_sigmoid(compute_logits(read_film(film_path).picture))
    assert analysis.description == pytest.approx({"Pleural Effusion": effusion, "Pneumonia": pneumonia}, rel=1e-4)
    assert (analysis.primary_score.value, analysis.primary_score.calibrated) == (pytest.approx(pneumonia, 1e-4), False)
    assert analysis.scores["Pleural Effusion"] is None  # not validated
    assert "pneumonia" in analysis.draft.impression.lower()
    assert analysis.provenance.scorer.name == "classifier.onnx"


def test_views_average_logits(bundle_copy, table_path):
    film_path = table_path.with_name("1.png")
    update_manifest(bundle_copy, views="all")

    analysis = load_analyzer_without_drafter(bundle_copy).analyse(film_path)

    pixels = read_film(film_path).picture
    views = [pixels, *map(make_augmenter(pixels), range(1, 64))]
    expected = apply_sigmoid(np.mean([compute_logits(view)[2] for view in views]))
    assert (analysis.views, analysis.primary_score.value) == (64, pytest.approx(expected, rel=1e-4))


def test_pixel_filter_tests_embedding_of_its_own_encoder(bundle_copy, tiny_bundle, table_path):
    rejected_path, accepted_path = table_path.with_name("1.png"), table_path.with_name("0.png")
    encoder = EmbeddingCache(Bundle(tiny_bundle)).encoder
    rejected, accepted = (encoder.embed_image(read_film(path).picture) for path in (rejected_path, accepted_path))
    filter_path = bundle_copy / "scorer/pixel_filter/gate.npz"
    rule = {"directions": [rejected - accepted], "margin": 0, "reasons": ["a lateral view"]}
    np.savez(filter_path, **dict(np.load(filter_path)) | rule)
    update_manifest(bundle_copy)
    analyzer = load_analyzer_without_drafter(bundle_copy)

    assert analyzer.analyse(accepted_path).primary_score
    with pytest.raises(FilmDeclinedError, match="looks like a lateral view"):
        analyzer.analyse(rejected_path)


def test_non_finite_output_fails_film(classifier_bundle, table_path, monkeypatch):
    analyzer = load_analyzer_without_drafter(classifier_bundle)
    monkeypatch.setattr(ClassifierGraph, "compute_outputs", lambda *_: np.array([0, 0, -np.inf]))

    with pytest.raises(FilmFailedError, match="not finite"):
        analyzer.analyse(table_path.with_name("1.png"))


@pytest.mark.parametrize(("directory", "model_name"), [("scorer", "classifier"), ("scorer/pixel_filter", "encoder")])
def test_self_test_covers_both_graphs(bundle_copy, directory, model_name):
    path = bundle_copy / directory / "known_answers.npz"
    known_answers = dict(np.load(path))
    np.savez(path, **known_answers | {"embeddings": known_answers["embeddings"] * 1.05})
    update_manifest(bundle_copy)

    with pytest.raises(BundleError, match=f"{model_name} fails its self-test"):
        load_analyzer_without_drafter(bundle_copy)


def test_threshold_method_calibrates_each_labelled_output(adapted_bundle, table_path):
    analyzer = load_analyzer_without_drafter(adapted_bundle)

    results = [analyzer.analyse(table_path.with_name(f"{seed}.png")).scores for seed in (1, 4)]

    assert [[scores[name].present for name in ("Pneumonia", "Pleural Effusion")] for scores in results] == [
        [True, False],
        [False, True],
    ]
    assert results[0]["Pneumonia"].calibrated
    assert results[0]["Lung Lesion"] is None  # the table labels it, and the classifier has no output for it


@pytest.mark.parametrize(("method", "expected_head"), [("auto", "classifier"), ("probe", "probe")])
def test_heads_are_fitted_on_logits(classifier_bundle, table_path, tmp_path, method, expected_head):
    scorer = load_scorer(adapt_bundle(table_path, method, classifier_bundle, tmp_path / "adapted"))

    classifier = scorer.get_classifier(Population.ADULT)
    assert (classifier.head, classifier.calibrated) == (expected_head, True)


def test_rebuild_keeps_filter_and_thresholds(adapted_bundle, tmp_path):
    rebuilt_bundle = export_bundle(str(adapted_bundle), tmp_path / "rebuilt")

    assert rebuilt_bundle.provenance.scorer == Bundle(adapted_bundle).provenance.scorer
    assert sorted(path.name for path in (rebuilt_bundle.path / "scorer/pixel_filter").glob("[gt]*")) == ["gate.npz"]


def test_changed_preprocessing_drops_thresholds_and_cached_logits(adapted_bundle, table_path, tmp_path):
    bundle_directory = export_classifier(tmp_path, adapted_bundle, source=None, range=[0, 2])

    assert not load_scorer(bundle_directory).is_calibrated(Population.ADULT)
    with EmbeddingCache(Bundle(bundle_directory)).open_film(table_path.with_name("1.png")) as film:
        assert not film.embeddings


def test_feature_map_gives_patch_features_in_row_major_order(classifier_bundle):
    pixels = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    pixels[4:8, 12:16] = 255

    _, patch_features = EmbeddingCache(Bundle(classifier_bundle)).encoder.embed_with_patches(pixels)

    assert (patch_features.shape, patch_features.argmax()) == ((64, 1), 1 * 8 + 3)


def test_evaluation_omits_prompts(adapted_bundle, table_path, tmp_path, monkeypatch):
    monkeypatch.setattr("cxrd_models.evaluation.scorer.evaluation.render_plot", lambda *_: "")  # plots take seconds

    result = evaluate_bundle_scorer(table_path, Bundle(adapted_bundle), tmp_path, augmented_film_count=2)

    adults = result["populations"]["adult"]
    assert (adults["pneumonia"]["auroc"], adults["prompts"]) == (1, {})
    assert list(adults["views"]["prompts"]) == ["classifier"]
    assert list(adults["methods"][0]) == ["labels", "zero-shot", "probe"]
    assert "has no prompts" in (tmp_path / "evaluation.html").read_text()


@pytest.mark.parametrize(
    ("method", "options"), [("prompts", {}), ("knn", {}), ("threshold", {"report_prompts": "own.csv"})]
)
def test_method_that_needs_prompts_is_refused(classifier_bundle, table_path, tmp_path, method, options):
    with pytest.raises(SetupError, match=r"classifier\.onnx, is a classifier"):
        adapt_bundle(table_path, method, classifier_bundle, tmp_path / "adapted", **options)

    assert not any(tmp_path.iterdir())


def test_lora_is_refused(classifier_bundle, tmp_path):
    with pytest.raises(SetupError, match="`lora` needs a vision-language model"):
        adapt_with_lora([], Bundle(classifier_bundle), tmp_path / "adapted", AdaptationOptions())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source": "./absent.onnx"}, "There is no file"),
        ({"source": "absent.onnx"}, "There is no file"),
        ({"source": "."}, "There is no file"),
        ({"sha256": {"classifier.onnx": "00"}}, "does not match the recipe's `sha256`"),
    ],
)
def test_export_rejects_wrong_source(tiny_bundle, tmp_path, keys, message):
    save_classifier(tmp_path / "classifier.onnx")

    with pytest.raises(ExportError, match=message):
        export_classifier(tmp_path, tiny_bundle, **keys)
