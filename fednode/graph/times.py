"""Times: microseconds since 1970 in headers, ISO 8601 for people."""

from __future__ import annotations

from calendar import monthrange
from datetime import UTC, datetime, timedelta

SECOND = 1_000_000

# The calendar's windows, in UTC.
MINUTE, HOUR, DAY, MONTH = WINDOWS = ("minute", "hour", "day", "month")
_MICROS = {MINUTE: 60 * SECOND, HOUR: 3600 * SECOND, DAY: 86_400 * SECOND}

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_datetime(micros: int) -> datetime:
    return EPOCH + timedelta(microseconds=micros)


def format_time(micros: int) -> str:
    return to_datetime(micros).isoformat(timespec="microseconds").replace("+00:00", "Z")


def window_start(window: str, time: int) -> int:
    """With no window, all of time is one."""
    if window != MONTH:
        return time - time % _MICROS[window] if window else 0
    return window_start(DAY, time) - (to_datetime(time).day - 1) * _MICROS[DAY]


def window_end(window: str, start: int) -> int | None:
    if window != MONTH:
        return start + _MICROS[window] if window else None
    first = to_datetime(start)
    return start + monthrange(first.year, first.month)[1] * _MICROS[DAY]
