"""Image encoders. Each takes a batch of greyscale images at the model's size, and returns unit-length embeddings."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from PIL import Image

from benchmarks.artifacts import ArtifactCache
from benchmarks.baselines import PYTORCH_BF16, PYTORCH_COMPILED, PYTORCH_FP32
from cxrd_export.adapters import merge_adapter
from cxrd_export.loaders.towers import ImageTower
from cxrd_export.scorer import fetch_scorer, load_scorer
from cxrd_models.bundle.manifest import ScorerSettings
from cxrd_models.environment import get_core_count

OPENVINO_BF16 = "OpenVINO bf16"
ONNX_RUNTIME_INT8 = "ONNX Runtime dynamic int8"

Encoder = Callable[[NDArray[np.uint8]], NDArray[np.float32]]


def get_encoder_loaders(artifacts: ArtifactCache, model: str) -> dict[str, Callable[[], Encoder]]:
    """Return a function that loads each baseline of `artifacts.device`, by name."""
    loaders: dict[str, Callable[[ArtifactCache, str], Encoder]] = {
        PYTORCH_FP32: partial(_load_pytorch, dtype=torch.float32),
        PYTORCH_BF16: _load_pytorch,
    }
    if artifacts.device == "cpu":
        loaders["ONNX Runtime fp32"] = _load_onnx_runtime
        loaders[ONNX_RUNTIME_INT8] = partial(_load_onnx_runtime, int8=True)
        loaders[OPENVINO_BF16] = _load_openvino
    else:
        loaders[PYTORCH_COMPILED] = partial(_load_pytorch, compiled=True)
    return {name: partial(loader, artifacts, model) for name, loader in loaders.items()}


def resize_to_batch(pixel_array: NDArray[np.uint8], settings: ScorerSettings, **options: float) -> NDArray[np.uint8]:
    """Resize an image to the model's size, and return it as a batch of one."""
    size = settings.image_size, settings.image_size
    return np.asarray(Image.fromarray(pixel_array).resize(size, settings.resampling, **options))[np.newaxis]


def create_session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_core_count()
    return options


def _load_tower(artifacts: ArtifactCache, model: str) -> tuple[ImageTower, torch.Tensor]:
    """Return the image tower, with its adapter merged and fused attention, and an example input for tracing."""
    scorer_recipe = artifacts.get_recipe(model).scorer
    encoder = load_scorer(scorer_recipe, fetch_scorer(scorer_recipe).directory)
    tower = ImageTower(encoder)
    example = torch.rand(1, encoder.image_size, encoder.image_size) * 255
    if scorer_recipe.adapter:
        with tempfile.TemporaryDirectory() as scratch_directory, torch.no_grad():
            merge_adapter(encoder.model, scorer_recipe.adapter, Path(scratch_directory), lambda: tower(example).numpy())
    for module in tower.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "sdpa"
    return tower, example


def _load_pytorch(
    artifacts: ArtifactCache, model: str, dtype: torch.dtype = torch.bfloat16, compiled: bool = False
) -> Encoder:
    tower, _ = _load_tower(artifacts, model)
    tower = tower.to(artifacts.torch_device, dtype, memory_format=torch.channels_last)
    if compiled:
        tower.compile(mode="reduce-overhead", dynamic=False)

    @torch.inference_mode()
    def embed_images(images: NDArray[np.uint8]) -> NDArray[np.float32]:
        return tower(torch.tensor(images).to(artifacts.torch_device).to(dtype)).float().cpu().numpy()

    return embed_images


def _load_onnx_runtime(artifacts: ArtifactCache, model: str, int8: bool = False) -> Encoder:
    """Export with `torch.onnx`, as Optimum would if it supported MedImageInsight, but with a static shape."""
    from onnxruntime.quantization import quantize_dynamic

    def export_graph(directory: Path) -> None:
        directory.mkdir()
        tower, example = _load_tower(artifacts, model)
        torch.onnx.export(tower, example, str(directory / "model.onnx"), dynamo=False, input_names=["images"])

    def quantise_graph(directory: Path) -> None:
        directory.mkdir()
        # Only MatMul, because ONNX Runtime's integer convolutions are slower than its fp32 ones.
        quantize_dynamic(fp32_directory / "model.onnx", directory / "model.onnx", ["MatMul"], per_channel=True)

    fp32_directory = artifacts.get_or_create(f"peers/{model}-onnx", export_graph)
    graph_directory = artifacts.get_or_create(f"peers/{model}-onnx-int8", quantise_graph) if int8 else fp32_directory
    session = onnxruntime.InferenceSession(
        graph_directory / "model.onnx", create_session_options(), ["CPUExecutionProvider"]
    )
    input_name = session.get_inputs()[0].name
    return lambda images: session.run(None, {input_name: images.astype(np.float32)})[0]


def _load_openvino(artifacts: ArtifactCache, model: str) -> Encoder:
    import openvino  # not installed for the GPU parts

    def convert_model(directory: Path) -> None:
        tower, example = _load_tower(artifacts, model)
        converted_model = openvino.convert_model(tower, example_input=example, input=list(example.shape))
        openvino.save_model(converted_model, directory / "model.xml", compress_to_fp16=False)

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16",
        "INFERENCE_NUM_THREADS": get_core_count(),
        "ENABLE_HYPER_THREADING": True,
    }
    model_path = artifacts.get_or_create(f"peers/{model}-openvino", convert_model) / "model.xml"
    compiled_model = openvino.compile_model(model_path, "CPU", settings)
    request = compiled_model.create_infer_request()
    return lambda images: request.infer([images.astype(np.float32)])[0]
