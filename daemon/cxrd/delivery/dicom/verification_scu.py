"""The Verification SCU. It also negotiates storage classes, to learn which the peer accepts, but stores nothing."""

import ssl
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from pynetdicom.association import Association
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from cxrd.config import DicomDestination
from cxrd.delivery.dicom.association import open_association
from cxrd.net.certificates import get_days_until_expiry
from cxrd.net.pynetdicom_patches import get_connection


@dataclass(frozen=True)
class EchoResult:
    """`status` is None if the peer does not support Verification or did not respond."""

    accepted_sop_classes: frozenset[str]
    supports_verification: bool
    status: int | None
    certificate_days_remaining: float | None


def send_echo(
    calling_ae_title: str,
    destination: DicomDestination,
    tls_context: ssl.SSLContext | None,
    sop_classes: Collection[str] = (),
) -> EchoResult:
    """Send a C-ECHO on an association that also proposes `sop_classes`. Raises DestinationUnavailableError."""
    status = None
    with open_association(calling_ae_title, destination, tls_context, {Verification, *sop_classes}) as association:
        accepted_sop_classes = frozenset(str(context.abstract_syntax) for context in association.accepted_contexts)
        certificate_days_remaining = _get_certificate_days_remaining(association)
        supports_verification = Verification in accepted_sop_classes
        if supports_verification:
            with suppress(RuntimeError):  # the peer has ended the association
                status = association.send_c_echo().get("Status")
    return EchoResult(accepted_sop_classes, supports_verification, status, certificate_days_remaining)


def _get_certificate_days_remaining(association: Association) -> float | None:
    connection = get_connection(association)
    if isinstance(connection, ssl.SSLSocket):
        with suppress(OSError, ValueError, TypeError):  # the peer has closed the connection
            return get_days_until_expiry(connection.getpeercert())
    return None
