"""The worklist's ranking, tabs, sorting, search and label filter, and a study's position in a list."""

import html
import re
from dataclasses import replace
from typing import get_args

import pytest

from cxrd.config import Hl7Config
from cxrd.hl7.mllp import MllpFrame
from cxrd.intake.hl7.handler import Hl7MessageHandler
from cxrd.storage.database.audit_log import Sender
from cxrd.storage.database.instances import PatientStudyIdentifiers
from cxrd.storage.queries import study_search
from cxrd.storage.queries import worklist as worklist_queries
from cxrd.storage.queries.worklist import SortKey, WorklistFilter, WorklistFlag, WorklistOrder
from cxrd.web.console import worklist
from cxrd_models.results import Score
from tests.daemon.reports.cases import make_dataset
from tests.support.dictations import make_text_sr
from tests.support.hl7 import build_message, build_msh, build_obr, build_obx, build_pid, build_segment
from tests.support.in_process_service import DAY_S, FAILING_ATTRIBUTES, make_scored_film

PRESENT, ABSENT = "Pneumonia: present", "Pneumonia: absent"
STAT_ORC = build_segment("ORC", {1: "NW", 7: "^^^^^S"}, {})
ROUTINE_ORC = build_segment("ORC", {1: "XO", 7: "^^^^^R"}, {})
STAT_TQ1 = build_segment("TQ1", {9: "S^Stat^HL70485"}, {})


def list_study_numbers(console, path="/"):
    return [number for _, number in console.list_worklist_rows(path)]


def send_message(service, message_type, *segments):
    frame = MllpFrame(build_message(build_msh(f9=message_type), *segments), is_complete=True)
    assert b"MSA|AA" in Hl7MessageHandler(Hl7Config(), service.ingestor).handle_frame(frame, Sender("RIS"))
    service.run_until_idle()


def test_worklist_puts_positives_first_and_shows_absent_only_for_scored_studies(service, console):
    service.receive_objects(
        make_scored_film(1, score=20),
        make_scored_film(2, score=90),
        make_scored_film(3, BodyPartExamined=None, **FAILING_ATTRIBUTES),
        make_scored_film(4, ViewPosition="LL"),
    )
    service.receive_objects(make_scored_film(5, score=50), make_scored_film(6, score=20))
    service.store_objects(make_scored_film(7), make_scored_film(6, score=80), make_scored_film(5))

    assert console.list_worklist_rows() == [
        (PRESENT, 5),
        (PRESENT, 2),
        ("Not analysed", 3),
        ("In progress", 6),
        ("In progress", 7),
        (ABSENT, 1),
        ("Not analysed", 4),
    ]
    assert console.list_worklist_rows("/?only=negative") == [(ABSENT, 1)]
    assert "Any 7 Urgent 0 Present 2 Not analysed 2 In progress 2 Absent 1 Other 1" in console.get_text("/")
    for study_id in (3, 4, 7):
        assert "absent" not in console.get_text(f"/console/studies/{study_id}").lower()
    assert "Not analysed Reason: it does not decode." in console.get_text("/console/studies/3")
    assert "In progress: a film waits for analysis. What is shown may change." in console.get_text("/console/studies/6")


def test_critical_dictation_stat_order_and_any_positive_finding_rank_in_that_order(service, console):
    request = make_dataset(RequestedProcedurePriority="STAT")
    service.receive_objects(
        make_scored_film(1),
        make_text_sr("Large right pneumothorax.", make_scored_film(1)),
        make_scored_film(2, score=90, RequestedProcedurePriority="STAT"),
        make_scored_film(3, RequestAttributesSequence=[request]),
        make_scored_film(4, ViewPosition="LL", RequestedProcedurePriority="STAT"),
    )
    analyse_film = service.worker.analyse_film
    scores = {"Pneumonia": Score(0.1, 0.5, False), "Pleural Effusion": Score(0.8, 0.5, True)}
    service.worker.analyse_film = lambda path: replace(analyse_film(path), scores=scores)
    service.receive_objects(make_scored_film(5))
    service.worker.analyse_film = analyse_film
    service.receive_objects(
        make_scored_film(6, RequestedProcedurePriority="ROUTINE"), make_text_sr("No pneumothorax.", make_scored_film(6))
    )

    assert console.list_worklist_rows() == [
        ("Dictated: pneumothorax", 1),
        (PRESENT, 2),
        (ABSENT, 3),
        ("Pleural effusion: present", 5),
        (ABSENT, 6),
        ("Not analysed", 4),
    ]
    tabs = {tab: list_study_numbers(console, f"/?only={tab}") for tab in ("urgent", "positive", "negative")}
    assert tabs == {"urgent": [1, 2, 3], "positive": [2, 5], "negative": [3, 6]}
    assert "Dictated: pneumothorax. Large right pneumothorax." in console.get_text("/console/studies/1")

    service.deliver_reports()
    service.run_retention(days=31)
    assert list_study_numbers(console, "/?only=positive") == [2]
    assert "pneumothorax" not in console.get_text("/")


@pytest.mark.parametrize(
    ("impression", "expected_badge"), [("No pneumothorax.", "Not analysed"), ("Free air.", "Dictated: free air")]
)
def test_final_report_replaces_critical_findings_of_an_unscored_study(service, console, impression, expected_badge):
    film = make_scored_film(1, ViewPosition="LL")
    service.receive_objects(film, make_text_sr("Possible small left pneumothorax.", film))
    assert console.list_worklist_rows() == [("Dictated: possible pneumothorax", 1)]

    service.receive_objects(make_text_sr("The lungs are clear.", film, impression=impression, final=True))
    assert console.list_worklist_rows() == [(expected_badge, 1)]


@pytest.mark.parametrize("findings", ["", "The heart is normal."])
@pytest.mark.parametrize("is_hl7", [True, False])
def test_critical_finding_in_a_preliminary_impression_is_ranked(service, console, findings, is_hl7):
    film = make_scored_film(1)
    service.receive_objects(film)
    if is_hl7:
        report = build_obx(f"FINDINGS: {findings}~IMPRESSION: Large pneumothorax.")
        send_message(service, "ORU^R01", build_pid(), build_obr(), report)
    else:
        service.receive_objects(make_text_sr(findings, film, impression="Large pneumothorax."))
    assert console.list_worklist_rows() == [("Dictated: pneumothorax", 1)]
    assert "IMPRESSION: Large pneumothorax." in console.get_text("/console/studies/1")
    assert "final report" not in console.get_text("/")


@pytest.mark.parametrize(
    ("findings", "impression", "expected_badge"),
    [("", "No pneumonia.", "Dictated: pneumothorax"), ("", "No pneumothorax.", ABSENT), ("Clear lungs.", "", ABSENT)],
)
def test_later_impression_alone_replaces_only_the_critical_findings_that_it_denies(
    service, console, findings, impression, expected_badge
):
    film = make_scored_film(1)
    service.receive_objects(film, make_text_sr("Large pneumothorax.", film))
    service.receive_objects(make_text_sr(findings, film, impression=impression, ContentTime="10"))
    assert console.list_worklist_rows() == [(expected_badge, 1)]


@pytest.mark.parametrize("is_order_first", [True, False])
@pytest.mark.parametrize(
    ("message_type", "segments", "expected_numbers"),
    [
        ("ORM^O01", [build_pid(), STAT_ORC, build_obr()], [1]),
        ("ORM^O01", [build_pid(), STAT_ORC, build_obr(2), "ORC|NW", build_obr()], []),
        ("ORM^O01", [build_pid(), build_obr(2), build_obr(f5="STAT")], [1]),
        ("ORM^O01", [build_pid(), build_obr(f27="^^^^^R")], []),
        ("ORM^O01", [build_pid(2), STAT_ORC, build_obr()], []),
        ("ORM^O01", [build_pid(f3="PHANTOM0001^^^SOUTH"), STAT_ORC, build_obr()], []),
        ("ORM^O01", [STAT_ORC, build_obr()], []),
        ("OMI^O23", [build_pid(), "ORC|NW", STAT_TQ1, build_obr(f18=""), "IPC|ACC000001"], [1]),
        ("ORU^R01", [build_pid(), build_obr(f27="^^^^^S"), build_obx()], [1]),
    ],
)
def test_hl7_order_marks_only_matching_study_as_stat(
    service, console, message_type, segments, expected_numbers, is_order_first
):
    film = make_scored_film(1, IssuerOfPatientID="NORTH")
    service.receive_objects(*([] if is_order_first else [film]))
    send_message(service, message_type, *segments)
    service.receive_objects(*([film] if is_order_first else []))

    assert list_study_numbers(console, "/?only=urgent") == expected_numbers


@pytest.mark.parametrize("is_film_first", [True, False])
@pytest.mark.parametrize(
    ("message_type", "segments", "expected_numbers"),
    [
        ("ORM^O01", [ROUTINE_ORC, build_obr()], []),
        ("ORM^O01", ["ORC|XO", build_obr()], [1]),
        ("ORM^O01", [ROUTINE_ORC, build_obr(2)], [1]),
        ("ORM^O01", ["ORC|NW", build_obr(f27="^^^^^R")], [1]),
        ("ORM^O01", [STAT_ORC, build_obr(), ROUTINE_ORC, build_obr()], [1]),
        ("ORU^R01", [ROUTINE_ORC, build_obr(), build_obx()], [1]),
    ],
)
def test_only_an_order_update_with_another_priority_clears_stat(
    service, console, message_type, segments, expected_numbers, is_film_first
):
    send_message(service, "ORM^O01", build_pid(), STAT_ORC, build_obr())
    service.receive_objects(*([make_scored_film(1)] if is_film_first else []))
    send_message(service, message_type, build_pid(), *segments)
    service.receive_objects(make_scored_film(1, score=30, RequestedProcedurePriority="STAT"))

    assert list_study_numbers(console, "/?only=urgent") == expected_numbers


def test_stat_order_follows_a_patient_who_is_merged_before_the_film_arrives(service, console):
    send_message(service, "ORM^O01", build_pid(2), STAT_ORC, build_obr())
    patients = [PatientStudyIdentifiers(patient_id, "") for patient_id in ("PHANTOM0002", "PHANTOM0001")]
    service.ingestor.merge_patient(*patients, Sender("RIS"), 2e9)
    service.receive_objects(make_scored_film(1))

    assert list_study_numbers(console, "/?only=urgent") == [1]


def test_list_and_study_page_say_when_the_final_report_contradicts_the_result(service, console):
    cases = [(10, "Right lower lobe pneumonia."), (90, "The lungs are clear."), (10, "The lungs are clear.")]
    for study, (score, findings) in enumerate(cases, 1):
        film = make_scored_film(study, score=score)
        service.receive_objects(film)
        service.receive_objects(make_text_sr(findings, film, final=True))

    remarks = re.findall("final report(?: differs: (?:no )?pneumonia)?", console.get_text("/?sort=name"))
    assert remarks == ["final report differs: pneumonia", "final report differs: no pneumonia", "final report"]
    assert "differs from the AI result. It was read as: pneumonia." in console.get_text("/console/studies/1")
    assert "differs" not in console.get_text("/console/studies/3")
    assert console.get("/").text.count('class="score" data-label="Pneumonia"') == 3


def test_not_analysed_tab_holds_every_row_that_says_so(service, console):
    service.receive_objects(
        make_scored_film(1),
        make_scored_film(1, **FAILING_ATTRIBUTES),
        make_scored_film(1, ViewPosition="LL"),
        make_scored_film(2, **FAILING_ATTRIBUTES),
        make_scored_film(3, ViewPosition="LL"),
        make_scored_film(4),
    )
    rows = console.get("/").text.split("<tr>")[2:]
    marked_numbers = [int(re.search(r"ACC(\d+)", row)[1]) for row in rows if "not analysed" in row.lower()]
    assert list_study_numbers(console, "/?only=not_analysed") == marked_numbers == [1, 2, 3]
    assert "leaves out 1 film that could not be analysed: it does not decode." in console.get_text("/console/studies/1")
    assert "Film 2 was not analysed" in console.get_text("/console/studies/1?film=2")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("invalid_study_date", [None, "29990101", "00000000", "20240230", "soon"])
def test_worklist_puts_todays_studies_above_older_and_archived_ones(service, console, invalid_study_date):
    service.receive_objects(
        make_scored_film(1, score=99, StudyDate="20190101"),
        make_scored_film(2, score=60, StudyDate=invalid_study_date),
        make_scored_film(3, StudyDate=None),
    )
    service.receive_objects(make_scored_film(4, score=99, StudyDate="20200229"), high_priority=False)
    with service.database.transaction() as db:
        db.execute("UPDATE studies SET received_at = received_at - ? WHERE id = 1", (300 * DAY_S,))
    service.receive_objects(make_text_sr("A late report.", make_scored_film(1)))

    assert list_study_numbers(console) == [2, 4, 3]
    assert list_study_numbers(console, "/?period=all") == [2, 4, 1, 3]
    assert "ACC000004 0.9900 2020-02-29" in console.get_text("/")


def test_worklist_pages_list_each_study_once_and_preserve_filter(service, console, monkeypatch):
    monkeypatch.setattr(worklist, "PAGE_SIZE", 2)
    service.receive_objects(*(make_scored_film(study, score=90) for study in range(1, 6)), make_scored_film(6))
    pages = [list_study_numbers(console, f"/?only=positive&page={page}") for page in (1, 2, 3, 99)]
    assert pages == [[5, 4], [3, 2], [1], [1]]
    assert 'href="/?period=day&amp;only=positive&amp;page=2"' in console.get("/?only=positive").text


def test_each_column_sorts_both_ways_with_missing_values_last(service, console):
    service.receive_objects(
        make_scored_film(1, score=30, PatientName="Émile^A", StudyDate="20220101", SpecificCharacterSet="ISO_IR 100"),
        make_scored_film(2, score=90, PatientName="ZED^B", StudyDate="20210101"),
        make_scored_film(3, ViewPosition="LL", PatientName="adams^C", StudyDate="20230101"),
        make_scored_film(4, score=10, PatientName="", StudyDate="20200101"),
    )
    expected_orders = {
        "name": ([3, 1, 2, 4], [2, 1, 3, 4]),
        "score": ([2, 1, 4, 3], [4, 1, 2, 3]),
        "date": ([3, 1, 2, 4], [4, 2, 1, 3]),
        "received": ([4, 3, 2, 1], [1, 2, 3, 4]),
        "priority": ([2, 1, 4, 3], [3, 4, 1, 2]),
    }
    for key, expected in expected_orders.items():
        for base_path in (f"/?sort={key}", f"/?q=acc&sort={key}"):
            assert (
                list_study_numbers(console, base_path),
                list_study_numbers(console, f"{base_path}&reverse=1"),
            ) == expected


@pytest.mark.parametrize("key", get_args(SortKey))
@pytest.mark.parametrize("is_descending", [True, False])
def test_no_order_or_filter_sorts_or_scans_the_table(service, key, is_descending):
    worklist_filter = WorklistFilter(flags=WorklistFlag.NEGATIVE, unlabelled_at=0)
    statements = []
    with service.database.transaction() as db:
        db.set_trace_callback(statements.append)
        worklist_queries.count_by_flags(db, worklist_filter)
        worklist_queries.list_rows(db, worklist_filter, WorklistOrder(key, is_descending), 0, 50)
        worklist_queries.find_position(db, worklist_filter, WorklistOrder(key, is_descending), 1)
        study_search.search_studies(db, "a b")
        db.set_trace_callback(None)
        steps = [row["detail"] for statement in statements for row in db.execute(f"EXPLAIN QUERY PLAN {statement}")]
    slow_step = re.compile(r"B-TREE FOR .*(ORDER|GROUP) BY|SCAN (studies$|instances|dictations)")
    assert list(filter(slow_step.search, steps)) == []


def test_search_matches_name_words_and_parts_of_identifiers(service, console):
    service.receive_objects(
        make_scored_film(1, PatientName="Müller^Hannelore", SpecificCharacterSet="ISO_IR 100"),
        make_scored_film(2, PatientID="SAME", PatientName="O'Brien^Hanna"),
        make_scored_film(3, score=90, PatientID="SAME", PatientName="山田^太郎", SpecificCharacterSet="ISO_IR 192"),
        make_scored_film(14, PatientID="X_9"),
    )
    expected_numbers_by_text = {
        "MULLER": [1],
        "hannelore müll": [1],
        "hann": [2, 1],
        "o'brien, h": [2],
        "山田": [3],
        "same": [3, 2],
        "0001": [14, 1],
        "_": [14],
        **{text: [] for text in ("%25", "'", "%00", "\\", "muller hanna")},
    }
    assert {text: list_study_numbers(console, f"/?q={text}") for text in expected_numbers_by_text} == (
        expected_numbers_by_text
    )
    assert console.get(f"/?q={'x' * 501}").status_code == 422


def test_search_follows_corrections_and_forgets_names_after_retention(service, console):
    service.receive_objects(make_scored_film(1), make_text_sr("Clear.", make_scored_film(4)))
    service.deliver_reports()
    assert "held: no film of its study has come" in console.get_text("/?q=ACC000004")

    patient = PatientStudyIdentifiers("NEW1", "", patient_name="Corrected^Name")
    service.ingestor.merge_patient(PatientStudyIdentifiers("PHANTOM0001", ""), patient, Sender("RIS"), 2e9)
    service.ingestor.update_patient(patient, Sender("RIS"), 2e9)
    service.run_until_idle()
    service.deliver_reports()
    assert [list_study_numbers(console, f"/?q={text}") for text in ("corrected", "number1")] == [[1], []]

    service.run_retention(days=31)
    assert "No study has this" in console.get_text("/?q=corrected")
    for text in ("+acc000001+", "new1", "PHANTOM0001"):
        assert console.get(f"/?q={text}").url.path == "/console/studies/1"


def test_search_text_appears_in_no_url(service, console, monkeypatch):
    service.receive_objects(*(make_scored_film(study, PatientName=f"Zq^N{study}") for study in (1, 2)))
    response = console.post("/console/search", data={"q": " zq "})
    urls = [str(response.url), *re.findall('(?:href|url)="(.*?)"', response.text + console.get("/?q=zq").text)]
    assert [url for url in urls if "zq" in url.lower()] == []
    sorting_url = html.unescape(next(url for url in urls if "sort=name" in url))
    assert list_study_numbers(console, sorting_url) == [1, 2]
    assert console.get(f"/console/studies/1/position{sorting_url[1:]}").json()["next_id"] == 2

    monkeypatch.setattr("cxrd.web.search_tokens.MAX_TOKEN_COUNT", 1)
    assert console.post("/console/search", data={"q": "ACC000001"}).url.path == "/console/studies/1"
    assert "This search has expired" in console.get(sorting_url).text
    assert console.get(f"/console/studies/1/position{sorting_url[1:]}").json() == {}


def test_search_says_when_it_omits_older_partial_matches(service, console, monkeypatch):
    monkeypatch.setattr(study_search, "MAX_PARTIAL_MATCHES", 2)
    service.receive_objects(*map(make_scored_film, (1, 2, 3)))
    assert list_study_numbers(console, "/?q=phantom") == [3, 2]
    assert "Only the latest 2 partial matches" in console.get_text("/?q=phantom")


def test_search_does_not_redirect_when_an_unmatched_dictation_also_matches(service, console):
    film = make_scored_film(1)
    service.receive_objects(film, make_text_sr("Clear.", film, PatientID="ANOTHER"))
    assert console.list_worklist_rows("/?q=ACC000001") == [(ABSENT, 1)]
    assert "held: films that share one of its identifiers" in console.get_text("/?q=ACC000001")


def test_unlabelled_list_positions_are_stable_during_labelling(service, console):
    service.receive_objects(*map(make_scored_film, (1, 2, 3, 4)), make_scored_film(5, ViewPosition="LL"))
    console.submit_label(3, "agree")
    assert list_study_numbers(console, "/?unlabelled=1") == [4, 2, 1]
    list_query = html.unescape(re.search('data-list-url="/(.*?)"', console.get("/?unlabelled=1").text)[1])

    console.submit_label(4, "agree")
    console.submit_label(2, "disagree")
    position = console.get(f"/console/studies/2/position{list_query}").json()
    assert position == {"number": 2, "study_count": 3, "previous_id": 4, "next_id": 1}
    assert console.get(f"/console/studies/1/position{list_query}").json()["next_id"] is None
    assert console.get(f"/console/studies/9/position{list_query}").json() == {}
    assert list_study_numbers(console, "/?unlabelled=1") == [1]

    service.deliver_reports()
    service.run_retention(days=31)
    assert list_study_numbers(console, "/?unlabelled=1") == []
