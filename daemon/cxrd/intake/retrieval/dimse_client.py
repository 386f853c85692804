"""The Query/Retrieve SCU: C-FIND with C-GET or C-MOVE, in the Study Root information model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import cast

from pydicom import Dataset, uid
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext, build_context, build_role
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StudyRootQueryRetrieveInformationModelFind,
    StudyRootQueryRetrieveInformationModelGet,
    StudyRootQueryRetrieveInformationModelMove,
)

from cxrd.config import Config, DicomArchive
from cxrd.delivery.dicom.association import AssociationRequestor, format_endpoint
from cxrd.delivery.transport import DestinationUnavailableError
from cxrd.implementation import RETRIEVAL_MESSAGE_ID
from cxrd.intake.dicom.dataset_sink import ScpDulAdapter
from cxrd.intake.retrieval.archive import (
    MAX_MATCHES,
    RETURN_KEYWORDS,
    ArchiveClient,
    ArchiveUnavailableError,
    Attributes,
    ConnectionLostError,
    FindResult,
    ObjectReceiver,
    QueryLevel,
    TransferFailedError,
    build_dataset,
)
from cxrd.intake.retrieval.move_listener import receive_store_request, start_move_listener
from cxrd.intake.store_request import SUCCESS
from cxrd.net.pynetdicom_patches import DulAdapter, assume_scp_role, patch_dataset_files, use_command_set_codec
from cxrd.net.tls import create_client_context
from cxrd_models.dicom.attributes import get_string
from cxrd_models.errors import SetupError
from cxrd_models.films import list_transfer_syntaxes
from cxrd_models.films.header_filter import SOP_CLASSES
from cxrd_models.report_text.sr_parser import SR_CLASSES

_FIND_MODEL = StudyRootQueryRetrieveInformationModelFind
_MODEL_BY_METHOD = {
    "c-get": StudyRootQueryRetrieveInformationModelGet,
    "c-move": StudyRootQueryRetrieveInformationModelMove,
}
_UNCOMPRESSED_SYNTAXES: list[str | uid.UID] = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
# A C-GET fails for a class that was not proposed, so these include what shares a series or a study with a film.
_IMAGE_CLASSES = (*SOP_CLASSES, uid.DigitalXRayImageStorageForProcessing)
_DOCUMENT_CLASSES = (
    *SR_CLASSES,
    uid.KeyObjectSelectionDocumentStorage,
    uid.Comprehensive3DSRStorage,
    uid.ChestCADSRStorage,
    uid.XRayRadiationDoseSRStorage,
    uid.EnhancedXRayRadiationDoseSRStorage,
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.EncapsulatedPDFStorage,
)
_MAX_PDU_BYTES = 1 << 20
# PS3.4 C.4.1.1.4, C.4.2.1.5 and C.4.3.1.4
_PENDING_STATUSES = (0xFF00, 0xFF01)
_MOVE_DESTINATION_UNKNOWN = 0xA801
_SUB_OPERATION_WARNING = 0xB000

_Responses = Iterator[tuple[Dataset, Dataset | None]]


class _GetDulAdapter(ScpDulAdapter):
    needs_digests = False

    def should_pause_reading(self) -> bool:
        """Never pause: nothing is sent after a pending response, so reading would resume only at the next poll."""
        return False


class DimseClient(ArchiveClient):
    """Keeps one association open. Without a `receiver`, it can only query."""

    def __init__(self, config: Config, archive: DicomArchive, receiver: ObjectReceiver | None = None) -> None:
        self._config = config
        self._archive = archive
        self._receiver = receiver
        self._endpoint = format_endpoint(archive)
        self._move_ae_title = (archive.listener or config.listener).ae_title
        self._tls_context = create_client_context(archive, "archive")
        self._association: Association | None = None
        self._is_request_pending = False
        self._association_stack = ExitStack()
        self._listener_stack = ExitStack()

    def connect(self) -> None:
        association = self._get_association()
        if self._receiver and self._archive.method == "c-move":
            listener = start_move_listener(self._config, self._archive, association.acceptor.address, self._receiver)
            self._listener_stack.callback(listener.close)

    def find_matches(self, level: QueryLevel, keys: Attributes) -> FindResult:
        keywords = RETURN_KEYWORDS[level]
        query = _build_identifier(level, {**dict.fromkeys(keywords, ""), **keys})
        matches: list[Attributes] = []
        for response, identifier in self._send_request(lambda peer: peer.send_c_find(query, _FIND_MODEL)):
            if response.Status not in _PENDING_STATUSES:
                return FindResult(matches, None if response.Status == SUCCESS else f"status {response.Status:04X}")
            if identifier is None or len(matches) == MAX_MATCHES:
                break
            matches.append({keyword: get_string(identifier, keyword) for keyword in keywords})
        self._end_association()
        return FindResult(matches, f"an undecodable match, or more than {MAX_MATCHES:,}")

    def retrieve_objects(self, study_uid: str, series_uid: str | None) -> None:
        keys = {"StudyInstanceUID": study_uid} | ({"SeriesInstanceUID": series_uid} if series_uid else {})
        identifier = _build_identifier("SERIES" if series_uid else "STUDY", keys)
        model, receiver = _MODEL_BY_METHOD[self._archive.method], cast(ObjectReceiver, self._receiver)
        is_move, previous_count = self._archive.method == "c-move", receiver.received_count

        def send_request(association: Association) -> _Responses:
            if is_move:
                return association.send_c_move(identifier, self._move_ae_title, model, RETRIEVAL_MESSAGE_ID)
            return association.send_c_get(identifier, model)

        for response, _ in self._send_request(send_request):
            if response.Status not in _PENDING_STATUSES:
                if is_move and receiver.received_count == previous_count:
                    self._check_move_destination(response)
                self._check_final_response(response)

    def close(self) -> None:
        self._end_association()
        self._listener_stack.close()

    def _check_move_destination(self, response: Dataset) -> None:
        """Raise SetupError if the final `response` to a C-MOVE that brought nothing shows a wrong registration."""
        hint = f"register {self._move_ae_title} there with this machine's address and the listener's `port`"
        if response.Status == _MOVE_DESTINATION_UNKNOWN:
            raise SetupError(f"{self._endpoint} does not know the C-MOVE destination; {hint}")
        if response.get("NumberOfCompletedSuboperations"):
            raise SetupError(f"{self._endpoint} sent a study to another address than this command's; {hint}")

    def _check_final_response(self, response: Dataset) -> None:
        failed_count = response.get("NumberOfFailedSuboperations")
        has_only_warnings = response.Status == _SUB_OPERATION_WARNING and failed_count == 0
        if failed_count or not (response.Status == SUCCESS or has_only_warnings):
            reason = (
                f"the archive answered {self._archive.method.upper()} with status {response.Status:04X}; see its log"
            )
            if self._archive.method == "c-move":
                reason += f", and check its address for {self._move_ae_title}"
            raise TransferFailedError(reason)

    def _send_request(self, send_request: Callable[[Association], _Responses]) -> _Responses:
        """Yield each response and its identifier, up to the final one. Raises ConnectionLostError."""
        association = self._get_association()
        self._is_request_pending = True
        with suppress(RuntimeError):  # the peer has ended the association
            for response, identifier in send_request(association):
                if "Status" not in response:
                    break
                self._is_request_pending = response.Status in _PENDING_STATUSES
                yield response, identifier
        if self._is_request_pending:
            self._end_association()
            raise ConnectionLostError(
                f"{self._endpoint} ended the association, or was silent for timeout_s={self._archive.timeout_s:g}; "
                f"check its log, and that {self._config.listener.ae_title} may query and retrieve"
            )

    def _get_association(self) -> Association:
        if self._association and (self._association.acse.is_aborted() or self._association.acse.is_release_requested()):
            self._is_request_pending = True  # abort it, since a release would get no response
            self._end_association()
        if self._association is None:
            try:
                self._association = self._request_association()
                self._check_accepted_classes(self._association)
            except (DestinationUnavailableError, ArchiveUnavailableError) as error:
                self._end_association()
                raise ArchiveUnavailableError(str(error)) from None
        return self._association

    def _request_association(self) -> Association:
        method, receiver = self._archive.method, self._receiver
        contexts = [build_context(model, _UNCOMPRESSED_SYNTAXES) for model in (_FIND_MODEL, _MODEL_BY_METHOD[method])]
        roles = []
        if method == "c-get":
            contexts += _build_storage_contexts()
            roles = [build_role(sop_class, scp_role=True) for sop_class in (*_IMAGE_CLASSES, *_DOCUMENT_CLASSES)]

        def create_adapter(association: Association) -> DulAdapter:
            if receiver is None:
                return DulAdapter(association)
            patch_dataset_files()
            association.bind(evt.EVT_C_STORE, receive_store_request, [receiver])
            return _GetDulAdapter(association, bytearray(), receiver.create_partial_file)

        requestor = AssociationRequestor(
            self._config.listener.ae_title, self._archive, self._tls_context, create_adapter
        )
        self._association_stack.enter_context(closing(requestor))
        association = requestor.request_association(contexts, max_pdu=_MAX_PDU_BYTES, ext_neg=roles)
        assume_scp_role(association)
        use_command_set_codec(association)
        return association

    def _check_accepted_classes(self, association: Association) -> None:
        accepted_classes = {context.abstract_syntax for context in association.accepted_contexts}
        method = self._archive.method
        if _FIND_MODEL not in accepted_classes:
            hint = f"allow {self._config.listener.ae_title} to query there"
            raise ArchiveUnavailableError(f"{self._endpoint} does not accept {_FIND_MODEL.name}; {hint}")
        if _MODEL_BY_METHOD[method] not in accepted_classes or (
            method == "c-get" and accepted_classes.isdisjoint(SOP_CLASSES)
        ):
            other_method = "c-move" if method == "c-get" else "c-get"
            hint = f'allow it there, or set method = "{other_method}"'
            raise ArchiveUnavailableError(f"{self._endpoint} does not offer {method.upper()} of radiographs; {hint}")

    def _end_association(self) -> None:
        association, self._association = self._association, None
        with self._association_stack:
            if association and self._is_request_pending:
                association.abort()
            elif association:
                association.release()
        self._is_request_pending = False


def _build_storage_contexts() -> list[PresentationContext]:
    """Return one context for each class and transfer syntax, so that the archive can send an object as it is stored."""
    return [
        *(build_context(sop_class, syntax) for sop_class in _IMAGE_CLASSES for syntax in list_transfer_syntaxes()),
        *(build_context(sop_class, syntax) for sop_class in _DOCUMENT_CLASSES for syntax in _UNCOMPRESSED_SYNTAXES),
    ]


def _build_identifier(level: QueryLevel, keys: Attributes) -> Dataset:
    character_set = {} if all(map(str.isascii, keys.values())) else {"SpecificCharacterSet": "ISO_IR 192"}
    return build_dataset({**character_set, "QueryRetrieveLevel": level, **keys})
