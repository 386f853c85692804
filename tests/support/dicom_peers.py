"""A modality and a PACS, both pynetdicom on loopback."""

import itertools
import socket
import threading
from contextlib import contextmanager, suppress
from functools import cache

from pydicom import uid
from pynetdicom import AE, build_context, evt
from pynetdicom.sop_class import Verification

from tests.support.processes import TIMEOUT_S

SR_SOP_CLASSES = (uid.ComprehensiveSRStorage, uid.BasicTextSRStorage)
UNCOMPRESSED_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
ABORT = "abort"
# Below the ephemeral range, so that the kernel gives none of them away between the check and the use.
_PORT_BLOCK_STARTS = range(20_000, 32_000, 500)


@cache
def _reserve_port_block():
    """Return the lock and an endless iterator of a block of ports that no other test process uses."""
    lock = socket.socket(socket.AF_UNIX)
    for first_port in _PORT_BLOCK_STARTS:
        with suppress(OSError):
            lock.bind(f"\0cxrd-test-ports-{first_port}")  # an abstract name, released when the process exits
            return lock, itertools.cycle(range(first_port, first_port + _PORT_BLOCK_STARTS.step))
    raise RuntimeError(f"all {len(_PORT_BLOCK_STARTS)} port blocks are reserved")


def find_free_port():
    _, ports = _reserve_port_block()
    for port in itertools.islice(ports, _PORT_BLOCK_STARTS.step):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("every port of this process's block is in use")


@contextmanager
def open_association(port, *films, calling="MODALITY", called="CXRD", contexts=(), **options):
    """Open an association with presentation contexts for `films`, or for an uncompressed CR if there are none."""
    syntax_pairs = {(film.SOPClassUID, film.file_meta.TransferSyntaxUID) for film in films}
    syntax_pairs = syntax_pairs or {(uid.ComputedRadiographyImageStorage, uid.ExplicitVRLittleEndian)}
    contexts = contexts or [build_context(Verification), *(build_context(*pair) for pair in syntax_pairs)]
    association = AE(calling).associate("127.0.0.1", port, list(contexts), called, **options)
    try:
        yield association
    finally:
        association.release()


def send_instances(port, *films, **options):
    """Send `films` over one association, and return their statuses."""
    with open_association(port, *films, **options) as association:
        return [association.send_c_store(film).get("Status") for film in films]


def capture_store_pdus(port, film, **options):
    pdus = []
    send_instances(port, film, evt_handlers=[(evt.EVT_DATA_SENT, lambda event: pdus.append(event.data))], **options)
    return pdus


class Pacs:
    """A Storage SCP that responds with each of `answers` (a status or ABORT) in order, and then with success.

    `attempts` holds the encoded data set of every request, and `stored` the data sets that were accepted.
    """

    def __init__(
        self, *, port=0, sop_classes=SR_SOP_CLASSES, syntaxes=UNCOMPRESSED_SYNTAXES, answers=(), max_pdu=16382, tls=None
    ):
        self.answers = list(answers)
        self.attempts = []
        self.stored = []
        self._changed = threading.Condition()
        self._entity = AE("PACS")
        self._entity.require_called_aet = True
        self._entity.maximum_pdu_size = max_pdu
        for sop_class in sop_classes:
            self._entity.add_supported_context(sop_class, list(syntaxes))
        handlers = [(evt.EVT_C_STORE, self._on_store)]
        self.port = self._entity.start_server(("127.0.0.1", port), False, tls, handlers).server_address[1]

    def _on_store(self, event):
        with self._changed:
            self.attempts.append(event.encoded_dataset(include_meta=False))
            answer = self.answers.pop(0) if self.answers else 0
            if answer == 0:
                report = event.dataset
                report.file_meta = event.file_meta
                self.stored.append(report)
            self._changed.notify_all()
        if answer == ABORT:
            event.assoc.abort()
            return 0
        return answer

    def wait_for_reports(self, count):
        with self._changed:
            assert self._changed.wait_for(lambda: len(self.stored) >= count, TIMEOUT_S), (
                f"expected {count} reports, received {len(self.stored)}"
            )
            return list(self.stored)

    def close(self):
        self._entity.shutdown()


def build_destination(port, name="pacs", **settings):
    return {"name": name, "ae_title": "PACS", "host": "127.0.0.1", "port": port} | settings
