"""Times: microseconds since 1970 in headers, ISO 8601 for people."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta

from fednode.errors import InvalidInput
from fednode.graph.shape import MAX_TIME

SECOND = 1_000_000

When = datetime | str | int | float

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([smhdwy])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_557_600}
_UNIX_SECONDS = re.compile(r"[0-9]{9,11}(\.[0-9]+)?|0")


def to_datetime(micros: int) -> datetime:
    return _EPOCH + timedelta(microseconds=micros)


def format_time(micros: int) -> str:
    return to_datetime(micros).isoformat(timespec="microseconds").replace("+00:00", "Z")


def parse_time(when: When) -> int:
    """A datetime, ISO 8601 text or Unix seconds. With no offset, the time is UTC."""
    try:
        if isinstance(when, str):
            text = when.strip()
            when = float(text) if _UNIX_SECONDS.fullmatch(text) else datetime.fromisoformat(text)
        if isinstance(when, datetime):
            aware = when if when.tzinfo else when.replace(tzinfo=UTC)
            micros = (aware - _EPOCH) // _MICROSECOND
        else:
            micros = round(when * SECOND)
    except (ValueError, TypeError, OverflowError):
        raise InvalidInput(
            f"{when!r:.60} is not a time",
            remedy="Write it as in 2026-03-01 or 2026-03-01T14:30:00Z. With no offset it is UTC.",
        ) from None
    return min(max(micros, 0), MAX_TIME)


def parse_duration(text: str) -> int | None:
    """Microseconds in `90s`, `15m`, `12h`, `30d`, `2w` or `1y`; None for any other text."""
    match = _DURATION.fullmatch(text.strip())
    return None if match is None else round(float(match[1]) * _UNIT_SECONDS[match[2]] * SECOND)


def parse_time_from(when: When, now: int, *, ago: bool = False) -> int:
    """A time, or a duration counted from `now`."""
    span = parse_duration(when) if isinstance(when, str) else None
    if span is None:
        return parse_time(when)
    return max(now - span, 0) if ago else min(now + span, MAX_TIME)
