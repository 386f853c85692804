"""Builders of synthetic HL7 messages, an MLLP client, and a fake RIS that is based on python-hl7.

A segment builder takes field overrides as keyword arguments: f3="..." sets field 3.
"""

import asyncio
import itertools
import socket
import threading

import hl7
from hl7.mllp import start_hl7_server

from tests.support.processes import TIMEOUT_S

FINDINGS = "Right lower lobe consolidation."
RADIOLOGIST = "77&Phantom&Reader"  # for OBR-32
_FRAME_START, _FRAME_END = b"\x0b", b"\x1c\r"
_CONTROL_IDS = itertools.count(1)


def build_segment(name, default_fields, overrides):
    fields = default_fields | {int(key.removeprefix("f")): value for key, value in overrides.items()}
    first_number = 2 if name == "MSH" else 1
    return "|".join([name, *(fields.get(number, "") for number in range(first_number, max(fields) + 1))])


def build_msh(**overrides):
    fields = {2: "^~\\&", 3: "RIS", 4: "GENERAL", 5: "CXRD", 7: "20240506080000", 9: "ORU^R01", 11: "P", 12: "2.5.1"}
    return build_segment("MSH", fields | {10: f"M{next(_CONTROL_IDS)}"}, overrides)


def build_pid(study=1, **overrides):
    """Build the PID for the patient of `make_chest_film(study)`."""
    fields = {1: "1", 3: f"PHANTOM{study:04}", 5: f"Phantom^Number{study}", 7: "19700304"}
    return build_segment("PID", fields, overrides)


def build_obr(study=1, **overrides):
    """Build a preliminary OBR with the accession number of `make_chest_film(study)`."""
    return build_segment("OBR", {1: "1", 3: "ORDER9", 4: "71046^XR CHEST", 18: f"ACC{study:06}", 25: "P"}, overrides)


def build_obx(text=FINDINGS, label="71046^XR CHEST", **overrides):
    return build_segment("OBX", {1: "1", 2: "TX", 3: label, 5: text, 11: "P"}, overrides)


def build_oru_message(*detail_segments, header=None, patient=None, order=None, encoding="utf-8"):
    """Build an ORU with one order. Each segment that is not given has its default."""
    leading_segments = (header or build_msh(), patient or build_pid(), order or build_obr())
    return build_message(*leading_segments, *(detail_segments or [build_obx()]), encoding=encoding)


def build_txa(study=1, **overrides):
    """Build the TXA of an authenticated imaging report with the accession number of `make_chest_film(study)`."""
    return build_segment("TXA", {1: "1", 2: "DI", 12: "DOCUMENT9", 15: f"ACC{study:06}", 17: "AU"}, overrides)


def build_mdm_message(*segments, event="T02", **msh_fields):
    """Build an MDM in which `segments` follow the PID. By default they are a TXA and one OBX."""
    header = build_msh(f9=f"MDM^{event}", **msh_fields)
    return build_message(header, f"EVN|{event}", build_pid(), "PV1|1", *(segments or [build_txa(), build_obx()]))


def build_adt_message(event, *segments, encoding="utf-8", **msh_fields):
    return build_message(build_msh(f9=f"ADT^{event}", **msh_fields), f"EVN|{event}", *segments, encoding=encoding)


def build_message(*segments, encoding="utf-8"):
    return "".join(f"{segment}\r" for segment in segments).encode(encoding)


def build_frame(message):
    return _FRAME_START + message + _FRAME_END


def connect_mllp(port, source_address="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", port), TIMEOUT_S, (source_address, 0))


def read_ack(connection):
    """Read and parse one frame. Return None if the peer closes the connection first."""
    frame = b""
    while not frame.endswith(_FRAME_END):
        try:
            byte = connection.recv(1)
        except ConnectionResetError:
            return None
        if not byte:
            return None
        frame += byte
    return hl7.parse(frame.removeprefix(_FRAME_START).removesuffix(_FRAME_END), "latin-1")


def exchange_message(connection, message):
    """Send `message`, and return its parsed acknowledgement."""
    connection.sendall(build_frame(message))
    return read_ack(connection)


def build_accept_replies(message):
    return [message.create_ack()]


def get_observations(message):
    """Return the OBX segments of a parsed message by OBX-3 code."""
    return {str(obx[3][0][0]): obx for obx in message.segments("OBX")}


def get_observation_fields(message, field=5):
    """Return the non-empty values of one OBX field by OBX-3 code."""
    return {code: str(obx[field]) for code, obx in get_observations(message).items() if str(obx[field])}


class FakeRis:
    """An MLLP server that closes each connection after one message.

    Each of `responders` maps one message to its replies, in order. Later messages are accepted.
    """

    def __init__(self, responders=(), tls=None, encoding="utf-8"):
        self.responders = list(responders)
        self.raw_messages = []
        self.messages = []
        self._encoding = encoding
        self._message_received = threading.Condition()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(start_hl7_server(self._serve_connection, "127.0.0.1", 0, ssl=tls))
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def _serve_connection(self, reader, writer):
        try:
            data = await reader.readblock()
        except (asyncio.IncompleteReadError, OSError):
            writer.close()
            return
        message = hl7.parse(data, self._encoding)
        with self._message_received:
            self.raw_messages.append(data)
            self.messages.append(message)
            self._message_received.notify_all()
        responder = self.responders.pop(0) if self.responders else build_accept_replies
        for reply in responder(message):
            writer.writeblock(str(reply).encode("latin-1"))
        await writer.drain()
        writer.close()

    def wait_for_messages(self, count):
        with self._message_received:
            assert self._message_received.wait_for(lambda: len(self.messages) >= count, TIMEOUT_S)
            return list(self.messages)

    def get_destination_settings(self, **overrides):
        return {"name": "ris", "kind": "hl7", "host": "127.0.0.1", "port": self.port} | overrides

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._server.close()
        self._loop.close()
