"""DulAdapter on the requestor's side: report delivery to a PACS with unusual behaviour."""

import threading
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import pytest
from pynetdicom import evt

from cxrd.config import DicomDestination
from cxrd.delivery.dicom.storage_scu import store_reports
from cxrd.delivery.transport import DeliveryAction
from cxrd.storage.database.studies import StoredReport
from tests.support.dicom_peers import build_destination
from tests.support.dictations import make_text_sr
from tests.support.processes import TIMEOUT_S
from tests.support.storage_scp import (
    A_ASSOCIATE_AC,
    P_DATA_TF,
    PDU_HEADER,
    USER_INFORMATION_VARIANTS,
    replace_user_information,
)

PDV_HEADER_BYTES = 6


def make_report(text="Clear."):
    dataset, file = make_text_sr(text), BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return StoredReport("tid2000", dataset.SOPClassUID, dataset.SOPInstanceUID, file.getvalue())


def deliver_reports(pacs, *reports, **settings):
    """Send `reports` over one association, and return the delivery action of each."""
    destination = DicomDestination(**build_destination(pacs.port, **settings))
    return [result.action for result in store_reports("CXRD", destination, None, reports)]


def bind_handler(pacs, event_type, handler):
    pacs._entity._servers[0].bind(event_type, handler)


@pytest.mark.parametrize("max_pdu", [0, 4096, 1 << 20])
def test_report_is_sent_in_pdus_of_announced_size(start_pacs, max_pdu):
    pacs, pdu_lengths, text = start_pacs(max_pdu=max_pdu), [], "x" * 2_000_000
    bind_handler(pacs, evt.EVT_DATA_RECV, lambda event: pdu_lengths.append(len(event.data) - PDU_HEADER.size))
    assert deliver_reports(pacs, make_report(text)) == [DeliveryAction.ACCEPT]
    assert max(pdu_lengths) == (max_pdu or len(pacs.attempts[0]) + PDV_HEADER_BYTES)
    assert text.encode() in pacs.attempts[0]


@pytest.mark.slow
@pytest.mark.parametrize("ae_titles", [b"PACS".ljust(16, b"\0") + b"CXRD".ljust(16, b"\0"), b" " * 32, bytes(32)])
def test_acceptance_is_read_despite_unusual_titles_and_user_information(pacs, ae_titles):
    def patch_acceptance(event):
        connection, user_information = event.assoc.dul.socket, next(variants)
        original_send = connection.send

        def send_patched_pdu(pdu):
            if pdu[0] == A_ASSOCIATE_AC:
                pdu = replace_user_information(pdu[:10] + ae_titles + pdu[42:], user_information)
            original_send(pdu)

        connection.send = send_patched_pdu

    variants = iter(USER_INFORMATION_VARIANTS.values())
    bind_handler(pacs, evt.EVT_CONN_OPEN, patch_acceptance)
    for name in USER_INFORMATION_VARIANTS:
        assert deliver_reports(pacs, make_report()) == [DeliveryAction.ACCEPT], name
    assert list(variants) == []


@pytest.mark.slow
def test_delivery_times_out_when_pacs_stops_reading(pacs, cleanup):
    def wait_on_data(event):
        if event.data[0] == P_DATA_TF:
            resume.wait(TIMEOUT_S)

    resume = threading.Event()
    cleanup.callback(resume.set)
    bind_handler(pacs, evt.EVT_DATA_RECV, wait_on_data)
    report = make_report("x" * 20_000_000)  # more than the socket buffers hold
    with ThreadPoolExecutor(1) as pool:
        actions = pool.submit(deliver_reports, pacs, report, timeout_s=0.5).result(TIMEOUT_S / 3)
    assert actions == [DeliveryAction.RETRY]
    assert pacs.attempts == []


@pytest.mark.slow
def test_concurrent_deliveries_lose_no_response(pacs):
    batches = [[make_report() for _ in range(10)] for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda batch: deliver_reports(pacs, *batch), batches))
    assert actions == [[DeliveryAction.ACCEPT] * 10] * 4
    expected_uids = sorted(report.sop_instance_uid for batch in batches for report in batch)
    assert sorted(report.SOPInstanceUID for report in pacs.stored) == expected_uids
