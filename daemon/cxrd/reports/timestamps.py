"""The current time at a study's offset from UTC."""

from datetime import UTC, datetime


def get_current_time(utc_offset: str) -> datetime:
    """Return the time at `utc_offset`, which has the form +0100, or the local time if it is empty."""
    timezone = datetime.strptime(utc_offset, "%z").tzinfo if utc_offset else None
    return datetime.now(UTC).astimezone(timezone)
