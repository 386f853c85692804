"""Converts exceptions to responses of the form `{"detail": "cause; fix"}`, which never repeat the client's input."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from cxrd.system.logs import format_error
from cxrd.web.dependencies import NotFoundError
from cxrd.worker.request_queue import QueueFullError
from cxrd_models.errors import BundleError, CxrdError, DeviceError, SetupError

_log = logging.getLogger(__name__)

_INVALID_JSON_DETAIL = "the body must be one JSON object in UTF-8, sent with `Content-Type: application/json`"
# FastAPI's and Starlette's own messages name no fix.
_DETAIL_BY_FRAMEWORK_MESSAGE = {
    "There was an error parsing the body": _INVALID_JSON_DETAIL,
    "Not Found": "this path does not exist; /openapi.json lists the valid paths",
    "Method Not Allowed": "this path does not support the method; see the Allow header",
}


class ErrorResponse(BaseModel):
    """The cause of the error, and how to fix it."""

    detail: str


def build_error_response(error: Exception) -> JSONResponse:
    status_code, detail = _classify_error(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if status_code == 503:
        headers["Retry-After"] = "1"
    return JSONResponse({"detail": detail}, status_code, headers)


def _classify_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status code and the detail for `error`. An unexpected error is logged, and gives 500."""
    match error:
        case HTTPException():
            return error.status_code, _DETAIL_BY_FRAMEWORK_MESSAGE.get(error.detail, error.detail)
        case RequestValidationError():
            unique_messages = dict.fromkeys(map(_format_validation_error, error.errors()))
            return 422, "; ".join(unique_messages)
        case ClientDisconnect():
            return 400, "the request is truncated; send it again"
        case NotFoundError():
            return 404, str(error)
        case QueueFullError() | DeviceError() | BundleError() | SetupError():
            return 503, str(error)
        case CxrdError():
            return 422, str(error)
    _log.error("an HTTP request failed with %s", format_error(error))
    return 500, "internal error; cxrd's log gives its location"


def _format_validation_error(error: Mapping[str, Any]) -> str:
    if error["type"] == "extra_forbidden":  # The field's name is the client's input, so it is not repeated.
        return "the request has an unknown field; /openapi.json lists the valid fields"
    if error["type"] == "json_invalid" or error["loc"] == ("body",):
        return _INVALID_JSON_DETAIL
    field_name = error["loc"][-1]
    return f"{field_name}: {error['msg']}"
