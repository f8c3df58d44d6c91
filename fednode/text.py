"""Text for messages: makes what others wrote safe to show, and corrects a misspelt name."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches


def printable(text: str, keep: str = "") -> str:
    """Controls, bidi overrides among them, are spelled out and so do nothing."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text
    )


def choices(given: str, known: Collection[str]) -> str:
    return near_miss(given, known) or f"Use one of: {', '.join(known)}."


def near_miss(given: str, known: Collection[str]) -> str:
    close = get_close_matches(given[:100], list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else ""
