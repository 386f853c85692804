"""Modalities, a RIS and an operator that repeat every input until it is acknowledged."""

import base64
import http.client
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from io import BytesIO

from pynetdicom.dsutils import encode

from cxrd.hl7.mllp import MllpConnection
from tests.support.fault_injection.dimse import DimseConnection
from tests.support.fault_injection.payloads import build_dataset, build_hl7_message, make_identifiers
from tests.support.fault_injection.traffic import Channel
from tests.support.hl7 import build_frame
from tests.support.images import save_dataset
from tests.support.processes import TIMEOUT_S

HTTP_USER, HTTP_PASSWORD = "GATEWAY", "phantom-password"
_BOUNDARY = b"fault-injection-boundary"
_STOW_HEADERS = {
    "Authorization": f"Basic {base64.b64encode(f'{HTTP_USER}:{HTTP_PASSWORD}'.encode()).decode()}",
    "Content-Type": f'multipart/related; type="application/dicom"; boundary={_BOUNDARY.decode()}',
    "Accept": "application/dicom+json",
}
_RECONNECTION_DELAY_S = 0.2  # until the supervisor has noticed that the daemon has died


@dataclass(frozen=True)
class DaemonPorts:
    dicom: int
    http: int
    hl7: int


class SenderPool:
    """`sender_count` concurrent senders, each a thread whose name is its AE title.

    `responses` has a (channel, response) for each attempt. The response is None if the connection was lost.
    """

    def __init__(self, sender_count, ports, watched_directory, get_supervisor):
        self.acknowledged_inputs = set()
        self.responses = []
        self.active_sender_names = set()  # of the senders that have a connection
        self.written_file_count = 0
        self._ports = ports
        self._watched_directory = watched_directory
        self._get_supervisor = get_supervisor
        self._executor = ThreadPoolExecutor(sender_count, "ROOM")
        self._idle_senders = threading.Semaphore(sender_count)
        self._futures = []
        self._latest_future_by_study = {}
        self._closed = threading.Event()
        watched_directory.mkdir()

    def submit_transfer(self, transfer):
        """Start `transfer`. Blocking until a sender is idle paces the scenario by the daemon's progress."""
        if transfer.channel is Channel.DIRECTORY:
            for item in transfer.inputs:
                self.written_file_count += 1
                path = self._watched_directory / str(transfer.study_index // 100) / str(self.written_file_count)
                save_dataset(build_dataset(item), path)
                self.acknowledged_inputs.add(item)
            return
        assert self._idle_senders.acquire(timeout=TIMEOUT_S), f"no transfer finished within {TIMEOUT_S} s"
        prerequisite = self._latest_future_by_study.get(transfer.study_index) if transfer.is_ordered else None
        future = self._executor.submit(self._send_until_acknowledged, transfer, prerequisite)
        self._latest_future_by_study[transfer.study_index] = future
        self._futures.append(future)

    def wait_until_idle(self):
        while self._futures:
            self._futures.pop(0).result(TIMEOUT_S)

    def close(self):
        self._closed.set()
        self._executor.shutdown(cancel_futures=True)

    def _send_until_acknowledged(self, transfer, prerequisite):
        send_once = {
            Channel.C_STORE: self._send_by_c_store,
            Channel.STOW_RS: self._send_by_stow_rs,
            Channel.MLLP: self._send_by_mllp,
            Channel.COMMAND: self._run_withdraw_command,
        }[transfer.channel]
        pending = [(item, _encode_input(item, transfer.channel)) for item in transfer.inputs]
        should_interrupt, sender_name = transfer.is_interrupted, threading.current_thread().name
        try:
            if prerequisite:
                prerequisite.result()
            while pending and not self._closed.is_set():
                self._get_supervisor().wait_until_ready()
                self.active_sender_names.add(sender_name)
                try:
                    send_once(pending, should_interrupt)
                except (OSError, http.client.HTTPException):
                    self.responses.append((transfer.channel, None))
                    self.active_sender_names.discard(sender_name)
                    self._closed.wait(_RECONNECTION_DELAY_S)
                else:
                    self.active_sender_names.discard(sender_name)
                    if pending:
                        self._get_supervisor().wait_for_queue_space()
                should_interrupt = False
        finally:
            self._idle_senders.release()

    # Each of the following makes one attempt, and removes the acknowledged entries from `pending`.

    def _send_by_c_store(self, pending, should_interrupt):
        with socket.create_connection(("127.0.0.1", self._ports.dicom), TIMEOUT_S) as connection:
            association = DimseConnection(connection)
            sop_class_uids = sorted({sop_class_uid for _, (sop_class_uid, _) in pending})
            association.request_association(threading.current_thread().name, "CXRD", sop_class_uids)
            for item, (sop_class_uid, data_set) in list(pending):
                status = association.send_store_request(
                    sop_class_uid, item.uid, data_set, is_truncated=should_interrupt
                )
                self.responses.append((Channel.C_STORE, status))
                if status != 0:
                    break
                self._acknowledge_first(pending)
            with suppress(OSError):
                association.release_association()

    def _send_by_stow_rs(self, pending, should_interrupt):
        parts = (b"--%b\r\nContent-Type: application/dicom\r\n\r\n%b\r\n" % (_BOUNDARY, file) for _, file in pending)
        body = b"".join(parts) + b"--%b--\r\n" % _BOUNDARY
        with closing(http.client.HTTPConnection("127.0.0.1", self._ports.http, timeout=TIMEOUT_S)) as connection:
            headers = _STOW_HEADERS | {"Content-Length": str(len(body))}
            connection.request("POST", "/dicomweb/studies", body[: -200 if should_interrupt else None], headers)
            if should_interrupt:
                raise ConnectionAbortedError
            response = connection.getresponse()
            content = response.read()
        self.responses.append((Channel.STOW_RS, response.status))
        if response.status in (200, 202):
            # Everything from the first input that is not stored is repeated, to keep the order. A film and its moved
            # copy share a UID, so a UID that is also in Failed SOP Sequence does not say which one was stored.
            stored_uids, failed_uids = (_list_uids(json.loads(content), tag) for tag in ("00081199", "00081198"))
            for item, _ in list(pending):
                if item.uid not in stored_uids or item.uid in failed_uids:
                    break
                stored_uids.remove(item.uid)
                self._acknowledge_first(pending)

    def _send_by_mllp(self, pending, should_interrupt):
        ((_, message),) = pending
        with socket.create_connection(("127.0.0.1", self._ports.hl7), TIMEOUT_S) as connection:
            if should_interrupt:
                connection.sendall(build_frame(message)[:-10])
                raise ConnectionAbortedError
            mllp_connection = MllpConnection(connection, 1 << 20, TIMEOUT_S)
            mllp_connection.send_message(message)
            if not (ack := mllp_connection.receive_frame(TIMEOUT_S)):
                raise ConnectionResetError
        ack_code = re.search(r"\rMSA\|(\w+)", ack.data.decode())[1]
        self.responses.append((Channel.MLLP, ack_code))
        if ack_code != "AR":  # any other error would recur, and is reported as a violation
            self._acknowledge_first(pending)

    def _run_withdraw_command(self, pending, _should_interrupt):
        ((_, accession_number),) = pending
        if self._get_supervisor().run_command("withdraw", accession_number, "--reason", "Wrong patient") is not None:
            self._acknowledge_first(pending)

    def _acknowledge_first(self, pending):
        self.acknowledged_inputs.add(pending.pop(0)[0])


def _list_uids(stow_response, sequence_tag):
    items = stow_response.get(sequence_tag, {}).get("Value", [])
    return [uid for item in items for uid in item.get("00081155", {}).get("Value", [])]


def _encode_input(item, channel):
    if channel is Channel.MLLP:
        return build_hl7_message(item)
    if channel is Channel.COMMAND:
        return make_identifiers(item.study_index)["AccessionNumber"]
    dataset = build_dataset(item)
    if channel is Channel.C_STORE:
        return dataset.SOPClassUID, encode(dataset, is_implicit_vr=False, is_little_endian=True)
    buffer = BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
