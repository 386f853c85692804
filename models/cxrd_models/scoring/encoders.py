"""The image and text encoders of a vision-language model. Both return unit-length embeddings."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cxrd_models.environment import get_core_count
from cxrd_models.films import resize_to_square
from cxrd_models.runtime import Session
from cxrd_models.scoring.heads import FloatArray
from cxrd_models.scoring.test_time_augmentation import AUGMENTATION_COUNT, make_augmenter
from cxrd_models.types import Device

IMAGE_GRAPH_FILENAME = "image_encoder.onnx"
TEXT_GRAPH_FILENAME = "text_encoder.onnx"
TOKENIZER_FILENAME = "tokenizer.json"

_PATCH_FEATURES_OUTPUT = "patch_features"
_GPU_BATCH_SIZE = 9  # Divides the 63 augmented copies, and one batch is enough for most adaptive decisions.


def resize_to_batch(pixel_array: NDArray[np.uint8], size: int, resampling: int) -> NDArray[np.float32]:
    """Return a batch of one `size` x `size` image, from 0 to 255. The graph applies the model's mean and deviation."""
    return np.asarray(resize_to_square(pixel_array, size, resampling), np.float32)[np.newaxis]


def tokenize_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> dict[str, NDArray[np.int64]]:
    """Return a batch of the tokenizer's fixed length, or else of the longest text's."""
    encodings = [tokenizer.encode(text) for text in texts]
    token_count = max(map(len, encodings))
    for encoding in encodings:
        encoding.pad(token_count)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
    }


class ImageEncoder:
    """Embeds images. For reproducibility, an augmentation has a fixed batch and index, and no batch mixes films."""

    def __init__(
        self, scorer_directory: Path, device: Device, size: int, resampling: int, cache_dir: Path | None = None
    ) -> None:
        # These are closures and not methods: a reference cycle through `self` would keep the sessions in memory.
        @cache
        def get_session(batch_size: int) -> Session:
            graph_path = scorer_directory / IMAGE_GRAPH_FILENAME
            return Session(graph_path, device, prefer_openvino=True, cache_dir=cache_dir, batch=batch_size)

        self.get_session = get_session
        self._get_binding = cache(lambda batch_size: get_session(batch_size).create_binding())
        self._resize_image = partial(resize_to_batch, size=size, resampling=resampling)
        self.batch_size = 1 if device == "cpu" else _GPU_BATCH_SIZE
        # A GPU would idle if one core computed the augmentations. On a CPU, the encoder needs every core.
        self._map_augmentations = map if device == "cpu" else ThreadPoolExecutor(get_core_count()).map

    def embed_image(self, pixel_array: NDArray[np.uint8]) -> FloatArray:
        return np.asarray(self.embed_batch([pixel_array])[0])

    @property
    def embedding_size(self) -> int:
        return int(self._get_binding(1).output_buffers["embeddings"].shape()[1])

    @property
    def has_patch_features(self) -> bool:
        """False for a bundle of format 1."""
        return _PATCH_FEATURES_OUTPUT in self._get_binding(1).output_buffers

    def embed_with_patches(self, pixel_array: NDArray[np.uint8]) -> tuple[FloatArray, FloatArray]:
        """Return the image's embedding, and a row of features for each patch of a square grid, in row-major order."""
        batch = self._resize_image(pixel_array)
        embeddings, patch_features = self._get_binding(1).run("embeddings", _PATCH_FEATURES_OUTPUT, pictures=batch)
        return embeddings[0], patch_features[0]

    def embed_batch(self, pixel_arrays: Iterable[NDArray[np.uint8]]) -> FloatArray:
        return self._run_graph(map(self._resize_image, pixel_arrays))

    def embed_augmentations(self, pixel_array: NDArray[np.uint8], start_index: int = 0) -> Iterator[FloatArray]:
        """Lazily yield the embeddings from `start_index` on. Index 0 is the original, and the others are augmented."""
        if start_index == 0:
            yield self.embed_image(pixel_array)
        augment_image = make_augmenter(pixel_array)
        batch_size = self.batch_size
        batch_starts = [start for start in range(1, AUGMENTATION_COUNT, batch_size) if start + batch_size > start_index]
        indices = [start + offset for start in batch_starts for offset in range(batch_size)]
        resized_images = self._map_augmentations(lambda index: self._resize_image(augment_image(index)), indices)
        for start in batch_starts:
            embeddings = self._run_graph(islice(resized_images, batch_size))
            yield from embeddings[max(start_index - start, 0) :]

    def _run_graph(self, resized_images: Iterable[FloatArray]) -> FloatArray:
        batch = np.concatenate(list(resized_images))
        return self._get_binding(len(batch)).run("embeddings", pictures=batch)[0]


class TextEncoder:
    """Embeds prompts, always on the CPU in fp32. It runs at export and adaptation, never for a film."""

    def __init__(self, scorer_directory: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(scorer_directory / TOKENIZER_FILENAME))
        self._session = Session(scorer_directory / TEXT_GRAPH_FILENAME, "cpu")

    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        inputs = tokenize_texts(self._tokenizer, texts)
        binding = self._session.create_binding(batch=len(texts), tokens=inputs["input_ids"].shape[1])
        return binding.run("embeddings", **inputs)[0]
