"""The code that runs on the cluster's nodes.

Ray logs every exception that is raised, and its text could hold patient data. So errors are returned as values.
"""

import logging
import os
import pickle
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cxrd.intake.directory.scanner import FileEntry
from cxrd.intake.ingest import ParsedFile, parse_file
from cxrd.system.files import is_unchanged
from cxrd.system.logs import format_error, start_logging
from cxrd.worker.client import MAX_CRASHES, WorkerClient, WorkerCrashError
from cxrd.worker.jobs import DraftJob, PipelineJob
from cxrd.worker.process import WorkerRole
from cxrd_models.bundle.reader import Bundle
from cxrd_models.environment import THREAD_LIMIT_VARIABLE, get_cache_directory
from cxrd_models.errors import BundleError, CxrdError, DeviceError, SetupError

# A row of a Ray dataset. "start_index" is the index of its first item. "payload" is a pickled list of items or of
# their results, or a pickled CxrdError that ends the run.
Chunk = dict[str, Any]


class InputMismatchError(SetupError):
    """A node cannot read an input file, or sees another stat fingerprint than the driver sent."""


@dataclass(frozen=True)
class NodeConfig:
    """The cxrd version and bundle that every node must share with the driver, and the settings of its workers."""

    version: str
    bundle_directory: Path
    bundle_id: str
    cpus_per_actor: int
    film_timeout_s: float


@dataclass(frozen=True)
class RemoteJob:
    """A job, and the stat fingerprint at ingestion of each file that it reads."""

    job: PipelineJob
    fingerprint_by_path: Mapping[Path, str]


def is_readable_and_unchanged(path: Path, stat_fingerprint: str) -> bool:
    return is_unchanged(path, stat_fingerprint) and os.access(path, os.R_OK)


def check_node(config: NodeConfig, with_bundle: bool) -> CxrdError | None:
    """Return the reason why this node cannot run jobs, or None. The bundle is checked only if `with_bundle`."""
    node_version = version("cxrd")
    if node_version != config.version:
        message = f"it has cxrd {node_version}, not {config.version}; install one version on every node"
        return SetupError(_add_node_name(message))
    if not with_bundle:
        return None
    hint = "Put the same bundle at the same path on every node."
    try:
        node_bundle_id = Bundle(config.bundle_directory).provenance.bundle_id
    except (BundleError, OSError):
        return BundleError(_add_node_name(f"it has no readable bundle at {config.bundle_directory}. {hint}"))
    if node_bundle_id != config.bundle_id:
        return BundleError(_add_node_name(f"{config.bundle_directory} is another bundle there. {hint}"))
    return None


def parse_chunk(chunk: Chunk, config: NodeConfig) -> Chunk:
    """A Ray Data task that hashes a chunk of `FileEntry` items and reads their headers."""
    return _process_chunk(chunk, _try_parse_file, check_node(config, with_bundle=False))


class AnalysisActor:
    """A Ray Data actor that runs chunks of `RemoteJob` items.

    Its worker is a child process, so a decoder that crashes or hangs does not end the actor.
    """

    def __init__(self, config: NodeConfig) -> None:
        os.environ[THREAD_LIMIT_VARIABLE] = str(config.cpus_per_actor)
        self._config = config
        self._worker = WorkerClient(
            WorkerRole.ANALYSIS, config.bundle_directory, get_cache_directory(), config.film_timeout_s
        )

    def __call__(self, chunk: Chunk) -> Chunk:
        return _process_chunk(chunk, self._run_remote_job, check_node(self._config, with_bundle=True))

    def _run_remote_job(self, remote_job: RemoteJob) -> object:
        """Return the job's result, or the CxrdError of its last attempt. Makes up to `MAX_CRASHES` attempts."""
        for _ in range(MAX_CRASHES):
            outcome = self._try_job(remote_job.job)
            if not isinstance(outcome, WorkerCrashError | DeviceError):
                break
        fingerprints = remote_job.fingerprint_by_path.items()
        if not all(is_readable_and_unchanged(path, fingerprint) for path, fingerprint in fingerprints):
            return _make_input_mismatch_error()  # the result could be another patient's
        # A device error ends the run, except in a draft, where the pipeline marks the dictation as failed.
        if isinstance(outcome, DeviceError) and not isinstance(remote_job.job, DraftJob):
            raise DeviceError(f"{outcome} (the same command resumes)")
        return outcome

    def _try_job(self, job: PipelineJob) -> object:
        if self._worker.start().bundle_id != self._config.bundle_id:
            raise BundleError(f"{self._config.bundle_directory} was replaced during the run")
        try:
            return self._worker.run_job(job)
        except CxrdError as error:
            return error


def _try_parse_file(file_entry: FileEntry) -> ParsedFile | InputMismatchError | None:
    """Return None for an invalid file. The driver then parses it, and records the same reason as a local run."""
    try:
        return parse_file(file_entry)
    except (CxrdError, OSError):
        if is_readable_and_unchanged(file_entry.resolved_path, file_entry.stat_fingerprint):
            return None
        return _make_input_mismatch_error()


def _process_chunk(chunk: Chunk, process_item: Callable[[Any], object], node_error: CxrdError | None) -> Chunk:
    """Return `chunk` with its payload replaced by the results, or by `node_error` or any error that is raised."""
    start_logging(logging.WARNING)
    try:
        payload = node_error or [process_item(item) for item in pickle.loads(chunk["payload"])]
    except Exception as error:
        payload = SetupError(_add_node_name(format_error(error)))
    return chunk | {"payload": pickle.dumps(payload)}


def _make_input_mismatch_error() -> InputMismatchError:
    hint = "mount the same storage at the same path on every node, readable by Ray's user"
    return InputMismatchError(_add_node_name(f"it does not see the inputs as the driver does; {hint}"))


def _add_node_name(message: str) -> str:
    return f"on the Ray node {socket.gethostname()}: {message}"
