"""HTTP in the real daemon: its draft worker, its metrics, doctor's checks, and STOW-RS to and from Orthanc."""

import json
import os
import signal
from contextlib import closing
from io import BytesIO
from pathlib import Path

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families
from pydicom import dcmread

from cxrd.config import Config, load_config
from cxrd.doctor.destinations import check_destination
from cxrd.doctor.network import check_http_listener
from cxrd.system.checks import CheckStatus
from tests.support.dicom_peers import SR_SOP_CLASSES, build_destination, find_free_port, send_instances
from tests.support.images import make_chest_film, make_chest_pixels
from tests.support.orthanc import Orthanc, isolate_network
from tests.support.processes import HANG_ATTRIBUTES, has_exited, query_database, wait_until
from tests.support.requirements import skip_or_fail
from tests.support.web import CREDENTIALS, HTTP_SETTINGS, create_client, create_daemon_client, encode_dataset, post_stow

DRAFT_REQUEST = {"findings": "Small left pleural effusion."}
DICOMWEB_PLUGIN_PATH = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


def find_draft_worker(daemon):
    (worker,) = [child for child in psutil.Process(daemon.process.pid).children() if "drafts" in child.cmdline()]
    return worker


def fetch_metrics(client):
    """Return each sample's value, keyed by its name and label values."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def assert_draft_worker_is_independent_of_analysis_and_is_replaced(daemon, client):
    assert send_instances(daemon.port, make_chest_film(**HANG_ATTRIBUTES)) == [0]
    daemon.wait_for_log("the worker hangs")
    expected_impression = client.post("/v1/draft", json=DRAFT_REQUEST).json()["impression"]

    first_worker = find_draft_worker(daemon)
    first_worker.kill()
    wait_until(lambda: not first_worker.is_running())
    assert client.post("/v1/draft", json=DRAFT_REQUEST).json()["impression"] == expected_impression

    find_draft_worker(daemon).send_signal(signal.SIGSTOP)
    response = client.post("/v1/draft", json=DRAFT_REQUEST)
    assert response.status_code == 503
    assert "no answer in 2 s" in response.text
    assert client.post("/v1/draft", json=DRAFT_REQUEST).json()["impression"] == expected_impression
    assert daemon.log.count("The image encoder runs") == 1  # Only the analysis worker loads it.


def assert_metrics_count_films_and_each_outbox(daemon, client):
    inverted_film = make_chest_film(1, pixels=np.uint16(4095) - make_chest_pixels(1))
    lateral_film = make_chest_film(2, ViewPosition="LL")
    assert post_stow(client, make_chest_film(), inverted_film, lateral_film).status_code == 200
    daemon.wait_for_log("delivered|skipped", count=4)
    assert client.post("/v1/draft", json=DRAFT_REQUEST).status_code == 200
    wait_until(lambda: client.get("/healthz").json()["status"] == "degraded")
    fetch_metrics(client)
    samples = fetch_metrics(client)  # A second scrape must not count any event again.

    assert all(name.startswith("cxrd_") for name, *_ in samples)
    expected_event_counts = {"received": 3, "scored": 1, "skipped": 2, "failed": 0, "delivered": 2}
    for event, expected_count in expected_event_counts.items():
        assert samples["cxrd_events_total", event] == expected_count, event
    expected_stage_counts = {"decode": 2, "embed": 1, "score": 1, "draft": 1, "report": 1, "interactive_draft": 1}
    for stage, expected_count in expected_stage_counts.items():
        assert samples["cxrd_stage_seconds_count", stage] == expected_count, stage
    assert samples["cxrd_gate_polarity_bucket", "0.0"] == 1
    assert samples["cxrd_gate_polarity_bucket", "+Inf"] == 2
    score_query = "SELECT score FROM study_findings WHERE finding = 'Pneumonia'"
    assert query_database(daemon.state_directory, score_query) == [(samples["cxrd_pneumonia_score_sum", "adult"],)]
    assert samples["cxrd_outbox_reports", "pacs"] == samples["cxrd_outbox_age_seconds", "pacs"] == 0
    assert samples["cxrd_outbox_reports", "offline"] == 2
    assert samples["cxrd_outbox_age_seconds", "offline"] > 0
    assert samples["cxrd_faults",] == 1
    assert samples["cxrd_queue_films", "live"] == 0


def test_daemon_serves_metrics_and_health_and_replaces_its_draft_worker(start_daemon, pacs, tmp_path, cleanup):
    destinations = [
        build_destination(pacs.port, not_analysed="none"),
        build_destination(find_free_port(), "offline", not_analysed="none"),
    ]
    http_settings = HTTP_SETTINGS | {"port": find_free_port(), "allow_anonymous": True, "draft_timeout_s": 2}
    daemon = start_daemon(http=http_settings, destinations=destinations)
    client = cleanup.enter_context(create_daemon_client(daemon))

    assert_metrics_count_films_and_each_outbox(daemon, client)
    assert_draft_worker_is_independent_of_analysis_and_is_replaced(daemon, client)

    config = load_config(tmp_path / "cxrd.toml")
    (result,) = check_http_listener(config, config.http)
    assert result.status is CheckStatus.OK
    assert "answers /healthz" in result.detail

    last_worker = find_draft_worker(daemon)
    daemon.kill()
    wait_until(lambda: has_exited(last_worker))
    (result,) = check_http_listener(config, config.http)
    assert " is free" in result.detail


def test_orthanc_sends_film_and_receives_reports_by_stow_rs(start_daemon, tmp_path):
    def get_check_statuses(destination):
        config = Config(bundle=tmp_path, state_dir=tmp_path, destinations=[destination])
        return [result.status for result in check_destination(config, *config.destinations)]

    if not DICOMWEB_PLUGIN_PATH.exists():
        skip_or_fail("orthanc-dicomweb is not installed")
    password_path = tmp_path / "password"
    password_path.touch(mode=0o600)
    password_path.write_text("Zq: secret\n")
    film = make_chest_film()
    http_port = find_free_port()
    orthanc_settings = {
        "Plugins": [os.fspath(DICOMWEB_PLUGIN_PATH)],
        "AuthenticationEnabled": True,
        "RegisteredUsers": {"cxrd": "Zq: secret"},
        "DicomWeb": {"Servers": {"cxrd": [f"http://127.0.0.1:{http_port}/dicomweb/", *CREDENTIALS]}},
    }
    with isolate_network(), closing(Orthanc(tmp_path / "orthanc", **orthanc_settings)) as orthanc:
        orthanc_url = f"http://127.0.0.1:{orthanc.http_port}"
        anonymous_destination = {"name": "pacs", "kind": "dicomweb", "url": f"{orthanc_url}/dicom-web"}
        destination = anonymous_destination | {"user": "cxrd", "password_file": password_path}
        daemon = start_daemon(http=HTTP_SETTINGS | {"port": http_port}, destinations=[destination])
        assert daemon.port
        orthanc.wait_until_ready()
        with create_client(orthanc_url, auth=("cxrd", "Zq: secret")) as client:
            film_id = client.post("/instances", content=encode_dataset(film)).json()["ID"]
            stow_request = json.dumps({"Resources": [film_id], "Synchronous": True})
            assert client.post("/dicom-web/servers/cxrd/stow", content=stow_request).status_code == 200
            daemon.wait_for_log("delivered: HTTP 200", count=2)
            instance_ids = client.get("/instances").json()
            archived_files = [client.get(f"/instances/{instance_id}/file").content for instance_id in instance_ids]

        assert get_check_statuses(destination) == [CheckStatus.OK]
        assert get_check_statuses(anonymous_destination) == [CheckStatus.FAILED]
        assert get_check_statuses(destination | {"url": f"{orthanc_url}/wrong"}) == [CheckStatus.FAILED]

    assert daemon.stop() == 0
    stored_reports = {data for (data,) in query_database(daemon.state_directory, "SELECT data FROM reports")}
    assert set(archived_files) - {encode_dataset(film)} == stored_reports
    datasets = [dcmread(BytesIO(file)) for file in archived_files]
    assert {dataset.SOPClassUID for dataset in datasets} == {film.SOPClassUID, *SR_SOP_CLASSES}
    assert {dataset.StudyInstanceUID for dataset in datasets} == {film.StudyInstanceUID}
    assert "Zq" not in daemon.log + str(query_database(daemon.state_directory, "SELECT * FROM audit_events"))
