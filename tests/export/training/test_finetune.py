"""Fine-tuning of tiny timm networks with random weights, on synthetic images whose "pneumonia" is a bright patch."""

import json
import runpy
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import roc_auc_score

from cxrd_export.loaders.timm_network import TimmSource
from cxrd_export.training import loop
from cxrd_export.training.scorer import finetune, learning_curves
from cxrd_export.training.scorer.adapt import adapt_with_finetuning
from cxrd_models.adaptation.scorer import AdaptationOptions, TrainingOptions
from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets.cohort import embed_cohort, track_silently
from cxrd_models.datasets.embedding_cache import EmbeddingCache
from cxrd_models.datasets.labels import read_labelled_images
from cxrd_models.errors import ExportError, SetupError
from cxrd_models.results import Population
from tests.support.in_process_cli import run_cxrd
from tests.support.labelled_images import write_labelled_images
from tests.support.scorer_bundles import load_analyzer_without_drafter, load_scorer
from tests.support.timm_networks import require_timm, save_timm_network, save_tiny_densenet
from tests.support.training import StepRecorder, compute_max_difference

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def network_directory(tmp_path_factory):
    return str(save_tiny_densenet(tmp_path_factory.mktemp("network") / "densenet"))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """One image per patient. Those at odd indices are positive. The last 20 are for testing."""
    table_path = write_labelled_images(tmp_path_factory.mktemp("images"), range(100), patient=lambda seed: seed)
    return read_labelled_images(table_path)


@pytest.fixture(scope="module")
def cohort(images, tiny_bundle):
    return embed_cohort(
        images[:24], EmbeddingCache(Bundle(tiny_bundle)), load_scorer(tiny_bundle), "single", track_silently
    )[0]


@pytest.fixture(scope="module")
def trained_bundle(images, tiny_bundle, network_directory, tmp_path_factory):
    options = AdaptationOptions(training=TrainingOptions(epochs=12, network=network_directory))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(finetune, "_LEARNING_RATE", 1e-2)  # the default is for pretrained weights
        return adapt_with_finetuning(images[:80], Bundle(tiny_bundle), tmp_path_factory.mktemp("out") / "new", options)


def test_classifier_separates_unseen_images_and_describes_labelled_observations(trained_bundle, images):
    analyzer = load_analyzer_without_drafter(trained_bundle.path)

    analyses = [analyzer.analyse(image.path) for image in images[80:]]

    scores = [analysis.primary_score.value for analysis in analyses]
    assert roc_auc_score([image.pneumonia for image in images[80:]], scores) > 0.95
    assert list(analyses[0].description) == ["Lung Lesion", "Pleural Effusion", "Pneumonia"]


def test_threshold_is_fitted_on_held_out_patients(trained_bundle):
    scorer = load_scorer(trained_bundle.path)

    patient_hashes = scorer.fitted_parameters.patient_hashes
    assert scorer.is_calibrated(Population.ADULT)
    assert patient_hashes["adapter"].isdisjoint(patient_hashes["threshold adult"])
    assert len(patient_hashes["adapter"] | patient_hashes["threshold adult"]) == 2 * 80  # the patient ID and the file


def test_bundle_is_private_and_keeps_filter_and_drafter(trained_bundle, tiny_bundle):
    original, manifest = Bundle(tiny_bundle), trained_bundle.manifest

    assert (manifest.private, manifest.caveat) == (True, None)
    assert (manifest.scorer.source.name, manifest.scorer.source.licence) == ("densenet, fine-tuned", "mit")
    assert trained_bundle.provenance.drafter == original.provenance.drafter
    for name in ("gate.npz", "image_encoder.weights"):
        assert manifest.files[f"scorer/pixel_filter/{name}"] == original.manifest.files[f"scorer/{name}"]
    assert list(trained_bundle.path.parent.iterdir()) == [trained_bundle.path]


def test_interrupted_training_resumes_to_same_weights_and_statistics(
    cohort, network_directory, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_S", 0)
    recorder, resumed_directory = StepRecorder(interrupted_step=2), tmp_path_factory.mktemp("resumed")

    def train_weights(directory, track_progress):
        source = TimmSource(network_directory)
        return finetune.train_classifier(source, cohort, TrainingOptions(2), directory, track_progress).state_dict()

    with pytest.raises(KeyboardInterrupt):
        train_weights(resumed_directory, recorder)
    resumed = train_weights(resumed_directory, recorder)

    assert recorder.steps == [0, 1, 2]
    assert compute_max_difference(resumed, train_weights(tmp_path_factory.mktemp("whole"), track_silently)) == 0


def test_trace_that_differs_from_pytorch_is_rejected(network_directory, tmp_path):
    source = TimmSource(network_directory)
    model = source.load_classifier(1).eval().requires_grad_(False)
    model.network.classifier.register_forward_hook(lambda _, __, logits: logits + 0.01 * torch.jit.is_tracing())

    with pytest.raises(ExportError, match="traced network fails the parity check"):
        finetune.trace_classifier(model, source, ["Pneumonia"], tmp_path / "classifier.onnx")


def test_transformer_tokens_become_feature_map(tmp_path):
    dimensions = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 1}
    source = TimmSource(str(save_timm_network(tmp_path / "vit", "vit_tiny_patch16_224", **dimensions)))
    model = source.load_classifier(1).eval().requires_grad_(False)

    finetune.trace_classifier(model, source, ["Pneumonia"], tmp_path / "classifier.onnx")

    assert model(torch.zeros(1, 1, 32, 32))[1].shape == (1, 12, 4, 4)


@pytest.mark.parametrize("method", ["lora", "finetune"])
def test_fold_predictor_trains_new_model_on_each_call(method, cohort, tiny_bundle, network_directory):
    options = TrainingOptions(epochs=1, network=network_directory)
    predict_fold = learning_curves.build_fold_predictors([method], Bundle(tiny_bundle), options, track_silently)[method]
    first, second, test = (cohort.select_indices(range(start, start + 4)) for start in (0, 4, 8))

    logits = [predict_fold(training, test).tolist() for training in (first, second, first)]

    assert len(logits[0]) == len(test)
    assert logits[0] == logits[2] != logits[1]


def test_default_network_and_its_short_name_are_same_repository(monkeypatch):
    require_timm()
    monkeypatch.setattr("cxrd_export.loaders.timm_network.fetch_files", lambda source, *_: source)

    assert TimmSource("densenet121").files == TimmSource(TrainingOptions().network).files == "timm/densenet121.ra_in1k"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("densnet121", "no pretrained network"),
        ("densenet121.x", "no pretrained"),
        ("", "no pretrained"),
        ("./absent", "does not exist"),
    ],
)
def test_unknown_network_is_rejected(name, message):
    require_timm()

    with pytest.raises(ExportError, match=message):
        TimmSource(name)


def test_network_with_missing_tensor_is_rejected(tmp_path):
    weights_path = save_tiny_densenet(tmp_path / "densenet") / "model.safetensors"
    tensors = load_file(weights_path)
    del tensors["features.conv0.weight"]
    save_file(tensors, weights_path)

    with pytest.raises(ExportError, match="1 missing"):
        TimmSource(str(weights_path.parent)).load_classifier(1)


def test_broken_torchvision_is_named_although_transformers_hides_it(tmp_path, monkeypatch):
    (tmp_path / "torchvision.py").write_text('raise RuntimeError("operator torchvision::nms does not exist")')

    def import_like_transformers(*_):
        try:
            runpy.run_path(str(tmp_path / "torchvision.py"), run_name="torchvision")
        except RuntimeError as error:
            raise ModuleNotFoundError("Could not import module 'PreTrainedModel'") from error

    monkeypatch.setattr("cxrd_export.export.export_bundle", import_like_transformers)

    assert "torchvision is installed and cannot" in run_cxrd(tmp_path, "export", "starter", "--out", "new").error


def test_evaluate_command_adds_trained_method_to_learning_curves(tiny_bundle, tmp_path, monkeypatch):
    def build_reversed_predictors(methods, _bundle, options, _track_progress):
        assert (options.epochs, options.network) == (2, "resnet18")
        return dict.fromkeys(methods, lambda _, test_cohort: 0.5 - test_cohort.labels)

    monkeypatch.setattr(learning_curves, "build_fold_predictors", build_reversed_predictors)
    monkeypatch.setattr("cxrd_models.evaluation.scorer.evaluation.render_plot", lambda *_: "")
    table_path = write_labelled_images(tmp_path, range(20), patient=lambda seed: seed)
    options = "--out evaluation --view-films 0 --train finetune --epochs 2 --network resnet18"

    run_cxrd(tmp_path, "evaluate", "scorer", table_path, "--bundle", tiny_bundle, *options.split())

    points = json.loads((tmp_path / "evaluation/evaluation.json").read_text())["populations"]["adult"]["methods"]
    assert [point["finetune"] for point in points] == [{"mcc": -1, "auroc": 0}] * 4


def test_missing_timm_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)

    with pytest.raises(SetupError, match="`finetune` extra"):
        TimmSource("densenet121")
