"""Drafts, study lookup, health and previews, with real draft and preview workers."""

import importlib
import json
import sqlite3
import sys
from contextlib import closing
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from cxrd.storage.database import DATABASE_FILENAME, component_errors
from cxrd.web.dependencies import NotFoundError
from cxrd_models.bundle.reader import Bundle
from cxrd_models.drafting.drafter import Drafter
from cxrd_models.drafting.inputs import DraftInput
from cxrd_models.errors import FilmFailedError, SetupError
from tests.support.images import make_chest_film, make_chest_pixels
from tests.support.in_process_service import make_scored_film
from tests.support.web import serve_http

NORMAL_FINDINGS = "The lungs are clear. No pleural effusion. No focal consolidation."
POSITIVE_STUDY = {"accession_number": "ACC000001", "patient_id": "PHANTOM0001"}


@pytest.fixture(scope="module")
def web(tmp_path_factory, tiny_bundle):
    """Study 1 has a negative and a positive film, and study 2 a lateral. Studies 3 and 4 share their identifiers."""
    with serve_http(tmp_path_factory.mktemp("api"), tiny_bundle) as web:
        web.service.receive_objects(
            make_scored_film(1, score=10),
            make_scored_film(1, score=90),
            make_scored_film(2, ViewPosition="LL"),
            make_scored_film(3),
            make_scored_film(3, StudyInstanceUID="1.2.33"),
        )
        yield web


def post_draft(web, findings=NORMAL_FINDINGS, **identifiers):
    return web.client.post("/v1/draft", json={"findings": findings} | identifiers)


def dump_database(web):
    with closing(sqlite3.connect(web.service.database.directory / DATABASE_FILENAME)) as db:
        return list(db.iterdump())


def test_draft_equals_drafter_output_and_stores_nothing(web, tiny_bundle):
    findings = "Small left pleural effusion. No pneumothorax."
    bundle = Bundle(tiny_bundle)
    expected = Drafter.load(bundle).draft_impression(DraftInput.from_report(findings))
    initial_dump = dump_database(web)

    draft = post_draft(web, findings).json()
    assert "left pleural effusion" in draft["impression"]
    assert draft["impression"] == expected.impression
    assert [(sentence["source"], tuple(sentence["evidence"])) for sentence in draft["sentences"]] == [
        (sentence.source, sentence.evidence) for sentence in expected.sentences
    ]
    assert draft["film"] is None
    assert draft["disagreements"] == []
    assert draft["notice"].startswith("AI draft, not reviewed")
    assert draft["bundle"]["bundle_id"] == bundle.provenance.bundle_id

    assert post_draft(web, **POSITIVE_STUDY).status_code == 200
    assert dump_database(web) == initial_dump


def test_draft_reports_disagreement_with_highest_score_without_blending_it(web):
    draft = post_draft(web, **POSITIVE_STUDY).json()
    assert draft["film"]["study"] == 1
    assert draft["film"]["pneumonia"]["value"] == 0.9
    assert draft["film"]["present"] is True
    assert "pneumonia" in draft["disagreements"][0]
    assert "pneumonia" not in draft["impression"].lower()


def test_draft_has_note_when_study_has_no_scored_film(web):
    draft = post_draft(web, accession_number="ACC000002", patient_id="PHANTOM0002").json()
    assert draft["film"] is None
    assert "no scored film" in draft["notes"][-1]


@pytest.mark.parametrize(
    ("identifiers", "expected_status"),
    [
        ({"accession_number": "ACC000001"}, 422),
        (POSITIVE_STUDY | {"accession_number": " "}, 422),
        (POSITIVE_STUDY | {"patient_id": "UNKNOWN"}, 422),
        (POSITIVE_STUDY | {"patient_id": "PHANTOM0002"}, 404),
        (POSITIVE_STUDY | {"accession_number": "ACC000009"}, 404),
        ({"accession_number": "ACC000003", "patient_id": "PHANTOM0003"}, 409),
    ],
)
def test_draft_fails_unless_both_identifiers_match_exactly_one_study(web, identifiers, expected_status):
    response = post_draft(web, **identifiers)
    assert response.status_code == expected_status
    assert list(response.json()) == ["detail"]
    assert "findings alone" in response.text


@pytest.mark.parametrize(
    ("body", "expected_status", "expected_cause"),
    [
        pytest.param({"findings": ""}, 422, "no findings", id="empty"),
        pytest.param({"findings": "IMPRESSION: Zq effusion."}, 422, "no findings", id="only an impression"),
        pytest.param(
            {"findings": "Zq kein Erguss, die Lunge ist frei und das Herz ist nicht vergrößert."},
            422,
            "English",
            id="German",
        ),
        pytest.param({"findings": "Zq left effusion. " * 600}, 422, "10,000 characters", id="long findings"),
        pytest.param({"findings": "Zq left effusion. " * 9000}, 413, "128 KiB", id="large body"),
        pytest.param({"findings": ["Zq"]}, 422, "findings: ", id="wrong type"),
        pytest.param({"findings": "Zq effusion \ud800."}, 422, "findings: ", id="lone surrogate"),
        pytest.param({"findings": NORMAL_FINDINGS, "Zq": 1}, 422, "unknown field", id="unknown field"),
        pytest.param(["Zq"], 422, "one JSON object", id="array"),
        pytest.param(b'{"findings": "Zq', 422, "one JSON object", id="truncated JSON"),
        pytest.param(b'{"findings": "Zq\xff"}', 400, "one JSON object", id="invalid UTF-8"),
        pytest.param(b"[" * 50_000, 400, "one JSON object", id="deep nesting"),
    ],
)
def test_draft_error_names_cause_and_does_not_repeat_input(web, body, expected_status, expected_cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = web.client.post("/v1/draft", content=content, headers={"Content-Type": "application/json"})
    assert response.status_code == expected_status
    assert expected_cause in response.json()["detail"]
    assert "Zq" not in response.text


def test_lookup_finds_study_by_identifier_or_number(web):
    (study,) = web.client.get("/v1/studies", params={"accession_number": "acc000001"}).json()["studies"]
    assert study["outcome"] == "sending"
    assert study["pneumonia"]["score"] == 0.9
    assert [event["event"] for event in study["history"][:2]] == ["received", "received"]
    assert web.client.get("/v1/studies/1").json()["studies"] == [study]
    assert len(web.client.get("/v1/studies", params={"patient_id": "PHANTOM0003"}).json()["studies"]) == 2


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [
        ("/v1/studies", 422),
        ("/v1/studies?patient_id=x", 404),
        ("/v1/studies/99", 404),
        (f"/v1/studies/{1 << 63}", 422),
        ("/v1/studies?accession=ACC000001&patient_id=PHANTOM0003", 422),
    ],
)
def test_lookup_fails_for_invalid_or_unmatched_query(web, path, expected_status):
    assert web.client.get(path).status_code == expected_status


def test_read_only_routes_respond_during_write_transaction(web):
    with web.service.database.transaction():
        assert post_draft(web, **POSITIVE_STUDY).status_code == 200
        for path in ("/v1/studies/1", "/healthz", "/metrics"):
            assert web.client.get(path).status_code == 200


@pytest.mark.parametrize(
    ("component", "expected_code", "expected_status"),
    [("analysis", 503, "failing"), ("destination pacs", 200, "degraded")],
)
def test_health_reports_component_error_until_cleared(web, component, expected_code, expected_status):
    with web.service.database.transaction() as db:
        component_errors.record_error(db, component, "it is broken")
    response = web.client.get("/healthz")
    with web.service.database.transaction() as db:
        component_errors.record_error(db, component, None)
    assert (response.status_code, response.json()["status"]) == (expected_code, expected_status)
    assert "it is broken" in response.text

    response = web.client.get("/healthz")
    assert (response.status_code, response.json()["status"]) == (200, "ok")
    assert "it is broken" not in response.text


def test_openapi_is_served_without_pages_that_load_external_scripts(web):
    paths = web.client.get("/openapi.json").json()["paths"]
    assert {"/v1/draft", "/v1/studies", "/healthz", "/metrics", "/dicomweb/studies/{study}"} < set(paths)
    assert web.client.get("/docs").status_code == 404
    assert web.client.get("/redoc").status_code == 404


def test_import_names_http_extra_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(SetupError, match=r"install cxrd\[http\]"):
        importlib.reload(sys.modules["cxrd.web"])


def test_preview_renders_any_decodable_image_as_displayed(web):
    pixels = make_chest_pixels(size=(2800, 150))
    inverted_lateral = make_chest_film(
        5,
        pixels=4095 - pixels,
        PhotometricInterpretation="MONOCHROME1",
        ViewPosition="LL",
        WindowCenter=2048,
        WindowWidth=4096,
    )
    web.service.receive_objects(inverted_lateral, make_chest_film(6, Rows=255))
    lateral_id, damaged_id, unknown_id = 6, 7, 8
    services = web.server._services

    with pytest.raises(FilmFailedError):
        services.render_preview(damaged_id)
    image = Image.open(BytesIO(services.render_preview(lateral_id)))
    assert (image.format, image.size) == ("JPEG", (75, 1400))
    assert np.abs(np.asarray(image) - pixels[::2, ::2] / 4095 * 255).mean() < 4
    with pytest.raises(NotFoundError):
        services.render_preview(unknown_id)
