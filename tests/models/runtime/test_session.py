import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import onnxruntime as ort
import pytest

from cxrd_models.errors import DeviceError, SetupError
from cxrd_models.runtime import SATURATION_PROBE_FILE, Session, get_weights_path, is_provider_installed, providers
from cxrd_models.scoring.encoders import resize_to_batch
from tests.support.labelled_images import make_labelled_pixels


@pytest.fixture
def graph_path(tiny_bundle):
    return tiny_bundle / "scorer" / "image_encoder.onnx"


def embed_synthetic_image(binding, seed):
    batch = resize_to_batch(make_labelled_pixels(seed, pneumonia=False), 64, 3)
    (embeddings,) = binding.run("embeddings", pictures=batch)
    return embeddings


@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_session_raises_if_listed_provider_does_not_start(graph_path, monkeypatch, tmp_path, device):
    """Without its libraries, a GPU build lists the provider and then runs on the CPU."""
    cpu_session = ort.InferenceSession(graph_path, providers=["CPUExecutionProvider"])
    monkeypatch.setattr(providers, "is_provider_installed", lambda _: True)
    monkeypatch.setattr(ort, "InferenceSession", lambda *_, **__: cpu_session)

    with pytest.raises(DeviceError, match="did not start"):
        Session(graph_path, device, cache_dir=tmp_path)


def test_provider_check_raises_if_two_builds_are_installed(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: 1.0")
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(SetupError, match="Uninstall each"):
        is_provider_installed("cpu")


def test_binding_raises_device_error_if_run_fails(graph_path):
    binding = Session(graph_path, "cpu", batch=1).create_binding()

    with pytest.raises(DeviceError, match="CPUExecutionProvider failed"):
        binding.run(pictures=np.zeros((1, 2, 2), np.float32))


def test_binding_returns_copy_that_next_run_does_not_overwrite(graph_path):
    binding = Session(graph_path, "cpu", prefer_openvino=True, batch=1).create_binding()

    first, second, first_repeated = (embed_synthetic_image(binding, seed) for seed in (0, 1, 0))

    assert np.array_equal(first, first_repeated)
    assert not np.array_equal(first, second)


def test_openvino_runs_only_preferred_int8_graphs_and_matches_cpu_provider(graph_path, tmp_path):
    cpu_session = Session(graph_path, "cpu", batch=1)
    openvino_session = Session(graph_path, "cpu", prefer_openvino=True, batch=1)
    if openvino_session.provider != providers.OPENVINO_PROVIDER:
        pytest.skip("needs the OpenVINO build of ONNX Runtime, and VNNI")

    expected = embed_synthetic_image(cpu_session.create_binding(), seed=0)
    actual = embed_synthetic_image(openvino_session.create_binding(), seed=0)
    assert (actual * expected).sum() > 0.999
    assert cpu_session.provider == "CPUExecutionProvider"

    shutil.copytree(graph_path.parent, tmp_path / "no-probe", ignore=shutil.ignore_patterns(SATURATION_PROBE_FILE))
    float_session = Session(tmp_path / "no-probe" / graph_path.name, "cpu", prefer_openvino=True)
    assert float_session.provider == "CPUExecutionProvider"


def test_engine_cache_is_keyed_on_weights_and_dimensions_but_not_path(graph_path, tmp_path):
    copy_path = shutil.copytree(graph_path.parent, tmp_path / "copy") / graph_path.name
    original_directory = providers.get_engine_cache_directory(graph_path, {"batch": 1}, tmp_path)

    assert providers.get_engine_cache_directory(copy_path, {"batch": 1}, tmp_path) == original_directory
    assert providers.get_engine_cache_directory(copy_path, {"batch": 2}, tmp_path) != original_directory
    get_weights_path(copy_path).write_bytes(b"other weights")
    assert providers.get_engine_cache_directory(copy_path, {"batch": 1}, tmp_path) != original_directory


def test_loading_bundle_imports_no_torch_and_starts_no_telemetry(tiny_bundle, tmp_path):
    """ONNX Runtime's telemetry would write a device identifier to the home directory. The test never enables it."""
    script = (
        "import os, pathlib, sys, cxrd_models\n"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1' and 'onnxruntime' not in sys.modules\n"
        "from cxrd_models.analysis import Analyzer\n"
        "Analyzer(pathlib.Path(sys.argv[1]))\n"
        "assert not {'torch', 'transformers', 'huggingface_hub'} & sys.modules.keys()"
    )
    environment = {"HOME": str(tmp_path), "PATH": os.defpath}

    subprocess.run([sys.executable, "-c", script, tiny_bundle], env=environment, check=True)

    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("Exception during initialization: std::bad_alloc"),
        RuntimeError("pthread_create failed"),
    ],
    ids=repr,
)
def test_session_names_memory_as_cause_of_failed_allocation(tmp_path, monkeypatch, error):
    monkeypatch.setattr(ort, "InferenceSession", Mock(side_effect=error))

    with pytest.raises(DeviceError, match=r"graph\.onnx on cpu: out of memory") as raised:
        Session(tmp_path / "graph.onnx", "cpu")
    assert "onnxruntime" not in str(raised.value)
