"""A PACS and a RIS with injectable faults."""

import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import contextmanager, suppress

from cxrd.hl7.mllp import MllpConnection
from tests.support.fault_injection.dimse import DimseConnection, PduType
from tests.support.fault_injection.scenario import FaultType
from tests.support.processes import TIMEOUT_S

DESTINATION_TIMEOUT_S = 1  # the daemon's `timeout_s` for the faulty PACS
_STATUS_BY_FAULT = {
    FaultType.PACS_RETURNS_A700: 0xA700,
    FaultType.PACS_RETURNS_C000: 0xC000,
    FaultType.PACS_RETURNS_A900: 0xA900,
}
_ABORTING_FAULTS = (FaultType.PACS_ABORTS, FaultType.PACS_STORES_AND_ABORTS)
_STORING_FAULTS = (FaultType.PACS_HANGS, FaultType.PACS_STORES_AND_ABORTS)
_REJECTING_FAULTS = (FaultType.PACS_RETURNS_C000, FaultType.PACS_RETURNS_A900)  # these may dead-letter a report
PACS_RESPONSE_FAULTS = (FaultType.PACS_HANGS, *_ABORTING_FAULTS, *_STATUS_BY_FAULT)
RIS_RESPONSE_FAULTS = (FaultType.RIS_RETURNS_AR, FaultType.RIS_STORES_AND_CLOSES)


@contextmanager
def reserve_port():
    """Yield a port that refuses connections while no server listens on it, and that no other program is assigned."""
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        yield placeholder.getsockname()[1]


class _Destination(ABC):
    """Applies the next of `pending_faults` to each report. `encoded_reports` includes repeated deliveries."""

    def __init__(self, port):
        self.port = port
        self.pending_faults = []
        self.applied_faults = []
        self.encoded_reports = []
        self._connections = set()
        self._lock = threading.Lock()
        self._start_listening()

    @property
    def is_busy(self):
        return bool(self._connections)

    def simulate_outage(self, duration_s):
        self.close()
        time.sleep(duration_s)
        self._start_listening()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting_thread.join()
        self._listener.close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _start_listening(self):
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._accepting_thread = threading.Thread(target=self._accept_connections, daemon=True)
        self._accepting_thread.start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self._connections.add(connection)
                threading.Thread(target=self._run_connection, args=[connection], daemon=True).start()

    def _run_connection(self, connection):
        with connection, suppress(OSError):
            self._serve_connection(connection)
        self._connections.discard(connection)

    @abstractmethod
    def _serve_connection(self, connection):
        """Receive reports until the peer closes `connection`."""

    def _receive_report(self, encoded_report, storing_faults):
        """Return the fault to apply, or None."""
        with self._lock:
            fault_type = self.pending_faults.pop(0) if self.pending_faults else None
            if fault_type:
                self.applied_faults.append(fault_type)
            if fault_type is None or fault_type in storing_faults:
                self.encoded_reports.append(encoded_report)
        return fault_type


class FaultInjectingPacs(_Destination):
    def __init__(self, port):
        self.rejected_uids = set()
        self._accepts_associations = True
        super().__init__(port)

    def reject_associations(self, duration_s):
        self._accepts_associations = False
        time.sleep(duration_s)
        self._accepts_associations = True

    def _serve_connection(self, connection):
        association = DimseConnection(connection)
        association.negotiate_association(is_accepted=self._accepts_associations)
        while True:
            uid, data_set = association.receive_store_request()
            fault_type = self._receive_report(data_set, _STORING_FAULTS)
            if fault_type in _REJECTING_FAULTS:
                self.rejected_uids.add(uid)
            elif fault_type is FaultType.PACS_HANGS:
                time.sleep(1.5 * DESTINATION_TIMEOUT_S)
            elif fault_type in _ABORTING_FAULTS:
                association.send_pdu(PduType.ABORT, bytes(4))
                return
            association.send_store_response(_STATUS_BY_FAULT.get(fault_type, 0))


class FaultInjectingRis(_Destination):
    def _serve_connection(self, connection):
        mllp_connection = MllpConnection(connection, 1 << 20, TIMEOUT_S)
        while frame := mllp_connection.receive_frame(TIMEOUT_S):
            fault_type = self._receive_report(frame.data, [FaultType.RIS_STORES_AND_CLOSES])
            if fault_type is FaultType.RIS_STORES_AND_CLOSES:
                return
            control_id = frame.data.split(b"|")[9]
            response = b"MSA|AR|%b\rERR|||207" if fault_type else b"MSA|AA|%b"
            mllp_connection.send_message(b"MSH|^~\\&|RIS||||||ACK|1|P|2.5.1\r%b\r" % (response % control_id))
