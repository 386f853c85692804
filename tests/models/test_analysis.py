import platform
import subprocess
import sys

import numpy as np
import pytest

from cxrd_models.analysis import Analyzer
from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import BundleError, FilmFailedError
from cxrd_models.results import PRIMARY_FINDING
from cxrd_models.scoring.encoders import ImageEncoder
from cxrd_models.scoring.observations import SECONDARY_FINDINGS
from tests.support.images import make_chest_film
from tests.support.requirements import require_program
from tests.support.scorer_bundles import update_manifest


@pytest.fixture(scope="module")
def analyzer(tiny_bundle):
    return Analyzer(tiny_bundle)


def test_analysis_is_independent_of_bundle_path_and_previous_films(analyzer, bundle_copy, write_file):
    first_film, second_film = write_file(make_chest_film(0)), write_file(make_chest_film(1))
    expected = analyzer.analyse(first_film)
    other_analyzer = Analyzer(bundle_copy)
    assert other_analyzer.analyse(second_film).primary_score != expected.primary_score
    assert other_analyzer.analyse(first_film) == expected


def test_analysis_lists_every_finding_with_primary_first(analyzer, write_file):
    analysis = analyzer.analyse(write_file(make_chest_film()))
    assert list(analysis.scores) == [PRIMARY_FINDING, *SECONDARY_FINDINGS]


@pytest.mark.parametrize(
    ("subdirectory", "array_name", "model_name"),
    [("scorer", "embeddings", "image encoder"), ("drafter", "probabilities", "drafter")],
)
@pytest.mark.parametrize("offset", [0.3, np.nan])
def test_self_test_fails_when_known_answer_differs(bundle_copy, subdirectory, array_name, model_name, offset):
    path = bundle_copy / subdirectory / "known_answers.npz"
    arrays = dict(np.load(path))
    arrays[array_name] = arrays[array_name] + offset
    np.savez(path, **arrays)
    update_manifest(bundle_copy)
    with pytest.raises(BundleError, match=f"{model_name} fails its self-test"):
        Analyzer(bundle_copy)


def test_self_test_fails_when_device_repeats_first_output(tiny_bundle, monkeypatch):
    first_embedding = np.load(tiny_bundle / "scorer" / "known_answers.npz")["embeddings"][0]
    monkeypatch.setattr(ImageEncoder, "embed_batch", lambda *_: first_embedding[np.newaxis])
    with pytest.raises(BundleError, match="self-test"):
        Analyzer(tiny_bundle)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_analysis_fails_when_embedding_overflows(analyzer, monkeypatch, write_file, value):
    monkeypatch.setattr(ImageEncoder, "embed_image", lambda *_: np.full(64, value, np.float32))
    with pytest.raises(FilmFailedError, match="no usable embedding"):
        analyzer.analyse(write_file(make_chest_film()))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="VNNI is an x86 extension")
def test_int8_score_is_same_on_processor_without_vnni(analyzer, tiny_bundle, write_file):
    film_path = write_file(make_chest_film())
    assert Bundle(tiny_bundle).manifest.scorer.precision == "int8"
    script = (
        "import sys, pathlib, numpy\n"
        "from cxrd_models.analysis import Analyzer\n"
        "assert not numpy._core._multiarray_umath.__cpu_features__['AVX512VNNI']\n"
        "print(Analyzer(pathlib.Path(sys.argv[1])).analyse(pathlib.Path(sys.argv[2])).primary_score.value)"
    )
    command = [require_program("qemu-x86_64"), "-cpu", "Haswell", sys.executable, "-c", script, tiny_bundle, film_path]
    emulated_score = float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert emulated_score == pytest.approx(analyzer.analyse(film_path).primary_score.value, abs=0.01)
