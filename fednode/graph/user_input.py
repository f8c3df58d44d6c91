"""Reads what a person types: a lineage, a kind, the start of a ref, a time or a period."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from fednode.errors import InvalidInput, NotFound
from fednode.graph.names import check_lineage, check_text
from fednode.graph.refs import Ref
from fednode.graph.times import EPOCH, SECOND, format_time
from fednode.graph.validate import MAX_TIME

When = datetime | date | str | int | float

_SHORT = re.compile(r"(?:([^@]+)@(?:[a-z0-9-]+:)?)?([0-9a-fA-F]{4,128})(?:\.\.\.|\u2026)?")
_REF_MARK = re.compile(r"@sha[0-9-]+:")
_MICROSECOND = timedelta(microseconds=1)
_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([smhdwy])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_557_600}
_UNIX_SECONDS = re.compile(r"[0-9]{9,11}(\.[0-9]+)?|0")
_DAY = re.compile(r"([0-9]{4}-?(?:[0-9]{2}-?[0-9]{2}|W[0-9]{2}-?[0-9])) ?(Z|[+-][0-9:]+)?")
_DAY_MICROS = _UNIT_SECONDS["d"] * SECOND
_UTC_NAME = re.compile(r"(UTC|GMT)\Z")
_BLANK_BEFORE_OFFSET = re.compile(r" (?=[Z+-])")


def typed_lineage(text: str) -> str:
    """A lineage as a person types it to read: blanks, trailing slashes and capitals in the host.

    Later segments keep their case, since two lineages may differ in nothing else.
    """
    check_text("a lineage", text)
    first, slash, rest = text.strip().rstrip("/").partition("/")
    # Only ASCII: the Kelvin sign's lower case is a plain k.
    return check_lineage((first.lower() if first.isascii() else first) + slash + rest or text)


def typed_kind(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def is_meant_as_ref(text: str) -> bool:
    """Tells a ref, even a damaged one, from a key or a lineage."""
    return "@" in text and _REF_MARK.search(text) is not None


class ShortRef(NamedTuple):
    """The start of an id, as in git, with or without the rest of a ref in front."""

    partition: str
    digits: str

    @classmethod
    def parse(cls, text: str) -> ShortRef:
        match = _SHORT.fullmatch(text.strip())
        if match is None:
            raise InvalidInput(
                f"{text!r:.200} is not a ref", remedy="Give a ref, or at least 4 digits of its id."
            )
        return cls(match[1] or "", match[2].lower())

    def only_match(self, refs: Iterable[Ref]) -> Ref:
        found = sorted(
            {
                ref
                for ref in refs
                if ref.id.hex().startswith(self.digits) and self.partition in ("", ref.partition)
            }
        )
        if not found:
            raise NotFound(f"no node's id starts with {self.digits}")
        if len(found) > 1:
            raise InvalidInput(
                f"{self.digits} starts more than one id: {found[0]} and {found[1]}",
                remedy="Give more of its digits.",
            )
        return found[0]


def parse_time(when: When) -> int:
    """A datetime, ISO 8601 text or Unix seconds. With no offset it is UTC. A day is its start."""
    return _instant(when)[0]


def _instant(when: When) -> tuple[int, bool]:
    """The time, and whether only a day was named."""
    try:
        value, is_day = _read(when)
        if isinstance(value, datetime):
            aware = value if value.tzinfo else value.replace(tzinfo=UTC)
            micros = (aware - EPOCH) // _MICROSECOND
        else:
            micros = round(value * SECOND)
    except (ValueError, TypeError, OverflowError):
        raise InvalidInput(
            f"{when!r:.60} is not a time",
            remedy="Write it as in 2026-03-01 or 2026-03-01T14:30:00Z. With no offset it is UTC.",
        ) from None
    return min(max(micros, 0), MAX_TIME), is_day


def _read(when: When) -> tuple[datetime | float, bool]:
    if isinstance(when, datetime) or not isinstance(when, str | date):
        return when, False
    text = str(when).strip().upper()
    if _UNIX_SECONDS.fullmatch(text):
        return float(text), False
    text = _UTC_NAME.sub("Z", text)
    # `fromisoformat` alone reads the offset in 2026-03-01+02:00 as a time of day.
    if day := _DAY.fullmatch(text):
        return datetime.fromisoformat(f"{day[1]}T00:00{day[2] or ''}"), True
    return datetime.fromisoformat(_BLANK_BEFORE_OFFSET.sub("", text)), False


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


def parse_period(
    start: When | None, end: When | None, now: int, *, names: tuple[str, str], with_last_day: bool
) -> tuple[int | None, int | None]:
    """From `start` up to but not including `end`. `names` are the two options, for an error.

    With `with_last_day`, an `end` that names only a day is the end of that day.
    """
    first = None if start is None else parse_time_from(start, now, ago=True)
    if end is None:
        return first, None
    last = parse_time_from(end, now, ago=True)
    is_day = not (isinstance(end, str) and parse_duration(end) is not None) and _instant(end)[1]
    if is_day and with_last_day:
        last = min(last + _DAY_MICROS, MAX_TIME)
    if first is None or first < last:
        return first, last
    opens, closes = names
    if is_day and not with_last_day and first < last + _DAY_MICROS:
        raise InvalidInput(
            f"the period is empty: `{closes}` {end} leaves out that day, in which `{opens}` lies",
            remedy=f"To include that day, give the next one as `{closes}`.",
        )
    if first == last and not is_day:
        raise InvalidInput(
            f"the period is empty: `{opens}` and `{closes}` are both {format_time(first)}",
            remedy=f"`{closes}` leaves out its own instant, so give a later one.",
        )
    raise InvalidInput(
        f"the period is reversed: `{opens}` {start} is later than `{closes}` {end}",
        remedy="Swap them. A span such as 2h means that long ago.",
    )
