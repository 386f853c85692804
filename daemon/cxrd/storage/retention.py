"""Deleting the pixels, names and text of finished work from the daemon's state."""

import logging
import time
from collections.abc import Iterator
from itertools import islice
from sqlite3 import Connection

from cxrd.storage.database import Database, audit_log, backups, patients, purge
from cxrd.storage.retention_clock import ClockJump, RetentionClock
from cxrd.storage.spool import FreeSpaceLevel, Spool
from cxrd.system.loop import Clock

_log = logging.getLogger(__name__)

_CLOCK_JUMPS_FILENAME = "clock-jumps.json"
_DAY_S = 86400
_MIN_GRACE_PERIOD_S = 7 * _DAY_S  # for unmatched dictations, suppressed studies and orphan files
_MIN_EARLY_PURGE_AGE_S = 3600  # most dictations arrive within this time, and need the study's images
_BATCH_SIZE = 20  # intake waits for the database during each batch
_SWEEP_BATCH_SIZE = 200
_BUSY_INTERVAL_S = 0.01
_MIN_IDLE_INTERVAL_S = 1.0
_IDLE_TO_CPU_TIME_RATIO = 100  # a step's CPU time grows with the number of studies that cannot be purged


class RetentionTask:
    """Purges expired studies and dictations, orphan spool files and pre-migration backups."""

    def __init__(
        self,
        database: Database,
        spool: Spool,
        keep_days: float,
        clock: Clock = time.time,
        monotonic_clock: Clock = time.monotonic,
    ) -> None:
        self._database = database
        self._spool = spool
        self._retention_s = keep_days * _DAY_S
        self._grace_period_s = max(self._retention_s, _MIN_GRACE_PERIOD_S)
        self._reason = f"keep_days is {keep_days:g}"
        self._monotonic_clock = monotonic_clock
        self._sweep_digests: Iterator[str] = iter(())
        self._sweep_started_at = float("-inf")
        self._wal_has_purged_data = True
        self._may_have_backups = True
        with database.transaction() as db:
            self._delivery_start_time = audit_log.get_delivery_start_time(db)
            downtime = purge.find_last_downtime(db)
        jumps_path = database.directory / _CLOCK_JUMPS_FILENAME
        self._clock = RetentionClock(jumps_path, ClockJump(*downtime) if downtime else None, clock, monotonic_clock)

    def run_step(self) -> float:
        """Purge one batch, and return the delay in seconds until the next step."""
        start_cpu_time = time.thread_time()
        # Durable, because a power failure could otherwise restore a study whose files are deleted.
        with self._database.transaction() as db:
            # Inside the transaction, so that no event is recorded after an undetected jump.
            if corrected_time := self._clock.read_clocks():
                purge.clamp_future_timestamps(db, corrected_time)
            self._purge_expired(db)
        if self._may_have_backups:
            directory = self._database.directory
            backups.delete_expired_backups(directory, self._clock.compute_cutoff(backups.MAX_BACKUP_AGE_S))
            self._may_have_backups = bool(backups.list_backups(directory))
        if self._delete_spool_files():
            return _BUSY_INTERVAL_S
        if self._wal_has_purged_data:
            self._wal_has_purged_data = not self._database.truncate_wal()
        return max(_MIN_IDLE_INTERVAL_S, _IDLE_TO_CPU_TIME_RATIO * (time.thread_time() - start_cpu_time))

    def _purge_expired(self, db: Connection) -> None:
        compute_cutoff = self._clock.compute_cutoff
        cutoff, reason = compute_cutoff(self._retention_s), self._reason
        purge.purge_unmatched_dictations(db, cutoff, compute_cutoff(_MIN_GRACE_PERIOD_S), _BATCH_SIZE, reason)
        # An update may concern a patient who never has a film, so it is kept only until a late one could arrive.
        self._wal_has_purged_data |= bool(patients.purge_demographics(db, compute_cutoff(_MIN_GRACE_PERIOD_S)))
        study_ids = purge.list_purgeable_studies(db, cutoff, _BATCH_SIZE)
        # Studies that shadow mode suppressed were never delivered, so their period starts when shadow mode ends.
        start_time = self._delivery_start_time
        if not study_ids and start_time is not None and start_time < compute_cutoff(self._grace_period_s):
            study_ids = purge.list_purgeable_studies(db, cutoff, _BATCH_SIZE, suppressed=True)
        if not study_ids and not self._spool.has_free_space(FreeSpaceLevel.EARLY_PURGE):
            study_ids = purge.list_purgeable_studies(db, compute_cutoff(_MIN_EARLY_PURGE_AGE_S), 1)
            reason = "early, because the disk was nearly full"
            for study_id in study_ids:
                _log.warning("the disk is nearly full, so the finished study %d is removed before keep_days", study_id)
        for study_id in study_ids:
            purge.purge_study(db, study_id, reason)

    def _delete_spool_files(self) -> bool:
        """Delete the files of purged work and one batch of orphan files. Return whether there may be more to do."""
        now = self._monotonic_clock()
        if now - self._sweep_started_at > _DAY_S:
            # A kill or a full disk can leave a file that the database never recorded. So can restoring an older
            # database, and the grace period gives the administrator time to notice that.
            self._sweep_digests = self._spool.iter_digests(self._clock.compute_cutoff(self._grace_period_s))
            self._sweep_started_at = now
        swept_digests = list(islice(self._sweep_digests, _SWEEP_BATCH_SIZE))
        # Inside the transaction, intake cannot commit the same content again.
        with self._database.transaction(durable=False) as db:
            purged_digests = purge.pop_pending_deletions(db)
            orphan_digests = set(purge.filter_unreferenced(db, swept_digests)).difference(purged_digests)
            self._spool.delete_files([*purge.filter_unreferenced(db, purged_digests), *orphan_digests])
        if orphan_digests:
            _log.warning("deleted %d old spool files that the database does not reference", len(orphan_digests))
        self._wal_has_purged_data |= bool(purged_digests)
        return bool(purged_digests or swept_digests)
