"""Tests that need a GPU. They skip with ONNX Runtime's CPU build. With its GPU build, a missing GPU fails them.

Tests on seeded `random` weights need no download. Tests on `real` weights skip if the Hub is unreachable.
"""

import json
import os
import subprocess
import sys
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from pydicom import dcmread
from pydicom.uid import generate_uid
from tokenizers import Tokenizer

from cxrd_export.graphs.builder import write_graph
from cxrd_export.graphs.image import write_image_graph
from cxrd_export.graphs.t5 import write_t5_graphs
from cxrd_export.loaders.medimageinsight import load_medimageinsight
from cxrd_export.loaders.pretrained import load_siglip, load_t5
from cxrd_export.samples import get_sample_film_path, load_chest_images, load_leg_image
from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import DRAFTER, SCORER, Bundle
from cxrd_models.drafting.generator import Generator
from cxrd_models.drafting.self_test import load_generator
from cxrd_models.errors import DeviceError, ExportError
from cxrd_models.runtime import Session, is_provider_installed, providers
from cxrd_models.scoring.encoders import IMAGE_GRAPH_FILENAME, ImageEncoder
from cxrd_models.scoring.self_test import load_encoder
from cxrd_models.scoring.test_time_augmentation import AUGMENTATION_COUNT, make_augmenter
from tests.support.dicom_peers import Pacs, build_destination, send_instances
from tests.support.graphs import (
    compute_max_cosine_distance,
    compute_max_total_variation,
    embed_with_pytorch,
    predict_with_pytorch,
)
from tests.support.medimageinsight import get_tiny_weights_directory, save_full_size_weights
from tests.support.processes import Daemon, has_exited, wait_until
from tests.support.requirements import skip_or_fail
from tests.support.weights import save_flan_t5, save_siglip, write_recipe

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# The first two have the same padded length, and so share a CUDA graph. The third has another, in the same session.
PROMPTS = [
    "Findings: Small left pleural effusion. The heart is of normal size. Impression:",
    "Findings: Dense consolidation in the right lower lobe. Impression:",
    "Findings: " + "The lungs are clear. " * 100 + "Moderate cardiomegaly. Impression:",
]


@pytest.fixture(scope="session", autouse=True)
def _require_gpu(tmp_path_factory):
    if not is_provider_installed("cuda"):
        pytest.skip("needs an NVIDIA GPU and cxrd's `gpu` extra")
    graph_path = tmp_path_factory.mktemp("gpu") / "probe.onnx"
    with write_graph(graph_path, "cuda") as graph:
        graph.add_output("y", graph.add_node("Relu", graph.add_input("x", np.float32, [1])), np.float32, [1])
    try:
        Session(graph_path, "cuda")
    except DeviceError as error:
        raise pytest.fail.Exception(f"This machine has no usable NVIDIA GPU. {error}", pytrace=False) from None


@pytest.fixture(scope="module")
def tensorrt():
    if providers.get_tensorrt_version() is None:
        pytest.skip("needs TensorRT 10 on the library path")
    return "tensorrt"


@pytest.fixture(params=["cuda", "tensorrt"])
def device(request):
    return "cuda" if request.param == "cuda" else request.getfixturevalue("tensorrt")


@pytest.fixture(scope="module", params=["random", "real"])
def get_bundle(request, tmp_path_factory):
    """A function that returns `starter`, or random models of the same size, exported for a device."""
    work_directory = tmp_path_factory.mktemp(request.param)
    if request.param == "random":
        scorer_keys = {"source": save_siglip(work_directory / "siglip", full_size=True), "views": "single"}
        drafter_keys = {"source": save_flan_t5(work_directory / "t5")}
        recipe = write_recipe(work_directory / "random.toml", scorer_keys, drafter_keys)
    else:
        try:
            recipe = request.getfixturevalue("starter_bundle")
        except ExportError as error:
            if "cannot be downloaded" not in str(error):
                raise
            skip_or_fail("the starter's weights cannot be downloaded")

    @cache
    def export_for_device(device):
        run_cxrd("export", recipe, "--out", work_directory / device, "--device", device)
        return Bundle(work_directory / device)

    return export_for_device


@pytest.fixture
def bundle(get_bundle, device):
    return get_bundle(device)


def run_cxrd(*arguments):
    subprocess.run([sys.executable, "-m", "cxrd", *map(str, arguments)], check=True)


def export_image_encoder(encoder, graph_directory, device, precision="fp16"):
    """Write the image graph and load it on `device`. Engines are cached in the parent of `graph_directory`."""
    graph_directory.mkdir(exist_ok=True)
    write_image_graph(encoder, [], graph_directory / IMAGE_GRAPH_FILENAME, precision, device)
    return ImageEncoder(graph_directory, device, encoder.image_size, encoder.resampling, graph_directory.parent)


def load_chest_and_leg():
    return [load_chest_images()[0], load_leg_image()]


def assert_embeddings_match(actual, expected):
    assert compute_max_cosine_distance(actual, expected) < 1e-4


def assert_embeddings_differ(first, second):
    assert compute_max_cosine_distance(first, second) > 1e-3


def make_film_of_new_study():
    film = dcmread(get_sample_film_path())
    film.StudyInstanceUID, film.SOPInstanceUID = generate_uid(), generate_uid()
    return film


def get_engine_mtimes(cache_directory):
    return {path: path.stat().st_mtime_ns for path in cache_directory.rglob("*.engine")}


def test_every_node_runs_on_requested_provider(bundle, device, tmp_path, monkeypatch):
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    monkeypatch.setattr(ort, "SessionOptions", lambda: options)
    session = Session(bundle.path / SCORER / IMAGE_GRAPH_FILENAME, device, batch=1)

    session.create_binding().run()

    events = json.loads(Path(session._session.end_profiling()).read_text())
    used_providers = {event["args"]["provider"] for event in events if "provider" in event["args"]}
    assert used_providers == {providers.PROVIDER_BY_DEVICE[device]}


def test_loading_raises_device_error_if_gpu_is_hidden(bundle):
    script = "import pathlib, sys; from cxrd_models.analysis import Analyzer; Analyzer(pathlib.Path(sys.argv[1]))"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}

    result = subprocess.run([sys.executable, "-c", script, bundle.path], env=environment, capture_output=True)

    assert b"cxrd_models.errors.DeviceError" in result.stderr


def test_models_pass_parity_in_fp16_on_gpu(bundle, device):
    """Export would fall back to fp32 if Flan-T5 overflowed."""
    scorer, drafter = bundle.manifest.scorer, bundle.manifest.drafter

    assert (scorer.precision, scorer.image_parity.device) == ("fp16", device)
    assert (drafter.precision, drafter.parity.device) == ("fp16", "cuda")


def test_gpu_analysis_matches_cpu_analysis(bundle, get_bundle):
    def analyse_sample(bundle_directory):
        analyzer = Analyzer(bundle_directory)
        return analyzer.draft_from_findings(analyzer.analyse(get_sample_film_path()), "Small left pleural effusion.")

    actual, expected = analyse_sample(bundle.path), analyse_sample(get_bundle("cpu").path)

    assert actual.primary_score.value == pytest.approx(expected.primary_score.value, abs=0.03)
    assert actual.draft.impression == expected.draft.impression


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_medimageinsight_graph_matches_pytorch(tmp_path, device, precision):
    encoder, images = load_medimageinsight(get_tiny_weights_directory()), load_chest_and_leg()
    expected = embed_with_pytorch(encoder, images)

    actual = export_image_encoder(encoder, tmp_path / "graph", device, precision).embed_batch(images)

    assert_embeddings_match(actual, expected)
    assert_embeddings_differ(*expected)


def test_full_size_medimageinsight_matches_pytorch_alone_and_in_batch(tmp_path, device):
    """cuDNN and cuBLAS select their kernels by shape. The weights are random."""
    encoder, images = load_medimageinsight(save_full_size_weights(tmp_path / "weights")), load_chest_and_leg()
    expected = embed_with_pytorch(encoder, images)
    gpu_encoder = export_image_encoder(encoder, tmp_path / "graph", device)

    for indices in ([0], [1, 0] * 4 + [1], [1], [0, 1] * 4 + [0], [0]):
        assert_embeddings_match(gpu_encoder.embed_batch([images[index] for index in indices]), expected[indices])
    assert_embeddings_differ(*expected)


@pytest.mark.parametrize(("precision", "output_scale"), [("fp16", 1), ("fp16", 1e5), ("fp32", 1)])
def test_flan_t5_of_xl_width_matches_pytorch_also_if_sums_exceed_fp16(tmp_path, precision, output_scale):
    model = load_t5(save_flan_t5(tmp_path, d_model=2048, d_ff=5120, num_heads=32, num_layers=2))
    for stack in (model.encoder, model.decoder):
        stack.block[-1].layer[-1].DenseReluDense.wo.weight *= output_scale
    write_t5_graphs(model, tmp_path, precision, "cuda")
    generator, tokenizer = Generator(tmp_path, "cuda", 0, 1), Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    target_tokens = list(range(3, 33))

    for prompt in PROMPTS:
        expected = predict_with_pytorch(model, tokenizer.encode(prompt).ids, target_tokens)
        assert compute_max_total_variation(generator.compute_probabilities(prompt, target_tokens), expected) < 0.02


def test_augmentation_embeddings_are_independent_of_previous_image_and_of_batch_size(bundle):
    """The two batch sizes alternate, which would expose a CUDA graph that reads memory it does not own."""
    encoder = load_encoder(bundle.path / SCORER, bundle.manifest)
    chest, leg = load_chest_and_leg()

    chest_embeddings, leg_embeddings, repeated_chest_embeddings = (
        np.array(list(encoder.embed_augmentations(image))) for image in (chest, leg, chest)
    )

    assert np.array_equal(chest_embeddings, repeated_chest_embeddings)
    assert (chest_embeddings * leg_embeddings).sum(axis=1).max() < 0.99
    augment_image = make_augmenter(chest)
    unbatched_embeddings = [encoder.embed_image(augment_image(index)) for index in range(1, AUGMENTATION_COUNT)]
    assert_embeddings_match(unbatched_embeddings, chest_embeddings[1:])


def test_generator_output_is_independent_of_previous_prompt_of_any_length(get_bundle):
    gpu_generator, cpu_generator = (
        load_generator(bundle.path / DRAFTER, bundle.manifest) for bundle in (get_bundle("cuda"), get_bundle("cpu"))
    )
    targets = [cpu_generator.generate_tokens(prompt, 24) for prompt in PROMPTS]
    assert len({tuple(target) for target in targets}) == len(PROMPTS)
    first_results = [
        gpu_generator.compute_probabilities(prompt, target) for prompt, target in zip(PROMPTS, targets, strict=True)
    ]

    for index in (0, 2, 1, 0):
        actual = gpu_generator.compute_probabilities(PROMPTS[index], targets[index])
        assert np.array_equal(actual, first_results[index])
        # The CPU's graphs are in int8, and each side may differ from PyTorch by 0.1.
        cpu_result = cpu_generator.compute_probabilities(PROMPTS[index], targets[index])
        assert compute_max_total_variation(actual, cpu_result) < 0.2

    gpu_generator._bindings.clear()  # as after an overflow: the buffers are freed, but their CUDA graphs remain
    assert np.array_equal(gpu_generator.compute_probabilities(PROMPTS[0], targets[0]), first_results[0])


def test_batch_scores_film_and_writes_reports(bundle, tmp_path):
    run_cxrd("batch", get_sample_film_path(), "--bundle", bundle.path, "--out", tmp_path)

    result = json.loads((tmp_path / "results.jsonl").read_text())
    expected_score = Analyzer(bundle.path).analyse(get_sample_film_path()).primary_score.value
    assert result["pneumonia"]["score"] == pytest.approx(expected_score)
    assert [dcmread(tmp_path / path).Modality for path in result["reports"]] == ["SR", "SR"]


def test_serve_gives_same_score_after_worker_is_killed(bundle, device, tmp_path):
    with closing(Pacs()) as pacs:
        daemon = Daemon(tmp_path, bundle.path, destinations=[build_destination(pacs.port)], faults=None)
        try:
            assert send_instances(daemon.port, make_film_of_new_study()) == [0]
            pacs.wait_for_reports(2)
            worker = daemon.worker
            worker.kill()
            wait_until(lambda: has_exited(worker))
            assert send_instances(daemon.port, make_film_of_new_study()) == [0]
            reports = pacs.wait_for_reports(4)
            daemon.wait_for_log(f"The image encoder runs on {providers.PROVIDER_BY_DEVICE[device]}", 2)
        finally:
            daemon.stop()

    scores = [
        [element.value for element in report.iterall() if element.keyword == "NumericValue"] for report in reports
    ]
    assert any(scores)
    assert sorted(scores[:2]) == sorted(scores[2:])


def test_models_that_differ_only_in_weights_do_not_share_engine(tensorrt, tmp_path):
    image = load_chest_images()[0]
    encoders = [load_siglip(save_siglip(tmp_path / f"weights{seed}", seed)) for seed in range(2)]
    expected = np.concatenate([embed_with_pytorch(encoder, [image]) for encoder in encoders])

    actual = [export_image_encoder(encoder, tmp_path / "graph", tensorrt).embed_image(image) for encoder in encoders]

    assert_embeddings_match(actual, expected)
    assert_embeddings_differ(*expected)
    assert len(get_engine_mtimes(tmp_path)) == 2


def test_engines_are_built_at_load_and_then_reused(tensorrt, get_bundle, tmp_path):
    bundle = get_bundle(tensorrt)
    scorer_settings = bundle.manifest.scorer.model_copy(update={"views": "all"})
    manifest = bundle.manifest.model_copy(update={"scorer": scorer_settings})

    encoder = load_encoder(bundle.path / SCORER, manifest, tmp_path)
    initial_mtimes = get_engine_mtimes(tmp_path)
    assert len(initial_mtimes) == 2  # one for a single image, one for a batch of augmentations

    for image in load_chest_images():
        assert len(list(encoder.embed_augmentations(image))) == AUGMENTATION_COUNT
    load_encoder(bundle.path / SCORER, manifest, tmp_path)
    assert get_engine_mtimes(tmp_path) == initial_mtimes
