"""Time zones for CEL, from the package tzdata, so that no verdict depends on the host's files.

The engine takes a file's path for a zone's name. So the process's TZDIR can stay as it is.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

import tzdata

VERSION = f"tzdata.{tzdata.IANA_VERSION}"

_PACKAGE = Path(tzdata.__file__).absolute().parent
# What the engine works out with no file.
_FIXED = re.compile(r"|UTC0?|(?:Fixed/UTC)?[-+]?[0-9.]+(?::[0-9.]+)+")


def is_fixed(zone: str) -> bool:
    return _FIXED.fullmatch(zone) is not None


class TimeZones:
    """For one evaluation."""

    def __init__(self) -> None:
        # Kept here, since the engine reports only one of an expression's errors.
        self.unknown: str | None = None

    def locate(self, zone: str) -> str:
        if is_fixed(zone):
            return zone
        if zone in _names() and (file := _PACKAGE / "zoneinfo" / zone).is_file():
            return str(file)
        # Also `localtime` and paths, which the engine would look up on this host.
        self.unknown = zone
        raise LookupError("an unknown time zone")


@cache
def _names() -> frozenset[str]:
    return frozenset((_PACKAGE / "zones").read_text(encoding="utf-8").split())
