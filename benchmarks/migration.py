"""The time and disk space that it takes to migrate a format 1 database of 100,000 studies."""

import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.targets import require
from benchmarks.timing import format_duration, print_table
from cxrd.storage.database import open_database_exclusive
from tests.daemon.formats.fixtures import create_format_1_state

STUDY_COUNT = 100_000
_SIZE_SAMPLE_INTERVAL = 50  # progress reports; measuring at each one would slow the migration


def run() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        state_directory = create_format_1_state(Path(temporary_directory, "state"), STUDY_COUNT)
        initial_bytes = _measure_size(state_directory)
        progress_times, sizes = [time.perf_counter()], [initial_bytes]

        def record_progress() -> None:
            progress_times.append(time.perf_counter())
            if len(progress_times) % _SIZE_SAMPLE_INTERVAL == 0:
                sizes.append(_measure_size(state_directory))

        with open_database_exclusive(state_directory, record_progress) as database:
            record_progress()
            with database.transaction() as db:
                (migrated_count,) = db.execute("SELECT count(*) FROM study_findings WHERE position = 0").fetchone()
    require(migrated_count == STUDY_COUNT, f"{migrated_count:,} of {STUDY_COUNT:,} studies kept their score")
    longest_gap_s = max(end - start for start, end in pairwise(progress_times))
    print_table(
        ["Migration from format 1", f"{STUDY_COUNT:,} studies"],
        [
            ["Database", f"{initial_bytes / 1e6:,.0f} MB"],
            ["Backup and migration", format_duration(progress_times[-1] - progress_times[0])],
            ["Longest time without a progress report to systemd", format_duration(longest_gap_s)],
            ["Peak additional disk space", f"{(max(sizes) - initial_bytes) / 1e6:,.0f} MB"],
        ],
    )


def _measure_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.iterdir())
