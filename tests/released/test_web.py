"""Released names of the HTTP API, the console, the metrics, the admin commands and `cxrd doctor`."""

import csv
import json
import re
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from cxrd.cli import app
from cxrd.storage.database import component_errors
from cxrd.storage.database.outbox import DeliveryState
from cxrd_models.results import Score
from cxrd_models.stage_metrics import StageMetrics
from tests.daemon.reports.cases import make_analysis
from tests.support.dicom_peers import build_destination, find_free_port
from tests.support.dictations import make_text_sr
from tests.support.in_process_service import FAILING_ATTRIBUTES, make_scored_film
from tests.support.processes import format_toml
from tests.support.web import serve_http

AUDIT_EVENT_KEYS = [
    *("id", "at", "event", "study", "film", "dictation", "report", "report_kind", "patient_id", "accession_number"),
    *("sop_instance_uid", "party", "address", "bundle_id", "detail"),
]
STUDY_KEYS = [
    *("study", "accession_number", "patient_id", "changed_at", "outcome", "reason", "pneumonia", "revision"),
    *("bundle_id", "deliveries", "removed"),
]
EVENT_NAMES = [
    *("started", "started in shadow mode", "received", "received again", "crashed the worker", "scored", "skipped"),
    *("failed", "matched", "reported", "withheld", "deferred", "delivered", "parked", "retried", "dismissed"),
    *("labelled", "removed", "excluded", "withdrawn", "merged", "updated"),
]
EVENT_LABELS = {
    *("started", "started_in_shadow", "received", "received_again", "crashed", "scored", "skipped", "failed"),
    *("matched", "reported", "withheld", "deferred", "delivered", "parked", "retried", "dismissed", "labelled"),
    *("removed", "excluded", "withdrawn", "merged", "updated"),
}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """Study 1 is delivered, 2 is parked, 3 has failed and 4 is a lateral. One dictation is unmatched."""
    directory = tmp_path_factory.mktemp("released")
    with serve_http(directory) as web:
        web.service.receive_objects(make_scored_film(1, 90))
        web.service.deliver_reports()
        web.service.receive_objects(make_scored_film(2, 20), make_scored_film(3, **FAILING_ATTRIBUTES))
        web.service.receive_objects(make_scored_film(4, ViewPosition="LL"))
        web.service.receive_objects(make_text_sr("Clear.", make_scored_film(1), PatientID="ANOTHER"))
        web.service.deliver_reports(state=DeliveryState.DEAD_LETTERED)
        web.config_path = directory / "cxrd.toml"
        web.config_path.write_text(
            format_toml({"bundle": "none", "state_dir": "state", "destinations": [build_destination(104)]})
        )
        yield web


def run_command(config_path, *arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--config", str(config_path)], catch_exceptions=False)
    return result.stdout


def read_header(path):
    with path.open(encoding="utf-8-sig") as file:
        return next(csv.reader(file))


def test_openapi_keeps_paths_operation_ids_and_parameters(web):
    schema = web.client.get("/openapi.json").json()
    operations = {
        (method, path): (operation["operationId"], [parameter["name"] for parameter in operation.get("parameters", [])])
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    }
    assert operations == {
        ("post", "/v1/draft"): ("draft_v1_draft_post", []),
        ("get", "/v1/studies"): ("find_studies_v1_studies_get", ["accession_number", "patient_id"]),
        ("get", "/v1/studies/{study}"): ("get_study_v1_studies__study__get", ["study"]),
        ("get", "/healthz"): ("health_healthz_get", []),
        ("get", "/metrics"): ("metrics_metrics_get", []),
        ("post", "/dicomweb/studies"): ("store_instances_dicomweb_studies_post", []),
        ("post", "/dicomweb/studies/{study}"): (
            "store_instances_of_a_study_dicomweb_studies__study__post",
            ["study"],
        ),
    }
    enumerations = [component["enum"] for component in schema["components"]["schemas"].values() if "enum" in component]
    assert EVENT_NAMES in enumerations


def test_draft_response_keeps_released_keys(web):
    request = {"findings": "Clear.", "accession_number": "ACC000001", "patient_id": "PHANTOM0001"}
    response = web.client.post("/v1/draft", json=request).json()
    assert list(response) == ["impression", "sentences", "disagreements", "notes", "notice", "film", "bundle"]
    assert list(response["sentences"][0]) == ["text", "source", "evidence"]
    assert response["film"] == {
        "study": 1,
        "pneumonia": {"value": 0.9, "threshold": 0.5, "calibrated": False, "regions": []},
        "present": True,
        "bundle_id": "first",
        "observations": {},
    }
    assert list(response["bundle"]) == ["bundle_id", "recipe", "scorer", "drafter", "caveat"]
    assert list(response["bundle"]["scorer"]) == ["name", "manufacturer", "digest"]


def test_health_and_error_responses_keep_released_keys(web):
    assert list(web.client.get("/healthz").json()) == ["status", "problems", "queued", "shadow", "bundle_id"]
    assert list(web.client.get("/nothing").json()) == ["detail"]


def test_study_lookup_keeps_released_keys_over_http_and_on_the_command_line(web):
    result = web.client.get("/v1/studies?accession_number=ACC000001").json()
    assert json.loads(run_command(web.config_path, "status", "ACC000001", "--json")) == result
    assert list(result) == ["studies", "dictations", "problems"]
    (study,) = result["studies"]
    assert list(study) == [*STUDY_KEYS, "impression", "history"]
    assert study["pneumonia"] == {"score": 0.9, "threshold": 0.5, "present": True}
    assert study["deliveries"] == [
        {"destination": "pacs", "report": 2, "report_kind": "tid2000", "state": "delivered", "detail": "status 0000"}
    ]
    assert list(study["history"][0]) == AUDIT_EVENT_KEYS
    assert list(result["dictations"][0]) == AUDIT_EVENT_KEYS


def test_status_json_keeps_released_keys_and_values(web):
    with web.service.database.transaction() as db:
        component_errors.record_error(db, "analysis", "broken")
    status = json.loads(run_command(web.config_path, "status", "--json"))
    with web.service.database.transaction() as db:
        component_errors.record_error(db, "analysis", None)

    assert list(status) == [
        *("daemon", "queue", "free_mb", "destinations", "faults", "problems", "studies", "held", "unread")
    ]
    assert list(status["daemon"]) == [
        *("running", "starting", "started_at", "shadow", "ae_title", "address", "software", "bundle_id")
    ]
    assert list(status["queue"]) == ["live", "backlog", "oldest_at"]
    assert list(status["destinations"]["pacs"]) == ["waiting", "oldest_at", "parked", "delivered", "last_delivered_at"]
    assert status["destinations"]["pacs"]["parked"] == {"no": 1}
    assert list(status["faults"][0]) == ["part", "fault", "since"]
    assert list(status["held"][0]) == ["dictation", "accession_number", "patient_id", "reason"]
    studies = {study["study"]: study for study in status["studies"]}
    assert list(studies[1]) == STUDY_KEYS
    assert [studies[number]["outcome"] for number in (1, 2, 3, 4)] == ["delivered", "parked", "failed", "not analysed"]
    assert studies[2]["deliveries"][0]["state"] == "parked"


def test_audit_keeps_released_keys(web):
    events = [json.loads(line) for line in run_command(web.config_path, "audit").splitlines()]
    assert all(list(event) == AUDIT_EVENT_KEYS for event in events)
    assert [event["event"] for event in events[1:6]] == ["started", "received", "scored", "reported", "delivered"]
    assert (events[2]["party"], events[2]["address"], events[2]["film"]) == ("ROOM1", "192.0.2.21", 1)


def test_metrics_keep_released_names_and_labels(web):
    analysis = make_analysis()
    scores = {**analysis.scores, "Cardiomegaly": Score(0.1, 0.5, calibrated=True), "Edema": None}
    web.service.worker.on_response(replace(analysis, scores=scores), StageMetrics({"score": 0.1}, -1.0, 0.5))
    families = list(text_string_to_metric_families(web.client.get("/metrics").text))
    label_values = {family.name: {} for family in families}
    for family in families:
        for sample in family.samples:
            for label in sample.labels.keys() - {"le"}:
                label_values[family.name].setdefault(label, set()).add(sample.labels[label])

    findings = {"Pneumonia", "Cardiomegaly"}
    assert label_values == {
        "cxrd_finding_score": {"finding": findings, "population": {"adult"}},
        "cxrd_finding_results": {"finding": findings, "population": {"adult"}, "result": {"positive", "negative"}},
        "cxrd_stage_seconds": {"stage": {"score"}},
        "cxrd_pneumonia_score": {"population": {"adult"}},
        "cxrd_gate_excess": {},
        "cxrd_gate_polarity": {},
        "cxrd_results": {"population": {"adult"}, "pneumonia": {"positive"}},
        "cxrd_events": {"event": EVENT_LABELS},
        "cxrd_turnaround_seconds": {"queue": {"live", "backlog"}},
        "cxrd_delivery_turnaround_seconds": {"queue": {"live", "backlog"}, "destination": {"pacs"}},
        "cxrd_sender_last_arrival_timestamp_seconds": {"sender": {"ROOM1"}},
        "cxrd_agreement_studies": {},
        "cxrd_held_dictations": {
            "reason": {
                "no_study",
                "unidentified",
                "identifier_conflict",
                "demographics_conflict",
                "ambiguous",
                "unreadable",
            }
        },
        "cxrd_bundle_info": {},
        "cxrd_queue_films": {"queue": {"live", "backlog"}},
        "cxrd_queue_age_seconds": {},
        "cxrd_outbox_reports": {"destination": {"pacs"}},
        "cxrd_outbox_age_seconds": {"destination": {"pacs"}},
        "cxrd_outbox_parked_reports": {"destination": {"pacs"}},
        "cxrd_outbox_delivered_reports": {"destination": {"pacs"}},
        "cxrd_faults": {},
        "cxrd_disk_free_bytes": {},
    }


@pytest.mark.parametrize(
    ("query", "expected_study_ids"),
    [
        ("only=positive&period=day", [1]),
        ("only=not_analysed&period=week", [3, 4]),
        ("only=in_progress&period=month", []),
        ("only=negative&period=all", [2]),
        ("only=other&page=1", [4]),
        ("q=ACC000001", [1]),
    ],
)
def test_worklist_keeps_released_url_parameters(web, query, expected_study_ids):
    page = web.client.get(f"/?{query}").raise_for_status().text
    assert [int(number) for number in re.findall(r'href="/console/studies/(\d+)"', page)] == expected_study_ids


@pytest.mark.parametrize(
    "path", ["/console/draft", "/console/health", "/console/studies/1?film=1", "/console/studies/1/revisions/1"]
)
def test_console_keeps_released_paths(web, path):
    assert web.client.get(path).status_code == 200


def test_case_exports_keep_released_file_names_and_columns(web, tmp_path):
    label = {"verdict": "agree", "bundle": "first", "called": 1}
    assert web.client.post("/console/studies/1/films/1/label", data=label).status_code == 303
    run_command(web.config_path, "cases", "--out", tmp_path)
    run_command(web.config_path, "cases", "--labelled", "--out", tmp_path)

    assert read_header(tmp_path / "cases.csv") == [
        *("file", "pneumonia", "labels", "accession_number", "film_patient_id", "received", "sender", "findings"),
        *("score", "threshold", "predicted", "predicted_observations", "impression", "bundle_id"),
        *("reader", "report_status", "report"),
    ]
    for name in ("labels.csv", "missing.csv"):
        assert read_header(tmp_path / name) == [
            *("file", "pneumonia", "accession_number", "film_patient_id", "study_instance_uid", "sop_instance_uid"),
            *("reader", "labelled", "predicted", "bundle_id"),
        ]
    assert (tmp_path / "films/1.dcm").exists()


@pytest.mark.slow
def test_doctor_keeps_released_check_names_and_json_keys(tmp_path):
    settings = {
        "bundle": "absent",
        "state_dir": "state",
        "listener": {"port": 0, "tls": {"certificate": "absent", "key": "absent", "trusted": "absent"}},
        "watch": [{"path": "absent", "name": "CD"}],
        "destinations": [build_destination(find_free_port())],
        "hl7": {"port": find_free_port()},
        "http": {"port": find_free_port()},
    }
    (tmp_path / "cxrd.toml").write_text(format_toml(settings))
    report = json.loads(run_command(tmp_path / "cxrd.toml", "doctor", "--json"))

    assert list(report) == ["ok", "checks"]
    assert all(list(check) == ["name", "status", "detail"] for check in report["checks"])
    assert {check["status"] for check in report["checks"]} == {"ok", "warning", "failed", "skipped"}
    assert list(dict.fromkeys(check["name"] for check in report["checks"])) == [
        *("user", "configuration", "bundle", "decoders", "state", "disk", "ledger", "watch CD", "listener"),
        *("listener TLS", "destination pacs", "hl7", "http", "provider"),
    ]
