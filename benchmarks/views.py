"""All 64 test-time augmentations of a 1024-pixel film. cxrd also computes them, while PyTorch only embeds copies."""

from functools import partial

import numpy as np

from benchmarks.artifacts import ArtifactCache
from benchmarks.baselines import PYTORCH_BF16, PYTORCH_COMPILED, PYTORCH_FP32
from benchmarks.baselines.encoders import Encoder, get_encoder_loaders, resize_to_batch
from benchmarks.encoder import MAX_COSINE_DISTANCE, compute_max_distance
from benchmarks.inputs import load_pixel_arrays
from benchmarks.targets import Target, make_limit_target, require
from benchmarks.timing import format_duration, measure_on_inputs, print_table
from cxrd_models.bundle.reader import SCORER
from cxrd_models.scoring.self_test import load_encoder

AUGMENTATION_COUNT = 64
ROUND_COUNT = 15


def run(artifacts: ArtifactCache, model: str) -> list[Target]:
    bundle = artifacts.get_bundle(model)
    encoder = load_encoder(bundle.path / SCORER, bundle.manifest)
    settings = bundle.manifest.scorer

    def embed_with_cxrd(pixel_array: np.ndarray) -> list[np.ndarray]:
        return list(encoder.embed_augmentations(pixel_array))

    def embed_copies(baseline: Encoder, pixel_array: np.ndarray) -> np.ndarray:
        return baseline(resize_to_batch(pixel_array, settings).repeat(AUGMENTATION_COUNT, axis=0))

    loaders = get_encoder_loaders(artifacts, model)
    pixel_arrays = load_pixel_arrays(ROUND_COUNT + 1, 1024, 1024)
    baselines = {name: partial(embed_copies, loaders[name]()) for name in (PYTORCH_BF16, PYTORCH_COMPILED)}
    timings = measure_on_inputs({"cxrd": embed_with_cxrd, **baselines}, pixel_arrays)

    workload = f"{AUGMENTATION_COUNT} views with {artifacts.format_title(model)}"
    cxrd_s = timings["cxrd"].median_s
    rows = [
        [name, format_duration(timings[name].median_s), f"{timings[name].median_s / cxrd_s:.2f}x"] for name in timings
    ]
    print_table([workload, f"Median of {ROUND_COUNT}", "cxrd's speed-up"], rows)

    reference_encoder = loaders[PYTORCH_FP32]()
    actual = [embeddings[0] for embeddings in timings["cxrd"].outputs]
    expected = [reference_encoder(resize_to_batch(pixel_array, settings)) for pixel_array in pixel_arrays[1:]]
    distance = compute_max_distance(actual, expected)
    require(distance <= MAX_COSINE_DISTANCE, f"cxrd's first view is {distance:.0e} from that of {PYTORCH_FP32}.")
    for embeddings in timings["cxrd"].outputs:
        distinct_count = len(np.unique(embeddings, axis=0))  # a few pairs of augmentations leave a film unchanged
        require(
            len(embeddings) == AUGMENTATION_COUNT and distinct_count > AUGMENTATION_COUNT / 2,
            f"cxrd returned {len(embeddings)} views, of which {distinct_count} are distinct.",
        )
    return [make_limit_target(workload, 150, cxrd_s * 1e3, "ms")]
