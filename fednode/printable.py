"""Others' text, made safe to show."""

from __future__ import annotations


def printable(text: str, keep: str = "") -> str:
    """Controls, bidi overrides among them, are spelled out and so do nothing."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text
    )
