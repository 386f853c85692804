"""The interface to an archive, which each protocol implements, and the results of its queries."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self, TypeVar

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR

from cxrd.storage.spool import PartialFile
from cxrd_models.errors import CxrdError

_T = TypeVar("_T")

QueryLevel = Literal["STUDY", "SERIES"]
# Values by DICOM keyword. Multiple values are joined by backslashes, and an absent value is "".
Attributes = Mapping[str, str]

MAX_MATCHES = 10_000  # a query with more is abandoned, and treated as capped
PROBE_KEYS = {"AccessionNumber": "CXRD-PROBE"}  # a study query that tests the connection, and matches nothing
RETURN_KEYWORDS: Mapping[QueryLevel, Sequence[str]] = {
    "STUDY": (
        "StudyInstanceUID",
        "AccessionNumber",
        "PatientID",
        "StudyDate",
        "StudyTime",
        "ModalitiesInStudy",
        "StudyDescription",
        "NumberOfStudyRelatedSeries",
        "NumberOfStudyRelatedInstances",
    ),
    "SERIES": (
        "SeriesInstanceUID",
        "Modality",
        "BodyPartExamined",
        "SeriesDescription",
        "Manufacturer",
        "NumberOfSeriesRelatedInstances",
    ),
}
_RETRY_DELAYS_S = (0, 2, 10)  # the first is 0 because an archive closes an idle connection
# Wider than the standard, since old devices wrote letters. A match is one path segment, and is no wildcard or list.
_USABLE_UID = re.compile(r"[0-9][0-9A-Za-z._-]{0,63}")


class ArchiveUnavailableError(CxrdError):
    """The archive cannot be reached, or does not admit cxrd. If retries do not help, the run ends."""


class TransferFailedError(CxrdError):
    """The archive did not send everything that was requested. Other studies may succeed."""


class ConnectionLostError(TransferFailedError):
    """The archive stopped responding during a request. Retrying may help."""


@dataclass(frozen=True)
class FindResult:
    """`failure` describes the final status if the archive did not claim to have returned every match."""

    matches: Sequence[Attributes]
    failure: str | None = None


@dataclass(frozen=True)
class Study:
    """A match of a study query. `date` and `time` hold only digits. A count is 0 if the archive does not give it."""

    uid: str
    accession_number: str
    patient_id: str
    date: str
    time: str
    modalities: str
    description: str
    series_count: int
    instance_count: int

    @classmethod
    def from_attributes(cls, match: Attributes) -> Self:
        return cls(
            uid=match["StudyInstanceUID"],
            accession_number=match["AccessionNumber"],
            patient_id=match["PatientID"],
            date=re.sub("[^0-9]", "", match["StudyDate"]),
            time=re.sub("[^0-9]", "", match["StudyTime"])[:6],
            modalities=match["ModalitiesInStudy"],
            description=match["StudyDescription"],
            series_count=parse_count(match["NumberOfStudyRelatedSeries"]),
            instance_count=parse_count(match["NumberOfStudyRelatedInstances"]),
        )


class ObjectReceiver(Protocol):
    """Takes the objects that an archive sends."""

    received_count: int

    def create_partial_file(self) -> PartialFile: ...

    def receive_object(self, partial_file: PartialFile) -> int:
        """Take a Part 10 file whose last byte has been written, and return a C-STORE status."""


class ArchiveClient(ABC):
    """Makes one request at a time, and reconnects when needed. Any request can raise ArchiveUnavailableError."""

    @abstractmethod
    def connect(self) -> None:
        """Check that the archive is reachable and offers the configured services."""

    @abstractmethod
    def find_matches(self, level: QueryLevel, keys: Attributes) -> FindResult:
        """Return the `RETURN_KEYWORDS` of what matches `keys`. Raises ConnectionLostError."""

    @abstractmethod
    def retrieve_objects(self, study_uid: str, series_uid: str | None) -> None:
        """Pass a series, or a whole study, to the client's ObjectReceiver. Raises TransferFailedError."""

    @abstractmethod
    def close(self) -> None: ...


def call_with_retries(request: Callable[[], _T]) -> _T:
    """Call `request`, and repeat it after each of `_RETRY_DELAYS_S` while the connection fails."""
    for delay_s in _RETRY_DELAYS_S:
        try:
            return request()
        except (ArchiveUnavailableError, ConnectionLostError):
            time.sleep(delay_s)
    return request()


def is_usable_uid(uid: str) -> bool:
    """Return whether `uid` is safe in a request, a URL and a file name."""
    return bool(_USABLE_UID.fullmatch(uid))


def parse_count(text: str) -> int:
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else 0


def build_dataset(attributes: Attributes) -> Dataset:
    """Return a data set of `attributes`. It does not validate them, since a query's keys hold ranges and wildcards."""
    dataset = Dataset()
    for keyword, value in attributes.items():
        dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE))
    return dataset
