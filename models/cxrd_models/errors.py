"""The error catalogue. A message gives the cause and the corrective action, and never holds patient data."""

import re

OUT_OF_MEMORY_REASON = "out of memory; free some, or raise the memory limit of cxrd's process"
# Native libraries report a failed allocation, mapping or thread stack only in their messages.
_ALLOCATION_FAILURE = re.compile(
    "bad_alloc|bad allocation|out of memory|(failed to|cannot) allocate|failed to map segment"
    "|pthread_create failed|can't start new thread",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_ALLOCATION_FAILURE.search(str(error)))


class CxrdError(Exception):
    """The base class. The command line prints these errors without a traceback."""


class SetupError(CxrdError):
    """A configuration, argument, directory, port or installation is wrong. Retrying does not help."""


class BundleError(CxrdError):
    """A bundle is missing, damaged, too new or fails its self-test. Retrying does not help."""


class ExportError(CxrdError):
    """A recipe's weights cannot be fetched or loaded, or a graph fails its parity check. No bundle is written."""


class DeviceError(CxrdError):
    """The execution provider is missing or has failed. The input is not the cause, and a restart may help."""


class FilmDeclinedError(CxrdError):
    """The input is not a frontal chest film that can be scored. Its status is `skipped`."""


class FilmFailedError(CxrdError):
    """The film is damaged or undecodable, or the model gave no usable result for it. Its status is `failed`."""


class FilmIncompleteError(FilmFailedError):
    """The file is truncated. Retrying helps if it is still being written."""


class FindingsDeclinedError(CxrdError):
    """The findings text is empty, too long, not in English or ambiguously corrected. It gets no draft."""
