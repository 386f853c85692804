"""Checks the bundle's files, and that the bundle runs on its device."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from cxrd.config import Config
from cxrd.doctor.filesystem import is_daemon_running
from cxrd.system.checks import CheckResult, CheckStatus
from cxrd.worker.client import WorkerClient
from cxrd.worker.process import WorkerProcess
from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import BundleError, DeviceError


def check_bundle(config: Config) -> Iterator[CheckResult]:
    bundle = Bundle(config.bundle)
    bundle.verify_files()
    identity = f"{bundle.provenance.recipe} {bundle.provenance.bundle_id[:12]}"
    detail = f"{config.bundle} ({identity}): all {len(bundle.manifest.files)} files match their digests"
    yield CheckResult(CheckStatus.OK, detail)


def check_provider(config: Config) -> Iterator[CheckResult]:
    """Load and self-test the bundle in a worker process, as the daemon does. Call this on the main thread."""
    try:
        manifest = Bundle(config.bundle).manifest
    except (BundleError, OSError):
        yield CheckResult(CheckStatus.SKIPPED, "this check needs a valid bundle")
        return
    with TemporaryDirectory() as temporary_directory:
        cache_directory = config.cache_dir if _can_use_cache(config.cache_dir) else Path(temporary_directory)
        with closing(WorkerClient(WorkerProcess(), config.bundle, cache_directory, config.film_timeout_s)) as worker:
            try:
                worker.start()
            except DeviceError as error:
                if is_daemon_running(config):
                    raise DeviceError(f"{error} If memory is short, stop the daemon and check again.") from None
                raise
    detail = f"the bundle loads on {manifest.device}, in {manifest.scorer.precision}, and passes its self-test"
    yield CheckResult(CheckStatus.OK, detail)


def _can_use_cache(cache_directory: Path) -> bool:
    """Return whether this user owns `cache_directory` or, unless this is root, the existing parent that will hold it.

    The daemon must be able to replace any engine that doctor builds, and doctor must not create the state directory.
    """
    with suppress(OSError):
        must_exist = cache_directory.exists() or os.geteuid() == 0
        owned_directory = cache_directory if must_exist else cache_directory.parent
        return owned_directory.stat().st_uid == os.geteuid()
    return False
