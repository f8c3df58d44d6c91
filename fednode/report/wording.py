"""How text, counts and times are written for people, in the terminal and on the page."""

from __future__ import annotations

from datetime import datetime


def printable(text: str, keep: str = "") -> str:
    """Controls, bidi overrides among them, are spelled out and so do nothing."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"
