"""Lookup of a destination's transport in `cxrd.delivery.kinds`."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from cxrd.config import Config, DestinationBase
from cxrd.config.destinations import KINDS_PACKAGE
from cxrd.delivery.transport import Transport
from cxrd.system.checks import CheckResult


def create_transport(destination: DestinationBase, own_ae_title: str) -> Transport[Any]:
    """Import the module for `destination.kind` and create its transport. Raises SetupError for unusable settings."""
    transport_class: type[Transport[Any]] = import_module(f"{KINDS_PACKAGE}.{destination.kind}").TRANSPORT_CLASS
    return transport_class(destination, own_ae_title)


def check_destination(destination: DestinationBase, config: Config) -> Iterator[CheckResult]:
    """Run the connection check of `destination` for `cxrd doctor`. Iterating may raise CxrdError."""
    yield from create_transport(destination, config.listener.ae_title).check_connection(config)
