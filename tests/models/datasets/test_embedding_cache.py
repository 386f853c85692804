import shutil

import pytest
from PIL import Image

from cxrd_models.bundle.reader import Bundle
from cxrd_models.datasets import embedding_cache
from cxrd_models.scoring.encoders import ImageEncoder
from tests.support.labelled_images import make_labelled_pixels, write_labelled_images
from tests.support.scorer_bundles import adapt_bundle

SELF_TEST_BATCH_COUNT = 3


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_second_adaptation_embeds_only_changed_films(tiny_bundle, tmp_path, monkeypatch):
    table_path = write_labelled_images(tmp_path, range(24))
    first_bundle = adapt_bundle(table_path, "probe", tiny_bundle, tmp_path / "first")
    batches = []
    original_embed_batch = ImageEncoder.embed_batch

    def record_batch(encoder, pixel_arrays):
        batches.append(pixel_arrays)
        return original_embed_batch(encoder, pixel_arrays)

    monkeypatch.setattr(ImageEncoder, "embed_batch", record_batch)
    adapt_bundle(table_path, "knn", first_bundle, tmp_path / "second")
    assert batches == []

    Image.fromarray(make_labelled_pixels(1, pneumonia=False)).save(tmp_path / "0.png")
    adapt_bundle(table_path, "knn", first_bundle, tmp_path / "third")
    assert len(batches) == 1 + SELF_TEST_BATCH_COUNT


@pytest.fixture
def count_cached_then_embed(tiny_bundle, write_file):
    film_path = write_file(Image.fromarray(make_labelled_pixels(0, pneumonia=False)))

    def open_film():
        with embedding_cache.EmbeddingCache(Bundle(tiny_bundle)).open_film(film_path) as film:
            cached_count = len(film.embeddings)
            next(film.iter_embeddings())
        return cached_count

    return open_film


@pytest.mark.parametrize(("attribute", "replacement"), [("runtime_version", "99"), ("version", lambda package: "99")])
def test_cache_misses_after_runtime_or_decoder_upgrade(count_cached_then_embed, monkeypatch, attribute, replacement):
    assert count_cached_then_embed() == 0
    assert count_cached_then_embed() == 1
    monkeypatch.setattr(embedding_cache, attribute, replacement)
    assert count_cached_then_embed() == 0


def test_cache_misses_after_change_of_preprocessing(count_cached_then_embed, tmp_path, monkeypatch):
    directories = [shutil.copytree(path, tmp_path / path.name) for path in embedding_cache._PREPROCESSING_DIRECTORIES]
    monkeypatch.setattr(embedding_cache, "_PREPROCESSING_DIRECTORIES", directories)
    assert count_cached_then_embed() == 0
    assert count_cached_then_embed() == 1
    for filename in ("borders.py", "orientation.npz"):
        (tmp_path / "films" / filename).write_bytes(b"changed")
        assert count_cached_then_embed() == 0


def test_truncated_cache_record_is_recomputed(tiny_bundle, tmp_path, cache_directory):
    table_path = write_labelled_images(tmp_path, range(24))
    expected = Bundle(adapt_bundle(table_path, "knn", tiny_bundle, tmp_path / "first")).provenance
    record_paths = list(cache_directory.rglob("*.npz"))
    for record_path, length in zip(record_paths[:3], [0, 3, 100], strict=True):
        record_path.write_bytes(record_path.read_bytes()[:length])
    assert Bundle(adapt_bundle(table_path, "knn", tiny_bundle, tmp_path / "second")).provenance == expected
