"""ONNX Runtime's execution providers and their options."""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import json
import os
import sys
from pathlib import Path

import onnxruntime as ort

from cxrd_models.bundle.reader import hash_file
from cxrd_models.environment import THREAD_LIMIT_VARIABLE, get_cache_directory
from cxrd_models.errors import SetupError
from cxrd_models.types import Device

ProviderList = list[tuple[str, dict[str, str]]]  # each provider's name and options, in order of priority

OPENVINO_PROVIDER = "OpenVINOExecutionProvider"
PROVIDER_BY_DEVICE: dict[Device, str] = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}
REQUIREMENTS_BY_DEVICE: dict[Device, str] = {
    "cpu": "a working onnxruntime package",
    "cuda": "cxrd's `gpu` extra and an NVIDIA driver for CUDA 13",
    "tensorrt": "cxrd's `gpu` extra, an NVIDIA driver for CUDA 13 and TensorRT 10 on the library path",
}
LOG_SEVERITY_ERROR = 3
_DISTRIBUTION_NAMES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino")


def is_provider_installed(device: Device) -> bool:
    """Return whether this build of ONNX Runtime has the provider for `device`, which may still fail to start."""
    installed_names = [name for name in _DISTRIBUTION_NAMES if any(importlib.metadata.distributions(name=name))]
    if len(installed_names) > 1:
        raise SetupError(
            f"{' and '.join(installed_names)} are installed, and they overwrite each other's files. "
            "Uninstall each, then install cxrd with only its `cpu` or its `gpu` extra."
        )
    return PROVIDER_BY_DEVICE[device] in ort.get_available_providers()


def get_weights_path(graph_path: Path) -> Path:
    """Return the path of a graph's external weights. They are always external, since a protobuf is limited to 2 GB."""
    return graph_path.with_suffix(".weights")


def get_fp16_marker_path(graph_path: Path) -> Path:
    """Return the path of the file that enables fp16 in TensorRT, which ignores the graph's own types."""
    return graph_path.with_suffix(".fp16")


def get_tensorrt_version() -> int | None:
    try:
        return int(ctypes.CDLL("libnvinfer.so.10").getInferLibVersion())
    except OSError:
        return None


def get_engine_cache_directory(graph_path: Path, dimensions: dict[str, int], cache_dir: Path | None) -> Path:
    """Return a directory for TensorRT engines that is specific to the graph's weights and `dimensions`.

    The provider names an engine only by the graph's structure and the GPU, so different weights would share an engine.
    """
    digests = f"{hash_file(graph_path)} {hash_file(get_weights_path(graph_path))}"
    key = f"{digests} {dimensions} {ort.__version__} {get_tensorrt_version()}"
    return (cache_dir or get_cache_directory()) / "engines" / hashlib.sha256(key.encode()).hexdigest()


def configure_openvino(*, has_static_shapes: bool) -> ProviderList:
    # Operations that are not in int8 are faster in bfloat16 only with static shapes and hardware support.
    use_bfloat16 = has_static_shapes and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if use_bfloat16 else "f32",
        "ENABLE_CPU_PINNING": "NO",  # the daemon's threads need the same cores
    }
    if thread_limit := os.environ.get(THREAD_LIMIT_VARIABLE):  # the default is one thread per physical core
        settings["INFERENCE_NUM_THREADS"] = thread_limit
    return [(OPENVINO_PROVIDER, {"device_type": "CPU", "load_config": json.dumps({"CPU": settings})})]


def configure_gpu(graph_path: Path, device: Device, dimensions: dict[str, int], cache_dir: Path | None) -> ProviderList:
    # CUDA and cuDNN from pip are not on the loader's path. The call prints, and standard output is for results.
    with contextlib.redirect_stdout(sys.stderr):
        ort.preload_dlls()
    # Suppresses a warning, for each of the decoder's caches, that ScatterND needs distinct indices. They are distinct.
    ort.set_default_logger_severity(LOG_SEVERITY_ERROR)
    # The default search times each algorithm, so its choice, and thus a score, could vary between starts.
    cuda_options = {"cudnn_conv_algo_search": "HEURISTIC"}
    if device == "cuda":
        return [(PROVIDER_BY_DEVICE["cuda"], cuda_options | {"enable_cuda_graph": "1", "prefer_nhwc": "1"})]
    engine_directory = get_engine_cache_directory(graph_path, dimensions, cache_dir)
    engine_directory.mkdir(parents=True, exist_ok=True)
    tensorrt_options = {
        "trt_fp16_enable": str(get_fp16_marker_path(graph_path).exists()),
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(engine_directory),
    }
    return [(PROVIDER_BY_DEVICE["tensorrt"], tensorrt_options), (PROVIDER_BY_DEVICE["cuda"], cuda_options)]
