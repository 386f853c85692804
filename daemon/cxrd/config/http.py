"""The [http] table."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from typing import Literal, Self, get_args
from urllib.parse import quote

from pydantic import Field, field_validator, model_validator

from cxrd.config.base import AeTitle, ConfigModel, FilePath, ListenerBase, Seconds
from cxrd.identifiers import is_absent

Permission = Literal["draft", "metrics", "review", "store"]
ANONYMOUS_USER_NAME = "HTTP"  # the name of a client that has not authenticated

# 32 characters that are not mistaken for one another. 4 groups of 5 give 100 bits.
_PASSWORD_ALPHABET = "abcdefghjkmnpqrstvwxyz0123456789"
_PASSWORD_GROUP_COUNT = 4
_PASSWORD_GROUP_LENGTH = 5
_VIEWER_FIELD = re.compile(r"\{(study_instance_uid|accession_number|patient_id)\}")


class User(ConfigModel):
    """An entry of [[http.users]]. `name` is a valid AE title, so that a destination's `senders` can list it."""

    name: AeTitle
    digest: str
    may: frozenset[Permission] = Field(frozenset(get_args(Permission)), min_length=1)

    @staticmethod
    def hash_password(password: str) -> str:
        """Return the value for `digest`. A fast hash suffices, because `cxrd user` generates high-entropy passwords."""
        return f"sha256:{hashlib.sha256(password.encode()).hexdigest()}"

    def format_table(self) -> str:
        """Return the user's entry as TOML."""
        values = {"name": self.name, "digest": self.digest, "may": sorted(self.may)}
        return "[[http.users]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if ":" in self.name:
            raise ValueError("`name` must not contain a colon, which Basic authentication uses as a separator")
        if not re.fullmatch("sha256:[0-9a-f]{64}", self.digest):
            raise ValueError("`digest` must be a value printed by `cxrd user`, and never a password")
        return self


def generate_user(name: str, permissions: Collection[str] = get_args(Permission)) -> tuple[User, str]:
    """Return a new user and its random password. Raises ValidationError for an invalid `name` or permission."""
    password = "-".join(
        "".join(secrets.choice(_PASSWORD_ALPHABET) for _ in range(_PASSWORD_GROUP_LENGTH))
        for _ in range(_PASSWORD_GROUP_COUNT)
    )
    return User.model_validate({"name": name, "digest": User.hash_password(password), "may": permissions}), password


class HttpTlsConfig(ConfigModel):
    """PEM files. If `trusted` is set, each client must present a certificate."""

    certificate: FilePath
    key: FilePath
    trusted: FilePath | None = None


class HttpConfig(ListenerBase):
    port: int = Field(default=8080, ge=0, le=65535)
    users: tuple[User, ...] = ()
    allow_anonymous: bool = False
    tls: HttpTlsConfig | None = None
    max_requests: int = Field(default=32, ge=1, le=64)
    request_timeout_s: Seconds = 30
    draft_timeout_s: Seconds = 30
    viewer_url: str | None = None

    @property
    def user_names(self) -> set[str]:
        """The names under which the audit trail records clients."""
        return {user.name for user in self.users} or {ANONYMOUS_USER_NAME}

    @property
    def is_anonymous_allowed(self) -> bool:
        """Whether requests that involve no stored patient data need no credentials."""
        return self.allow_anonymous or not self.users

    def format_viewer_url(self, **identifiers: str | None) -> str | None:
        """Fill in `viewer_url`. Return None if it is not set, or needs an identifier that could open another study."""
        if self.viewer_url is None or any(
            is_absent(identifiers[name] or "") for name in _VIEWER_FIELD.findall(self.viewer_url)
        ):
            return None
        return _VIEWER_FIELD.sub(lambda match: quote(identifiers[match[1]] or "", safe=""), self.viewer_url)

    @field_validator("viewer_url")
    @classmethod
    def _validate_viewer_url(cls, url: str | None) -> str | None:
        """Any scheme that a desktop viewer registers is valid. An identifier must not be able to select the host."""
        if url is None:
            return None
        if not re.fullmatch(r"(?!javascript:|data:)[a-z][a-z0-9+.-]*://[^/?{}@\s]*[/?]\S*", url, re.IGNORECASE):
            raise ValueError("must be like https://pacs.example/view?study={study_instance_uid}, with no password")
        remainder, field_count = _VIEWER_FIELD.subn("", url)
        if not field_count or re.search("[{}]", remainder):
            raise ValueError(
                "must contain {study_instance_uid}, {accession_number} or {patient_id}, and no other field"
            )
        return url

    @model_validator(mode="after")
    def _validate_access_control(self) -> Self:
        if not self.is_loopback and not (self.users and self.tls):
            raise ValueError(
                f"{self.host} is not a loopback address, so it needs [http.tls], and [[http.users]] from `cxrd user`"
            )
        if not self.is_loopback and self.allow_anonymous:
            raise ValueError(f"{self.host} is not a loopback address, so remove `allow_anonymous`")
        if len(self.user_names) < len(self.users):
            raise ValueError("each user needs a unique name in [[http.users]]")
        return self


def is_loopback(host: str) -> bool:
    with suppress(ValueError):  # `host` is not an IP address
        return ip_address(host).is_loopback
    return host == "localhost"
