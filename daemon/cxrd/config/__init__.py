"""The configuration file of `cxrd serve`."""

import os
import tomllib
from collections import Counter
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError, model_validator

from cxrd.config.archives import Archive, DicomArchive, DicomWebArchive
from cxrd.config.base import (
    ConfigModel,
    DestinationBase,
    DestinationTlsConfig,
    FilePath,
    RemoteEndpoint,
    Seconds,
    TlsConfig,
)
from cxrd.config.destinations import Destination
from cxrd.config.dicom import AllowedSender, DicomDestination, DicomEndpoint, ListenerConfig
from cxrd.config.dicomweb import DicomWebDestination, DicomWebEndpoint
from cxrd.config.directories import DirectoryDestination, WatchConfig, WatchTimeouts
from cxrd.config.hl7 import Hl7Config, Hl7Destination
from cxrd.config.http import HttpConfig
from cxrd_models.errors import SetupError
from cxrd_models.text_files import read_utf8_file

__all__ = [
    "AllowedSender",
    "Archive",
    "Config",
    "Destination",
    "DestinationBase",
    "DestinationTlsConfig",
    "DicomArchive",
    "DicomDestination",
    "DicomEndpoint",
    "DicomWebArchive",
    "DicomWebDestination",
    "DicomWebEndpoint",
    "DirectoryDestination",
    "Hl7Config",
    "Hl7Destination",
    "HttpConfig",
    "ListenerConfig",
    "RemoteEndpoint",
    "TlsConfig",
    "WatchConfig",
    "WatchTimeouts",
    "load_config",
]

# Messages in TOML's terms, by pydantic's error type.
_TOML_ERROR_MESSAGES = {
    "extra_forbidden": "unknown key",
    "tuple_type": "each entry needs a heading in [[double brackets]]",
    "model_type": "must be one table of keys",
    "frozen_set_type": "must be a list in [brackets]",
}

# Each uses up to three descriptors. With the pending connections, they stay under the 1,024 that `select` supports.
_MAX_ACTIVE_CONNECTIONS = 220


class Config(ConfigModel):
    bundle: FilePath
    state_dir: FilePath
    shadow: bool = False
    keep_days: float = Field(default=30, ge=0)
    max_study_age_days: float | None = Field(default=None, gt=0, le=36500)
    max_queue: int = Field(default=10_000, ge=1)
    quiet_s: Seconds = 5
    film_timeout_s: Seconds = 120
    min_free_mb: int = Field(default=500, ge=0)
    max_object_mb: int = Field(default=1024, ge=1, le=1024)
    listener: ListenerConfig = ListenerConfig()
    hl7: Hl7Config | None = None
    http: HttpConfig | None = None
    destinations: tuple[Destination, ...] = ()
    watch: tuple[WatchConfig, ...] = ()
    archives: tuple[Archive, ...] = ()

    @property
    def cache_dir(self) -> Path:
        """The first CacheDirectory of the systemd unit or, outside a unit, `cache` in `state_dir`."""
        return Path(os.environ.get("CACHE_DIRECTORY", "").partition(":")[0] or self.state_dir / "cache")

    def list_excluded_directories(self, watch: WatchConfig) -> list[Path]:
        """Return cxrd's own directories, which `watch` must not scan."""
        output_directories = [
            destination.path for destination in self._directory_destinations if destination.is_inside(watch.path)
        ]
        return [self.state_dir, self.bundle, *output_directories]

    def get_archive(self, name: str) -> Archive:
        """Return the archive called `name`. Raises SetupError if there is none."""
        for archive in self.archives:
            if archive.name == name:
                return archive
        known_names = ", ".join(archive.name for archive in self.archives) or "none"
        raise SetupError(f"no entry of [[archives]] is named {name!r}; the configured names are: {known_names}")

    def check_output_directory(self, directory: Path) -> None:
        """Raise SetupError if the daemon or a PACS could take in the DICOM files of a command's `directory`."""
        reserved_directories = [
            *((watch.path, "a watched directory, whose films the daemon reports") for watch in self.watch),
            *((peer.path, f"the `path` of the destination {peer.name}") for peer in self._directory_destinations),
            (self.state_dir, "state_dir"),
        ]
        for path, description in reserved_directories:
            if Path(os.path.realpath(directory)).is_relative_to(os.path.realpath(path)):
                raise SetupError(f"--out {directory} is inside {path}, which is {description}; choose another path")

    @property
    def _directory_destinations(self) -> list[DirectoryDestination]:
        return [destination for destination in self.destinations if isinstance(destination, DirectoryDestination)]

    @model_validator(mode="after")
    def _validate_destination_paths(self) -> Self:
        for destination in self._directory_destinations:
            if destination.is_inside(self.state_dir) or destination.is_inside(self.bundle):
                raise ValueError(f"the destination {destination.name} needs a `path` outside state_dir and the bundle")
            if any(destination.is_at(watch.path) for watch in self.watch):
                raise ValueError(
                    f"the destination {destination.name} is a watched directory ({destination.path}); "
                    "set its `path` to a subdirectory or to another directory"
                )
        return self

    @model_validator(mode="after")
    def _validate_connection_limits(self) -> Self:
        if self.http is None:
            return self
        total = self.http.max_requests + self.listener.max_associations + (self.hl7.max_connections if self.hl7 else 0)
        if total > _MAX_ACTIVE_CONNECTIONS:
            raise ValueError(
                f"max_requests, max_associations and any max_connections add up to over {_MAX_ACTIVE_CONNECTIONS} "
                f"(their sum is {total}); lower one"
            )
        return self

    @model_validator(mode="after")
    def _validate_unique_names(self) -> Self:
        for noun, tables in (("destination", self.destinations), ("archive", self.archives)):
            for name, count in Counter(table.name for table in tables).items():
                if count > 1:
                    raise ValueError(f"each {noun} needs a unique name, but {count} are named {name!r}")
        return self

    @model_validator(mode="after")
    def _validate_archive_listeners(self) -> Self:
        """An archive maps each AE title to one address, so it would move the daemon's title to the daemon."""
        for archive in self.archives:
            listener = archive.listener if isinstance(archive, DicomArchive) else None
            if listener and (listener.ae_title == self.listener.ae_title or listener.port in (0, self.listener.port)):
                raise ValueError(
                    f"the listener of the archive {archive.name} needs an `ae_title` and a fixed `port` that differ "
                    "from those of [listener]"
                )
        return self

    @model_validator(mode="after")
    def _validate_destination_senders(self) -> Self:
        """Reject an unknown name in `senders`, because a misspelt one would silently suppress every report."""
        ae_titles = {sender.ae_title for sender in self.listener.senders}
        if not ae_titles or None in ae_titles:  # any calling AE title is possible
            return self
        watch_names = {watch.name for watch in self.watch}
        known_names = ae_titles | watch_names | (self.http.user_names if self.http else set())
        for destination in self.destinations:
            if unknown_names := sorted(set(destination.senders or ()) - known_names):
                raise ValueError(
                    f"the destination {destination.name} takes studies from {unknown_names[0]}, which is neither an "
                    "ae_title in [[listener.senders]] nor the name of a [[watch]] or of one of [[http.users]]"
                )
        return self


def load_config(path: Path) -> Config:
    """Read and validate the TOML file at `path`. Raises SetupError, whose message lists every invalid key."""
    try:
        tables = tomllib.loads(read_utf8_file(path))
        return Config.model_validate(tables, context=path.absolute().parent)
    except OSError as error:
        raise SetupError(f"cannot read the configuration {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        raise SetupError(f"{path}: {_format_validation_error(error)}") from None


def _format_validation_error(error: ValidationError) -> str:
    messages = []
    for details in error.errors():
        message = _TOML_ERROR_MESSAGES.get(details["type"], details["msg"].removeprefix("Value error, "))
        key_path = ".".join(map(str, details["loc"]))
        messages.append(f"{key_path}: {message}" if key_path else message)
    return "; ".join(messages)
