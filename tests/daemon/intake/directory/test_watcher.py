import os
import shutil
from contextlib import closing

import pytest

from cxrd.config import WatchTimeouts
from cxrd.intake import ingest
from cxrd.intake.directory.scanner import DirectoryScanner
from cxrd.intake.directory.watcher import DirectoryWatcher, _EventQueue
from cxrd.storage.database import instances
from cxrd.storage.spool import Spool
from cxrd.system.loop import WakeupEvent, start_loop
from tests.support.images import make_chest_film, make_chest_pixels, save_dataset
from tests.support.processes import query_database, wait_until

ONE_DAY_S = 86400


def count_rows(database, table):
    ((row_count,),) = query_database(database.directory, f"SELECT count(*) FROM {table}")
    return row_count


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def ingestor(database, completion_tracker):
    spool = Spool(database.directory, min_free_mb=0, max_object_mb=9)
    return ingest.SpoolingIngestor(database, completion_tracker, spool, 9)


@pytest.fixture
def ingested_paths():
    """The paths that the watcher has ingested, relative to `input_directory`."""
    return []


@pytest.fixture
def create_watcher(input_directory, ingestor, ingested_paths, cleanup):
    def record_path(entry):
        ingested_paths.append(str(entry.resolved_path.relative_to(input_directory)))

    def create_with_timeouts(timeouts, wakeup=None, **options):
        scanner = DirectoryScanner([str(input_directory)], skip_temporary=True)
        watcher = DirectoryWatcher(scanner, timeouts, ingestor, wakeup or WakeupEvent(), record_path, **options)
        return cleanup.enter_context(closing(watcher))

    return create_with_timeouts


@pytest.fixture
def advance_time(create_watcher, clock, ingested_paths, monkeypatch):
    """Return a function that runs a watcher for some seconds of the fake clock, and returns `ingested_paths`.

    The watcher gets no events, as on a network share.
    """
    monkeypatch.setattr(_EventQueue, "on_any_event", lambda *_: None)
    watcher = create_watcher(WatchTimeouts(settle_s=1, rescan_s=30, incomplete_s=600), clock=clock)

    def run_watcher(duration_s):
        end_time = clock.now + duration_s
        while (next_step_at := clock.now + watcher.run_step()) <= end_time:
            clock.now = next_step_at
        clock.now = end_time
        return ingested_paths

    return run_watcher


@pytest.fixture
def event_driven_watcher(create_watcher, cleanup):
    """A watcher that runs in a thread on the real clock, and never rescans."""
    wakeup = WakeupEvent()
    watcher = create_watcher(WatchTimeouts(settle_s=0.05, rescan_s=ONE_DAY_S), wakeup)
    watcher.run_step()
    cleanup.callback(start_loop("watcher", watcher.run_step, wakeup).join)
    cleanup.callback(wakeup.stop)


@pytest.mark.parametrize("is_preallocated", [False, True])
def test_watcher_waits_for_partially_written_film(advance_time, input_directory, database, is_preallocated):
    path = save_dataset(make_chest_film(), input_directory / "film")
    content = path.read_bytes()
    path.write_bytes(content[:65536])
    if is_preallocated:
        os.truncate(path, len(content))
    assert advance_time(100) == []

    path.write_bytes(content)
    assert advance_time(31) == ["film"]
    assert [spooled.read_bytes() for spooled in database.directory.glob("spool/*.dcm")] == [content]


def test_watcher_does_not_wait_for_film_that_ends_in_black_pixels(advance_time, input_directory):
    pixels = make_chest_pixels()
    pixels[200:] = 0
    film = make_chest_film(pixels=pixels, SOPInstanceUID="1.2", StudyInstanceUID="1.3", SeriesInstanceUID="1.4")
    save_dataset(film, input_directory / "film")
    assert advance_time(2) == ["film"]


def test_watcher_ingests_truncated_film_after_timeout_and_leaves_it_in_place(advance_time, input_directory):
    path = save_dataset(make_chest_film(), input_directory / "film")
    os.truncate(path, 60000)
    assert advance_time(600) == []
    assert advance_time(1000) == ["film"]
    assert path.stat().st_size == 60000


def test_watcher_waits_while_file_keeps_changing(advance_time, input_directory):
    for seed in range(5):
        os.utime(save_dataset(make_chest_film(seed), input_directory / "film"), (seed, seed))
        assert advance_time(0.9) == []
    assert advance_time(2) == ["film"]


def test_rescan_finds_preexisting_files_and_files_without_event(advance_time, input_directory):
    save_dataset(make_chest_film(1), input_directory / "preexisting")
    assert advance_time(2) == ["preexisting"]
    save_dataset(make_chest_film(2), input_directory / "silent")
    assert advance_time(20) == ["preexisting"]
    assert advance_time(100) == ["preexisting", "silent"]


def test_watcher_logs_outage_once_and_creates_no_duplicates_after_it(advance_time, input_directory, database, caplog):
    save_dataset(make_chest_film(1), input_directory / "old")
    advance_time(2)
    moved_directory = input_directory.rename(input_directory.with_name("moved"))
    advance_time(90)
    assert caplog.text.count("is unavailable") == 1

    shutil.copytree(moved_directory, input_directory)
    save_dataset(make_chest_film(2), input_directory / "new")
    assert "new" in advance_time(31)
    assert count_rows(database, "instances") == 2


def test_study_stays_incomplete_while_another_file_is_pending(advance_time, input_directory, completion_tracker):
    save_dataset(make_chest_film(1), input_directory / "complete")
    os.truncate(save_dataset(make_chest_film(2), input_directory / "truncated"), 60000)
    advance_time(1)
    assert completion_tracker.get_remaining_s(1) == 5


def test_watcher_ingests_file_once_spool_has_free_space(advance_time, input_directory, ingestor, database):
    save_dataset(make_chest_film(), input_directory / "film")
    original_spool = ingestor.spool
    ingestor.spool = Spool(database.directory, min_free_mb=10**12, max_object_mb=9)
    advance_time(2)
    assert count_rows(database, "instances") == 0

    ingestor.spool = original_spool
    advance_time(31)
    assert count_rows(database, "instances") == 1


def test_watcher_pauses_while_backlog_is_at_limit(advance_time, input_directory, database, monkeypatch):
    monkeypatch.setattr(ingest, "_MAX_BACKLOG", 2)
    for seed in range(3):
        save_dataset(make_chest_film(seed), input_directory / str(seed))
    advance_time(100)
    assert count_rows(database, "instances") == 2

    with database.transaction() as db:
        instances.record_no_result(db, 1, instances.InstanceStatus.SKIPPED, "a lateral", "bundle")
    advance_time(1)
    assert count_rows(database, "instances") == 3


def test_record_of_missing_file_is_deleted_unless_directory_is_empty(advance_time, input_directory, database):
    paths = [save_dataset(make_chest_film(seed), input_directory / str(seed)) for seed in range(2)]
    advance_time(100)
    for path in paths:
        path.unlink()
        advance_time(100)
        assert count_rows(database, "input_files") == 1


def test_watcher_ignores_file_deleted_while_pending(advance_time, input_directory):
    path = save_dataset(make_chest_film(), input_directory / "film")
    advance_time(0.5)
    path.unlink()
    assert advance_time(100) == []


@pytest.mark.usefixtures("event_driven_watcher")
def test_events_follow_renames_and_moves_and_skip_temporary_names(input_directory, tmp_path, ingested_paths):
    for name in (".hidden", "upload.part", ".staging/film"):
        save_dataset(make_chest_film(), input_directory / name)
    save_dataset(make_chest_film(1), tmp_path / "outside").rename(input_directory / "moved")
    wait_until(lambda: ingested_paths)

    (input_directory / ".hidden").rename(input_directory / "renamed")
    save_dataset(make_chest_film(2), tmp_path / "cd/deep/film")
    (tmp_path / "cd").rename(input_directory / "cd")
    wait_until(lambda: len(ingested_paths) >= 3)
    assert sorted(ingested_paths) == ["cd/deep/film", "moved", "renamed"]


@pytest.mark.slow
@pytest.mark.usefixtures("event_driven_watcher")
def test_error_on_one_file_does_not_block_others(input_directory, ingestor, ingested_paths, monkeypatch):
    def ingest_or_raise(entry, *arguments):
        if entry.resolved_path.name == "bad":
            raise RuntimeError("injected")
        return original_ingest_file(entry, *arguments)

    original_ingest_file = ingestor.ingest_file
    monkeypatch.setattr(ingestor, "ingest_file", ingest_or_raise)
    save_dataset(make_chest_film(1), input_directory / "bad")
    save_dataset(make_chest_film(2), input_directory / "good")
    assert wait_until(lambda: ingested_paths) == ["good"]


def test_rescan_replaces_dead_observer(create_watcher, clock, input_directory):
    watcher = create_watcher(WatchTimeouts(settle_s=1, rescan_s=ONE_DAY_S), clock=clock)
    watcher.run_step()
    watcher._observer.stop()
    watcher._observer.join()
    clock.now += ONE_DAY_S
    watcher.run_step()

    save_dataset(make_chest_film(), input_directory / "film")
    wait_until(lambda: watcher.run_step() == 1)  # the file is pending for `settle_s`, which takes an event
