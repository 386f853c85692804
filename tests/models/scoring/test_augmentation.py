"""Test-time augmentation: its reproducibility, batching and pooling modes."""

import numpy as np
import pytest

from cxrd_models.analysis import Analyzer
from cxrd_models.runtime import Session
from cxrd_models.scoring import encoders
from cxrd_models.scoring.encoders import ImageEncoder
from cxrd_models.scoring.heads import LinearHead, normalise_vectors
from cxrd_models.scoring.test_time_augmentation import make_augmenter, pool_embeddings
from tests.support.images import make_chest_film
from tests.support.labelled_images import make_labelled_pixels
from tests.support.scorer_bundles import update_manifest

HEAD = LinearHead(np.array([10.0, 0]))
PIXELS = make_labelled_pixels(0, pneumonia=False)


def make_embeddings(logits):
    """Return unit vectors to which HEAD gives `logits`."""
    return np.stack([logits / 10, np.sqrt(1 - (logits / 10) ** 2)], axis=1)


def load_encoder(bundle_directory, device):
    return ImageEncoder(bundle_directory / "scorer", device, size=64, resampling=3)


@pytest.fixture(scope="module")
def cpu_encoder(tiny_bundle):
    return load_encoder(tiny_bundle, "cpu")


@pytest.fixture(scope="module")
def batched_encoder(tiny_bundle):
    """An encoder that batches as on a GPU, but runs on the CPU."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(encoders, "Session", lambda graph, _device, **options: Session(graph, "cpu", **options))
        encoder = load_encoder(tiny_bundle, "cuda")
        for batch_size in (1, encoder.batch_size):
            encoder.get_session(batch_size)
    return encoder


@pytest.fixture(scope="module")
def individual_embeddings(cpu_encoder):
    augment_image = make_augmenter(PIXELS)
    return [cpu_encoder.embed_image(pixels) for pixels in [PIXELS, *map(augment_image, range(1, 64))]]


@pytest.fixture(scope="module")
def batched_embeddings(batched_encoder):
    return list(batched_encoder.embed_augmentations(PIXELS))


def test_augmentations_depend_only_on_pixels_and_index():
    augmentations = [*map(make_augmenter(PIXELS), range(1, 64))]
    reversed_augmentations = [*map(make_augmenter(PIXELS.copy()), range(63, 0, -1))]
    assert np.array_equal(augmentations[::-1], reversed_augmentations)
    assert len({pixels.tobytes() for pixels in augmentations}) > 57

    changed_pixels = PIXELS.copy()
    changed_pixels[0, 0] += 40
    augment_changed = make_augmenter(changed_pixels)
    differences = [abs(augmentations[index - 1].astype(int) - augment_changed(index)).mean() for index in range(1, 6)]
    assert max(differences) > 5


@pytest.mark.parametrize("start_index", [0, 1, 5, 10, 63])
def test_batched_embeddings_match_individual_ones_from_any_start_index(
    cpu_encoder, batched_encoder, individual_embeddings, batched_embeddings, start_index
):
    expected = individual_embeddings[start_index:]
    assert np.array_equal(list(cpu_encoder.embed_augmentations(PIXELS, start_index)), expected)
    actual = np.array(list(batched_encoder.embed_augmentations(PIXELS, start_index)))
    assert batched_encoder.batch_size > 1
    assert ((actual * expected).sum(axis=1) > 1 - 1e-4).all()
    assert np.array_equal(actual, batched_embeddings[start_index:])


def test_filtered_mode_keeps_six_lowest_entropy_embeddings():
    logits = np.random.default_rng(0).normal(0, 2, 64)
    probabilities = 1 / (1 + np.exp(-logits))
    entropies = -probabilities * np.log(probabilities) - (1 - probabilities) * np.log(1 - probabilities)
    embeddings = make_embeddings(logits)
    pooled_embedding, count = pool_embeddings(embeddings, "filtered", HEAD)
    assert pooled_embedding == pytest.approx(normalise_vectors(embeddings[np.argsort(entropies)[:6]].mean(axis=0)))
    assert count == 64


@pytest.mark.parametrize(("mode", "expected_count"), [("single", 1), ("adaptive", 3), ("all", 64)])
def test_pooling_consumes_only_embeddings_that_mode_needs(mode, expected_count):
    embeddings = iter(make_embeddings(np.linspace(5, 5.1, 64)))
    _, count = pool_embeddings(embeddings, mode, HEAD)
    assert count == expected_count
    assert len(list(embeddings)) == 64 - expected_count


def test_adaptive_mode_agrees_with_all_and_uses_most_embeddings_near_threshold():
    rng, logit_threshold = np.random.default_rng(0), 0.7
    mean_logits = rng.normal(0, 2, 600).clip(-6, 6)
    counts, agreements = [], []
    for mean_logit in mean_logits:
        embeddings = make_embeddings(rng.normal(mean_logit, 0.4, 64))
        adaptive_embedding, count = pool_embeddings(embeddings, "adaptive", HEAD, logit_threshold)
        full_embedding, _ = pool_embeddings(embeddings, "all", HEAD, logit_threshold)
        is_adaptive_positive = HEAD.compute_logits(adaptive_embedding) >= logit_threshold
        agreements.append(is_adaptive_positive == (HEAD.compute_logits(full_embedding) >= logit_threshold))
        counts.append(count)
    is_near_threshold = abs(mean_logits - logit_threshold) < 0.1
    assert np.mean(agreements) >= 0.99
    assert np.mean(counts) <= 8
    assert np.array(counts)[is_near_threshold].mean() > 20


@pytest.mark.parametrize(("mode", "expected_counts"), [("all", [64]), ("filtered", [64]), ("adaptive", range(3, 65))])
def test_analysis_with_augmentation_is_reproducible(tiny_bundle, bundle_copy, write_file, mode, expected_counts):
    update_manifest(bundle_copy, views=mode)
    film_path = write_file(make_chest_film())
    analysis = Analyzer(bundle_copy).analyse(film_path)
    assert analysis == Analyzer(bundle_copy).analyse(film_path)
    assert analysis.views in expected_counts
    unaugmented_analysis = Analyzer(tiny_bundle).analyse(film_path)
    assert unaugmented_analysis.views == 1
    assert unaugmented_analysis.primary_score != analysis.primary_score
