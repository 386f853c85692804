"""Checks the TLS files of a listener, a destination or an archive."""

from collections.abc import Generator, Iterator

from cxrd.config.http import is_loopback
from cxrd.net.certificates import RENEWAL_DAYS, TlsFiles, get_expiry_days_by_path
from cxrd.system.checks import CheckResult, CheckStatus
from cxrd_models.errors import SetupError


def check_certificates(
    tls_files: TlsFiles | None, host: str, table_name: str, *, server: bool
) -> Iterator[CheckResult]:
    """Check that `tls_files` load and are not about to expire, or else that `host` is loopback and needs no TLS.

    `table_name` is the configuration table that the warning tells the operator to add.
    """
    if tls_files is None:
        if not is_loopback(host):
            yield CheckResult(CheckStatus.WARNING, f"its traffic crosses the network unencrypted; add {table_name}")
        return
    try:
        days_by_path = get_expiry_days_by_path(tls_files, server=server)
    except SetupError as error:
        yield CheckResult(CheckStatus.FAILED, str(error))
        return
    for path, remaining_days in days_by_path.items():
        if remaining_days < RENEWAL_DAYS:
            detail = f"{path} expires in {remaining_days:.0f} days; renew it and restart cxrd"
            yield CheckResult(CheckStatus.WARNING, detail)
        elif path == tls_files.certificate:
            detail = f"{path} matches its key and is valid for {remaining_days:.0f} more days"
            yield CheckResult(CheckStatus.OK, detail)


def check_client_certificates(
    tls_files: TlsFiles | None, host: str, table_name: str
) -> Generator[CheckResult, None, bool]:
    """Check the files for connecting to `host`, and return whether a connection test can follow."""
    for result in check_certificates(tls_files, host, table_name, server=False):
        yield result
        if result.status is CheckStatus.FAILED:
            yield CheckResult(CheckStatus.SKIPPED, "the connection test needs valid TLS files")
            return False
    return True
