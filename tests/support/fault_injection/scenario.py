"""Generate a scenario: the inputs to send and the faults to inject, in an order that depends only on the seed."""

import math
import os
import random
from dataclasses import dataclass
from enum import StrEnum
from itertools import cycle

from tests.support.fault_injection.traffic import CORRECTION_KINDS, generate_transfers

SEED = int(os.environ.get("CXRD_FAULT_SEED", "0"))
_MAX_TRANSFER_DELAY = 60  # from a study's first transfer to its last, counted in other studies
_KILLS_PER_STARTUP_KILL = 20


@dataclass(frozen=True)
class ScenarioConfig:
    study_count: int
    kill_count: int = 0
    crashing_image_count: int = 0
    correction_count: int = 0
    fault_repeat_count: int = 1  # how often each fault other than a kill is injected
    resource_sample_count: int = 0  # how often all work is drained and the processes are measured
    max_memory_growth_mb: float = 0  # from the middle resource sample to the last
    sender_count: int = 20
    keep_days: int = 30

    @property
    def max_queue(self):
        return 2 * self.sender_count


class FaultType(StrEnum):
    KILL_DAEMON = "daemon killed"
    KILL_WORKER = "worker killed"
    KILL_STARTING_DAEMON = "daemon killed while starting"
    KILL_STARTING_WORKER = "worker killed while starting"
    STOP_DAEMON = "daemon stopped"
    START_ON_FULL_DISK = "start on a full disk"
    DISK_LOW = "disk below min_free_mb"
    DISK_FULL = "disk with no byte left"
    PACS_DOWN = "PACS down"
    PACS_REJECTS_ASSOCIATIONS = "PACS rejects associations"
    PACS_HANGS = "PACS stalls"
    PACS_ABORTS = "PACS aborts"
    PACS_STORES_AND_ABORTS = "PACS stores, then aborts"
    PACS_RETURNS_A700 = "PACS answers A700"
    PACS_RETURNS_C000 = "PACS answers C000"
    PACS_RETURNS_A900 = "PACS answers A900"
    RIS_DOWN = "RIS down"
    RIS_RETURNS_AR = "RIS answers AR"
    RIS_STORES_AND_CLOSES = "RIS stores, then closes"
    TCP_PROBES = "bare TCP connections"
    STATUS_COMMAND = "cxrd status"
    RETRY_COMMAND = "cxrd retry"
    SAMPLE_RESOURCES = "resource sample"


_RUNNING_KILL_FAULTS = (FaultType.KILL_DAEMON, FaultType.KILL_WORKER)
_STARTUP_KILL_FAULTS = (FaultType.KILL_STARTING_DAEMON, FaultType.KILL_STARTING_WORKER)
KILL_FAULTS = _RUNNING_KILL_FAULTS + _STARTUP_KILL_FAULTS
_RESTART_FAULTS = (FaultType.STOP_DAEMON, FaultType.START_ON_FULL_DISK)
_NON_RESTARTING_FAULTS = tuple(
    fault_type
    for fault_type in FaultType
    if fault_type not in (*KILL_FAULTS, *_RESTART_FAULTS, FaultType.SAMPLE_RESOURCES)
)


@dataclass(frozen=True)
class Fault:
    fault_type: FaultType
    random_value: float = 0  # from 0 to 1; determines the fault's timing or duration


def generate_events(seed, config):
    """Return the scenario's transfers and faults, in order."""
    rng = random.Random(seed)
    crashing_study_indices = set(rng.sample(range(config.study_count), config.crashing_image_count))
    correction_kind_by_study = _assign_corrections(rng, config, crashing_study_indices)
    timeline = []  # (position, event), where study N's first transfer has position N
    for study_index in range(config.study_count):
        has_crashing_image = study_index in crashing_study_indices
        correction_kind = correction_kind_by_study.get(study_index)
        transfers = generate_transfers(rng, study_index, correction_kind, has_crashing_image=has_crashing_image)
        max_delay = min(_MAX_TRANSFER_DELAY, config.study_count - study_index)
        delays = [0, *sorted(rng.uniform(0, max_delay) for _ in transfers[1:])]
        timeline += [(study_index + delay, transfer) for delay, transfer in zip(delays, transfers, strict=True)]
    for fault_types in _list_fault_sequences(config):
        position = rng.uniform(0, config.study_count - config.sender_count / 2)  # so that work remains at the last
        timeline += [(position, Fault(fault_type, rng.random())) for fault_type in fault_types]
    for sample_number in range(1, config.resource_sample_count + 1):
        position = config.study_count * sample_number / config.resource_sample_count
        timeline.append((position, Fault(FaultType.SAMPLE_RESOURCES)))
    return [event for _, event in sorted(timeline, key=lambda entry: entry[0])]


def _list_fault_sequences(config):
    """Return lists of faults. Those within one list are injected consecutively."""
    repeated_faults = _NON_RESTARTING_FAULTS + (_RESTART_FAULTS if config.kill_count else ())
    sequences = [[fault_type] for fault_type in repeated_faults] * config.fault_repeat_count
    for startup_kill in _STARTUP_KILL_FAULTS:
        for _ in range(math.ceil(config.kill_count / _KILLS_PER_STARTUP_KILL)):
            sequences.append([FaultType.KILL_DAEMON, startup_kill])
    scheduled_kill_count = sum(fault_type in KILL_FAULTS for sequence in sequences for fault_type in sequence)
    for index in range(config.kill_count - scheduled_kill_count):
        sequences.append([_RUNNING_KILL_FAULTS[index % 2]])
    return sequences


def _assign_corrections(rng, config, excluded_study_indices):
    """Map study indices to kinds of correction. The kinds take turns, so that a short scenario has each of them."""
    study_indices = [index for index in range(config.study_count) if index not in excluded_study_indices]
    return dict(zip(rng.sample(study_indices, config.correction_count), cycle(CORRECTION_KINDS)))
