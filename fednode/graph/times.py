"""Times: microseconds since 1970 in headers, ISO 8601 for people."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

SECOND = 1_000_000


EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_datetime(micros: int) -> datetime:
    return EPOCH + timedelta(microseconds=micros)


def format_time(micros: int) -> str:
    return to_datetime(micros).isoformat(timespec="microseconds").replace("+00:00", "Z")
