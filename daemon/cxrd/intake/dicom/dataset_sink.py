"""Writes the data sets that an association receives to partial files."""

import errno
import struct
from collections.abc import Callable
from typing import Any, cast

from blake3 import blake3
from pydicom.dataset import FileMetaDataset
from pydicom.filewriter import write_file_meta_info
from pydicom.uid import UID
from pynetdicom.association import Association

from cxrd.implementation import IMPLEMENTATION_CLASS_UID, IMPLEMENTATION_VERSION_NAME
from cxrd.intake.instance_metadata import create_content_hash
from cxrd.net.pdu import CHUNK_BYTES, P_DATA_TF, PDU_HEADER, read_at_least
from cxrd.net.pynetdicom_patches import DulAdapter
from cxrd.storage.spool import PartialFile

_PDV_HEADER = struct.Struct(">LxB")  # item length and message control header, PS3.8 9.3.5.1 and E.2
_PDV_LENGTH_FIELD_BYTES = 4
_NON_FINAL_DATASET_FRAGMENT = 0  # a message control header
_MAX_BUFFERED_MESSAGE_BYTES = 1 << 20  # a command has a few hundred bytes
_MAX_OPEN_SINKS = 8  # at most three are open if each command is followed by its data set


class DatasetSink:
    """Adapts a PartialFile to the temporary file interface that pynetdicom expects, and hashes the data set."""

    def __init__(self, partial_file: PartialFile, *, needs_digest: bool) -> None:
        self._needs_digest = needs_digest
        self.partial_file = partial_file
        self.name = partial_file.name
        self.is_closed = False
        self._hash: blake3 | None = None

    def write_file_meta(self, file_meta: FileMetaDataset) -> None:
        """Write the file meta information, and start hashing: every later write is part of the data set."""
        file_meta.ImplementationClassUID = UID(IMPLEMENTATION_CLASS_UID)
        file_meta.ImplementationVersionName = IMPLEMENTATION_VERSION_NAME
        write_file_meta_info(cast(Any, self), file_meta)
        self._hash = create_content_hash(file_meta) if self._needs_digest else None

    def write(self, data: bytes | bytearray) -> int:
        if self._hash:
            self._hash.update(data)
        return self.partial_file.write(data)

    @property
    def digest(self) -> str | None:
        return self._hash.hexdigest() if self._hash else None

    @property
    def file(self) -> "DatasetSink":
        return self

    def flush(self) -> None:
        """Do nothing, because writes are unbuffered."""

    def close(self) -> None:
        self.is_closed = True
        self.partial_file.close()


class ScpDulAdapter(DulAdapter):
    """Writes data set fragments directly to their sinks, and limits what pynetdicom would accumulate.

    `buffer` holds the bytes that were already read from the connection.
    """

    needs_digests = True

    def __init__(
        self, association: Association, buffer: bytearray, create_partial_file: Callable[[], PartialFile]
    ) -> None:
        super().__init__(association)
        self.buffer = buffer
        self._create_partial_file = create_partial_file
        self._sinks: list[DatasetSink] = []
        self._read_count = 0
        self._has_too_many_sinks = False
        self.set_dataset_file_factory(self._create_sink)

    def close(self) -> None:
        super().close()
        for sink in self._sinks:
            sink.close()

    def should_pause_reading(self) -> bool:
        """Apply TCP backpressure to a sender that does not await responses. Its release cannot overtake a request."""
        return self.has_queued_request()

    def prepare_read(self) -> None:
        """Before each PDU header, enforce the limits and consume the fragments that need no state machine."""
        self._read_count += 1
        if self._read_count % 2 == 0:  # pynetdicom reads a PDU's header, then its body
            return
        if self._has_too_many_sinks:
            raise OSError(errno.EPROTO, f"the peer left more than {_MAX_OPEN_SINKS} C-STORE requests incomplete")
        if self.get_buffered_message_bytes() > _MAX_BUFFERED_MESSAGE_BYTES:
            limit_mib = _MAX_BUFFERED_MESSAGE_BYTES >> 20
            raise OSError(errno.EMSGSIZE, f"a message that is not a C-STORE data set exceeds {limit_mib} MiB")
        if sink := self.get_current_dataset_file():
            self._copy_fragments(cast(DatasetSink, sink))

    def _create_sink(self) -> DatasetSink:
        self._sinks = [sink for sink in self._sinks if not sink.is_closed]
        sink = DatasetSink(self._create_partial_file(), needs_digest=self.needs_digests)
        if len(self._sinks) < _MAX_OPEN_SINKS:
            self._sinks.append(sink)
        else:  # an exception here would break the state machine, so the next read raises it
            self._has_too_many_sinks = True
            sink.close()
        return sink

    def _copy_fragments(self, sink: DatasetSink) -> None:
        """Write consecutive PDUs to `sink` while each holds exactly one non-final fragment of the data set.

        Any other PDU is left to pynetdicom. A film may have a thousand PDUs, and one iteration of the state machine
        costs several times as much as the copy.
        """
        buffer, chunk = self.buffer, bytearray()
        while read_at_least(self.connection, buffer, PDU_HEADER.size):
            pdu_type, length = PDU_HEADER.unpack_from(buffer)
            end = PDU_HEADER.size + length
            if pdu_type != P_DATA_TF or length < _PDV_HEADER.size or not read_at_least(self.connection, buffer, end):
                break
            pdv_length, control_header = _PDV_HEADER.unpack_from(buffer, PDU_HEADER.size)
            if pdv_length != length - _PDV_LENGTH_FIELD_BYTES or control_header != _NON_FINAL_DATASET_FRAGMENT:
                break
            chunk += memoryview(buffer)[PDU_HEADER.size + _PDV_HEADER.size : end]
            del buffer[:end]
            self.restart_idle_timer()
            if len(chunk) >= CHUNK_BYTES:
                sink.write(chunk)
                sink.partial_file.check_abort_limit()
                chunk = bytearray()
        sink.write(chunk)
        sink.partial_file.check_abort_limit()
