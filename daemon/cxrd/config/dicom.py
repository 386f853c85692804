"""The [listener] table, and destinations of kind `dicom`."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import AliasChoices, Field, IPvAnyNetwork, model_validator

from cxrd.config.base import (
    AeTitle,
    ConfigModel,
    DicomReportDestination,
    ListenerBase,
    RemoteEndpoint,
    Seconds,
    TlsConfig,
    is_in_network,
)


class AllowedSender(ConfigModel):
    """An entry of [[listener.senders]]. A peer must match every key that is set."""

    ae_title: AeTitle | None = None
    network: IPvAnyNetwork | None = Field(default=None, validation_alias=AliasChoices("network", "address"))
    certificate_name: str | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _validate_not_empty(self) -> Self:
        if self.ae_title is None and self.network is None and self.certificate_name is None:
            raise ValueError("a sender needs an ae_title, an address, a network or a certificate_name")
        return self

    def contains_address(self, address: str) -> bool:
        return self.network is None or is_in_network(address, self.network)

    def is_match(self, address: str, ae_title: str, certificate_names: Collection[str]) -> bool:
        """Return whether a peer matches this entry. `certificate_names` must be in lower case."""
        return (
            self.contains_address(address)
            and self.ae_title in (None, ae_title)
            and (self.certificate_name is None or self.certificate_name.lower() in certificate_names)
        )


class ListenerConfig(ListenerBase):
    ae_title: AeTitle = "CXRD"
    port: int = Field(default=11112, ge=0, le=65535)
    senders: tuple[AllowedSender, ...] = ()
    max_associations: int = Field(default=32, ge=1, le=200)
    max_pdu_bytes: int = Field(default=1 << 20, ge=4096, le=1 << 24)
    request_timeout_s: Seconds = 30
    idle_timeout_s: Seconds = 120
    tls: TlsConfig | None = None

    @model_validator(mode="after")
    def _validate_allowlist(self) -> Self:
        if not self.senders and not self.is_loopback:
            raise ValueError(f"{self.host} is not a loopback address, so list who may send in [[listener.senders]]")
        if self.tls is None and any(sender.certificate_name for sender in self.senders):
            raise ValueError("a sender's certificate_name needs [listener.tls]")
        return self

    def is_address_allowed(self, address: str) -> bool:
        """Return whether any sender at `address` is allowed."""
        return not self.senders or any(sender.contains_address(address) for sender in self.senders)

    def is_sender_allowed(self, address: str, ae_title: str, certificate_names: Collection[str] = ()) -> bool:
        return not self.senders or any(sender.is_match(address, ae_title, certificate_names) for sender in self.senders)


class DicomEndpoint(RemoteEndpoint):
    """An application entity that cxrd requests associations with."""

    ae_title: AeTitle


class DicomDestination(DicomReportDestination, DicomEndpoint):
    kind: Literal["dicom"] = "dicom"

    @property
    def address(self) -> str:
        return f"{self.ae_title}@{self.host}:{self.port}"
