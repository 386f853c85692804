"""The driver's connection to a Ray cluster. It maps the functions of `tasks` over items with Ray Data."""

import atexit
import logging
import math
import os
import pickle
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import chdir, suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, TypeVar

from cxrd.batch.ray import tasks
from cxrd.batch.ray.tasks import InputMismatchError, NodeConfig, RemoteJob
from cxrd.formatting import format_count
from cxrd.intake.directory.scanner import FileEntry
from cxrd.intake.ingest import ParsedFile
from cxrd.system.logs import format_error
from cxrd.system.loop import WakeupEvent, register_stop_handlers
from cxrd.worker.client import WorkerStoppedError
from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import CxrdError, SetupError

if not all(map(find_spec, ("pandas", "pyarrow", "ray"))):
    raise SetupError("--ray needs the `ray` extra; install cxrd[ray]")

# Ray reads these when it is imported.
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # otherwise a call without a connection starts a local cluster
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray finds this host's address via a public DNS server
}
os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray Data's own actors log a spurious error in every run

import ray
from ray.data import ActorPoolStrategy, DataContext, from_items
from ray.exceptions import NodeDiedError, RayError, TaskUnschedulableError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_T = TypeVar("_T")

_ADDRESS_PATTERN = re.compile(r"\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d{1,5})")
_HEAD_CHECK_TIMEOUT_S = 5
_HEAD_CHECK_INTERVAL_S = 5
_CONNECT_TIMEOUT_S = 25
_POLL_INTERVAL_S = 0.25
_MAX_CHUNK_SIZE = 32
_MIN_CHUNKS_PER_ACTOR = 4  # so that all actors finish at about the same time


class ClusterClient:
    """Runs work on the cluster whose head is at `address`. Once `wakeup` is stopped, waits raise WorkerStoppedError."""

    def __init__(
        self, address: str, cpus_per_actor: int, bundle: Bundle, film_timeout_s: float, wakeup: WakeupEvent
    ) -> None:
        match = _ADDRESS_PATTERN.fullmatch(address)
        if not match:
            raise SetupError("--ray takes the HOST:PORT of the cluster's head, as `ray start --head` prints it")
        self.provenance = bundle.provenance
        self._address = address
        self._head_endpoint = (match["host"], int(match["port"]))
        self._node_config = NodeConfig(
            version("cxrd"), bundle.path.absolute(), self.provenance.bundle_id, cpus_per_actor, film_timeout_s
        )
        self._actor_resources = {"CPU": cpus_per_actor}
        if bundle.manifest.device != "cpu":
            self._actor_resources["GPU"] = 1
        self._wakeup = wakeup
        self._is_connected = False
        self._has_unfinished_call = False
        self._head_checked_at = 0.0

    def connect(self) -> None:
        """Connect to the cluster. Raises SetupError or BundleError if it cannot run the jobs."""
        self._check_head_reachable()
        _configure_ray_output()
        self._has_unfinished_call = True
        initialise_ray = partial(ray.init, self._address, configure_logging=False, log_to_driver=False)
        try:
            with chdir("/"):  # Ray records the working directory, whose name may identify a patient
                self._call_interruptibly(initialise_ray, _CONNECT_TIMEOUT_S)
        except CxrdError:
            raise
        except Exception as error:  # no file has been read yet, so its text holds no patient data
            cause = str(error).partition("\n")[0].rstrip(".: ")
            raise SetupError(
                f"cannot join the Ray cluster at {self._address}: {cause}; run this on one of its nodes, "
                "with the same versions of Ray and Python, and give the head's own port"
            ) from None
        self._is_connected = True
        register_stop_handlers(self._wakeup.stop)  # `ray.init` has replaced the SIGTERM handler
        self._call_interruptibly(self._check_nodes)
        self._has_unfinished_call = False

    def parse_files(self, file_entries: Sequence[FileEntry]) -> Iterator[ParsedFile | InputMismatchError | None]:
        """Yield the outcome of `tasks.parse_chunk` for each file, in order."""
        outcomes = self._map_items(
            file_entries, tasks.parse_chunk, preserve_order=True, fn_args=[self._node_config], num_cpus=1
        )
        return (outcome for _, outcome in outcomes)

    def run_jobs(self, jobs: Sequence[RemoteJob]) -> Iterator[tuple[int, object]]:
        """Yield each job's index and outcome in order of completion. Ray reassigns the jobs of a lost actor."""
        actor_count = min(self._count_actor_slots(), len(jobs)) or 1
        return self._map_items(
            jobs,
            tasks.AnalysisActor,
            preserve_order=False,
            fn_constructor_args=[self._node_config],
            compute=ActorPoolStrategy(size=actor_count, max_tasks_in_flight_per_actor=2),
            num_cpus=self._actor_resources["CPU"],
            num_gpus=self._actor_resources.get("GPU", 0),
        )

    def close(self) -> None:
        if self._has_unfinished_call:
            # Ray's threads would crash or block a normal exit. The cluster releases this driver's resources itself.
            atexit.register(os._exit, 1)
        elif self._is_connected:
            ray.shutdown()

    def _check_head_reachable(self) -> None:
        """Without its head, Ray retries for minutes and then ends the process with no message."""
        try:
            socket.create_connection(self._head_endpoint, _HEAD_CHECK_TIMEOUT_S).close()
        except OSError as error:
            raise SetupError(
                f"cannot reach a Ray cluster at {self._address}: {error.strerror or error}; "
                "check the address, and that `ray start --head` is running there"
            ) from None
        self._head_checked_at = time.monotonic()

    def _check_nodes(self) -> None:
        """Run `tasks.check_node` on every node, and raise the first error."""
        if not self._count_actor_slots():
            resources = " and ".join(format_count(count, name) for name, count in self._actor_resources.items())
            raise SetupError(f"no node of the Ray cluster has {resources} for an actor; add one, or see --ray-cpus")
        remote_check = ray.remote(num_cpus=0)(tasks.check_node)
        hostname_by_result = {}
        for node in _list_usable_nodes():
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            needs_bundle = self._count_node_slots(node) > 0
            result = remote_check.options(scheduling_strategy=strategy).remote(self._node_config, needs_bundle)
            hostname_by_result[result] = node["NodeManagerHostname"]
        for result, hostname in hostname_by_result.items():
            try:
                with suppress(NodeDiedError, TaskUnschedulableError, WorkerCrashedError):  # the node has just left
                    if node_error := ray.get(result):
                        raise node_error
            except RayError:
                raise SetupError(
                    f"the Ray node {hostname} cannot run cxrd {self._node_config.version}; "
                    "install it there with the `ray` extra"
                ) from None

    def _count_actor_slots(self) -> int:
        """Return the number of actors that the cluster can run at once."""
        return sum(map(self._count_node_slots, _list_usable_nodes()))

    def _count_node_slots(self, node: dict[str, Any]) -> int:
        return min(int(node["Resources"].get(name, 0) // count) for name, count in self._actor_resources.items())

    def _map_items(
        self, items: Sequence[object], process_chunk: Any, *, preserve_order: bool, **map_options: Any
    ) -> Iterator[tuple[int, Any]]:
        """Apply `process_chunk`, a function or an actor class, to `items`. Yields each item's index and outcome."""
        if not items:
            return
        chunks = self._split_into_chunks(items)
        DataContext.get_current().execution_options.preserve_order = preserve_order
        self._has_unfinished_call = True
        try:
            dataset = from_items(chunks, override_num_blocks=len(chunks)).map(process_chunk, **map_options)
            blocks: Iterator[Any] = iter(
                dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
            )
            while (block := self._call_interruptibly(lambda: next(blocks, None))) is not None:
                for chunk in block.to_pylist():
                    payload = pickle.loads(chunk["payload"])
                    if isinstance(payload, CxrdError):
                        raise payload
                    yield from enumerate(payload, chunk["start_index"])
        except RayError as error:
            raise SetupError(f"the Ray cluster failed with {format_error(error)}; the same command resumes") from None
        self._has_unfinished_call = False

    def _split_into_chunks(self, items: Sequence[object]) -> list[tasks.Chunk]:
        min_chunk_count = _MIN_CHUNKS_PER_ACTOR * (self._count_actor_slots() or 1)
        chunk_size = min(math.ceil(len(items) / min_chunk_count), _MAX_CHUNK_SIZE)
        return [
            {"start_index": start, "payload": pickle.dumps(items[start : start + chunk_size])}
            for start in range(0, len(items), chunk_size)
        ]

    def _call_interruptibly(self, function: Callable[[], _T], timeout_s: float = math.inf) -> _T:
        """Call `function` on a daemon thread, which can be abandoned: Ray's blocking calls cannot be cancelled."""
        future: Future[_T] = Future()

        def call_function() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=call_function, daemon=True).start()
        deadline = time.monotonic() + timeout_s
        while not self._wakeup.is_stopped:
            if wait([future], _POLL_INTERVAL_S).done:
                return future.result()
            if time.monotonic() > deadline:
                raise TimeoutError(f"no response within {timeout_s:g} s")
            if time.monotonic() > self._head_checked_at + _HEAD_CHECK_INTERVAL_S:
                self._check_head_reachable()
        raise WorkerStoppedError("the run was stopped")


def _list_usable_nodes() -> list[dict[str, Any]]:
    """Return the nodes that are alive and have CPUs."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]


def _configure_ray_output() -> None:
    # Ray's dashboard shows the command line, whose paths may identify patients.
    ray._raylet.setproctitle("cxrd batch")  # type: ignore[attr-defined]
    for logger_name in ("ray", "ray.data"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    context = DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # the workers have their own timeouts
