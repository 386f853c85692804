"""A cache of film embeddings in the user's cache directory, keyed by image encoder and file content."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from cxrd_models.atomic_files import open_atomically
from cxrd_models.bundle.reader import SCORER, Bundle, hash_file, hash_json
from cxrd_models.dicom.attributes import get_code_string
from cxrd_models.environment import get_cache_directory
from cxrd_models.films import Film, FilmGeometry, read_film, read_header
from cxrd_models.runtime import runtime_version
from cxrd_models.scoring import self_test
from cxrd_models.scoring.classifier import Encoder
from cxrd_models.scoring.encoders import IMAGE_GRAPH_FILENAME
from cxrd_models.scoring.heads import FloatArray
from cxrd_models.scoring.ood_filter import make_thumbnail
from cxrd_models.scoring.test_time_augmentation import AUGMENTATION_COUNT

_PREPROCESSING_PACKAGES = ("cxrd", "imagecodecs", "pillow", "pydicom")
# These are hashed, because the version of cxrd is the same across the commits of a development release.
_PREPROCESSING_DIRECTORIES = [Path(__file__).parents[1] / name for name in ("dicom", "films", "scoring")]


def hash_patient_id(patient_id: str) -> str:
    """Return a short hash for matching patients between tables. It ignores leading zeros, which spreadsheets drop."""
    return hashlib.sha256(patient_id.upper().lstrip("0").encode()).hexdigest()[:12]


def _hash_preprocessing_files() -> str:
    """Return a digest of the code, and of the orientation weights, that turn a file into the encoder's input."""
    paths = sorted(path for directory in _PREPROCESSING_DIRECTORIES for path in directory.iterdir() if path.is_file())
    return hash_json([hash_file(path) for path in paths])


class CachedFilm:
    """A film's thumbnail, age, patient hash and embeddings. The file is decoded only on a cache miss."""

    def __init__(self, path: Path, digest: str, record_path: Path, cache: "EmbeddingCache") -> None:
        self._path = path
        self._record_path = record_path
        self._cache = cache
        self.digest = digest
        try:
            record = dict(np.load(record_path))
        except (FileNotFoundError, BadZipFile, EOFError, ValueError):  # A power failure can truncate a record.
            record = self._compute_record()
        self.embeddings: list[FloatArray] = list(record["views"])  # those computed so far, by augmentation index
        self.thumbnail = record["thumbnail"]
        self.age = None if math.isnan(record["age"]) else float(record["age"])
        self.patient_hash = str(record["patient"])  # of the Patient ID, or else of `digest`

    @cached_property
    def _film(self) -> Film:
        return read_film(self._path)

    def _compute_record(self) -> dict[str, Any]:
        header = read_header(self._path)
        patient_id = get_code_string(header, "PatientID") if header else ""
        return {
            "views": [],
            "thumbnail": make_thumbnail(self._film.picture),
            "age": math.nan if self._film.age is None else self._film.age,
            "patient": hash_patient_id(patient_id or self.digest),
        }

    def iter_embeddings(self) -> Iterator[FloatArray]:
        """Yield the cached embeddings, then compute the remaining ones on demand."""
        yield from self.embeddings
        if len(self.embeddings) < AUGMENTATION_COUNT:
            for embedding in self._cache.encoder.embed_augmentations(self._film.picture, len(self.embeddings)):
                self.embeddings.append(embedding)
                yield embedding

    def compute_patch_features(self) -> tuple[FloatArray, FilmGeometry]:
        """Return the patch features and their geometry. The same run of the encoder gives the first embedding."""
        embedding, patch_features = self._cache.encoder.embed_with_patches(self._film.picture)
        if not self.embeddings:
            self.embeddings.append(embedding)
        return patch_features, self._film.geometry

    def save_record(self) -> None:
        age = math.nan if self.age is None else self.age
        with open_atomically(self._record_path, durable=False, mode=0o600) as file:
            np.savez(file, views=self.embeddings, thumbnail=self.thumbnail, age=age, patient=self.patient_hash)


class EmbeddingCache:
    """The cache for one bundle's image encoder. Changing any software that affects an embedding starts a new one."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        manifest = bundle.manifest
        graph_digests = [
            digest for name, digest in manifest.files.items() if Path(name).stem == Path(IMAGE_GRAPH_FILENAME).stem
        ]
        software_versions = [runtime_version, *map(version, _PREPROCESSING_PACKAGES), _hash_preprocessing_files()]
        preprocessing = manifest.scorer.model_dump(include={"resampling", "classifier"})
        cache_key = hash_json([graph_digests, manifest.device, preprocessing, software_versions])[:16]
        root_directory = get_cache_directory() / "embeddings"
        root_directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # Embeddings are derived from patient data.
        self._directory = root_directory / cache_key
        self._directory.mkdir(exist_ok=True)

    @cached_property
    def encoder(self) -> Encoder:
        return self_test.load_encoder(self._bundle.path / SCORER, self._bundle.manifest)

    @contextmanager
    def open_film(self, path: Path) -> Iterator[CachedFilm]:
        """Yield the film at `path`, and save any embeddings that the block computes."""
        digest = hash_file(path)
        film = CachedFilm(path, digest, self._directory / f"{digest}.npz", self)
        cached_count = len(film.embeddings)
        try:
            yield film
        finally:
            if len(film.embeddings) > cached_count and np.isfinite(film.embeddings).all():
                film.save_record()
