"""The DICOMweb client: QIDO-RS and WADO-RS. It follows no redirect, and uses no proxy."""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast
from urllib.parse import unquote

import requests
from dicomweb_client import DICOMwebClient
from pydicom.tag import Tag
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from requests.adapters import HTTPAdapter

from cxrd.config import DicomWebArchive
from cxrd.delivery.http_client import describe_http_error, read_authorization_header
from cxrd.intake.retrieval.archive import (
    MAX_MATCHES,
    PROBE_KEYS,
    RETURN_KEYWORDS,
    ArchiveClient,
    ArchiveUnavailableError,
    Attributes,
    ConnectionLostError,
    FindResult,
    ObjectReceiver,
    QueryLevel,
    TransferFailedError,
)
from cxrd.net.pdu import CHUNK_BYTES
from cxrd.net.tls import create_client_context
from cxrd.storage.spool import PartialFile

_PAGE_SIZE = 200  # some services reject a larger `limit`
_DICOM_MEDIA_TYPE = 'multipart/related; type="application/dicom"'
_NOT_ACCEPTABLE = 406
_URL_HINT = "`url` must be the root of a DICOMweb service that supports QIDO-RS with JSON responses"
_CREDENTIALS_HINT = "check the credentials, and that they are authorised to search and retrieve"
# HTTP statuses that concern the service, and not one request
_HINT_BY_STATUSES = {
    range(300, 400): "cxrd follows no redirect, so set `url` to the final URL",
    (401, 407): _CREDENTIALS_HINT,
    (408, 429, 502, 503, 504): "it is overloaded or down; try later, or with a lower --rate",
}


class _TlsAdapter(HTTPAdapter):
    """Uses `context` as it is. By default, requests would add public certificate authorities to it."""

    def __init__(self, context: ssl.SSLContext | None) -> None:
        self._context = context
        super().__init__()

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, ssl_context=self._context, **options)

    def cert_verify(self, *arguments: Any, **options: Any) -> None:
        pass


class DicomWebClient(ArchiveClient):
    """Without a `receiver`, it can only query."""

    def __init__(self, archive: DicomWebArchive, receiver: ObjectReceiver | None = None) -> None:
        self._archive = archive
        self._receiver = receiver
        self._max_page_size = 0
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.auth = self._prepare_request
        self._session.mount("https://", _TlsAdapter(create_client_context(archive, "archive")))
        self._client = DICOMwebClient(
            archive.url, self._session, callback=self._check_status, permissive_uid=True, timeout=archive.timeout_s
        )
        self._client.set_http_retry_params(retry=False)

    def connect(self) -> None:
        try:
            self._search_page("STUDY", PROBE_KEYS, 0)
        except requests.HTTPError as error:
            status = _get_status(error)
            hint = _CREDENTIALS_HINT if status == 403 else _URL_HINT
            raise ArchiveUnavailableError(f"{self._archive.url} answered a search with HTTP {status}; {hint}") from None

    def find_matches(self, level: QueryLevel, keys: Attributes) -> FindResult:
        """Request pages until one is short or has nothing new. A service may lower `limit`, or ignore `offset`."""
        matches: dict[tuple[str, ...], Attributes] = {}
        offset = 0
        while offset < MAX_MATCHES:
            try:
                page = self._search_page(level, keys, offset)
            except requests.HTTPError as error:
                return FindResult(list(matches.values()), f"HTTP {_get_status(error)}")
            previous_count = len(matches)
            matches |= {tuple(match.values()): match for match in page}
            offset += len(page)
            self._max_page_size = max(self._max_page_size, len(page))
            if len(matches) == previous_count:
                return FindResult(list(matches.values()))
            if len(page) < self._max_page_size:
                # A match on two pages means that the order changed between them, so another may be on neither.
                has_overlap = previous_count > 0 and len(matches) < offset
                return FindResult(list(matches.values()), "overlapping pages" if has_overlap else None)
        return FindResult(list(matches.values()), f"more than {MAX_MATCHES:,} matches")

    def retrieve_objects(self, study_uid: str, series_uid: str | None) -> None:
        """Stream the response to disk. dicomweb-client would parse each object in memory, with no size limit."""
        url = f"{self._archive.url}/studies/{study_uid}" + (f"/series/{series_uid}" if series_uid else "")
        with self._translate_errors():
            for media_type in (f"{_DICOM_MEDIA_TYPE}; transfer-syntax=*", _DICOM_MEDIA_TYPE):
                headers = {"Accept": media_type, "Accept-Encoding": "identity"}
                with self._session.get(url, headers=headers, stream=True, timeout=self._archive.timeout_s) as response:
                    if response.ok:
                        _MultipartReader(cast(ObjectReceiver, self._receiver)).read_response(response)
                if response.status_code != _NOT_ACCEPTABLE:
                    break
        if response.status_code != 200:  # 206 means that some objects are missing
            raise TransferFailedError(f"the archive answered WADO-RS with HTTP {response.status_code}; see its log")

    def close(self) -> None:
        self._session.close()

    def _search_page(self, level: QueryLevel, keys: Attributes, offset: int) -> list[Attributes]:
        """Raises requests.HTTPError if the service refuses the query."""
        filters, keywords = dict(keys), RETURN_KEYWORDS[level]
        search = self._client.search_for_studies
        if level == "SERIES":
            search = partial(self._client.search_for_series, filters.pop("StudyInstanceUID"))
        try:
            with self._translate_errors():
                page = search(limit=_PAGE_SIZE, offset=offset, fields=keywords, search_filters=filters)
            return [{keyword: _get_json_value(match, keyword) for keyword in keywords} for match in page]
        except (ValueError, TypeError, AttributeError):
            raise ArchiveUnavailableError(f"{self._archive.url} did not answer in DICOM JSON; {_URL_HINT}") from None

    def _prepare_request(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        # Orthanc 1.10 would match the escaped text. RFC 3986 allows these characters in a query.
        path, separator, query = (request.url or "").partition("?")
        request.url = path + separator + re.sub("%2A|%2F|%3A", lambda match: unquote(match[0]), query)
        request.headers.pop("Host", None)  # dicomweb-client sets one without the port
        request.headers.update(read_authorization_header(self._archive))
        return request

    def _check_status(self, response: requests.Response, **_: object) -> None:
        """Run for each response, before requests would follow a redirect."""
        for statuses, hint in _HINT_BY_STATUSES.items():
            if response.status_code in statuses:
                response.close()
                raise ArchiveUnavailableError(f"{self._archive.url} answered HTTP {response.status_code}; {hint}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Replace the connection errors of requests, whose messages quote a URL with UIDs or an accession number."""
        try:
            yield
        except (requests.exceptions.ChunkedEncodingError, requests.exceptions.ContentDecodingError):
            raise ConnectionLostError(f"{self._archive.url} ended a response early; see its log") from None
        except (requests.ConnectionError, requests.Timeout) as error:
            cause: BaseException = error
            while earlier_error := cause.__cause__ or cause.__context__:
                cause = earlier_error
            is_connected = isinstance(cause, TimeoutError | ConnectionResetError) and not isinstance(
                error, requests.ConnectTimeout
            )
            error_type = ConnectionLostError if is_connected else ArchiveUnavailableError
            raise error_type(describe_http_error(self._archive, cause)) from None


class _MultipartReader:
    """Passes each part of one WADO-RS response to `receiver`, when the boundary after it has arrived."""

    def __init__(self, receiver: ObjectReceiver) -> None:
        self._receiver = receiver
        self._partial_file: PartialFile | None = None
        self._is_complete = False

    def read_response(self, response: requests.Response) -> None:
        """Raises TransferFailedError if the body is malformed or truncated."""
        _, parameters = parse_options_header(response.headers.get("Content-Type"))
        if not parameters.get(b"boundary"):
            raise TransferFailedError("the archive's WADO-RS response is not multipart")
        try:
            parser = MultipartParser(
                parameters[b"boundary"],
                {
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._write_part_data,
                    "on_part_end": self._finish_part,
                    "on_end": self._mark_complete,
                },
            )
            for chunk in response.iter_content(CHUNK_BYTES):
                parser.write(chunk)
        except FormParserError:
            raise TransferFailedError("the archive's WADO-RS response is malformed") from None
        finally:
            if self._partial_file:
                self._partial_file.close()
        if not self._is_complete:
            raise ConnectionLostError("the archive's WADO-RS response ends early; see its log")

    def _begin_part(self) -> None:
        self._partial_file = self._receiver.create_partial_file()

    def _write_part_data(self, data: bytes, start: int, end: int) -> None:
        partial_file = cast(PartialFile, self._partial_file)
        partial_file.write(data[start:end])
        try:
            partial_file.check_abort_limit()
        except OSError as error:
            raise TransferFailedError(f"the transfer was {error.strerror}") from None

    def _finish_part(self) -> None:
        partial_file = cast(PartialFile, self._partial_file)
        self._receiver.receive_object(partial_file)
        partial_file.close()

    def _mark_complete(self) -> None:
        self._is_complete = True


def _get_status(error: requests.HTTPError) -> int:
    return cast(requests.Response, error.response).status_code


def _get_json_value(match: dict[str, Any], keyword: str) -> str:
    values = match.get(f"{Tag(keyword):08X}", {}).get("Value") or []
    return "\\".join("" if value is None else str(value).strip(" \0") for value in values)
