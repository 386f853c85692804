"""STOW-RS requests, from the HTTP server to the spool."""

import socket
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, uid

from cxrd.intake.stow_rs import multipart
from cxrd.storage.database.audit_log import Sender
from tests.support.dictations import make_container, make_text_item, make_text_sr
from tests.support.in_process_service import make_scored_film
from tests.support.processes import TIMEOUT_S, query_database, wait_until
from tests.support.web import (
    AUTHORIZATION_LINE,
    BOUNDARY,
    MULTIPART_HEADERS,
    build_multipart_body,
    encode_dataset,
    post_stow,
    serve_http,
)

MAX_QUEUE = 3
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000


class StowResult(NamedTuple):
    status_code: int
    stored_uids: list[str]
    failures: list[tuple[str | None, int]]  # SOP Instance UID and Failure Reason


@pytest.fixture(scope="module")
def shared_web(tmp_path_factory):
    with serve_http(tmp_path_factory.mktemp("stow"), max_queue=MAX_QUEUE) as web:
        yield web


@pytest.fixture
def web(shared_web):
    """After each test, drain the queue and check that no partial file remains."""
    yield shared_web
    shared_web.service.run_until_idle()
    wait_until(lambda: not list(shared_web.service.database.directory.glob("spool/partial/*")))


def parse_response(response):
    assert response.headers["Content-Type"] == "application/dicom+json"
    dataset = Dataset.from_json(response.text)
    failed_items = [*dataset.get("FailedSOPSequence", []), *dataset.get("OtherFailuresSequence", [])]
    return StowResult(
        response.status_code,
        stored_uids=[item.ReferencedSOPInstanceUID for item in dataset.get("ReferencedSOPSequence", [])],
        failures=[(item.get("ReferencedSOPInstanceUID"), item.FailureReason) for item in failed_items],
    )


def store_parts(web, *parts, **options):
    return parse_response(post_stow(web.client, *parts, **options))


def read_spooled_files(web):
    return {path.read_bytes() for path in web.service.database.directory.glob("spool/*.dcm")}


def test_films_and_srs_are_stored_unchanged_and_deduplicated(web):
    film = make_scored_film(1, score=90)
    dictation = make_text_sr("Small left effusion.", film)
    initial_files = read_spooled_files(web)

    assert store_parts(web, film, dictation) == StowResult(200, [film.SOPInstanceUID, dictation.SOPInstanceUID], [])
    assert store_parts(web, film, path="/dicomweb/studies/1.2.1") == StowResult(200, [film.SOPInstanceUID], [])
    assert read_spooled_files(web) - initial_files == {encode_dataset(film), encode_dataset(dictation)}

    web.service.run_until_idle()
    (study,) = web.client.get("/v1/studies?accession_number=ACC000001").json()["studies"]
    assert (study["impression"], study["revision"]) == ("Small left effusion.", 1)


def make_video():
    video = make_scored_film(2)
    video.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    del video.PixelData
    return video


def make_file_with_conflicting_sop_classes():
    """The File Meta Information says CT, and the data set says CR."""
    cr_class, ct_class = uid.ComputedRadiographyImageStorage.encode(), uid.CTImageStorage.encode()
    return encode_dataset(make_scored_film(2)).replace(cr_class, ct_class, 1)


def make_deeply_nested_sr():
    item = make_text_item("Finding", "x")
    for _ in range(70):
        item = make_container("Section", item)
    return make_text_sr("", make_scored_film(2), ContentSequence=[item])


@pytest.mark.parametrize(
    ("bad_part", "is_identified", "expected_reason"),
    [
        pytest.param(make_scored_film(3), True, 0xC409, id="another study"),
        pytest.param(make_scored_film(2, SOPClassUID="1.2.840.10008.1.1"), True, 0x0122, id="not a storage class"),
        pytest.param(make_video(), True, 0xC122, id="unsupported transfer syntax"),
        pytest.param(make_file_with_conflicting_sop_classes(), True, 0xA900, id="conflicting SOP classes"),
        pytest.param(make_deeply_nested_sr(), False, CANNOT_UNDERSTAND, id="nested too deeply"),
        pytest.param(b"no DICOM file", False, CANNOT_UNDERSTAND, id="text"),
        pytest.param(b"\x89PNG\r\n\x1a\n" + bytes(200), False, CANNOT_UNDERSTAND, id="PNG"),
        pytest.param(b"", False, CANNOT_UNDERSTAND, id="empty"),
    ],
)
def test_rejected_part_has_failure_reason_and_other_parts_are_stored(web, bad_part, is_identified, expected_reason):
    valid_film = make_scored_film(2)
    initial_files = read_spooled_files(web)

    result = store_parts(web, bad_part, valid_film, path="/dicomweb/studies/1.2.2")
    assert (result.status_code, result.stored_uids) == (202, [valid_film.SOPInstanceUID])
    ((failed_uid, reason),) = result.failures
    assert bool(failed_uid) == is_identified
    assert reason == expected_reason

    assert store_parts(web, bad_part, path="/dicomweb/studies/1.2.2") == StowResult(409, [], result.failures)
    assert read_spooled_files(web) - initial_files == {encode_dataset(valid_film)}


def test_queue_and_object_size_limits_apply_as_for_c_store(web):
    films = [make_scored_film(4) for _ in range(MAX_QUEUE)]
    extra_film = make_scored_film(4)
    stored_uids = [film.SOPInstanceUID for film in films]
    queue_failures = [(extra_film.SOPInstanceUID, OUT_OF_RESOURCES)]
    assert store_parts(web, *films, extra_film) == StowResult(202, stored_uids, queue_failures)
    assert store_parts(web, extra_film) == StowResult(503, [], queue_failures)
    assert web.client.get("/healthz").status_code == 503

    web.service.run_until_idle()
    extra_file = encode_dataset(extra_film)
    max_object_bytes = 1_000_000
    assert store_parts(web, extra_file + bytes(max_object_bytes)) == StowResult(503, [], [(None, OUT_OF_RESOURCES)])
    assert post_stow(web.client, extra_file + bytes(2 * max_object_bytes)).status_code == 413
    assert extra_file not in read_spooled_files(web)


def test_request_is_aborted_above_max_parts(web, monkeypatch):
    monkeypatch.setattr(multipart, "MAX_PARTS", 2)
    assert post_stow(web.client, b"x", b"x").status_code == 409
    assert post_stow(web.client, b"x", b"x", b"x").status_code == 413


@pytest.mark.parametrize(
    ("content_type", "expected_status"),
    [
        ("application/dicom", 415),
        ('multipart/related; type="application/dicom+json"; boundary=cut-here', 415),
        ("multipart/form-data; boundary=cut-here", 415),
        ('multipart/related; type="application/dicom"', 400),
        ('multipart/related; type="application/dicom"; boundary=another', 400),
        ('Multipart/Related; boundary="cut-here"; type=application/dicom', 200),
    ],
)
def test_content_type_must_be_multipart_dicom_with_matching_boundary(web, content_type, expected_status):
    assert post_stow(web.client, make_scored_film(5), **{"Content-Type": content_type}).status_code == expected_status


def test_truncated_part_is_discarded_and_reported_as_failure(web):
    complete_film = make_scored_film(6)
    initial_files = read_spooled_files(web)
    truncated_body = build_multipart_body(complete_film, make_scored_film(6))[:-30]

    response = web.client.post("/dicomweb/studies", content=truncated_body, headers=MULTIPART_HEADERS)
    assert parse_response(response) == StowResult(202, [complete_film.SOPInstanceUID], [(None, CANNOT_UNDERSTAND)])
    assert read_spooled_files(web) - initial_files == {encode_dataset(complete_film)}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_xml_response_is_well_formed_when_uid_contains_markup(web):
    valid_film = make_scored_film(7)
    malformed_film = make_scored_film(7, SOPInstanceUID="<a>\x01&" + "1" * 70)
    response = post_stow(web.client, valid_film, malformed_film, b"x", Accept="application/dicom+xml")

    root = ElementTree.fromstring(response.content)
    first_stored_uid = root.findtext("*[@tag='00081199']/{*}Item/*[@tag='00081155']/{*}Value")
    other_failure_reason = root.findtext("*[@tag='0008119A']/{*}Item/*[@tag='00081197']/{*}Value")
    assert first_stored_uid == valid_film.SOPInstanceUID
    assert other_failure_reason == str(CANNOT_UNDERSTAND)


def test_report_is_delayed_until_interrupted_request_ends(web):
    body = build_multipart_body(make_scored_film(8), make_scored_film(8))
    header = (
        f"POST /dicomweb/studies HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        f"{AUTHORIZATION_LINE}Content-Type: {MULTIPART_HEADERS['Content-Type']}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", web.port), TIMEOUT_S) as connection:
        connection.sendall(header.encode() + body[:-100])
        sql = "SELECT id FROM studies WHERE accession_number = 'ACC000008'"
        ((study_id,),) = wait_until(lambda: query_database(web.service.database.directory, sql))
        web.service.run_until_idle()
        assert web.service.get_summary(study_id).revision == 0

    wait_until(lambda: not web.service.ingestor.completion_tracker._deadlines_by_session)
    web.service.run_until_idle()
    assert web.service.get_summary(study_id).revision == 1


@pytest.mark.slow
def test_receiver_stores_same_bytes_for_any_chunk_boundaries(web):
    file = encode_dataset(make_scored_film(9, ImageComments="\r\n--cut-her\r\n--cut-here-\r\n--cut-herex"))
    body = build_multipart_body(file, file)

    @given(st.lists(st.integers(0, len(body)), max_size=40).map(sorted))
    def check_split(offsets):
        receiver = multipart.MultipartReceiver(web.service.ingestor, Sender("A"), BOUNDARY, study_instance_uid=None)
        for start, end in zip([0, *offsets], [*offsets, len(body)], strict=True):
            assert receiver.parse_chunk(body[start:end])
        receiver.close()
        assert receiver.is_complete
        assert [result.status for result in receiver.results] == [0, 0]
        assert [content for content in read_spooled_files(web) if b"PHANTOM0009" in content] == [file]

    check_split()
