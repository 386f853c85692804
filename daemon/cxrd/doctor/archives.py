"""Checks an archive, without retrieving anything or reading any patient's data."""

from collections.abc import Iterator
from contextlib import closing

from cxrd.config import Archive, Config, DicomArchive
from cxrd.delivery.dicom.association import format_endpoint
from cxrd.doctor.certificates import check_certificates, check_client_certificates
from cxrd.intake.retrieval.archive import PROBE_KEYS
from cxrd.intake.retrieval.clients import create_client
from cxrd.intake.retrieval.move_listener import OWN_LISTENER_HINT
from cxrd.system.checks import CheckResult, CheckStatus


def check_archive(config: Config, archive: Archive) -> Iterator[CheckResult]:
    are_files_valid = yield from check_client_certificates(archive.tls, archive.host, "[archives.tls]")
    if not are_files_valid:
        return
    with closing(create_client(config, archive)) as client:
        client.connect()
        failure = client.find_matches("STUDY", PROBE_KEYS).failure
    endpoint = format_endpoint(archive) if isinstance(archive, DicomArchive) else archive.url
    if failure:
        yield CheckResult(CheckStatus.FAILED, f"{endpoint} ended a query with {failure}; see its log")
    elif isinstance(archive, DicomArchive):
        yield CheckResult(CheckStatus.OK, f"{endpoint} answers C-FIND, and offers {archive.method.upper()}")
        if archive.method == "c-move":
            yield from _check_move_listener(config, archive)
    else:
        yield CheckResult(CheckStatus.OK, f"{endpoint} answers QIDO-RS")


def _check_move_listener(config: Config, archive: DicomArchive) -> Iterator[CheckResult]:
    listener = archive.listener or config.listener
    if tls_files := listener.tls or archive.tls:
        yield from check_certificates(tls_files, listener.host, "[archives.listener.tls]", server=True)
    if not archive.listener:
        detail = f"C-MOVE needs the daemon's port, so it works only while the daemon is stopped; {OWN_LISTENER_HINT}"
        yield CheckResult(CheckStatus.WARNING, detail)
