"""What happens to fitted parameters when a bundle is exported again."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from cxrd_models.bundle.reader import Bundle
from cxrd_models.results import Population
from tests.support.labelled_images import write_labelled_images
from tests.support.scorer_bundles import adapt_bundle, load_scorer


@pytest.fixture(scope="module")
def export_bundle():
    """Import `export_bundle` only when a test runs, so that collecting this file does not load PyTorch."""
    from cxrd_export.export import export_bundle

    return export_bundle


def test_gpu_export_defaults_to_adaptive_augmentation(export_bundle, tiny_bundle, tmp_path):
    assert export_bundle(str(tiny_bundle), tmp_path / "new", "cuda").manifest.scorer.views == "adaptive"


def test_gpu_export_keeps_fit_and_augmentation_mode(export_bundle, probe_bundle, tmp_path):
    exported = export_bundle(str(probe_bundle), tmp_path / "new", "cuda")
    assert (exported.manifest.scorer.views, exported.manifest.private) == ("single", True)
    expected_classifiers = load_scorer(probe_bundle).fitted_parameters.classifiers
    assert load_scorer(exported.path).fitted_parameters.classifiers == expected_classifiers
    assert not exported.path.stat().st_mode & 0o077


def test_new_augmentation_mode_is_uncalibrated_until_refitted(export_bundle, probe_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("cxrd_models.scoring.test_time_augmentation.AUGMENTATION_COUNT", 8)
    exported = export_bundle(str(probe_bundle), tmp_path / "adaptive", views="adaptive")
    assert exported.manifest.scorer.views == "adaptive"
    scorer = load_scorer(exported.path)
    assert scorer.get_classifier(Population.ADULT).head == "probe"
    assert not scorer.is_calibrated(Population.ADULT)

    table_path = write_labelled_images(tmp_path, range(4000, 4020))
    refitted_bundle = adapt_bundle(table_path, "threshold", exported.path, tmp_path / "refitted")
    assert load_scorer(refitted_bundle).is_calibrated(Population.ADULT)


def test_export_drops_fit_when_weights_change(export_bundle, probe_bundle, tmp_path, caplog):
    from tests.support.weights import save_siglip

    save_siglip(tmp_path / "other", seed=1)
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text(f'extends = "{probe_bundle}"\n[scorer]\nsource = "./other"\nsha256 = {{}}')
    exported = export_bundle(str(recipe_path), tmp_path / "new")
    assert load_scorer(exported.path).fitted_parameters.classifiers == {}
    assert "fitted on other weights or prompts" in caplog.text


def test_export_with_site_fit_is_private_and_uncalibrated_when_scores_shift(
    export_bundle, probe_bundle, tiny_bundle, tmp_path
):
    parameters = load_scorer(probe_bundle).fitted_parameters
    weights = parameters.heads[Population.ADULT].weights * parameters.classifiers[Population.ADULT].pneumonia.slope
    one_logit_shift = weights / (weights @ weights)
    fit_directory = shutil.copytree(probe_bundle / "scorer" / "fit", tmp_path / "fit")  # keeps the private mode
    replace(parameters, sample_embeddings=parameters.sample_embeddings + one_logit_shift).save(fit_directory)
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text(f'extends = "{tiny_bundle}"\n[scorer]\nfit = "fit"')

    exported = export_bundle(str(recipe_path), tmp_path / "new")
    assert not Bundle(tiny_bundle).manifest.private
    assert exported.manifest.private
    scorer = load_scorer(exported.path)
    assert scorer.get_classifier(Population.ADULT).head == "probe"
    assert not scorer.is_calibrated(Population.ADULT)


def test_site_report_prompts_change_only_adult_head_and_survive_export(
    export_bundle, training_table, tiny_bundle, tmp_path
):
    rows = [f"{index % 2};{'Opacity' if index % 2 else 'Clear'} {'x' * index}.;Done." for index in range(10)]
    reports_path = tmp_path / "reports.csv"
    reports_path.write_text("\n".join(["Pneumonia;Findings;Impression", *rows]))
    site_bundle = adapt_bundle(training_table, "threshold", tiny_bundle, tmp_path / "site", report_prompts=reports_path)
    exported_bundle = export_bundle(str(site_bundle), tmp_path / "new").path

    original, adapted, exported = (load_scorer(bundle) for bundle in (tiny_bundle, site_bundle, exported_bundle))
    assert not np.allclose(original.get_head(Population.ADULT).weights, adapted.get_head(Population.ADULT).weights)
    assert np.allclose(original.get_head(Population.CHILD).weights, adapted.get_head(Population.CHILD).weights)
    for population in Population:
        assert np.allclose(adapted.get_head(population).weights, exported.get_head(population).weights)
    assert exported.is_calibrated(Population.ADULT)
