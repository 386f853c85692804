"""Run a scenario against the real daemon, and collect the result."""

import json
import math
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple
from functools import cache
from itertools import cycle, islice

from cxrd.config.http import User
from tests.support.dicom_peers import build_destination
from tests.support.fault_injection.disk import TmpfsDisk
from tests.support.fault_injection.fake_destinations import (
    DESTINATION_TIMEOUT_S,
    PACS_RESPONSE_FAULTS,
    RIS_RESPONSE_FAULTS,
    FaultInjectingPacs,
    FaultInjectingRis,
    reserve_port,
)
from tests.support.fault_injection.fake_senders import HTTP_PASSWORD, HTTP_USER, DaemonPorts, SenderPool
from tests.support.fault_injection.fresh_run import FreshRun
from tests.support.fault_injection.results import InstanceRow, ReceivedReport, ResourceSample, ScenarioResult
from tests.support.fault_injection.scenario import FaultType, generate_events
from tests.support.fault_injection.supervisor import Supervisor
from tests.support.fault_injection.traffic import Transfer
from tests.support.processes import TIMEOUT_S

_TCP_PROBE_COUNT = 50
_LOW_DISK_FREE_BYTES = 500_000  # below min_free_mb=1
_RELEASE_TIMEOUT_S = 5  # for threads, files and processes that are about to be released
# Watched files that have been ingested are subtracted here, and those that were written are added by the caller.
_UNFINISHED_WORK_SQL = """SELECT (SELECT count(*) FROM instances WHERE status = 'queued')
    + (SELECT count(*) FROM studies WHERE state != 'up_to_date')
    + (SELECT count(*) FROM dictations WHERE match_pending)
    + (SELECT count(*) FROM outbox WHERE state = 'pending')
    + (SELECT count(*) FROM component_errors)
    - (SELECT count(stat_fingerprint) FROM input_files)"""
_UNDELETED_STUDIES_SQL = """SELECT count(*) FROM studies WHERE study_key IS NOT NULL
    AND id NOT IN (SELECT study_id FROM instances WHERE status = 'failed')
    AND id NOT IN (SELECT study_id FROM dictations WHERE status = 'FAILED')
    AND id NOT IN (SELECT study_id FROM reports JOIN outbox ON report_id = id WHERE state = 'dead_lettered')"""
# A kill follows one of these log lines. The worker's show that it has loaded and has finished any interrupted job.
_WORKER_LOG_PATTERNS = (r"film \d+ scored", "reported on")
_DAEMON_LOG_PATTERNS = ("received from", *_WORKER_LOG_PATTERNS, "delivered")


def run_scenario(work_directory, bundle_directory, seed, config):
    """Return the ScenarioResult. The daemon's log is also written to `cxrd.log` in `work_directory`."""
    fresh_run = FreshRun(bundle_directory, work_directory)
    with ExitStack() as stack:
        runner = _ScenarioRunner(stack, work_directory, fresh_run.bundle_directory, config)
        try:
            for event in generate_events(seed, config):
                runner.apply_event(event)
            return runner.collect_result(fresh_run)
        except Exception as error:
            error.add_note("\n".join(["Last lines of the log:", *runner.supervisor.log_lines[-30:]]))
            raise
        finally:
            (work_directory / "cxrd.log").write_text("\n".join(runner.supervisor.log_lines))


def _poll_until_at_most(measure, limit):
    """Return the first value of `measure()` that does not exceed `limit`, or its value after `_RELEASE_TIMEOUT_S`."""
    deadline = time.monotonic() + _RELEASE_TIMEOUT_S
    while (value := measure()) > limit and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


class _FaultQueue:
    """Runs faults that have a duration one at a time, in the background."""

    def __init__(self, stack):
        self._executor = stack.enter_context(ThreadPoolExecutor(1))
        self._future = None

    def start_fault(self, function, *arguments):
        self.wait_until_idle()
        self._future = self._executor.submit(function, *arguments)

    def wait_until_idle(self):
        if self._future:
            self._future.result()


class _ScenarioRunner:
    def __init__(self, stack, work_directory, bundle_directory, config):
        def close_on_exit(resource):
            return stack.enter_context(closing(resource))

        self._config = config
        self._event_counts = Counter()
        self._resource_samples = {}
        self._ports = DaemonPorts(*(stack.enter_context(reserve_port()) for _ in range(3)))
        self._healthy_pacs = close_on_exit(FaultInjectingPacs(stack.enter_context(reserve_port())))
        self._faulty_pacs = close_on_exit(FaultInjectingPacs(stack.enter_context(reserve_port())))
        self._ris = close_on_exit(FaultInjectingRis(stack.enter_context(reserve_port())))
        self._disk = close_on_exit(TmpfsDisk(work_directory, size_mb=32 + config.study_count // 6))
        stack.callback(self._kill_orphans)
        self._senders = close_on_exit(
            SenderPool(config.sender_count, self._ports, work_directory / "in", lambda: self.supervisor)
        )
        self.supervisor = close_on_exit(Supervisor(work_directory, self._disk, self._build_settings(bundle_directory)))
        self._fault_queues = [_FaultQueue(stack) for _ in range(4)]
        self._pacs_faults, self._ris_faults, self._disk_faults, self._commands = self._fault_queues
        self.supervisor.wait_until_ready()

    def _build_settings(self, bundle_directory):
        return {
            "bundle": bundle_directory.absolute(),
            "state_dir": "state",
            "min_free_mb": 1,
            "max_queue": self._config.max_queue,
            "keep_days": self._config.keep_days,
            "listener": {"port": self._ports.dicom, "max_pdu_bytes": 8192},
            "hl7": {"port": self._ports.hl7, "max_connections": 32},
            "http": {
                "port": self._ports.http,
                "users": [{"name": HTTP_USER, "digest": User.hash_password(HTTP_PASSWORD)}],
            },
            "destinations": [
                build_destination(self._faulty_pacs.port, "faulty", timeout_s=DESTINATION_TIMEOUT_S, max_retry_s=0.5),
                build_destination(self._healthy_pacs.port, "healthy"),
                {"name": "ris", "kind": "hl7", "host": "127.0.0.1", "port": self._ris.port, "max_retry_s": 0.5},
            ],
            "watch": [{"path": "in", "settle_s": 0.1, "rescan_s": 5}],
        }

    def apply_event(self, event):
        if isinstance(event, Transfer):
            self._senders.submit_transfer(event)
        elif event.fault_type in (*PACS_RESPONSE_FAULTS, *RIS_RESPONSE_FAULTS):  # counted when they are applied
            destination = self._ris if event.fault_type in RIS_RESPONSE_FAULTS else self._faulty_pacs
            repeat_count = 1 if event.fault_type is FaultType.PACS_HANGS else 1 + int(4 * event.random_value)
            destination.pending_faults.extend([event.fault_type] * repeat_count)
        else:
            self._event_counts[event.fault_type] += 1
            self._inject_fault(event.fault_type, event.random_value)

    def _inject_fault(self, fault_type, random_value):
        supervisor, duration_s = self.supervisor, 0.5 + random_value
        match fault_type:
            case FaultType.KILL_DAEMON:
                self._wait_for_activity(fault_type, _DAEMON_LOG_PATTERNS, random_value)
                supervisor.restart_daemon(signal.SIGKILL)
            case FaultType.KILL_WORKER:
                self._wait_for_activity(fault_type, _WORKER_LOG_PATTERNS, random_value)
                supervisor.kill_worker()
            case FaultType.KILL_STARTING_DAEMON:
                supervisor.sleep_during_startup(random_value)
                supervisor.restart_daemon(signal.SIGKILL)
            case FaultType.KILL_STARTING_WORKER:
                supervisor.sleep_during_startup(0.8 * random_value)
                supervisor.kill_worker()
                supervisor.wait_until_ready_or_exited()
            case FaultType.STOP_DAEMON:
                self._wait_for_activity(fault_type, _DAEMON_LOG_PATTERNS, random_value)
                supervisor.restart_daemon(signal.SIGTERM)
            case FaultType.START_ON_FULL_DISK:
                self._disk_faults.wait_until_idle()
                supervisor.wait_until_ready()
                with self._disk.fill_disk():
                    supervisor.restart_daemon(signal.SIGTERM if random_value < 0.5 else signal.SIGKILL)
                    supervisor.wait_until_ready_or_exited()
            case FaultType.DISK_LOW | FaultType.DISK_FULL:
                self._disk_faults.wait_until_idle()
                supervisor.wait_until_ready()
                supervisor.wait_for_next_log_line("received from")
                free_bytes = _LOW_DISK_FREE_BYTES if fault_type is FaultType.DISK_LOW else 0
                self._disk_faults.start_fault(self._fill_disk, free_bytes, duration_s)
            case FaultType.PACS_DOWN:
                self._pacs_faults.start_fault(self._faulty_pacs.simulate_outage, 2 * duration_s)
            case FaultType.PACS_REJECTS_ASSOCIATIONS:
                self._pacs_faults.start_fault(self._faulty_pacs.reject_associations, 2 * duration_s)
            case FaultType.RIS_DOWN:
                self._ris_faults.start_fault(self._ris.simulate_outage, 2 * duration_s)
            case FaultType.TCP_PROBES:
                for port in islice(cycle(astuple(self._ports)), _TCP_PROBE_COUNT):
                    with suppress(ConnectionError):
                        socket.create_connection(("127.0.0.1", port)).close()
            case FaultType.STATUS_COMMAND:
                self._commands.start_fault(supervisor.run_command, "status", "--json")
            case FaultType.RETRY_COMMAND:
                self._commands.start_fault(supervisor.run_command, "retry")
            case FaultType.SAMPLE_RESOURCES:
                self._drain_work()
                self._sample_resources()

    def _wait_for_activity(self, fault_type, log_patterns, random_value):
        """Wait for one of `log_patterns` and up to 30 ms more, then count what the daemon is doing."""
        pattern_index, delay_fraction = divmod(random_value * len(log_patterns), 1)
        self.supervisor.wait_until_ready()
        self.supervisor.wait_for_next_log_line(log_patterns[int(pattern_index)])
        time.sleep(0.03 * delay_fraction)
        activities = {"analysing": self.supervisor.is_worker_running()}
        if fault_type is not FaultType.KILL_WORKER:
            activities["receiving"] = bool(self._senders.active_sender_names)
            activities["delivering"] = any(peer.is_busy for peer in (self._healthy_pacs, self._faulty_pacs, self._ris))
        activities["busy"] = any(activities.values())
        self._event_counts.update((fault_type, activity) for activity, is_active in activities.items() if is_active)

    def _fill_disk(self, free_bytes, duration_s):
        with self._disk.fill_disk(free_bytes):
            time.sleep(duration_s)

    def _drain_work(self):
        """Wait until all work is finished or progress stops, and return the number of unfinished work items."""
        for fault_queue in self._fault_queues:
            fault_queue.wait_until_idle()
        self._senders.wait_until_idle()
        self.supervisor.wait_until_ready()
        sql = _UNFINISHED_WORK_SQL if self._config.keep_days else f"{_UNFINISHED_WORK_SQL} + ({_UNDELETED_STUDIES_SQL})"
        min_count, deadline = math.inf, 0
        while True:
            (database_count,) = self._query_column(sql)
            unfinished_count = database_count + self._senders.written_file_count
            if unfinished_count < min_count:
                min_count, deadline = unfinished_count, time.monotonic() + TIMEOUT_S
            if not unfinished_count or time.monotonic() > deadline:
                return unfinished_count
            time.sleep(0.2)

    def _sample_resources(self):
        for process_name, process in self.supervisor.get_processes().items():
            listening_socket_count = len(astuple(self._ports)) if process_name == "daemon" else 0
            _poll_until_at_most(lambda process=process: len(process.net_connections()), listening_socket_count)
            samples = self._resource_samples.setdefault(process_name, [])
            if samples:
                thread_count = _poll_until_at_most(process.num_threads, samples[0].thread_count)
                open_file_count = _poll_until_at_most(process.num_fds, samples[0].open_file_count)
            else:
                time.sleep(0.2)  # for the last association's threads to exit
                thread_count, open_file_count = process.num_threads(), process.num_fds()
            samples.append(ResourceSample(process.memory_info().rss / 1e6, thread_count, open_file_count))

    def _query_column(self, sql):
        return tuple(value for (value,) in self._disk.query_database(sql))

    def _kill_orphans(self):
        """Kill the processes that remain in the disk's namespace, and return their command lines."""
        _poll_until_at_most(lambda: len(self._disk.list_processes()), 0)
        orphans = self._disk.list_processes()
        command_lines = tuple(" ".join(process.cmdline()) for process in orphans)
        for process in orphans:
            process.kill()
        return command_lines

    def _find_mismatched_spool_paths(self):
        state_directory = self._disk.state_directory
        referenced_paths = self._query_column("SELECT path FROM instances UNION SELECT path FROM dictations")
        spool_files = [path for path in (state_directory / "spool").rglob("*") if path.is_file()]
        existing_paths = {str(path.relative_to(state_directory)) for path in spool_files}
        return tuple(existing_paths ^ {path for path in referenced_paths if path})

    def collect_result(self, fresh_run):
        """Drain all work, retry what has failed, stop the daemon, and return the ScenarioResult."""
        unfinished_work_count = self._drain_work()
        self._faulty_pacs.pending_faults.clear()
        dead_lettered_report_uids = self._query_column(
            "SELECT sop_instance_uid FROM outbox JOIN reports ON id = report_id WHERE state = 'dead_lettered'"
        )
        instance_failure_reasons = self._query_column("SELECT reason FROM instances WHERE status = 'failed'")
        dictation_failure_reasons = self._query_column("SELECT reason FROM dictations WHERE status = 'FAILED'")
        self.supervisor.run_command("retry")
        unfinished_work_count = unfinished_work_count or self._drain_work()
        _poll_until_at_most(lambda: len(self._find_mismatched_spool_paths()), 0)
        mismatched_spool_paths = self._find_mismatched_spool_paths()
        status = json.loads(self.supervisor.run_command("status", "--json"))
        self.supervisor.close(signal.SIGTERM)

        parse_sr, inputs = cache(ReceivedReport.from_sr), frozenset(self._senders.acknowledged_inputs)
        instance_rows = self._disk.query_database(
            "SELECT sop_instance_uid, study_instance_uid, status, reason FROM instances"
        )
        applied_faults = self._faulty_pacs.applied_faults + self._ris.applied_faults
        self._event_counts.update(applied_faults, starts=self.supervisor.start_count)
        return ScenarioResult(
            config=self._config,
            acknowledged_inputs=inputs,
            expected_scores=fresh_run.list_scores(),
            expected_results=fresh_run.compute_results(inputs),
            healthy_pacs_reports=list(map(parse_sr, self._healthy_pacs.encoded_reports)),
            faulty_pacs_reports=list(map(parse_sr, self._faulty_pacs.encoded_reports)),
            ris_reports=list(map(ReceivedReport.from_oru, self._ris.encoded_reports)),
            instance_rows=[InstanceRow(*row) for row in instance_rows],
            response_counts=Counter(self._senders.responses),
            rejected_report_uids=frozenset(self._faulty_pacs.rejected_uids),
            dead_lettered_report_uids=dead_lettered_report_uids,
            instance_failure_reasons=instance_failure_reasons,
            dictation_failure_reasons=dictation_failure_reasons,
            dictation_count=self._query_column("SELECT count(*) FROM dictations")[0],
            status_problems=tuple(status["problems"]),
            unfinished_work_count=unfinished_work_count,
            mismatched_spool_paths=mismatched_spool_paths,
            orphan_command_lines=self._kill_orphans(),
            integrity_check_rows=self._query_column("PRAGMA integrity_check"),
            unexplained_failures=tuple(self.supervisor.unexplained_failures),
            log_lines=tuple(self.supervisor.log_lines),
            resource_samples=self._resource_samples,
            event_counts=self._event_counts,
        )
