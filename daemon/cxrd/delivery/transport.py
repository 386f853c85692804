"""The interface that each kind of destination implements, and its result and error types."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Generic, TypeVar

from cxrd.config import Config, DestinationBase
from cxrd.storage.database.studies import StoredReport
from cxrd.system.checks import CheckResult
from cxrd.system.logs import format_error
from cxrd_models.errors import CxrdError

_DestinationT = TypeVar("_DestinationT", bound=DestinationBase)


class DestinationUnavailableError(CxrdError):
    """The destination cannot accept any report now. The dispatcher retries, and counts no attempt against a report."""


class DeliveryAction(Enum):
    """What the dispatcher does with a report after an attempt to send it."""

    ACCEPT = auto()  # record it as delivered
    RETRY = auto()  # a transient error: retry without limit
    RETRY_LIMITED = auto()  # an ambiguous error: retry, and dead-letter it after several such results
    DEAD_LETTER = auto()  # a permanent error: hold it until `cxrd retry` or a restart


@dataclass(frozen=True)
class DeliveryResult:
    """The result of one attempt. `detail` is logged, so it must not quote the destination's text: patient data."""

    action: DeliveryAction
    detail: str


class Transport(ABC, Generic[_DestinationT]):
    """Sends reports to one destination. The constructor opens no connection, and raises SetupError for bad settings."""

    def __init__(self, destination: _DestinationT, own_ae_title: str) -> None:
        self._destination = destination
        self._own_ae_title = own_ae_title

    def load_state(self, state_directory: Path) -> None:
        """Load what the transport keeps between starts. The dispatcher's thread calls this before `send_reports`."""

    @abstractmethod
    def send_reports(self, reports: Sequence[StoredReport]) -> Generator[DeliveryResult, None, None]:
        """Yield one result for each report, sending a report only when its result is requested.

        The dispatcher may close the generator early, which must release the connection. A report may be sent more than
        once, with the same bytes. Raises DestinationUnavailableError.
        """

    @abstractmethod
    def check_connection(self, config: Config) -> Iterator[CheckResult]:
        """Test the destination for `cxrd doctor`, without sending a report. A CxrdError is shown as a failed check."""

    def check_availability(self, config: Config) -> Iterator[CheckResult]:
        """Test an idle destination every few minutes. Override it if `check_connection` could disturb a consumer."""
        return self.check_connection(config)


def describe_connection_error(error: OSError | UnicodeError, timeout_s: float) -> str:
    """Return the cause of a failed TCP connection, and the fix."""
    if isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN:
        return "no name server responds; check this machine's DNS, or set `host` to an IP address"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "unknown host; correct `host`, or set it to an IP address"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused; check that it is running, and `host` and `port`"
    if isinstance(error, TimeoutError):
        return f"the connection timed out after {timeout_s:g} s; check `host` and any firewall"
    return f"{format_error(error)}; check `host`, this machine's network and any firewall"
