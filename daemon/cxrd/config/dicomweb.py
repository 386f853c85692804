"""The keys of a DICOMweb service, and destinations of kind `dicomweb`."""

import re
from contextlib import suppress
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from cxrd.config.base import ConfigModel, DicomReportDestination, FilePath, Seconds
from cxrd.config.http import is_loopback


class DicomWebTlsConfig(ConfigModel):
    """PEM files. `certificate` and `key` are for a service that requires a client certificate."""

    trusted: FilePath
    certificate: FilePath | None = None
    key: FilePath | None = None

    @model_validator(mode="after")
    def _validate_key_pair(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("set both `certificate` and `key`, or neither")
        return self


class DicomWebEndpoint(ConfigModel):
    """A DICOMweb service that cxrd connects to."""

    name: str = Field(min_length=1)
    url: str
    user: str | None = Field(default=None, pattern="^[^:]+$")
    password_file: FilePath | None = None
    token_file: FilePath | None = None
    timeout_s: Seconds = 30
    tls: DicomWebTlsConfig | None = None

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def server_name(self) -> str:
        return self.host

    @field_validator("url")
    @classmethod
    def _normalise_url(cls, url: str) -> str:
        """Return the service's base URL. The audit trail records it, so it must contain no credentials."""
        with suppress(ValueError):
            if re.fullmatch(r"https?://[!-~]+", url) and not re.search("[@?#]", url):
                parts = urlsplit(url)
                if parts.hostname and parts.hostname.encode("idna") and parts.port != 0:
                    return url.rstrip("/").removesuffix("/studies")
        raise ValueError("must be like https://pacs.example/dicom-web, with no user, password or query in it")

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if (self.user is None) != (self.password_file is None) or (self.user and self.token_file):
            raise ValueError("set either `user` and `password_file`, or `token_file`")
        if self.url.startswith("https:") != bool(self.tls):
            raise ValueError(
                "an https `url` needs `trusted` in its `tls` table, and an http `url` must not have that table"
            )
        if (self.user or self.token_file) and not self.tls and not is_loopback(self.host):
            raise ValueError("the credentials would cross the network unencrypted; use an https `url`")
        return self


class DicomWebDestination(DicomReportDestination, DicomWebEndpoint):
    kind: Literal["dicomweb"]

    @property
    def address(self) -> str:
        return self.url
