"""Checks a destination of any kind. What is specific to a kind comes from the delivery registry."""

from collections.abc import Iterator
from typing import Protocol, runtime_checkable

from cxrd.config import Config, Destination
from cxrd.delivery import registry
from cxrd.doctor.certificates import check_client_certificates
from cxrd.net.certificates import TlsFiles
from cxrd.system.checks import CheckResult, CheckStatus
from cxrd_models.errors import CxrdError


@runtime_checkable
class NetworkDestination(Protocol):
    """A destination that cxrd connects to, and whose own check is limited by its `timeout_s`."""

    @property
    def host(self) -> str: ...

    @property
    def tls(self) -> TlsFiles | None: ...

    @property
    def timeout_s(self) -> float: ...


def check_destination(config: Config, destination: Destination) -> Iterator[CheckResult]:
    """Check `destination`. In shadow mode nothing is sent to it, so its failures are reported as warnings."""
    for result in _check_certificates_and_transport(config, destination):
        if config.shadow and result.status is CheckStatus.FAILED:
            yield CheckResult(CheckStatus.WARNING, result.detail)
        else:
            yield result


def _check_certificates_and_transport(config: Config, destination: Destination) -> Iterator[CheckResult]:
    if isinstance(destination, NetworkDestination):
        are_files_valid = yield from check_client_certificates(destination.tls, destination.host, "[destinations.tls]")
        if not are_files_valid:
            return
    try:
        yield from registry.check_destination(destination, config)
    except CxrdError as error:
        yield CheckResult(CheckStatus.FAILED, str(error))
