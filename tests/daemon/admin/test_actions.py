"""`cxrd retry` and `cxrd dismiss`, and the dismissal of reports when a destination's `reports` change."""

from pydicom import uid

from tests.support.dicom_peers import build_destination, find_free_port, send_instances
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_film
from tests.support.in_process_service import FAILING_ATTRIBUTES, make_scored_film


def test_retry_sends_dead_lettered_report_without_daemon_restart(start_daemon, start_pacs, cli):
    text_only_pacs = start_pacs(sop_classes=[uid.BasicTextSRStorage])
    pacs_port = text_only_pacs.port
    daemon = start_daemon(destinations=[build_destination(pacs_port)])
    send_instances(daemon.port, make_chest_film(1), make_chest_film(2))
    text_only_pacs.wait_for_reports(2)
    daemon.wait_for_log("parked", count=2)
    output = cli.run("status", "--troubled")
    assert "pacs has refused 2 reports: it does not accept Comprehensive SR Storage" in output
    assert output.count("tid1500 for pacs is parked") == 2

    text_only_pacs.close()
    reconfigured_pacs = start_pacs(port=pacs_port)
    assert cli.run("retry", "ACC000002") == "1 report, 0 films and 0 dictations will be tried again now.\n"
    (report,) = reconfigured_pacs.wait_for_reports(1)
    assert (report.PatientID, report.SOPClassUID) == ("PHANTOM0002", uid.ComprehensiveSRStorage)
    assert "unknown destination 'PACS'; known destinations: pacs" in cli.get_error("retry", "--destination", "PACS")

    # Study 1's report is still dead-lettered, and the new configuration no longer has its kind.
    assert daemon.stop() == 0
    assert start_daemon(destinations=[build_destination(pacs_port, reports=["tid2000"])]).port
    assert cli.get_json_status()["problems"] == []
    assert "report 1 (tid1500) dismissed by the configuration" in cli.run("status", "--study", 1)


def test_restart_replaces_undelivered_report_when_destination_changes_kind(start_daemon, start_pacs):
    pacs_port = find_free_port()
    daemon = start_daemon(destinations=[build_destination(pacs_port, reports=["tid1500"])])
    send_instances(daemon.port, make_chest_film())
    daemon.wait_for_log("reported")
    assert daemon.stop() == 0

    pacs = start_pacs(port=pacs_port)
    start_daemon(destinations=[build_destination(pacs_port, reports=["tid2000"])])
    assert [report.SOPClassUID for report in pacs.wait_for_reports(1)] == [uid.BasicTextSRStorage]


def test_failed_dictations_are_listed_and_retained_until_retried_or_dismissed(service, cli):
    for study in (1, 2):
        service.receive_objects(make_scored_film(study), make_text_sr("It CRASHES.", make_scored_film(study)))
    assert service.deliver_reports() == [(1, 1), (2, 1)]
    service.run_retention(days=400)
    assert service.spooled_patient_numbers == [1, 1, 2, 2]
    output = cli.run("status", "--troubled")
    assert "Drafting failed for 2 dictations" in output
    assert output.count("set aside after 3 tries: the worker died (Killed)") == 2
    assert cli.run("retry", "--destination", "pacs").startswith("Nothing to try again")

    assert cli.run("retry").startswith("0 reports, 0 films and 2 dictations")
    service.run_until_idle()
    assert service.deliver_reports() == []
    assert cli.run("status", "--study", 1).count("dictation 1 crashed the worker") == 6

    assert cli.run("dismiss", "--failed", "--study", 2).endswith("and 1 dictation.\n")
    service.worker.is_repaired = True
    assert cli.run("retry").startswith("0 reports, 0 films and 1 dictation ")
    service.run_until_idle()
    assert service.deliver_reports() == [(1, 2)]
    assert "Unverified draft: It CRASHES." in cli.run("status", "--study", 1)
    assert "Drafting failed" not in cli.run("status")
    service.run_retention(days=400)
    assert service.spooled_patient_numbers == []


def test_retry_requeues_failed_films_except_those_dismissed(service, cli):
    service.receive_objects(*(make_scored_film(study, **FAILING_ATTRIBUTES) for study in (1, 2, 3)))
    assert "3 films failed" in cli.run("status", "--troubled")
    assert cli.run("dismiss", "ACC000002").startswith("Dismissed 0 reports, 1 film")

    service.worker.is_repaired = True
    assert cli.run("retry").startswith("0 reports, 2 films")
    service.run_until_idle()
    assert service.deliver_reports() == [(1, 1), (3, 1)]
    assert "film 1 retried by" in cli.run("status", "--study", 1)


def test_dismiss_held_clears_unmatched_dictation(service, cli):
    service.receive_objects(make_scored_film(4, ViewPosition="LL"))
    service.receive_objects(make_text_sr("Clear.", make_scored_film(4), PatientID="ANOTHER"))
    summary = service.get_summary()
    assert (summary.outcome, summary.reason) == ("not analysed", "not a frontal view")
    output = cli.run("status", "--troubled")
    assert "1 dictation could not be used" in output
    assert "ANOTHER" in output
    assert "Dictations that belong to no study" in cli.run("status", "ACC000004")

    assert cli.run("dismiss", "--held").endswith("and 1 dictation.\n")
    assert "could not be used" not in cli.run("status")


def test_dismiss_fails_without_filter_or_scope(service, cli):
    assert "specify what to dismiss" in cli.get_error("dismiss")
