"""The agreement page."""

import re
from datetime import datetime, timedelta

from cxrd.storage.database import labels
from cxrd.storage.database.audit_log import Actor
from cxrd.web.console import agreement
from tests.support.dictations import make_text_sr
from tests.support.in_process_service import DAY_S, make_scored_film

PATH = "/console/agreement"
PNEUMONIA = "Right lower lobe pneumonia."


def receive_study(service, study, score, findings, sender="ROOM1", age_days=0):
    film = make_scored_film(study, score)
    service.receive_objects(film, sender=sender)
    with service.database.transaction() as db:
        query = "UPDATE audit_events SET occurred_at = occurred_at - ? WHERE study_id = ?"
        db.execute(query, (age_days * DAY_S, study))
    service.receive_objects(make_text_sr(findings, film, final=True), sender="DICTATION")


def list_linked_studies(console, query=""):
    return [int(number) for number in re.findall(r'href="/console/studies/(\d+)"', console.get(PATH + query).text)]


def format_monday(age_days):
    day = datetime.now().astimezone().date() - timedelta(age_days)
    return day - timedelta(day.weekday())


def test_page_shows_agreement_by_week_and_sender_and_discrepancies_both_ways(service, console):
    receive_study(service, 1, 90, PNEUMONIA, age_days=35)
    receive_study(service, 2, 20, f"Normal heart. {PNEUMONIA}")
    receive_study(service, 3, 90, "No pneumonia.", "ROOM2")
    receive_study(service, 4, 20, "The lungs are clear.", "ROOM2")
    receive_study(service, 5, 20, "The lungs are clear.", "ROOM2")
    receive_study(service, 6, 20, "Possible pneumonia.", "ROOM2")
    with service.database.transaction() as db:
        labels.save_label(db, 3, "first", Actor("ann"), predicted_positive=True, agrees=True)

    text = console.get_text(PATH)

    assert "Agreement60.0% of 5" in text
    assert f"{format_monday(0)} 50.0% of 4 0.0% of 1 66.7% of 3 1 {format_monday(35)} 100.0% of 1" in text
    assert "ROOM1 50.0% of 2 50.0% of 2 none 0 ROOM2 66.7% of 3 none 66.7% of 3 1" in text
    assert re.search(
        rf"Report positive, cxrd negative 1 .* ACC000002 {PNEUMONIA} 0.2.* cxrd positive, report neg", text
    )
    assert re.search(
        r"cxrd positive, report negative 1 .* ACC000003 No pneumonia. 0.9\d* threshold \S+ pneumonia", text
    )
    assert "Agreement50.0% of 4" in console.get_text(f"{PATH}?period=month")
    assert list_linked_studies(console, "?sender=ROOM2") == [3]


def test_discrepancies_are_paged_newest_first(service, console, monkeypatch):
    monkeypatch.setattr(agreement, "_PAGE_SIZE", 2)
    for study in (1, 2, 3):
        receive_study(service, study, 20, PNEUMONIA)

    assert list_linked_studies(console) == [3, 2]
    assert 'report_only=2#report_only">Older' in console.get(PATH).text
    assert list_linked_studies(console, "?report_only=2") == [1]
    assert "Older" not in console.get_text(f"{PATH}?report_only=2")


def test_report_text_and_sender_are_escaped(service, console):
    receive_study(service, 1, 20, "Pneumonia <img src=x>.", '<i>"&')
    page = console.get(PATH, params={"sender": '<i>"&'}).text
    assert "Pneumonia &lt;img" in page
    assert "<i>" not in page


def test_counts_remain_after_retention(service, console):
    receive_study(service, 1, 20, PNEUMONIA)
    service.deliver_reports()
    service.run_retention(31)
    assert "Report positive, cxrd negative 1 Retention has removed these studies." in console.get_text(PATH)


def test_page_without_comparisons_says_what_is_needed(console):
    assert "Send final reports to cxrd" in console.get_text(PATH)
    assert console.get(f"{PATH}?finding=Gout").status_code == 404
