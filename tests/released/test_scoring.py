"""Released names of the film API, the bundle's files, the label table and `cxrd evaluate scorer`."""

import hashlib
import json

import numpy as np
import pytest

from cxrd_models import errors, films
from cxrd_models.adaptation.scorer import AdaptationOptions, adapt_scorer
from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets.labels import read_labelled_images
from cxrd_models.evaluation.scorer.evaluation import evaluate_bundle_scorer
from tests.support.images import make_chest_film, save_dataset
from tests.support.labelled_images import write_labelled_images

METRIC_KEYS = {"auroc", "accuracy", "tpr", "tnr", "mcc"}
RESULT_KEYS = METRIC_KEYS | {"positives", "negatives"}
CALIBRATION_KEYS = {"slope", "intercept", "threshold", "auroc", "positives", "negatives"}
PROMPT_TYPES = [
    *("template 1", "template 2", "template 3", "template 4", "template 5"),
    *("findings", "impression", "findings+impression", "report", "templates", "reports", "combined"),
]
PARITY = {"measure": "distance", "value": 0.0, "limit": 0.1, "device": "cpu"}
MANIFEST_CONTENT = {
    "format_version": 1,
    "name": "example",
    "caveat": None,
    "private": False,
    "device": "cpu",
    "scorer": {
        "source": {"name": "encoder", "manufacturer": "Example", "licence": "MIT"},
        "precision": "int8",
        "image_parity": PARITY,
        "text_parity": PARITY,
        "image_size": 224,
        "resampling": 3,
        "logit_scale": 10.0,
        "weights_digest": "aa",
        "templates": ["{}"],
        "views": "single",
    },
    "drafter": {
        "source": {"name": "generator", "manufacturer": "Example", "licence": "MIT"},
        "precision": "fp32",
        "parity": PARITY,
        "start_token": 0,
        "end_token": 1,
        "method": {
            "prompt": "mid-m",
            "description": "sentences",
            "shots": 2,
            "text": True,
            "image": True,
            "candidates": 0,
            "prompt_tokens": 1536,
            "max_new_tokens": 96,
        },
    },
    "recipe": {},
    "files": {"scorer/gate.npz": "bb", "drafter/corpus.jsonl": "cc"},
}


def read_json(path):
    return json.loads(path.read_text())


def read_npz_keys(path):
    with np.load(path) as arrays:
        return set(arrays)


def compute_sha256(content):
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@pytest.fixture(scope="module")
def label_table(tmp_path_factory):
    table = write_labelled_images(tmp_path_factory.mktemp("films"), range(97))
    (table.parent / "96.png").write_text("not an image")
    return table


@pytest.fixture(scope="module")
def probe_bundle(label_table, tiny_bundle, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("probe") / "bundle"
    return adapt_scorer(
        read_labelled_images(label_table), "probe", Bundle(tiny_bundle), output_directory, AdaptationOptions()
    )


def test_film_api_keeps_released_names(tmp_path):
    path = save_dataset(make_chest_film(), tmp_path / "film.dcm")
    film = films.read_film(path)
    assert (film.picture.dtype, film.picture.shape) == (np.uint8, (256, 240))
    assert film.notes == ("no usable VOI LUT or window; the picture's own range is used",)
    assert films.view_film(path).shape == (256, 240)


def test_film_errors_keep_released_names(tmp_path):
    with pytest.raises(errors.FilmDeclinedError):
        films.read_film(save_dataset(make_chest_film(ViewPosition="LL"), tmp_path / "lateral.dcm"))
    with pytest.raises(errors.FilmFailedError):
        films.read_film(save_dataset(make_chest_film(Rows=0), tmp_path / "damaged.dcm"))
    (tmp_path / "empty").touch()
    with pytest.raises(errors.FilmIncompleteError):
        films.read_film(tmp_path / "empty")


def test_manifest_keeps_released_keys_and_digests(tmp_path):
    bundle_id = compute_sha256(MANIFEST_CONTENT)
    (tmp_path / "manifest.json").write_text(json.dumps({"bundle_id": bundle_id, **MANIFEST_CONTENT}))
    bundle = Bundle(tmp_path)
    assert bundle.manifest.model_dump(mode="json") == MANIFEST_CONTENT
    provenance = bundle.provenance
    assert provenance.bundle_id == bundle_id
    assert provenance.scorer.digest == compute_sha256([MANIFEST_CONTENT["scorer"], {"scorer/gate.npz": "bb"}])
    assert provenance.drafter.digest == compute_sha256([MANIFEST_CONTENT["drafter"], {"drafter/corpus.jsonl": "cc"}])


def test_label_table_keeps_released_columns(tmp_path):
    for name in ("a.png", "b.png", "c.png"):
        (tmp_path / name).touch()
    (tmp_path / "films.csv").write_text(
        "file,pneumonia,patient_id,age,sex,labels,source\n"
        "a.png,1,A17,64,F,Pneumonia|Pleural Effusion,north\n"
        "b.png,0,B02,3,M,No Finding,north\n"
        "c.png,0,C03,5,M,No Finding,south\n"
    )
    first, second, third = read_labelled_images(tmp_path / "films.csv")
    assert (first.path.name, first.pneumonia, first.age) == ("a.png", True, 64)
    assert (first.get_cell("patient_id"), first.get_cell("sex")) == ("A17", "F")
    assert second.observations == {"No Finding": True, "Pleural Effusion": False}
    assert third.observations == {"No Finding": True}


def test_bundle_arrays_keep_released_keys(probe_bundle, label_table, tmp_path):
    scorer_directory = probe_bundle.path / "scorer"
    assert read_npz_keys(scorer_directory / "gate.npz") == {"directions", "reasons", "margin", "polarity"}
    assert read_npz_keys(scorer_directory / "prompt_vectors.npz") == {"templates", "reports", "labels"}
    assert read_npz_keys(scorer_directory / "known_answers.npz") == {"pictures", "embeddings"}
    assert read_npz_keys(probe_bundle.path / "drafter/known_answers.npz") == {"prompt", "answer", "probabilities"}
    assert read_npz_keys(scorer_directory / "fit/adult.npz") == {"weights", "bias"}
    knn_bundle = adapt_scorer(
        read_labelled_images(label_table), "knn", probe_bundle, tmp_path / "knn", AdaptationOptions()
    )
    assert read_npz_keys(knn_bundle.path / "scorer/fit/adult.npz") == {"vectors", "labels"}


def test_bundle_json_files_keep_released_keys(probe_bundle):
    scorer_directory = probe_bundle.path / "scorer"
    fit_directory = scorer_directory / "fit"
    assert {path.name for path in fit_directory.iterdir()} == {
        "rules.json",
        "patients.json",
        "samples.npy",
        "adult.npz",
    }
    content = read_json(fit_directory / "rules.json")
    assert set(content) == {"basis", "rules"}
    adult = content["rules"]["adult"]
    assert set(adult) >= {"head", "views", "calibrated", "pneumonia", "observations"}
    assert set(adult["pneumonia"]) == set(adult["observations"]["Pleural Effusion"]) == CALIBRATION_KEYS

    patient_hashes = read_json(fit_directory / "patients.json")
    assert set(patient_hashes) == {"adapter", "head adult", "threshold adult"}
    assert hashlib.sha256(b"P1").hexdigest()[:12] in patient_hashes["head adult"].split(" ")

    report_prompts = (scorer_directory / "report_prompts.jsonl").read_bytes()
    assert list(json.loads(report_prompts.splitlines()[0])) == [
        "origin",
        "pneumonia",
        "findings",
        "impression",
        "report",
    ]
    settings = read_json(probe_bundle.path / "manifest.json")["scorer"]
    basis = [settings["weights_digest"], settings["templates"], hashlib.sha256(report_prompts).hexdigest()]
    assert content["basis"] == compute_sha256(basis)


def test_scorer_evaluation_keeps_released_files_and_keys(probe_bundle, label_table, tmp_path):
    evaluate_bundle_scorer(label_table, probe_bundle, tmp_path, (), 2)
    assert {path.name for path in tmp_path.iterdir()} == {"evaluation.json", "evaluation.html", "films.csv"}
    result = read_json(tmp_path / "evaluation.json")
    assert set(result) >= {"bundle", "films", "warnings", "overall", "populations"}
    assert set(result["bundle"]) == {"bundle_id", "recipe", "scorer", "drafter", "caveat", "views"}
    assert set(result["bundle"]["scorer"]) == {"name", "manufacturer", "digest"}
    assert set(result["films"]) >= {"listed", "scored", "patients", "age_unknown", "mean_views", "left_out"}
    assert set(result["films"]["left_out"][0]) == {"line", "reason"}

    adult = result["populations"]["adult"]
    assert set(adult) >= {
        *("head", "threshold", "calibrated", "pneumonia", "roc", "calibration"),
        *("observations", "methods", "subgroups", "prompts", "views"),
    }
    assert set(adult["pneumonia"]) == set(result["overall"]) >= RESULT_KEYS | {"intervals"}
    assert set(adult["pneumonia"]["intervals"]) >= METRIC_KEYS
    assert set(adult["calibration"]) == {"brier", "ece", "bins"}
    assert set(adult["calibration"]["bins"][0]) == {"films", "score", "share"}
    assert set(adult["observations"]["Pleural Effusion"]) >= RESULT_KEYS | {"validated"}
    assert set(adult["methods"][0]) == {"labels", "zero-shot", "prompts", "probe", "knn"}
    assert set(adult["methods"][0]["probe"]) == {"mcc", "auroc"}
    assert list(adult["prompts"]) == list(adult["views"]["prompts"]) == PROMPT_TYPES
    assert set(adult["views"]) == {"films", "prompts", "adaptive"}
    assert set(adult["views"]["adaptive"]) == {"agreement", "mean_views"}
    assert set(adult["subgroups"]) == {"sex", "age"}
    by_sex = adult["subgroups"]["sex"]
    assert set(by_sex) >= {"groups", "gaps"}
    assert set(by_sex["gaps"]) == {"this bundle", "zero-shot", "prompts", "probe", "knn"}
    assert set(by_sex["gaps"]["this bundle"]) == {"auroc", "tpr", "tnr", "mcc"}
