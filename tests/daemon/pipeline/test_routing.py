"""Which destinations get a study, and the order in which work is done."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from cxrd.config import Config
from cxrd.worker.client import WorkerCrashError
from cxrd_models.results import PRIMARY_FINDING, Score
from tests.support.dicom_peers import build_destination
from tests.support.dictations import make_text_sr
from tests.support.in_process_service import make_scored_film


def make_sr(study, **options):
    return make_text_sr("Clear.", make_scored_film(study), **options)


def test_destination_gets_only_studies_of_configured_senders(service):
    service.start([{"name": "ward", "senders": ["ROOM1"]}, {"name": "clinic", "senders": ["ROOM2", "FOLDER"]}, {}])

    service.receive_objects(make_scored_film(1))
    service.receive_objects(make_scored_film(2), sender="ROOM2")
    service.receive_objects(make_scored_film(3), sender="ROOM3")
    service.receive_objects(make_sr(3), sender="ROOM1")  # a dictation's sender does not count

    assert service.deliver_reports("ward") == [(1, 1)]
    assert service.deliver_reports("clinic") == [(2, 1)]
    assert service.deliver_reports() == [(1, 1), (2, 1), (3, 2)]


def test_positive_only_destination_gets_study_once_positive(service):
    service.start([{"studies": "positive"}])

    service.receive_objects(make_scored_film(1, 49), make_scored_film(2, 50))
    assert service.deliver_reports() == [(2, 1)]
    assert service.get_summary(1).outcome == "withheld"
    assert service.get_summary(1).reason == "no destination takes this sender or this result"

    service.receive_objects(make_scored_film(1, 70))
    assert service.deliver_reports() == [(1, 2)]


def test_positive_only_destination_gets_revision_that_turns_negative(service):
    service.start([{"studies": "positive"}])
    service.receive_objects(make_scored_film(1, 50))
    assert service.deliver_reports() == [(1, 1)]
    analyse_film = service.worker.analyse_film
    negative_scores = {PRIMARY_FINDING: Score(0.1, 0.5, calibrated=False)}

    service.worker.bundle_id = "second"
    service.worker.analyse_film = lambda path: replace(analyse_film(path), scores=negative_scores)
    service.receive_objects(make_scored_film(1, 10))

    assert service.deliver_reports() == [(1, 2)]
    assert not service.get_summary().primary_result.is_positive


def test_config_rejects_unknown_route_sender_when_all_senders_are_named():
    def build_config(*senders):
        return Config(
            bundle="b",
            state_dir="s",
            listener={"senders": senders},
            destinations=[build_destination(104, senders=["ROOM1", "FOLDER"])],
            watch=[{"path": "in"}],
        )

    assert build_config({"ae_title": "ROOM1"})
    assert build_config({"ae_title": "ROOM2"}, {"address": "192.0.2.1"})
    with pytest.raises(ValueError, match="ROOM1, which is neither"):
        build_config({"ae_title": "ROOM2"})


def test_suppressed_study_is_rescored_and_delivered_only_when_sender_repeats_it(service):
    first, second, third, fourth = map(make_scored_film, range(1, 5))
    service.start(shadow=True)
    service.receive_objects(first, second, third, fourth)
    assert service.deliver_reports() == []
    assert (service.get_summary().outcome, service.get_summary().reason) == ("withheld", "shadow mode")

    service.start()
    service.receive_objects(third, high_priority=False)  # as from a directory that was remounted
    service.receive_objects(make_scored_film(4, ViewPosition="LL"))
    assert service.deliver_reports() == []

    service.receive_objects(first)
    service.worker.bundle_id = "second"
    service.receive_objects(second, first)
    assert service.deliver_reports() == [(1, 1), (2, 2)]
    assert service.get_summary(2).bundle_id == "second"


def test_unrouted_study_is_rescored_when_new_sender_repeats_film(service):
    first, second = make_scored_film(1), make_scored_film(2)
    service.start([{"senders": ["FOLDER"]}])
    service.receive_objects(first, second)

    service.receive_objects(make_sr(2, final=True))
    service.receive_objects(second, sender="FOLDER", high_priority=False)
    assert service.get_summary(2).reason == "it has a final report by now"

    service.worker.bundle_id = "second"
    service.receive_objects(first, sender="FOLDER", high_priority=False)
    assert service.deliver_reports() == [(1, 2)]
    assert service.get_summary(1).bundle_id == "second"


def test_new_destination_gets_repeated_study_unless_it_has_final_report(service):
    first, second = make_scored_film(1), make_scored_film(2)
    service.receive_objects(first, second, make_scored_film(3))
    service.receive_objects(make_sr(2, final=True))
    service.deliver_reports()

    service.start([{}, {"name": "new"}])
    service.receive_objects(first, second)

    assert service.deliver_reports() == []
    assert service.deliver_reports("new") == [(1, 1)]


def test_high_priority_object_moves_whole_study_ahead_of_backlog(service):
    service.store_objects(*map(make_scored_film, range(1, 6)), high_priority=False)
    service.store_objects(make_scored_film(6), make_scored_film(4, 30), make_sr(5))

    service.run_until_idle()

    analysed_studies = [int(number.removeprefix("ACC")) for number in service.worker.analysed_accession_numbers]
    assert analysed_studies == [4, 5, 6, 4, 1, 2, 3]
    assert [study for study, _ in service.deliver_reports()] == [5, 6, 4, 1, 2, 3]


def test_backlog_and_crashing_dictations_wait_for_high_priority_film(service):
    service.receive_objects(make_scored_film(1), make_scored_film(2))
    job_order = service.worker.analysed_accession_numbers
    job_order.clear()

    def raise_crash(job):
        job_order.append("draft")
        raise WorkerCrashError("died")

    service.worker.draft_impression = raise_crash
    service.store_objects(make_sr(1), high_priority=False)
    service.store_objects(make_sr(2), make_scored_film(3))
    service.run_until_idle()

    assert job_order == ["draft", "ACC000003", "draft", "draft", "draft", "draft", "draft"]


def test_crashed_film_waits_only_for_films_queued_before_crash(service):
    service.store_objects(make_scored_film(1), make_scored_film(2))
    with patch.object(service.worker, "analyse_film", side_effect=WorkerCrashError("died")):
        service.pipeline.run_step()

    service.receive_objects(make_scored_film(3))

    assert service.deliver_reports() == [(2, 1), (1, 1), (3, 1)]


def test_full_queue_rejects_high_priority_films_without_storing_them(service):
    service.start(max_queue=2)
    service.store_objects(make_scored_film(1), make_scored_film(2), make_sr(2))
    service.store_objects(make_scored_film(3), high_priority=False)

    with pytest.raises(OSError, match="max_queue"):
        service.store_objects(make_scored_film(4))
    assert service.spooled_patient_numbers == [1, 2, 2, 3]

    service.pipeline.run_step()
    service.receive_objects(make_scored_film(4))
    assert len(service.deliver_reports()) == 4
