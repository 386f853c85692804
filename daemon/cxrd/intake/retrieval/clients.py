"""Selects the client for an archive's protocol."""

from cxrd.config import Archive, Config, DicomArchive
from cxrd.intake.retrieval.archive import ArchiveClient, ObjectReceiver
from cxrd.intake.retrieval.dimse_client import DimseClient


def create_client(config: Config, archive: Archive, receiver: ObjectReceiver | None = None) -> ArchiveClient:
    """Return a client that has not connected yet. Raises SetupError if a TLS file is unusable."""
    if isinstance(archive, DicomArchive):
        return DimseClient(config, archive, receiver)
    from cxrd.intake.retrieval.web_client import DicomWebClient  # requests is slow to import

    return DicomWebClient(archive, receiver)
