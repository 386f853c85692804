"""Selects the model that validates a [[destinations]] table, by its `kind`.

The module `cxrd.delivery.kinds.<kind>` defines a kind, and gives its model as `CONFIG_MODEL`. It is imported only when
a table names a kind that is not built in, so loading a configuration normally imports no transport.
"""

import pkgutil
from importlib import import_module
from typing import Annotated, cast

from pydantic import BeforeValidator, SerializeAsAny, ValidationInfo

from cxrd.config.base import DestinationBase
from cxrd.config.dicom import DicomDestination
from cxrd.config.dicomweb import DicomWebDestination
from cxrd.config.directories import DirectoryDestination
from cxrd.config.hl7 import Hl7Destination

KINDS_PACKAGE = "cxrd.delivery.kinds"

_DEFAULT_KIND = "dicom"
_BUILT_IN_MODELS: dict[str, type[DestinationBase]] = {
    "dicom": DicomDestination,
    "dicomweb": DicomWebDestination,
    "folder": DirectoryDestination,
    "hl7": Hl7Destination,
}


def list_kinds() -> list[str]:
    """Return the valid values of `kind`, sorted."""
    modules = pkgutil.iter_modules(import_module(KINDS_PACKAGE).__path__)
    return sorted({*_BUILT_IN_MODELS, *(module.name for module in modules if not module.name.startswith("_"))})


def get_config_model(kind: str) -> type[DestinationBase]:
    """Return the model for destinations of `kind`. Raises ValueError if there is no such kind."""
    if kind in _BUILT_IN_MODELS:
        return _BUILT_IN_MODELS[kind]
    kinds = list_kinds()
    if kind not in kinds:
        raise ValueError(f"`kind` must be {', '.join(kinds[:-1])} or {kinds[-1]}, not {kind!r}")
    return cast(type[DestinationBase], import_module(f"{KINDS_PACKAGE}.{kind}").CONFIG_MODEL)


def _validate_destination(table: object, info: ValidationInfo) -> object:
    if not isinstance(table, dict):
        return table  # pydantic accepts a model instance, and reports any other type
    model = get_config_model(str(table.get("kind", _DEFAULT_KIND)))
    return model.model_validate(table, context=info.context)


Destination = Annotated[SerializeAsAny[DestinationBase], BeforeValidator(_validate_destination)]
