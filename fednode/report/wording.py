"""How text, counts and times are written for people, in the terminal and on the page."""

from __future__ import annotations

from datetime import datetime


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def not_drawn(policies: int) -> str:
    which = "1 policy" if policies == 1 else f"{policies:,} policies"
    return f"Not drawn: {which} that judged none of these steps."
