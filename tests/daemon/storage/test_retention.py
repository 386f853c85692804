"""What retention purges and when, and what it never purges."""

import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import pytest
from pydicom import uid

from cxrd.admin import actions
from cxrd.admin.actions import AffectedCounts, DismissScope
from cxrd.pipeline.recovery import record_loading
from cxrd.storage import spool
from cxrd.storage.database import open_database_exclusive, patient_updates
from cxrd.storage.database.audit_log import Actor
from cxrd.storage.database.backups import get_backup_path
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.database.outbox import DeliveryState
from cxrd.storage.queries import study_summary
from cxrd.storage.queries.study_summary import StudyFilter
from cxrd.storage.retention import RetentionTask
from cxrd_models.errors import SetupError
from tests.support.dicom_peers import build_destination, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film, save_dataset
from tests.support.in_process_service import DAY_S, FAILING_ATTRIBUTES, make_scored_film
from tests.support.processes import query_database, wait_until

PRIVATE_ATTRIBUTES = {"PatientName": "Zqname^Zqgiven", "PatientBirthDate": "19310527"}


def find_words_on_disk(directory, *words):
    contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    return [word for word in words if any(word.encode() in content for content in contents)]


def dismiss_work(service, study_filter=None, **scope):
    with service.database.transaction() as db:
        return actions.dismiss_work(
            db, service.config, study_filter or StudyFilter(), DismissScope(**scope), Actor("admin")
        )


def test_finished_study_is_purged_after_keep_days_and_keeps_history(service):
    film = make_scored_film(1)
    service.receive_objects(film, make_text_sr("Clear.", film), make_scored_film(2, ViewPosition="LL"))
    service.deliver_reports()

    service.run_retention(29.9)
    assert service.spooled_patient_numbers == [1, 1, 2]
    summary = service.get_summary()

    service.run_retention(30.1)
    assert service.spooled_patient_numbers == []
    assert service.get_summary() == replace(summary, is_purged=True)
    with service.database.transaction() as db:
        assert study_summary.find_study_ids(db, StudyFilter("acc000001")) == [1]
        assert [event.event_type for event in study_summary.list_study_events(db, 1)][-2:] == ["delivered", "removed"]
    assert service.pipeline.run_step() is None


def test_undelivered_study_is_retained_until_delivered_or_dismissed(service):
    service.start([{}, {"name": "other", "senders": ["ROOM2"]}])
    service.receive_objects(make_scored_film(1))
    service.deliver_reports(state=DeliveryState.DEAD_LETTERED)
    service.receive_objects(make_scored_film(2), sender="ROOM2")
    service.receive_objects(make_scored_film(3), make_scored_film(3, **FAILING_ATTRIBUTES))
    service.deliver_reports()
    service.receive_objects(make_scored_film(4))
    service.store_objects(make_scored_film(5))

    service.run_retention(9999)
    assert service.spooled_patient_numbers == [1, 2, 3, 3, 4, 5]

    assert dismiss_work(service, destination="pacs") == AffectedCounts(1, 0)  # not the pending report of study 4
    assert dismiss_work(service, failed=True) == AffectedCounts(0, 1)
    service.run_retention(31)
    assert service.spooled_patient_numbers == [2, 4, 5]

    service.start()
    assert dismiss_work(service, destination="other").report_count == 1  # it is no longer configured
    assert dismiss_work(service, StudyFilter(" ACC000004 ")).report_count == 1
    service.run_retention(31)
    assert service.spooled_patient_numbers == [5]


def test_suppressed_study_is_retained_until_week_after_shadow_mode_ends(service):
    service.start(shadow=True, keep_days=0)
    service.receive_objects(make_scored_film(1), make_scored_film(2), make_scored_film(3, ViewPosition="LL"))

    service.run_retention(9999)
    assert service.spooled_patient_numbers == [1, 2]

    assert dismiss_work(service, StudyFilter(study_id=2), withheld=True).study_count == 1
    service.start(keep_days=0)
    service.run_retention(6.9)
    assert service.spooled_patient_numbers == [1]

    service.run_retention(7.1)
    assert service.spooled_patient_numbers == []


def test_unmatched_dictation_is_retained_for_week_and_can_be_received_again(service):
    service.start(keep_days=0)
    sr = make_text_sr("Small effusion.", make_scored_film(1))
    service.receive_objects(sr, make_text_sr("Ours.", make_scored_film(2), Manufacturer="cxrd"))

    service.run_retention(6.9)
    assert service.spooled_patient_numbers == [1]

    service.run_retention(7.1)
    assert service.spooled_patient_numbers == []

    service.receive_objects(make_scored_film(1), sr)
    with service.database.transaction() as db:
        assert study_summary.get_impression(db, 1) == "Small effusion."


def test_purged_film_is_not_reported_again_and_new_film_starts_new_study(service):
    film = make_scored_film(1, 90)
    service.receive_objects(film)
    service.deliver_reports()
    service.run_retention(31)

    service.receive_objects(film)
    service.receive_objects(film, high_priority=False)
    film.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    service.receive_objects(film)
    assert service.deliver_reports() == []
    assert service.spooled_patient_numbers == []
    assert service.get_summary().outcome == "delivered"

    service.receive_objects(make_scored_film(1, 10))
    assert service.deliver_reports() == [(1, 1)]
    assert [service.get_summary(study_id).primary_result.score for study_id in (1, 2)] == [0.9, 0.1]


def test_purged_undelivered_film_is_new_when_sender_repeats_it(service):
    film = make_scored_film(1, **FAILING_ATTRIBUTES)
    service.receive_objects(film)
    dismiss_work(service, failed=True)
    service.run_retention(31)
    service.worker.is_repaired = True

    service.receive_objects(film, high_priority=False)
    assert service.deliver_reports() == []

    service.receive_objects(film)
    assert service.deliver_reports() == [(1, 1)]
    query = "SELECT conflicting_instance_id FROM instances"
    assert query_database(service.database.directory, query) == [(None,), (None,)]


@pytest.mark.parametrize(("hours", "expected"), [(0.9, [1, 2, 3, 4]), (1.1, [1, 4])])
def test_oldest_finished_studies_are_purged_early_until_disk_has_space(service, monkeypatch, hours, expected):
    service.start(min_free_mb=1)
    service.receive_objects(make_scored_film(1))
    service.deliver_reports(state=DeliveryState.DEAD_LETTERED)
    for study in (2, 3, 4):
        service.receive_objects(make_scored_film(study))
        service.deliver_reports()
    monkeypatch.setattr(spool, "get_free_mb", lambda _: 5 - len(service.spooled_patient_numbers))
    assert not service.ingestor.has_capacity()

    service.run_retention(hours / 24)

    assert service.spooled_patient_numbers == expected


def test_only_orphan_spool_file_is_swept_after_keep_days(service):
    service.store_objects(make_scored_film(1))
    save_dataset(make_scored_film(2), service.database.directory / service.spool.get_relative_path("0" * 64))
    save_dataset(make_scored_film(3), service.database.directory / "spool/somebody's.dcm")

    service.run_retention(29)
    assert service.spooled_patient_numbers == [1, 2, 3]

    service.run_retention(31)
    assert service.spooled_patient_numbers == [1, 3]


def test_interrupted_purge_is_completed_by_next_step(service):
    service.receive_objects(make_scored_film(1), make_text_sr("Clear.", make_scored_film(1)))
    service.deliver_reports()
    with patch.object(service.spool, "delete_files", side_effect=InterruptedError), pytest.raises(InterruptedError):
        service.run_retention(31)

    service.run_retention(0)

    assert service.spooled_patient_numbers == []


def test_study_is_not_purged_while_dictation_awaits_matching(service):
    service.receive_objects(make_scored_film(1))
    service.deliver_reports()
    service.store_objects(make_text_sr("Clear.", make_scored_film(1)))

    service.run_retention(31)
    service.run_until_idle()

    assert service.deliver_reports() == [(1, 2)]


def test_dictation_that_awaits_matching_delays_only_candidate_studies(service):
    service.receive_objects(*map(make_scored_film, (1, 2, 3)))
    service.deliver_reports()
    matched_by_uid = make_text_sr("Clear.", make_scored_film(1), AccessionNumber="")
    matched_by_accession = make_text_sr("Clear.", make_scored_film(2), StudyInstanceUID="1.9")
    service.store_objects(matched_by_uid, matched_by_accession)  # the pipeline does not run, as if it had no worker

    service.run_retention(31)

    assert service.spooled_patient_numbers == [1, 1, 2, 2]


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("jump_duration_s", [3, DAY_S])
def test_nothing_is_removed_early_when_clock_jumps_ahead(service, clock, is_restarted, jump_duration_s):
    def run_task(elapsed_s):
        clock.now += elapsed_s
        while task.run_step() < 1:
            pass

    def create_task():
        return RetentionTask(service.database, service.spool, 30, lambda: clock.now + offset_s, clock)

    service.receive_objects(make_scored_film(1), make_text_sr("Clear.", make_scored_film(2)))
    service.deliver_reports()
    save_dataset(make_scored_film(3), service.database.directory / service.spool.get_relative_path("0" * 64))
    backup_path = get_backup_path(service.database.directory, 1)
    backup_path.touch()
    clock.now, offset_s = time.time(), 0
    task = create_task()
    run_task(60)

    offset_s = 365 * DAY_S
    run_task(0)
    if is_restarted:
        task = create_task()
    with patch("time.time", lambda: clock.now + offset_s):
        service.receive_objects(make_scored_film(4), make_text_sr("Clear.", make_scored_film(5)))
        service.deliver_reports()
    run_task(jump_duration_s)
    offset_s = 0
    run_task(0)
    assert backup_path.exists()
    run_task(28 * DAY_S)
    assert service.spooled_patient_numbers == [1, 2, 3, 4, 5]

    run_task(2.1 * DAY_S)
    assert service.spooled_patient_numbers == []


def test_nothing_is_removed_when_daemon_starts_with_clock_ahead(service, monkeypatch):
    service.receive_objects(make_scored_film(1))
    service.deliver_reports()
    wrong_time = time.time() + 365 * DAY_S
    monkeypatch.setattr(time, "time", lambda: wrong_time)
    service.start()

    service.run_retention(9 / 1440)
    assert service.spooled_patient_numbers == [1]

    service.run_retention(11 / 1440)  # the clock has not been corrected, so the daemon was stopped for a year
    assert service.spooled_patient_numbers == []


@pytest.mark.parametrize("settings", [{}, {"keep_days": 0}, {"min_free_mb": 10**12}], ids=str)
def test_migration_backup_is_retained_for_week(service, settings):
    service.start(**settings)
    backup_path = get_backup_path(service.database.directory, 1)
    backup_path.touch()

    service.run_retention(6.9)
    assert backup_path.exists()

    service.run_retention(7.1)
    assert not backup_path.exists()


def test_names_from_patient_updates_are_erased_with_study_or_after_week(service):
    service.receive_objects(make_scored_film(1))
    service.deliver_reports()
    with service.database.transaction() as db:
        for patient_id, name in [("PHANTOM0001", "Zqwithfilm"), ("NOFILM0002", "Zqnofilm")]:
            identifiers = PatientStudyIdentifiers(patient_id, "", patient_name=name)
            patient_updates.update_patient(db, identifiers, "", Actor("ADT"), time.time())
    service.run_until_idle()
    service.deliver_reports()

    for days, expected in [(6.9, ["Zqwithfilm", "Zqnofilm"]), (7.1, ["Zqwithfilm"]), (31, [])]:
        service.run_retention(days)
        assert find_words_on_disk(service.database.directory, "Zqwithfilm", "Zqnofilm") == expected


def test_purged_text_leaves_write_ahead_log_after_reader_closes(service):
    service.receive_objects(make_scored_film(1, **PRIVATE_ATTRIBUTES))
    service.deliver_reports()

    with closing(sqlite3.connect(service.database.directory / "ledger.sqlite")) as reader:
        reader.executescript("BEGIN")
        reader.execute("SELECT count(*) FROM instances").fetchall()
        service.run_retention(31)
        assert find_words_on_disk(service.database.directory, "Zqname") == ["Zqname"]

    service.run_retention(31)
    assert find_words_on_disk(service.database.directory, "Zqname") == []


def test_daemon_refuses_to_start_when_spool_has_no_database(start_daemon, tmp_path):
    spool_path = save_dataset(make_scored_film(1), tmp_path / "state/spool" / f"{'0' * 64}.dcm")
    # The database that an earlier refused start created must not count either.
    with open_database_exclusive(tmp_path / "state") as database, pytest.raises(SetupError, match="restore ledger"):
        record_loading(database, spool.Spool(database.directory, min_free_mb=0, max_object_mb=1))

    daemon = start_daemon(keep_days=0)

    assert daemon.wait() == 1
    assert "restore ledger.sqlite" in daemon.log
    assert spool_path.exists()


def test_daemon_leaves_no_name_text_or_pixels_on_disk(start_daemon, start_pacs, tmp_path):
    private_words = ["Zqname", "19310527", "Zqwords", "effusion", "Zqfile"]
    pacs, film = start_pacs(answers=[0xA900]), make_chest_film(**PRIVATE_ATTRIBUTES)
    watched_path = save_dataset(make_chest_film(1, **PRIVATE_ATTRIBUTES), tmp_path / "in/Zqfile")
    watch = {"path": "in", "settle_s": 0.1, "rescan_s": 0.1}
    settings = {"destinations": [build_destination(pacs.port)], "watch": [watch]}
    daemon = start_daemon(**settings)
    send_instances(daemon.port, make_text_sr("Small left pleural effusion. Zqwords.", film), film)
    pacs.wait_for_reports(3)
    assert daemon.stop() == 0
    state_directory = daemon.state_directory
    assert find_words_on_disk(state_directory, *private_words) == private_words

    watched_path.unlink()
    watched_path.with_name("another").touch()
    start_daemon(keep_days=0, **settings)

    pacs.wait_for_reports(4)
    wait_until(
        lambda: query_database(state_directory, "SELECT count(*) FROM studies WHERE study_key IS NULL") == [(2,)]
    )
    wait_until(lambda: not list(state_directory.glob("spool/*.dcm")))
    wait_until(lambda: not find_words_on_disk(state_directory, *private_words))
