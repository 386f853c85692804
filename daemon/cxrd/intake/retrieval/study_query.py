"""A query for the studies of some dates, and the ways to divide it into queries that have fewer matches."""

import statistics
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Literal

from cxrd.intake.retrieval.archive import Attributes, Study

IdentifierKeyword = Literal["PatientID", "AccessionNumber"]

_DAY_S = 86400
_MAX_BLIND_SUFFIX_LENGTH = 3  # where the archive returns no identifiers to go by
_NOT_LITERAL = frozenset("*?\\ ")  # wildcards, the value delimiter and padding


@dataclass(frozen=True)
class StudyQuery:
    """Both dates and both times are included. `pattern` is a value of `keyword`, or `*` and the end of one.

    It uses only keys that every archive must support (PS3.4 C.6.2.1.2).
    """

    first_date: date
    last_date: date
    start_s: int = 0
    end_s: int = _DAY_S
    keyword: IdentifierKeyword = "PatientID"
    pattern: str = "*"

    def build_keys(self) -> Attributes:
        keys = {"StudyDate": "-".join(dict.fromkeys(map(_format_date, (self.first_date, self.last_date))))}
        if (self.start_s, self.end_s) != (0, _DAY_S):
            keys["StudyTime"] = f"{_format_time(self.start_s)}-{_format_time(self.end_s)}"
        if self.pattern != "*":
            keys[self.keyword] = self.pattern
        return keys

    def is_match(self, study: Study) -> bool:
        """Return whether `study` satisfies the keys. An empty value matches any key (PS3.4 C.2.2.1.2)."""
        identifier = self._get_identifier(study).casefold()
        return (
            (not study.date or _format_date(self.first_date) <= study.date <= _format_date(self.last_date))
            and (not study.time or self.start_s <= _parse_time(study.time) <= self.end_s)
            and (not identifier or identifier.endswith(self.pattern.lstrip("*").casefold()))
        )

    def widen_dates(self, day_count: int) -> "StudyQuery":
        first_ordinal = max(self.first_date.toordinal() - day_count, 1)
        last_ordinal = min(self.last_date.toordinal() + day_count, date.max.toordinal())
        return StudyQuery(date.fromordinal(first_ordinal), date.fromordinal(last_ordinal))

    def split_dates(self) -> list["StudyQuery"]:
        middle_date = self.first_date + (self.last_date - self.first_date) // 2
        return [replace(self, last_date=middle_date), replace(self, first_date=middle_date + timedelta(1))]

    def split_times(self, studies: Sequence[Study]) -> list["StudyQuery"]:
        """Divide the time range around the median of `studies`. Return no queries if it cannot be narrowed.

        Adjacent ranges share their limit, so that no fraction of a second lies between them.
        """
        times_s = [_parse_time(study.time) for study in studies if study.time] or [(self.start_s + self.end_s) // 2]
        median_s = statistics.median_low(times_s)
        limits_s = [limit_s for limit_s in (median_s - 1, median_s + 1) if self.start_s < limit_s < self.end_s]
        ranges = zip([self.start_s, *limits_s], [*limits_s, self.end_s], strict=True)
        return [replace(self, start_s=start_s, end_s=end_s) for start_s, end_s in ranges if limits_s]

    def split_identifiers(self, studies: Sequence[Study]) -> list["StudyQuery"]:
        """Lengthen the suffix in `pattern` by each character. Return no queries if that cannot separate `studies`.

        A site's identifiers mostly share a long prefix, whereas their last characters are evenly distributed.
        """
        identifiers, suffix = set(map(self._get_identifier, studies)), self.pattern[1:]
        is_exhausted = len(identifiers) == 1 if studies else len(suffix) >= _MAX_BLIND_SUFFIX_LENGTH
        if is_exhausted or not self.pattern.startswith("*"):
            return []
        characters = set(string.digits + string.ascii_letters).union(*identifiers) - _NOT_LITERAL
        patterns = [f"*{character}{suffix}" for character in sorted(characters)] + ([suffix] if suffix else [])
        return [replace(self, pattern=pattern) for pattern in patterns]

    def _get_identifier(self, study: Study) -> str:
        return study.patient_id if self.keyword == "PatientID" else study.accession_number


def _format_date(day: date) -> str:
    return day.isoformat().replace("-", "")


def _format_time(time_s: int) -> str:
    """Return HHMMSS, or "" for either end of the day, which leaves a range open."""
    return f"{time_s // 3600:02}{time_s // 60 % 60:02}{time_s % 60:02}" if 0 < time_s < _DAY_S else ""


def _parse_time(digits: str) -> int:
    digits = digits.ljust(6, "0")
    return min(int(digits[:2]) * 3600 + int(digits[2:4]) * 60 + int(digits[4:]), _DAY_S)
