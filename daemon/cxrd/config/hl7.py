"""The [hl7] table, and destinations of kind `hl7`."""

from typing import Annotated, Literal, Self

from pydantic import Field, IPvAnyNetwork, model_validator

from cxrd.config.base import DestinationBase, ListenerBase, RemoteEndpoint, Seconds, TlsConfig, is_in_network

_CharacterSet = Literal[
    "UNICODE UTF-8", "8859/1", "8859/2", "8859/3", "8859/4", "8859/5", "8859/6", "8859/7", "8859/8", "8859/9", "8859/15"
]
_ProcessingId = Literal["P", "T", "D"]
_Name = Annotated[str, Field(min_length=1)]
_Designator = Annotated[str, Field(pattern=r"^[ -~]*$")]  # HL7 data type HD; `^` separates its components


class Hl7Config(ListenerBase):
    port: int = Field(default=2575, ge=0, le=65535)
    addresses: tuple[IPvAnyNetwork, ...] = ()
    applications: frozenset[_Name] = frozenset()
    accession_field: Literal["OBR-18", "OBR-3"] | None = None
    assigning_authority: _Name | None = None
    identifier_type: _Name | None = None
    character_set: _CharacterSet = "UNICODE UTF-8"
    processing_id: _ProcessingId = "P"
    max_message_mb: int = Field(default=16, ge=1, le=64)
    max_connections: int = Field(default=16, ge=1, le=64)
    message_timeout_s: Seconds = 30
    idle_timeout_s: Seconds = 3600
    tls: TlsConfig | None = None

    @model_validator(mode="after")
    def _validate_allowlist(self) -> Self:
        if not self.addresses and not self.is_loopback:
            raise ValueError(f"{self.host} is not a loopback address, so list who may send in `addresses`")
        return self

    def is_address_allowed(self, address: str) -> bool:
        return not self.addresses or any(is_in_network(address, network) for network in self.addresses)

    def is_application_allowed(self, application: str) -> bool:
        return not self.applications or application in self.applications


class Hl7Destination(DestinationBase, RemoteEndpoint):
    kind: Literal["hl7"]
    sending_application: _Designator = ""
    sending_facility: _Designator = ""
    receiving_application: _Designator = ""
    receiving_facility: _Designator = ""
    version: Literal["2.3", "2.3.1", "2.4", "2.5", "2.5.1"] = "2.5.1"
    character_set: _CharacterSet = "UNICODE UTF-8"
    processing_id: _ProcessingId = "P"

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def report_kinds(self) -> frozenset[str]:
        return frozenset({"oru"})
