import fcntl
import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Importing cxrd_models also turns ONNX Runtime's telemetry off before a test loads it.
from cxrd_models.atomic_files import write_atomically
from cxrd_models.environment import THREAD_LIMIT_VARIABLE

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

_BUNDLE_FIXTURES = {"tiny_weights", "tiny_bundle", "starter_bundle"}


def pytest_configure():
    """Limit each parallel test process to one compute thread, because pools that share cores waste time spinning."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        for variable in (THREAD_LIMIT_VARIABLE, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
            os.environ.setdefault(variable, "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the imported modules from garbage collection, whose full passes take 0.3 s once PyTorch is loaded."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark every test that needs an export as slow, so that `make test-fast` never loads PyTorch."""
    for item in items:
        if _BUNDLE_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory, worker_id):
    """Return a function that builds a named directory once for all test processes.

    If CXRD_TEST_CACHE names a directory, the results are stored there and reused by later runs.
    """
    process_directory = tmp_path_factory.getbasetemp()
    run_directory = process_directory if worker_id == "master" else process_directory.parent
    cache_directory = Path(os.environ.get("CXRD_TEST_CACHE") or run_directory).absolute()
    cache_directory.mkdir(parents=True, exist_ok=True)

    def get_or_build(name, build):
        path = cache_directory / name
        with path.with_suffix(".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not path.exists():
                build(path)
        return path

    return get_or_build


@pytest.fixture(scope="session")
def tiny_weights(build_once):
    """A directory with `siglip` and `t5`, both with seeded random weights."""

    def save_tiny_weights(weights_directory):
        from tests.support.weights import save_siglip, save_t5

        with write_atomically(weights_directory, durable=False) as temporary_directory:
            save_siglip(temporary_directory / "siglip")
            save_t5(temporary_directory / "t5")

    return build_once("tiny-weights", save_tiny_weights)


@pytest.fixture(scope="session")
def tiny_bundle(build_once, tiny_weights):
    """A bundle exported from `tiny_weights`."""

    def export_tiny_bundle(bundle_directory):
        from cxrd_export.export import export_bundle
        from tests.support.weights import write_recipe

        recipe = write_recipe(tiny_weights / "tiny.toml", {"source": "./siglip"}, {"source": "./t5"})
        export_bundle(recipe, bundle_directory)

    return build_once("tiny", export_tiny_bundle)


@pytest.fixture(scope="session")
def starter_bundle(build_once):
    """The `starter` bundle, with real weights."""

    def export_starter_bundle(bundle_directory):
        from cxrd_export.export import export_bundle

        export_bundle("starter", bundle_directory)

    return build_once("starter", export_starter_bundle)


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    """Redirect cxrd's cache to a temporary directory, but keep using the user's downloaded weights."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache_directory / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _restore_umask():
    """Some commands set the process's umask, which decides whether a later test's bundle is private."""
    original_umask = os.umask(0o022)
    yield
    os.umask(original_umask)
