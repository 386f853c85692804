"""`cxrd serve`: creates the daemon's components, connects them, and runs them until it is stopped."""

import ctypes
import logging
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, TYPE_CHECKING

from cxrd.config import Config
from cxrd.config.directories import WatchConfig
from cxrd.delivery import OutboxDispatcher
from cxrd.delivery.monitor import DestinationMonitor, check_destinations
from cxrd.intake.dicom.storage_scp import StorageScp
from cxrd.intake.directory.scanner import DirectoryScanner
from cxrd.intake.directory.watcher import DirectoryWatcher
from cxrd.intake.ingest import SpoolingIngestor
from cxrd.net.pynetdicom_patches import abort_associations
from cxrd.pipeline.recovery import record_loading, recover_on_startup
from cxrd.pipeline.routing import Router
from cxrd.pipeline.runner import Pipeline
from cxrd.pipeline.study_completion import StudyCompletionTracker
from cxrd.storage.database import Database, component_errors, open_database_exclusive
from cxrd.storage.database.audit_log import Actor, Sender
from cxrd.storage.retention import RetentionTask
from cxrd.storage.spool import Spool
from cxrd.system.logs import format_error, start_logging
from cxrd.system.loop import Step, WakeupEvent, register_stop_handlers, run_loop, start_loop
from cxrd.system.readiness import ListenerAddresses, write_addresses
from cxrd.system.systemd import SystemdNotifier, WatchdogWakeupEvent
from cxrd.worker.client import WorkerClient
from cxrd.worker.process import WorkerProcess
from cxrd_models.bundle.reader import Bundle
from cxrd_models.errors import DeviceError, SetupError
from cxrd_models.results import Provenance

if TYPE_CHECKING:
    from cxrd.intake.hl7.server import Hl7Server
    from cxrd.web.server import WebServer

_log = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_S = 1.0  # lets a delivery that is in progress finish
_DATABASE_POLL_INTERVAL_S = 0.5
_M_ARENA_MAX = -8
_LOG_LEVELS = {"INFO": logging.INFO, "WARNING": logging.WARNING, "ERROR": logging.ERROR}


def run_service(worker_process: WorkerProcess, config: Config, ready_pipe: IO[bytes] | None = None) -> None:
    """Run the daemon until SIGTERM or SIGINT. The listeners' addresses go to `ready_pipe` once it is ready."""
    start_logging(_get_log_level())
    # With several malloc arenas, each association's threads would leave free memory in heaps of their own.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    notifier = SystemdNotifier(os.environ)
    wakeup = WatchdogWakeupEvent(notifier)
    worker = WorkerClient(
        worker_process, config.bundle, config.cache_dir, config.film_timeout_s, notifier.report_progress
    )
    register_stop_handlers(wakeup.stop, worker.interrupt)
    notifier.set_status("loading the bundle")
    notifier.report_progress()
    Bundle(config.bundle)  # rejects an invalid manifest before the state directory is created
    with (
        open_database_exclusive(config.state_dir, on_progress=notifier.report_progress, is_daemon=True) as database,
        closing(worker),
        ExitStack() as stack,
    ):
        service = _Service(config, database, worker, notifier, wakeup, stack)
        try:
            provenance = service.load_models()
        except DeviceError:
            if wakeup.is_stopped:
                return
            raise
        service.run(provenance, ready_pipe)
    _log.info("stopped")


def _get_log_level() -> int:
    level_name = os.environ.get("CXRD_LOG_LEVEL") or "INFO"
    if level_name.upper() not in _LOG_LEVELS:
        raise SetupError(f"CXRD_LOG_LEVEL={level_name} is not one of {', '.join(_LOG_LEVELS)}")
    return _LOG_LEVELS[level_name.upper()]


@dataclass(frozen=True)
class _Component:
    """A loop whose current error `cxrd status` shows under `name`.

    `get_error` returns an error that `step` handled without raising.
    """

    database: Database
    name: str
    step: Step
    wakeup: WakeupEvent = field(default_factory=WakeupEvent)
    get_error: Callable[[], str | None] = lambda: None

    def run_step(self) -> float | None:
        """Run `step`, and record or clear the component's error."""
        message = None
        try:
            return self.step()
        except Exception as error:
            message = None if self.wakeup.is_stopped else format_error(error)
            raise
        finally:
            # The error may be a full disk, in which case it cannot be recorded.
            with suppress(sqlite3.Error), self.database.transaction(durable=False) as db:
                component_errors.record_error(db, self.name, message or self.get_error())


class _Service:
    """The daemon's components. `stack` closes them.

    The constructor binds the listeners' ports, so that a port conflict is reported before the models load. The
    listeners accept connections only once `run` is called. `wakeup` belongs to the pipeline, on the calling thread.
    """

    def __init__(
        self,
        config: Config,
        database: Database,
        worker: WorkerClient,
        notifier: SystemdNotifier,
        wakeup: WakeupEvent,
        stack: ExitStack,
    ) -> None:
        self._config = config
        self._database = database
        self._worker = worker
        self._notifier = notifier
        self._wakeup = wakeup
        self._stack = stack
        self._spool = Spool(database.directory, min_free_mb=config.min_free_mb, max_object_mb=config.max_object_mb)
        record_loading(database, self._spool)
        completion_tracker = StudyCompletionTracker(config.quiet_s, wakeup)
        self._ingestor = SpoolingIngestor(
            database, completion_tracker, self._spool, config.max_queue, config.max_study_age_days
        )
        stack.callback(abort_associations)
        self._storage_scp = stack.enter_context(closing(StorageScp(config.listener, self._ingestor)))
        self._router = Router(config.destinations, config.shadow)
        destinations = config.destinations if self._router.is_delivery_enabled else ()
        self._monitors = [
            DestinationMonitor(OutboxDispatcher(database, destination, config.listener.ae_title), destination, config)
            for destination in destinations
        ]
        self._dispatchers = [monitor.dispatcher for monitor in self._monitors]
        self._hl7_server = self._create_hl7_server()
        self._web_server = self._create_web_server()

    def load_models(self) -> Provenance:
        """Block until the workers have loaded the bundle."""
        provenance = self._worker.start()
        if self._web_server:
            self._web_server.wait_until_ready(self._wakeup)
        return provenance

    def run(self, provenance: Provenance, ready_pipe: IO[bytes] | None) -> None:
        """Start the listeners and the background threads, and run the pipeline until `wakeup` is stopped."""
        actor = Actor(self._config.listener.ae_title, self._storage_scp.address)
        recover_on_startup(self._config, self._database, self._router, actor, provenance)
        components = self._create_background_components()
        ready_status = self._format_ready_status(provenance)
        analysis = self._create_analysis_component(ready_status)
        threads = [start_loop(component.name, component.run_step, component.wakeup) for component in components]
        addresses = self._start_listeners()
        _log.info("ready: %s", ready_status)
        self._notifier.notify_ready(ready_status)
        if ready_pipe:
            with suppress(BrokenPipeError):  # the parent no longer waits
                write_addresses(ready_pipe, addresses)

        run_loop(analysis.name, analysis.run_step, analysis.wakeup)

        self._notifier.notify_stopping()
        for component in components:
            component.wakeup.stop()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def _create_hl7_server(self) -> "Hl7Server | None":
        if not self._config.hl7:
            return None
        from cxrd.intake.hl7.server import Hl7Server  # needs the `hl7` extra

        return self._stack.enter_context(closing(Hl7Server(self._config.hl7, self._ingestor)))

    def _create_web_server(self) -> "WebServer | None":
        if not self._config.http:
            return None
        from cxrd.web.server import WebServer  # needs the `http` extra

        server = WebServer(
            self._config,
            self._config.http,
            self._database,
            self._ingestor,
            self._worker,
            self._resume_work,
            partial(check_destinations, self._monitors),
        )
        return self._stack.enter_context(closing(server))

    def _start_listeners(self) -> ListenerAddresses:
        self._storage_scp.start(self._notifier.record_listener_iteration)
        addresses = {}
        for protocol, server in (("HL7", self._hl7_server), ("HTTP", self._web_server)):
            if server:
                server.start()
                addresses[protocol] = server.address
                _log.info("%s is served on %s", protocol, server.address)
        return ListenerAddresses(self._storage_scp.address, hl7=addresses.get("HL7"), http=addresses.get("HTTP"))

    def _create_background_components(self) -> list[_Component]:
        retention = RetentionTask(self._database, self._spool, self._config.keep_days)
        return [
            *map(self._create_delivery_component, self._monitors),
            *map(self._create_watcher_component, self._config.watch),
            _Component(self._database, "retention", retention.run_step),
            self._create_database_poll_component(),
        ]

    def _create_delivery_component(self, monitor: DestinationMonitor) -> _Component:
        dispatcher = monitor.dispatcher
        return _Component(self._database, dispatcher.name, monitor.run_step, dispatcher.wakeup, monitor.get_error)

    def _create_watcher_component(self, watch: WatchConfig) -> _Component:
        root, wakeup = str(watch.path), WakeupEvent()
        scanner = DirectoryScanner([root], self._config.list_excluded_directories(watch), skip_temporary=True)
        watcher = DirectoryWatcher(scanner, watch, self._ingestor, wakeup, sender=Sender(watch.name, root))
        self._stack.callback(watcher.close)
        return _Component(self._database, f"folder {root}", watcher.run_step, wakeup, lambda: watcher.error)

    def _create_database_poll_component(self) -> _Component:
        """Detect commits by other processes, so that `cxrd retry` needs no channel to the daemon."""
        last_version = self._database.get_data_version()

        def poll_database() -> float:
            nonlocal last_version
            version = self._database.get_data_version()
            if version != last_version:
                last_version = version
                self._resume_work()
            return _DATABASE_POLL_INTERVAL_S

        return _Component(self._database, "operators", poll_database)

    def _create_analysis_component(self, ready_status: str) -> _Component:
        pipeline = Pipeline(
            self._database,
            self._worker,
            self._ingestor.completion_tracker,
            self._router,
            on_study=self._notify_dispatchers,
        )

        def run_pipeline_step() -> float | None:
            # An error goes to systemd's status line, and the watchdog pings continue: a restart would not repair a
            # disk or a device, and senders would be refused during it.
            try:
                delay_s = pipeline.run_step()
            except Exception as error:
                self._notifier.set_status(f"not analysing: {format_error(error)}")
                raise
            self._notifier.set_status(ready_status)
            return delay_s

        return _Component(self._database, component_errors.ANALYSIS_COMPONENT, run_pipeline_step, self._wakeup)

    def _format_ready_status(self, provenance: Provenance) -> str:
        status = (
            f"{self._config.listener.ae_title} listening on {self._storage_scp.address} "
            f"with bundle {provenance.bundle_id} ({provenance.recipe})"
        )
        return f"{status}, in shadow mode" if self._config.shadow else status

    def _notify_dispatchers(self, study_id: int) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.wakeup.notify()

    def _resume_work(self) -> None:
        """Wake the pipeline and end every destination's backoff, after an operator has changed the database."""
        self._wakeup.notify()
        for dispatcher in self._dispatchers:
            dispatcher.reset_backoff()
