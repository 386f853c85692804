"""`kind = "dicom"`: delivery by C-STORE."""

from collections.abc import Generator, Iterator, Sequence

from cxrd.config import Config, DicomDestination
from cxrd.delivery.dicom.association import format_endpoint
from cxrd.delivery.dicom.storage_scu import store_reports
from cxrd.delivery.dicom.verification_scu import EchoResult, send_echo
from cxrd.delivery.transport import DeliveryResult, Transport
from cxrd.net.certificates import RENEWAL_DAYS
from cxrd.net.tls import create_client_context
from cxrd.reports import ReportKind
from cxrd.storage.database.studies import StoredReport
from cxrd.system.checks import CheckResult, CheckStatus


class StorageTransport(Transport[DicomDestination]):
    def __init__(self, destination: DicomDestination, own_ae_title: str) -> None:
        super().__init__(destination, own_ae_title)
        self._tls_context = create_client_context(destination)

    def send_reports(self, reports: Sequence[StoredReport]) -> Generator[DeliveryResult, None, None]:
        return store_reports(self._own_ae_title, self._destination, self._tls_context, reports)

    def check_connection(self, config: Config) -> Iterator[CheckResult]:
        """Send a C-ECHO, and check that the peer accepts the SOP class of each configured report kind."""
        kinds = [kind for kind in ReportKind if kind in self._destination.reports]
        sop_classes = [kind.sop_class_uid for kind in kinds]
        echo = send_echo(self._own_ae_title, self._destination, self._tls_context, sop_classes)
        yield self._check_echo_status(echo)

        if accepted_names := [uid.name for uid in sop_classes if uid in echo.accepted_sop_classes]:
            yield CheckResult(CheckStatus.OK, f"it accepts {' and '.join(accepted_names)}")
        for kind, uid in zip(kinds, sop_classes, strict=True):
            if uid not in echo.accepted_sop_classes:
                detail = f"it does not accept {uid.name}; allow {uid} there, or leave {kind} out of `reports`"
                yield CheckResult(CheckStatus.FAILED, detail)

        days_remaining = echo.certificate_days_remaining
        if days_remaining is not None and days_remaining < RENEWAL_DAYS:
            detail = f"its own certificate expires in {days_remaining:.0f} days; have it renewed there"
            yield CheckResult(CheckStatus.WARNING, detail)

    def _check_echo_status(self, echo: EchoResult) -> CheckResult:
        endpoint = format_endpoint(self._destination)
        if echo.status == 0:
            return CheckResult(CheckStatus.OK, f"{endpoint} answers C-ECHO")
        if not echo.supports_verification:
            detail = f"{endpoint} does not offer C-ECHO, which reports do not need; allow Verification there"
            return CheckResult(CheckStatus.WARNING, detail)
        cause = "gave no answer to C-ECHO" if echo.status is None else f"answered C-ECHO with {echo.status:04X}"
        detail = f"{endpoint} {cause}; check its log, and that {self._own_ae_title} is registered there"
        return CheckResult(CheckStatus.FAILED, detail)


CONFIG_MODEL = DicomDestination
TRANSPORT_CLASS = StorageTransport
