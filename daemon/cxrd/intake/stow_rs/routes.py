"""The STOW-RS origin server: the Store transaction of PS3.18 10.5."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from python_multipart.multipart import parse_options_header

from cxrd.intake.ingest import SpoolingIngestor
from cxrd.intake.store_request import CANNOT_UNDERSTAND
from cxrd.intake.stow_rs.multipart import MultipartReceiver, PartResult
from cxrd.intake.stow_rs.response import JSON_MEDIA_TYPE, XML_MEDIA_TYPE, build_response
from cxrd.storage.database.audit_log import Actor, Sender

_log = logging.getLogger(__name__)

_PATH_PREFIX = "/dicomweb"
_REQUEST_MEDIA_TYPE = 'multipart/related; type="application/dicom"'
_MAX_BOUNDARY_LENGTH = 200  # RFC 2046 allows 70, but Orthanc writes 73.
_STATUS_DESCRIPTIONS = {
    200: "All instances are stored",
    202: "Some instances are stored",
    409: "No instance was accepted",
    503: "The disk or the queue is full",
}
_ROUTE_OPTIONS: dict[str, Any] = {
    "response_class": Response,
    "responses": {
        status_code: {"description": description, "content": {JSON_MEDIA_TYPE: {}, XML_MEDIA_TYPE: {}}}
        for status_code, description in _STATUS_DESCRIPTIONS.items()
    },
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {_REQUEST_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}},
        }
    },
}


def is_stow_rs_path(path: str) -> bool:
    return path.startswith(f"{_PATH_PREFIX}/")


def create_router(ingestor: SpoolingIngestor, get_actor: Callable[[Request], Awaitable[Actor]]) -> APIRouter:
    """Create the STOW-RS routes. `get_actor` returns a request's authenticated user, for the audit trail."""
    router = APIRouter(prefix=_PATH_PREFIX)

    @router.post("/studies", operation_id="store_instances_dicomweb_studies_post", **_ROUTE_OPTIONS)
    async def store_instances(request: Request, actor: Annotated[Actor, Depends(get_actor)]) -> Response:
        """Store images and SRs, as C-STORE does."""
        return await _handle_store_request(request, ingestor, actor, study_instance_uid=None)

    @router.post(
        "/studies/{study}", operation_id="store_instances_of_a_study_dicomweb_studies__study__post", **_ROUTE_OPTIONS
    )
    async def store_study_instances(
        request: Request, actor: Annotated[Actor, Depends(get_actor)], study: str
    ) -> Response:
        """Store images and SRs, and reject any whose Study Instance UID is not `study`."""
        return await _handle_store_request(request, ingestor, actor, study_instance_uid=study)

    return router


async def _handle_store_request(
    request: Request, ingestor: SpoolingIngestor, actor: Actor, study_instance_uid: str | None
) -> Response:
    boundary = _parse_boundary(request.headers.get("content-type"))
    sender = Sender(actor.name, actor.address, high_priority=True)
    with closing(MultipartReceiver(ingestor, sender, boundary, study_instance_uid)) as receiver:
        async for chunk in request.stream():
            if not await run_in_threadpool(receiver.parse_chunk, chunk):
                break

    results = list(receiver.results)
    if not receiver.is_complete:
        _log.warning("a STOW-RS request from %s is malformed or truncated after %d parts", sender, len(results))
        results.append(PartResult(CANNOT_UNDERSTAND))
    if not receiver.results:
        raise HTTPException(400, "the body has no complete part; check its boundary, and that its lines end in CR LF")
    return await run_in_threadpool(build_response, results, request.headers.get("accept", ""))


def _parse_boundary(content_type: str | None) -> bytes:
    """Return the multipart boundary of `content_type`. Raise HTTPException if STOW-RS cannot accept that type."""
    media_type, parameters = parse_options_header(content_type)
    part_type = parameters.get(b"type", b"application/dicom").lower()
    if media_type != b"multipart/related" or part_type != b"application/dicom":
        raise HTTPException(415, f"the Content-Type must be {_REQUEST_MEDIA_TYPE}, with one DICOM file in each part")
    boundary = parameters.get(b"boundary", b"")
    if not 0 < len(boundary) <= _MAX_BOUNDARY_LENGTH:
        raise HTTPException(400, f"the Content-Type needs a `boundary` of 1 to {_MAX_BOUNDARY_LENGTH} characters")
    return boundary
