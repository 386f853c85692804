"""The [[archives]] tables, which `cxrd retrieve` queries."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from cxrd.config.base import Seconds
from cxrd.config.dicom import DicomEndpoint, ListenerConfig
from cxrd.config.dicomweb import DicomWebEndpoint

_DEFAULT_TIMEOUT_S = 120  # an old study may have to be recalled from slow storage
_DEFAULT_CONNECTION_COUNT = 2

_ConnectionCount = Annotated[int, Field(ge=1, le=8)]


class DicomArchive(DicomEndpoint):
    """`listener` receives the objects of a C-MOVE. If it is None, the daemon's [listener] settings are used."""

    kind: Literal["dicom"] = "dicom"
    method: Literal["c-get", "c-move"] = "c-get"
    timeout_s: Seconds = _DEFAULT_TIMEOUT_S
    max_connections: _ConnectionCount = _DEFAULT_CONNECTION_COUNT
    listener: ListenerConfig | None = None

    @model_validator(mode="after")
    def _validate_listener(self) -> Self:
        if self.listener and self.method != "c-move":
            raise ValueError('`listener` has no effect without method = "c-move"')
        return self


class DicomWebArchive(DicomWebEndpoint):
    kind: Literal["dicomweb"]
    timeout_s: Seconds = _DEFAULT_TIMEOUT_S
    max_connections: _ConnectionCount = _DEFAULT_CONNECTION_COUNT


def _validate_archive(table: object, info: ValidationInfo) -> object:
    """Select the model by `kind`. A plain union would report each error once for every model."""
    if isinstance(table, DicomArchive | DicomWebArchive):
        return table
    kind = table.get("kind", "dicom") if isinstance(table, dict) else "dicom"
    if kind not in ("dicom", "dicomweb"):
        raise ValueError(f"`kind` must be dicom or dicomweb, not {kind!r}")
    return (DicomArchive if kind == "dicom" else DicomWebArchive).model_validate(table, context=info.context)


Archive = Annotated[DicomArchive | DicomWebArchive, BeforeValidator(_validate_archive)]
