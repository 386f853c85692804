"""The checks `bundle` and `provider`."""

import os
import re
import shutil
from unittest.mock import MagicMock

import numpy as np
import pytest

from cxrd.doctor import models
from cxrd.doctor.models import check_bundle, check_provider
from cxrd_models.bundle.reader import Bundle, hash_directory
from cxrd_models.bundle.writer import write_manifest


@pytest.fixture
def bundle_directory(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


def update_manifest(bundle_directory, **overrides):
    """Make the manifest's digests match the current files, and apply `overrides`."""
    digests = {name: digest for name, digest in hash_directory(bundle_directory).items() if name != "manifest.json"}
    manifest = Bundle(bundle_directory).manifest.model_copy(update={"files": digests} | overrides)
    write_manifest(bundle_directory, manifest)


def test_bundle_check_verifies_files_that_the_daemon_never_opens(get_check_output, bundle_directory):
    assert re.fullmatch(r"ok: .* all \d+ files match their digests", get_check_output(check_bundle))
    (bundle_directory / "scorer/text_encoder.weights").write_bytes(b"other")
    output = get_check_output(check_bundle)
    assert re.match("failed: .*text_encoder.weights does not match .* Copy the bundle again", output)


def test_provider_check_is_skipped_when_bundle_is_absent(get_check_output):
    assert re.match("failed: .* is not a bundle.*`cxrd export`", get_check_output(check_bundle))
    assert get_check_output(check_provider).startswith("skipped")


def test_provider_check_runs_self_test_and_creates_no_state(get_check_output, bundle_directory, tmp_path):
    assert re.match("ok: the bundle loads on cpu", get_check_output(check_provider))

    answers_path = bundle_directory / "scorer/known_answers.npz"
    with np.load(answers_path) as archive:
        answers = dict(archive)
    np.savez(answers_path, **answers | {"embeddings": -answers["embeddings"]})
    update_manifest(bundle_directory)
    assert get_check_output(check_bundle).startswith("ok")
    assert re.match("failed: .* fails its self-test .* Export it again", get_check_output(check_provider))
    assert not (tmp_path / "state").exists()


def test_provider_check_fails_when_device_is_unavailable(get_check_output, bundle_directory):
    update_manifest(bundle_directory, device="tensorrt")
    assert re.match("failed: .*Tensorrt.*Or retarget the bundle", get_check_output(check_provider))


@pytest.mark.usefixtures("bundle_directory")
def test_provider_check_uses_engine_cache_only_as_owner(get_check_output, tmp_path, monkeypatch):
    def create_worker(process, bundle, cache_directory, timeout_s):
        cache_directories.append(cache_directory)
        return MagicMock()

    cache_directories = []
    daemon_cache = tmp_path / "cache"
    daemon_cache.mkdir()
    monkeypatch.setattr(models, "WorkerProcess", MagicMock())
    monkeypatch.setattr(models, "WorkerClient", create_worker)
    monkeypatch.setenv("CACHE_DIRECTORY", str(daemon_cache))
    get_check_output(check_provider)
    monkeypatch.setattr(os, "geteuid", lambda: daemon_cache.stat().st_uid + 1)
    get_check_output(check_provider)

    owner_cache, other_user_cache = cache_directories
    assert owner_cache == daemon_cache
    assert not other_user_cache.exists()  # It was a temporary directory.
