"""Fetches one study, unless an earlier run already has all of it."""

import hashlib
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from enum import Enum, auto
from typing import NamedTuple

from cxrd.intake.retrieval import selection
from cxrd.intake.retrieval.archive import (
    ArchiveClient,
    Attributes,
    ConnectionLostError,
    Study,
    TransferFailedError,
    call_with_retries,
    is_usable_uid,
    parse_count,
)
from cxrd.intake.retrieval.journal import Completion
from cxrd.intake.retrieval.output_directory import StudyReceiver
from cxrd.intake.retrieval.selection import ContentKind


class Outcome(Enum):
    RETRIEVED = auto()
    ALREADY_PRESENT = auto()
    NO_FILM = auto()
    FAILED = auto()


class FetchTask(NamedTuple):
    """`completion` is an earlier run's. If `needs_film`, the study's reports are kept only together with a film."""

    study: Study
    completion: Completion | None
    needs_film: bool


class FetchResult(NamedTuple):
    """`completion` is None unless it is new."""

    study: Study
    outcome: Outcome
    completion: Completion | None = None
    failure: str | None = None


class _Request(NamedTuple):
    """`series_uid` is None for the whole study. `instance_count` is 0 if it is unknown."""

    series_uid: str | None
    instance_count: int


class RateLimiter:
    """Spaces events evenly. Time that was spent elsewhere earns no burst."""

    def __init__(self, events_per_minute: float | None) -> None:
        self._interval_s = 60 / events_per_minute if events_per_minute else 0
        self._next_event_at = time.monotonic()

    def wait_for_interval(self) -> None:
        if (delay_s := self._next_event_at - time.monotonic()) > 0:
            time.sleep(delay_s)
        self._next_event_at = time.monotonic() + self._interval_s


class StudyFetcher:
    """Uses one connection, so it fetches one study at a time."""

    def __init__(self, client: ArchiveClient, receiver: StudyReceiver, limiter: RateLimiter) -> None:
        self._client = client
        self._receiver = receiver
        self._limiter = limiter
        self._is_cancelled = False

    def fetch_study(self, task: FetchTask) -> FetchResult:
        try:
            return call_with_retries(lambda: self._fetch_if_changed(*task))
        except TransferFailedError as error:
            return FetchResult(task.study, Outcome.FAILED, failure=str(error))

    def cancel_fetch(self) -> None:
        """Keep another thread's `fetch_study` from publishing its files, and from reconnecting."""
        self._is_cancelled = True
        self._receiver.abandon_study()

    def _fetch_if_changed(self, study: Study, completion: Completion | None, needs_film: bool) -> FetchResult:
        self._check_not_cancelled()
        if not selection.may_have_films(study):
            return FetchResult(study, Outcome.NO_FILM)
        if not is_usable_uid(study.uid):
            raise TransferFailedError("its Study Instance UID is malformed")
        # Without a count of the study's instances, only its series can show that a report has been added.
        series_list = None if study.instance_count else self._list_series(study)
        fingerprint = _compute_fingerprint(study, series_list or [])
        if completion and completion.fingerprint == fingerprint:
            if not completion.size_bytes and needs_film:
                return FetchResult(study, Outcome.NO_FILM)
            if 0 < completion.size_bytes <= self._receiver.measure_study_size(study.uid):
                return FetchResult(study, Outcome.ALREADY_PRESENT)
        if series_list is None:
            series_list = [] if selection.is_plain_chest_study(study) else self._list_series(study)
        if requests := _plan_requests(study, series_list, needs_film):
            self._transfer_study(study, requests, needs_film)
        size_bytes = self._receiver.measure_study_size(study.uid)
        outcome = Outcome.RETRIEVED if size_bytes else Outcome.NO_FILM
        return FetchResult(study, outcome, Completion(fingerprint, size_bytes))

    def _check_not_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def _list_series(self, study: Study) -> Sequence[Attributes]:
        """Return the study's series, or none if the list may be incomplete or cannot be used in requests."""
        result = self._client.find_matches("SERIES", {"StudyInstanceUID": study.uid})
        is_complete = not result.failure and len(result.matches) >= study.series_count
        are_uids_usable = all(is_usable_uid(series["SeriesInstanceUID"]) for series in result.matches)
        return result.matches if is_complete and are_uids_usable else []

    def _transfer_study(self, study: Study, requests: Sequence[_Request], needs_film: bool) -> None:
        """Raises TransferFailedError if anything is missing. The objects that did arrive whole are kept."""
        self._limiter.wait_for_interval()
        self._receiver.begin_study(study.uid)
        failures = []
        for request in requests:
            try:
                self._run_request(study, request)
            except ConnectionLostError:
                raise
            except TransferFailedError as error:
                failures.append(str(error))
        self._receiver.commit_study(needs_film=needs_film)
        if failure := self._receiver.failure or next(iter(failures), None):
            raise TransferFailedError(failure)

    def _run_request(self, study: Study, request: _Request) -> None:
        self._check_not_cancelled()
        previous_count = self._receiver.received_count
        self._client.retrieve_objects(study.uid, request.series_uid)
        received_count, expected_count = self._receiver.received_count - previous_count, max(request.instance_count, 1)
        if received_count < expected_count:
            raise TransferFailedError(f"the archive sent {received_count} of {expected_count} objects; see its log")


def _plan_requests(study: Study, series_list: Sequence[Attributes], needs_film: bool) -> list[_Request]:
    """Return a request for each useful series, or one for the study if all are useful or `series_list` is empty."""
    kinds = [selection.classify_series(study, series) for series in series_list]
    if series_list and needs_film and ContentKind.FILM not in kinds:
        return []
    requests = [
        _Request(series["SeriesInstanceUID"], parse_count(series["NumberOfSeriesRelatedInstances"]))
        for series, kind in zip(series_list, kinds, strict=True)
        if kind is not ContentKind.OTHER
    ]
    if len(requests) < len(series_list):
        return requests
    return [_Request(None, study.instance_count or sum(request.instance_count or 1 for request in requests))]


def _compute_fingerprint(study: Study, series_list: Sequence[Attributes]) -> str:
    """Return a digest that changes when objects are added to the study, or its identifiers are corrected."""
    series_values = sorted(tuple(series.values()) for series in series_list)
    return hashlib.sha256(repr((study, series_values)).encode()).hexdigest()
