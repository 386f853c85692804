"""The image encoder alone: from an image at the model's size to its embedding."""

import numpy as np

from benchmarks.artifacts import ArtifactCache
from benchmarks.baselines import PYTORCH_FP32
from benchmarks.baselines.encoders import ONNX_RUNTIME_INT8, OPENVINO_BF16, get_encoder_loaders
from benchmarks.inputs import load_pixel_arrays
from benchmarks.targets import Target, make_limit_target, make_speedup_target, require
from benchmarks.timing import format_duration, measure_on_inputs, print_table
from cxrd_models.bundle.reader import SCORER
from cxrd_models.scoring.heads import FloatArray, normalise_vectors
from cxrd_models.scoring.self_test import load_encoder

MAX_COSINE_DISTANCE = 2e-3  # as in a bundle's self-test
_MAX_BASELINE_COSINE_DISTANCE = 1e-2


def compute_max_distance(actual: list[FloatArray], expected: list[FloatArray]) -> float:
    """Return the largest cosine distance between corresponding embeddings."""
    similarities = (normalise_vectors(np.vstack(actual)) * normalise_vectors(np.vstack(expected))).sum(axis=1)
    return float(abs(1 - similarities).max())


def run(artifacts: ArtifactCache, model: str) -> list[Target]:
    bundle = artifacts.get_bundle(model)
    encoder = load_encoder(bundle.path / SCORER, bundle.manifest)
    baselines = {name: loader() for name, loader in get_encoder_loaders(artifacts, model).items()}
    round_count = 5 if model == "medimageinsight" and artifacts.device == "cpu" else 31
    image_size = bundle.manifest.scorer.image_size
    batches = [pixel_array[np.newaxis] for pixel_array in load_pixel_arrays(round_count + 1, image_size, image_size)]
    timings = measure_on_inputs({"cxrd": lambda batch: encoder.embed_image(batch[0]), **baselines}, batches)

    speedups = {name: timings[name].median_s / timings["cxrd"].median_s for name in timings}
    distances = {name: compute_max_distance(timings[name].outputs, timings[PYTORCH_FP32].outputs) for name in timings}
    workload = f"Image encoder of {artifacts.format_title(model)}"
    print_table(
        [workload, f"Median of {round_count}", "cxrd's speed-up", f"Largest cosine distance from {PYTORCH_FP32}"],
        [
            [name, format_duration(timings[name].median_s), f"{speedups[name]:.2f}x", f"{distances[name]:.0e}"]
            for name in timings
        ],
    )
    for name in timings.keys() - {ONNX_RUNTIME_INT8}:  # known to be less accurate, and included only for its speed
        limit = MAX_COSINE_DISTANCE if name == "cxrd" else _MAX_BASELINE_COSINE_DISTANCE
        require(distances[name] <= limit, f"The embeddings of {name} are more than {limit} from {PYTORCH_FP32}'s.")
    if artifacts.device != "cpu":
        return [make_limit_target(workload, 6, timings["cxrd"].median_s * 1e3, "ms")]
    return [
        make_speedup_target(workload, PYTORCH_FP32, 5, speedups[PYTORCH_FP32]),
        make_speedup_target(workload, OPENVINO_BF16, 1.5, speedups[OPENVINO_BF16]),
    ]
