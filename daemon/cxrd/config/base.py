"""Value types and base models shared by the configuration tables. Field names are the released keys."""

import os
import re
from abc import abstractmethod
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from cxrd_models.scoring.observations import PNEUMONIA, SECONDARY_FINDINGS

_MAX_AE_TITLE_LENGTH = 16


def _validate_ae_title(value: str) -> str:
    title = value.strip(" ")
    if not (0 < len(title) <= _MAX_AE_TITLE_LENGTH and title.isascii() and title.isprintable()) or "\\" in title:
        raise ValueError(f"an AE title must have 1 to {_MAX_AE_TITLE_LENGTH} printable ASCII characters, no backslash")
    return title


def _validate_finding(name: str) -> str:
    if name not in (known_names := (PNEUMONIA, *SECONDARY_FINDINGS)):
        raise ValueError(f"{name!r} is not one of {', '.join(known_names)}")
    return name


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Expand `~`, and resolve `path` against the validation context: the directory of the configuration file."""
    return Path(info.context or "") / os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user)


def _normalise_listen_address(host: str) -> str:
    try:
        return "127.0.0.1" if host == "localhost" else str(ip_address(host))
    except ValueError:
        _validate_host(host)
        raise ValueError(f"{host!r} is not an IP address; use one of this machine's, or 0.0.0.0 for all") from None


def _validate_host(host: str) -> str:
    """Reject a value that is more than a host name or an IP address. Names are resolved only when connecting."""
    with suppress(ValueError):
        ip_address(host)
        return host
    if match := re.fullmatch(r"(?:([\w.-]+)|\[(.+)]):(\d+)", host):
        raise ValueError(f'{host!r} includes a port; write host = "{match[1] or match[2]}" and port = {match[3]}')
    if not re.fullmatch(r"[\w.-]+", host):
        raise ValueError(
            f"{host!r} is not a host name or an IP address; omit any scheme, AE title, path, brackets and spaces"
        )
    return host


def is_in_network(address: str, network: IPv4Network | IPv6Network) -> bool:
    """Return whether `address` is in `network`. An IPv4-mapped IPv6 address counts as its IPv4 address."""
    peer = ip_address(address)
    if isinstance(peer, IPv6Address):
        peer = peer.ipv4_mapped or peer
    return peer in network


AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
_Finding = Annotated[str, AfterValidator(_validate_finding)]
Host = Annotated[str, AfterValidator(_validate_host)]
FilePath = Annotated[Path, AfterValidator(_resolve_path)]
Seconds = Annotated[float, Field(gt=0, le=86400)]


class ConfigModel(BaseModel):
    """An immutable table that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class TlsConfig(ConfigModel):
    """PEM files. `trusted` holds the certificates of the peers or of their issuers."""

    certificate: FilePath
    key: FilePath
    trusted: FilePath


class DestinationTlsConfig(TlsConfig):
    server_name: Host | None = None


class ListenerBase(ConfigModel):
    host: Annotated[str, AfterValidator(_normalise_listen_address)] = "127.0.0.1"

    @property
    def is_loopback(self) -> bool:
        return ip_address(self.host).is_loopback


class DestinationBase(ConfigModel):
    """The keys that every kind of destination has. A subclass narrows `kind` to a Literal."""

    name: str = Field(min_length=1)
    kind: str
    senders: Annotated[frozenset[AeTitle], Field(min_length=1)] | None = None
    studies: Literal["all", "positive"] = "all"
    findings: frozenset[_Finding] = Field(default=frozenset({PNEUMONIA}), min_length=1)
    not_analysed: Literal["frontal", "all", "none"] = "frontal"
    max_retry_s: Seconds = 60

    @model_validator(mode="after")
    def _validate_findings(self) -> Self:
        if self.findings != {PNEUMONIA} and self.studies != "positive":
            raise ValueError('`findings` selects positive studies, so it needs studies = "positive"')
        return self

    @property
    @abstractmethod
    def address(self) -> str:
        """The address that the audit trail records."""

    @property
    @abstractmethod
    def report_kinds(self) -> frozenset[str]:
        """The kinds of report that the destination receives."""


class DicomReportDestination(DestinationBase):
    """A destination that receives reports as DICOM objects."""

    reports: frozenset[Literal["tid1500", "tid2000", "picture", "gsps"]] = Field(
        default=frozenset({"tid1500", "tid2000"}), min_length=1
    )

    @property
    def report_kinds(self) -> frozenset[str]:
        return self.reports


class RemoteEndpoint(ConfigModel):
    """A peer that cxrd connects to."""

    name: str = Field(min_length=1)
    host: Host
    port: int = Field(ge=1, le=65535)
    timeout_s: Seconds = 30
    tls: DestinationTlsConfig | None = None

    @property
    def server_name(self) -> str:
        """The name that the peer's certificate must contain."""
        return (self.tls and self.tls.server_name) or self.host
